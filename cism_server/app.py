"""The aiohttp application: routes, middleware and life cycle."""

import logging
import math
import os
from collections.abc import Mapping

import msgspec
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from cism_core import Engine, SettingError
from cism_server import console
from cism_server.http import openapi
from cism_server.http.delivery import deliver
from cism_server.http.guards import add_cors_headers, guard, is_always_open
from cism_server.routes import admin, status
from cism_server.routes.openai import chat, completions, models, responses
from cism_server.serving.errors import as_api_error
from cism_server.serving.loading import engine_options
from cism_server.serving.service import SERVICE, Service
from cism_server.settings import SETTINGS, Settings, make_settings

_ROUTES = [
    status.routes,
    openapi.routes,
    console.routes,
    admin.routes,
    chat.routes,
    completions.routes,
    responses.routes,
    models.routes,  # last, since /v1/models/{id} matches any name
]


def create_app(
    engines: Engine | Mapping[str, Engine],
    api_key: str | None = None,
    queue_size: int = 256,
    **options: object,
) -> web.Application:
    """An application that serves one engine, or several by name. `options` are those of `cism serve`.

    `api_key=None` reads `CISM_API_KEY`, and `""` turns the key off. The engines stay the caller's to close.
    """
    if "port" in options:
        raise SettingError("the port is chosen by whatever runs the application, such as web.run_app")
    key = os.environ.get("CISM_API_KEY") if api_key is None else api_key
    settings = make_settings({**options, "api_key": key, "queue_size": queue_size})
    named = {engines.model_id: engines} if isinstance(engines, Engine) else engines
    served = dict(zip(served_names(list(named), settings), named.values(), strict=True))
    for engine in served.values():
        _configure(engine, settings, options)

    async def add_models(app: web.Application) -> None:
        for name, engine in served.items():
            await app[SERVICE].registry.add(name, engine)
        served.clear()  # or a model that is unloaded later would stay in memory
        app[SERVICE].started.set()

    app = build_app(settings)
    app.on_startup.append(add_models)
    return app


def build_app(settings: Settings) -> web.Application:
    """The application with no model yet. Requests wait until its service's `started` is set."""
    app = web.Application(
        middlewares=[deliver, _answer_errors, guard, _when_serving],
        handler_args={
            "handler_cancellation": True,  # so that work stops when its client leaves
            "keepalive_timeout": settings.client_timeout,  # also the time allowed for headers
            "access_log": None,
            "logger": _http_log,
        },
    )
    app[SETTINGS] = settings
    app[SERVICE] = service = Service(settings)
    for routes in _ROUTES:
        app.add_routes(routes)
    app.cleanup_ctx.extend([lambda _: service.running(), admin.lifetime])
    app.on_shutdown.append(lambda _: service.drain())
    app.on_response_prepare.append(add_cors_headers)
    return app


def served_names(defaults: list[str], settings: Settings) -> list[str]:
    names = list(settings.served_name) or defaults
    if len(names) != len(defaults):
        raise SettingError(f"--served-name needs one name for each model, {len(defaults)} in all")
    if len(set(names)) < len(names):
        raise SettingError("two models have the same name; tell them apart with --served-name")
    return names


def _configure(engine: Engine, settings: Settings, given: Mapping[str, object]) -> None:
    info = engine.info
    fixed = {
        "precision": info.precision,
        "act_precision": info.act_precision,
        "revision": info.revision,
        "kernel": info.kernel,
        "random_weights": info.random_weights,
    }
    for name, value in fixed.items():
        if given.get(name) not in (None, "auto", value):
            raise SettingError(
                f"{engine.model_id} is loaded with {name}={value!r}; set it in from_pretrained"
            )
    if settings.threads is not None:
        engine.model.threads = settings.threads
    options = engine_options(settings)
    if given.get("queue_timeout") is None and engine.options.queue_timeout < math.inf:
        del options["queue_timeout"]
    if (
        msgspec.structs.replace(engine.options, **options) != engine.options
    ):  # it would empty the prefix cache
        engine.configure(**options)


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ConnectionError:
        return web.Response(status=400)  # nobody is left to read it
    except Exception as error:  # noqa: BLE001 - `as_api_error` logs what it does not know
        failure = as_api_error(error)
        request.app[SERVICE].metrics.errors.labels(failure.code).inc()
        response = failure.response()
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers[hdrs.ALLOW] = error.headers[hdrs.ALLOW]
        if not request.content.is_eof():
            response.force_close()
        return response


@web.middleware
async def _when_serving(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not is_always_open(request.match_info.handler):
        service = request.app[SERVICE]
        await service.started.wait()
        if refusal := service.refusal():
            raise refusal
    return await handler(request)


def _not_about_malformed_http(record: logging.LogRecord) -> bool:
    """aiohttp quotes the bytes that it could not parse, and they may hold a key or a prompt."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


_http_log = logging.getLogger("cism.http")
_http_log.addFilter(_not_about_malformed_http)
