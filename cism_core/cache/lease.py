"""What one sequence holds of the cache, and how it asks the model to use that."""

from array import array
from collections.abc import Iterator, Sequence

from cism_core.api.chunks import NO_BLOCK, Chunk, Readout, Sampler, StateSave
from cism_core.api.spans import Span
from cism_core.cache.disk import Lookup, Restore
from cism_core.cache.keys import BlockKeys
from cism_core.cache.states import HeldStates

_GREEDY = Sampler()


class Lease:
    """One sequence's share of the cache. Its owner appends to `tokens`; the rest is the manager's.

    The cache holds what the model remembers of `tokens[:computed]`. `block_tables` is empty, or has a table
    for each group, in which the blocks that have left the group's window are `NO_BLOCK`. While there is a
    `restore`, some of the blocks are still being read from disk.
    """

    def __init__(
        self, tokens: "array[int]", salt: bytes, private: bool = False, spans: Sequence[Span] = ()
    ) -> None:
        self.tokens = tokens
        self.spans = spans
        self.private = private  # nothing of it goes to disk
        self.keys = BlockKeys(tokens, salt, spans)
        self.block_tables: list[array[int]] = []
        self.states: HeldStates | None = None  # from when it first has room, if the model has any
        self.computed = 0
        self.room = 0  # up to this length it needs no `reserve`; always 0 with states, which may need one
        self.restore: Restore | None = None
        self.unreadable: set[bytes] = set()  # keys whose files it has tried in vain
        self.lookup: Lookup | None = None  # of its keys on disk, while it waits to start or to resume

    @property
    def torn(self) -> bool:
        """Whether its state may have moved past `computed`. Unless that is committed, it must be released."""
        return self.states is not None and self.states.torn

    def blocks(self) -> Iterator[int]:
        """Every block that it holds. A state's first stands for the rest."""
        yield from (block for table in self.block_tables for block in table if block != NO_BLOCK)
        if self.states:
            yield from self.states.first_blocks()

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
        chunk = Chunk(tokens, start, end, self.block_tables, readouts, sampler, second_text)
        chunk.embedded = self.spans
        if states := self.states:
            known = len(self.tokens)
            chunk.state = states.latest if start <= known else states.scratch
            if start < known:
                chunk.saves = states.saves(start, min(end, known))
            else:  # a draft model goes on within its draft
                assert states.scratch
                chunk.saves = [StateSave(end, states.scratch)]
        return chunk

    def kept_drafts(self, start: int, end: int) -> Sequence[StateSave]:
        """What a chunk must yet save if its draft, from position `start`, proves right up to `end`."""
        return self.states.saves(start, end) if self.states and start < end else ()
