import json
import random
import re

import pytest

from cism_server.routes.openai.response_tools import InputReader
from tests.server.harness import CHAT, CLOCK, HELLO, RESPONSES

FUNCTION = {"type": "function", **CLOCK["function"]}
NAMESPACE = {"type": "namespace", "name": "time", "description": "About time.", "tools": [FUNCTION]}


def custom(syntax, definition):
    return {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


@pytest.mark.parametrize("kind", ["web_search_call", "mcp_list_tools", "local_shell_call"])
async def test_a_hosted_tool_is_skipped_with_a_warning(client, kind):
    searched = [*HELLO, {"type": kind, "id": "ws_1", "status": "completed"}]
    plain = await client.post(RESPONSES, tools=[FUNCTION])
    reply = await client.post(RESPONSES, tools=[{"type": "web_search"}, FUNCTION], input=searched)
    assert reply["usage"]["input_tokens"] == plain["usage"]["input_tokens"]
    assert [warning.split("`")[1] for warning in reply["cism_warnings"]] == ["web_search", kind]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "clock"}])
async def test_a_call_into_a_namespace_comes_back_with_its_two_names(client, choice):
    fields = {"tools": [NAMESPACE], "tool_choice": choice, "parallel_tool_calls": False}
    (call,) = (await client.post(RESPONSES, max_output_tokens=200, **fields))["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "time", "clock")
    assert json.loads(call["arguments"])["zone"] in ("UTC", "CET")


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("regex", r'\*["\\é]{2,3}\nend'),
        ("lark", 'start: "*" marks LF "end"\nmarks: /["\\\\é]/{2,3}\n%import common.LF'),
    ],
)
async def test_a_custom_tool_gets_text_that_fits_its_grammar(client, syntax, definition):
    pattern = r'\*["\\é]{2,3}\nend'
    fields = {"tools": [custom(syntax, definition)], "tool_choice": {"type": "custom", "name": "patch"}}
    events = await client.stream(RESPONSES, max_output_tokens=200, **fields)
    (call,) = events[-1]["response"]["output"]
    assert call["type"] == "custom_tool_call" and re.fullmatch(pattern, call["input"])
    about = {
        kind: [e for e in events if e["type"].endswith(f"call_input.{kind}")] for kind in ("delta", "done")
    }
    assert "".join(event["delta"] for event in about["delta"]) == about["done"][0]["input"] == call["input"]
    assert "cism_warnings" not in events[-1]["response"]


async def test_calls_in_the_history_are_shown_as_the_model_wrote_them(client):
    items = [
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "x\ny"},
        {"type": "function_call", "call_id": "b", "name": "clock", "namespace": "time", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "done"},
    ]
    calls = [{"name": "patch", "arguments": {"input": "x\ny"}}, {"name": "time.clock"}]
    messages = [
        {"role": "assistant", "tool_calls": [{"function": call} for call in calls]},
        {"role": "tool", "content": "done"},
    ]
    usage = (await client.post(CHAT, messages=HELLO + messages))["usage"]
    again = (await client.post(RESPONSES, input=HELLO + items))["usage"]
    assert again["input_tokens"] == usage["prompt_tokens"]
    assert again["input_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 16


async def test_a_recursive_grammar_is_reported_as_not_enforced(client):
    reply = await client.post(RESPONSES, tools=[custom("lark", 'start: "a" start?')])
    assert "not enforced" in reply["cism_warnings"][0]


def test_the_input_is_read_whole_however_its_json_is_spelt_and_cut():
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices('a"\\\n:é🙂u}', k=8))
        arguments = json.dumps({"input": text}, ensure_ascii=generator.random() < 0.5)
        reader, size = InputReader(), generator.randint(1, 9)
        assert "".join(reader.feed(arguments[i : i + size]) for i in range(0, len(arguments), size)) == text
    assert InputReader().feed(r'{"input": "\ud83d\n\ude42"}') == "\ufffd\n\ufffd"


@pytest.mark.parametrize(
    ("result", "text"), [(None, ""), ({"ü": [1]}, '{"ü": [1]}'), (0, "0"), (False, "false")]
)
async def test_a_result_that_is_not_text_is_read_as_its_json(client, result, text):
    def chat(content):
        return client.prompt_text(messages=[*HELLO, {"role": "tool", "content": content}])

    async def tokens(output):
        reply = await client.post(
            RESPONSES, input=[*HELLO, {"type": "function_call_output", "output": output}]
        )
        return reply["usage"]["input_tokens"]

    assert await chat(result) == await chat(text)
    assert await tokens(result) == await tokens(text)
    error = await client.refusal(CHAT, messages=[{"role": "user", "content": result}])
    assert error["param"] == "messages[0].content"


async def test_empty_parameters_may_be_written_as_an_array(client):
    function = {"name": "f", "parameters": []}
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    reply = await client.post(
        RESPONSES, tools=[{"type": "function", **function}], max_output_tokens=100, **fields
    )
    choice = await client.choice(CHAT, tools=[{"function": function}], **fields)
    assert (
        reply["output"][0]["arguments"] == choice["message"]["tool_calls"][0]["function"]["arguments"] == "{}"
    )
