"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from cism_core.text.tokenizer import Tokenizer


class Decoder:
    """Gives whole characters only. One that the last token leaves unfinished is never given."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._visible_bytes = tokenizer.visible_bytes
        # A prompt of token ids may end inside a character, which has at most three bytes so far.
        tail = b"".join(map(tokenizer.visible_bytes, prompt[-3:]))
        self._pending = tail[codecs.utf_8_decode(tail, "replace", False)[1] :]
        self._strip_space = tokenizer.strips_first_space and not any(map(tokenizer.visible_bytes, prompt))

    def feed(self, token: int) -> str:
        data = self._pending + self._visible_bytes(token)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text
