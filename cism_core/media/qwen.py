"""Qwen3-VL and Qwen3.5: a picture keeps its size and shape, and each square of patches is a token."""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from cism_core.api.errors import ModelError, PictureError
from cism_core.files import convert
from cism_core.media.modality import Patches, Pausing, Rows, matrix, multiply
from cism_core.media.vision import (
    LAYER_BIASES,
    Colours,
    Depth,
    Layout,
    Pixels,
    Side,
    Vision,
    axial_rope,
    plain_layer,
    rope_theta,
    squares,
)
from cism_core.models.architecture import Architecture
from cism_core.models.config import HeadSize, Size
from cism_core.models.tensors import TensorSpec
from cism_core.models.tower import Tower
from cism_core.native.tower import TowerPass
from cism_core.text.picture_marks import PictureMarks

# The published settings allow four times as many, whose attention would take a CPU a quarter of an hour.
MOST_TOKENS = 4096
_MOST_ASPECT = 200
_FILLER = "<|image_pad|>"
_CLIP_COLOURS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_NAMES = {
    "patch": "visual.patch_embed.proj",
    "positions": "visual.pos_embed",
    "attention_norm": "visual.blocks.{}.norm1",
    **dict.fromkeys(("query", "key", "value"), "visual.blocks.{}.attn.qkv"),
    "output": "visual.blocks.{}.attn.proj",
    "mlp_norm": "visual.blocks.{}.norm2",
    "up": "visual.blocks.{}.mlp.linear_fc1",
    "down": "visual.blocks.{}.mlp.linear_fc2",
}
_MERGER_NAMES = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}


class _Config(msgspec.Struct):
    depth: Depth = 27
    hidden_size: Size = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Size = 4304
    num_heads: HeadSize = 16
    in_channels: Literal[3] = 3
    patch_size: Side = 16
    spatial_merge_size: Annotated[int, msgspec.Meta(gt=0, le=8)] = 2
    temporal_patch_size: Annotated[int, msgspec.Meta(gt=0, le=8)] = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: dict[str, Any] | None = None


class _Area(msgspec.Struct, frozen=True):
    """Despite their names, these count a picture's pixels."""

    shortest_edge: Size = 56 * 56
    longest_edge: Size = 28 * 28 * 1280


class _Processor(Colours, frozen=True, kw_only=True):
    do_resize: Literal[True] = True
    size: _Area = _Area()
    min_pixels: Size | None = None
    max_pixels: Size | None = None


class Qwen(Vision, frozen=True, kw_only=True):
    """Its mergers are MLPs. Qwen3-VL has one after some of the layers too, for the first text layers."""

    marks = PictureMarks(slot=_FILLER, filler=_FILLER, opening="<|vision_start|>", closing="<|vision_end|>")
    config: _Config
    least_pixels: int
    most_pixels: int

    def lay_out(self, width: int, height: int, low_detail: bool) -> Layout:
        """The nearest whole grid, scaled if its area is out of bounds."""
        if max(width, height) > _MOST_ASPECT * min(width, height):
            raise PictureError(
                f"one side is over {_MOST_ASPECT} times the other, which the model cannot read"
            )
        step = self.config.spatial_merge_size * self.patch_size
        most = self.least_pixels if low_detail else self.most_pixels
        grid = [round(side / step) for side in (height, width)]
        if math.prod(grid) * step**2 > most:
            shrinking = math.sqrt(width * height / most)
            grid = [max(1, math.floor(side / shrinking / step)) for side in (height, width)]
        elif math.prod(grid) * step**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (width * height))
            grid = [math.ceil(side * growth / step) for side in (height, width)]
        rows, columns = grid
        return Layout(_FILLER * (rows * columns), [(rows, columns)], [(columns * step, rows * step)])

    def embed(self, run: TowerPass, inputs: Pixels) -> Pausing[Patches]:
        """A picture is a video of equal frames. The embeddings of places are stretched to its grid."""
        size, side = self.patch_size, math.isqrt(self.config.num_position_embeddings)
        height, columns = inputs.shape[0] // size, inputs.shape[1] // size
        table = run.read_rows("positions", np.arange(side**2, dtype=np.int32)).reshape(side, side, -1)
        places = _stretched(table, height)
        lines = []
        for line in range(height):
            patches = self.patches(inputs[line * size : (line + 1) * size])[0]
            frames = np.repeat(patches[:, :, None], self.config.temporal_patch_size, axis=2)
            rows = yield from multiply(run, "patch", frames.reshape(columns, -1))
            lines.append(rows + _stretched(places[line], columns))
        return Patches(np.concatenate(lines), columns)

    def connect(self, run: TowerPass, patches: Patches) -> Pausing[Rows]:
        """Each merger's rows, side by side. The last layer's norms before it joins, and the others after."""
        merged = []
        for number, rows in enumerate([run.normalise("merger0_norm", patches.rows, True), *patches.kept]):
            joined = squares(rows, patches.columns, self.config.spatial_merge_size)
            joined = joined.reshape(len(joined), -1)
            if number:
                joined = run.normalise(f"merger{number}_norm", joined, True)
            activated = yield from multiply(run, f"merger{number}_up", joined, "gelu")
            merged.append((yield from multiply(run, f"merger{number}_down", activated)))
        return np.concatenate(merged, axis=1)


