"""One token budget a step, over paged KV, with no prefill phase and no decode phase."""

import math
from array import array
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Generic, TypeVar

from cism_core.cache.blocks import BlockPool
from cism_core.scheduling.pacing import ALONE, SHARED, Pacer
from cism_core.scheduling.sequence import SequenceState
from cism_core.spec.chunks import BLOCK_SIZE

S = TypeVar("S", bound=SequenceState)

TOP_RANK = 3
SHORT = BLOCK_SIZE  # a sequence with no more than this to compute is a stream, and is served first


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_batch_tokens: int
    prefill_chunk_tokens: int
    max_wait: float = math.inf  # seconds without service that raise a sequence by one rank
    queue_timeout: float = math.inf


@dataclass(slots=True)
class Slot(Generic[S]):
    """A sequence's share of a step: `tokens[start:end]`, then up to `room` draft tokens."""

    sequence: S
    start: int
    end: int
    room: int = 0


def _order(sequence: SequenceState) -> tuple[int, int]:
    return -sequence.rank, sequence.arrival


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class Scheduler(Generic[S]):
    """Call `expired` and `plan`, run the slots, then `advance` each. `remove` only between steps.

    A running sequence holds blocks for all its tokens. Each must fit in the pool by itself.
    """

    def __init__(self, pool: BlockPool, limits: Limits, pacer: Pacer) -> None:
        self.pool = pool
        self.waiting: list[S] = []  # both by `_order`: highest rank first, then oldest
        self.running: list[S] = []
        self.preemptions = 0
        self.prefix_hits = 0  # tokens, as is the next
        self.prefix_misses = 0
        self._limits = limits
        self._seats = min(limits.max_batch, limits.max_batch_tokens)
        self._pacer = pacer
        self._arrivals = count()
        # These two spare the usual step a walk along the queue.
        self._may_admit = False
        self._next_review = math.inf

    def add(self, sequence: S, now: float) -> None:
        sequence.arrival = next(self._arrivals)
        sequence.idle_since = now
        if sequence.timeline.queued is None:
            sequence.timeline.queued = now
        insort(self.waiting, sequence, key=_order)
        self._may_admit = True
        self._next_review = min(
            self._next_review, now + self._limits.max_wait, now + self._limits.queue_timeout
        )

    def remove(self, sequence: S, *, keep: bool = True) -> None:
        """Ends a sequence. With `keep`, its full blocks stay in the prefix cache."""
        (self.running if sequence.block_table else self.waiting).remove(sequence)
        self._release(sequence, keep)

    def expired(self, now: float) -> list[S]:
        """Raises the rank of those that have waited long. Returns those past the queue timeout."""
        if now < self._next_review:
            return []
        max_wait, expired = self._limits.max_wait, []
        self._next_review = math.inf
        for sequence in chain(self.running, self.waiting):
            if now >= sequence.idle_since + max_wait:
                sequence.rank = min(sequence.rank + 1, TOP_RANK)
                sequence.idle_since = now
            self._next_review = min(self._next_review, sequence.idle_since + max_wait)
            timeline = sequence.timeline
            if timeline.scheduled is None and timeline.queued is not None:
                deadline = timeline.queued + self._limits.queue_timeout
                if now >= deadline:
                    expired.append(sequence)
                else:
                    self._next_review = min(self._next_review, deadline)
        self.running.sort(key=_order)
        self.waiting.sort(key=_order)
        self._may_admit = True
        return expired

    def plan(self, now: float, *, shared: bool = False) -> list[Slot[S]]:
        """The next step. `shared` says that streams elsewhere wait for it to end."""
        self._grow(now)
        if self._may_admit:
            self._admit(now)
        slots = self._deal(shared)
        for slot in slots:
            slot.sequence.idle_since = now
            if slot.sequence.timeline.scheduled is None:
                slot.sequence.timeline.scheduled = now
        return slots

    def advance(self, sequence: S, computed: int) -> None:
        """Records that `tokens[:computed]` are in the cache now, and offers the filled blocks to others."""
        table = sequence.block_table
        for index in range(sequence.computed // BLOCK_SIZE, computed // BLOCK_SIZE):
            table[index] = self.pool.publish(table[index], sequence.key(index))
        sequence.computed = computed

    def observe(self, slots: Sequence[Slot[S]], seconds: float) -> None:
        """Learns from how long a step took."""
        # Fewer tokens than this wait on memory, which says nothing about the cost of a chunk.
        if any(slot.end - slot.start >= SHARED.least_tokens for slot in slots):
            self._pacer.observe(sum(self._pacer.work(slot.start, slot.end) for slot in slots), seconds)

    def _grow(self, now: float) -> None:
        """Gives running sequences blocks for their new tokens, at the cost of the lowest and newest."""
        for sequence in self.running:  # preemption only ever shortens the list's tail
            while len(sequence.block_table) * BLOCK_SIZE < len(sequence.tokens):
                if self.pool.available:
                    sequence.block_table.append(self.pool.allocate())
                elif self._preempt(now) is sequence:
                    break

    def _admit(self, now: float) -> None:
        """Seats waiting sequences in order. Past one that does not fit, only those that outrank a runner."""
        seats, blocked = self._seats, False
        for sequence in list(self.waiting):
            if (blocked or len(self.running) >= seats) and not self._outranks_a_runner(sequence):
                blocked = True
                continue
            found = self.pool.find(map(sequence.key, range(sequence.reusable // BLOCK_SIZE)))
            if self._is_being_computed(sequence, len(found)):
                seats -= 1  # it will take that block from the cache; its seat is kept meanwhile
            elif not self._seat(sequence, found, seats, now):
                blocked = True
        self._may_admit = seats < self._seats

    def _outranks_a_runner(self, sequence: S) -> bool:
        # By priority, not rank: waiting moves a request up the queue, but does not let it stall a stream.
        return bool(self.running) and sequence.priority > self.running[-1].rank

    def _is_being_computed(self, sequence: S, index: int) -> bool:
        """Whether a runner that is served no later is about to fill this block of the sequence."""
        end = (index + 1) * BLOCK_SIZE
        return end <= sequence.reusable and any(
            other.computed < end <= len(other.tokens)
            and other.rank >= sequence.priority
            and other.key(index) == sequence.key(index)
            for other in self.running
        )

    def _seat(self, sequence: S, found: list[int], seats: int, now: float) -> bool:
        pool, fresh = self.pool, _blocks_for(len(sequence.tokens)) - len(found)
        while len(self.running) >= seats or pool.available < fresh + pool.unheld(found):
            if not self._outranks_a_runner(sequence):
                return False
            self._preempt(now)
        for block in found:
            pool.hold(block)
        sequence.block_table = array("i", found + [pool.allocate() for _ in range(fresh)])
        sequence.computed = len(found) * BLOCK_SIZE
        if sequence.computed > sequence.furthest:  # finding its own work again is no hit
            sequence.cached_tokens += sequence.computed - sequence.furthest
        self.prefix_hits += sequence.computed
        self.prefix_misses += len(sequence.tokens) - sequence.computed
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_order)
        return True

    def _preempt(self, now: float) -> S:
        """Sends the lowest and newest runner back to the queue. Its blocks stay in the cache."""
        sequence = self.running.pop()
        if sequence.timeline.scheduled is not None:
            sequence.timeline.preempted.append(now)
            self.preemptions += 1
        sequence.furthest = max(sequence.furthest, sequence.computed)
        self._release(sequence, keep=True)
        insort(self.waiting, sequence, key=_order)
        return sequence

    def _release(self, sequence: S, keep: bool) -> None:
        for block in reversed(sequence.block_table):  # so that a prefix outlives what follows it
            self.pool.release(block, keep=keep)
        sequence.block_table = array("i")
        sequence.computed = 0
        self._may_admit = True

    def _deal(self, shared: bool) -> list[Slot[S]]:
        """Spends the step's tokens and time: on streams, then on prompts, and what is left on drafts."""
        limits, pacer = self._limits, self._pacer
        streams = [sequence for sequence in self.running if len(sequence.tokens) - sequence.computed <= SHORT]
        prompts = [sequence for sequence in self.running if len(sequence.tokens) - sequence.computed > SHORT]
        seconds, least = SHARED if streams or shared else ALONE
        budget, work = limits.max_batch_tokens, pacer.work_within(seconds)
        slots: list[Slot[S]] = []
        for sequence in streams + prompts:
            start = sequence.computed
            take = min(len(sequence.tokens) - start, budget, limits.prefill_chunk_tokens)
            assured = least if len(slots) <= len(streams) else 0  # each stream, and the first prompt
            if take > assured:
                take = min(take, max(pacer.tokens_within(work, start), assured))
            if not take:
                break
            slots.append(Slot(sequence, start, start + take))
            budget -= take
            work -= pacer.work(start, start + take)
        self._lend(slots, budget)
        return slots

    def _lend(self, slots: list[Slot[S]], budget: int) -> None:
        """Shares spare tokens and spare blocks among the sequences that can draft."""
        for slot in slots:
            sequence = slot.sequence
            if sequence.lookahead and slot.end == len(sequence.tokens):
                table, room = sequence.block_table, min(sequence.lookahead, budget // len(slots))
                while len(table) * BLOCK_SIZE < slot.end + room and self.pool.available:
                    table.append(self.pool.allocate())
                slot.room = min(room, len(table) * BLOCK_SIZE - slot.end)
