"""One token budget a step, with no prefill phase and no decode phase."""

import math
from bisect import insort
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count

from cism_core.api.chunks import MAX_UNSAVED_TOKENS
from cism_core.api.options import EngineOptions
from cism_core.api.params import Priority
from cism_core.cache.manager import CacheManager, Match
from cism_core.scheduling.dealing import Slot, deal
from cism_core.scheduling.pacing import LEAST_TOKENS, Pacer
from cism_core.scheduling.sequence import SequenceState


def _order(sequence: SequenceState) -> tuple[int, int]:
    return -sequence.rank, sequence.arrival


def _rows_and_work(slots: Sequence[Slot], pacer: Pacer) -> tuple[int, float]:
    rows = sum(slot.end - slot.start for slot in slots)
    return rows, sum(slot.cost * pacer.work(slot.start, slot.end) for slot in slots)


class Scheduler:
    """Decides which sequences run, and how many tokens each gets.

    Call `plan`, run the slots, then `advance` or `abandon` each. `remove` only between steps. A running
    sequence has room in the cache for its next step. Each must fit in the cache by itself.
    """

    def __init__(self, cache: CacheManager, options: EngineOptions, pacer: Pacer) -> None:
        self.waiting: list[SequenceState] = []  # both by `_order`: highest rank first, then oldest
        self.running: list[SequenceState] = []
        self.prefix_hits = 0  # tokens, as is the next
        self.prefix_misses = 0
        self._cache = cache
        self._options = options
        self._most_running = min(options.max_batch, options.max_batch_tokens)
        self._pacer = pacer
        self._arrivals = count()
        self._preempted: list[SequenceState] = []  # for the plan that is being made
        # These two spare the usual step a walk along the queue.
        self._may_admit = False
        self._next_promotion = math.inf

    def add(self, sequence: SequenceState, now: float) -> None:
        """Queues a new sequence."""
        sequence.arrival = next(self._arrivals)
        sequence.idle_since = now
        insort(self.waiting, sequence, key=_order)
        self._may_admit = True
        self._next_promotion = min(self._next_promotion, now + self._options.max_wait)

    def remove(self, sequence: SequenceState, *, keep: bool = True) -> None:
        """Ends a sequence. With `keep`, what it computed stays in the prefix cache."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._cache.release(sequence.lease, keep=keep)
        self._may_admit = True

    def plan(self, now: float, *, shared: bool = False) -> tuple[list[Slot], list[SequenceState]]:
        """The next step's slots, and the sequences that were sent back to the queue to make room for them.

        `shared` says that streams elsewhere wait for the step to end.
        """
        if now >= self._next_promotion:
            self._promote(now)
        if self._cache.disk:
            self._finish_restores()
        self._grow()
        if self._may_admit:
            self._admit_waiting()
        ready = [s for s in self.running if not s.lease.restore] if self._cache.disk else self.running
        slots = deal(ready, self._options, self._pacer, shared)
        may_draft = False
        for slot in slots:
            slot.sequence.idle_since = now
            may_draft = may_draft or slot.sequence.lookahead > 0
        if may_draft:
            self._reserve_draft_room(slots)
        if self._cache.pool.state_blocks:
            for slot in slots:
                self._cache.plan_snapshots(slot.sequence.lease, slot.end + slot.room)
        preempted, self._preempted = self._preempted, []
        return slots, preempted

    def wait(self, seconds: float) -> None:
        """For a step that has no slots: waits, up to that long, for a sequence's prefix to come from disk."""
        leases = [sequence.lease for sequence in (*self.running, *self.waiting)]
        if work := next(filter(None, (lease.restore or lease.lookup for lease in leases)), None):
            work.join(seconds)

    def advance(self, sequence: SequenceState, computed: int) -> None:
        """Records that a step has computed the sequence's tokens up to `computed`."""
        states = sequence.lease.states
        if states and states.borrows:  # the snapshot that it lets go of may be room for another
            self._may_admit = True
        self._cache.commit(sequence.lease, computed)

    def abandon(self, sequence: SequenceState) -> None:
        """Records that nothing came of a sequence's slot. It queues again if its state may have moved."""
        if sequence.lease.torn:
            self._requeue(sequence)
        else:
            self._cache.cancel_snapshots(sequence.lease)

    def observe(self, slots: Sequence[Slot], seconds: float) -> None:
        """Learns from how long a step took."""
        for slot in slots:
            # Fewer tokens than this wait on memory, which says nothing about the cost of a chunk.
            if slot.end - slot.start >= LEAST_TOKENS:
                self._pacer.observe(*_rows_and_work(slots, self._pacer), seconds)
                return

    def _promote(self, now: float) -> None:
        """Raises the rank of those that have waited long."""
        max_wait = self._options.max_wait
        self._next_promotion = math.inf
        for sequence in chain(self.running, self.waiting):
            if now >= sequence.idle_since + max_wait:
                sequence.rank = min(sequence.rank + 1, Priority.CRITICAL)
                sequence.idle_since = now
            self._next_promotion = min(self._next_promotion, sequence.idle_since + max_wait)
        self.running.sort(key=_order)
        self.waiting.sort(key=_order)
        self._may_admit = True

    def _finish_restores(self) -> None:
        """Lets sequences run whose prefixes have come from disk. One with a damaged file queues again."""
        for sequence in [s for s in self.running if s.lease.restore and not s.lease.restore.is_alive()]:
            if self._cache.finish_restore(sequence.lease):
                self._count_hit(sequence)
            else:
                self.remove(sequence)
                insort(self.waiting, sequence, key=_order)

    def _grow(self) -> None:
        """Gives running sequences room for their new tokens, at the cost of the lowest and newest."""
        for sequence in self.running:  # preemption only ever shortens the list's tail
            length = len(sequence.tokens)
            if length <= sequence.lease.room:
                continue
            needed = min(length, sequence.lease.computed + self._cache.step_tokens)
            while self._cache.reserve(sequence.lease, length) < needed:
                if self._cache.reclaim(other.lease for other in self.running):
                    continue
                if self._preempt(self.running[-1]) is sequence:
                    break

    def _admit_waiting(self) -> None:
        """Admits sequences in order. Once one does not fit, only those that may preempt are considered."""
        places, blocked = self._most_running, False
        batches = self._batches()
        for sequence in list(self.waiting):
            if (blocked or len(self.running) >= places) and not self._may_preempt(sequence, batches):
                blocked = True
                continue
            if self._cache.is_looking_up(sequence.lease, sequence.reusable):
                places -= 1  # its place is kept meanwhile
                continue
            match = self._cache.match(sequence.lease, sequence.reusable)
            served_no_later = (other.lease for other in self.running if other.rank >= sequence.priority)
            if self._cache.will_match_further(sequence.lease, match, sequence.reusable, served_no_later):
                places -= 1  # it will take those tokens from the cache; its place is kept meanwhile
            elif self._make_room(sequence, match, places, batches):
                self._admit(sequence, match)
                batches = self._batches()
            else:
                blocked = True
        self._may_admit = places < self._most_running

    def _batches(self) -> Counter[object]:
        """Counts the running sequences of each batch of prompts."""
        return Counter(sequence.batch for sequence in self.running if sequence.batch)

    def _may_preempt(self, sequence: SequenceState, batches: Counter[object]) -> bool:
        # By priority, not rank: waiting moves a request up the queue, but does not let it stall a stream.
        outranks = bool(self.running) and sequence.priority > self.running[-1].rank
        return outranks or (bool(batches) and bool(self._surplus(sequence, batches)))

    def _surplus(self, sequence: SequenceState, batches: Counter[object]) -> list[SequenceState]:
        """The newest running sequences of the largest batch, beyond as many as this one's batch has."""
        for batch, runners in batches.most_common(1):
            if (surplus := runners - batches[sequence.batch] - 1) > 0:
                members = [other for other in self.running if other.batch is batch]
                return members[-surplus:] if members[0].priority <= sequence.priority else []
        return []

    def _make_room(
        self, sequence: SequenceState, match: Match, places: int, batches: Counter[object]
    ) -> bool:
        """Preempts until the sequence fits, and says whether it does. If it cannot, none is preempted."""
        outranked = [other for other in self.running if sequence.priority > other.rank]
        victims = [other for other in self._surplus(sequence, batches) if other not in outranked] + outranked
        if len(self.running) - len(victims) >= places:
            return False
        if not self._cache.fits(sequence.lease, match, without=[other.lease for other in victims]):
            return False
        while len(self.running) >= places or not self._cache.fits(sequence.lease, match):
            self._preempt(victims.pop())
        return True

    def _admit(self, sequence: SequenceState, match: Match) -> None:
        self._cache.resume(sequence.lease, match)
        self._cache.reserve(sequence.lease, len(sequence.tokens))
        if not sequence.lease.restore:
            self._count_hit(sequence)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_order)

    def _count_hit(self, sequence: SequenceState) -> None:
        found = sequence.lease.computed
        sequence.cached_tokens += max(found - sequence.furthest, 0)  # its own work is no hit
        self.prefix_hits += found
        self.prefix_misses += sequence.remaining

    def _preempt(self, sequence: SequenceState) -> SequenceState:
        """Sends a running sequence back to the queue. What it computed stays in the cache."""
        self._requeue(sequence)
        self._preempted.append(sequence)
        return sequence

    def _requeue(self, sequence: SequenceState) -> None:
        if not sequence.lease.restore:
            sequence.furthest = max(sequence.furthest, sequence.lease.computed)
        self.remove(sequence)
        insort(self.waiting, sequence, key=_order)

    def _reserve_draft_room(self, slots: list[Slot]) -> None:
        """Shares the step's spare tokens, and spare room, among the sequences that can draft."""
        spare = self._options.max_batch_tokens
        for slot in slots:
            spare -= slot.end - slot.start
        for slot in slots:
            sequence = slot.sequence
            if sequence.lookahead and slot.end == len(sequence.tokens):
                wanted = min(sequence.lookahead, spare // len(slots), MAX_UNSAVED_TOKENS)
                slot.room = self._cache.reserve(sequence.lease, slot.end + wanted) - slot.end
