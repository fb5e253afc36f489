"""Anthropic's routes on tiny models. `tests/clients` drives them with the `anthropic` package."""

import asyncio
import json
import logging
import re

import pytest

from cism_server.errors import ApiError
from cism_server.http.keys import SERVICE
from tests.server.harness import CHAT, CLOCK, COUNT, HELLO, MESSAGES, WEATHER, says, user

TOOLS = [
    {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]}
    for tool in (WEATHER, CLOCK)
]
THINKING = {"type": "adaptive"}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def parse_events(body):
    events = [(name, json.loads(data)) for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", body)]
    assert len(events) == body.count("\n\n")
    assert all(name == data["type"] for name, data in events)
    return [data for _, data in events]


def assemble(events):
    """The message that a stream describes. It fails on events out of order."""
    start, *middle, ending, stop = (event for event in events if event["type"] != "ping")
    assert [e["type"] for e in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    blocks, is_open = [], False
    for event in middle:
        if event["type"] == "content_block_start":
            assert not is_open
            blocks.append(event["content_block"])
        else:
            assert is_open
        for field, part in event.get("delta", {}).items():
            if field != "type":
                blocks[-1][field] = blocks[-1].get(field, "") + part
        assert event["index"] == len(blocks) - 1
        is_open = event["type"] != "content_block_stop"
    assert not is_open
    for block in blocks:
        if block["type"] == "tool_use":
            block["input"] = json.loads(block.pop("partial_json"))
    return start["message"] | ending.pop("delta") | ending | {"type": "message", "content": blocks}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request):
    async def ask(client, **fields):
        async with client.open(MESSAGES, stream=request.param, **fields) as response:
            assert response.status == 200, await response.text()
            message = (
                assemble(parse_events(await response.text())) if request.param else await response.json()
            )
            assert response.headers["Request-Id"] == message["id"]
            return message

    return ask


async def prompt_of(client, **fields):
    """The text that the model reads."""
    prompts = []
    with pytest.MonkeyPatch.context() as patch:
        metrics = client.app[SERVICE].metrics
        patch.setattr(metrics, "observe", lambda _, request, __: prompts.append(request.prompt))
        reply = await client.post(MESSAGES, max_tokens=1, **fields)
    assert (await client.post(COUNT, **fields))["input_tokens"] == len(prompts[0])
    return client.engine.decode(prompts[0], keep_special=True), reply.get("cism_warnings", [])


async def error_of(response, status):
    assert response.status == status, await response.text()
    body = await response.json()
    assert body["type"] == "error"
    return body["error"]


async def test_a_message_is_the_same_reply_as_a_chat(client, ask):
    fields = {"seed": 3, "temperature": 1, "top_k": 20, "ignore_eos": True}
    system = "the roses are red " * 8
    chat = await client.post(CHAT, messages=[{"role": "system", "content": system}, *HELLO], **fields)
    message = await ask(client, system=system, **fields)
    assert message["content"] == [text(chat["choices"][0]["message"]["content"])]
    assert (message["stop_reason"], message["stop_sequence"]) == ("max_tokens", None)
    usage, prompt_tokens = message["usage"], chat["usage"]["prompt_tokens"]
    assert usage["cache_read_input_tokens"] == (prompt_tokens - 1) // 16 * 16
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == prompt_tokens
    assert usage["output_tokens"] == 8


async def test_each_way_to_end_has_its_reason(serve, ask):
    client = await serve(context_length=40)
    assert (await ask(client, **says("red")))["stop_reason"] == "end_turn"
    stopped = await ask(client, **says("red;blue"), stop_sequences=["X", ";"])
    assert (stopped["content"], stopped["stop_reason"]) == ([text("red")], "stop_sequence")
    assert stopped["stop_sequence"] == ";"
    full = await ask(client, max_tokens=32_000, ignore_eos=True)
    assert full["stop_reason"] == "model_context_window_exceeded"


async def test_a_call_is_a_block_with_its_input(client, ask):
    for choice in ({"type": "tool", "name": "clock"}, {"type": "any", "disable_parallel_tool_use": True}):
        message = await ask(client, tools=TOOLS, tool_choice=choice, max_tokens=200)
        (call,) = message["content"]
        assert (call["type"], message["stop_reason"]) == ("tool_use", "tool_use")
        assert call["name"] == choice.get("name", call["name"])
        assert call["input"].keys() == {"clock": {"zone"}, "weather": {"city", "days"}}[call["name"]]


async def test_a_call_that_is_cut_short_is_reported(client):
    fields = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}}
    length = (await client.post(MESSAGES, **fields, max_tokens=200))["usage"]["output_tokens"]
    message = await client.post(MESSAGES, **fields, max_tokens=length - 8)
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})
    assert "not whole" in message["cism_warnings"][0]


