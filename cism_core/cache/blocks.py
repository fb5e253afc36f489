"""The pool of blocks, and the prefix cache over it."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

PASSED_SHARE = 0.25
EXTRA_SHARE = 0.5


class BlockPool:
    """Reference-counted blocks. A full block that is published under a key can be found again.

    A published block that nobody holds stays cached until its room is needed. Those that have passed out of
    a window are many, and seldom found again. Beyond `PASSED_SHARE` of the pool, they are reused before any
    other is evicted or new memory is touched.

    A recurrent state is `state_blocks` blocks, and the first stands for them all: it is held, published and
    evicted whole. Beyond `EXTRA_SHARE` of the pool, extra snapshots are evicted before all else, so that a
    run of short requests does not push out a long prompt.
    """

    def __init__(self, size: int, state_blocks: int = 0) -> None:
        self.size = size
        self.state_blocks = state_blocks
        self.states_cached = 0
        self.evictions = 0  # blocks
        self._holders: dict[int, int] = {}  # block in use -> how many sequences hold it
        self._empty: list[int] = []  # a stack, so that memory already touched is used first
        self._untouched = 0  # this block and all above it were never used
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._passed: OrderedDict[int, None] = OrderedDict()  # some of `_cached`, in the same order
        self._extra: OrderedDict[int, None] = OrderedDict()  # likewise
        self._states: dict[int, array[int]] = {}  # those that are held or cached, by their first blocks
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._withdrawals: dict[int, int] = {}  # block -> how often it has ceased to be published

    @property
    def states_used(self) -> int:
        """How many states are held."""
        return len(self._states) - self.states_cached

    @property
    def used(self) -> int:
        """How many blocks are held."""
        return len(self._holders) + self.states_used * (self.state_blocks - 1)

    @property
    def cached(self) -> int:
        """How many blocks nobody holds, and can still be found."""
        return len(self._cached) + self.states_cached * (self.state_blocks - 1)

    @property
    def available(self) -> int:
        """How many blocks `allocate` could give, the cached ones included."""
        return len(self._empty) + self.size - self._untouched + self.cached

    def find(self, key: bytes) -> int | None:
        """The block that is published under the key, if one is."""
        return self._block_of.get(key)

    def blocks_of(self, block: int) -> "array[int]":
        """All that a block stands for: a whole state, or only itself."""
        return self._states.get(block) or array("i", [block])

    def count(self, blocks: Iterable[int]) -> int:
        """How many blocks these stand for."""
        return sum(self.state_blocks if block in self._states else 1 for block in blocks)

    def copy_if_unchanged(self, key: bytes, read: Callable[[int], bytes]) -> bytes | None:
        """Reads the key's block without holding it, from any thread. None if it is or was evicted."""
        block = self.find(key)
        if block is None:
            return None
        withdrawals = self._withdrawals.get(block)
        if self.find(key) != block:
            return None
        data = read(block)
        return data if self._withdrawals.get(block) == withdrawals else None

    def unheld(self, blocks: Iterable[int]) -> int:
        """How many of these would no longer be available once they were held."""
        return sum(block in self._cached for block in blocks)

    def freed_by(self, blocks: Iterable[int]) -> set[int]:
        """The blocks that nobody would hold, if each of these were released as often as it is listed."""
        return {block for block, count in Counter(blocks).items() if self._holders[block] == count}

    def hold(self, block: int) -> None:
        """Adds a holder to a block that `find` gave."""
        if block in self._cached:
            self._uncache(block)
        self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self) -> int:
        """Holds a block to write to. One must be `available`."""
        block = self._take()
        self._holders[block] = 1
        return block

    def allocate_state(self) -> "array[int]":
        """Holds a state to write to. Its blocks must be `available`."""
        state = array("i")
        while missing := self.state_blocks - len(state):
            if self._empty:
                state.extend(self._empty[-missing:])
                del self._empty[-missing:]
            else:
                state.append(self._take())
        self._holders[state[0]] = 1
        self._states[state[0]] = state
        return state

    def take_over(self, block: int) -> bool:
        """Lets a block's holder write to it, if there is no other. It can then no longer be found."""
        if self._holders[block] == 1 and block in self._key_of:
            self._withdraw(block)
        return self._holders[block] == 1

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
                self.states_cached += block in self._states
                return
            self._withdraw(block)
        self._free(block)

    def release_passed(self, block: int) -> None:
        """Lets go of a published block that has left its holder's window."""
        self.release(block)
        if block in self._cached:
            self._passed[block] = None

    def release_extra(self, block: int) -> None:
        """Lets go of a snapshot whose room is out of proportion to the tokens before it."""
        self.release(block)
        if block in self._cached:
            self._extra[block] = None

    def demote(self, key: bytes) -> None:
        """Makes an extra snapshot the next to be evicted, if it is there and nobody holds it."""
        block = self._block_of.get(key)
        if block is not None and block in self._extra:
            self._cached.move_to_end(block, last=False)
            self._extra.move_to_end(block, last=False)

    def forget(self, key: bytes) -> None:
        """Takes a key's block out of the cache, if it is there and nobody holds it."""
        block = self._block_of.get(key)
        if block is not None and block in self._cached:
            self._discard(block)

    def _take(self) -> int:
        if not self._empty:
            if len(self._passed) > PASSED_SHARE * self.size:
                self._evict(self._passed)
            elif self._untouched < self.size:
                self._untouched += 1
                return self._untouched - 1
            elif len(self._extra) * self.state_blocks > EXTRA_SHARE * self.size:
                self._evict(self._extra)
            else:
                self._evict(self._cached)
        return self._empty.pop()

    def _evict(self, candidates: Iterable[int]) -> None:
        block = next(iter(candidates))
        self.evictions += self.state_blocks if block in self._states else 1
        self._discard(block)

    def _discard(self, block: int) -> None:
        self._uncache(block)
        self._withdraw(block)
        self._free(block)

    def _uncache(self, block: int) -> None:
        del self._cached[block]
        self._passed.pop(block, None)
        self._extra.pop(block, None)
        self.states_cached -= block in self._states

    def _withdraw(self, block: int) -> None:
        del self._block_of[self._key_of.pop(block)]
        self._withdrawals[block] = self._withdrawals.get(block, 0) + 1

    def _free(self, block: int) -> None:
        self._empty.extend(self._states.pop(block, (block,)))
