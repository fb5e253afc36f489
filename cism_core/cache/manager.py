"""All that the scheduler knows of memory. It counts in tokens; blocks stay in here."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from cism_core.cache.blocks import BlockPool
from cism_core.cache.keys import BlockKeys
from cism_core.spec.chunks import BLOCK_SIZE


class Lease:
    """One sequence's share of the cache. Its owner appends to `tokens`; the rest is the manager's.

    The cache holds what the model remembers of `tokens[:computed]`, in the first blocks of `block_table`.
    """

    def __init__(self, tokens: "array[int]", salt: bytes) -> None:
        self.tokens = tokens
        self.keys = BlockKeys(tokens, salt)
        self.block_table = array("i")
        self.computed = 0


class Match(NamedTuple):
    """A prefix that is in the cache. It holds until the manager is next asked to `reserve`."""

    length: int  # tokens
    blocks: list[int]


class CacheManager:
    """Lends a pool of blocks to sequences, and finds the prefixes that they share.

    A sequence goes through `match`, `fits` and `resume`; then `reserve` and `commit` at each step; then
    `release`.
    """

    def __init__(self, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)

    def match(self, lease: Lease, most: int) -> Match:
        """The longest prefix, of up to `most` tokens, from which the sequence can resume."""
        blocks = self.pool.find(lease.keys[index] for index in range(most // BLOCK_SIZE))
        return Match(len(blocks) * BLOCK_SIZE, blocks)

    def will_match_further(self, lease: Lease, match: Match, most: int, others: Iterable[Lease]) -> bool:
        """Whether one of `others` is yet to compute tokens that would lengthen the match."""
        index, end = len(match.blocks), match.length + BLOCK_SIZE
        return end <= most and any(
            other.computed < end <= len(other.tokens) and other.keys[index] == lease.keys[index]
            for other in others
        )

    def fits(self, lease: Lease, match: Match, without: Iterable[Lease] = ()) -> bool:
        """Whether all of a sequence fits if it resumes from `match`, once `without` have been released."""
        pool, fresh = self.pool, _blocks_for(len(lease.tokens)) - len(match.blocks)
        freed = pool.freed_by(block for other in without for block in other.block_table)
        return pool.available + len(freed.difference(match.blocks)) >= fresh + pool.unheld(match.blocks)

    def resume(self, lease: Lease, match: Match) -> None:
        """Starts a sequence that holds nothing from the end of `match`."""
        for block in match.blocks:
            self.pool.hold(block)
        lease.block_table = array("i", match.blocks)
        lease.computed = match.length

    def reserve(self, lease: Lease, length: int) -> int:
        """Makes room for up to `length` tokens in all, evicting if need be. Returns how many now fit."""
        table = lease.block_table
        while len(table) * BLOCK_SIZE < length and self.pool.available:
            table.append(self.pool.allocate())
        return min(length, len(table) * BLOCK_SIZE)

    def commit(self, lease: Lease, computed: int) -> None:
        """Records that `tokens[:computed]` are in the cache now, and offers the filled blocks to others."""
        table = lease.block_table
        for index in range(lease.computed // BLOCK_SIZE, computed // BLOCK_SIZE):
            table[index] = self.pool.publish(table[index], lease.keys[index])
        lease.computed = computed

    def release(self, lease: Lease, *, keep: bool = True) -> None:
        """Takes back all that a sequence holds. With `keep`, later sequences can still match it."""
        for block in reversed(lease.block_table):  # so that a prefix outlives what follows it
            self.pool.release(block, keep=keep)
        lease.block_table = array("i")
        lease.computed = 0


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
