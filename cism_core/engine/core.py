"""The step loop over all the requests of one model, and the only writer of a `Request`."""

import hashlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from cism_core.api.errors import CismError, ContextLengthError, QueueTimeoutError
from cism_core.api.outputs import FinishReason, Stats, Usage
from cism_core.api.params import MAX_CHOICES
from cism_core.engine.parts import Parts
from cism_core.engine.request import Output, Request
from cism_core.engine.step import Step, Turn, as_failure, run_step
from cism_core.host.fork import held_across_fork
from cism_core.host.signals import interrupts_deferred
from cism_core.runtime.model import Model
from cism_core.scheduling.sequence import SequenceState
from cism_core.speculation.proposer import lookahead
from cism_core.tasks.task import Report, Task

RATE_WINDOW = 2.0  # seconds over which `Stats.tokens_per_second` is taken
IDLE_SECONDS = 0.01  # the longest that a step with nothing to compute waits for the disk


@dataclass(slots=True, eq=False)
class _Submission:
    """Requests that were submitted together. They wait for a first step as one.

    Only about a batch of their sequences is with the scheduler at a time, so that hundreds of prompts take
    turns with the requests that come later.
    """

    requests: Sequence[Request]
    backlog: deque["_Open"] = field(default_factory=deque)  # those that the scheduler has yet to see
    sequences: int = 0  # of the others, that have not ended


@dataclass(slots=True)
class _Open:
    """What is kept about a request from its submission to its last output."""

    request: Request
    inbox: deque[Output]  # where its outputs go
    private: bool
    spec_k: int | None
    salt: bytes
    submission: _Submission
    begun: bool = False  # whether it has left its submission's backlog
    sequences: dict[Task, SequenceState] = field(default_factory=dict)
    # Those that the scheduler has yet to see, in order. Choices wait for the first to score the prompt, so
    # that the scores come before any output.
    held: dict[SequenceState, None] = field(default_factory=dict)


