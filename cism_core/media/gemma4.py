"""Gemma 4: a picture keeps its shape, and is scaled to fill a budget of tokens."""

import math
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np

from cism_core.api.errors import ModelError
from cism_core.files import convert
from cism_core.media.modality import Computed, Files, Patches, Pausing, Rows, matrix, multiply
from cism_core.media.vision import (
    Colours,
    Depth,
    Layout,
    Pixels,
    Side,
    Vision,
    axial_rope,
    pooled,
    rope_theta,
)
from cism_core.models.architecture import Architecture
from cism_core.models.config import HeadSize, Positive, Size, activation_named
from cism_core.models.layers import Layer, Mlp, TwoWayAttention
from cism_core.models.tensors import Tensor, TensorSpec
from cism_core.models.tower import Tower
from cism_core.native.tower import TowerPass
from cism_core.text.picture_marks import PictureMarks

_START, _FILLER, _END = "<|image>", "<|image|>", "<image|>"
_FEWEST_TOKENS = 70
_LAYER = "vision_tower.encoder.layers.{}"
_NAMES = {
    "patch": "vision_tower.patch_embedder.input_proj",
    "attention_norm": f"{_LAYER}.input_layernorm",
    "query": f"{_LAYER}.self_attn.q_proj.linear",
    "key": f"{_LAYER}.self_attn.k_proj.linear",
    "value": f"{_LAYER}.self_attn.v_proj.linear",
    "query_norm": f"{_LAYER}.self_attn.q_norm",
    "key_norm": f"{_LAYER}.self_attn.k_norm",
    "output": f"{_LAYER}.self_attn.o_proj.linear",
    "output_norm": f"{_LAYER}.post_attention_layernorm",
    "mlp_norm": f"{_LAYER}.pre_feedforward_layernorm",
    "gate": f"{_LAYER}.mlp.gate_proj.linear",
    "up": f"{_LAYER}.mlp.up_proj.linear",
    "down": f"{_LAYER}.mlp.down_proj.linear",
    "down_norm": f"{_LAYER}.post_feedforward_layernorm",
    "connector": "embed_vision.embedding_projection",
}
_ROTATED = ("query", "key", "query_norm", "key_norm")
_SAME_INPUT = {"key": "query", "value": "query", "gate": "up"}
_LARGEST = float(np.finfo(np.float32).max)


class _Config(msgspec.Struct):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 16
    num_attention_heads: HeadSize = 12
    num_key_value_heads: HeadSize = 12
    head_dim: HeadSize = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_parameters: dict[str, Any] | None = None
    pooling_kernel_size: Side = 3
    patch_size: Side = 16
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False


