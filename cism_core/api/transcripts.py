"""What a caller may ask of a transcription, and what it gets."""

from typing import TypedDict

import msgspec

SAMPLE_RATE = 16_000
MAX_AUDIO_SECONDS = 4 * 3600


class TranscribeKeywords(TypedDict, total=False):
    """The further options of `Engine.transcribe`."""

    translate: bool  # into English
    prompt: str  # text that might have come before, which guides spelling and style
    temperature: float  # of each window's first attempt
    seed: int
    word_timestamps: bool
    priority: int


class Word(msgspec.Struct, frozen=True):
    """A word with its punctuation, and when it is said, in seconds."""

    word: str
    start: float
    end: float
    probability: float


class Segment(msgspec.Struct, frozen=True, kw_only=True):
    """A stretch of speech. Its text starts with a space, in languages that have them."""

    start: float
    end: float
    text: str
    tokens: list[int]
    words: list[Word]  # if they were asked for
    # These are of its window.
    window_start: float
    temperature: float
    avg_logprob: float
    no_speech_prob: float


class Transcript(msgspec.Struct, frozen=True):
    """All that a recording says."""

    text: str
    language: str | None  # that was spoken, as a code such as "en"; None if nothing was
    duration: float
    segments: list[Segment]
