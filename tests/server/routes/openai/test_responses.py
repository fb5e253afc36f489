import json
from itertools import groupby

import pytest

from tests.server.harness import CHAT, CLOCK, HELLO, RESPONSES, WEATHER, says, spells, user

TOOLS = [{"type": "function", **declared["function"]} for declared in (WEATHER, CLOCK)]
ROOMY = {"max_output_tokens": 400}


def kinds(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)]


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]


async def test_a_response_is_the_chat_reply_in_another_shape(client):
    response = await client.post(RESPONSES, instructions="Be brief.", metadata={"a": "b"}, ignore_eos=True)
    chat = await client.post(
        CHAT, messages=[{"role": "system", "content": "Be brief."}, *HELLO], ignore_eos=True
    )
    (message,) = response["output"]
    assert message["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert (response["usage"]["input_tokens"], response["usage"]["output_tokens"]) == (
        chat["usage"]["prompt_tokens"],
        8,
    )
    assert (response["instructions"], response["metadata"]) == ("Be brief.", {"a": "b"})


async def test_items_become_the_same_prompt_as_messages(client):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hello world"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "a", "name": "clock", "arguments": '{"zone": "UTC"}'},
        {"type": "function_call", "call_id": "b", "name": "clock", "arguments": ""},
        {"type": "function_call_output", "call_id": "a", "output": "noon"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "late"}]},
    ]
    calls = [{"function": {"name": "clock", "arguments": text}} for text in ('{"zone": "UTC"}', "")]
    messages = [
        *HELLO,
        {"role": "assistant", "content": "Looking.", "tool_calls": calls},
        *({"role": "tool", "content": text} for text in ("noon", "late")),
    ]
    letter = {"logit_bias": {65: 100}, "top_logprobs": 3}
    response = await client.post(RESPONSES, input=items, tools=TOOLS, **letter)
    chat = await client.choice(CHAT, messages=messages, tools=[WEATHER, CLOCK], logprobs=True, **letter)
    assert response["output"][0]["content"][0]["logprobs"] == chat["logprobs"]["content"]


async def test_typed_events_build_thoughts_and_text(serve):
    client = await serve("qwen3")
    script = spells(ord("Q"), ord("Z"), client.engine.tokenizer.added_ids["</think>"])
    fields = says("done") | script | ROOMY
    events = await client.stream(RESPONSES, **fields)
    assert kinds(events) == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert [item["content"][0]["text"] for item in final["output"]] == ["QZ", "done"]
    assert final["usage"]["output_tokens_details"] == {"reasoning_tokens": 3}
    assert without_ids(final["output"]) == without_ids((await client.post(RESPONSES, **fields))["output"])


async def test_typed_events_build_parallel_calls(client):
    events = await client.stream(RESPONSES, tools=TOOLS, tool_choice="required", min_tokens=100, **ROOMY)
    calls = events[-1]["response"]["output"]
    one = [
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
    ]
    assert len(calls) > 1
    assert kinds(events) == ["created", "in_progress", *one * len(calls), "completed"]
    for call in calls:
        assert (
            "".join(e.get("delta", "") for e in events if e.get("item_id") == call["id"]) == call["arguments"]
        )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "clock"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]},
    ],
)
async def test_a_tool_can_be_chosen(client, choice):
    response = await client.post(
        RESPONSES, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **ROOMY
    )
    assert ([item["name"] for item in response["output"]], response["tool_choice"]) == (["clock"], choice)


async def test_text_format_is_enforced(client):
    form = {"type": "json_schema", "name": "zone", "schema": CLOCK["function"]["parameters"]}
    response = await client.post(RESPONSES, text={"format": form}, **ROOMY)
    assert json.loads(response["output"][0]["content"][0]["text"])["zone"] in ("UTC", "CET")
    assert response["text"] == {"format": form}


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_not_found", "resp_1"),
        ({"conversation": {"id": "c"}}, "unsupported", "conversation"),
        ({"background": True}, "unsupported", "background"),
        ({"truncation": "auto"}, "unsupported", "truncation"),
        ({"n": 2}, "unsupported", "`n`"),
        ({"prompt_logprobs": 0}, "unsupported", "prompt_logprobs"),
        ({"tool_choice": {"type": "file_search"}}, "unsupported", "file_search"),
        ({"input": user([{"type": "input_image"}])}, "unsupported", "input_image"),
        ({"input": [{"type": "function_call_output"}]}, "invalid_parameter", "input[0]"),
    ],
)
async def test_what_it_lacks_is_named(client, fields, code, named):
    error = await client.refusal(RESPONSES, **fields)
    assert error["code"] == code
    assert named in error["message"]
