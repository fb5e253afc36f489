import json
import re

import jsonschema
import pytest

from tests import tiny
from tests.server.harness import CHAT, CLOCK, HELLO, TEXT, WEATHER, deltas, joined, says, spells, tool

SHORT = {"type": "string", "maxLength": 4}
SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 400}
NAMED = {"type": "function", "function": {"name": "clock"}}


def following(schema, **fields):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **fields}}
    }


def record(**properties):
    return tool("", **properties)["function"]["parameters"]


def calls_of(choice):
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in choice["message"]["tool_calls"]
    ]


def tag(client, text):
    return client.engine.tokenizer.added_ids[text]


@pytest.mark.parametrize(
    "schema",
    [
        record(z={"$ref": "#/$defs/Leaf"}, a={"type": ["boolean", "null"]})
        | {"$defs": {"Leaf": record(n=SHORT)}},
        record(value={"enum": [1, 2]}, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        record(text={"type": "string", "maxLength": 50000}, digit={"type": "string", "pattern": "^\\d$"}),
        record(digit={"type": "string", "pattern": "\\d"}),
    ],
)
async def test_schemas_are_enforced_with_keys_in_order(client, schema):
    quick = {ord('"'): 6, ord("7"): 4}
    reply = await client.post(CHAT, n=4, logit_bias=quick, **SAMPLED, **following(schema))
    for choice in reply["choices"]:
        document = json.loads(choice["message"]["content"])
        jsonschema.validate(document, schema)
        assert list(document) == list(schema["properties"])


async def test_whitespace_is_bounded(client):
    pushing = {ord("\n"): 100, ord(" "): 90}
    choice = await client.choice(
        CHAT, logit_bias=pushing, **SAMPLED, **following(record(ok={"type": "boolean"}))
    )
    assert choice["finish_reason"] == "stop"
    assert json.loads(choice["message"]["content"]).keys() == {"ok"}


async def test_json_object_is_any_object(client):
    choice = await client.choice(
        CHAT, response_format={"type": "json_object"}, logit_bias={ord("{"): 100, ord("}"): 100}
    )
    assert json.loads(choice["message"]["content"]) == {}


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[a-c]{3}-\d"}, r"[a-c]{3}-\d"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"json": {"type": "boolean"}}, "true|false"),
    ],
)
async def test_structured_outputs(client, structure, pattern):
    reply = await client.post(TEXT, n=4, structured_outputs=structure, **SAMPLED)
    assert all(re.fullmatch(pattern, choice["text"]) for choice in reply["choices"])


async def test_an_unenforceable_keyword_is_refused_if_strict_and_else_reported(client):
    tags = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "maxItems": 2}
    lax = tool("label", tags=tags)
    strict = {"type": "function", "function": lax["function"] | {"strict": True}}
    for fields in (following(record(tags=tags), strict=True), {"tools": [strict]}):
        error = await client.refusal(CHAT, **fields)
        assert error["code"] == "unsupported_schema"
        assert "uniqueItems" in error["message"]
    assert (await client.choice(CHAT, tools=[lax], tool_choice="required", **SAMPLED))[
        "finish_reason"
    ] == "tool_calls"
    schema = record(tags=tags)
    others = [{"guided_json": schema}, {"json_schema": schema}, {"structured_outputs": {"json": schema}}]
    for fields in (following(schema), {"tools": [lax]}, *others):
        [warning] = (await client.post(CHAT, **fields))["cism_warnings"]
        assert '"uniqueItems" at #/properties/tags' in warning


@pytest.mark.parametrize("model", ["llama", "llama2", "llama3"])  # tags, the built-in prompt, bare JSON
async def test_streamed_calls_join_up_to_the_unstreamed_ones(serve, model):
    client = await serve(model)
    fields = {"tools": [WEATHER, CLOCK], "tool_choice": "required", "min_tokens": 100, **SAMPLED}
    whole, chunks = await client.choice(CHAT, **fields), await client.stream(CHAT, **fields)
    assert whole["finish_reason"] == chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    assert whole["message"]["content"] is None
    assert len({call["id"] for call in whole["message"]["tool_calls"]}) > 1

    fragments = [call for delta in deltas(chunks) for call in delta.get("tool_calls", [])]
    for index, (name, arguments) in enumerate(calls_of(whole)):
        first, *rest = own = [call for call in fragments if call["index"] == index]
        assert (first["type"], first["function"]["name"], first["id"][:5]) == ("function", name, "call_")
        assert all(
            call.keys() == {"index", "function"} and call["function"].keys() == {"arguments"} for call in rest
        )
        assert "".join(call["function"]["arguments"] for call in own) == arguments
        declared = WEATHER if name == "weather" else CLOCK
        jsonschema.validate(json.loads(arguments), declared["function"]["parameters"])


