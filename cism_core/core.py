"""The step loop's three calls, over all the requests of one model."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from cism_core.api.errors import CismError, GenerationError, QueueTimeoutError
from cism_core.request import FinishReason, Output, Request, Usage
from cism_core.runtime.model import Model
from cism_core.scheduling.scheduler import Scheduler, Slot
from cism_core.spec.chunks import BLOCK_SIZE, Chunk, Picked
from cism_core.speculation.lookup import paying_lengths
from cism_core.tasks.decode import Generation

logger = logging.getLogger("cism")

RATE_WINDOW = 2.0  # seconds over which `Stats.tokens_per_second` is taken


class Stats(msgspec.Struct, frozen=True):
    running: int  # sequences, as is the next
    waiting: int
    blocks_total: int
    blocks_used: int
    blocks_cached: int  # held by nobody, and kept for the prefix cache
    prefix_hits: int  # tokens, as is the next
    prefix_misses: int
    evictions: int  # blocks
    preemptions: int
    prompt_tokens: int  # this and the next three count requests that have ended
    completion_tokens: int
    spec_proposed: int
    spec_accepted: int
    tokens_per_second: float


@dataclass(slots=True)
class Step:
    slots: list[Slot[Generation]]
    computed: dict[Generation, int] = field(default_factory=dict)  # for those that did not fail
    seconds: float | None = None  # None until it has run
    running: threading.Lock = field(default_factory=threading.Lock)


def _failure(error: Exception) -> GenerationError:
    """What to tell the one request that an exception ends. Even a bug must cost the others nothing."""
    if isinstance(error, GenerationError):
        return error
    logger.error("A request failed", exc_info=error)
    return GenerationError("The request failed inside the engine. The log has the cause.")


class Batch:
    """Any number of threads may drive it at once.

    There is one current step. `plan` returns it until it is committed, and `run` and `commit` act only
    the first time, so a driver never waits for another to make a call.
    """

    def __init__(self, model: Model, scheduler: Scheduler[Generation]) -> None:
        self._model = model
        self._scheduler = scheduler
        self._lock = threading.Lock()  # over all state; never held while the model runs
        self._step: Step | None = None
        self.closed = False
        self._inboxes: dict[Request, deque[Output]] = {}  # where each open request's outputs go
        # Choices that wait for the first to score the prompt, so that the scores come before any output.
        self._held: dict[Request, list[Generation]] = {}
        self._aborts: deque[Request] = deque()
        self._totals = Usage(0)
        self._recent: deque[tuple[float, int]] = deque()  # (time, tokens) of the steps within `RATE_WINDOW`

    @property
    def busy(self) -> bool:
        return bool(self._inboxes)

    def submit(self, requests: Sequence[Request], inbox: deque[Output]) -> None:
        with self._lock:
            if self.closed:
                raise CismError("The engine is closed.")
            for request in requests:
                if request.timeline.queued is not None:
                    raise CismError("A request can be submitted only once.")
                if request.unfinished[0].limit > self._scheduler.pool.size * BLOCK_SIZE:
                    raise CismError("The KV cache has shrunk since the request was prepared.")
            now = time.monotonic()
            for request in dict.fromkeys(requests):
                self._inboxes[request] = inbox
                ready = request.unfinished
                if request.params.prompt_logprobs is not None:
                    ready, self._held[request] = ready[:1], ready[1:]
                for generation in ready:
                    self._scheduler.add(generation, now)

    def abort(self, request: Request) -> None:
        # Never waits for the lock: the collector may close a stream on the thread that holds it.
        self._aborts.append(request)
        if self._lock.acquire(blocking=False):
            try:
                if self._step is None:
                    self._apply_aborts(time.monotonic())
            finally:
                self._lock.release()

    def close(self) -> None:
        """Aborts every open request, and returns once no step can use the model."""
        with self._lock:
            self.closed = True
            self._aborts.extend(self._inboxes)
        while self.busy:
            self.step()

    def step(self) -> None:
        step = self.plan(shared=False)
        self.run(step)
        self.commit(step)

    def plan(self, shared: bool) -> Step:
        with self._lock:
            if self._step is None:
                now = time.monotonic()
                self._apply_aborts(now)
                for generation in self._scheduler.expired(now):
                    error = QueueTimeoutError("The request waited too long in the queue. Try again later.")
                    self._end(generation.request, "error", now, error)
                self._step = Step(self._scheduler.plan(now, shared=shared))
            return self._step

    def run(self, step: Step) -> None:
        with step.running:
            if step.seconds is not None:
                return
            began = time.perf_counter()
            try:
                self._compute(step)
            finally:  # even after Ctrl-C the step must be able to end; `commit` fails what it left undone
                step.seconds = time.perf_counter() - began

    def commit(self, step: Step) -> None:
        with self._lock:
            if step is not self._step:
                return
            if step.seconds is None:
                raise CismError("A step must be run before it is committed.")
            self._step = None
            now, tokens = time.monotonic(), 0
            self._scheduler.observe(step.slots, step.seconds)
            for slot in step.slots:
                generation = slot.sequence
                if generation.request.finish_reason is None:  # else another of its choices has just failed
                    tokens += self._advance(generation, step.computed.get(generation), now)
            self._apply_aborts(now)
            self._recent.append((now, tokens))
            while self._recent[0][0] < now - RATE_WINDOW:
                self._recent.popleft()

    def stats(self) -> Stats:
        with self._lock:
            scheduler, pool, totals = self._scheduler, self._scheduler.pool, self._totals
            since = time.monotonic() - RATE_WINDOW
            return Stats(
                running=len(scheduler.running),
                waiting=len(scheduler.waiting),
                blocks_total=pool.size,
                blocks_used=pool.used,
                blocks_cached=pool.cached,
                prefix_hits=scheduler.prefix_hits,
                prefix_misses=scheduler.prefix_misses,
                evictions=pool.evictions,
                preemptions=scheduler.preemptions,
                prompt_tokens=totals.prompt_tokens,
                completion_tokens=totals.completion_tokens,
                spec_proposed=totals.spec_proposed,
                spec_accepted=totals.spec_accepted,
                tokens_per_second=sum(tokens for at, tokens in self._recent if at >= since) / RATE_WINDOW,
            )

    def _compute(self, step: Step) -> None:
        rows = sum(slot.end - slot.start for slot in step.slots)
        paying = paying_lengths((slot.sequence.offer(slot.room) for slot in step.slots), rows)
        chunks: dict[Generation, Chunk] = {}
        for index, slot in enumerate(step.slots):
            try:
                chunks[slot.sequence] = slot.sequence.chunk(slot, paying.get(index, 0))
            except Exception as error:  # noqa: BLE001
                slot.sequence.error = _failure(error)
        results = self._run_model(list(chunks.values()))
        for (generation, chunk), answers in zip(chunks.items(), results, strict=True):
            try:
                if answers is not None:
                    step.computed[generation] = generation.accept(chunk, answers)
            except Exception as error:  # noqa: BLE001
                generation.error = _failure(error)

    def _run_model(self, chunks: list[Chunk]) -> Sequence[list[Picked] | None]:
        """The model's answers, with None for each chunk that it refuses."""
        try:
            return self._model.run(chunks) if chunks else []
        except ValueError:
            if len(chunks) == 1:
                logger.exception("The model refused a sequence")
                return [None]
        # No chunk reads what another of its step writes, so each gives the same bits alone.
        return [self._run_model([chunk])[0] for chunk in chunks]

    def _advance(self, generation: Generation, computed: int | None, now: float) -> int:
        """Takes one sequence past a step. Returns how many tokens it gave."""
        request = generation.request
        if computed is None:
            failure = generation.error or GenerationError("The model could not run the request.")
            self._end(request, "error", now, failure)
            return 0
        self._scheduler.advance(generation, computed)
        if request in self._held and computed >= len(request.prompt) and not generation.error:
            for other in self._held.pop(request):
                self._scheduler.add(other, now)
        try:
            output = generation.report()
        except Exception as error:  # noqa: BLE001
            output = generation.cut("error", _failure(error))
        if not output:
            return 0
        self._deliver(generation, output, now)
        if output.error:
            self._end(request, "error", now, output.error)
        return len(output.token_ids)

    def _apply_aborts(self, now: float) -> None:
        while self._aborts:
            if (request := self._aborts.popleft()) in self._inboxes:
                self._end(request, "abort", now)

    def _end(
        self, request: Request, reason: FinishReason, now: float, error: CismError | None = None
    ) -> None:
        for generation in list(request.unfinished):
            self._deliver(generation, generation.cut(reason, error), now)

    def _deliver(self, generation: Generation, output: Output, now: float) -> None:
        request = generation.request
        usage, timeline = request.usage, request.timeline
        usage.completion_tokens += len(output.token_ids)
        if output.token_ids and timeline.first_token in (None, now):
            timeline.first_token = now
            request.first_step_tokens = usage.completion_tokens
        if not output.index and output.completion_tokens == len(output.token_ids):  # its first output
            usage.cached_tokens = min(generation.cached_tokens, usage.prompt_tokens)
        if output.finish_reason:
            request.unfinished.remove(generation)
            if generation not in self._held.get(request, ()):
                self._scheduler.remove(generation, keep=not request.private or bool(request.unfinished))
            if not request.unfinished:
                output.last = True
                self._close(request, output.finish_reason, now)
        self._inboxes[request].append(output)
        if output.last:  # only now, so that a driver on another thread never finds both empty too soon
            del self._inboxes[request]

    def _close(self, request: Request, reason: FinishReason, now: float) -> None:
        request.finish_reason = reason
        request.timeline.finished = now
        self._held.pop(request, None)
        totals, usage = self._totals, request.usage
        totals.prompt_tokens += usage.prompt_tokens
        totals.completion_tokens += usage.completion_tokens
        totals.spec_proposed += usage.spec_proposed
        totals.spec_accepted += usage.spec_accepted
