"""The loaded models, by the names that clients use."""

import asyncio
import math
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from cism_core import Engine
from cism_core.api.options import Capability
from cism_core.host.heap import return_memory
from cism_server.changes import Changes
from cism_server.errors import ApiError
from cism_server.log import log
from cism_server.models.budget import MemoryBudget, Reservation
from cism_server.models.names import full_name, missing_model
from cism_server.runner import Runner
from cism_server.settings import Settings
from cism_server.threads import run_detached

_UNLOAD_SAVE_SECONDS = 60  # the longest that an unload waits for prompts to reach the disk


@dataclass(eq=False)
class ServedModel:
    """One engine under one name. A reload makes a new one."""

    name: str
    engine: Engine
    _runner: Runner
    reservation: Reservation
    owned: bool  # whether the server loaded it, and so closes it
    on_demand: bool  # whether a request loaded it, so that it may leave when it is idle
    leaving: bool = False  # whether its new requests are held back, since another model needs its room
    created: int = field(default_factory=lambda: int(time.time()))
    last_used: float = field(default_factory=time.monotonic)
    open_requests: int = 0
    keep_alive: float | None = None  # Ollama's, in place of --idle-unload
    keep_warm: float = 0.0
    locked_bytes: int = 0
    _warming: asyncio.Task[None] | None = None

    def can_do(self, purpose: Capability) -> bool:
        """Whether that is one of its capabilities."""
        return purpose in self.engine.info.capabilities

    def seconds_left(self, idle_unload: float) -> float:
        """Until it is unloaded, if no request comes."""
        seconds = (idle_unload or math.inf) if self.keep_alive is None else self.keep_alive
        idle = 0 if self.open_requests else time.monotonic() - self.last_used
        return seconds - idle if self.on_demand else math.inf

    def hold(self) -> None:
        """Counts an open request, which keeps the engine from being closed."""
        self.open_requests += 1

    def release(self) -> None:
        """Ends what `hold` began."""
        self.open_requests -= 1
        self.last_used = time.monotonic()
        self._runner.changes.notify()

    async def lock_pages(self, lock: bool) -> int:
        """Locks or unlocks the weights, and gives their bytes. Raises `OSError` if the system refuses."""
        self.hold()
        try:
            count = await self._runner.call(partial(self.engine.model.lock_pages, lock))
        finally:
            self.release()
        self.locked_bytes = count if lock else 0
        return count

    def set_keep_warm(self, seconds: float) -> None:
        """Reads the weights this often while no model has work. 0 stops."""
        if self._warming is not None:
            self._warming.cancel()
        self.keep_warm = seconds
        self._warming = asyncio.create_task(self._warm()) if seconds else None

    async def keep(self, lock_pages: bool | None, keep_warm: float | None) -> None:
        """Changes how the weights are kept, where a value is given. A refusal to lock them is logged."""
        if keep_warm is not None:
            self.set_keep_warm(keep_warm)
        if lock_pages not in (None, self.locked_bytes > 0):
            try:
                await self.lock_pages(bool(lock_pages))
            except OSError as error:
                log.warning("The pages of %s stay unlocked: %s", self.name, error)

    async def close(self) -> None:
        """Lets open requests finish. Then closes the engine, or leaves it to its owner as it came."""
        await self._runner.changes.wait_for(
            lambda: not self.open_requests and not self._runner.has_work(self.engine)
        )
        if self.owned:
            # Closing would wait for the disk on the engine thread, and so stall the other models.
            await run_detached(partial(self.engine.flush_prompt_cache, _UNLOAD_SAVE_SECONDS), "cism-flush")
            await self._runner.call(self.engine.close)
        elif self.locked_bytes:
            await self.lock_pages(False)

    async def _warm(self) -> None:
        while True:
            await asyncio.sleep(self.keep_warm)
            if self._runner.idle:
                await self._runner.call(self.engine.model.scan_weights)


ModelHandle = asyncio.Future[ServedModel]  # once it is done, the model is held for the handle's request


