"""The `openai` client against granite-4.0-350m, which can use tools."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.server.harness import CHAT, tool, user

WEATHER = tool("get_weather", city={"type": "string"})
WEATHER["function"] |= {"description": "Get the current weather in a city", "strict": True}
QUESTION = user("What is the weather in Oslo?")
REPORT = '{"celsius": 17, "sky": "cloudy"}'
STREAMED = pytest.mark.parametrize("streamed", [False, True])


class Address(BaseModel):
    city: str
    country: Literal["Norway", "Peru"]


class Person(BaseModel):
    name: str
    age: int
    address: Address


@pytest.fixture
async def sdk(serve, granite):
    async with (await serve(granite)).sdk() as sdk:
        yield sdk


@STREAMED
async def test_a_tool_conversation_through_chat(sdk, granite, streamed):
    async def turn(messages):
        fields = {"model": granite, "messages": messages, "tools": [WEATHER], "max_tokens": 40}
        if not streamed:
            return (await sdk.chat.completions.create(**fields)).choices[0]
        async with sdk.chat.completions.stream(**fields) as stream:
            return (await stream.get_final_completion()).choices[0]

    first = await turn(QUESTION)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    second = await turn([*QUESTION, first.message.model_dump(), result])
    assert "17" in second.message.content


@STREAMED
async def test_a_tool_conversation_through_responses(sdk, granite, streamed):
    async def turn(items):
        fields = {"model": granite, "input": items, "tools": [{"type": "function", **WEATHER["function"]}]}
        if not streamed:
            return await sdk.responses.create(**fields, max_output_tokens=40)
        async with sdk.responses.stream(**fields, max_output_tokens=40) as stream:
            return await stream.get_final_response()

    (call,) = (await turn(QUESTION)).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    assert "17" in (await turn([*QUESTION, call.model_dump(), result])).output_text


async def test_parse_fills_a_nested_model(sdk, granite):
    messages = user("Extract as JSON: Ada is 36 and lives in Lima, Peru.")
    expected = Person(name="Ada", age=36, address=Address(city="Lima", country="Peru"))
    chat = await sdk.chat.completions.parse(
        model=granite, messages=messages, response_format=Person, max_tokens=60
    )
    response = await sdk.responses.parse(
        model=granite, input=messages, text_format=Person, max_output_tokens=60
    )
    assert chat.choices[0].message.parsed == response.output_parsed == expected


async def test_the_model_uses_the_servers_calculator(serve, granite):
    client = await serve(granite, server_tools="calc")
    calc = tool("calc", expression={"type": "string"})
    calc["function"]["description"] = "Evaluate an arithmetic expression"
    reply = await client.post(CHAT, messages=user("Calculate 1234 * 5678."), tools=[calc], max_tokens=70)
    assert [call["result"] for call in reply["cism_tool_calls"]] == [str(1234 * 5678)]
    assert str(1234 * 5678) in reply["choices"][0]["message"]["content"].replace(",", "")
