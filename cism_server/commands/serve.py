"""The `cism serve` process: listen, load, announce, and stop when told."""

import argparse
import asyncio
import errno
import gc
import json
import os
import resource
import shlex
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from cism_core import SettingError
from cism_core.api.options import Capability
from cism_core.host.heap import use_one_heap
from cism_core.sources.hub import split_address
from cism_core.store.presets import find_preset
from cism_server.app import build_app, served_names
from cism_server.commands.listing import divergence_text
from cism_server.commands.progress import shown_progress
from cism_server.http.keys import SERVICE
from cism_server.log import log
from cism_server.models.load_spec import LoadSpec
from cism_server.models.registry import ServedModel
from cism_server.requests.service import SAVE_SECONDS, Service
from cism_server.settings import SERVE_OPTIONS, Settings, is_loopback

_BACKLOG = 1024
_OPEN_FILES = 65536
_FILE_WARNING_SECONDS = 60
_EXIT_SECONDS = 1
# A first request for each kind of model. A decoder that was tuned to embed or rerank can often generate too.
_EXAMPLES: dict[Capability, tuple[str, dict[str, object]]] = {
    "embedding": ("/v1/embeddings", {"input": "Once upon a time"}),
    "rerank": ("/v1/rerank", {"query": "a pet", "documents": ["a red car", "a small dog"]}),
    "classification": ("/v1/classify", {"input": "What a fine day"}),
    "completion": ("/v1/completions", {"prompt": "Once upon a time", "max_tokens": 32}),
}


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Serves until a signal comes."""
    models = arguments.models or [name for name in os.environ.get("CISM_MODEL", "").split(",") if name]
    bases = [preset.base for preset in map(find_preset, models) if preset]
    models = [name for name in models if not find_preset(name)]
    models += [base for base in dict.fromkeys(bases) if base not in models]
    if not models:
        values["on_demand"] = True
        for name in {"served_name", "revision", "draft_model"} & values.keys():
            raise SettingError(f"{SERVE_OPTIONS[name].flag} is for a MODEL, and none is named")
    settings = Settings.of(values)
    log.setLevel(settings.log_level.upper())
    _raise_file_limit()
    use_one_heap()
    names = served_names([split_address(model)[0] for model in models], settings)
    if settings.model_dir is not None and not os.path.isdir(settings.model_dir):
        raise SettingError(f"--model-dir {settings.model_dir} is not a folder")
    # A thread that renders a long chat keeps the GIL this long each time that a step needs it.
    sys.setswitchinterval(0.001)
    with listen(settings.host, settings.port) as listener:  # first, since a load can take minutes
        asyncio.run(_serve(listener, dict(zip(names, models, strict=True)), settings))


def listen(host: str, port: int) -> socket.socket:
    """Claims a port. Raises `SettingError` if it cannot."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise SettingError(
                f"port {port} on {host} is already in use; choose another with --port"
            ) from None
        raise SettingError(f"cannot listen on {host}, port {port}: {error}") from None


async def _serve(listener: socket.socket, models: dict[str, str], settings: Settings) -> None:
    app = build_app(settings)
    service = app[SERVICE]
    signalled = _watch_signals(service)
    _watch_file_limit(listener)
    runner = web.AppRunner(app, shutdown_timeout=0.5)  # `drain` has given the grace period by then
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    try:
        await _load(service, models, listener.getsockname()[1])
        await signalled.wait()
    finally:
        await service.drain()  # still listening, so that /ready can answer 503
        await runner.cleanup()
    deadline_to_save = time.monotonic() + min(settings.shutdown_grace, SAVE_SECONDS)
    for model in service.registry.models.values():
        model.engine.flush_prompt_cache(max(deadline_to_save - time.monotonic(), 0))
    # Python waits for an executor's threads at exit, and one may be inside a call that cannot be cancelled.
    deadline = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    deadline.daemon = True
    deadline.start()


