"""All that the scheduler knows of memory. It counts in tokens; blocks and groups stay in here."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cism_core.api.chunks import BLOCK_SIZE, NO_BLOCK
from cism_core.cache.blocks import BlockPool
from cism_core.cache.disk import DiskTier, FileToSave, Lookup, Restore
from cism_core.cache.groups import LayerGroup, blocks_for
from cism_core.cache.lease import Lease
from cism_core.cache.states import HeldStates, StateGroup, StateSize, snapshot_key


class Match(NamedTuple):
    """A prefix that is in the cache. It holds until the manager is next asked to `reserve`."""

    length: int  # tokens
    blocks: list[list[int]]  # for each group, those that it needs to go on from there
    on_disk: list[bytes]  # the keys of those that are `NO_BLOCK` in `blocks`, in order; then a snapshot's
    branch_point: int = 0  # how far the keys and values alone match, if the model has states too


class Occupancy(NamedTuple):
    """The pool's counts as users see them: in blocks of 16 tokens of all the layers."""

    total: int
    used: int
    cached: int
    evictions: int


class CacheManager:
    """Lends one pool of blocks to the groups of layers of all sequences, and finds shared prefixes.

    A sequence goes through `match`, `fits` and `resume`; then `reserve`, `plan_snapshots` and `commit` at
    each step; then `release`.
    """

    def __init__(
        self, num_blocks: int, windows: Sequence[int | None], step_tokens: int, state: StateSize | None = None
    ) -> None:
        """Manages what `Model.allocate_kv(num_blocks)` gives a model with these `cache_windows`.

        `step_tokens` is the most tokens of a sequence for which `reserve` must find room at once.
        """
        self.num_blocks = num_blocks
        self.step_tokens = step_tokens
        self.pool = BlockPool(num_blocks * max(1, len(windows)), state.blocks if state else 0)
        self.disk: DiskTier | None = None
        self.disk_hits = 0  # tokens
        self.groups = [LayerGroup(number, window, step_tokens) for number, window in enumerate(windows)]
        self._states = StateGroup(self.pool, state, len(windows)) if state else None

    def longest_sequence(self, most: int) -> int:
        """The most tokens, up to `most`, that a sequence can reach if it has the pool to itself."""

        def peak(length: int) -> int:
            return self.pool.state_blocks + sum(len(group.held(0, length)) for group in self.groups)

        return bisect_right(range(most + 1), self.pool.size, key=peak) - 1

    def occupancy(self) -> Occupancy:
        """How full the pool is. A part of a block counts as used."""
        pool, groups = self.pool, max(1, len(self.groups))
        used = -(-pool.used // groups)
        return Occupancy(self.num_blocks, used, pool.cached // groups, pool.evictions // groups)

    def is_looking_up(self, lease: Lease, most: int) -> bool:
        """Whether `match` must wait to learn what the disk has. The first call starts the lookup."""
        if (
            self.disk
            and not lease.private
            and not lease.lookup
            and self.match(lease, most).length + BLOCK_SIZE <= most
        ):
            ends = range(BLOCK_SIZE, most + 1, BLOCK_SIZE)
            keys = [lease.keys[end // BLOCK_SIZE - 1] + group.tag for end in ends for group in self.groups]
            keys += [snapshot_key(lease.keys, end) for end in ends if self._states]
            lease.lookup = Lookup(self.disk.files, keys)
        return lease.lookup is not None and lease.lookup.is_alive()

    def match(self, lease: Lease, most: int) -> Match:
        """The longest prefix, of up to `most` tokens, from which every group can resume."""
        match = self._match_blocks(lease, most)
        if not self._states:
            return match
        branch_point = match.length if self.groups else 0
        while (length := self._last_snapshot(lease, match)) < match.length:
            match = self._match_blocks(lease, length)
        return match._replace(branch_point=branch_point)

    def will_match_further(self, lease: Lease, match: Match, most: int, others: Iterable[Lease]) -> bool:
        """Whether one of `others` is yet to compute, or is reading, tokens that the match lacks in memory.

        Those that have states are asked for a snapshot where the two sequences part.
        """
        index, end = match.length // BLOCK_SIZE, match.length + BLOCK_SIZE
        asked = False
        for other in others:
            if match.on_disk and other.restore and match.on_disk[0] in other.restore.blocks:
                return True
            reach = min(most, len(other.tokens))
            if other.states:
                branch_point = _branch_point(lease, other, index, reach)
                if branch_point > max(match.length, other.computed):
                    other.states.policy.add_branch_point(branch_point)
                    asked = True
            elif other.computed < end <= reach and other.keys[index] == lease.keys[index]:
                return True
        return asked

    def fits(self, lease: Lease, match: Match, without: Iterable[Lease] = ()) -> bool:
        """Whether all of a sequence fits if it resumes from `match`, once `without` have been released."""
        pool, matched = self.pool, [block for blocks in match.blocks for block in blocks if block != NO_BLOCK]
        fresh = sum(len(group.held(match.length, len(lease.tokens))) for group in self.groups) - len(matched)
        fresh += pool.state_blocks  # which may be those of the snapshot that it matched
        freed = pool.freed_by(block for other in without for block in other.blocks())
        return pool.available + pool.count(freed.difference(matched)) >= fresh + pool.unheld(matched)

    def resume(self, lease: Lease, match: Match) -> None:
        """Starts a sequence that holds nothing from the end of `match`. It may then have a `restore`."""
        for blocks in match.blocks:
            for block in blocks:
                if block != NO_BLOCK:
                    self.pool.hold(block)
        unread_state = None
        if states := self._states_of(lease):
            states.policy.add_branch_point(match.length)
            states.policy.add_branch_point(match.branch_point)
            unread_state = states.resume(match.length) if match.length else None
        unread: list[Sequence[int]] = []
        for blocks in match.blocks:
            table = array("i", [NO_BLOCK] * (match.length // BLOCK_SIZE - len(blocks)))
            for block in blocks:
                if block == NO_BLOCK:
                    block = self.pool.allocate()
                    unread.append((block,))
                table.append(block)
            lease.block_tables.append(table)
        if unread_state:
            unread.append(unread_state)
        lease.computed, lease.lookup = match.length, None
        if self.disk and unread:
            targets = dict(zip(match.on_disk, unread, strict=True))
            lease.restore = Restore(self.disk.files, self.disk.memory, targets)

    def finish_restore(self, lease: Lease) -> bool:
        """Publishes what an ended `restore` has read, and says if that is all. If not, call `release`."""
        restore, lease.restore = lease.restore, None
        assert restore
        positions = set()
        for group, table in zip(self.groups, lease.block_tables, strict=True):
            for index in range(group.first_needed(lease.computed), lease.computed // BLOCK_SIZE):
                if (key := lease.keys[index] + group.tag) in restore.read:
                    table[index] = self.pool.publish(table[index], key)
                    positions.add(index)
        if lease.states and snapshot_key(lease.keys, lease.computed) in restore.read:
            lease.states.finish_restore(lease.computed)
            positions.update(range(lease.computed // BLOCK_SIZE))  # a state stands for all before it
        self.disk_hits += len(positions) * BLOCK_SIZE
        lease.unreadable |= restore.blocks.keys() - restore.read
        return len(restore.read) == len(restore.blocks)

    def reserve(self, lease: Lease, length: int) -> int:
        """Makes room for up to `length` tokens in all, evicting if need be. Returns how many now fit.

        A window's room may end `step_tokens` past those that are computed, however free the pool is.
        """
        if length <= lease.room:
            return length
        if not lease.block_tables:
            lease.block_tables = [array("i") for _ in self.groups]
        room = length
        for group, table in zip(self.groups, lease.block_tables, strict=True):
            if len(table) * BLOCK_SIZE < length:
                end = group.held(lease.computed, length).stop
                while len(table) < end and self.pool.available:
                    table.append(self.pool.allocate())
                room = min(room, len(table) * BLOCK_SIZE)
        if states := self._states_of(lease):
            return room if states.reserve() else lease.computed
        lease.room = blocks_for(room) * BLOCK_SIZE
        return room

    def reclaim(self, leases: Iterable[Lease]) -> bool:
        """Frees a state by letting one of these overwrite its snapshot. Says whether one could."""
        return any(lease.states and lease.states.use_up_snapshot() for lease in leases)

    def reserve_scratch(self, lease: Lease) -> bool:
        """Makes room for a draft model to go on within its draft, step by step. Says whether there is."""
        return lease.states is None or lease.states.reserve_scratch()

    def plan_snapshots(self, lease: Lease, end: int) -> None:
        """Plans the snapshots that are due within the next chunk, which may reach `end`.

        They take what room is left, and only for that step: call this once everyone has reserved.
        """
        if lease.states:
            lease.states.plan(lease.computed, end, len(lease.tokens))

    def cancel_snapshots(self, lease: Lease) -> None:
        """Frees what `plan_snapshots` took, for a step that will not be committed."""
        if lease.states:
            lease.states.cancel()

    def commit(self, lease: Lease, computed: int) -> None:
        """Records that `tokens[:computed]` are in the cache now, and offers the filled blocks to others.

        Blocks that have left a window are given up. They can be matched until their room is needed.
        """
        before, lease.computed = lease.computed, computed
        if lease.states:
            lease.states.commit(before, computed)
        if before // BLOCK_SIZE == computed // BLOCK_SIZE:
            return
        passed: list[tuple[int, int]] = []
        for group, table in zip(self.groups, lease.block_tables, strict=True):
            for index in range(before // BLOCK_SIZE, computed // BLOCK_SIZE):
                table[index] = self.pool.publish(table[index], lease.keys[index] + group.tag)
            for index in range(group.first_needed(before), group.first_needed(computed)):
                passed.append((index, table[index]))
                table[index] = NO_BLOCK
        for _, block in sorted(passed):  # a position is of use only in all its groups, so they go together
            self.pool.release_passed(block)

    def release(self, lease: Lease, *, keep: bool = True) -> None:
        """Takes back all that a sequence holds. With `keep`, later sequences can still match it."""
        computed = lease.computed
        if lease.restore:
            lease.restore.cancel()
            lease.restore = None
        elif self.disk and keep and not lease.private and computed >= BLOCK_SIZE:
            self.disk.save(list(self._files_to_save(lease)))
        if lease.states:
            lease.states.release(computed)
        tables, lease.block_tables, lease.computed, lease.room = lease.block_tables, [], 0, 0
        length = max(map(len, tables), default=computed // BLOCK_SIZE)
        for index in reversed(range(length)):  # a prefix outlives what follows it
            if lease.states:
                lease.states.leave((index + 1) * BLOCK_SIZE, computed, keep=keep)
            for group, table in zip(self.groups, tables, strict=True):
                if index >= len(table):
                    continue
                if table[index] != NO_BLOCK:
                    self.pool.release(table[index], keep=keep)
                elif not keep:
                    self.pool.forget(lease.keys[index] + group.tag)

    def _states_of(self, lease: Lease) -> HeldStates | None:
        """A sequence's states, made on first use. The tokens that it has then count as its prompt."""
        if self._states and lease.states is None:
            lease.states = HeldStates(self._states, lease.keys, len(lease.tokens), lease.private)
        return lease.states

    def _files_to_save(self, lease: Lease) -> Iterator[FileToSave]:
        """A sequence's full blocks and lasting snapshots, in order of position."""
        for index in range(lease.computed // BLOCK_SIZE):
            for group in self.groups:
                yield FileToSave(lease.keys[index] + group.tag)
            position = (index + 1) * BLOCK_SIZE
            if lease.states and lease.states.policy.lasts(position, lease.computed):
                is_extra = not lease.states.policy.is_regular(position)
                yield FileToSave(snapshot_key(lease.keys, position), self.pool.state_blocks, is_extra)

    def _match_blocks(self, lease: Lease, most: int) -> Match:
        """The longest prefix, of up to `most` tokens, that has its keys and values."""
        length = most // BLOCK_SIZE * BLOCK_SIZE
        while True:
            match = Match(length, [], [])
            for group in self.groups:
                needed = range(group.first_needed(length), length // BLOCK_SIZE)
                blocks = self._find(lease, (lease.keys[index] + group.tag for index in needed), match.on_disk)
                match.blocks.append(blocks)
                if len(blocks) < len(needed):  # every prefix that ends past the gap would need it too
                    length = needed[len(blocks)] * BLOCK_SIZE
                    break
            else:
                return match

    def _last_snapshot(self, lease: Lease, match: Match) -> int:
        """The position of the last snapshot in a match, or 0. One on disk is added to `match.on_disk`."""
        for position in range(match.length, 0, -BLOCK_SIZE):
            if self._find(lease, [snapshot_key(lease.keys, position)], match.on_disk):
                return position
        return 0

    def _find(self, lease: Lease, keys: Iterable[bytes], on_disk: list[bytes]) -> list[int]:
        """The blocks of the longest known run of `keys`. Those that are only on disk are `NO_BLOCK`."""
        blocks = []
        for key in keys:
            block = self.pool.find(key)
            if block is None:
                if not lease.lookup or key not in lease.lookup.found or key in lease.unreadable:
                    break
                on_disk.append(key)
            blocks.append(NO_BLOCK if block is None else block)
        return blocks


def _branch_point(first: Lease, second: Lease, index: int, most: int) -> int:
    """The end of the blocks that two sequences share within `most` tokens, if block `index` is one; or 0."""
    blocks = range(most // BLOCK_SIZE)
    if index not in blocks or first.keys[index] != second.keys[index]:
        return 0
    return bisect_left(blocks, True, index, key=lambda at: first.keys[at] != second.keys[at]) * BLOCK_SIZE
