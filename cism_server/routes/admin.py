"""The operator's routes: managing models, and measuring them."""

from collections.abc import AsyncIterator

from aiohttp import web

from cism_server.http.keys import SERVICE
from cism_server.measure.background import Measurements
from cism_server.routes import benchmark, management, residency

routes = [*management.routes, *residency.routes, *benchmark.routes]


async def lifetime(app: web.Application) -> AsyncIterator[None]:
    """Holds the measurements, which outlive their requests, and ends them with the server."""
    service = app[SERVICE]
    measurements = app[benchmark.MEASUREMENTS] = Measurements(service.runner, service.loader)
    yield
    await measurements.close()
