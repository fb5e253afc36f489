"""All that the scheduler knows of memory. It counts in tokens; blocks and groups stay in here."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cism_core.cache.blocks import BlockPool
from cism_core.cache.disk import DiskTier, Restore
from cism_core.cache.groups import PagedGroup, WindowedGroup
from cism_core.cache.keys import BlockKeys
from cism_core.spec.chunks import BLOCK_SIZE, NO_BLOCK, Chunk, Readout, Sampler

_GREEDY = Sampler()


class Lease:
    """One sequence's share of the cache. Its owner appends to `tokens`; the rest is the manager's.

    The cache holds what the model remembers of `tokens[:computed]`. `block_tables` is empty, or has a table
    for each group, in which the blocks that have left the group's window are `NO_BLOCK`. While there is a
    `restore`, some of the blocks are still being read from disk.
    """

    def __init__(self, tokens: "array[int]", salt: bytes, private: bool = False) -> None:
        self.tokens = tokens
        self.private = private  # nothing of it goes to disk
        self.keys = BlockKeys(tokens, salt)
        self.block_tables: list[array[int]] = []
        self.computed = 0
        self.restore: Restore | None = None
        self.unreadable: set[bytes] = set()  # keys whose files it has tried in vain

    def blocks(self) -> Iterator[int]:
        """Every block that it holds."""
        return (block for table in self.block_tables for block in table if block != NO_BLOCK)

    def chunk(
        self,
        start: int,
        end: int,
        readouts: Sequence[Readout] = (),
        sampler: Sampler = _GREEDY,
        draft: Sequence[int] = (),
        second_text: int | None = None,
    ) -> Chunk:
        """Asks for positions `start` to `end` of the tokens followed by `draft`. They must be reserved."""
        # A draft goes on a copy, so that a sequence's own tokens are always certain.
        tokens = self.tokens + array("i", draft) if draft else self.tokens
        return Chunk(tokens, start, end, self.block_tables, readouts, sampler, second_text)


class Match(NamedTuple):
    """A prefix that is in the cache. It holds until the manager is next asked to `reserve`."""

    length: int  # tokens
    blocks: list[list[int]]  # for each group, those that it needs to go on from there
    on_disk: list[bytes]  # the keys of those that are `NO_BLOCK` in `blocks`, in the same order


class Occupancy(NamedTuple):
    """The pool's counts as users see them: in blocks of 16 tokens of all the layers."""

    total: int
    used: int
    cached: int
    evictions: int


