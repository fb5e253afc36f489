"""Loads models within the budget while others serve: when the operator says, or when a request needs one."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from cism_core import AbortedError, Engine
from cism_core.api.options import Progress
from cism_core.host.heap import return_memory
from cism_server.changes import Changes
from cism_server.errors import ApiError, load_failure
from cism_server.log import log
from cism_server.models.budget import MemoryBudget, Reservation
from cism_server.models.eviction import Evictor
from cism_server.models.library import Library
from cism_server.models.load_spec import LoadSpec
from cism_server.models.registry import ModelHandle, Registry
from cism_server.threads import run_detached

_FAILURES_KEPT = 16


@dataclass
class Load:
    """A load that is under way."""

    on_demand: bool
    is_reload: bool = False
    stage: str = "open"
    fraction: float = 0
    task: asyncio.Task[ApiError | None] = field(init=False)  # gives the failure, if there was one

    def report(self, stage: str, fraction: float) -> None:
        """Notes how far it has come."""
        self.stage, self.fraction = stage, fraction


class Loader:
    """Runs at most one load for each name, and remembers the latest failures."""

    def __init__(
        self, budget: MemoryBudget, registry: Registry, evictor: Evictor, library: Library, changes: Changes
    ) -> None:
        self.loads: dict[str, Load] = {}
        self.failures: dict[str, str] = {}
        self._budget = budget
        self._registry = registry
        self._evictor = evictor
        self._library = library
        self._changes = changes

    def start(
        self, spec: LoadSpec, *, lock_pages: bool | None = None, keep_warm: float | None = None
    ) -> None:
        """Starts to load a model that is to stay. One such load runs at a time."""
        for name, other in self.loads.items():
            if name == spec.name or not other.on_demand:
                raise ApiError("load_in_progress", f"{name} is loading. Try again after it.")
        load = Load(on_demand=False, is_reload=spec.name in self._registry.models)

        async def work() -> None:
            engine, reservation = await self._load(spec, load.report, lambda: True)
            load.report("switch over", 1)
            log.info("Loaded %s at %s", spec.name, engine.info.precision)
            await self._registry.add(
                spec.name, engine, reservation=reservation, lock_pages=lock_pages, keep_warm=keep_warm
            )

        self._start(spec.name, load, work)

    async def wait_for(self, name: str, handle: ModelHandle) -> None:
        """Returns once the handle has its model. Starts a load, unless one is under way."""
        while not handle.done():
            if (load := self.loads.get(name)) is None:
                load = Load(on_demand=True)
                self._start(name, load, partial(self._load_on_demand, name, load))
            either: list[asyncio.Future[Any]] = [handle, load.task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            # After a reload has failed, the model can still be loaded as it was.
            if not handle.done() and not load.is_reload and (failure := load.task.result()):
                raise ApiError(failure.code, str(failure), "model")

    @asynccontextmanager
    async def private_copy(
        self, spec: LoadSpec, progress: Progress, is_wanted: Callable[[], bool]
    ) -> AsyncIterator[Engine]:
        """An engine that is not served. It has its room in the budget, and the block must close it."""
        spec = msgspec.structs.replace(spec, keep="nothing" if self._library.on_demand else "copy")
        engine, reservation = await self._load(spec, progress, is_wanted)
        try:
            yield engine
        finally:
            self._budget.release(reservation)

    async def close(self) -> None:
        """Abandons the loads under way. Their threads cannot be stopped, and end with the process."""
        if tasks := [load.task for load in self.loads.values()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _start(self, name: str, load: Load, work: Callable[[], Coroutine[None, None, None]]) -> None:
        self.failures.pop(name, None)
        self.loads[name] = load
        load.task = asyncio.create_task(self._run(name, work))

    async def _run(self, name: str, work: Callable[[], Coroutine[None, None, None]]) -> ApiError | None:
        failure = None
        try:
            await work()
        except AbortedError:
            pass  # its requests have left
        except Exception as error:  # noqa: BLE001 - `load_failure` logs what it does not know
            failure = load_failure(error)
            self.failures[name] = str(failure)
            self.failures = dict(list(self.failures.items())[-_FAILURES_KEPT:])
            log.warning("Loading %s failed: %s", name, failure)
        finally:
            del self.loads[name]
        if failure:  # what it had read lives on in its traceback, which is a cycle
            await run_detached(return_memory, "cism-trim")
        return failure

    async def _load_on_demand(self, name: str, load: Load) -> None:
        registry, start = self._registry, time.monotonic()
        is_wanted = partial(registry.is_awaited, name)
        # It may be on its way out. Its prompts must be on disk before its successor looks for them.
        load.report("waiting for memory", 0)
        await self._changes.wait_for(
            lambda: not is_wanted() or not (name in registry.models or registry.is_closing(name))
        )
        if not is_wanted():
            return
        load.report("open", 0)
        listing = await self._library.listing(name)
        engine, reservation = await self._load(listing.spec, load.report, is_wanted, on_demand=True)
        info = engine.info
        self._library.note_loaded(listing, engine)
        log.info("Loaded %s at %s on demand, in %.1f s", name, info.precision, time.monotonic() - start)
        for notice in info.notices:
            log.warning("%s: %s", name, notice)
        await registry.add(name, engine, reservation=reservation, on_demand=True)

    async def _load(
        self, spec: LoadSpec, progress: Progress, is_wanted: Callable[[], bool], *, on_demand: bool = False
    ) -> tuple[Engine, Reservation]:
        """Sizes a model, waits for room, and loads it. The caller must release its reservation."""
        plan = await run_detached(partial(spec.plan, progress), "cism-load")
        footprint = plan.footprint
        if on_demand and plan.options.context_length:  # the option is for many models, so it is a cap
            plan = plan.configured(context_length=footprint.context_length)
        progress("waiting for memory", 0)
        reservation = await self._evictor.reserve(spec, footprint, is_wanted, on_demand=on_demand)
        try:
            progress("open", 0)
            plan = reservation.applied_to(plan)
            return await run_detached(partial(spec.load, progress, plan), "cism-load"), reservation
        except BaseException:
            self._budget.release(reservation)
            raise
