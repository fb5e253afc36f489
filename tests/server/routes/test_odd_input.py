"""A client's mistake is never a 5xx."""

import copy
import random

import pytest

from tests.server.harness import BATCH, CHAT, CLOCK, HELLO, MINIMAL, RESPONSES, TEXT, error_of, parse_events

ODD = [
    None,
    True,
    0,
    -1,
    2,
    0.5,
    1e300,
    2**64,
    "",
    "a",
    "\ud83d",
    "\0",
    [],
    [None],
    [[]],
    ["a"],
    [1],
    {},
    {"a": {}},
]
SHARED = {
    **{"temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1, "n": 1, "min_tokens": 1},
    **{"logit_bias": {"5": 1}, "stop": ["x"], "stop_token_ids": [9], "truncate_prompt_tokens": 30},
    **{"repetition_penalty": 1.1, "cache_salt": "s", "priority": 1, "spec_k": 2, "model": "tiny-llama"},
    **{"stream": True, "stream_options": {"include_usage": True}},
}
CALL = {"name": "clock", "arguments": '{"zone": "UTC"}'}
SCHEMA = {"name": "x", "schema": CLOCK["function"]["parameters"]}
FULL = {
    CHAT: {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "hi"}]},
            *HELLO,
            {"role": "assistant", "reasoning": "hm", "tool_calls": [{"id": "a", "function": CALL}]},
            {"role": "tool", "tool_call_id": "a", "content": "noon"},
        ],
        "tools": [CLOCK],
        "tool_choice": {"type": "function", "function": {"name": "clock"}},
        "response_format": {"type": "json_schema", "json_schema": SCHEMA},
        **{"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"bos_token": "b"}},
    },
    TEXT: {"prompt": ["a", [5, 6]], "echo": True, "logprobs": 1, "structured_outputs": {"regex": "a+"}},
    BATCH: {"prompts": ["a", [5]], "structured_outputs": {"choice": ["a", "b"]}, "stream": False},
    RESPONSES: {
        "input": [*HELLO, {"type": "function_call", **CALL}, {"type": "function_call_output", "output": "1"}],
        "tools": [{"type": "function", **CLOCK["function"]}],
        "text": {"format": {"type": "json_schema", **SCHEMA}},
        **{"instructions": "hi", "reasoning": {"effort": "low"}, "metadata": {"a": "b"}, "top_logprobs": 1},
    },
}


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("path", FULL)
async def test_any_value_anywhere_is_served_or_refused(serve, path):
    client, rng = await serve(context_length=40), random.Random(0)
    statuses = set()
    for _ in range(300):
        body = copy.deepcopy(MINIMAL[path] | SHARED | FULL[path])
        container, key = rng.choice(list(places(body)))
        container[key] = rng.choice(ODD)
        async with client.open(path, **body) as response:
            statuses.add(response.status)
            assert response.status in (200, 400, 404), (body, await response.text())
            if response.status != 200:
                await error_of(response, response.status)
            elif response.content_type == "text/event-stream":
                assert not any("error" in event for event in parse_events(await response.text())), body
    assert statuses >= {200, 400}
    await client.until_idle()


@pytest.mark.parametrize(
    "head",
    [
        b"GET /v1/models/%ff%00 HTTP/1.1\r\nHost: localhost",
        b"GET /v1/models HTTP/1.1\r\nHost: \xff[",
        b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nOrigin: \xff",
        b"OPTIONS / HTTP/1.1\r\nHost: localhost\r\nOrigin: a\r\nAccess-Control-Request-Method: POST\r\n"
        b"Access-Control-Request-Headers: \xff",
        b"POST /v1/completions HTTP/1.0",
    ],
)
async def test_odd_headers_are_answered(serve, head):
    reader, writer = await (await serve(allow_origin="*")).connect()
    writer.write(head + b"\r\n\r\n")
    assert int((await reader.readline()).split()[1]) < 500
    writer.close()