class Core:
    """Takes requests through steps. Any number of threads may drive it at once.

    There is one current step. `plan` returns it until it is committed, and `run` and `commit` act only
    the first time, so a driver never waits for another to make a call.
    """

    def __init__(self, model: Model, parts: Parts) -> None:
        self.parts = parts
        self._model = model
        self._lock = held_across_fork(threading.Lock(), "state")  # over all state; not held while a step runs
        self._step: Step | None = None
        self._running = _step_lock()  # the next step's: making one for each would slow every step
        self._closed = False
        self._open: dict[Request, _Open] = {}
        self._unscheduled: dict[_Submission, float] = {}  # when each times out, soonest first
        self._owners: dict[SequenceState, tuple[_Open, Task]] = {}
        self._aborts: deque[Request] = deque()
        self._totals = Usage(0)
        self._preemptions = 0
        self._recent: deque[tuple[float, int]] = deque()  # (time, tokens) of the steps within `RATE_WINDOW`

    @property
    def busy(self) -> bool:
        """Whether any request is open."""
        return bool(self._open)

    def replace_parts(self, build: Callable[[], Parts]) -> None:
        """Starts afresh with new parts. No request is open, or can be submitted, while they are built."""
        with interrupts_deferred(), self._lock:
            if self._step is None:
                self._apply_aborts(time.monotonic())
            if self._open or self._closed:
                raise CismError("Only an open engine with no requests in progress can be configured.")
            self.parts = build()
            self._totals, self._preemptions = Usage(0), 0
            self._recent.clear()

    def submit(self, requests: Sequence[Request], inbox: deque[Output], owner: str = "") -> None:
        """Queues all of the requests, or none. Their outputs will be appended to `inbox`.

        They share the prefix cache only with requests of the same `owner`.
        """
        with self._lock:
            if self._closed:
                raise CismError("The engine is closed.")
            tasks = {request: self._tasks_now(request) for request in requests}
            now, submission = time.monotonic(), _Submission(list(tasks))
            for request in tasks:
                request.unfinished = tasks[request]
                self._unscheduled[submission] = now + self.parts.options.queue_timeout
                self._start(request, inbox, submission, owner, now)
            self._take_from_backlog(submission, now)

    def abort(self, request: Request) -> None:
        """Ends a request now, or when the current step is committed."""
        # Never waits for the lock: the collector may close a stream on the thread that holds it.
        self._aborts.append(request)
        with interrupts_deferred():
            if self._lock.acquire(blocking=False):
                try:
                    if self._step is None:
                        self._apply_aborts(time.monotonic())
                finally:
                    self._lock.release()

    def close(self) -> None:
        """Aborts every open request, and returns once no step can use the model."""
        with self._lock:
            self._closed = True
            self._aborts.extend(self._open)
        while self.busy:
            self.step()

    def follow(
        self, requests: Sequence[Request], cancel: threading.Event | None
    ) -> Generator[Output, None, None]:
        """Submits requests, and takes steps as their outputs are read. Closing it aborts them."""
        unfinished: set[Request] = set()
        inbox: deque[Output] = deque()
        try:
            with interrupts_deferred():
                self.submit(requests, inbox)
                unfinished.update(requests)
            while unfinished:
                if cancel and cancel.is_set():
                    cancel = None
                    for request in unfinished:
                        self.abort(request)
                if not inbox:
                    self.step()
                    continue
                output = inbox.popleft()
                if output.error:
                    raise output.error
                if output.last:
                    unfinished.remove(output.request)
                yield output
        finally:
            for request in unfinished:
                self.abort(request)

    def step(self) -> None:
        """Plans, runs and commits. Ctrl-C takes effect afterwards, since the step is others' too."""
        with interrupts_deferred():
            step = self.plan(shared=False)
            try:
                self.run(step)
            finally:
                self.commit(step)

    def plan(self, shared: bool) -> Step:
        """The current step, which is planned now if there is none."""
        with self._lock:
            if self._step is None:
                now = time.monotonic()
                if self._aborts:
                    self._apply_aborts(now)
                if self._unscheduled:
                    self._time_out(now)
                self._step = self._new_step(shared, now)
            else:  # a second driver, which must not wait for later steps as well as this one
                self._running = _step_lock()
            return self._step

    def run(self, step: Step) -> None:
        """Runs the model for a step."""
        if not step.slots:
            self.parts.scheduler.wait(IDLE_SECONDS)
        run_step(step, self._model, self.parts.proposer)

    def commit(self, step: Step) -> None:
        """Delivers a step's outputs, and frees what has ended."""
        with self._lock:
            if step is not self._step:
                return
            if step.seconds is None:
                raise CismError("A step must be run before it is committed.")
            self._step = None
            now = time.monotonic()
            self.parts.scheduler.observe(step.slots, step.seconds)
            tokens = 0
            for turn in step.turns:
                # A sequence has no owner if another choice of its request has just failed.
                if owner := self._owners.get(turn.slot.sequence):
                    tokens += self._advance(owner[0], turn, now)
            if self._aborts:
                self._apply_aborts(now)
            self._recent.append((now, tokens))
            while self._recent[0][0] < now - RATE_WINDOW:
                self._recent.popleft()

    def stats(self) -> Stats:
        """The batch and the cache as they are between steps."""
        with self._lock:
            scheduler, blocks, totals = self.parts.scheduler, self.parts.cache.occupancy(), self._totals
            since = time.monotonic() - RATE_WINDOW
            return Stats(
                running=len(scheduler.running),
                waiting=len(self._owners) - len(scheduler.running),
                blocks_total=blocks.total,
                blocks_used=blocks.used,
                blocks_cached=blocks.cached,
                prefix_hits=scheduler.prefix_hits,
                prefix_misses=scheduler.prefix_misses,
                evictions=blocks.evictions,
                preemptions=self._preemptions,
                prompt_tokens=totals.prompt_tokens,
                completion_tokens=totals.completion_tokens,
                spec_proposed=totals.spec_proposed,
                spec_accepted=totals.spec_accepted,
                tokens_per_second=sum(tokens for at, tokens in self._recent if at >= since) / RATE_WINDOW,
                disk_hits=self.parts.cache.disk_hits,
                states_used=self.parts.cache.pool.states_used,
                states_cached=self.parts.cache.pool.states_cached,
            )

    # Starting a request

    def _tasks_now(self, request: Request) -> list[Task]:
        """Fits a request's tasks to the current options, which may have changed since it was prepared."""
        if request.timeline.queued is not None:
            raise CismError("A request can be submitted only once.")
        context = self.parts.context_length
        if len(request.prompt) > request.params.longest_prompt(context):
            raise ContextLengthError(
                f"The context has shrunk to {context} tokens since the request was prepared, and its prompt "
                f"has {len(request.prompt)}.",
                "messages" if request.chat else "prompt",
            )
        return [task.within(context) for task in request.unfinished]

    def _start(
        self, request: Request, inbox: deque[Output], submission: _Submission, owner: str, now: float
    ) -> None:
        options, params = self.parts.options, request.params
        private = request.private or not options.prefix_cache
        spec_k = options.spec_k if params.spec_k is None else params.spec_k
        salt = _salt(owner, params.cache_salt, private)
        entry = self._open[request] = _Open(request, inbox, private, spec_k, salt, submission)
        request.timeline.queued = now
        submission.backlog.append(entry)
        for task in request.unfinished:
            self._start_task(entry, task)

    def _start_task(self, entry: _Open, task: Task) -> None:
        batch = entry.submission if len(entry.submission.requests) > 1 else None
        request = entry.request
        sequence = entry.sequences[task] = SequenceState(
            task.tokens, request.params.priority, entry.salt, task.atomic, entry.private, batch, request.spans
        )
        self._owners[sequence] = entry, task
        _declare_needs(sequence, task, entry.spec_k)
        entry.held[sequence] = None

    def _take_from_backlog(self, submission: _Submission, now: float) -> None:
        while submission.backlog and submission.sequences < self.parts.options.max_batch:
            entry = submission.backlog.popleft()
            entry.begun = True
            submission.sequences += len(entry.sequences)
            self._schedule(entry, MAX_CHOICES if entry.request.params.prompt_logprobs is None else 1, now)

    def _schedule(self, entry: _Open, most: int, now: float) -> None:
        """Gives the scheduler held sequences of a request, until it has `most` of them."""
        while entry.held and len(entry.sequences) - len(entry.held) < most:
            sequence = next(iter(entry.held))
            del entry.held[sequence]
            self.parts.scheduler.add(sequence, now)

    # Before a step

    def _time_out(self, now: float) -> None:
        while self._unscheduled:
            submission, deadline = next(iter(self._unscheduled.items()))
            if now < deadline:
                return
            error = QueueTimeoutError("The request waited too long in the queue. Try again later.")
            for request in submission.requests:
                if entry := self._open.get(request):
                    self._end(entry, "error", now, error)

    def _new_step(self, shared: bool, now: float) -> Step:
        slots, preempted = self.parts.scheduler.plan(now, shared=shared)
        for sequence in preempted:
            self.parts.proposer.forget(sequence)
            timeline = self._owners[sequence][0].request.timeline
            if timeline.scheduled is not None:
                timeline.preempted.append(now)
                self._preemptions += 1
        turns = []
        for slot in slots:
            entry, task = self._owners[slot.sequence]
            if entry.request.timeline.scheduled is None:
                self._unscheduled.pop(entry.submission, None)
                entry.request.timeline.scheduled = now
            turns.append(Turn(slot, task, entry.spec_k))
        return Step(slots, turns, self._running)

    # After a step

    def _advance(self, entry: _Open, turn: Turn, now: float) -> int:
        """Takes one sequence past a step. Returns how many tokens it gave."""
        sequence, task, computed = turn.slot.sequence, turn.task, turn.computed
        request, scheduler = entry.request, self.parts.scheduler
        if computed is None:
            if turn.failure:
                self._end(entry, "error", now, turn.failure)
            else:
                scheduler.abandon(sequence)
                _declare_needs(sequence, task, entry.spec_k)
            return 0

        scheduler.advance(sequence, computed)
        _declare_needs(sequence, task, entry.spec_k)
        if request.tokens_read < len(request.prompt):
            request.tokens_read = max(request.tokens_read, min(computed, len(request.prompt)))
        elif not request.prompt and computed == len(task.tokens):  # one of the inputs that it pools
            request.tokens_read += computed
        if turn.proposed:
            request.usage.spec_proposed += turn.proposed
            request.usage.spec_accepted += computed - turn.slot.end
        try:
            report = task.report(computed)
        except Exception as error:  # noqa: BLE001
            report = task.cut("error", as_failure(error))
        if report.finish_reason and not report.error and (later := next(request.later_tasks, None)):
            request.unfinished.append(later)
            entry.submission.sequences += 1
            self._start_task(entry, later)
        self._deliver(entry, task, report, now)
        if report.error:
            self._end(entry, "error", now, report.error)
        elif entry.held and computed >= len(request.prompt):
            self._schedule(entry, MAX_CHOICES, now)
        return len(report.token_ids)

    def _apply_aborts(self, now: float) -> None:
        while self._aborts:
            if entry := self._open.get(self._aborts.popleft()):
                self._end(entry, "abort", now)

    def _end(self, entry: _Open, reason: FinishReason, now: float, error: CismError | None = None) -> None:
        for task in list(entry.request.unfinished):
            self._deliver(entry, task, task.cut(reason, error), now)

    def _deliver(self, entry: _Open, task: Task, report: Report, now: float) -> None:
        """Writes a report into its request, and gives the caller an output if there is news."""
        request = entry.request
        usage, timeline = request.usage, request.timeline
        if report.prompt_logprobs:
            request.prompt_logprobs += report.prompt_logprobs
        if not report.token_ids and not report.finish_reason:
            return
        usage.completion_tokens += len(report.token_ids)
        if report.token_ids and (timeline.first_token is None or timeline.first_token == now):
            timeline.first_token = now
            request.first_step_tokens = usage.completion_tokens
        is_first_output = report.completion_tokens == len(report.token_ids)
        if is_first_output and not (task.index and request.prompt):  # choices count their prompt once
            usage.cached_tokens += min(entry.sequences[task].cached_tokens, usage.prompt_tokens)
        if report.finish_reason:
            self._finish(entry, task, report.finish_reason, now)
        entry.inbox.append(
            Output(
                request,
                task.index,
                report.text,
                report.token_ids,
                report.logprobs,
                usage.prompt_tokens,
                report.completion_tokens,
                report.finish_reason,
                report.stop_reason,
                report.error,
                not request.unfinished,
            )
        )
        if not request.unfinished:  # only now, so that a driver on another thread never finds both empty
            del self._open[request]
            if not self._open and self.parts.transcriber:  # a window takes megabytes, and none is ever cached
                self._model.discard_kv()

    def _finish(self, entry: _Open, task: Task, reason: FinishReason, now: float) -> None:
        """Frees one choice and, if it was the last, records its request's end and usage."""
        request, sequence = entry.request, entry.sequences.pop(task)
        request.unfinished.remove(task)
        del self._owners[sequence]
        if sequence in entry.held:
            del entry.held[sequence]
        else:
            keep = not entry.private or bool(request.prompt and request.unfinished)  # for its other choices
            self.parts.scheduler.remove(sequence, keep=keep)
            self.parts.proposer.forget(sequence, keep=keep)
        submission = entry.submission
        if entry.begun:
            submission.sequences -= 1
            self._take_from_backlog(submission, now)
        if request.unfinished:
            return
        for span in request.spans:
            span.progress = None  # which refers to the span, and so would wait for a collection
        request.finish_reason, request.spans = reason, ()
        request.timeline.finished = now
        if not submission.sequences:
            self._unscheduled.pop(submission, None)
        self._totals += request.usage


def _step_lock() -> threading.Lock:
    return held_across_fork(threading.Lock(), "step")


def _declare_needs(sequence: SequenceState, task: Task, spec_k: int | None) -> None:
    """Tells the scheduler what the task can use in its next step."""
    sequence.reusable = task.reusable
    may_draft = spec_k != 0 or task.guess
    sequence.lookahead = min(task.draft_room, lookahead(task.guess, spec_k)) if may_draft else 0


def _salt(owner: str, cache_salt: str | None, private: bool) -> bytes:
    """Builds the salt that requests must share to share blocks. No `cache_salt` can forge an owner's."""
    if private:
        return b"p" + secrets.token_bytes(16)
    salt = b"" if cache_salt is None else b"s" + cache_salt.encode(errors="surrogatepass")
    return b"o" + hashlib.sha256(owner.encode()).digest() + salt if owner else salt