class Registry:
    """Finds, adds and removes the models that are served, and hands them to the requests that wait.

    A handle waits only while its model is absent or `leaving`. So a new model is held for all that waited
    before anything can evict it.
    """

    def __init__(self, settings: Settings, runner: Runner, budget: MemoryBudget) -> None:
        self.models: dict[str, ServedModel] = {}
        self.released = Changes()  # a request has let go of its model
        self._settings = settings
        self._runner = runner
        self._budget = budget
        self._handles: dict[ModelHandle, str] = {}  # those that wait, with the name of the model
        self._closing: dict[asyncio.Task[None], str] = {}

    def get(self, name: str | None, purpose: Capability | None = None) -> ServedModel:
        """The named model; with no name, the only one, or the only one for `purpose`."""
        if not name:
            return default_model(self.models, purpose)
        if found := full_name(name, self.models):
            return self.models[found]
        raise missing_model(name, self.models)

    @contextmanager
    def handle(self, name: str) -> Iterator[ModelHandle]:
        """Gives a handle that resolves to the named model, which is held until the block ends."""
        handle: ModelHandle = asyncio.get_running_loop().create_future()
        self._handles[handle] = name
        self._hand_over()
        try:
            yield handle
        finally:
            if handle.done():
                handle.result().release()
                self.released.notify()
            else:
                del self._handles[handle]
                self._runner.changes.notify()

    def is_awaited(self, name: str) -> bool:
        """Whether a request waits for the model."""
        return name in self._handles.values()

    def is_closing(self, name: str) -> bool:
        """Whether a model of this name has left, and has yet to return its memory."""
        return name in self._closing.values()

    def hold_back(self, leaving: Collection[ServedModel]) -> None:
        """Makes new requests for these models wait, and lets in those for all the others."""
        for model in self.models.values():
            model.leaving = model in leaving
        self._hand_over()

    async def add(
        self,
        name: str,
        engine: Engine,
        *,
        owned: bool = True,
        reservation: Reservation | None = None,
        on_demand: bool = False,
        lock_pages: bool | None = None,
        keep_warm: float | None = None,
    ) -> ServedModel:
        """Serves `engine` at once. A model that had the name finishes its requests, and is then closed.

        An engine that is not `owned` is never closed: that is left to whoever loaded it. One that comes
        without a `reservation` is counted as it is.
        """
        old = self.models.get(name)
        reservation = reservation or self._reservation_of(engine) or Reservation(engine.memory_bytes)
        self._budget.reservations.add(reservation)
        model = ServedModel(name, engine, self._runner, reservation, owned=owned, on_demand=on_demand)
        self.models[name] = model
        self._runner.changes.notify()
        self._hand_over()
        if lock_pages is None:
            lock_pages = old.locked_bytes > 0 if old else self._settings.lock_pages
        if keep_warm is None:
            keep_warm = old.keep_warm if old else self._settings.keep_warm
        closing = self._retire(old) if old else None
        del old  # or its tokenizer would outlive the closing
        await model.keep(lock_pages, keep_warm)
        if closing:
            await asyncio.shield(closing)
        return model

    def evict(self, model: ServedModel) -> asyncio.Task[None]:
        """Stops serving a model. The task ends once its memory is returned."""
        del self.models[model.name]
        return self._retire(model)

    async def remove(self, name: str | None) -> None:
        """Stops serving a model that has no open requests."""
        name = self.get(name).name
        if self.models[name].open_requests or self.is_awaited(name):
            raise ApiError("model_busy", f"{name} has open requests. Try again when they end.", "model")
        await asyncio.shield(self.evict(self.models[name]))  # even if the caller hangs up

    async def finish_closing(self, seconds: float) -> None:
        """Waits that long for the models that have left, and then gives them up."""
        if self._closing:
            _, unfinished = await asyncio.wait(self._closing, timeout=seconds)
            for task in unfinished:
                task.cancel()

    def _hand_over(self) -> None:
        for handle, name in list(self._handles.items()):
            if (model := self.models.get(name)) and not model.leaving:
                del self._handles[handle]
                model.hold()
                handle.set_result(model)

    def _reservation_of(self, engine: Engine) -> Reservation | None:
        """Finds the reservation of an engine that is served already, since it may have two names."""
        return next((model.reservation for model in self.models.values() if model.engine is engine), None)

    def _retire(self, model: ServedModel) -> asyncio.Task[None]:
        model.set_keep_warm(0)
        closed = None if self._reservation_of(model.engine) else asyncio.create_task(model.close())
        task = asyncio.create_task(self._free(model.reservation, closed))
        self._closing[task] = model.name
        task.add_done_callback(self._closing.pop)
        task.add_done_callback(lambda _: self._runner.changes.notify())
        return task

    async def _free(self, reservation: Reservation, closed: asyncio.Task[None] | None) -> None:
        """Releases a closed model's memory. It takes no model, since that would keep the tokenizer alive."""
        if closed is None:
            return
        try:
            await closed
            await run_detached(return_memory, "cism-trim")
        finally:
            self._budget.release(reservation)


def default_model(models: Mapping[str, ServedModel], purpose: Capability | None) -> ServedModel:
    """The model for a request that names none: the only one, or the only one for `purpose`."""
    if len(models) == 1:
        return next(iter(models.values()))
    if models and purpose:
        able = [model for model in models.values() if model.can_do(purpose)]
        if len(able) == 1:
            return able[0]
        if not able:
            offers = "; ".join(
                f"{model.name} can do {', '.join(model.engine.info.capabilities)}"
                for model in models.values()
            )
            raise ApiError("unsupported", f"No loaded model is for {purpose}: {offers}.", "model")
    if models:
        raise ApiError(
            "invalid_parameter", f"Say which `model` to use. Loaded: {', '.join(models)}.", "model"
        )
    raise missing_model(None, models)
