from contextlib import AsyncExitStack

import aiohttp
import msgspec
import pytest
from aiohttp import web

from cism_core import Engine, EngineOptions
from cism_server import create_app
from tests.server.harness import Client


@pytest.fixture(scope="session")
def loaded_engines():
    engines = {}
    yield engines
    for engine in engines.values():
        engine.close()


@pytest.fixture
def engine_for(loaded_engines, tiny_model):
    """A shared engine, by tiny model name or Hugging Face id, with default options and an empty cache."""

    def get(name):
        if name not in loaded_engines:
            real = "/" in name
            loaded_engines[name] = Engine.from_pretrained(
                name if real else tiny_model(name), threads=None if real else 1
            )
        loaded_engines[name].configure(**msgspec.structs.asdict(EngineOptions(kv_cache_mb=256)))
        return loaded_engines[name]

    return get


@pytest.fixture
async def serve(engine_for):
    """Starts `create_app` on loopback, without the defaults that aiohttp's test server would add."""
    async with AsyncExitStack() as stack:

        async def start(model="llama", **options):
            engine = engine_for(model) if isinstance(model, str) else model
            runner = web.AppRunner(create_app(engine, **{"api_key": "", "shutdown_grace": 0} | options))
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            session = await stack.enter_async_context(aiohttp.ClientSession())
            return Client(f"http://127.0.0.1:{runner.addresses[0][1]}", session, engine, runner)

        yield start


@pytest.fixture
async def client(serve):
    return await serve()
