import asyncio

import pytest

from tests.server.harness import CHAT, ENDLESS, HELLO, TEXT, deltas, joined, parse_events, raw_request, says

FIELD = {CHAT: "content", TEXT: "text"}
BOTH = pytest.mark.parametrize("path", [CHAT, TEXT])


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


@BOTH
async def test_a_stream_has_one_identity_and_one_end(client, path):
    async with client.open(path, stream=True, ignore_eos=True) as response:
        chunks = parse_events(await response.text())
    assert response.content_type == "text/event-stream"
    assert (response.headers["Cache-Control"], response.headers["X-Accel-Buffering"]) == ("no-cache", "no")
    assert {(c["id"], c["created"]) for c in chunks} == {
        (response.headers["X-Request-Id"], chunks[0]["created"])
    }
    assert [c["choices"][0]["finish_reason"] for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert not any("usage" in chunk for chunk in chunks)
    counts = [chunk["cism_completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (1, 8)
    assert chunks[-1]["cism_tokens_per_second"] == pytest.approx(
        chunks[-1]["timings"]["tokens_per_second"], abs=0.1
    )
    assert chunks[-1]["timings"].keys() == {
        "queue_ms",
        "prefill_ms",
        "decode_ms",
        "tokens_per_second",
        "preemptions",
    }


async def test_each_choice_gets_its_role_once_and_first(client):
    fields = {"n": 3, "seed": 1, "max_tokens": 20}
    chunks, whole = await client.stream(CHAT, **fields), await client.post(CHAT, **fields)
    for index, choice in enumerate(whole["choices"]):
        roles = [delta.get("role") for delta in deltas(chunks, index)]
        assert roles == ["assistant"] + [None] * (len(roles) - 1)
        assert joined(chunks, index=index) == choice["message"]["content"]


@BOTH
async def test_usage_comes_last_when_asked_for(serve, path):
    client = await serve(no_prefix_cache=True, spec_k=0)
    *chunks, last = await client.stream(path, stream_options={"include_usage": True})
    assert all(chunk["usage"] is None and chunk["choices"] for chunk in chunks)
    assert (last["choices"], last["usage"]) == ([], (await client.post(path))["usage"])
    assert last["usage"]["spec_accept_rate"] is None


@BOTH
async def test_only_whole_characters_are_sent(client, path):
    text = "a😀本b"
    for limit, expected in [(1, "a"), (4, "a"), (5, "a😀"), (7, "a😀"), (9, text)]:
        fields = says(text) | {"max_tokens": limit}
        assert joined(await client.stream(path, **fields), FIELD[path]) == expected
        assert text_of(await client.choice(path, **fields)) == expected


@BOTH
async def test_sampled_bytes_join_up_to_the_unstreamed_text(client, path):
    fields = {"temperature": 2, "seed": 4, "max_tokens": 300, "ignore_eos": True}
    assert joined(await client.stream(path, **fields), FIELD[path]) == text_of(
        await client.choice(path, **fields)
    )


async def test_stop_strings_are_held_back_until_they_are_decided(serve, smollm2):
    client = await serve(smollm2)
    fields = {"prompt": "1, 2, 3,", "max_tokens": 12, "spec_k": 0}
    assert joined(await client.stream(TEXT, stop=["5, 6"], **fields), "text") == " 4, "
    chunks = await client.stream(TEXT, stop=["5, X"], **fields)
    assert joined(chunks, "text") == " 4, 5, 6, 7,"
    assert "5, 6" in [chunk["choices"][0]["text"] for chunk in chunks]


async def test_unicode_line_breaks_are_escaped(client):
    text = "a\u2028b\x85c\u2029"
    async with client.open(CHAT, stream=True, **says(text)) as response:
        raw = await response.text()
    assert raw.splitlines() == raw.split("\n")[:-1]
    assert joined(parse_events(raw)) == text


async def test_sentencepiece_keeps_the_first_space(serve):
    client = await serve("llama2")
    red = client.engine.encode("red")[-1]
    fields = {"prompt": "Roses are", "logit_bias": {red: 100}, "max_tokens": 2, "return_token_ids": True}
    choice = await client.choice(TEXT, **fields)
    assert choice["text"] == " red red" == joined(await client.stream(TEXT, **fields), "text")
    assert client.engine.decode(choice["prompt_token_ids"] + choice["token_ids"]) == "Roses are red red"


async def test_comments_flow_while_the_engine_is_busy(serve):
    client = await serve(sse_keepalive=0.01)
    async with client.engine_held():
        response = await client.open(CHAT, stream=True)
        assert [await response.content.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        assert await client.get("/health") == {"status": "ok"}
        assert await client.get("/ready") == {"status": "ready"}
    assert joined(parse_events(await response.text())) == text_of(await client.choice(CHAT))


async def test_comments_can_be_turned_off(serve):
    client = await serve(sse_keepalive=0)
    async with client.engine_held():
        response = await client.open(CHAT, stream=True)
        await asyncio.sleep(0.05)
    assert "keep-alive" not in await response.text()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
async def test_work_stops_when_the_client_leaves(serve, stage, stream):
    client = await serve(max_batch=16, prefill_chunk_tokens=1)

    async def leave(when, **fields):
        _, writer = await client.connect()
        writer.write(raw_request(TEXT, **ENDLESS | {"stream": stream} | fields))
        await client.until(when)
        writer.close()

    if stage == "queued":
        async with client.busy():
            await leave(lambda stats: stats["waiting"] == 16)
            stats = await client.until(lambda stats: not stats["waiting"])
            assert (stats["running"], stats["completion_tokens"]) == (16, 0)
    elif stage == "prefill":
        await leave(lambda stats: stats["blocks_used"], prompt=[5] * 4000)
        assert (await client.until_idle())["completion_tokens"] == 0
    else:
        await leave(lambda stats: stats["tokens_per_second"])
    assert (await client.until_idle())["completion_tokens"] < 16 * 2000


async def test_the_openai_client_reads_a_stream(client):
    async with client.sdk() as sdk:
        stream = await sdk.chat.completions.create(
            model="tiny-llama", messages=HELLO, max_tokens=8, stream=True
        )
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    assert text == text_of(await client.choice(CHAT))
