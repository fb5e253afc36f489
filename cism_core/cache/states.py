"""The states of recurrent layers: one for each running sequence to write, and snapshots for others to read.

A state is an array of the pool's blocks, and the pool knows it by the first of them.
"""

from array import array
from bisect import insort
from collections import OrderedDict
from typing import NamedTuple

from cism_core.cache.blocks import BlockPool
from cism_core.cache.keys import BlockKeys
from cism_core.cache.snapshots import Landmarks
from cism_core.spec.chunks import BLOCK_SIZE, StateSave

# Raise this whenever a state's bytes are laid out in another way. It ends the key of every snapshot.
STATE_VERSION = 1

_TAG = b"state %d" % STATE_VERSION
_BYTES_A_BLOCK = 128 << 10  # that regular snapshots may take for 16 tokens, where there is no KV to go by
# Superseded snapshots are seldom found, so they take no more than either of these.
_SUPERSEDED_BYTES = 256 << 20
_SUPERSEDED_SHARE = 0.25  # of the pool


class StateSize(NamedTuple):
    """What the recurrent layers of a model keep for one sequence."""

    blocks: int
    size: int  # bytes


def snapshot_key(keys: BlockKeys, position: int) -> bytes:
    """The key of the state after `position` tokens, which is the end of a block."""
    return keys[position // BLOCK_SIZE - 1] + _TAG


class HeldStates:
    """One sequence's states. Only `StateGroup` changes them.

    `latest` is the state after the tokens that are computed, unless it is `torn`. It is `own`, which each
    step writes in place; or, until the first step after a hit, a snapshot that others may be reading too.
    """

    def __init__(self, keys: BlockKeys, landmarks: Landmarks) -> None:
        self.keys = keys
        self.landmarks = landmarks
        self.latest: array[int] | None = None
        self.own: array[int] | None = None
        self.scratch: array[int] | None = None  # a draft model's state within its draft
        self.planned: list[StateSave] = []  # snapshots for the current step to write, by position
        self.torn = False  # a step was asked to write `own`, and has not been committed

    @property
    def borrows(self) -> bool:
        """Whether it holds a snapshot, beside or in place of a state of its own."""
        return self.latest is not None and self.latest is not self.own

    def first_blocks(self) -> set[int]:
        """What the pool knows its states by."""
        states = [self.latest, self.own, self.scratch, *(save.blocks for save in self.planned)]
        return {state[0] for state in states if state}

    def saves(self, start: int, end: int) -> list[StateSave]:
        """What takes it from `start` tokens to `end`: the snapshots on the way, and then its own state."""
        assert self.own
        self.torn = True
        return [*(save for save in self.planned if start < save.position <= end), StateSave(end, self.own)]


class StateGroup:
    """The recurrent layers. A sequence is sure of room for its own state alone; snapshots take what is left.

    Regular snapshots take as much room as the keys and values between them, and age along with those.
    """

    def __init__(self, pool: BlockPool, size: StateSize, kv_groups: int) -> None:
        self._pool = pool
        blocks = -(-size.blocks // kv_groups) if kv_groups else -(-size.size // _BYTES_A_BLOCK)
        self.interval = blocks * BLOCK_SIZE  # tokens between regular snapshots
        self._superseded: OrderedDict[bytes, None] = OrderedDict()  # keys, oldest first
        self._most_superseded = min(
            _SUPERSEDED_BYTES // size.size, int(_SUPERSEDED_SHARE * pool.size / size.blocks)
        )

    def claim(self, held: HeldStates) -> bool:
        """Finds a state for the sequence to write. With no room for two, it uses up the one that it hit."""
        held.own = held.own or self._allocate()
        return held.own is not None or self.use_up_snapshot(held)

    def use_up_snapshot(self, held: HeldStates) -> bool:
        """Makes the snapshot that a sequence hit its own state, if nobody else holds it. Says whether."""
        if not (held.latest and held.borrows and self._pool.take_over(held.latest[0])):
            return False
        if held.own:
            self._pool.release(held.own[0])
        held.own = held.latest
        return True

    def claim_scratch(self, held: HeldStates) -> bool:
        """Finds a second state for the sequence to write, if there is room."""
        held.scratch = held.scratch or self._allocate()
        return held.scratch is not None

    def plan(self, held: HeldStates, start: int, end: int, length: int) -> None:
        """Finds room for the snapshots that a step from `start` to `end` may pass, as far as there is any."""
        self.cancel(held)
        for position in held.landmarks.wanted(start, end, length):
            if position <= length and self._pool.find(snapshot_key(held.keys, position)) is not None:
                continue
            if (state := self._allocate()) is None:
                break
            insort(held.planned, StateSave(position, state), key=lambda save: save.position)

    def commit(self, held: HeldStates, before: int, computed: int) -> None:
        """Records that a step has taken `own` from `before` tokens to `computed`. Offers its snapshots."""
        if held.latest and held.borrows:
            self._release_snapshot(held, held.latest[0], before)
        held.latest, held.torn = held.own, False
        while held.planned and held.planned[0].position <= computed:
            save = held.planned.pop(0)
            first = self._pool.publish(save.blocks[0], snapshot_key(held.keys, save.position))
            self._release_snapshot(held, first, save.position)
            if first == save.blocks[0]:
                held.landmarks.add_taken(save.position)
        self.cancel(held)
        for position in held.landmarks.take_superseded(computed):
            self._supersede(snapshot_key(held.keys, position))

    def cancel(self, held: HeldStates) -> None:
        """Frees the snapshots that were planned, and not written."""
        while held.planned:
            self._pool.release(held.planned.pop().blocks[0])

    def release(self, held: HeldStates, computed: int) -> None:
        """Takes back all the states that a sequence holds."""
        self.cancel(held)
        if held.latest and held.borrows:
            self._release_snapshot(held, held.latest[0], computed)
        for state in filter(None, (held.own, held.scratch)):
            self._pool.release(state[0])
        held.latest, held.own, held.scratch, held.torn = None, None, None, False

    def renew(self, held: HeldStates, position: int) -> None:
        """Counts the snapshot at a position as just used, if there is one."""
        first = self._pool.find(snapshot_key(held.keys, position))
        if first is not None:
            self._pool.hold(first)
            self._release_snapshot(held, first, position)

    def _allocate(self) -> "array[int] | None":
        pool = self._pool
        return pool.allocate_state() if pool.available >= pool.state_blocks else None

    def _release_snapshot(self, held: HeldStates, first: int, position: int) -> None:
        self._superseded.pop(snapshot_key(held.keys, position), None)
        if held.landmarks.is_regular(position):
            self._pool.release(first)
        else:
            self._pool.release_extra(first)

    def _supersede(self, key: bytes) -> None:
        self._pool.demote(key)
        self._superseded[key] = None
        if len(self._superseded) > self._most_superseded:
            self._pool.forget(self._superseded.popitem(last=False)[0])
