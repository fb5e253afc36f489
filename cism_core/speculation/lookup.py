"""Guesses the next tokens by finding the latest ones earlier in the sequence."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

LONGEST_KEY = 3  # tokens
# The chance that a guess is right, by how many tokens before it match. Each sequence learns its own.
PRIOR_CHANCE = (0.0, 0.1, 0.25, 0.4, 0.55, 0.65, 0.75, 0.8, 0.9)
LEARNING_RATE = 1 / 12

# What rows cost, where a step of one row costs 1. Those in the first tile hide behind reading the weights.
TILE_ROWS = 8
ROW_COST = 0.06
TILE_COST = 0.35
GOOD_CHANCE = 0.5  # about what it takes for a sequence to gain from a second tile


def paying_lengths(chances: Iterable[Sequence[float]], rows: int) -> dict[int, int]:
    """How much of each draft to check, by its index, in a step that has `rows` anyway.

    `chances` has, for each token of each draft, the chance that it will be kept. They never rise.
    The aim is the least mean wait for a token, and drafts start a new tile only if every sequence has
    a good one. Aiming at throughput would slow a whole crowd for the sake of the streams that loop.
    """
    savings = []  # in steps a token, for the owner
    most = None
    for owner, draft in enumerate(chances):
        if not (draft and draft[0] >= GOOD_CHANCE) and not (most := -rows % TILE_ROWS):
            return {}  # without the cost of looking up the other drafts
        expected = 1.0
        for chance in draft:
            savings.append((1 / expected - 1 / (expected + chance), owner))
            expected += chance
    if not savings:
        return {}
    savings.sort(reverse=True)

    steps, least_wait, best_count = float(rows), rows * _cost(rows), 0
    for count, (saving, _) in enumerate(savings[:most], 1):
        steps -= saving
        if (wait := steps * _cost(rows + count)) < least_wait:
            least_wait, best_count = wait, count
    return Counter(owner for _, owner in savings[:best_count])


def _cost(rows: int) -> float:
    return 1 + (rows - 1) * ROW_COST + (rows - 1) // TILE_ROWS * TILE_COST


class PromptLookup:
    """Follows one growing sequence, at a constant cost a token.

    It checks its guess against every token, drafted or not, so it learns when drafts would pay without
    spending anything on them.
    """

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._seen = 0
        self._follower: dict[tuple[int, ...], int] = {}  # a run of tokens -> the index after its latest use
        self._source = 0  # the index of the token that is expected next
        self._match = 0  # how many tokens before `_source` equal the latest; 0 means no guess
        self._chance = list(PRIOR_CHANCE)

    def draft(self, length: int) -> list[int]:
        """That many tokens, or none if nothing matches."""
        self._catch_up()
        if not self._match:
            return []
        draft = self._tokens[self._source : self._source + length].tolist()
        return (draft * length)[:length]  # a source that runs into the present is a loop

    def chances(self, room: int) -> list[float]:
        """For each token of a draft, the chance that it will be kept, for as long as that could pay."""
        self._catch_up()
        chances, reached = [], 1.0
        for match in range(self._match, self._match + room):
            reached *= self._chance[min(match, len(PRIOR_CHANCE) - 1)]
            if reached <= ROW_COST:
                break
            chances.append(reached)
        return chances

    def _catch_up(self) -> None:
        tokens = self._tokens
        if not self._seen:  # the prompt, in bulk: it teaches nothing about what the model will copy
            self._seen = len(tokens) - 1
            for size in range(1, LONGEST_KEY + 1):
                runs = zip(*(tokens[offset : self._seen] for offset in range(size)), strict=False)
                self._follower.update(zip(runs, range(size, len(tokens)), strict=False))
        for index in range(self._seen, len(tokens)):
            if self._match:
                right = tokens[index] == tokens[self._source]
                level = min(self._match, len(PRIOR_CHANCE) - 1)
                self._chance[level] += (right - self._chance[level]) * LEARNING_RATE
                self._source, self._match = (self._source + 1, self._match + 1) if right else (0, 0)
            self._index(index + 1)
        self._seen = len(tokens)

    def _index(self, end: int) -> None:
        """Records the runs that end here, and moves to an earlier use of one if that matches further."""
        latest = tuple(self._tokens[max(end - LONGEST_KEY, 0) : end])
        for size in range(len(latest), 0, -1):
            run = latest[-size:]
            if size > self._match and (source := self._follower.get(run)):
                self._source, self._match = source, size
            self._follower[run] = end
