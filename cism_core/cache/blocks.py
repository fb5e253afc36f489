"""The pool of KV blocks, and the prefix cache over it."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

PASSED_SHARE = 0.25


class BlockPool:
    """Reference-counted blocks. A full block that is published under a key can be found again.

    A published block that nobody holds stays cached until its room is needed. Those that have passed out of
    a window are many, and seldom found again. Beyond `PASSED_SHARE` of the pool, they are reused before any
    other is evicted or new memory is touched.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.evictions = 0
        self._holders: dict[int, int] = {}  # block in use -> how many sequences hold it
        self._empty: list[int] = []  # a stack, so that memory already touched is used first
        self._untouched = 0  # this block and all above it were never used
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._passed: OrderedDict[int, None] = OrderedDict()  # some of `_cached`, in the same order
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._allocations: dict[int, int] = {}  # block -> how often it has been handed out to write to

    @property
    def used(self) -> int:
        """How many blocks are held."""
        return len(self._holders)

    @property
    def cached(self) -> int:
        """How many blocks nobody holds, and can still be found."""
        return len(self._cached)

    @property
    def available(self) -> int:
        """How many blocks `allocate` could give, the cached ones included."""
        return len(self._empty) + self.size - self._untouched + len(self._cached)

    def find(self, key: bytes) -> int | None:
        """The block that is published under the key, if one is."""
        return self._block_of.get(key)

    def copy_if_unchanged(self, key: bytes, read: Callable[[int], bytes]) -> bytes | None:
        """Reads the key's block without holding it, from any thread. None if it is or was evicted."""
        block = self.find(key)
        if block is None:
            return None
        allocations = self._allocations[block]
        if self.find(key) != block:
            return None
        data = read(block)
        return data if self._allocations[block] == allocations else None

    def unheld(self, blocks: Iterable[int]) -> int:
        """How many of these would no longer be available once they were held."""
        return sum(block in self._cached for block in blocks)

    def freed_by(self, blocks: Iterable[int]) -> set[int]:
        """The blocks that nobody would hold, if each of these were released as often as it is listed."""
        return {block for block, count in Counter(blocks).items() if self._holders[block] == count}

    def hold(self, block: int) -> None:
        """Adds a holder to a block that `find` gave."""
        self._cached.pop(block, None)
        self._passed.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self) -> int:
        """Holds a block to write to. One must be `available`."""
        if self._empty:
            block = self._empty.pop()
        elif len(self._passed) > PASSED_SHARE * self.size:
            block = self._evict(next(iter(self._passed)))
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block = self._evict(next(iter(self._cached)))
        self._holders[block] = 1
        self._allocations[block] = self._allocations.get(block, 0) + 1
        return block

    def publish(self, block: int, key: bytes) -> int:
        """Offers a block that has just been filled. Returns the block to hold in its place.

        Equal keys mean equal bits, so a duplicate is traded for the block that was there first.
        """
        first = self._block_of.setdefault(key, block)
        if first == block:
            self._key_of[block] = key
        else:
            self.hold(first)
            self.release(block)
        return first

    def release(self, block: int, *, keep: bool = True) -> None:
        """Lets go of a block. Without `keep`, the last holder also takes it out of the cache."""
        if self._holders[block] > 1:
            self._holders[block] -= 1
            return
        del self._holders[block]
        if block in self._key_of:
            if keep:
                self._cached[block] = None
                return
            del self._block_of[self._key_of.pop(block)]
        self._empty.append(block)

    def release_passed(self, block: int) -> None:
        """Lets go of a published block that has left its holder's window."""
        self.release(block)
        if block in self._cached:
            self._passed[block] = None

    def forget(self, key: bytes) -> None:
        """Takes a key's block out of the cache, if it is there and nobody holds it."""
        block = self._block_of.get(key)
        if block is not None and block in self._cached:
            self._uncache(block)
            self._empty.append(block)

    def _evict(self, block: int) -> int:
        self._uncache(block)
        self.evictions += 1
        return block

    def _uncache(self, block: int) -> None:
        del self._cached[block], self._block_of[self._key_of.pop(block)]
        self._passed.pop(block, None)
