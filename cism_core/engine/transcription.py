"""Takes a recording through the model, one window and one request at a time.

A window ends in a pause if it has one near its end. Otherwise its last segment may have been cut short, so
the next window starts where that did. No window is told the text of the last, since that spreads a loop.
"""

import hashlib
import math
import threading
from array import array

import numpy as np

from cism_core.api.chunks import Sampler, Tap
from cism_core.api.errors import AbortedError, ModelError, ParameterError, UnsupportedError
from cism_core.api.params import Priority, SamplingParams
from cism_core.api.spans import Span
from cism_core.api.transcripts import SAMPLE_RATE, Segment, Transcript
from cism_core.engine.request import Request
from cism_core.engine.segments import Piece, pieces_of, segments_of
from cism_core.media.sound import Audio, Recording
from cism_core.media.voice import Voice
from cism_core.media.whisper import Hearing
from cism_core.sources.checkpoint import Checkpoint, naming_failures
from cism_core.tasks.transcribe import Listening, Transcribe, repeats
from cism_core.text.speech_marks import SpeechMarks

_SECOND = SAMPLE_RATE
_LEAST_SPEECH = _SECOND // 10
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_ALIGNING_HEADS = 24
_MOST_PROMPT_CHARACTERS = 8192


class Transcriber:
    """What a model needs to transcribe. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, hearing: Hearing) -> None:
        model, text = checkpoint.architecture, checkpoint.text
        with naming_failures(checkpoint.model_id):
            marks = SpeechMarks.of(text.tokenizer, model.vocab_size)
            if marks.first_time + hearing.most_patches >= model.vocab_size:
                raise ModelError("its vocabulary has no room for the timestamps")
        sayable = np.arange(model.vocab_size) <= marks.end
        sayable[[token for token in text.suppressed_ids if 0 <= token < marks.end]] = False
        self.listening = Listening(
            marks=marks, sayable=sayable, memory_length=model.memory_length, context_length=model.max_context
        )
        self.window_samples = hearing.window_samples
        self.tokenizer = text.tokenizer
        cross = model.layers[0].cross_attention
        assert cross
        every = [(layer, head) for layer in range(len(model.layers)) for head in range(cross.heads)]
        stated = [pair for pair in text.alignment_heads if pair in every]
        self._heads = (stated or every[len(every) // 2 :])[-_MOST_ALIGNING_HEADS:]
        self._head_size = cross.head_size

    def new_tap(self) -> Tap:
        """Room for what the heads that follow the sound compare."""
        out = np.zeros((self.listening.context_length, len(self._heads), self._head_size), np.float32)
        return Tap(array("i", [number for pair in self._heads for number in pair]), out)


class Transcription:
    """One recording. Until it is `done`, call `advance`, and run `request` to its end if there is one."""

    def __init__(
        self,
        transcriber: Transcriber,
        audio: Audio,
        language: str | None,
        cancel: threading.Event | None,
        *,
        translate: bool = False,
        prompt: str = "",
        temperature: float = 0.0,
        seed: int = 0,
        word_timestamps: bool = False,
        priority: int = Priority.NORMAL,
    ) -> None:
        listening = transcriber.listening
        self._params = SamplingParams(temperature=temperature, seed=seed, priority=priority, spec_k=0)
        self._language = listening.marks.language_code(language)
        if translate and not listening.marks.languages:
            raise UnsupportedError("This model knows only English, so it cannot translate.", "model")
        if len(prompt) > _MOST_PROMPT_CHARACTERS:
            raise ParameterError(f"`prompt` is over {_MOST_PROMPT_CHARACTERS} characters.", "prompt")
        ids = transcriber.tokenizer.encode_continuation(f" {prompt.strip()}") if prompt.strip() else []
        room = (listening.context_length - listening.memory_length) // 2 - 1
        self._prompt = [token for token in ids if token < listening.marks.end][-room:]
        self._transcriber, self._translate, self._words = transcriber, translate, word_timestamps
        self._recording = Recording(audio, cancel)
        self._segments: list[Segment] = []
        self._offset = 0  # of the window, in samples
        self._attempts: list[Transcribe] = []  # at the window
        self.request: Request | None = None
        self.done = False

    @property
    def transcript(self) -> Transcript:
        """All that has been heard so far."""
        text = "".join(segment.text for segment in self._segments).strip()
        return Transcript(text, self._language, self._recording.length / SAMPLE_RATE, self._segments)

    @property
    def progress(self) -> float:
        """About what share of the recording has been written down."""
        total = max(self._recording.length, *self._recording.stated, 1)
        return 1.0 if self.done else self._offset / total

    def advance(self) -> list[Segment]:
        """Reads what the last request wrote, and prepares the next. Gives the segments that are now final.

        It decodes at most one window's sound, and may raise `AudioError`.
        """
        segments = []
        if self.request:
            if self.request.finish_reason not in ("stop", "length"):
                raise AbortedError("The transcription was stopped.")
            if not (task := self._settled()):
                self._attempt(_RETRY_TEMPERATURES[len(self._attempts) - 1])
                return []
            segments = self._close_window(task)
            self._segments += segments
        self.request, self._attempts = None, []
        self._open_window()
        return segments

    def _open_window(self) -> None:
        """Prepares a request; or skips some sound that has no speech."""
        most = self._transcriber.window_samples
        samples = self._recording.read(self._offset, most + 1)
        self._voice, is_last = Voice(samples[:most]), len(samples) <= most
        if self._voice.speech_in(0, most) < _LEAST_SPEECH:
            self._offset += len(samples) if is_last else most * 9 // 10
            self.done = is_last
        elif (silence := self._voice.first_speech()) > 2 * _SECOND:  # where the model would invent words
            self._offset += silence - _SECOND // 2
        else:
            pause, is_pause = self._voice.quietest(most * 5 // 6, most, _SECOND // 5)
            self._length = len(samples) if is_last else pause if is_pause else most
            self._is_cut = not (is_last or is_pause)
            window, positions = samples[: self._length], self._transcriber.listening.memory_length
            digest = hashlib.blake2b(window.data, digest_size=16).digest()
            self._span = Span(0, positions, None, digest=digest, inputs=window)
            self._attempt(self._params.temperature or 0.0)

    def _attempt(self, temperature: float) -> None:
        transcriber = self._transcriber
        sampler = Sampler(temperature, seed=(self._params.seed or 0) % 2**64, choice=len(self._attempts))
        tap = transcriber.new_tap() if self._words else None
        task = Transcribe(transcriber.listening, self._prompt, self._language, self._translate, sampler, tap)
        self._attempts.append(task)
        # Private, since no other request would find its blocks. The attempts share the encoder's rows.
        self.request = Request(task.tokens.tolist(), self._params, [task], private=True, spans=[self._span])

    def _settled(self) -> Transcribe | None:
        """The attempt to keep, or None to try again. Real repetition is heard twice alike."""
        *earlier, task = self._attempts
        agrees = task.ending == "stop" and any(other.text_ids == task.text_ids for other in earlier)
        if agrees or not repeats(task.text_ids) or self._is_noise(task):
            return task
        return self._attempts[0] if len(earlier) == len(_RETRY_TEMPERATURES) else None

    def _close_window(self, task: Transcribe) -> list[Segment]:
        """Gives the window's segments, and moves on to where they end."""
        voice, length, offset = self._voice, self._length, self._offset
        output = [] if self._is_noise(task) else task.output
        if task.ending == "length" and repeats(task.text_ids):
            output = _before_loop(output)
        pieces = pieces_of(output, self._transcriber.listening.marks, length)
        pieces = [piece for piece in pieces if self._is_heard(piece)]
        closed = [piece for piece in pieces if piece.closed]
        is_cut_short = self._is_cut and len(closed) > 1 and closed[-1].end > length - _SECOND
        closed = closed[:-1] if is_cut_short else closed
        end = closed[-1].end if closed else 0
        has_more = self._is_cut or voice.speech_in(end + _SECOND // 2, length) > _SECOND // 3
        if _SECOND <= end < length and has_more:
            pieces, step = closed, voice.quietest(end - _SECOND // 5, min(end + _SECOND // 3, length))[0]
        else:
            step = length
        self._offset += step
        if pieces:
            self._language = task.language
        return segments_of(task, pieces, offset, length, self._transcriber.tokenizer, self._translate)

    def _is_heard(self, piece: Piece) -> bool:
        """Whether there is any speech where the model says that there is."""
        margin = _SECOND // 2
        return (
            piece.start < self._length and self._voice.speech_in(piece.start - margin, piece.end + margin) > 0
        )

    def _is_noise(self, task: Transcribe) -> bool:
        """Whether what the model wrote is invented. Its doubts alone would also drop a lone word."""
        no_speech, is_unsure = task.no_speech_prob or 0, math.fsum(task.logprobs) < -len(task.logprobs)
        if no_speech < 0.2 and not is_unsure:
            return False
        return (no_speech > 0.8 and is_unsure) or not self._voice.has_voice


def _before_loop(output: list[int]) -> list[int]:
    """The tokens up to where a phrase first comes again."""
    seen = set()
    for place in range(len(output)):
        if (phrase := tuple(output[place : place + 6])) in seen:
            return output[:place]
        seen.add(phrase)
    return output