@pytest.mark.parametrize("place", ["output_config", "output_format"])
async def test_the_answer_is_held_to_a_schema(client, place):
    form = {"type": "json_schema", "schema": TOOLS[1]["input_schema"]}
    fields = {place: {"format": form} if place == "output_config" else form}
    (block,) = (await client.post(MESSAGES, **fields, max_tokens=99))["content"]
    assert json.loads(block["text"])["zone"] in ("UTC", "CET")
    form["schema"] = {"not": {"type": "string", "minLength": 2}}
    async with client.open(MESSAGES, **fields) as response:
        assert (await error_of(response, 400))["param"].startswith(place)


async def test_a_history_reads_as_its_chat_does(client):
    calls = [("a", "weather", {"city": "Oslo"}), ("b", "clock", {})]
    messages = [
        {"role": "user", "content": [text("one"), text("two", **CACHED)]},
        {"role": "user", "content": "three"},
        {
            "role": "assistant",
            "content": [
                text("I will "),
                text("look."),
                *(
                    {"type": "tool_use", "id": key, "name": name, "input": given}
                    for key, name, given in calls
                ),
            ],
        },
        {
            "role": "user",
            "content": [
                text("Go on."),
                {"type": "tool_result", "tool_use_id": "a", "content": [text("17"), text("rain")]},
                {"type": "tool_result", "tool_use_id": "b", "content": "no clock", "is_error": True},
            ],
        },
    ]
    past = [{"id": key, "function": {"name": name, "arguments": given}} for key, name, given in calls]
    chat = [
        {"role": "system", "content": "Be\n\nbrief."},
        *user("one\n\ntwo\n\nthree"),
        {"role": "assistant", "content": "I will look.", "tool_calls": past},
        {"role": "tool", "tool_call_id": "a", "content": "17\n\nrain"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: no clock"},
        *user("Go on."),
    ]
    read = await prompt_of(client, system=[text("Be"), text("brief.")], messages=messages, tools=TOOLS)
    assert read == (await client.prompt_text(messages=chat, tools=[WEATHER, CLOCK]), [])
    assert "Tools:" not in (await prompt_of(client, tools=TOOLS, tool_choice={"type": "none"}))[0]


async def test_thoughts_that_are_sent_back_reach_the_template(serve):
    client = await serve(chat_template="{% for m in messages %}({{ m.reasoning_content }}){% endfor %}")
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm", "signature": "x"}]}
    assert await prompt_of(client, messages=[*HELLO, thought, *HELLO]) == ("()(hm)()", [])


async def test_a_final_answer_is_continued(client):
    begun, empty = ({"role": "assistant", "content": words} for words in ("roses are", []))
    assert (await prompt_of(client, messages=[*HELLO, begun]))[0].endswith("assistant\nroses are")
    assert await prompt_of(client, messages=[*HELLO, empty]) == await prompt_of(client)


async def test_documents_of_text_are_read(client):
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    found = {"type": "search_result", "title": "U", "source": "S", "content": [text("R")]}
    assert "\nT\n\nD\n\nU\n\nS\n\nR<" in (await prompt_of(client, messages=user([document, found])))[0]


@pytest.mark.parametrize(
    "system",
    [
        [
            text("x-anthropic-billing-header: cc_version=2.1.1; cc_entrypoint=cli; cch=a5145;"),
            text("Be brief."),
        ],
        "x-anthropic-billing-header: cc_version=2.1.1; cch=a5145\r\nBe brief.",
        "x-anthropic-billing-header: cc_version=2.1.1; cch=a5145;Be brief.",
        "x-anthropic-billing-header: any other form\n\nBe brief.",
    ],
)
async def test_the_billing_line_is_dropped(client, system):
    expected = await prompt_of(client, system="Be brief.")
    assert await prompt_of(client, system=system) == expected
    assert await prompt_of(client, messages=[{"role": "system", "content": system}, *HELLO]) == expected


async def test_what_an_agent_sends_is_served_and_what_is_skipped_is_named(client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    searched = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "error"}},
        {"type": "tool_use", "id": "a", "name": "clock", "input": {}},
    ]
    body = {
        "messages": [
            *HELLO,
            {"role": "assistant", "content": searched},
            *user([{"type": "tool_result", "tool_use_id": "a", "content": [image], **CACHED}]),
        ],
        "tools": [TOOLS[1] | CACHED, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "max_tokens": 1,
    }
    warnings = (await client.post(f"{MESSAGES}?beta=true", **body))["cism_warnings"]
    named = ("own tools", "web_search_20250305", "context_management", "not text", "`thinking`")
    assert [word in warning for word, warning in zip(named, warnings, strict=True)] == [True] * 5


async def test_a_model_thinks_only_when_asked(serve, ask):
    client = await serve("qwen3")
    assert (await ask(client, **says("red")))["content"] == [text("red")]
    close = client.engine.tokenizer.added_ids["</think>"]
    fields = {"logit_bias": {ord("Z"): 100, close: 80}, "repetition_penalty": 100, **says("red")}
    message = await ask(client, thinking=THINKING, **fields)
    assert message["content"] == [{"type": "thinking", "thinking": "Z", "signature": ""}, text("red")]
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 2}