def _raise_file_limit() -> None:
    """Raises the soft limit on open files, which is far below the hard one. Each connection is a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a further limit of its own
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _watch_file_limit(listener: socket.socket) -> None:
    """Logs one line when open files run out. asyncio would log a thousand tracebacks a second."""
    next_warning = 0.0

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        nonlocal next_warning
        error = context.get("exception")
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            if time.monotonic() >= next_warning:
                next_warning = time.monotonic() + _FILE_WARNING_SECONDS
                limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
                log.warning(
                    "New connections must wait: all %d open files are in use. Raise `ulimit -n`.", limit
                )
        elif next_warning and listener.fileno() < 0 and isinstance(error, ValueError):
            pass  # asyncio tries again to accept those that waited, though the server has stopped listening
        else:
            loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle)


def _watch_signals(service: Service) -> asyncio.Event:
    signalled = asyncio.Event()

    def handle(number: int) -> None:
        if signalled.is_set() or not service.started.is_set():  # a load cannot be interrupted
            os._exit(128 + number)
        log.info("Stopping once open requests end. A second signal stops at once.")
        signalled.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, handle, number)
    return signalled


async def _load(service: Service, models: dict[str, str], port: int) -> None:
    settings, served = service.settings, service.registry.models
    if models:
        await _load_named(service, models)
    listings = await service.library.listings()
    if settings.on_demand:
        log.info(
            "Loading on demand, within %d MB: %s",
            service.budget.limit >> 20,
            ", ".join(listings) or "no model yet. Add one with `cism prepare MODEL`.",
        )
    gc.freeze()  # collections stall every stream, so spare them what was built at start-up
    service.started.set()
    _announce(settings, port, next(iter(served.values()), None))


async def _load_named(service: Service, models: dict[str, str]) -> None:
    settings, call = service.settings, service.runner.call
    specs = [LoadSpec.of(source, settings, name) for name, source in models.items()]
    specs = [spec.among_others() for spec in specs] if len(specs) > 1 else specs
    with shown_progress() as progress:
        plans = [await call(partial(spec.plan, progress)) for spec in specs]
        precision = settings.load_options.precision
        if precision and all(plan.model.precision != precision for plan in plans):
            raise SettingError(f"none of these models can run at {precision}; choose int8 or fp32")
        footprints = [plan.footprint for plan in plans]
        reservations = service.budget.reservations_at_start(footprints, settings.engine_options.kv_cache_mb)
        for spec, plan, reservation in zip(specs, plans, reservations, strict=True):
            engine = await call(partial(spec.load, progress, reservation.applied_to(plan)))
            _describe(await service.registry.add(spec.name, engine, reservation=reservation))


def _describe(model: ServedModel) -> None:
    info = model.engine.info
    room = [f"{info.num_blocks * info.block_size:,} tokens"] if info.kv_bytes_per_token else []
    if info.state_bytes:
        room.append(f"up to {info.cache_bytes // info.state_bytes:,} states")
    divergence = divergence_text(info)
    log.info(
        f"Loaded {model.name}: precision {info.precision} ({info.weight_mb:,.0f} MB, "
        f"{info.act_precision} activations, {info.kv_precision} KV), kernel {info.kernel}, "
        f"threads {info.threads}, context {info.context_length:,} tokens, "
        f"KV capacity {' or '.join(room)} ({info.cache_bytes / 2**20:,.0f} MB)"
        + (f", divergence from fp32 {divergence}" if divergence else "")
    )
    if info.draft_model:
        log.info("%s drafts for it", info.draft_model)
    for notice in info.notices:
        log.warning(notice)


def _announce(settings: Settings, port: int, model: ServedModel | None) -> None:
    def url(host: str) -> str:
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    if not settings.api_key and not is_loopback(settings.host):
        log.warning("There is no --api-key: whoever can reach this address can use the models.")
    reachable = url("localhost" if settings.host in ("0.0.0.0", "::") else settings.host)
    key = ' -H "Authorization: Bearer $CISM_API_KEY"' if settings.api_key else ""
    request = f"/v1/models{key}"
    if model is not None and model.can_do("transcription"):
        request = f"/v1/audio/transcriptions{key} -F {shlex.quote(f'model={model.name}')} -F file=@speech.mp3"
    elif model is not None:
        route, fields = next(example for purpose, example in _EXAMPLES.items() if model.can_do(purpose))
        request = f"{route}{key} -d {shlex.quote(json.dumps({'model': model.name, **fields}))}"
    log.info("Serving on %s. Try:\n  curl %s%s", url(settings.host), reachable, request)
