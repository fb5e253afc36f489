"""Turns one choice's tokens into text, and decides where it stops."""

from cism_core.api.params import SamplingParams
from cism_core.text.decoding import Decoder
from cism_core.text.stops import IndentScanner, StopScanner


class Transcript:
    """The text of one choice so far, less what may yet prove to be a stop string."""

    def __init__(
        self,
        params: SamplingParams,
        decoder: Decoder,
        scanner: StopScanner,
        eos_ids: frozenset[int],
        min_indent: int = 0,
    ) -> None:
        self.length = 0  # tokens
        self.stopped = False
        self.stop_reason: str | int | None = None
        self._stop_ids = frozenset(params.stop_token_ids)
        self.ending_ids = self._stop_ids if params.ignore_eos else self._stop_ids | eos_ids
        self._min_tokens = params.min_tokens
        self._decoder = decoder
        self._scanner = scanner
        self._indents = IndentScanner(min_indent) if min_indent > 0 else None

    def add(self, token: int) -> str:
        """Takes the next token. Returns the text that is safe to send now."""
        self.length += 1
        may_stop = self.length > self._min_tokens
        if may_stop and token in self.ending_ids:
            self.stopped = True
            self.stop_reason = token if token in self._stop_ids else None
            return self._scanner.flush()
        text = self._decoder.feed(token)
        if not may_stop:
            return text
        end = self._indents.find(text) if self._indents else None
        text, self.stop_reason, _ = self._scanner.feed(text[:end])
        self.stopped = self.stop_reason is not None or end is not None
        return text + self._scanner.flush() if self.stopped else text

    def finish(self) -> str:
        """The text that was held back because it might have begun a stop string."""
        return "" if self.stopped else self._scanner.flush()
