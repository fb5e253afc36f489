"""The operator's routes: managing models, and measuring them."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from cism_server.http.keys import SERVICE
from cism_server.measure.background import Measurements
from cism_server.routes import benchmark, management, residency

routes = [*management.routes, *residency.routes, *benchmark.routes]


async def lifetime(app: web.Application) -> AsyncIterator[None]:
    """Holds the work that outlives its request, and ends it with the server."""
    loader = app[management.LOADER] = management.Loader(app[SERVICE])
    measurements = app[benchmark.MEASUREMENTS] = Measurements(app[SERVICE].runner)
    yield
    await measurements.close()
    if loader.task is not None:
        loader.task.cancel()
        await asyncio.wait([loader.task])
