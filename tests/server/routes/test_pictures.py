"""Pictures through each protocol, and what the server will fetch."""

import json
from base64 import b64encode

import pytest
from aiohttp import web
from PIL import Image

from tests.server.harness import CHAT, COUNT, MESSAGES, RESPONSES, WEATHER, joined, user
from tests.tiny.seeing import data_url, file_of, picture

FILE = file_of(picture(60, 30))
URL, BASE64 = data_url(FILE), b64encode(FILE).decode()
TEXT = {"type": "text", "text": "What is it?"}
SAMPLED = {"seed": 3, "temperature": 1, "ignore_eos": True}


def chat_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def anthropic_part(**source):
    return {
        "type": "image",
        "source": source or {"type": "base64", "media_type": "image/png", "data": BASE64},
    }


@pytest.fixture
async def client(serve):
    return await serve("idefics3")


@pytest.fixture
async def host():
    """A site on loopback. Gives its port, and the paths that were asked for."""
    asked = []

    async def answer(request):
        asked.append(request.path)
        if "to" in request.query or request.path == "/loop":
            raise web.HTTPFound(request.query.get("to", "/loop"))
        return web.Response(
            body=FILE if request.path == "/a.png" else b"none", status=200 if "." in request.path else 404
        )

    app = web.Application()
    app.router.add_get("/{name}", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield runner.addresses[0][1], asked
    await runner.cleanup()


async def test_every_protocol_gives_the_same_reply(client):
    messages = user([chat_part(URL), TEXT])
    whole = await client.post(CHAT, messages=messages, **SAMPLED)
    text, count = whole["choices"][0]["message"]["content"], whole["usage"]["prompt_tokens"]
    assert count > 7 * 16 and "vision" in (await client.get("/v1/models"))["data"][0]["capabilities"]
    assert joined(await client.stream(CHAT, messages=messages, **SAMPLED)) == text
    ollama = [{"role": "user", "content": TEXT["text"], "images": [BASE64]}]
    assert (await client.choice(CHAT, messages=ollama, **SAMPLED))["message"]["content"] == text
    parts = [{"type": "input_image", "image_url": URL, "detail": "auto"}, TEXT | {"type": "input_text"}]
    response = await client.post(RESPONSES, input=user(parts), **SAMPLED)
    assert response["output"][0]["content"][0]["text"] == text
    blocks = user([anthropic_part(), TEXT])
    assert (await client.post(MESSAGES, messages=blocks, **SAMPLED))["content"][0]["text"] == text
    assert (await client.post(COUNT, messages=blocks))["input_tokens"] == count
    assert (await client.post("/v1/tokenize", messages=messages))["count"] == count
    other = user([chat_part(data_url(picture(60, 30, 1))), TEXT])
    assert (await client.choice(CHAT, messages=other, **SAMPLED))["message"]["content"] != text


async def test_a_tools_picture_is_seen_in_every_protocol(client):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    bodies = {
        CHAT: lambda parts: {
            "messages": [
                *user("?"),
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "c", "content": [TEXT, *[chat_part(URL)] * parts]},
            ],
            "tools": [WEATHER],
        },
        RESPONSES: lambda parts: {
            "input": [
                *user("?"),
                {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
                {
                    "type": "function_call_output",
                    "call_id": "c",
                    "output": [TEXT, *[{"type": "input_image", "image_url": URL}] * parts],
                },
            ]
        },
        MESSAGES: lambda parts: {
            "messages": [
                *user("?"),
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c", "name": "weather", "input": {}}],
                },
                *user(
                    [
                        {
                            "type": "tool_result",
                            "tool_use_id": "c",
                            "content": [TEXT, *[anthropic_part()] * parts],
                        }
                    ]
                ),
            ]
        },
    }
    for path, body in bodies.items():
        without, with_one = [
            await client.post(path, **body(parts), cache_salt=f"{path}{parts}") for parts in (0, 1)
        ]
        field = "prompt_tokens" if path == CHAT else "input_tokens"
        assert with_one["usage"][field] - without["usage"][field] > 7 * 16
        assert "left out" not in json.dumps(with_one)


async def test_a_damaged_picture_is_named_as_its_client_sent_it(client):
    cut = data_url(FILE[:300])
    broken = anthropic_part(type="base64", data=cut.partition(",")[2])
    for path, fields, place in (
        (CHAT, {"messages": user([chat_part(URL), chat_part(cut)])}, "messages[0].content[1]"),
        (CHAT, {"messages": [{"role": "user", "content": "?", "images": ["AAAA"]}]}, "messages[0].images[0]"),
        (
            RESPONSES,
            {"instructions": "a", "input": user([{"type": "input_image", "image_url": cut}])},
            "input[0].content[0]",
        ),
        (MESSAGES, {"system": "a", "messages": user([TEXT, broken])}, "messages[0].content[1]"),
    ):
        error = await client.refusal(path, **fields)
        assert error["param"] == place and "damaged" in error["message"]


async def test_no_path_is_opened_and_nothing_is_fetched_by_default(client, host, tmp_path):
    (port, asked), path = host, tmp_path / "a.png"
    path.write_bytes(FILE)
    parts = [chat_part(str(path)), chat_part(path.as_uri()), chat_part(f"http://127.0.0.1:{port}/a.png")]
    parts += [{"type": "image", "image": str(path), "path": str(path), "url": str(path)}]
    errors = [await client.refusal(CHAT, messages=user([part])) for part in parts]
    assert "--allow-media-host" in errors[2]["message"] and not asked


async def test_an_allowed_host_is_fetched_from_and_cannot_redirect_elsewhere(serve, host):
    port, asked = host
    client, site = await serve("idefics3", allow_media_host=f"127.0.0.1:{port}"), f"http://127.0.0.1:{port}"
    expected = await client.choice(CHAT, messages=user([chat_part(URL)]), **SAMPLED)
    for path in ("/a.png", "/moved?to=/a.png"):
        assert await client.choice(CHAT, messages=user([chat_part(site + path)]), **SAMPLED) == expected
    await client.post(COUNT, messages=user([anthropic_part(type="url", url=f"{site}/a.png")]))

    asked.clear()
    for url, words in (
        (f"{site}/moved?to=http://localhost:{port}/a.png", "redirects to a host"),
        (f"{site}/moved?to={client.url}/health", "redirects to a host"),
        (f"http://127.0.0.1:{port}@localhost:{port}/a.png", "does not fetch from"),
        (f"{site}/loop", "more than 5"),
        (f"{site}/absent", "answered 404"),
        (f"{site}/page.html", "not a JPEG"),
    ):
        assert words in (await client.refusal(CHAT, messages=user([chat_part(url)])))["message"]
    assert "/a.png" not in asked


async def test_a_photo_of_50_megapixels_works_though_so_much_text_is_refused(client):
    photo = file_of(Image.new("RGB", (8160, 6144), "teal"), "JPEG") + bytes(15 * 2**20)
    assert (await client.post(CHAT, messages=user([chat_part(data_url(photo))])))["usage"][
        "prompt_tokens"
    ] > 160
    error = await client.refusal(CHAT, 413, messages=user([chat_part(URL), TEXT | {"text": "a" * 9 * 2**20}]))
    assert "8 MiB for text" in error["message"]
