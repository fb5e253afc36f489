"""Thoughts and tool calls on published weights, through the server and the `openai` client."""

import json

import pytest

from tests import reference
from tests.server.conftest import engine_for, loaded_engines, serve  # noqa: F401
from tests.server.harness import tool, user

WEATHER = tool("get_weather", city={"type": "string"})
WEATHER["function"]["description"] = "Get the weather in a city"
CLOCK = tool("get_time", zone={"enum": ["UTC", "CET"]})
CLOCK["function"]["description"] = "Get the time in a time zone"
BRIEF = {"role": "system", "content": "Be brief."}


@pytest.fixture
async def ask(serve):  # noqa: F811
    async def ask(name, messages, **fields):
        client = await serve(reference.PUBLISHED_MODELS[name])
        fields = {"model": "", "messages": messages, "temperature": 0, "max_tokens": 80} | fields
        async with client.sdk() as sdk:
            return await sdk.chat.completions.create(**fields)

    return ask


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


@pytest.mark.parametrize("name", ["smollm3", "granite-moe"])
async def test_a_tool_loop(ask, name):
    history, fields = (
        user("What is the weather in Oslo?"),
        {"tools": [CLOCK, WEATHER], "reasoning_effort": "none"},
    )
    [choice] = (await ask(name, history, **fields)).choices
    assert (choice.finish_reason, calls_of(choice.message)) == (
        "tool_calls",
        [("get_weather", {"city": "Oslo"})],
    )
    result = {
        "role": "tool",
        "tool_call_id": choice.message.tool_calls[0].id,
        "content": "17 degrees and foggy",
    }
    [choice] = (await ask(name, [*history, choice.message, result], **fields)).choices
    assert not choice.message.tool_calls
    assert "17 degrees" in choice.message.content


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_granite_lists_two_calls(ask, choice):
    question = user("What is the weather in Oslo and in Rome?")
    reply = await ask("granite-moe", question, tools=[CLOCK, WEATHER], tool_choice=choice)
    assert calls_of(reply.choices[0].message) == [
        ("get_weather", {"city": city}) for city in ("Oslo", "Rome")
    ]


async def test_smollm3_thinks_unless_it_is_told_not_to(ask):
    question = [BRIEF, *user("What is 2 + 3? Answer with one digit.")]
    plain = (await ask("smollm3", question, reasoning_effort="none")).choices[0].message
    assert "5" in plain.content
    assert "reasoning_content" not in plain.model_extra

    reply = await ask("smollm3", question, reasoning_effort="high", max_tokens=300)
    [choice] = reply.choices
    assert (choice.finish_reason, "5" in choice.message.content) == ("stop", True)
    assert "5" in choice.message.reasoning_content
    assert "think>" not in choice.message.content + choice.message.reasoning_content
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens


async def test_smollm3_follows_a_schema_after_its_thoughts(ask):
    schema = tool("", capital={"type": "string"})["function"]["parameters"]
    reply = await ask(
        "smollm3",
        user("What is the capital of Norway? Think first, then answer in JSON."),
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        extra_body={"thinking_token_budget": 40},
    )
    message = reply.choices[0].message
    assert "Norway" in message.reasoning_content
    assert json.loads(message.content) == {"capital": "Oslo"}
