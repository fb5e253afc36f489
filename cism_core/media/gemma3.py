"""Gemma 3: a picture is squeezed into one square tile."""

import math
from typing import Any, Literal

from cism_core.files import convert
from cism_core.media.modality import Files, Patches, Pausing, Rows, matrix, multiply
from cism_core.media.siglip import SIGLIP_NAMES, Siglip, SiglipConfig
from cism_core.media.vision import Colours, Layout, pooled
from cism_core.models.architecture import Architecture
from cism_core.models.config import TwoWayTokens
from cism_core.models.tensors import Tensor, TensorSpec
from cism_core.native.tower import TowerPass
from cism_core.text.picture_marks import PictureMarks

_START, _FILLER, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
_BILINEAR = 2


class _Processor(Colours, frozen=True, kw_only=True):
    do_resize: Literal[True] = True


class Gemma3(Siglip, frozen=True, kw_only=True):
    """Its connector averages each square of patches, and norms and projects that."""

    marks = PictureMarks(slot=_START, filler=_FILLER, others=(_END,))

    def lay_out(self, width: int, height: int, low_detail: bool) -> Layout:
        """Every picture has the same."""
        text = f"\n\n{_START}{_FILLER * self.most_tokens}{_END}\n\n"
        return Layout(text, [self.grid], [(self.tile_size, self.tile_size)])

    def tensor(self, spec: TensorSpec, files: Files) -> Tensor:
        """The connector's two are stored in ways of their own."""
        if spec.part == "connector":
            return files.part("multi_modal_projector.mm_input_projection_weight", spec.shape, transposed=True)
        if spec.part == "connector_norm":
            return files.part("multi_modal_projector.mm_soft_emb_norm.weight", spec.shape, offset=1)
        return super().tensor(spec, files)

    def connect(self, run: TowerPass, patches: Patches) -> Pausing[Rows]:
        """The final norm, and then the connector."""
        means = pooled(run.normalise("final_norm", patches.rows, True), patches.columns, self.square)
        return (yield from multiply(run, "connector", run.normalise("connector_norm", means, False)))


def describe_gemma3(config: dict[str, Any], settings: dict[str, Any], text: Architecture) -> Gemma3:
    """Reads config.json and the image processor's settings."""
    vision = convert(config["vision_config"], SiglipConfig, "vision_config")
    side = math.isqrt(convert(config.get("mm_tokens_per_image", 256), TwoWayTokens, "mm_tokens_per_image"))
    square = vision.side // side
    return Gemma3(
        tower=vision.tower(
            square,
            TensorSpec("connector_norm", (vision.hidden_size,), "norm"),
            matrix("connector", text.hidden_size, vision.hidden_size),
        ),
        names={part: f"vision_tower.{name}" for part, name in SIGLIP_NAMES.items()},
        most_patches=vision.side**2,
        most_tokens=(vision.side // square) ** 2,
        colours=convert({"resample": _BILINEAR} | settings, _Processor, "preprocessor_config.json"),
        patch_size=vision.patch_size,
        tile_size=vision.image_size,
        square=square,
    )