async def test_a_tool_without_parameters_gets_an_empty_object(client):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    assert calls_of(await client.choice(CHAT, tools=tools, tool_choice=NAMED, **SAMPLED)) == [("clock", "{}")]


async def test_past_arguments_are_parsed_for_the_template(client):
    def history(arguments):
        call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": arguments}}
        return [*HELLO, {"role": "assistant", "tool_calls": [call]}]

    assert '"arguments": {"zone": "é"}}' in await client.prompt_text(messages=history('{"zone":"\\u00e9"}'))
    assert '"arguments": {}}' in await client.prompt_text(messages=history(""))
    assert '{"raw_arguments": "{\\"zone"}' in await client.prompt_text(messages=history('{"zone'))
    error = await client.refusal(CHAT, messages=history("[" * 5000))
    assert error["param"] == "messages[1].tool_calls[0].function.arguments"


async def test_every_tool_choice(client):
    eager = {"tools": [WEATHER, CLOCK], "logit_bias": {tag(client, "<tool_call>"): 100}, **SAMPLED}
    named = await client.choice(CHAT, tool_choice=NAMED, **eager)
    assert ([name for name, _ in calls_of(named)], named["finish_reason"]) == (["clock"], "tool_calls")
    for mode in ("auto", "required"):
        single = await client.choice(CHAT, tool_choice=mode, parallel_tool_calls=False, **eager)
        assert (len(calls_of(single)), single["finish_reason"]) == (1, "tool_calls")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
    assert {name for name, _ in calls_of(await client.choice(CHAT, tool_choice=allowed, **eager))} == {
        "clock"
    }
    assert "tool_calls" not in (await client.choice(CHAT, tool_choice="none", **eager))["message"]
    assert (await client.refusal(CHAT, tools=[WEATHER], tool_choice=NAMED))["param"] == "tool_choice"


async def test_a_cut_call_ends_in_length(client):
    fields = {"tools": [CLOCK], "tool_choice": "required", "parallel_tool_calls": False}
    needed = (await client.post(CHAT, max_tokens=200, **fields))["usage"]["completion_tokens"]
    for limit in range(1, needed - 4, 3):
        assert (await client.choice(CHAT, max_tokens=limit, **fields))["finish_reason"] == "length"


@pytest.mark.parametrize("template", ["xml", "pythonic", "gemma_calls"])
async def test_a_client_gets_json_whatever_the_model_writes(serve, template):
    client = await serve(chat_template=tiny.template(template))
    value = {"code": "12", "note": 'it\'s "so"\n</parameter>\n.', "tags": [None, True]}
    tools = [tool("clock", **{key: {"const": item} for key, item in value.items()})]
    fields = {"model": "", "messages": HELLO, "tools": tools, "tool_choice": NAMED, **SAMPLED}
    async with client.sdk() as sdk:
        [whole] = (await sdk.chat.completions.create(**fields)).choices
        pieces = [
            call.function.arguments
            async for chunk in await sdk.chat.completions.create(stream=True, **fields)
            for call in chunk.choices[0].delta.tool_calls or ()
        ]
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert "".join(pieces) == whole.message.tool_calls[0].function.arguments
    assert json.loads("".join(pieces)) == value


async def test_a_plain_reply_has_no_tool_calls_key(client):
    fields = {"tools": [CLOCK], "logit_bias": {65: 100}}
    assert (await client.choice(CHAT, **fields))["message"] == {"role": "assistant", "content": "A" * 8}
    assert not any("tool_calls" in delta for delta in deltas(await client.stream(CHAT, **fields)))


async def test_tools_and_a_schema_allow_either(client):
    fields = {
        "tools": [CLOCK],
        "parallel_tool_calls": False,
        **following(record(ok={"type": "boolean"})),
        **SAMPLED,
    }
    call = await client.choice(CHAT, logit_bias={tag(client, "<tool_call>"): 100}, **fields)
    document = await client.choice(CHAT, logit_bias={ord("{"): 100}, **fields)
    assert calls_of(call)[0][0] == "clock"
    assert json.loads(document["message"]["content"]).keys() == {"ok"}


async def test_thoughts_are_split_from_content_and_a_schema_starts_after_them(serve):
    client = await serve("qwen3")
    fields = says("done") | spells(ord("Q"), ord("Z"), tag(client, "</think>"))
    reply, chunks = await client.post(CHAT, **fields), await client.stream(CHAT, **fields)
    expected = {"content": "done", "reasoning": "QZ", "reasoning_content": "QZ"}
    assert reply["choices"][0]["message"] == {"role": "assistant", **expected}
    assert {field: joined(chunks, field) for field in expected} == expected
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3

    cut = await client.post(CHAT, **fields | {"max_tokens": 2})
    assert cut["choices"][0]["message"]["content"] == ""
    assert cut["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2

    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert (await client.choice(CHAT, **says("done"), **off))["message"] == {
            "role": "assistant",
            "content": "done",
        }
