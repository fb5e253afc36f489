"""Keeps control markers that users type from becoming control tokens.

The tokenizer looks for markers first, then normalises what lies between them. So a `BREAK` put inside
a marker hides it, and a normaliser that deletes every `BREAK` hands the model the text as it was typed.
"""

import re
import threading
from collections.abc import Collection
from itertools import groupby

from cism_core.api.errors import check_cancel

# Any two different characters would do, since a typed pair is itself broken. These are printable, so
# they pass through a template's `tojson` and `string` filters unchanged.
BREAK = "\U0001d0f5\U0001d0f4"
_WINDOW = 1 << 16  # characters searched at a time: a search holds the GIL


def keep_breaks(text: str) -> str:
    """Makes any `BREAK` in the text survive the normaliser."""
    return text.replace(BREAK, BREAK[0] + BREAK + BREAK[1])


class Markers:
    """A set of markers, to be hidden wherever a text holds them."""

    def __init__(self, markers: Collection[str]) -> None:
        words = sorted({BREAK, *(marker for marker in markers if len(marker) > 1)})
        self._longest = max(map(len, words))
        # Only a marker's first character is consumed, so markers that overlap are all found.
        self._starts = re.compile(
            "|".join(
                f"{re.escape(first)}(?={_any_of([word[1:] for word in group])})"
                for first, group in groupby(words, key=lambda word: word[0])
            )
        )

    def disarm(self, text: str, cancel: threading.Event | None = None) -> str:
        """The text, with a `BREAK` after the first character of each marker."""
        windows = []
        for start in range(0, len(text), _WINDOW):
            check_cancel(cancel)
            pieces, copied, end = [], start, start + _WINDOW
            for match in self._starts.finditer(text, start, end + self._longest):
                if match.start() < end:
                    pieces.append(text[copied : match.end()])
                    copied = match.end()
            windows.append(BREAK.join([*pieces, text[copied:end]]))
        return "".join(windows)


def _any_of(words: list[str]) -> str:
    """A pattern for any of the sorted words, nested by prefix since some models have thousands."""
    if len(words) == 1 or not words[0]:
        return re.escape(words[0])
    groups = groupby(words, key=lambda word: word[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of([w[1:] for w in group]) for first, group in groups)})"
