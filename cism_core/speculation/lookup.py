"""Guesses the next tokens by finding the latest ones earlier in the sequence."""

from array import array
from collections.abc import Sequence

from cism_core.api.params import MAX_SPEC_K
from cism_core.api.spans import Span

LONGEST_KEY = 3  # tokens
# The chance that a guess is right, by how many tokens before it match. Each sequence learns its own.
PRIOR_CHANCE = (0.0, 0.1, 0.25, 0.4, 0.55, 0.65, 0.75, 0.8, 0.9)
LEARNING_RATE = 1 / 12
LEAST_CHANCE = 0.06  # below this, a token never repays its row


class PromptLookup:
    """Follows one growing sequence. It keeps no index: a search takes microseconds, and no memory.

    It checks its guess against every token, drafted or not, so it learns when drafts would pay without
    spending anything on them.
    """

    def __init__(self, tokens: "array[int]", spans: Sequence[Span] = ()) -> None:
        self._tokens = tokens
        self._spans = spans  # whose placeholders are never a guess
        self._text = ""  # a character for each token that it has seen, so that `str.rfind` can search them
        self._source = 0  # the index of the token that is expected next
        self._match = 0  # how many tokens before `_source` equal the latest; 0 means no guess
        self._chance = list(PRIOR_CHANCE)

    def draft(self, length: int) -> list[int]:
        """That many tokens, or none if nothing matches."""
        self._catch_up()
        if not self._match:
            return []
        for span in self._spans:
            if self._source < span.end:
                length = min(length, max(span.start - self._source, 0))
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
        seen, length = len(self._text), len(self._tokens)
        if seen == length:
            return
        self._text += "".join(map(chr, self._tokens[seen:]))
        if not seen or length - seen > MAX_SPEC_K + 1:
            # A prompt, or a run that a grammar forced, teaches nothing about what the model will copy.
            self._match = 0
            self._search(length)
            return
        for index in range(seen, length):
            if self._match:
                right = self._tokens[index] == self._tokens[self._source]
                level = min(self._match, len(PRIOR_CHANCE) - 1)
                self._chance[level] += (right - self._chance[level]) * LEARNING_RATE
                self._source, self._match = (self._source + 1, self._match + 1) if right else (0, 0)
            self._search(index + 1)

    def _search(self, end: int) -> None:
        """Moves to the latest earlier use of the tokens that end here, if one matches further."""
        before = end - 1
        for size in range(self._match + 1, min(LONGEST_KEY, end) + 1):
            start = self._text.rfind(self._text[end - size : end], 0, before)
            if start < 0:
                return
            self._source = before = start + size  # a longer match cannot end later than this one
            self._match = size
