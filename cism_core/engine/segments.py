"""From what the model wrote of one window to its segments and words."""

import codecs
import math
from typing import NamedTuple

from cism_core.api.transcripts import SAMPLE_RATE, Segment, Word
from cism_core.media.alignment import attention_scores, token_starts
from cism_core.media.whisper import POSITION_SAMPLES
from cism_core.tasks.transcribe import Transcribe
from cism_core.text.speech_marks import SpeechMarks
from cism_core.text.tokenizer import Tokenizer

_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")  # each token or character is then a word
_MARGIN = 10  # positions around a segment in which its words are looked for


class Piece(NamedTuple):
    """A segment within its window. Times are in samples."""

    start: int
    end: int
    places: range  # of its text, in the task's output
    closed: bool  # whether the model gave its end


def pieces_of(output: list[int], marks: SpeechMarks, length: int) -> list[Piece]:
    """The texts between the timestamps, in a window of that length."""
    pieces, start, first = [], 0, 0
    for place, token in enumerate([*output, marks.end]):
        if token >= marks.end:
            closed = token >= marks.first_time
            time = min((token - marks.first_time) * POSITION_SAMPLES, length) if closed else length
            if place > first:
                pieces.append(Piece(start, time, range(first, place), closed))
            start, first = time, place + 1
    return pieces


def segments_of(
    task: Transcribe, pieces: list[Piece], offset: int, length: int, tokenizer: Tokenizer, is_spaced: bool
) -> list[Segment]:
    """The pieces of a window that starts at `offset`, with their words if the task had a tap."""
    scores = None
    if task.tap and pieces:
        first = len(task.tokens) - len(task.output) - 1  # the position that predicts the first of them
        queries = task.tap.out[first : first + len(task.output)]
        scores = attention_scores(queries, task.tap.out[: max(length // POSITION_SAMPLES, 1)])
    segments = []
    for piece in pieces:
        tokens = task.output[piece.places.start : piece.places.stop]
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        texts = [decoder.decode(tokenizer.token_bytes(token)) for token in tokens]
        words = []
        if scores is not None:
            low = min(max(piece.start // POSITION_SAMPLES - _MARGIN, 0), scores.shape[1] - 1)
            stretch = scores[
                piece.places.start : piece.places.stop + 1, low : piece.end // POSITION_SAMPLES + _MARGIN
            ]
            times = [
                min(max((low + it) * POSITION_SAMPLES, piece.start), piece.end)
                for it in token_starts(stretch)
            ]
            times.append(piece.end)
            for word in _words(texts, is_spaced or task.language not in _UNSPACED):
                logprobs = [task.logprobs[piece.places[n]] for n in word]
                text = "".join(texts[word.start : word.stop]).strip()
                span = _seconds(offset + times[word.start]), _seconds(offset + times[word.stop])
                words.append(Word(text, *span, math.fsum(map(math.exp, logprobs)) / len(word)))
        segment = Segment(
            start=_seconds(offset + piece.start),
            end=_seconds(offset + piece.end),
            text="".join(texts).rstrip(),
            tokens=tokens,
            words=[word for word in words if word.word],
            window_start=_seconds(offset),
            temperature=task.sampler.temperature,
            avg_logprob=math.fsum(task.logprobs) / len(task.logprobs),
            no_speech_prob=task.no_speech_prob or 0.0,
        )
        segments.append(segment)
    return [segment for segment in segments if segment.text.strip()]


def _words(texts: list[str], is_spaced: bool) -> list[range]:
    """The tokens of each word. A token that is part of a character has no text until the last part."""
    starts = [0]
    for n in range(1, len(texts)):
        is_unspaced_word = not is_spaced and texts[n - 1] and (not texts[n] or texts[n][0].isalnum())
        if texts[n].startswith(" ") or is_unspaced_word:
            starts.append(n)
    return list(map(range, starts, [*starts[1:], len(texts)]))


def _seconds(samples: int) -> float:
    return round(samples / SAMPLE_RATE, 2)
