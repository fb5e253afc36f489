"""Whisper's control tokens."""

import re
from collections.abc import Mapping
from typing import Self

import msgspec

from cism_core.api.errors import ModelError, ParameterError
from cism_core.text.tokenizer import Tokenizer

_MULTILINGUAL_VOCABULARY = 51_865
_OLD_CODES = {"iw": "he", "jv": "jw", "nb": "no", "fil": "tl"}


class SpeechMarks(msgspec.Struct, frozen=True, kw_only=True):
    """Their ids. Text comes before `end`, and the timestamps, one for every 20 ms, after all the others."""

    end: int
    start: int
    previous: int  # opens the prompt
    translate: int
    transcribe: int
    no_speech: int
    first_time: int
    languages: Mapping[str, int]  # empty if it knows only English

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int) -> Self:
        """Finds them. Raises `ModelError`."""
        ids = {text[2:-2]: token for text, token in tokenizer.added_ids.items()}
        try:
            languages = {
                name: token
                for name, token in ids.items()
                if ids["startoftranscript"] < token < ids["translate"]
            }
            return cls(
                end=ids["endoftext"],
                start=ids["startoftranscript"],
                previous=ids["startofprev"],
                translate=ids["translate"],
                transcribe=ids["transcribe"],
                no_speech=ids["notimestamps"] - 1,
                first_time=ids["notimestamps"] + 1,
                languages=languages if vocab_size >= _MULTILINGUAL_VOCABULARY else {},
            )
        except KeyError as error:
            raise ModelError(f"its tokenizer lacks <|{error.args[0]}|>") from None

    def language_code(self, language: str | None) -> str | None:
        """The model's code for one such as "pt-BR". None is for the model to tell."""
        code = re.split("[-_]", (language or "auto")[:16].strip().lower())[0]
        code, known = _OLD_CODES.get(code, code), sorted(self.languages) or ["en"]
        if code != "auto" and code not in known:
            raise ParameterError(f"`language` must be one of this model's: {', '.join(known)}.", "language")
        return "en" if not self.languages else None if code == "auto" else code
