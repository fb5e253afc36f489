"""Runs the automatic benchmark in the background, and reports on it."""

import asyncio
from typing import Literal

import msgspec
from aiohttp import web

from cism_server.http.body import json_response, read_body
from cism_server.http.guards import operator
from cism_server.http.openapi import describe
from cism_server.measure.sweep import Plan, SweepResult, sweep
from cism_server.serving.errors import ApiError
from cism_server.serving.recipe import Name, Recipe, Stage, reason
from cism_server.serving.service import SERVICE, Service
from cism_server.settings import Precision, Threads

routes = web.RouteTableDef()


class BenchRequest(Plan, kw_only=True):
    model: Name | None = None
    precision: Precision | None = None
    threads: Threads | None = None


class BenchStatus(msgspec.Struct):
    status: Literal["idle", "running", "done", "failed"]
    progress: Stage | None = None
    result: SweepResult | None = None
    error: str | None = None


class Benchmark:
    def __init__(self, service: Service) -> None:
        self.task: asyncio.Task[None] | None = None
        self.state = BenchStatus("idle")
        self._service = service

    def start(self, recipe: Recipe, plan: Plan) -> None:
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
        except Exception as error:  # noqa: BLE001 - `reason` logs what it does not know
            self.state = BenchStatus("failed", error=reason(error))


BENCHMARK = web.AppKey("benchmark", Benchmark)


@routes.post("/v1/bench/auto")
@operator
@describe(BenchRequest, BenchStatus, status=202)
async def start(request: web.Request) -> web.Response:
    """Start a sweep over thread counts, speculation and activation precision."""
    body = await read_body(request, BenchRequest)
    recipe = Recipe.of(body.model, request.app[SERVICE]).as_asked(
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
