"""What the routes share: the models, the runner, admission, and whether the server is ready."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

from cism_core import Capability
from cism_server.serving.calculator import CALCULATOR
from cism_server.serving.errors import ApiError
from cism_server.serving.job import Job
from cism_server.serving.lanes import Claim, Lanes
from cism_server.serving.log import log
from cism_server.serving.metrics import Metrics
from cism_server.serving.registry import Registry
from cism_server.serving.runner import Runner, engine_failure
from cism_server.settings import Settings

_FAREWELL_SECONDS = 2  # for failed requests to send their errors
_LAST_STEP_SECONDS = 10
_SERVER_TOOLS = {CALCULATOR.name: CALCULATOR}


class Service:
    """Owns the models and the threads, and decides which requests get to use them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.server_tools = [_SERVER_TOOLS[name] for name in settings.server_tools]
        self.lanes = Lanes()
        self.runner = Runner()
        self.registry = Registry(settings, self.runner)
        self.metrics = Metrics(self.registry)
        self.jobs: set[Job] = set()
        self.started = asyncio.Event()  # set once the first models are in
        self._draining = False

    @property
    def ready(self) -> bool:
        """Whether it has a model and takes new work."""
        return self.refusal() is None and self.started.is_set() and bool(self.registry.models)

    def refusal(self) -> ApiError | None:
        """Why no new work is taken, if none is."""
        if self.runner.died.is_set():
            return engine_failure()
        return ApiError("server_unavailable", "The server is shutting down.") if self._draining else None

    @contextmanager
    def admit(
        self, model_name: str | None, prefix: str, claim: Claim, purpose: Capability | None = None
    ) -> Iterator[Job]:
        """A place in the queue. However the block is left, the job's work stops and it is logged."""
        if refusal := self.refusal():
            raise refusal
        model = self.registry.get(model_name, purpose)
        size = self.settings.queue_size
        if len(self.jobs) >= size or self.runner.open_sequences >= size:
            raise ApiError("queue_full", f"The queue is full (--queue-size is {size}). Try again shortly.")
        job = Job(prefix, model, self.runner, claim)
        self.jobs.add(job)
        try:
            with model.hold():
                yield job
        finally:
            self.jobs.remove(job)
            job.abort()
            if job.requests:
                self._record(job)

    async def running(self) -> AsyncIterator[None]:
        """Steps the models from before its one yield until after it."""
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            for model in self.registry.models.values():
                model.set_keep_warm(0)
            # Aborted requests leave their engine at its next commit, and the caller may use it again.
            await _until(lambda: self.runner.idle or task.done(), _LAST_STEP_SECONDS)
            self.lanes.close()
            task.cancel()
            await asyncio.wait([task])

    async def drain(self) -> None:
        """Refuses new work, gives open requests the grace period, then ends those that remain."""
        if self._draining:
            return
        self._draining = True
        self.started.set()  # releases requests that wait for it
        await _until(
            lambda: not self.jobs,
            _FAREWELL_SECONDS if self.runner.died.is_set() else self.settings.shutdown_grace,
        )
        self._fail_all()
        await _until(lambda: not self.jobs, _FAREWELL_SECONDS)

    async def _run(self) -> None:
        await self.runner.run()
        self._fail_all()

    def _fail_all(self) -> None:
        for job in self.jobs:
            if refusal := self.refusal():
                job.fail(refusal)

    def _record(self, job: Job) -> None:
        reasons = [request.finish_reason or ("error" if job.failure else "abort") for request in job.requests]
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


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
