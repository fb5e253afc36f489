"""Decodes a recording, a little at a time, to one channel at 16 kHz."""

import io
import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import AudioError, check_cancel
from cism_core.api.transcripts import MAX_AUDIO_SECONDS, SAMPLE_RATE

if TYPE_CHECKING:
    import av

Samples = NDArray[np.float32]
Audio = str | os.PathLike[str] | bytes | BinaryIO | NDArray[np.floating[Any]]

# FFmpeg's other demuxers include playlists, which open more files and addresses.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,au,caf,mp3,aac,flac,ogg,amr,mov,matroska,asf,avi,mpeg,mpegts",
    "protocol_whitelist": "none",
}
_FORMATS = "WAV, MP3, M4A, FLAC, Ogg, WebM or a video"
_RATES = range(1000, 768_001)
_LOUDEST = 1e5  # some programs write floats on the scale of 16-bit integers


class Recording:
    """Holds only the samples that have been asked for and not yet dropped. It raises `AudioError`."""

    def __init__(self, audio: Audio, cancel: threading.Event | None = None) -> None:
        self.length = 0  # in samples, as far as it has been decoded
        self.stated: list[int] = []  # its length as its header has it, which may be wrong
        expect = self.stated.append
        self._pieces = _sliced(audio) if isinstance(audio, np.ndarray) else _decoded(audio, expect, cancel)
        self._held = np.empty(0, np.float32)

    def read(self, start: int, count: int) -> Samples:
        """So many samples, or fewer at the end. All before `start` are dropped for good."""
        first, pieces = self.length - len(self._held), [self._held]
        while self.length < start + count and (piece := next(self._pieces, None)) is not None:
            if not (np.abs(piece) < _LOUDEST).all():
                raise _unusable("its samples are not finite numbers between -1 and 1")
            pieces.append(piece)
            self.length += len(piece)
            _check_duration(self.length / SAMPLE_RATE)
        if not self.length:
            raise _unusable("it has no sound")
        self._held = np.concatenate(pieces)[start - first :]
        return self._held[:count]


def _sliced(samples: NDArray[np.floating[Any]]) -> Generator[Samples, None, None]:
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise _unusable("an array must hold one channel of floats, at 16 kHz")
    _check_duration(len(samples) / SAMPLE_RATE)
    for start in range(0, len(samples), SAMPLE_RATE):
        yield samples[start : start + SAMPLE_RATE].astype(np.float32)


def _decoded(
    source: str | os.PathLike[str] | bytes | BinaryIO,
    expect: Callable[[int], None],
    cancel: threading.Event | None,
) -> Generator[Samples, None, None]:
    import av  # which takes 30 MB that other models do not need

    with ExitStack() as stack:
        try:
            if isinstance(source, str | os.PathLike):  # FFmpeg would take a name for an address
                source = stack.enter_context(open(source, "rb"))
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            container = stack.enter_context(
                av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
            )
        except av.FFmpegError:
            raise _unusable(f"it is damaged, or is not {_FORMATS}") from None
        except OSError as error:
            raise _unusable(error.strerror or "it is empty") from None
        if not container.streams.audio:
            raise _unusable("it has no sound")
        expect((container.duration or 0) * SAMPLE_RATE // av.time_base)
        resampler, form, length = None, None, 0
        try:
            for frame in _frames(container, cancel):
                if frame is None or form != (frame.format.name, frame.layout.name, frame.sample_rate):
                    yield from map(_mono, resampler.resample(None) if resampler else ())
                    if frame is None:
                        return
                    if frame.sample_rate not in _RATES:
                        raise _unusable(f"it has {frame.sample_rate} samples a second")
                    form = frame.format.name, frame.layout.name, frame.sample_rate
                    resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
                assert resampler
                frame.pts = None  # a browser's may go backwards
                for resampled in resampler.resample(frame):
                    length += resampled.samples
                    yield _mono(resampled)
        except (av.FFmpegError, ValueError, IndexError, OSError) as error:
            if isinstance(error, AudioError):
                raise
            raise _unusable(
                f"it is damaged after {length / SAMPLE_RATE:.1f} s, or its codec is unknown"
            ) from None


def _frames(
    container: "av.container.InputContainer", cancel: threading.Event | None
) -> Iterator["av.AudioFrame | None"]:
    """The first track's frames, and then None. Tags and cuts often spoil the first packet or the last."""
    import av

    stream, failure, has_begun = container.streams.audio[0], None, False
    if stream.codec_context is None:
        raise ValueError("no decoder")
    stream.codec_context.thread_count = 1  # the other cores are the engine's
    if stream.codec_context.name == "flac":  # which would otherwise leave damaged frames out
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    for number, packet in enumerate(container.demux(stream)):
        check_cancel(cancel)
        if failure and packet.size:
            raise failure
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError as error:
            frames, failure = [], error if number else None
        has_begun = has_begun or bool(frames)
        yield from frames
    if failure and not has_begun:
        raise failure
    yield None


def _mono(frame: "av.AudioFrame") -> Samples:
    channels = frame.to_ndarray().reshape(frame.samples, -1).T
    return np.asarray(sum(channels[1:], channels[0]) / np.float32(len(channels)), np.float32)


def _check_duration(seconds: float) -> None:
    if seconds > MAX_AUDIO_SECONDS:
        raise _unusable(f"it is over the limit of {MAX_AUDIO_SECONDS // 3600} hours")


def _unusable(reason: str) -> AudioError:
    return AudioError(f"The recording cannot be read: {reason}.", "file")
