"""Decides when the models that were loaded on demand leave: to make room, or because nobody uses them."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from cism_core import AbortedError, Footprint
from cism_server.changes import Changes
from cism_server.log import log
from cism_server.models.budget import MemoryBudget, Reservation
from cism_server.models.load_spec import LoadSpec
from cism_server.models.registry import Registry, ServedModel

PATIENCE_SECONDS = 5.0  # that a load waits for models to fall idle, before it holds back their new requests
_LEAST_DELAY_SECONDS = 0.02


class Evictor:
    """Makes room in the budget for one load at a time, in order of arrival."""

    def __init__(self, budget: MemoryBudget, registry: Registry, changes: Changes) -> None:
        self._changes = changes
        self._budget = budget
        self._registry = registry
        self._turn = asyncio.Lock()

    async def reserve(
        self, spec: LoadSpec, footprint: Footprint, is_wanted: Callable[[], bool], *, on_demand: bool = False
    ) -> Reservation:
        """Waits for room, and gives a reservation that is counted until the caller releases it.

        Raises `NoRoomError` if the model could never fit, and `AbortedError` once it is not wanted.
        """
        budget = self._budget
        async with self._turn:
            patience_ends = time.monotonic() + PATIENCE_SECONDS
            try:
                while is_wanted():
                    reservation, ceiling = self._plan(spec, footprint, on_demand)
                    lack = budget.used + reservation.size - ceiling
                    if lack <= 0:
                        budget.reservations.add(reservation)
                        return reservation
                    patience = patience_ends - time.monotonic()
                    if closing := self._evict(lack, spec.name, overdue=patience <= 0):
                        await asyncio.wait(closing)
                    else:
                        await self._changes.wait(patience if patience > 0 else None)
            finally:
                self._registry.hold_back([])
        raise AbortedError(f"Nobody waits for {spec.name} any more.")

    async def unload_idle(self, seconds: float) -> None:
        """Unloads each model that has been idle for so long, or for its `keep_alive`. 0 is never."""
        while True:
            delay = self._unload_overdue(seconds)
            await self._registry.released.wait(delay if delay < math.inf else None)

    def _unload_overdue(self, seconds: float) -> float:
        """Unloads the models that have been idle too long. Returns the time until another may be due."""
        delay = max(seconds or math.inf, _LEAST_DELAY_SECONDS)
        for model in self._on_demand():
            if (left := model.seconds_left(seconds)) > 0 or model.open_requests:
                delay = min(delay, max(left, _LEAST_DELAY_SECONDS))
            else:
                idle = seconds if model.keep_alive is None else model.keep_alive
                log.info("Unloading %s, which has been idle for %g s", model.name, idle)
                self._registry.evict(model)
        return delay

    def _plan(self, spec: LoadSpec, footprint: Footprint, on_demand: bool) -> tuple[Reservation, int]:
        """The reservation that the model is to have, and how much may be promised in all once it has that."""
        budget, models = self._budget, self._registry.models
        staying = {model.reservation for model in models.values() if not model.on_demand}
        # A reload, or a private copy, has the name of a model that is loaded.
        old = models[spec.name].reservation if spec.name in models else None
        # Only the models that stay count here, so its context does not depend on the traffic.
        room = budget.limit - sum(reservation.size for reservation in staying - {old})
        wanted_mb = (old and old.default_cache_mb) or 0
        reservation = budget.reservation_for(footprint, spec.engine_options.kv_cache_mb, room, wanted_mb)
        staying_bytes = sum(reservation.size for reservation in staying)
        if on_demand or budget.is_stated:
            budget.check_room(spec.name, reservation.size, staying_bytes)
        return reservation, max(budget.limit, staying_bytes + reservation.size)

    def _evict(self, lack: int, newcomer: str, overdue: bool) -> list[asyncio.Task[None]]:
        """Unloads idle models, if they free enough. Otherwise an `overdue` load drains busy ones."""
        models = sorted(self._on_demand(), key=lambda model: model.last_used)
        idle = _enough((model for model in models if not model.open_requests), lack)
        for model in idle:
            log.info("Unloading %s to make room for %s", model.name, newcomer)
        if overdue and not idle:
            # Those that were chosen stay chosen, or none might ever fall idle.
            models.sort(key=lambda model: (not model.leaving, model.open_requests > 0))
            self._registry.hold_back(_enough(models, lack))
        return [self._registry.evict(model) for model in idle]

    def _on_demand(self) -> list[ServedModel]:
        return [model for model in self._registry.models.values() if model.on_demand]


def _enough(models: Iterable[ServedModel], lack: int) -> list[ServedModel]:
    """The first of the models that together free `lack` bytes, less any that is not needed; or none."""
    chosen = []
    for model in models:
        chosen.append(model)
        lack -= model.reservation.size
        if lack <= 0:
            for earlier in reversed(chosen[:-1]):
                if lack + earlier.reservation.size <= 0:
                    chosen.remove(earlier)
                    lack += earlier.reservation.size
            return chosen
    return []