async def test_a_prompt_is_counted_even_if_it_does_not_fit(client):
    messages = user("X" * 5000)
    assert (await client.post(COUNT, messages=messages))["input_tokens"] > 5000
    async with client.open(MESSAGES, messages=messages) as response:
        assert (await error_of(response, 400))["message"].startswith("prompt is too long")


async def test_a_mistake_names_its_field(client):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}]}
    hosted = [{"type": "bash_20250124", "name": "bash"}]
    mistakes = [
        ({"messages": user([{"type": "image", "source": {"type": "url"}}])}, "messages[0].content"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content"),
        ({"messages": user([{"type": "tool_result", "content": [7]}])}, "messages[0].content"),
        ({"messages": [*HELLO, call]}, "messages"),
        ({"messages": []}, "messages"),
        ({"stop_sequences": ["a"] * 99}, "stop_sequences"),
        ({"tools": hosted, "tool_choice": {"type": "tool", "name": "bash"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"n": 2}, "n"),
    ]
    for fields, param in mistakes:
        async with client.open(MESSAGES, **fields) as response:
            error = await error_of(response, 400)
        assert (error["type"], error["param"]) == ("invalid_request_error", param)


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
async def test_the_guards_answer_in_its_shape(serve, caplog, path):
    caplog.set_level(logging.INFO, "cism")
    client = await serve(api_key="sesame", allow_origin="http://app.test")
    key = {"x-api-key": "sesame"}
    for headers in (key, key | {"Authorization": "Bearer other"}, {"Authorization": "Bearer sesame"}):
        await client.post(path, headers=headers)
    refusals = [
        ({"x-api-key": "wrong"}, {}, 401, "authentication_error"),
        (key | {"Origin": "http://other.test"}, {}, 403, "permission_error"),
        (key, {"model": "absent"}, 404, "not_found_error"),
    ]
    for headers, fields, status, kind in refusals:
        async with client.open(path, headers, **fields) as response:
            assert (await error_of(response, status))["type"] == kind
        assert f"Refused POST {path} status={status}" in caplog.text
    async with client.session.get(client.url + path, headers=key) as response:
        await error_of(response, 405)
    async with client.open(path, key | {"Origin": "http://app.test"}) as response:
        assert "Request-Id" in response.headers["Access-Control-Expose-Headers"].split(", ")


async def test_its_clients_get_the_models_in_their_shape(client):
    async with client.session.get(f"{client.url}/v1/models", headers={"anthropic-version": "1"}) as response:
        page = await response.json()
    assert [(model["type"], model["max_input_tokens"]) for model in page["data"]] == [("model", 4096)]
    assert (page["has_more"], page["last_id"]) == (False, "tiny-llama")


async def test_a_full_queue_is_a_rate_limit(serve):
    client = await serve(queue_size=1)
    async with client.busy(n=1), client.open(MESSAGES) as response:
        assert (await error_of(response, 429))["type"] == "rate_limit_error"


async def test_a_quiet_stream_gets_pings_and_a_late_failure_is_an_event(serve):
    client = await serve(sse_keepalive=0.01)
    async with client.engine_held(), client.open(MESSAGES, stream=True) as response, asyncio.timeout(30):
        assert parse_events((await response.content.readuntil(b"\n\n")).decode()) == [{"type": "ping"}]
        (job,) = client.app[SERVICE].jobs
        job.fail(ApiError("server_unavailable", "The server is shutting down."))
        last = parse_events((await response.content.read()).decode())[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")
