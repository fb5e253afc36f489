"""Guesses the next tokens by finding the latest ones earlier in the sequence."""

from array import array

LONGEST_KEY = 3  # tokens
# The chance that a guess is right, by how many tokens before it match. Each sequence learns its own.
PRIOR_CHANCE = (0.0, 0.1, 0.25, 0.4, 0.55, 0.65, 0.75, 0.8, 0.9)
LEARNING_RATE = 1 / 12
LEAST_CHANCE = 0.06  # below this, a token never repays its row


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
            if reached <= LEAST_CHANCE:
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