class CacheManager:
    """Lends one pool of blocks to the groups of layers of all sequences, and finds shared prefixes.

    A sequence goes through `match`, `fits` and `resume`; then `reserve` and `commit` at each step; then
    `release`.
    """

    def __init__(self, num_blocks: int, windows: Sequence[int | None], step_tokens: int) -> None:
        """Manages what `Model.allocate_kv(num_blocks)` gives a model with these `cache_windows`.

        `step_tokens` is the most tokens of a sequence for which `reserve` must find room at once.
        """
        self.num_blocks = num_blocks
        self.pool = BlockPool(num_blocks * len(windows))
        self.disk: DiskTier | None = None
        self.disk_hits = 0  # tokens
        self.groups = [
            PagedGroup(number) if window is None else WindowedGroup(number, window, step_tokens)
            for number, window in enumerate(windows)
        ]

    def longest_sequence(self, most: int) -> int:
        """The most tokens, up to `most`, that a sequence can reach if it has the pool to itself."""

        def peak(length: int) -> int:
            return sum(len(group.held(0, length)) for group in self.groups)

        return bisect_right(range(most + 1), self.pool.size, key=peak) - 1

    def occupancy(self) -> Occupancy:
        """How full the pool is. A part of a block counts as used."""
        pool, groups = self.pool, len(self.groups)
        return Occupancy(
            self.num_blocks, -(-pool.used // groups), pool.cached // groups, pool.evictions // groups
        )

    def match(self, lease: Lease, most: int) -> Match:
        """The longest prefix, of up to `most` tokens, from which every group can resume."""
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

    def will_match_further(self, lease: Lease, match: Match, most: int, others: Iterable[Lease]) -> bool:
        """Whether one of `others` is yet to compute, or is reading, tokens that the match lacks in memory."""
        index, end = match.length // BLOCK_SIZE, match.length + BLOCK_SIZE
        for other in others:
            if match.on_disk and other.restore and match.on_disk[0] in other.restore.blocks:
                return True
            if (
                other.computed < end <= min(most, len(other.tokens))
                and other.keys[index] == lease.keys[index]
            ):
                return True
        return False

    def fits(self, lease: Lease, match: Match, without: Iterable[Lease] = ()) -> bool:
        """Whether all of a sequence fits if it resumes from `match`, once `without` have been released."""
        pool, matched = self.pool, [block for blocks in match.blocks for block in blocks if block != NO_BLOCK]
        fresh = sum(len(group.held(match.length, len(lease.tokens))) for group in self.groups) - len(matched)
        freed = pool.freed_by(block for other in without for block in other.blocks())
        return pool.available + len(freed.difference(matched)) >= fresh + pool.unheld(matched)

    def resume(self, lease: Lease, match: Match) -> None:
        """Starts a sequence that holds nothing from the end of `match`. It may then have a `restore`."""
        for blocks in match.blocks:
            for block in blocks:
                if block != NO_BLOCK:
                    self.pool.hold(block)
        unread = []
        for blocks in match.blocks:
            table = array("i", [NO_BLOCK] * (match.length // BLOCK_SIZE - len(blocks)))
            for block in blocks:
                if block == NO_BLOCK:
                    block = self.pool.allocate()
                    unread.append(block)
                table.append(block)
            lease.block_tables.append(table)
        lease.computed = match.length
        if self.disk and unread:
            lease.restore = self.disk.restore(dict(zip(match.on_disk, unread, strict=True)))

    def finish_restore(self, lease: Lease) -> bool:
        """Offers others what a `restore` that is done has read. If that is not all, `release` the lease."""
        restore, lease.restore = lease.restore, None
        assert restore
        positions = set()
        for group, table in zip(self.groups, lease.block_tables, strict=True):
            for index in range(group.first_needed(lease.computed), lease.computed // BLOCK_SIZE):
                if (key := lease.keys[index] + group.tag) in restore.read:
                    table[index] = self.pool.publish(table[index], key)
                    positions.add(index)
        self.disk_hits += len(positions) * BLOCK_SIZE
        lease.unreadable |= restore.blocks.keys() - restore.read
        return len(restore.read) == len(restore.blocks)

    def reserve(self, lease: Lease, length: int) -> int:
        """Makes room for up to `length` tokens in all, evicting if need be. Returns how many now fit.

        A window's room may end `step_tokens` past those that are computed, however free the pool is.
        """
        if not lease.block_tables:
            lease.block_tables = [array("i") for _ in self.groups]
        room = length
        for group, table in zip(self.groups, lease.block_tables, strict=True):
            if len(table) * BLOCK_SIZE < length:
                end = group.held(lease.computed, length).stop
                while len(table) < end and self.pool.available:
                    table.append(self.pool.allocate())
                room = min(room, len(table) * BLOCK_SIZE)
        return room

    def commit(self, lease: Lease, computed: int) -> None:
        """Records that `tokens[:computed]` are in the cache now, and offers the filled blocks to others.

        Blocks that have left a window are given up. They can be matched until their room is needed.
        """
        before, lease.computed = lease.computed, computed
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
        if lease.restore:
            lease.restore.cancel()
            lease.restore = None
        elif self.disk and keep and not lease.private and lease.computed >= BLOCK_SIZE:
            indexes = range(lease.computed // BLOCK_SIZE)
            self.disk.save([lease.keys[index] + group.tag for index in indexes for group in self.groups])
        tables, lease.block_tables, lease.computed = lease.block_tables, [], 0
        for index in reversed(range(max(map(len, tables), default=0))):  # a prefix outlives what follows it
            for group, table in zip(self.groups, tables, strict=True):
                if index >= len(table):
                    continue
                if table[index] != NO_BLOCK:
                    self.pool.release(table[index], keep=keep)
                elif not keep:
                    self.pool.forget(lease.keys[index] + group.tag)

    def _find(self, lease: Lease, keys: Iterable[bytes], on_disk: list[bytes]) -> list[int]:
        """The blocks of the longest known run of `keys`. Those that are only on disk are `NO_BLOCK`."""
        blocks = []
        for key in keys:
            block = self.pool.find(key)
            if block is None:
                if not self.disk or lease.private or key in lease.unreadable or not self.disk.has(key):
                    break
                on_disk.append(key)
            blocks.append(NO_BLOCK if block is None else block)
        return blocks
