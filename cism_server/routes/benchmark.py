"""Runs the automatic benchmark in the background, and reports on it."""

import asyncio
from typing import Literal

import msgspec
from aiohttp import web

from cism_core import Precision, ThreadCount
from cism_server.http.body import json_response, read_body
from cism_server.http.guards import operator
from cism_server.http.keys import SERVICE
from cism_server.http.openapi import describe
from cism_server.measure.sweep import Plan, SweepResult, sweep
from cism_server.routes.management import Name, Stage
from cism_server.serving.errors import ApiError, failure_reason
from cism_server.serving.recipe import Recipe, find_recipe
from cism_server.serving.service import Service

routes = web.RouteTableDef()


class BenchRequest(Plan, kw_only=True):
    """The model to measure, and the sweeps to run."""

    model: Name | None = None
    precision: Precision | None = None
    threads: ThreadCount | None = None


class BenchStatus(msgspec.Struct):
    """The progress or the outcome of a benchmark."""

    status: Literal["idle", "running", "done", "failed"]
    progress: Stage | None = None
    result: SweepResult | None = None
    error: str | None = None


class Benchmark:
    """Runs one sweep at a time, and remembers the latest."""

    def __init__(self, service: Service) -> None:
        self.task: asyncio.Task[None] | None = None
        self.state = BenchStatus("idle")
        self._service = service

    def start(self, recipe: Recipe, plan: Plan) -> None:
        """Starts a sweep in the background, unless one is running."""
        if self.state.status == "running":
            raise ApiError(
                "bench_in_progress", "A benchmark is running. GET /v1/bench/auto shows its progress."
            )
        self._report("open", 0)
        self.task = asyncio.create_task(self._run(recipe, plan))

    def _report(self, stage: str, fraction: float) -> None:
        self.state = BenchStatus("running", Stage(stage, fraction))

    async def _run(self, recipe: Recipe, plan: Plan) -> None:
        try:
            result = await sweep(recipe, plan, self._service.runner.call, self._report)
            self.state = BenchStatus("done", Stage("done", 1), result)
        except Exception as error:  # noqa: BLE001 - `failure_reason` logs what it does not know
            self.state = BenchStatus("failed", error=failure_reason(error))


BENCHMARK = web.AppKey("benchmark", Benchmark)


@routes.post("/v1/bench/auto")
@operator
@describe(BenchRequest, BenchStatus, status=202)
async def start(request: web.Request) -> web.Response:
    """Start a sweep over thread counts, speculation and activation precision."""
    body = await read_body(request, BenchRequest)
    service = request.app[SERVICE]
    recipe = find_recipe(body.model, service.registry, service.settings).as_asked(
        precision=body.precision, threads=body.threads
    )
    request.app[BENCHMARK].start(recipe, body)
    return json_response(request.app[BENCHMARK].state, 202)


@routes.get("/v1/bench/auto")
@operator
@describe(reply=BenchStatus)
async def status(request: web.Request) -> web.Response:
    """The progress or the result of the latest benchmark."""
    return json_response(request.app[BENCHMARK].state)