class _Processor(Colours, frozen=True, kw_only=True):
    do_resize: Literal[True] = True
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class Gemma4(Vision, frozen=True, kw_only=True):
    """Its tower is built as its text layers are. The connector averages, norms and projects."""

    marks = PictureMarks(slot=_FILLER, filler=_FILLER, others=(_START, _END))
    config: _Config

    def lay_out(self, width: int, height: int, low_detail: bool) -> Layout:
        """The largest grid of the picture's shape that is within the budget."""
        tokens = _FEWEST_TOKENS if low_detail else self.most_tokens
        step = self.config.pooling_kernel_size * self.patch_size
        factor = math.sqrt(tokens * step**2 / (width * height))
        columns, rows = math.floor(factor * width / step), math.floor(factor * height / step)
        if not rows:
            rows, columns = 1, min(width // height, tokens)
        elif not columns:
            rows, columns = min(height // width, tokens), 1
        text = f"{_START}{_FILLER * (rows * columns)}{_END}"
        return Layout(text, [(rows, columns)], [(columns * step, rows * step)])

    def tensor(self, spec: TensorSpec, files: Files) -> Tensor:
        """Most are stored as they are read."""
        if spec.part.endswith("_limits"):
            return Computed(spec.shape, partial(_limits, spec, files))
        if spec.part in ("x_positions", "y_positions"):
            name, shape = "vision_tower.patch_embedder.position_embedding_table", spec.shape
            whole = (self.config.position_embedding_size, shape[1])
            table = files.part(name, whole, place=(spec.part == "y_positions", 2))
            return Computed(shape, partial(table.read, 0, shape[0]))
        if spec.part == "connector_norm":
            return Computed(spec.shape, lambda: np.ones(spec.shape, np.float32))
        if spec.part == "standard":
            rows = [files.part(f"vision_tower.std_{name}", spec.shape[1:]) for name in ("bias", "scale")]
            return Computed(spec.shape, lambda: np.stack([row.read() for row in rows]))
        stored = super().tensor(spec, files)
        if spec.part in _ROTATED:
            return Computed(spec.shape, partial(_paired_by_halves, stored, self.config.head_dim))
        return stored

    def embed(self, run: TowerPass, inputs: Pixels) -> Pausing[Patches]:
        """Each patch's projection, plus the embeddings of its column and its row."""
        patches = 2 * (self.patches(inputs).transpose(0, 1, 3, 4, 2) - np.float32(0.5))
        rows = yield from multiply(run, "patch", patches.reshape(-1, 3 * self.patch_size**2))
        embedded = Patches(rows, patches.shape[1])
        y, x = map(np.ascontiguousarray, embedded.coordinates().T)
        rows += run.read_rows("x_positions", x) + run.read_rows("y_positions", y)
        return embedded

    def connect(self, run: TowerPass, patches: Patches) -> Pausing[Rows]:
        """No norm follows its last layer."""
        rows = pooled(patches.rows, patches.columns, self.config.pooling_kernel_size)
        rows *= np.float32(math.sqrt(self.config.hidden_size))
        if self.config.standardize:
            bias, scale = run.read_rows("standard", np.arange(2, dtype=np.int32))
            rows = (rows - bias) * scale
        return (yield from multiply(run, "connector", run.normalise("connector_norm", rows, False)))


def describe_gemma4(config: dict[str, Any], settings: dict[str, Any], text: Architecture) -> Gemma4:
    """Reads config.json and the image processor's settings."""
    vision = convert(config["vision_config"], _Config, "vision_config")
    processor = convert({"do_normalize": False} | settings, _Processor, "preprocessor_config.json")
    width, longest = vision.hidden_size, processor.max_soft_tokens * vision.pooling_kernel_size
    if vision.num_attention_heads % vision.num_key_value_heads or longest > vision.position_embedding_size:
        raise ModelError("the heads or the positions of its vision_config do not fit together")
    attention = TwoWayAttention(
        heads=vision.num_attention_heads,
        kv_heads=vision.num_key_value_heads,
        head_size=vision.head_dim,
        scale=1.0,
        rope=axial_rope(vision.head_dim, rope_theta(vision.rope_parameters, 100.0), (2, 1)),
        head_norms=True,
        value_norm=True,
        output_norm=True,
    )
    activation = activation_named(vision.hidden_activation)
    layer = Layer(attention, Mlp(size=vision.intermediate_size, activation=activation, output_norm=True))
    tower = Tower(
        model_type="gemma4_vision",
        hidden_size=width,
        layers=(layer,) * vision.num_hidden_layers,
        norm_eps=vision.rms_norm_eps,
        clamped=vision.use_clipped_linears,
        parts=(
            matrix("patch", width, 3 * vision.patch_size**2, exact=True),
            TensorSpec("x_positions", (longest, width), "position_embedding"),
            TensorSpec("y_positions", (longest, width), "position_embedding"),
            *([TensorSpec("standard", (2, width), "position_embedding")] if vision.standardize else []),
            TensorSpec("connector_norm", (width,), "norm"),
            matrix("connector", text.hidden_size, width),
        ),
    )
    return Gemma4(
        tower=tower,
        names=_NAMES,
        most_patches=longest * vision.pooling_kernel_size,
        most_tokens=processor.max_soft_tokens,
        colours=processor,
        patch_size=vision.patch_size,
        config=vision,
    )


def _paired_by_halves(stored: Tensor, head_size: int) -> Rows:
    """Reorders each head's channels. Its rope pairs them within each half, and ours across the halves."""
    quarters = stored.read().reshape(-1, 4, head_size // 4, *stored.shape[1:])
    return quarters[:, [0, 2, 1, 3]].reshape(stored.shape)


def _limits(spec: TensorSpec, files: Files) -> Rows:
    def read(part: str) -> list[float]:
        module = _NAMES[part].format(spec.layer).removesuffix(".linear")
        return [
            files.number(f"{module}.{side}_{end}") for side in ("input", "output") for end in ("min", "max")
        ]

    part = spec.part.removesuffix("_limits")
    limits = read(part)
    if limits[:2] != read(_SAME_INPUT.get(part, part))[:2]:
        raise ModelError(f"its tower clips one input in two ways, in layer {spec.layer}")
    return np.clip(limits, -_LARGEST, _LARGEST).astype(np.float32)
