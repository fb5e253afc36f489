"""The loaded models, by the names that clients use."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cism_core import Capability, Engine
from cism_server.serving.errors import ApiError
from cism_server.serving.log import log
from cism_server.serving.runner import Runner
from cism_server.serving.threads import run_detached
from cism_server.settings import Settings


class ServedModel:
    """One engine under one name. A reload makes a new one."""

    def __init__(self, name: str, engine: Engine, runner: Runner, owned: bool) -> None:
        self.name = name
        self.owned = owned  # whether the server loaded it, and so closes it
        self.engine = engine
        self.created = int(time.time())
        self.open_requests = 0
        self.keep_warm = 0.0
        self.locked_bytes = 0
        self._runner = runner
        self._warming: asyncio.Task[None] | None = None

    def can_do(self, purpose: Capability) -> bool:
        """Whether that is one of its capabilities."""
        return purpose in self.engine.info.capabilities

    @contextmanager
    def hold(self) -> Iterator[Engine]:
        """Counts as an open request, which keeps the engine from being closed."""
        self.open_requests += 1
        try:
            yield self.engine
        finally:
            self.open_requests -= 1

    async def lock_pages(self, lock: bool) -> int:
        """Locks or unlocks the weights, and gives their bytes. Raises `OSError` if the system refuses."""
        with self.hold() as engine:
            count = await self._runner.call(engine.model.lock_pages if lock else engine.model.unlock_pages)
        self.locked_bytes = count if lock else 0
        return count

    def set_keep_warm(self, seconds: float) -> None:
        """Reads the weights this often while no model has work. 0 stops."""
        if self._warming is not None:
            self._warming.cancel()
        self.keep_warm = seconds
        self._warming = asyncio.create_task(self._warm()) if seconds else None

    async def close(self) -> None:
        """Lets open requests finish. Then closes the engine, or leaves it to its owner as it came."""
        while self.open_requests or (self.engine.has_work and not self._runner.died.is_set()):
            await asyncio.sleep(0.02)
        if self.owned:
            # Closing would wait for the disk on the engine thread, and so stall the other models.
            await run_detached(self.engine.flush_prompt_cache, "cism-flush")
            await self._runner.call(self.engine.close)
        elif self.locked_bytes:
            await self.lock_pages(False)

    async def _warm(self) -> None:
        while True:
            await asyncio.sleep(self.keep_warm)
            if self._runner.idle:
                await self._runner.call(self.engine.model.scan_weights)


class Registry:
    """Finds, adds and removes the models that are served."""

    def __init__(self, settings: Settings, runner: Runner) -> None:
        self.models: dict[str, ServedModel] = {}
        self._settings = settings
        self._runner = runner

    def get(self, name: str | None, purpose: Capability | None = None) -> ServedModel:
        """The named model; with no name, the only one, or the only one for `purpose`."""
        if not name and len(self.models) == 1:
            return next(iter(self.models.values()))
        if name in self.models:
            return self.models[name]
        if not name and self.models and purpose:
            able = [model for model in self.models.values() if model.can_do(purpose)]
            if len(able) == 1:
                return able[0]
            if not able:
                offers = "; ".join(
                    f"{model.name} can do {', '.join(model.engine.info.capabilities)}"
                    for model in self.models.values()
                )
                raise ApiError("unsupported", f"No loaded model is for {purpose}: {offers}.", "model")
        loaded = f"Loaded: {', '.join(self.models)}." if self.models else "No model is loaded."
        if not name and self.models:
            raise ApiError("invalid_parameter", f"Say which `model` to use. {loaded}", "model")
        missing = f"The model {name[:200]!r} is not loaded. " if name else ""
        raise ApiError("model_not_found", missing + loaded, "model")

    async def add(self, name: str, engine: Engine, *, owned: bool = True) -> ServedModel:
        """Serves `engine` at once. A model that had the name finishes its requests, and is then closed.

        An engine that is not `owned` is never closed: that is left to whoever loaded it.
        """
        old = self.models.get(name)
        model = self.models[name] = ServedModel(name, engine, self._runner, owned)
        model.set_keep_warm(old.keep_warm if old else self._settings.keep_warm)
        if old.locked_bytes if old else self._settings.lock_pages:
            try:
                await model.lock_pages(True)
            except OSError as error:
                log.warning("The pages of %s stay unlocked: %s", name, error)
        if old is not None:
            await self._retire(old)
        return model

    async def remove(self, name: str | None) -> None:
        """Stops serving a model that has no open requests."""
        model = self.get(name)
        if model.open_requests:
            raise ApiError("model_busy", f"{model.name} has open requests. Try again when they end.", "model")
        del self.models[model.name]
        await self._retire(model)

    async def _retire(self, model: ServedModel) -> None:
        model.set_keep_warm(0)
        if all(other.engine is not model.engine for other in self.models.values()):  # it may have two names
            await asyncio.shield(model.close())  # even if the caller hangs up
