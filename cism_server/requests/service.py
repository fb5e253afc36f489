"""What the routes share: the models, the runner, admission, and whether the server is ready."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from cism_core import Priority
from cism_core.api.options import Capability
from cism_core.store.index import entries
from cism_core.store.presets import Preset, find_preset, list_presets
from cism_server.changes import Changes
from cism_server.errors import ApiError
from cism_server.log import log
from cism_server.models.budget import MemoryBudget
from cism_server.models.eviction import Evictor
from cism_server.models.library import Library
from cism_server.models.load_spec import LoadSpec, find_source, folder_in, spec_of
from cism_server.models.loader import Loader
from cism_server.models.names import full_name
from cism_server.models.registry import Registry, default_model
from cism_server.requests.calculator import CALCULATOR
from cism_server.requests.job import Job, LongWait
from cism_server.requests.kept_responses import KeptResponses
from cism_server.requests.lanes import Lanes, Quota
from cism_server.requests.metrics import Metrics
from cism_server.runner import Runner
from cism_server.settings import Settings

SAVE_SECONDS = 5  # for the prompt cache's last writes, when the server stops
PROGRESS_SECONDS = 10  # between two lines of the log about a prompt that is still being read
_FAREWELL_SECONDS = 2  # for failed requests to send their errors
_LAST_STEP_SECONDS = 10
_SERVER_TOOLS = {CALCULATOR.name: CALCULATOR}


class Service:
    """Owns the models and the threads, and decides which requests get to use them."""

    def __init__(self, settings: Settings, records_requests: bool = True) -> None:
        self.settings = settings
        self.server_tools = [_SERVER_TOOLS[name] for name in settings.server_tools]
        self.lanes = Lanes()
        self.changes = Changes()
        self.runner = Runner(self.changes)
        self.budget = MemoryBudget(settings.memory_mb, self.changes)
        self.registry = Registry(settings, self.runner, self.budget)
        self.library = Library(settings)
        self._evictor = Evictor(self.budget, self.registry, self.changes)
        self.loader = Loader(self.budget, self.registry, self._evictor, self.library, self.changes)
        self.jobs: set[Job] = set()
        self.kept_responses: dict[str, KeptResponses] = defaultdict(KeptResponses)  # by caller
        self.metrics = Metrics(self.registry, self.budget, self.jobs.__len__)
        self.started = asyncio.Event()  # set once the first models are in
        self._places = [0] * len(Priority)  # the jobs at each priority, which count those at it or above
        self._draining = False
        self._records_requests = records_requests  # in the metrics and the log

    @property
    def ready(self) -> bool:
        """Whether it takes new work, and has a model or may load one."""
        has_models = self.settings.on_demand or bool(self.registry.models)
        return self.refusal() is None and self.started.is_set() and has_models

    def refusal(self) -> ApiError | None:
        """Why no new work is taken, if none is."""
        return _shutting_down() if self._draining else None

    async def find(self, name: str | None, purpose: Capability | None = None) -> str:
        """The full name of the model that a client means, among those that are loaded or can be."""
        models, loads = self.registry.models, self.loader.loads
        if name and (name in models or name in loads):
            return name
        if preset := find_preset(name):
            name = self._served_as(preset.base)
        if not self.settings.on_demand:
            return self.registry.get(name, purpose).name
        # What happens to be loaded on demand must not decide what a request without a name gets.
        if not name and (staying := {key: model for key, model in models.items() if not model.on_demand}):
            return default_model(staying, purpose).name
        return await self.library.find(name, [*models, *loads], purpose)

    def preset(self, name: str | None) -> Preset | None:
        """What a name adds to its base's requests, if `cism create` made it and no loaded model has it."""
        return None if name in self.registry.models else find_preset(name)

    def presets_of(self, names: Collection[str]) -> list[tuple[Preset, str]]:
        """The presets whose base is among these models, each with the name of that."""
        bases = [(preset, self._served_as(preset.base)) for preset in list_presets()]
        return [(preset, base) for preset, base in bases if base in names and preset.name not in names]

    def _served_as(self, stored: str) -> str:
        """The name under which a model of the store is loaded, which may be a path or --served-name."""
        models = self.registry.models
        if stored in models:
            return stored
        entry = next((entry for entry in entries().values() if entry.name == stored), None)
        sources = (entry.source, str(entry.folder))[entry.named :] if entry else ()
        return next((name for name, model in models.items() if model.engine.source in sources), stored)

    async def find_spec(self, name: str | None, purpose: Capability | None = None) -> LoadSpec:
        """What the operator means by `name`: a loaded model as it is now, or else one to load."""
        listings, models = await self.library.listings(), self.registry.models
        if name and (self.settings.on_demand or not folder_in(self.settings.model_dir, name)):
            name = full_name(name, {*models, *listings}) or name
        if name is None or name in models:
            return spec_of(self.registry.get(name, purpose), self.settings)
        if name in listings:
            return listings[name].spec.changed(local_files_only=self.settings.load_options.local_files_only)
        source = find_source(name, self.settings.model_dir)
        spec = LoadSpec.of_another(name, source, self.settings)
        # The server's precision may have been meant for a model that generates, and is loaded already.
        return spec.among_others() if any(model.can_do("completion") for model in models.values()) else spec

    @asynccontextmanager
    async def admit(
        self,
        model_name: str | None,
        prefix: str,
        quota: Quota,
        caller: str,
        purpose: Capability | None = None,
        long_wait: LongWait | None = None,
    ) -> AsyncIterator[Job]:
        """A place in the queue, and then the model. However the block is left, the job's work stops."""
        name = await self.find(model_name, purpose)
        if refusal := self.refusal():
            raise refusal
        size = self.settings.queue_size
        if sum(self._places[quota.priority :]) >= size:
            raise ApiError("queue_full", f"The queue is full (--queue-size is {size}). Try again shortly.")
        job = Job(prefix, self.runner, quota, caller)
        self.jobs.add(job)
        self._places[quota.priority] += 1
        try:
            with self.registry.handle(name) as handle:
                if not handle.done():
                    await job.wait_for_load(
                        asyncio.create_task(self.loader.wait_for(name, handle)), long_wait
                    )
                job.model = handle.result()
                job.model_name = preset.name if (preset := self.preset(model_name)) else name
                yield job
        finally:
            self.jobs.remove(job)
            self.changes.notify()
            self._places[quota.priority] -= 1
            job.abort()
            if job.requests:
                self._record(job)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Steps the models for as long as the block lasts."""
        task = asyncio.create_task(self.runner.run())
        unloading = asyncio.create_task(self._evictor.unload_idle(self.settings.idle_unload))
        ticking = asyncio.create_task(self._tick())
        try:
            yield
        finally:
            unloading.cancel()
            ticking.cancel()
            self.library.close()
            await self.loader.close()
            for model in self.registry.models.values():
                model.set_keep_warm(0)
            # Aborted requests leave their engine at its next commit, and the caller may use it again.
            await self.changes.wait_for(lambda: self.runner.idle, _LAST_STEP_SECONDS)
            await self.registry.finish_closing(min(self.settings.shutdown_grace, SAVE_SECONDS))
            self.lanes.close()
            task.cancel()
            await asyncio.wait([task])

    async def drain(self) -> None:
        """Refuses new work, gives open requests the grace period, then ends those that remain."""
        if self._draining:
            return
        self._draining = True
        self.started.set()  # releases requests that wait for it
        await self.changes.wait_for(lambda: not self.jobs, self.settings.shutdown_grace)
        for job in self.jobs:
            job.fail(_shutting_down())
        await self.changes.wait_for(lambda: not self.jobs, _FAREWELL_SECONDS)

    async def _tick(self) -> None:
        """Logs how far long prompts have been read, and forgets the responses that have expired."""
        while True:
            # By their ids: a job would keep its model in memory after an unload.
            begun = {job.id for job in self.jobs if job.requests and job.requests[0].timeline.scheduled}
            await asyncio.sleep(PROGRESS_SECONDS)
            for kept in self.kept_responses.values():
                kept.expire()
            for line in [_progress(job) for job in self.jobs if job.id in begun]:
                if line:
                    log.info("%s", line)

    def _record(self, job: Job) -> None:
        self.metrics.note_warnings(job.model.name, job.warnings.copy())  # a lane may still be writing
        if not self._records_requests:
            return
        cut_short = "error" if job.failure else "abort"  # a job that fails aborts its requests
        reasons = [cut_short if r.finish_reason in (None, "abort") else r.finish_reason for r in job.requests]
        for request, reason in zip(job.requests, reasons, strict=True):
            self.metrics.observe(job.model.name, request, reason)
        usage, timings = job.usage, job.timings
        log.info(
            "%s model=%s finish=%s prompt_tokens=%d cached_tokens=%d completion_tokens=%d "
            "queue_ms=%.0f prefill_ms=%.0f decode_ms=%.0f tokens_per_second=%.1f preemptions=%d",
            *(job.id, job.model.name, ",".join(sorted(set(reasons)))),
            *(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens),
            *(timings.queue_ms, timings.prefill_ms, timings.decode_ms),
            *(timings.tokens_per_second, timings.preemptions),
        )


def _progress(job: Job) -> str | None:
    read, total = sum(request.tokens_read for request in job.requests), job.usage.prompt_tokens
    return (
        f"{job.id} model={job.model.name} has read {read:,} of {total:,} prompt tokens"
        if read < total
        else None
    )


def _shutting_down() -> ApiError:
    return ApiError("server_unavailable", "The server is shutting down.")
