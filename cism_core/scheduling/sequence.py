"""A sequence as the scheduler sees it."""

from array import array
from collections.abc import Sequence

from cism_core.api.spans import Span
from cism_core.cache.lease import Lease


class SequenceState:
    """The tokens of one sequence, how many of them are computed, and its place in the queue.

    Between steps, the owner appends to `tokens`, and sets `reusable`, `lookahead` and `ask_seconds`. The
    rest is the scheduler's.
    """

    def __init__(
        self,
        tokens: "array[int]",
        priority: int,
        salt: bytes = b"",
        atomic: bool = False,
        private: bool = False,
        batch: object = None,
        spans: Sequence[Span] = (),
    ) -> None:
        self.tokens = tokens
        self.spans = spans
        self.priority = priority
        self.salt = salt  # only sequences with equal salts share the cache
        self.atomic = atomic  # a step computes all of it or none
        self.batch = batch  # shared by the prompts that one caller sent together; None for a lone prompt
        self.reusable = len(tokens) - 1  # tokens that nothing is read out from: the cache may supply them
        self.lookahead = 0  # how many draft tokens it could use in a step
        self.ask_seconds = 0.0  # what its masks have cost of late: each step halves it

        self.lease = Lease(tokens, salt, private, spans)
        self.cached_tokens = 0  # those that it never had to compute
        self.furthest = 0  # the most that it had computed when preempted
        self.rank = priority  # rises with waiting
        self.passed_over = False  # whether it is atomic, and was first in line for a step that it missed
        self.arrival = 0
        self.idle_since = 0.0

    @property
    def remaining(self) -> int:
        """The tokens that are known and not yet computed."""
        return len(self.tokens) - self.lease.computed

    def unencoded(self, tokens: int) -> list[Span]:
        """The spans that a chunk of so many tokens would reach, and that have no rows yet."""
        start = self.lease.computed
        return [it for it in self.spans if it.rows is None and start < it.end and it.start < start + tokens]

    def chunk_end(self, end: int) -> int:
        """Moves the end of a chunk out of a span whose tokens see each other: back if it can, or else on."""
        for span in self.spans:
            if span.two_way and span.start < end < span.end and end > self.lease.computed:
                return span.start if span.start > self.lease.computed else span.end
        return end
