"""Finds stop strings in text that arrives in pieces, in time linear in the text."""

from collections.abc import Iterable


class StopStrings:
    """Prepared once for a request, and shared by its sequences. Empty strings are dropped."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = tuple(sorted({string for string in strings if string}, key=len, reverse=True))
        self.prefixes = {string[:end] for string in self.strings for end in range(len(string) + 1)}


class StopScanner:
    """The match that ends first wins, then the longest, so the way the text is cut plays no part."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self._held = ""  # the longest end of the text so far that starts a stop string

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text that is safe to send, the stop string if one matched, and the text after it."""
        strings, prefixes = self._stops.strings, self._stops.prefixes
        if not strings:
            return text, None, ""
        start, first = 0, len(self._held)
        text = self._held + text
        for end in range(first + 1, len(text) + 1):
            while text[start:end] not in prefixes:
                start += 1
            if start < end and text.endswith(strings, start, end):
                match = next(string for string in strings if text.endswith(string, start, end))
                self._held = ""
                return text[: end - len(match)], match, text[end:]
        self._held = text[start:]
        return text[:start], None, ""

    def flush(self) -> str:
        """The text held back, once no more will come."""
        held, self._held = self._held, ""
        return held
