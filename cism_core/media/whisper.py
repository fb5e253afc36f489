"""Whisper's encoder: a log-mel spectrogram, two convolutions, and a transformer.

The Fourier transform and the mel filters are matrices of the tower, so they keep its order of summing.
"""

import math
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.api.transcripts import SAMPLE_RATE
from cism_core.files import convert
from cism_core.media import elementary
from cism_core.media.modality import Computed, Files, Modality, Patches, Pausing, Rows, matrix, multiply
from cism_core.media.vision import LAYER_BIASES, Depth, plain_layer
from cism_core.models.architecture import Architecture
from cism_core.models.config import HeadSize, Size
from cism_core.models.tensors import Tensor, TensorSpec
from cism_core.models.tower import Tower
from cism_core.native.tower import TowerPass

POSITION_SAMPLES = 320  # that one of its outputs, and one step of the timestamps, stands for
_FRAME, _HOP = 400, 160
_BINS = _FRAME // 2 + 1
_LN10 = 2.302585092994046
_NAMES = {
    "first_convolution": "conv1",
    "second_convolution": "conv2",
    "positions": "embed_positions",
    "attention_norm": "layers.{}.self_attn_layer_norm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "output": "layers.{}.self_attn.out_proj",
    "mlp_norm": "layers.{}.final_layer_norm",
    "up": "layers.{}.fc1",
    "down": "layers.{}.fc2",
    "final_norm": "layer_norm",
}


class _Encoder(msgspec.Struct):
    encoder_layers: Depth
    encoder_attention_heads: HeadSize
    encoder_ffn_dim: Size
    num_mel_bins: Annotated[int, msgspec.Meta(gt=0, le=512)] = 80
    max_source_positions: Size = 1500
    activation_function: str = "gelu"


class _Extractor(msgspec.Struct):
    feature_size: int = 80
    sampling_rate: Literal[16_000] = 16_000
    n_fft: Literal[400] = 400
    hop_length: Literal[160] = 160


class Hearing(Modality, frozen=True, kw_only=True):
    """It reads a window of samples, which it pads with silence."""

    @property
    def window_samples(self) -> int:
        """The most that it reads at once."""
        return self.most_patches * POSITION_SAMPLES

    def tensor(self, spec: TensorSpec, files: Files) -> Tensor:
        """The spectrogram's two matrices are worked out."""
        if spec.part in ("fourier", "mel"):
            return Computed(spec.shape, _fourier if spec.part == "fourier" else partial(_mel, spec.shape[0]))
        return super().tensor(spec, files)

    def spectrogram(self, run: TowerPass, samples: NDArray[np.float32]) -> Pausing[Rows]:
        """A row of mel bands for every 10 ms."""
        padded = np.pad(np.pad(samples, (0, self.window_samples - len(samples))), _FRAME // 2, "reflect")
        waves = yield from multiply(run, "fourier", sliding_window_view(padded, _FRAME)[:-1:_HOP])
        waves *= waves
        power = yield from multiply(run, "mel", waves[:, :_BINS] + waves[:, _BINS:])
        levels = elementary.log(np.maximum(power, 1e-10, dtype=np.float64)) / _LN10
        return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)

    def embed(self, run: TowerPass, inputs: NDArray[np.float32]) -> Pausing[Patches]:
        """Each convolution multiplies the rows beside their neighbours. The second takes every other."""
        rows = yield from self.spectrogram(run, inputs)
        for stride, part in enumerate(("first_convolution", "second_convolution"), 1):
            taps = sliding_window_view(np.pad(rows, ((1, 1), (0, 0))), 3, axis=0)[::stride]
            rows = yield from multiply(run, part, taps.reshape(len(taps), -1), "gelu")
        rows += run.read_rows("positions", np.arange(len(rows), dtype=np.int32))
        return Patches(rows, len(rows))

    def connect(self, run: TowerPass, patches: Patches) -> Pausing[Rows]:
        """The final norm. Rows of zeros, which nothing attends to, fill the last block."""
        yield
        return np.pad(
            run.normalise("final_norm", patches.rows, True),
            ((0, self.most_tokens - self.most_patches), (0, 0)),
        )


def describe_whisper(config: dict[str, Any], settings: dict[str, Any], text: Architecture) -> Hearing:
    """Reads config.json and the feature extractor's settings."""
    encoder, width = convert(config, _Encoder, "config.json"), text.hidden_size
    if convert(settings, _Extractor, "preprocessor_config.json").feature_size != encoder.num_mel_bins:
        raise ModelError("feature_size in preprocessor_config.json is not num_mel_bins in config.json")
    layer = plain_layer(
        width, encoder.encoder_attention_heads, encoder.encoder_ffn_dim, encoder.activation_function
    )
    tower = Tower(
        model_type="whisper",
        hidden_size=width,
        layers=(layer,) * encoder.encoder_layers,
        norm="layer",
        norm_eps=text.norm_eps,
        biases=LAYER_BIASES - {"key"} | {"first_convolution", "second_convolution", "final_norm"},
        parts=(
            matrix("fourier", 2 * _BINS, _FRAME, exact=True),
            matrix("mel", encoder.num_mel_bins, _BINS, exact=True),
            matrix("first_convolution", width, 3 * encoder.num_mel_bins, exact=True),
            matrix("second_convolution", width, 3 * width),
            TensorSpec("positions", (encoder.max_source_positions, width), "position_embedding"),
            TensorSpec("final_norm", (width,), "norm"),
        ),
    )
    return Hearing(
        tower=tower,
        names={part: f"encoder.{name}" for part, name in _NAMES.items()},
        most_patches=encoder.max_source_positions,
        most_tokens=text.memory_length,
    )


def _fourier() -> Rows:
    """The cosines and then the sines, each under a Hann window."""
    # Rounding hides the last-bit differences between maths libraries.
    cosines = np.array([round(math.cos(math.tau * n / _FRAME), 10) for n in range(_FRAME)])
    phases = np.outer(np.arange(_BINS), np.arange(_FRAME))
    waves = cosines[np.concatenate([phases, phases + _FRAME // 4]) % _FRAME]
    return np.asarray(waves * (1 - cosines) / 2, np.float32)


def _mel(bands: int) -> Rows:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    top = 15 + 27 * math.log(SAMPLE_RATE / 2000, 6.4)
    mels = (top * n / (bands + 1) for n in range(bands + 2))
    edges = np.array(
        [round(mel * 200 / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27), 6) for mel in mels]
    )
    low, middle, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.arange(_BINS) * (SAMPLE_RATE / _FRAME)
    heights = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return np.asarray(np.maximum(heights, 0) * 2 / (high - low), np.float32)
