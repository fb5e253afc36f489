"""The threads that do a request's slow work, and the memory that open requests may hold.

Work is sorted into lanes by the bytes that it reads or writes, so it waits only behind work of about its own
size. Compiling a grammar has threads of its own in each lane, since even a short one can be slow.
"""

import asyncio
import gc
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from cism_core import trim_heap
from cism_server.serving.errors import ApiError
from cism_server.serving.threads import catching_panics

T = TypeVar("T")

INLINE_BYTES = 16 * 2**10  # JSON up to this size is read or written faster than a thread wakes
SMALL_BYTES = 32 * 2**10
MEDIUM_BYTES = 512 * 2**10
MAX_REPLY_BYTES = 64 * 2**20

_MIB = 2**20
_TRIM_DELAY_SECONDS = 0.5  # by then the request's objects are gone, and a burst is trimmed once


class Allowance:
    """A number of bytes that requests take from, and give back."""

    def __init__(self, capacity: float) -> None:
        self._free = capacity
        self._returned = asyncio.Event()

    async def take(self, size: int) -> None:
        """Waits until `size` bytes are free. A small taker may pass a large one."""
        while size > self._free:
            self._returned.clear()
            await self._returned.wait()
        self._free -= size

    def give_back(self, size: int) -> None:
        """Frees bytes that were taken."""
        self._free += size
        self._returned.set()


class Lane:
    """The threads and the memory for requests up to one size."""

    def __init__(self, most_bytes: float, *, grammar_threads: int, parsed: float, unparsed: float) -> None:
        self.most_bytes = most_bytes
        self.parsed = Allowance(parsed)  # for bodies, which take up to ten times their size once parsed
        self.unparsed = unparsed  # a body is refused while more bytes than this wait, in all lanes
        self.threads = ThreadPoolExecutor(2, "cism-prepare")
        self.grammar_threads = ThreadPoolExecutor(grammar_threads, "cism-grammar")


class Lanes:
    """Runs slow work off the event loop. Its methods belong to the loop."""

    def __init__(self) -> None:
        self.unparsed_bytes = 0  # of bodies that are arriving, or that wait for room
        self.echoes = Allowance(MAX_REPLY_BYTES)  # for what replies repeat of their prompts
        self._lanes = [
            Lane(SMALL_BYTES, grammar_threads=16, parsed=math.inf, unparsed=math.inf),
            Lane(MEDIUM_BYTES, grammar_threads=8, parsed=16 * _MIB, unparsed=96 * _MIB),
            Lane(math.inf, grammar_threads=1, parsed=12 * _MIB, unparsed=64 * _MIB),
        ]
        self._trim: asyncio.TimerHandle | None = None

    def lane(self, size: int) -> Lane:
        """The lane for work on `size` bytes."""
        return next(lane for lane in self._lanes if size <= lane.most_bytes)

    def start(self, work: Callable[[], T], size: int, compiles: bool = False) -> Future[T]:
        """Queues `work` in its lane. `compiles` says that it may compile a grammar."""
        lane = self.lane(size)
        return (lane.grammar_threads if compiles else lane.threads).submit(catching_panics, work)

    def return_memory_soon(self) -> None:
        """Has the memory that large work has freed go back to the system."""
        if self._trim is None:
            self._trim = asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, self._start_trim)

    def close(self) -> None:
        """Drops the work that has not started. The rest ends by itself, since its jobs are cancelled."""
        if self._trim is not None:
            self._trim.cancel()
        for lane in self._lanes:
            for threads in (lane.threads, lane.grammar_threads):
                threads.shutdown(wait=False, cancel_futures=True)

    def _start_trim(self) -> None:
        self._trim = None
        self.start(return_memory, MEDIUM_BYTES)


class Claim:
    """What one request holds of the lanes' memory, from its first byte until its reply is sent."""

    def __init__(self, lanes: Lanes, queue_timeout: float) -> None:
        self.lanes = lanes
        self.queue_timeout = queue_timeout
        self.body_bytes = 0
        self.costly = False  # whether it leaves enough freed memory behind to be worth returning
        self._unparsed_bytes = 0
        self._taken: list[tuple[Allowance, int]] = []

    def receive(self, size: int) -> None:
        """Counts a part of the body. Refuses it if too many large ones wait already."""
        self.body_bytes += size
        self.costly = self.body_bytes > MEDIUM_BYTES
        self._set_unparsed(self.body_bytes)
        if self.lanes.unparsed_bytes > self.lanes.lane(self.body_bytes).unparsed:
            raise ApiError("queue_full", "Too many large requests are waiting. Try again shortly.")

    async def wait_for_room(self) -> None:
        """Waits until the body's lane has room for what parsing will make of it."""
        if self.body_bytes > SMALL_BYTES:
            await self.take(self.lanes.lane(self.body_bytes).parsed, self.body_bytes)
        self._set_unparsed(0)

    async def run(self, work: Callable[[], T]) -> T:
        """Runs one pass over the body: at once if it is small, else in its lane."""
        if self.body_bytes <= INLINE_BYTES:
            return work()
        return await asyncio.wrap_future(self.lanes.start(work, self.body_bytes))

    async def take(self, allowance: Allowance, size: int) -> None:
        """Holds `size` bytes of an allowance, for which it waits as long as a request may queue."""
        try:
            async with asyncio.timeout(self.queue_timeout):
                await allowance.take(size)
        except TimeoutError:
            raise waited_too_long(self.queue_timeout) from None
        self._taken.append((allowance, size))

    def release(self) -> None:
        """Gives back all that it holds."""
        self._set_unparsed(0)
        for allowance, size in self._taken:
            allowance.give_back(size)
        if self.costly:
            self.lanes.return_memory_soon()

    def _set_unparsed(self, size: int) -> None:
        self.lanes.unparsed_bytes += size - self._unparsed_bytes
        self._unparsed_bytes = size


def waited_too_long(seconds: float) -> ApiError:
    """The error for a request that others have kept from being prepared."""
    return ApiError("queue_timeout", f"The request waited {seconds:g} s behind other large ones. Try again.")


def return_memory() -> None:
    """Frees what only cycles keep, and returns the heap's free pages to the system."""
    gc.collect()
    trim_heap()
