"""Idefics3 and SmolVLM: a picture is a grid of tiles, and then one tile of the whole."""

from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from cism_core.api.errors import ModelError
from cism_core.files import convert
from cism_core.media.modality import Patches, Pausing, Rows, matrix, multiply
from cism_core.media.siglip import SIGLIP_NAMES, Siglip, SiglipConfig
from cism_core.media.vision import Colours, Layout, Pixels, Side, squares
from cism_core.models.architecture import Architecture
from cism_core.native.tower import TowerPass
from cism_core.text.picture_marks import PictureMarks

if TYPE_CHECKING:
    from PIL.Image import Image

_EDGE, _WHOLE, _FILLER = "<fake_token_around_image>", "<global-img>", "<image>"
_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_LANCZOS = 1


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Side


class _Processor(Colours, frozen=True, kw_only=True):
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    do_resize: bool = True
    do_image_splitting: bool = True
    do_convert_rgb: Literal[True] = True


class Idefics3(Siglip, frozen=True, kw_only=True):
    """Its connector joins each square of patches into one row, and projects that."""

    marks = PictureMarks(slot=_FILLER, filler=_FILLER, others=(_EDGE,))
    longest_edge: int | None  # that a picture is first resized to, larger or smaller
    splits: bool

    def lay_out(self, width: int, height: int, low_detail: bool) -> Layout:
        """Low detail leaves only the tile of the whole."""
        tile, sizes = self.tile_size, []
        if self.longest_edge:
            width, height = _scaled(width, height, self.longest_edge)
            width, height = (width, height + height % 2) if width >= height else (width + width % 2, height)
            width, height = max(width, 1), max(height, 1)
            sizes.append((width, height))
        width, height = _scaled(width, height, -(-max(width, height) // tile) * tile)
        columns, rows = max(1, -(-width // tile)), max(1, -(-height // tile))
        fillers = _FILLER * self.most_tokens
        whole = f"{_EDGE}{_WHOLE}{fillers}{_EDGE}"
        if low_detail or not self.splits or rows * columns == 1:
            return Layout(whole, [self.grid], [*sizes, (tile, tile)])
        lines = (
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{fillers}" for column in range(columns))
            for row in range(rows)
        )
        sizes += [(columns * tile, rows * tile), (tile, tile)]
        return Layout("\n".join([*lines, "", whole]), [self.grid] * (rows * columns + 1), sizes)

    def tiles(self, image: "Image", layout: Layout) -> list[Pixels]:
        """The grid's tiles, row by row, and then the whole."""
        image, size = self.resized(image, layout.sizes[:-1]), self.tile_size
        whole = np.asarray(self.resized(image, layout.sizes[-1:]))
        if len(layout.grids) == 1:
            return [whole]
        corners = ((x, y) for y in range(0, image.height, size) for x in range(0, image.width, size))
        return [*(np.asarray(image.crop((x, y, x + size, y + size))) for x, y in corners), whole]

    def connect(self, run: TowerPass, patches: Patches) -> Pausing[Rows]:
        """The final norm, a pixel shuffle, and a projection."""
        joined = squares(run.normalise("final_norm", patches.rows, True), patches.columns, self.square)
        return (yield from multiply(run, "connector", joined.reshape(len(joined), -1)))


def describe_idefics3(config: dict[str, Any], settings: dict[str, Any], text: Architecture) -> Idefics3:
    """Reads config.json and the image processor's settings."""
    vision = convert(_DEFAULTS | config["vision_config"], SiglipConfig, "vision_config")
    processor = convert({"resample": _LANCZOS} | settings, _Processor, "preprocessor_config.json")
    if processor.max_image_size.longest_edge != vision.image_size:
        raise ModelError("max_image_size in preprocessor_config.json is not the image_size of its tower")
    square = convert(config.get("scale_factor", 2), Side, "scale_factor in config.json")
    return Idefics3(
        tower=vision.tower(square, matrix("connector", text.hidden_size, vision.hidden_size * square**2)),
        names={part: f"vision_model.{name}" for part, name in SIGLIP_NAMES.items()}
        | {"connector": "connector.modality_projection.proj"},
        most_patches=vision.side**2,
        most_tokens=(vision.side // square) ** 2,
        colours=processor,
        patch_size=vision.patch_size,
        tile_size=vision.image_size,
        square=square,
        longest_edge=processor.size.longest_edge if processor.do_resize else None,
        splits=processor.do_image_splitting,
    )


def _scaled(width: int, height: int, longest: int) -> tuple[int, int]:
    """The size with that longest edge. The other is rounded down, just as transformers does it."""
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)
