"""A generator, an embedder and a reranker on one server."""

import io
import subprocess
import sys

import pytest

from cism_server.cli import main
from tests import tiny
from tests.server.harness import CHAT, HELLO, RESPONSES, TEXT, server_process
from tests.tiny import pooling

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
BODIES = {EMBED: {"input": "a"}, RERANK: {"query": "a", "documents": ["b"]}}
GENERATING = {
    CHAT: {},
    TEXT: {},
    RESPONSES: {},
    f"{CHAT}/render": {},
    "/v1/tokenize": {"messages": HELLO},
    "/v1/nll": {"text": "hello world"},
    "/v1/cache/report": {"scrub_mb": 1, "decode_tokens": 2},
}


@pytest.fixture
def serve_all(serve, engine_for):
    return lambda *names: serve({name: engine_for(name) for name in names})


async def test_a_request_without_a_model_goes_to_the_only_one_that_can_serve_it(serve_all):
    client = await serve_all("bert", "llama", "bert-reranker")
    cards = {card["id"]: card["capabilities"] for card in (await client.get("/v1/models"))["data"]}
    assert (cards["bert"], cards["bert-reranker"]) == (["embedding"], ["rerank"])
    assert cards["llama"][:2] == ["completion", "chat"]
    assert (await client.post(EMBED, **BODIES[EMBED]))["model"] == "bert"
    assert (await client.post(RERANK, **BODIES[RERANK]))["model"] == "bert-reranker"
    for path, body in GENERATING.items():
        assert (await client.post(path, **body)).get("model", "llama") == "llama"


async def test_with_none_or_several_that_can_the_refusal_says_what_is_loaded(serve_all):
    client = await serve_all("bert", "xlm-roberta")
    assert "Say which `model`" in (await client.refusal(EMBED, **BODIES[EMBED]))["message"]
    error = await client.refusal(CHAT)
    assert (error["code"], error["param"]) == ("unsupported", "model")
    assert "xlm-roberta can do embedding" in error["message"]


async def test_a_model_refuses_what_it_cannot_do(serve_all):
    client = await serve_all("bert", "llama")
    measuring = {"/v1/bench/auto": {}, "/v1/bench/shootout": {"text": "hello world"}}
    for path, body in (GENERATING | measuring | {RERANK: BODIES[RERANK]}).items():
        error = await client.refusal(path, model="bert", **body)
        assert (path, error["code"], error["param"]) == (path, "unsupported", "model")
    assert "completion" in (await client.refusal(EMBED, model="llama", input="a"))["message"]


async def test_an_embedder_needs_no_room_for_output(serve):
    client = await serve("bert", context_length=8)
    counts = [await client.post("/v1/tokenize", text="a " * words) for words in (6, 7)]
    assert [(count["count"], count["fits_context"]) for count in counts] == [(8, True), (9, False)]


async def test_options_for_the_generator_leave_the_others_working(tiny_model):
    models = [str(tiny_model(name)) for name in ("bert", "llama", "bert-reranker")]
    options = ("--precision", "hybrid-int4", "--context-length", 1024, "--threads", 1)
    async with server_process(*models, *options) as (_, client, log):
        cards = (await client.get("/v1/models"))["data"]
        assert [card["precision"] for card in cards] == ["int8", "hybrid-int4", "int8"]
        assert log.count("runs at int8") == 2 and f"curl {client.url}{EMBED} " in log
        for path in (CHAT, EMBED, RERANK):
            await client.post(path, **BODIES.get(path, {}))


def test_a_hybrid_precision_that_suits_no_model_is_refused(tiny_model):
    models = [str(tiny_model(name)) for name in ("bert", "bert-reranker")]
    command = [
        sys.executable,
        "-m",
        "cism_server",
        "serve",
        *models,
        "--precision",
        "hybrid-fp4",
        "--port",
        "0",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode and "none of these models can run at hybrid-fp4" in result.stderr


@pytest.mark.parametrize("command", ["chat", "bench"])
def test_commands_that_generate_say_what_the_model_is_for(command, tiny_model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"hello")))
    assert main([command, str(tiny_model("bert")), "--threads", "1"]) != 0
    assert "It can do: embedding" in capsys.readouterr().err


def test_info_offers_only_the_precisions_that_an_embedder_takes(tiny_model, capsys):
    assert main(["info", str(tiny_model("bert"))]) == 0
    out = capsys.readouterr().out
    assert "context 600, for embedding" in out and "\nint8 " in out and "hybrid" not in out


async def test_a_request_without_a_model_finds_the_one_in_the_library_that_can_serve_it(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("CISM_CACHE_DIR", str(tmp_path / "packed"))
    for name in ("bert", "bert-reranker"):
        pooling.build(name, tmp_path / "library" / name)
    tiny.build("llama", tmp_path / "library" / "llama")
    async with server_process("--model-dir", tmp_path / "library", "--threads", 1) as (_, client, _):
        assert (await client.post(RERANK, **BODIES[RERANK]))["model"] == "bert-reranker"
        assert (await client.post(EMBED, **BODIES[EMBED]))["model"] == "bert"
