"""The threads that do a request's slow work, and the memory that open requests may hold.

Work is sorted into lanes by its size, so it waits only behind work of about its own size, and of no lower
priority. Compiling a grammar has threads of its own in each lane, since even a short one can be slow.
Decoding pictures and sound has threads outside the lanes, since a small file can hold a great deal.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from cism_core import Priority
from cism_core.host.heap import return_memory
from cism_server.errors import ApiError
from cism_server.requests.allowance import Allowance
from cism_server.threads import catching_panics

T = TypeVar("T")

TINY_BYTES = 2 * 2**10  # a body up to this size never waits for room: a full queue of them is 8 MiB
INLINE_BYTES = 16 * 2**10  # JSON up to this size is read or written faster than a thread wakes
SMALL_BYTES = 32 * 2**10
MEDIUM_BYTES = 512 * 2**10
MAX_REPLY_BYTES = 64 * 2**20
SEQUENCE_BYTES = 2**10  # a sequence takes the time and memory of this much body, however short its text
MEDIA_BYTES = 16 * 2**20  # what a resized picture holds along with its rows
MOST_RECORDINGS = 8  # that are transcribed at once: a larger batch is hardly faster

_MIB = 2**20
_TRIM_DELAY_SECONDS = 0.5  # by then the request's objects are gone, and a burst is trimmed once


class Lane:
    """The threads and the memory for requests of about one size. Threads are started as they are needed."""

    def __init__(
        self, *, grammar_threads: int, parsed: int, unparsed: int, echoes: int, sequences: int
    ) -> None:
        self.sequences: dict[str, Allowance] = defaultdict(lambda: Allowance(sequences))  # by model
        self.parsed = Allowance(parsed, unparsed)  # for bodies, which grow up to tenfold once parsed
        self.echoes = Allowance(echoes)  # for what replies repeat of their prompts, and for vectors
        self.threads = [ThreadPoolExecutor(2, "cism-prepare") for _ in Priority]
        self.grammar_threads = [ThreadPoolExecutor(grammar_threads, "cism-grammar") for _ in Priority]


class Lanes:
    """Runs slow work off the event loop. Its methods belong to the loop."""

    def __init__(self) -> None:
        self.arriving_bytes = 0  # of the bodies that are being received
        self.uploaded_bytes = 0  # of the files that wait on disk
        self._lanes = [
            Lane(grammar_threads=16, parsed=8 * _MIB, unparsed=64 * _MIB, echoes=0, sequences=512),
            Lane(grammar_threads=8, parsed=16 * _MIB, unparsed=64 * _MIB, echoes=16 * _MIB, sequences=1024),
            Lane(
                grammar_threads=1,
                parsed=12 * _MIB,
                unparsed=96 * _MIB,
                echoes=MAX_REPLY_BYTES,
                sequences=4096,
            ),
        ]
        self.media = Allowance(8 * MEDIA_BYTES)  # beside these, decoding a phone's photo takes 260 MB
        self.recordings = Allowance(MOST_RECORDINGS)  # apart from pictures, since one may take an hour
        self._media_threads = [ThreadPoolExecutor(2, "cism-media") for _ in Priority]
        self._trim: asyncio.TimerHandle | None = None

    def lane(self, size: int) -> Lane:
        """The lane for work on `size` bytes."""
        return self._lanes[(size > SMALL_BYTES) + (size > MEDIUM_BYTES)]

    def start(self, work: Callable[[], T], size: int, priority: int, compiles: bool = False) -> Future[T]:
        """Queues `work` in its lane. `compiles` says that it may compile a grammar."""
        lane = self.lane(size)
        return (lane.grammar_threads if compiles else lane.threads)[priority].submit(catching_panics, work)

    def start_decoding(self, work: Callable[[], T], priority: int) -> Future[T]:
        """Queues work that decodes pictures or sound."""
        return self._media_threads[priority].submit(catching_panics, work)

    def return_memory_soon(self) -> None:
        """Schedules a trim of the heap, to return what large work has freed to the system."""
        if self._trim is None:
            self._trim = asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, self._start_trim)

    def close(self) -> None:
        """Drops the work that has not started. The rest ends by itself, since its jobs are cancelled."""
        if self._trim is not None:
            self._trim.cancel()
        for lane in self._lanes:
            for threads in (*lane.threads, *lane.grammar_threads):
                threads.shutdown(wait=False, cancel_futures=True)
        for threads in self._media_threads:
            threads.shutdown(wait=False, cancel_futures=True)

    def _start_trim(self) -> None:
        self._trim = None
        self.start(return_memory, MEDIUM_BYTES, Priority.NORMAL)


class Quota:
    """What one request holds of the lanes' memory, from its first byte until its reply is sent."""

    def __init__(self, lanes: Lanes, queue_timeout: float) -> None:
        self.lanes = lanes
        self.queue_timeout = queue_timeout
        self.priority: int = Priority.NORMAL  # known once the body has arrived
        self.body_bytes = 0
        self.size = 0  # which chooses its lane: the bytes of its body, or what its sequences count for
        self.costly = False  # whether it leaves enough freed memory behind to be worth returning
        self._arriving_bytes = 0
        self._taken: list[tuple[Allowance, int]] = []

    def receive(self, size: int) -> None:
        """Counts a part of the body. Refuses it if too many large ones are arriving already."""
        self.body_bytes += size
        self._grow(self.body_bytes)
        self._set_arriving(self.size)
        most = 96 * _MIB if self.size > MEDIUM_BYTES else 128 * _MIB
        if self.size > SMALL_BYTES and self.lanes.arriving_bytes > most:
            raise ApiError("queue_full", "Too many large requests are arriving. Try again shortly.")

    async def wait_for_room(self, priority: int) -> None:
        """Waits until the body's lane has room for what parsing will make of it."""
        self.priority = priority
        self._set_arriving(0)
        if self.size > TINY_BYTES:
            await self.take(self.lanes.lane(self.size).parsed, self.size)

    async def enlarge(self, size: int) -> None:
        """Waits for room for more that is to be parsed as part of the body."""
        self._grow(self.size + size)
        await self.take(self.lanes.lane(self.size).parsed, size)

    async def take_sequences(self, model: str, count: int) -> None:
        """Waits until a model has room for the sequences that preparing the request will make."""
        self._grow(count * SEQUENCE_BYTES)
        await self.take(self.lanes.lane(self.size).sequences[model], count)

    async def run(self, work: Callable[[], T]) -> T:
        """Runs one pass over the body: at once if it is small, else in its lane."""
        if self.size <= INLINE_BYTES:
            return work()
        return await asyncio.wrap_future(self.lanes.start(work, self.size, self.priority))

    async def take(self, allowance: Allowance, size: int) -> None:
        """Holds `size` of an allowance, for which it waits as long as a request may queue."""
        try:
            async with asyncio.timeout(self.queue_timeout):
                await allowance.take(size, self.priority)
        except TimeoutError:
            raise waited_too_long(self.queue_timeout) from None
        self._taken.append((allowance, size))

    def release(self) -> None:
        """Gives back all that it holds."""
        self._set_arriving(0)
        for allowance, size in self._taken:
            allowance.give_back(size, self.priority)
        if self.costly:
            self.lanes.return_memory_soon()

    def _grow(self, size: int) -> None:
        self.size = max(self.size, size)
        self.costly |= self.size > MEDIUM_BYTES

    def _set_arriving(self, size: int) -> None:
        self.lanes.arriving_bytes += size - self._arriving_bytes
        self._arriving_bytes = size


def waited_too_long(seconds: float) -> ApiError:
    """The error for a request that others have kept from being prepared."""
    return ApiError(
        "queue_timeout", f"The request waited {seconds:g} s behind others of its size. Try again."
    )
