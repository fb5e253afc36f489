"""The aiohttp application: routes, middleware and life cycle."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import msgspec
from aiohttp import web

from cism_core import Engine, EngineOptions, LoadOptions, SettingError
from cism_server import console
from cism_server.http import openapi
from cism_server.http.admission import hold_quota, when_serving
from cism_server.http.delivery import deliver
from cism_server.http.errors import answer_errors, http_log
from cism_server.http.guards import add_cors_headers, guard
from cism_server.http.keys import SERVICE, SETTINGS
from cism_server.log import log
from cism_server.models.load_spec import loaded_with
from cism_server.requests.service import Service
from cism_server.routes import admin, infill, ollama, openai, retrieval, status, tokens
from cism_server.routes.anthropic import messages
from cism_server.settings import QUEUE_SIZE, SERVE_OPTIONS, ServerKeywords, Settings, check_options, fields_of

_ROUTES = [
    status.routes,
    openapi.routes,
    console.routes,
    admin.routes,
    tokens.routes,
    retrieval.routes,
    messages.routes,
    infill.routes,
    ollama.routes,
    openai.routes,  # last, since /v1/models/{id} matches any name
]


def create_app(
    engines: Engine | Mapping[str, Engine],
    *,
    api_key: str | Sequence[str] | None = None,
    queue_size: int = QUEUE_SIZE,
    **options: Unpack[ServerKeywords],
) -> web.Application:
    """An application that serves one engine, or several by name. `options` are those of `cism serve`.

    `api_key=None` reads `CISM_API_KEY`, and `""` turns the key off. The engines stay the caller's to close,
    even if a client unloads them.
    """
    if "port" in options:
        raise SettingError("the port is chosen by whatever runs the application, such as web.run_app")
    key = os.environ.get("CISM_API_KEY") if api_key is None else api_key
    given = check_options(SERVE_OPTIONS, {**options, "api_key": key, "queue_size": queue_size})
    settings = Settings.of(given)
    if "log_level" in given:  # or else the level is the program's own to set
        log.setLevel(settings.log_level.upper())
    named = {engines.model_id: engines} if isinstance(engines, Engine) else engines
    served = dict(zip(served_names(list(named), settings), named.values(), strict=True))
    for engine in served.values():
        _configure(engine, settings, given)

    async def add_models(app: web.Application) -> None:
        for name, engine in served.items():
            await app[SERVICE].registry.add(name, engine, owned=False)
        served.clear()  # or a model that is unloaded later would stay in memory
        app[SERVICE].started.set()

    app = build_app(settings)
    if (budget := app[SERVICE].budget).is_stated:
        budget.check_room("Serving these engines", sum(engine.memory_bytes for engine in {*served.values()}))
    app.on_startup.append(add_models)
    return app


def build_app(settings: Settings) -> web.Application:
    """The application with no model yet. Requests wait until its service's `started` is set."""
    app = web.Application(
        middlewares=[hold_quota, deliver, answer_errors, guard, when_serving],
        handler_args={
            "handler_cancellation": True,  # so that work stops when its client leaves
            "keepalive_timeout": settings.client_timeout,  # also the time allowed for headers
            "access_log": None,
            "logger": http_log,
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
    """What clients call each model: its `--served-name`, or else its entry in `defaults`."""
    names = list(settings.served_name) or defaults
    if len(names) != len(defaults):
        raise SettingError(f"--served-name needs one name for each model, {len(defaults)} in all")
    if len(set(names)) < len(names):
        raise SettingError("two models have the same name; tell them apart with --served-name")
    return names


def _configure(engine: Engine, settings: Settings, given: Mapping[str, Any]) -> None:
    """Applies the options that were given to an engine that the caller has loaded."""
    loaded = msgspec.structs.asdict(loaded_with(engine))
    for name, value in fields_of(LoadOptions, given).items():
        if name not in ("threads", "local_files_only") and value not in ("auto", loaded[name]):
            raise SettingError(
                f"{engine.model_id} is loaded with {name}={loaded[name]!r}; set it in from_pretrained"
            )
    if settings.load_options.threads is not None:
        engine.model.threads = settings.load_options.threads
    wanted = msgspec.structs.asdict(settings.engine_options)
    changes = {name: wanted[name] for name in fields_of(EngineOptions, given)}
    if engine.options.queue_timeout == math.inf:
        changes["queue_timeout"] = wanted["queue_timeout"]
    if msgspec.structs.replace(engine.options, **changes) != engine.options:
        engine.configure(**changes)  # which empties the prefix cache
