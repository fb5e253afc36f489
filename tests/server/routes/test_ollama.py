"""Ollama's routes give what OpenAI's do, in the shapes of Ollama's API document."""

import asyncio
import json
import math
from datetime import datetime

import pytest

from cism_core import Engine
from cism_server.errors import ApiError
from cism_server.http.keys import SERVICE
from cism_server.routes.ollama.request import keep_alive_seconds
from tests import tiny
from tests.server.harness import CHAT, HELLO, TEXT, WEATHER, says
from tests.tiny import pooling

SAMPLING = {"seed": 5, "temperature": 1}
OPTIONS = {"num_predict": 12, **SAMPLING}
COUNTS = {
    "total_duration",
    "load_duration",
    "prompt_eval_count",
    "prompt_eval_duration",
    "eval_count",
    "eval_duration",
}


async def lines(client, path, **fields):
    async with client.open(path, **fields) as response:
        assert (response.status, response.content_type) == (200, "application/x-ndjson"), (
            await response.text()
        )
        return [json.loads(line) for line in (await response.read()).splitlines()]


async def refusal(client, path, status, **fields):
    async with client.open(path, **fields) as response:
        assert response.status == status
        return (await response.json()).pop("error")


async def test_a_chat_streams_by_default_and_equals_openais(client):
    expected = await client.choice(CHAT, max_tokens=12, logprobs=True, **SAMPLING)
    fields = {"model": "tiny-llama:latest", "messages": HELLO, "options": OPTIONS, "logprobs": True}
    *parts, last = await lines(client, "/api/chat", **fields)
    whole = await client.post("/api/chat", stream=False, **fields)
    assert "".join(part["message"]["content"] for part in parts) == expected["message"]["content"]
    assert whole["message"] == {"role": "assistant", "content": expected["message"]["content"]}
    assert (
        [score for part in parts for score in part["logprobs"]]
        == whole["logprobs"]
        == expected["logprobs"]["content"]
    )
    assert not any(part["done"] for part in parts) and datetime.fromisoformat(last["created_at"]).tzinfo
    for end in (last, whole):
        assert (end["model"], end["done"], end["done_reason"], end["eval_count"]) == (
            "tiny-llama:latest",
            True,
            "length",
            12,
        )
        assert all(type(end[name]) is int for name in COUNTS)


async def test_generate_is_one_turn_unless_it_is_raw_or_the_model_has_no_template(serve):
    async def generate(client, **fields):
        return (
            await client.post("/api/generate", prompt="roses are", options=OPTIONS, stream=False, **fields)
        )["response"]

    chatting, base = await serve(), await serve("gpt2")
    turns = [{"role": "system", "content": "Be red."}, {"role": "user", "content": "roses are"}]
    expected = await chatting.choice(CHAT, messages=turns, max_tokens=12, **SAMPLING)
    assert await generate(chatting, system="Be red.") == expected["message"]["content"]
    assert (
        await generate(chatting, raw=True) == (await chatting.choice(TEXT, max_tokens=12, **SAMPLING))["text"]
    )
    assert await generate(base) == (await base.choice(TEXT, max_tokens=12, **SAMPLING))["text"]
    assert "infill" in await refusal(base, "/api/generate", 400, prompt="a", suffix="b")


async def test_thoughts_formats_and_calls(serve):
    client = await serve("qwen3")
    bias = {client.engine.tokenizer.added_ids["<think>"]: 100}
    fields = {
        "messages": HELLO,
        "stream": False,
        "options": SAMPLING | {"num_predict": 200},
        "format": {"enum": [7]},
    }
    thinks = await client.post("/api/chat", think=True, logit_bias=bias, thinking_token_budget=4, **fields)
    assert thinks["message"]["thinking"] and thinks["message"]["content"] == "7"
    assert (await client.post("/api/chat", think=False, **fields))["message"] == {
        "role": "assistant",
        "content": "7",
    }

    bias = {client.engine.tokenizer.added_ids["<tool_call>"]: 100}
    parts = await lines(
        client,
        "/api/chat",
        messages=HELLO,
        tools=[WEATHER],
        think=False,
        logit_bias=bias,
        options={"num_predict": 150},
    )
    calls = [call["function"] for part in parts for call in part["message"].get("tool_calls", ())]
    assert calls and all(
        call["name"] == "weather" and call["arguments"].keys() == {"city", "days"} for call in calls
    )
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [{"function": calls[0]}]},
        {"role": "tool", "tool_name": "weather", "content": "17"},
    ]
    reply = await client.post(
        "/api/chat", messages=history, tools=[WEATHER], stream=False, think=False, max_tokens=1
    )
    assert reply["done"]


async def test_errors_are_strings_and_the_key_is_needed(serve):
    client = await serve()
    assert "not found" in await refusal(client, "/api/chat", 404, model="absent", messages=HELLO)
    assert "keep_alive" in await refusal(client, "/api/chat", 400, keep_alive="soon")
    assert "`context`" in await refusal(client, "/api/generate", 400, prompt="a", context=[1])
    assert "--chat-template" in await refusal(
        client, "/api/generate", 400, prompt="a", template="{{ .Prompt }}"
    )
    assert "cism create" in await refusal(client, "/api/create", 400)
    assert "API key" in await refusal(await serve(api_key="secret"), "/api/chat", 401, **says("a"))


async def test_embeddings_equal_openais(serve, tmp_path):
    with Engine.from_pretrained(pooling.build("bert", tmp_path)) as engine:
        client = await serve(engine)
        texts = [f"roses {n}" for n in range(11)]
        expected = [each["embedding"] for each in (await client.post("/v1/embeddings", input=texts))["data"]]
        assert (await client.post("/api/embed", input=texts))["embeddings"] == expected
        assert (await client.post("/api/embeddings", prompt=texts[0])) == {"embedding": expected[0]}
        assert (await client.post("/api/embed", input=[]))["embeddings"] == []
        assert "tokens" in await refusal(client, "/api/embed", 400, input="a " * 900, truncate=False)


async def test_empty_requests_and_keep_alive_load_and_unload(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("CISM_CACHE_DIR", str(tmp_path / "store"))
    tiny.build("llama", tmp_path / "models/a")
    client = await serve({}, on_demand=True, model_dir=str(tmp_path / "models"), idle_unload=0)
    service = client.app[SERVICE]
    assert [model["name"] for model in (await client.get("/api/tags"))["models"]] == ["a:latest"]
    shown = await client.post("/api/show", model="a")
    assert shown["model_info"]["llama.context_length"] == 4096 and "tools" in shown["capabilities"]
    assert (await client.post("/api/chat", model="a", keep_alive=0))["done_reason"] == "unload"
    assert not service.registry.models
    for ending in (
        {"keep_alive": 0},
        {"keep_alive": "50ms", "prompt": "a", "stream": False, "max_tokens": 1},
    ):
        assert (await client.post("/api/generate", model="a"))["done_reason"] == "load"
        (running,) = (await client.get("/api/ps"))["models"]
        assert datetime.fromisoformat(running["expires_at"]).year > 2200
        await client.post("/api/generate", model="a", **ending)
        async with asyncio.timeout(20):
            await service.changes.wait_for(lambda: not service.registry.models)


def test_durations_are_read_as_go_reads_them():
    given = ["1h30m", "1.5s", "300", 7, "0", "-1m", -1, None]
    assert list(map(keep_alive_seconds, given)) == [5400, 1.5, 300, 7, 0, math.inf, math.inf, None]
    for wrong in ("", "m", "5 days", "1e3"):
        with pytest.raises(ApiError):
            keep_alive_seconds(wrong)
