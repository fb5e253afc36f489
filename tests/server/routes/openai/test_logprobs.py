import numpy as np
import pytest

from cism_core import Engine
from tests.server.harness import CHAT, TEXT, says
from tests.tiny import build


def log_softmax(engine, ids):
    logits = engine.logits(ids, all_positions=True).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


async def test_chat_scores_are_raw(client):
    fields = {"temperature": 0.5, "top_p": 0.05, "seed": 1, "logit_bias": {0xE2: 100}, "max_tokens": 3}
    reply = await client.post(CHAT, logprobs=True, top_logprobs=5, return_token_ids=True, **fields)
    (choice,) = reply["choices"]
    rows = log_softmax(client.engine, reply["prompt_token_ids"] + choice["token_ids"])[-4:-1]
    for entry, row in zip(choice["logprobs"]["content"], rows, strict=True):
        assert (entry["token"], entry["bytes"]) == ("bytes:\\xe2", [0xE2])
        assert entry["logprob"] == pytest.approx(row[0xE2], abs=1e-4)
        leaders = np.argsort(-row[: client.engine.tokenizer.token_count])[:5]
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row[leaders], abs=1e-4)
        assert [bytes(top["bytes"]) for top in entry["top_logprobs"]] == [
            client.engine.tokenizer.token_bytes(token) for token in leaders
        ]


async def test_scores_have_a_floor(serve, tmp_path):
    client = await serve(Engine.from_pretrained(build("granite4", tmp_path, logits_scaling=1e-5), threads=1))
    fields = says("z")
    assert (await client.choice(CHAT, logprobs=True, **fields))["logprobs"]["content"][0][
        "logprob"
    ] == -9999.0
    assert (await client.choice(TEXT, logprobs=0, **fields))["logprobs"]["token_logprobs"][0] == -9999.0


async def test_streamed_chat_scores_join_up(client):
    fields = {"logprobs": True, "top_logprobs": 2, "temperature": 1, "seed": 2, "max_tokens": 30}
    scores = [chunk["choices"][0]["logprobs"] for chunk in await client.stream(CHAT, **fields)]
    streamed = [entry for part in scores if part for entry in part["content"]]
    assert streamed == (await client.choice(CHAT, **fields))["logprobs"]["content"]
    assert (await client.choice(CHAT))["logprobs"] is None


async def test_echo_scores_the_prompt_and_keeps_a_final_eos(client):
    eos = client.engine.tokenizer.added_ids["</s>"]
    fields = {
        "prompt": [[11, 12, 13]],
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "logit_bias": {eos: 100},
    }
    choice = await client.choice(TEXT, **fields)
    scores, rows = choice["logprobs"], log_softmax(client.engine, [11, 12, 13])
    assert (choice["text"], choice["finish_reason"]) == ("\x0b\x0c\r", "stop")
    assert (scores["tokens"], scores["text_offset"]) == (["\x0b", "\x0c", "\r", "</s>"], [0, 1, 2, 3])
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1:] == pytest.approx(rows[[0, 1, 2], [12, 13, eos]], abs=1e-4)
    assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(
        rows[:, :519].max(1), abs=1e-4
    )


async def test_prompt_scores_alone_are_the_same_when_cached(client):
    prompt = list(range(40, 100))
    fields = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    cold = await client.choice(TEXT, **fields)
    assert (await client.post(TEXT, prompt=prompt))["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert await client.choice(TEXT, **fields) == cold
    assert cold["text"] == bytes(prompt).decode()
    assert -np.mean(cold["logprobs"]["token_logprobs"][1:]) == pytest.approx(client.engine.nll(prompt))


@pytest.mark.parametrize("model", ["llama", "llama2"])
async def test_offsets_point_into_the_echoed_text(serve, model):
    client = await serve(model)
    fields = {"prompt": "roses 本 are", "echo": True, "logprobs": 0, **says(" red 😀 and blue")}
    choice = await client.choice(TEXT, **fields)
    scores = choice["logprobs"]
    assert choice["text"] == "roses 本 are red 😀 and blue"
    for word in (" are", " red", " blue"):
        assert scores["text_offset"][scores["tokens"].index(word)] == choice["text"].index(word)
    parts = [chunk["choices"][0]["logprobs"] for chunk in await client.stream(TEXT, **fields)]
    assert {name: [value for part in parts for value in part[name]] for name in scores} == scores
