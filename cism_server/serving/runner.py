"""The scheduler coroutine: give a model its turn on the engine thread, then publish what came of it."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from cism_core import Engine, Output, Request
from cism_server.serving.errors import ApiError, log

T = TypeVar("T")

# Waking the loop and writing to a socket take a core from the model for some 0.4 ms, a tenth of a small
# model's step. So short steps are run and published together, for up to this long.
TURN_SECONDS = 0.025


class Runner:
    """Steps every engine that has work, in turn, on one thread. Its methods belong to the event loop."""

    def __init__(self) -> None:
        self.died = asyncio.Event()
        self._turns: deque[Engine] = deque()  # those with work, the next to step first
        self._calls: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()
        self._listeners: dict[Request, Callable[[Output], None]] = {}
        self._wake = asyncio.Event()

    @property
    def idle(self) -> bool:
        return not self._turns

    @property
    def open_sequences(self) -> int:
        return sum(request.params.n for request in self._listeners)

    def submit(self, engine: Engine, request: Request, listener: Callable[[Output], None]) -> None:
        """`listener` gets each output between two turns, so it should only store it."""
        self._check_alive()
        engine.submit(request)
        self._listeners[request] = listener
        if engine not in self._turns:
            self._turns.append(engine)
        self._wake.set()

    def abort(self, engine: Engine, request: Request) -> None:
        if self._listeners.pop(request, None) is not None and not self.died.is_set():
            engine.abort(request)

    async def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the engine thread, after one step is committed and before the next is planned."""
        self._check_alive()
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.append((function, result))
        self._wake.set()
        return await result

    async def run(self) -> None:
        """Runs until it is cancelled, or until a step raises."""
        thread = _EngineThread()
        try:
            while True:
                if self._calls:
                    await self._make_call(thread)
                if self._turns:
                    await self._give_turn(thread)
                elif not self._calls:
                    self._wake.clear()
                    await self._wake.wait()
        except Exception as error:  # noqa: BLE001 - the service ends every request, and the process
            log.critical("The engine has failed", exc_info=error)
            self.died.set()
            for _, result in self._calls:
                _settle(result, None, engine_failure())
        finally:
            thread.stop()

    async def _give_turn(self, thread: "_EngineThread") -> None:
        engine = self._turns[0]
        # The handlers that the last turn woke run only now, beside this one.
        for output in await thread.start(partial(self._take_turn, engine)):
            if listener := self._listeners.get(output.request):
                if output.last:
                    del self._listeners[output.request]
                listener(output)
        if engine.has_work:
            self._turns.rotate(-1)
        else:
            self._turns.popleft()

    def _take_turn(self, engine: Engine) -> list[Output]:
        """On the engine thread: one step, or several if they are short and nobody is waiting."""
        outputs: list[Output] = []
        start = now = time.monotonic()
        while engine.has_work:
            step = engine.plan(shared=len(self._turns) > 1)
            engine.run(step)
            new = engine.commit(step)
            outputs += new
            before, now = now, time.monotonic()
            next_end = now + (now - before)
            if (
                next_end - start > TURN_SECONDS
                or len(self._turns) > 1
                or self._calls
                or any(map(_urgent, new))
            ):
                break
        return outputs

    async def _make_call(self, thread: "_EngineThread") -> None:
        function, result = self._calls.popleft()
        if not result.cancelled():
            try:
                _settle(result, await thread.start(function), None)
            except Exception as error:  # noqa: BLE001 - raised again in the caller
                _settle(result, None, error)

    def _check_alive(self) -> None:
        if self.died.is_set():
            raise engine_failure()


def _urgent(output: Output) -> bool:
    """A choice's first tokens and its end are never held for a later step."""
    return output.finish_reason is not None or output.completion_tokens == len(output.token_ids)


def engine_failure() -> ApiError:
    return ApiError("server_unavailable", "The engine has failed. The server's log has the cause.")


class _EngineThread:
    """An executor of one thread. It is a daemon, so that a long call cannot keep the process from ending."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._work: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._taken: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._serve, name="cism-engine", daemon=True).start()

    def start(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Only while the thread is idle."""
        result: asyncio.Future[T] = self._loop.create_future()
        self._work.put((function, result))
        # Hand over the GIL now. Otherwise the step could not start until the loop had published the last.
        self._taken.get()
        return result

    def stop(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        while work := self._work.get():
            self._taken.put(None)
            self._run(*work)
            del work  # it may be all that keeps an unloaded model in memory

    def _run(self, function: Callable[[], Any], result: asyncio.Future[Any]) -> None:
        value, failure = None, None
        try:
            value = function()
        except Exception as error:  # noqa: BLE001 - raised again on the loop
            failure = error
        except BaseException as error:  # noqa: BLE001 - such as a Rust panic, which must not stop the loop
            failure = RuntimeError(f"the engine thread raised {error!r}")
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(_settle, result, value, failure)


def _settle(result: asyncio.Future[Any], value: object, failure: Exception | None) -> None:
    if result.cancelled():
        return
    if failure is None:
        result.set_result(value)
    else:
        result.set_exception(failure)
