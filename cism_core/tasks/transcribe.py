"""The task of writing down one window of sound."""

import math
from array import array
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.chunks import Reading, Readout, Sampler, Tap
from cism_core.api.errors import GenerationError
from cism_core.api.outputs import FinishReason
from cism_core.tasks.scorer import NOT_FINITE
from cism_core.tasks.task import Ask, Report, Task
from cism_core.text.speech_marks import SpeechMarks

_FIRST_TIME_WITHIN = 50  # steps of 20 ms
_LOOP_TOKENS = 160  # after which repetition is not waited out
_GRAM = 4


class Listening(msgspec.Struct, frozen=True, kw_only=True):
    """What all the windows of one model have in common."""

    marks: SpeechMarks
    sayable: NDArray[np.bool_]  # for each token of the vocabulary: text that is not suppressed, and the end
    memory_length: int
    context_length: int


def repeats(tokens: Sequence[int]) -> bool:
    """Whether a text is mostly a few phrases, again and again."""
    grams = [tuple(tokens[n : n + _GRAM]) for n in range(len(tokens) - _GRAM + 1)]
    return len(grams) > 24 and len(set(grams)) < 0.4 * len(grams)


class Transcribe(Task):
    """Detects the language if it must, and then writes segments, each between two timestamps.

    `tokens` is the encoder's positions, any prompt, the control tokens, and then `output`.
    """

    index = 0

    def __init__(
        self,
        listening: Listening,
        prompt: Sequence[int],
        language: str | None,
        translate: bool,
        sampler: Sampler,
        tap: Tap | None,
    ) -> None:
        self._listening, marks = listening, listening.marks
        opening = [marks.previous, *prompt] if prompt else []
        self.tokens = array("i", [*[marks.end] * listening.memory_length, *opening, marks.start])
        self.sampler = sampler
        self.tap = tap
        self.language = language
        self.no_speech_prob: float | None = None
        self.output: list[int] = []
        self.logprobs: list[float] = []  # one for each of `output`
        self.ending: FinishReason | None = None
        self._purpose = marks.translate if translate else marks.transcribe
        self._start = len(self.tokens) - 1
        self._logits = np.empty(len(listening.sayable), np.float32)
        self._allowed = np.zeros(len(listening.sayable) + -len(listening.sayable) % 32, bool)
        self._last_time = marks.first_time
        self._reported = 0
        if language and marks.languages:
            self.tokens.extend((marks.languages[language], self._purpose))

    @property
    def text_ids(self) -> list[int]:
        """The output without its timestamps."""
        return [token for token in self.output if token < self._listening.marks.end]

    @property
    def reusable(self) -> int:
        """All but the tokens that are still to be read out."""
        return self._start if self.no_speech_prob is None else len(self.tokens) - 1

    def ask(self, end: int, draft: Sequence[int]) -> Ask:
        """After the start, whether there is speech and in which language; and at the end, the next token."""
        readouts, samples = [], end == len(self.tokens) and self.language
        # A model that knows only English predicts its first token there, and `accept` reads both from that.
        if self.no_speech_prob is None and end > self._start + bool(samples):
            logits = None if self.language else self._logits
            readouts.append(Readout(self._start, self._listening.marks.no_speech, 0, logits=logits))
        if samples:
            self._allow()
            mask = np.packbits(self._allowed, bitorder="little").view(np.int32)
            readouts.append(Readout(end - 1, None, 0, mask, logits=self._logits))
        return Ask(readouts, tap=self.tap)

    def accept(self, ask: Ask, readings: Sequence[Reading]) -> int:
        """Takes the language, or the next token."""
        marks = self._listening.marks
        for readout, reading in zip(ask.readouts, readings, strict=True):
            if reading.token is None or reading.logprob is None:
                raise GenerationError(NOT_FINITE)
            if readout.token is not None:
                self.no_speech_prob = math.exp(reading.logprob)
            else:
                shift = reading.logprob - float(self._logits[reading.token])
                if self.no_speech_prob is None:
                    self.no_speech_prob = math.exp(float(self._logits[marks.no_speech]) + shift)
                token = self._timestamp_if_due(reading.token)
                self._add(token, float(self._logits[token]) + shift)
        if readings and not self.language:
            self.language = max(marks.languages, key=lambda code: self._logits[marks.languages[code]])
            self.tokens.extend((marks.languages[self.language], self._purpose))
        return 0

    def report(self, computed: int) -> Report:
        """The new tokens. Their text is for whoever joins the windows to settle."""
        new, self._reported = self.output[self._reported :], len(self.output)
        return Report(token_ids=new, completion_tokens=self._reported, finish_reason=self.ending)

    def _allow(self) -> None:
        """Timestamps open the output, come in pairs between texts, and never go back."""
        marks, allowed, sayable = self._listening.marks, self._allowed, self._listening.sayable
        before, last = ([True] * 2 + [token >= marks.first_time for token in self.output[-2:]])[-2:]
        allowed[: len(sayable)] = sayable
        if not self.output:
            allowed[:] = False
            allowed[marks.first_time : marks.first_time + _FIRST_TIME_WITHIN + 1] = True
        elif last and not before:  # it has closed a segment
            allowed[: marks.end] = False
            allowed[self._last_time : len(sayable)] = True
        elif not last:
            allowed[self._last_time + 1 : len(sayable)] = True

    def _timestamp_if_due(self, sampled: int) -> int:
        """A timestamp is due if all of them together are likelier than any one other token."""
        first, logits = self._listening.marks.first_time, self._logits
        times = np.where(self._allowed[first : len(logits)], logits[first:], -np.inf)
        best = float(times.max())
        if sampled >= first or best + math.log(len(times)) < logits[sampled]:
            return sampled
        other = float(logits[:first].max(where=self._allowed[:first], initial=-np.inf))
        share = math.fsum(map(math.exp, (times[times > best - 20] - np.float32(best)).tolist()))
        return first + int(times.argmax()) if best + math.log(share) > other else sampled

    def _add(self, token: int, logprob: float) -> None:
        marks = self._listening.marks
        self.tokens.append(token)
        self.output.append(token)
        self.logprobs.append(logprob)
        self._last_time = max(self._last_time, token)
        is_stuck = len(self.output) >= _LOOP_TOKENS and not len(self.output) % 16 and repeats(self.text_ids)
        if token == marks.end:
            self.ending = "stop"
        elif is_stuck or len(self.tokens) >= self._listening.context_length:
            self.ending = "length"
