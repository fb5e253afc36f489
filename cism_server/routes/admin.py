"""The operator's routes: managing models, and measuring them."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from cism_server.http.keys import SERVICE
from cism_server.routes import benchmark, management, residency

routes = [*management.routes, *residency.routes, *benchmark.routes]


async def lifetime(app: web.Application) -> AsyncIterator[None]:
    """Holds the work that outlives its request, and ends it with the server."""
    loader = app[management.LOADER] = management.Loader(app[SERVICE])
    bench = app[benchmark.BENCHMARK] = benchmark.Benchmark(app[SERVICE])
    yield
    tasks = [task for task in (loader.task, bench.task) if task is not None]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
