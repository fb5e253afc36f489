"""Loading, unloading and tuning models while the server runs."""

import asyncio
from typing import Annotated, Literal

import msgspec
from aiohttp import web

from cism_core import ActPrecision, KvPrecision, Precision, ThreadCount
from cism_server.http.body import json_response, read_body
from cism_server.http.guards import operator
from cism_server.http.keys import SERVICE
from cism_server.http.openapi import describe
from cism_server.measure.background import Stage
from cism_server.serving.errors import ApiError, failure_reason
from cism_server.serving.lanes import return_memory
from cism_server.serving.log import log
from cism_server.serving.recipe import Recipe, find_recipe
from cism_server.serving.service import Service
from cism_server.settings import Seconds

routes = web.RouteTableDef()

_FAILURES_KEPT = 16

Name = Annotated[str, msgspec.Meta(max_length=255, pattern=r"^[^\x00-\x1f\x7f]+(?!\n)$")]


class LoadRequest(msgspec.Struct):
    """A model to load, and the options that are to change."""

    model: Name | None = None
    precision: Precision | None = None
    act_precision: ActPrecision | None = None
    kv_precision: KvPrecision | None = None
    revision: Name | None = None
    threads: ThreadCount | None = None
    trust_remote_code: bool | None = None


class UnloadRequest(msgspec.Struct):
    """The model to unload."""

    model: str | None = None


class ModelStatus(msgspec.Struct):
    """What became of a model."""

    model: str
    status: Literal["loading", "ready", "unloaded"]


class Loads(msgspec.Struct):
    """The load under way, and those that failed."""

    loading: dict[str, str]  # "loading", or "failed: " and the reason
    progress: dict[str, Stage]


class RuntimeRequest(msgspec.Struct):
    """How a loaded model's weights are to be kept."""

    model: str | None = None
    lock_pages: bool | None = None
    keep_warm: Seconds | None = None


class Runtime(msgspec.Struct, omit_defaults=True):
    """How a model's weights are kept now."""

    model: str
    keep_warm: float
    keep_warm_active: bool
    page_lock_bytes: int | None = None
    page_unlock_bytes: int | None = None
    page_lock_error: str | None = None


class Loader:
    """Runs one load at a time, and remembers the latest failures."""

    def __init__(self, service: Service) -> None:
        self.task: asyncio.Task[None] | None = None
        self.progress: dict[str, Stage] = {}  # of the load under way, if any
        self.failures: dict[str, str] = {}
        self._service = service

    def start(self, recipe: Recipe) -> None:
        """Starts a load in the background."""
        self.progress[recipe.name] = Stage("open", 0)
        self.task = asyncio.create_task(self._load(recipe))

    async def _load(self, recipe: Recipe) -> None:
        name, current = recipe.name, self.progress[recipe.name]

        def report(stage: str, fraction: float) -> None:
            current.stage, current.fraction = stage, fraction

        try:
            engine = await recipe.load_in_background(report)
            report("switch over", 1)
            await self._service.registry.add(name, engine)
            log.info("Loaded %s at %s", name, recipe.load_options.precision)
        except Exception as error:  # noqa: BLE001 - `failure_reason` logs what it does not know
            self.failures[name] = failure_reason(error)
            self.failures = dict(list(self.failures.items())[-_FAILURES_KEPT:])
            log.warning("Loading %s failed: %s", name, self.failures[name])
        finally:
            del self.progress[name]


LOADER = web.AppKey("loader", Loader)


@routes.post("/v1/models/load")
@operator
@describe(LoadRequest, ModelStatus, status=202)
async def load(request: web.Request) -> web.Response:
    """Load a model, or reload one whose settings or files have changed."""
    body = await read_body(request, LoadRequest)
    service, loader = request.app[SERVICE], request.app[LOADER]
    if body.trust_remote_code:
        raise ApiError("remote_code_disabled", "A model's own code is never run.", "trust_remote_code")
    present = find_recipe(body.model, service.registry, service.settings)
    wanted = present.as_asked(
        precision=body.precision,
        act_precision=body.act_precision,
        kv_precision=body.kv_precision,
        revision=body.revision,
        threads=body.threads,
    )
    name = wanted.name
    served = service.registry.models.get(name)
    ready = served and wanted == present and name not in loader.progress and not served.engine.files_changed()
    if not ready:
        if loader.progress:
            raise ApiError(
                "load_in_progress", f"{next(iter(loader.progress))} is loading. Try again after it."
            )
        loader.start(wanted)
    loader.failures.pop(name, None)
    return json_response(ModelStatus(name, "ready" if ready else "loading"), 202)


@routes.get("/v1/models/loading")
@describe(reply=Loads)
async def loading(request: web.Request) -> web.Response:
    """The load under way, and those that failed."""
    loader = request.app[LOADER]
    failed = {name: f"failed: {why}" for name, why in loader.failures.items()}
    return json_response(Loads(failed | dict.fromkeys(loader.progress, "loading"), loader.progress))


@routes.post("/v1/models/unload")
@operator
@describe(UnloadRequest, ModelStatus)
async def unload(request: web.Request) -> web.Response:
    """Unload an idle model, and return its memory."""
    body = await read_body(request, UnloadRequest)
    service = request.app[SERVICE]
    name = body.model or service.registry.get(None).name
    if name in request.app[LOADER].progress:
        raise ApiError("model_busy", f"{name} is loading. Try again after that.", "model")
    await service.registry.remove(name)
    await service.runner.call(return_memory)  # closing returned the weights; this is for the tokenizer
    log.info("Unloaded %s", name)
    return json_response(ModelStatus(name, "unloaded"))


@routes.post("/v1/models/runtime")
@operator
@describe(RuntimeRequest, Runtime)
async def runtime(request: web.Request) -> web.Response:
    """Lock a model's weights in memory or keep them warm, and report both settings."""
    body = await read_body(request, RuntimeRequest)
    model = request.app[SERVICE].registry.get(body.model)
    if body.keep_warm is not None:
        model.set_keep_warm(body.keep_warm)
    reply = Runtime(model.name, model.keep_warm, model.keep_warm > 0)
    if body.lock_pages is False:
        reply.page_unlock_bytes = await model.lock_pages(False)
        return json_response(reply)
    if body.lock_pages:
        try:
            await model.lock_pages(True)
        except OSError as error:
            reply.page_lock_error = f"The system refused ({error.strerror}). Raise `ulimit -l`."
    reply.page_lock_bytes = model.locked_bytes
    return json_response(reply)
