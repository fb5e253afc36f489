"""One admitted request of a client: its slow work, and the engine requests that it makes."""

import asyncio
import secrets
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from cism_core import Engine, Output
from cism_core.api.outputs import Timings, Usage
from cism_core.engine.request import Request
from cism_server.changes import Changes
from cism_server.errors import ApiError
from cism_server.models.registry import ServedModel
from cism_server.requests.lanes import (
    INLINE_BYTES,
    MAX_REPLY_BYTES,
    MEDIA_BYTES,
    MEDIUM_BYTES,
    SMALL_BYTES,
    Quota,
    waited_too_long,
)
from cism_server.requests.sizes import reply_overflow, token_size
from cism_server.runner import Runner

T = TypeVar("T")

PREPARE_SECONDS = 30.0  # that a job may keep the lanes' threads busy with preparing it, in all
_TICK_SECONDS = 0.25  # how finely that is counted


class LongWait(NamedTuple):
    """What to do for a client whose model has not loaded after so many seconds."""

    seconds: float
    notify: Callable[[str], Awaitable[None]]  # is given the job's id


class Job:
    """Does one admitted request's work, in the lanes and on the engine. Its methods belong to the loop."""

    model: ServedModel  # set before the job is given to its route
    model_name: str  # for its reply: the model's, or that of the preset which was asked for

    def __init__(self, prefix: str, runner: Runner, quota: Quota, caller: str) -> None:
        self.id = prefix + secrets.token_hex(12)
        self.admitted = time.monotonic()
        self.load_seconds = 0.0  # that it waited for its model
        self.caller = caller  # stands for its API key
        self.warnings: set[str] = set()  # those that its client was given
        self.cancel = threading.Event()  # set once nobody waits for the job: slow work must then stop
        self.requests: list[Request] = []
        self.failure: Exception | None = None
        self.keeps_outputs = True  # whether an output still counts in `reply_bytes` once it is taken
        self.gathers = 1  # outputs before `next_output` is woken, unless a choice ends
        self.reply_bytes = 0  # of what is held for the client, as `sizes` estimates it
        self._runner = runner
        self._quota = quota
        self._prepare_seconds = 0.0
        self._has_media = False
        self._outputs: deque[Output] = deque()
        self._changes = Changes()  # an output has come, slow work has ended, or the job has failed

    @property
    def engine(self) -> Engine:
        """The engine of the job's model."""
        return self.model.engine

    async def wait_for_load(self, loaded: asyncio.Task[None], long_wait: LongWait | None) -> None:
        """Waits for its model as long as a request may queue."""
        seconds = self._quota.queue_timeout
        try:
            async with asyncio.timeout(seconds):
                if long_wait and not await self._wait_for(loaded, long_wait.seconds):
                    await long_wait.notify(self.id)
                await self._result_of(loaded)
        except TimeoutError:
            message = f"The request waited {seconds:g} s for its model to load. Try again."
            raise ApiError("queue_timeout", message) from None
        finally:
            loaded.cancel()
            self.load_seconds = time.monotonic() - self.admitted

    async def reserve_sequences(self, count: int) -> None:
        """Waits until its model has room for that many more sequences. Call it before preparing them."""
        await self.wait_for(self._quota.take_sequences(self.model.name, count))

    async def reserve_media(self, count: int, more_bytes: int = 0) -> None:
        """Waits for room for that many pictures. `prepare` then uses their threads."""
        self._has_media = self._quota.costly = True
        await self.wait_for(self._quota.take(self._quota.lanes.media, count * MEDIA_BYTES + more_bytes))

    async def reserve_recording(self) -> None:
        """Waits for its turn among the recordings. `prepare` then uses the threads that decode."""
        self._has_media = self._quota.costly = True
        await self.wait_for(self._quota.take(self._quota.lanes.recordings, 1))

    async def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits work that is cancelled if the job fails."""
        return await self._result_of(asyncio.create_task(work))

    async def prepare(self, work: Callable[[], T], *, compiles: bool = False, budgeted: bool = True) -> T:
        """Runs slow work on the request in its lane, within its budget. The work should heed `cancel`.

        `compiles` says that it may compile a grammar. Work that is not `budgeted` starts the budget afresh,
        as each window of a long recording does.
        """
        if not budgeted:
            self._prepare_seconds = 0.0
        lanes, priority = self._quota.lanes, self._quota.priority
        if self._has_media:
            started = lanes.start_decoding(work, priority)
        else:
            started = lanes.start(work, self._quota.size, priority, compiles)
        result, waited = asyncio.wrap_future(started), 0.0
        try:
            while not await self._wait_for(result, _TICK_SECONDS):
                if started.running():
                    self._spend(_TICK_SECONDS)
                elif (waited := waited + _TICK_SECONDS) > self._quota.queue_timeout:
                    raise waited_too_long(self._quota.queue_timeout)
            return result.result()
        finally:
            result.cancel()

    async def write(self, work: Callable[[], T], size: int) -> T:
        """Runs work that writes about `size` bytes of the reply: at once if they are few, else in a lane."""
        if size <= INLINE_BYTES:
            return work()
        self._quota.costly |= size > MEDIUM_BYTES
        started = self._quota.lanes.start(work, size, self._quota.priority)
        return await self._result_of(asyncio.wrap_future(started))

    async def reserve_echo(self, size: int) -> None:
        """Waits for room to hold what the reply repeats of its prompts."""
        self.reply_bytes += size
        if size > SMALL_BYTES:
            self._quota.costly |= size > MEDIUM_BYTES
            echoes = self._quota.lanes.lane(size).echoes
            await self.wait_for(self._quota.take(echoes, size))

    def submit(self, requests: Sequence[Request]) -> None:
        """Gives prepared requests to the engine."""
        self._raise_if_failed()
        self._runner.submit(self.engine, requests, self, self.caller)
        self.requests += requests

    @property
    def has_output(self) -> bool:
        """Whether `next_output` would return at once."""
        return bool(self._outputs)

    async def next_output(self) -> Output:
        """The oldest output that has not been taken. When none is left of a job that failed, raises why."""
        while not self._outputs:
            self._raise_if_failed()
            await self._changes.wait()
        output = self._outputs.popleft()
        if not self.keeps_outputs:
            self.reply_bytes -= _output_size(output)
        return output

    async def complete(self, requests: Sequence[Request]) -> list[Output]:
        """Submits `requests`, which must be the only open ones, and returns all their outputs."""
        self.submit(requests)
        outputs, unfinished = [], len(requests)
        while unfinished:
            outputs.append(await self.next_output())
            unfinished -= outputs[-1].last
        return outputs

    def warn(self, warnings: Iterable[str]) -> list[str]:
        """Records warnings, and returns each once as a plain string. Their kinds are logged at the end."""
        distinct = dict.fromkeys(warnings)
        self.warnings.update(distinct)
        return [str(warning) for warning in distinct]

    def fail(self, error: Exception) -> None:
        """Stops the job's work, and has whatever waits for it raise `error`."""
        self.failure = self.failure or error
        self.abort()
        self._changes.notify()

    def abort(self) -> None:
        """Stops the job's work, in the lanes and on the engine."""
        self.cancel.set()
        for request in self.requests:
            self._runner.abort(self.engine, request)

    @property
    def usage(self) -> Usage:
        """The token counts of all its requests."""
        return sum((request.usage for request in self.requests), Usage(0))

    @property
    def timings(self) -> Timings:
        """The job's timings: the wait and the prefill of its first request, and the rate of all of them."""
        first = self.requests[0]
        timeline, timings = first.timeline, first.timings
        if len(self.requests) == 1 or timeline.scheduled is None or timeline.first_token is None:
            return timings
        end = max(request.timeline.finished or time.monotonic() for request in self.requests)
        tokens = sum(request.usage.completion_tokens for request in self.requests)
        return msgspec.structs.replace(
            timings,
            decode_ms=(end - timeline.first_token) * 1000,
            tokens_per_second=tokens / (end - timeline.scheduled),
            preemptions=sum(len(request.timeline.preempted) for request in self.requests),
        )

    def receive(self, output: Output) -> None:
        """Stores an output of one of its requests."""
        if output.error is not None:
            self.fail(output.error)
        elif output.finish_reason == "abort":  # not by this job, which would have stopped listening
            self.fail(ApiError("server_unavailable", "The model was closed."))
        else:
            self._outputs.append(output)
            if output.finish_reason is not None or output.last or len(self._outputs) >= self.gathers:
                self._changes.notify()
            self.reply_bytes += _output_size(output)
            if self.reply_bytes > MAX_REPLY_BYTES:
                self.fail(reply_overflow())

    async def _result_of(self, result: asyncio.Future[T]) -> T:
        try:
            await self._wait_for(result, None)
            return result.result()
        finally:
            result.cancel()

    async def _wait_for(self, result: asyncio.Future[T], seconds: float | None) -> bool:
        """Whether `result` came within `seconds`. Raises as soon as the job fails."""
        result.add_done_callback(lambda _: self._changes.notify())
        await self._changes.wait_for(lambda: self.failure is not None or result.done(), seconds)
        self._raise_if_failed()
        return result.done()

    def _spend(self, seconds: float) -> None:
        self._quota.costly = True
        self._prepare_seconds += seconds
        if self._prepare_seconds > PREPARE_SECONDS:
            advice = "Send less text at once, or simpler schemas."
            raise ApiError(
                "invalid_request", f"The request took over {PREPARE_SECONDS:g} s to prepare. {advice}"
            )

    def _raise_if_failed(self) -> None:
        if self.failure is not None:
            raise self.failure


def _output_size(output: Output) -> int:
    return len(output.token_ids) * token_size(output.request.params)
