"""Finds where a window of sound may hold speech, and where it pauses. Its sums are of integers, and so exact.

Speech rises and falls several times a second. Silence, hum and hiss do not, however loud they are. Clicks,
gusts and beeps do, but they have no pitch, or one that stands still.
"""

from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cism_core.media.sound import Samples

_FRAME = 320  # samples
_SMOOTHING = 4  # frames
_REACH = 75  # frames each way, within which speech must fall back
_RISE = 3  # in energy, over the level that it falls back to
_LEAST_ENERGY = 64 * _FRAME * _SMOOTHING  # just above the noise of rounding to 16 bits
_PAUSE_DEPTH = 300  # in energy, below the loud frames
_LAGS = range(17, 125)  # of a voice's period, at 8 kHz
_GLIDE = 0.002, 0.08  # the least and the most by which it changes from one frame to the next


class Voice:
    """The energy of a window between about 300 and 1,500 Hz. Positions are in samples."""

    def __init__(self, samples: Samples) -> None:
        peak = max(1.0, float(np.abs(samples).max(initial=0)))
        sums = np.cumsum(np.rint(samples * np.float32(32_767 / peak)).astype(np.int64))
        low = sums[4:] - sums[:-4]
        self._low = low[::2]
        band = low[8:] - low[:-8]
        frames = np.square(band[: len(band) // _FRAME * _FRAME]).reshape(-1, _FRAME).sum(axis=1)
        frames = np.pad(
            frames if len(frames) else np.zeros(1, np.int64), (_SMOOTHING // 2, _SMOOTHING // 2 - 1), "edge"
        )
        self._energy = energy = sliding_window_view(frames, _SMOOTHING).sum(axis=1)
        floors = sliding_window_view(np.pad(energy, _REACH, "minimum"), _REACH + 1).min(axis=1)
        self._voiced = energy > np.maximum(
            _RISE * np.maximum(floors[:-_REACH], floors[_REACH:]), _LEAST_ENERGY
        )

    @cached_property
    def has_voice(self) -> bool:
        """Whether a pitch glides in it. A whisper has none. This takes a tenth of a second."""
        hop, signal = _FRAME // 2, self._low[2:] - self._low[:-2]
        count = min((len(signal) - _LAGS.stop) // hop, len(self._voiced) + 1)
        if count < 5:
            return False

        def products(first: int, second: int) -> NDArray[np.float64]:
            each = signal[first : first + count * hop] * signal[second : second + count * hop]
            sums = each.reshape(count, hop).sum(axis=1)
            return np.asarray(sums[:-1] + sums[1:], np.float64)

        own = products(0, 0)
        likeness = np.stack([2 * products(0, lag) / (own + products(lag, lag) + 1) for lag in _LAGS], axis=1)
        inner = likeness[:, 1:-1]
        best = (inner - np.arange(inner.shape[1]) / 1000).argmax(axis=1)  # the period, before its multiples
        before, peak, after = (likeness[np.arange(len(best)), best + n] for n in range(3))
        periods = (
            _LAGS.start + 1 + best + (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-9)
        )
        pitched = (peak > 0.6) & (peak >= np.maximum(before, after)) & self._voiced[: len(peak)]
        changes = np.diff(periods) / np.maximum(periods[1:], 1) * (pitched[1:] & pitched[:-1])
        steps = np.sign(changes) * ((np.abs(changes) > _GLIDE[0]) & (np.abs(changes) < _GLIDE[1]))
        glides = int((np.abs(sliding_window_view(steps, 3).sum(axis=1)) == 3).sum())
        return glides > int(self._voiced.sum()) // 100

    def speech_in(self, start: int, end: int) -> int:
        """How much of that stretch seems to be speech."""
        return int(self._voiced[max(start, 0) // _FRAME : max(end, 0) // _FRAME].sum()) * _FRAME

    def first_speech(self) -> int:
        """Where speech starts; or 0, if it never does."""
        return int(self._voiced.argmax()) * _FRAME

    def quietest(self, start: int, end: int, width: int = _FRAME) -> tuple[int, bool]:
        """The middle of the last quietest `width` in that stretch, and whether it is a real pause."""
        first, count = max(start, 0) // _FRAME, width // _FRAME
        stretch = self._energy[first : end // _FRAME]
        if len(stretch) < count:
            return (start + end) // 2 // _FRAME * _FRAME, False
        levels = sliding_window_view(stretch, count).max(axis=1)
        best = len(levels) - 1 - int(levels[::-1].argmin())
        loud = np.sort(self._energy)[len(self._energy) * 9 // 10]
        return (first + best + count // 2) * _FRAME, bool(levels[best] * _PAUSE_DEPTH <= loud)
