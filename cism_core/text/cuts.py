"""Finds where a long text can be cut, so that it is tokenized in pieces and still gets the ids of the whole.

A cut comes after a letter or digit, and before a space or a plain mark of punctuation. Normalisers leave that
mark alone, and every pre-tokenizer that splits words ends one there. It is used only if no token of the
vocabulary could span it, so no merge does, even in a model that reads a whole text as one word.
"""

import re
import threading
from collections.abc import Iterable, Iterator

from cism_core.api.errors import check_cancel

PIECE_LENGTH = 1 << 16  # characters, after which a cut is looked for

_WORD_END = re.compile(r'[^\W_](?=[ \t\r\n,.;:!?"+/=、。])')
_SEPARATOR = b"\xff"  # never part of UTF-8


class Cutter:
    """Cuts texts for one vocabulary. Safe to share between threads."""

    def __init__(self, tokens: Iterable[bytes]) -> None:
        self._vocabulary = _SEPARATOR.join(tokens) + _SEPARATOR
        self._spanned: dict[tuple[bytes, bytes], bool] = {}  # a few thousand keys at the most

    def spans(self, text: str, cancel: threading.Event | None) -> Iterator[tuple[int, int]]:
        """The start and end of each piece. A piece is as long as it takes to reach a cut."""
        start = 0
        for window in range(PIECE_LENGTH, len(text), PIECE_LENGTH):
            check_cancel(cancel)
            ends = (match.end() for match in _WORD_END.finditer(text, window, window + PIECE_LENGTH + 1))
            if cut := next((end for end in ends if not self._may_span(text[end - 1], text[end])), None):
                yield start, cut
                start = cut
        yield start, len(text)

    def _may_span(self, before: str, after: str) -> bool:
        """Whether a token holds the last byte before the cut, and then all of `after` or ends inside it."""
        key = last, following = before.encode()[-1:], after.encode()
        if key not in self._spanned:
            parts = [following, *(following[:end] + _SEPARATOR for end in range(1, len(following)))]
            self._spanned[key] = any(last + part in self._vocabulary for part in parts)
        return self._spanned[key]
