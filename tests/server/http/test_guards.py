"""Who may call."""

import logging

import pytest

from tests.server.harness import CHAT, error_of

KEY = "sk-sésame"
BEARER = {"Authorization": f"Bearer {KEY}"}
PAGE = "https://app.example"
PUBLIC = {"/", "/health", "/ready", "/openapi.json"}
OPERATOR = [
    "/v1/models/load",
    "/v1/models/unload",
    "/v1/models/runtime",
    "/v1/cache/report",
    "/v1/bench/auto",
]


async def status(client, path="/v1/models", method="GET", **headers):
    async with client.session.request(method, client.url + path, headers=headers) as response:
        return response.status


async def test_every_route_but_the_public_ones_needs_the_key(serve):
    client = await serve(api_key=KEY)
    paths = (await client.get("/openapi.json"))["paths"]
    for path, operations in {**paths, "/nowhere": {"get": {"security": ["key"]}}}.items():
        for method, operation in operations.items():
            assert (
                (await status(client, path, method) == 401)
                == (path not in PUBLIC)
                == bool(operation["security"])
            )
    assert await status(client, "/metrics", **BEARER) == await status(client, **BEARER) == 200
    assert await status(client, Authorization=f"bearer  {KEY}") == 200


@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", KEY])
async def test_a_wrong_key_is_a_401(serve, given):
    client = await serve(api_key=KEY)
    async with client.open(CHAT, headers={"Authorization": given}) as response:
        error = await error_of(response, 401)
    assert (error["code"], error["type"]) == ("invalid_api_key", "authentication_error")
    assert response.headers["WWW-Authenticate"] == "Bearer"


async def test_the_key_comes_from_the_environment_unless_turned_off(serve, monkeypatch):
    monkeypatch.setenv("CISM_API_KEY", KEY)
    assert await status(await serve(api_key=None)) == 401
    assert await status(await serve(api_key="")) == 200


async def test_neither_the_key_nor_a_prompt_is_logged(serve, caplog):
    caplog.set_level(logging.DEBUG)
    client = await serve(api_key="sk-secret")
    headers = {"Authorization": "Bearer sk-secret"}
    reply = await client.post(CHAT, headers=headers, messages=[{"role": "user", "content": "my secret"}])
    reader, writer = await client.connect()
    writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization Bearer sk-secret\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    assert reply["id"] in caplog.text
    assert "secret" not in caplog.text


async def test_only_its_own_and_allowed_origins_may_call(serve):
    client = await serve(allow_origin=PAGE)
    assert await status(client, Origin=client.url) == await status(client, Origin=PAGE) == 200
    for origin in ("https://other.example", f"{PAGE}.other.example", "null", "http://127.0.0.1:1"):
        async with client.open(CHAT, headers={"Origin": origin}) as response:
            assert (await error_of(response, 403))["code"] == "forbidden"
        assert "Access-Control-Allow-Origin" not in response.headers
    assert await status(await serve(allow_origin="*"), Origin="https://other.example") == 200


async def test_a_preflight_needs_no_key_and_every_reply_names_the_origin(serve):
    client = await serve(api_key=KEY, allow_origin=[PAGE])
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-extra",
    }
    async with client.session.options(client.url + CHAT, headers=asking | {"Origin": PAGE}) as response:
        assert response.status == 204
        assert response.headers["Access-Control-Allow-Headers"] == "authorization, x-extra"
    assert await status(client, CHAT, "OPTIONS", **asking, Origin="https://other.example") == 403
    for key, stream in (({}, False), (BEARER, False), (BEARER, True)):
        async with client.open(CHAT, headers=key | {"Origin": PAGE}, stream=stream) as response:
            assert response.headers["Access-Control-Allow-Origin"] == PAGE


async def test_a_loopback_bind_refuses_a_foreign_host(serve):
    client = await serve(allow_host="Proxy.example")
    for host in ("localhost", "localhost:80", "127.0.0.1:1", "[::1]:8000", "proxy.example:443"):
        assert await status(client, Host=host) == 200
    for host in (
        "other.example",
        "localhost.other.example",
        "127.0.0.1.other.example:80",
        "other.example@localhost",
        "localhost@other.example",
        "",
    ):
        assert await status(client, Host=host, Origin=f"http://{host}") == 403


async def test_another_bind_without_a_key_closes_the_operators_routes(serve):
    """The application is told that it is exposed; the socket stays on loopback."""
    exposed, keyed = await serve(host="0.0.0.0"), await serve(host="0.0.0.0", api_key=KEY)
    assert await status(exposed, Host="server.example") == 200
    assert (await exposed.post(CHAT))["choices"]
    for path in OPERATOR:
        assert (await exposed.refusal(path, 403))["code"] == "forbidden"
        assert (await keyed.refusal(path, 400, headers=BEARER, model=5))["param"] == "model"
