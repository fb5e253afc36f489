"""A sequence as the scheduler sees it."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b

import msgspec

from cism_core.spec.chunks import BLOCK_SIZE


class Timeline(msgspec.Struct):
    """When things happened to a request, by `time.monotonic`. All its sequences share one."""

    queued: float | None = None
    scheduled: float | None = None
    preempted: list[float] = []
    first_token: float | None = None
    finished: float | None = None


class SequenceState:
    """Tokens, and a count of computed tokens that chases their length.

    The owner appends to `tokens`, and sets `reusable` and `lookahead`. The rest is the scheduler's.
    """

    def __init__(self, tokens: Iterable[int], timeline: Timeline, priority: int, salt: bytes = b"") -> None:
        self.tokens = array("i", tokens)
        self.timeline = timeline
        self.priority = priority
        self.reusable = len(self.tokens) - 1  # tokens whose logits are not needed: the cache may supply them
        self.lookahead = 0  # how many draft tokens it could use in a step

        self.computed = 0
        self.block_table = array("i")
        self.cached_tokens = 0  # those that it never had to compute
        self.furthest = 0  # the most that it had computed when preempted
        self.rank = priority  # rises with waiting
        self.arrival = 0
        self.idle_since = 0.0
        self._keys = [blake2b(salt, digest_size=16).digest()]

    def key(self, index: int) -> bytes:
        """Names full block `index` by the salt and by every token up to its end."""
        keys = self._keys
        while len(keys) <= index + 1:
            end = len(keys) * BLOCK_SIZE
            keys.append(
                blake2b(keys[-1] + self.tokens[end - BLOCK_SIZE : end].tobytes(), digest_size=16).digest()
            )
        return keys[index + 1]