def describe_qwen(config: dict[str, Any], settings: dict[str, Any], text: Architecture) -> Qwen:
    """Reads config.json and the image processor's settings."""
    vision = convert(config["vision_config"], _Config, "vision_config")
    processor = convert(_CLIP_COLOURS | settings, _Processor, "preprocessor_config.json")
    kept = vision.deepstack_visual_indexes[: text.added_rows]
    if list(kept) != sorted(set(kept) & set(range(vision.depth))):
        raise ModelError("deepstack_visual_indexes in config.json must be layers of its tower, in order")
    width, square = vision.hidden_size, vision.spatial_merge_size**2
    parts = [
        matrix("patch", width, 3 * vision.temporal_patch_size * vision.patch_size**2, exact=True),
        TensorSpec("positions", (vision.num_position_embeddings, width), "position_embedding"),
    ]
    names = dict(_NAMES)
    for number in range(1 + len(kept)):
        own = f"merger{number}_"
        parts.append(TensorSpec(own + "norm", (width * square if number else width,), "norm"))
        parts.append(matrix(own + "up", width * square, width * square))
        parts.append(matrix(own + "down", text.hidden_size, width * square))
        module = f"visual.deepstack_merger_list.{number - 1}" if number else "visual.merger"
        names |= {own + part: f"{module}.{name}" for part, name in _MERGER_NAMES.items()}
    rope = axial_rope(width // vision.num_heads, rope_theta(vision.rope_parameters, 10_000.0), (1, 2))
    layer = plain_layer(width, vision.num_heads, vision.intermediate_size, vision.hidden_act, rope=rope)
    token_pixels = square * vision.patch_size**2
    most_pixels = min(processor.max_pixels or processor.size.longest_edge, MOST_TOKENS * token_pixels)
    tower = Tower(
        model_type="qwen3_vl_vision",
        hidden_size=width,
        layers=(layer,) * vision.depth,
        norm="layer",
        norm_eps=1e-6,
        biases=LAYER_BIASES | {spec.part for spec in parts} - {"positions"},
        parts=tuple(parts),
    )
    return Qwen(
        tower=tower,
        names=names,
        most_patches=most_pixels // vision.patch_size**2,
        most_tokens=most_pixels // token_pixels,
        kept_layers=kept,
        colours=processor,
        patch_size=vision.patch_size,
        config=vision,
        least_pixels=min(processor.min_pixels or processor.size.shortest_edge, most_pixels),
        most_pixels=most_pixels,
    )


def _stretched(table: Rows, count: int) -> Rows:
    """Interpolates the first axis linearly to `count` entries, keeping both ends."""
    places = np.arange(count, dtype=np.float32) * np.float32(len(table) - 1) / np.float32(max(count - 1, 1))
    below = places.astype(np.int32)
    share = (places - below.astype(np.float32)).reshape(-1, *[1] * (table.ndim - 1))
    mixed: Rows = table[below] * (1 - share) + table[np.minimum(below + 1, len(table) - 1)] * share
    return mixed
