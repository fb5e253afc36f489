"""SigLIP's tower, which Idefics3, SmolVLM and Gemma 3 share. It reads square tiles of one size."""

from typing import Literal

import msgspec
import numpy as np

from cism_core.api.errors import ModelError
from cism_core.media.modality import Patches, Pausing, matrix, multiply
from cism_core.media.vision import LAYER_BIASES, Depth, Pixels, Side, Vision, plain_layer
from cism_core.models.config import HeadSize, Positive, Size
from cism_core.models.tensors import TensorSpec
from cism_core.models.tower import Tower
from cism_core.native.tower import TowerPass

SIGLIP_NAMES = {
    "patch": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding",
    "attention_norm": "encoder.layers.{}.layer_norm1",
    "query": "encoder.layers.{}.self_attn.q_proj",
    "key": "encoder.layers.{}.self_attn.k_proj",
    "value": "encoder.layers.{}.self_attn.v_proj",
    "output": "encoder.layers.{}.self_attn.out_proj",
    "mlp_norm": "encoder.layers.{}.layer_norm2",
    "up": "encoder.layers.{}.mlp.fc1",
    "down": "encoder.layers.{}.mlp.fc2",
    "final_norm": "post_layernorm",
}


class SiglipConfig(msgspec.Struct, frozen=True):
    """A `vision_config`, with SigLIP's defaults."""

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: HeadSize = 12
    num_channels: Literal[3] = 3
    image_size: Side = 224
    patch_size: Side = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def side(self) -> int:
        """The patches along each edge of a tile."""
        return self.image_size // self.patch_size

    def tower(self, square: int, *connector: TensorSpec) -> Tower:
        """The tower, with these parts after it. Each token will stand for `square` by `square` patches."""
        if not square or not self.side or self.side % square:
            raise ModelError("the patches of its vision_config do not divide evenly into tokens")
        width = self.hidden_size
        layer = plain_layer(width, self.num_attention_heads, self.intermediate_size, self.hidden_act)
        return Tower(
            model_type="siglip",
            hidden_size=width,
            layers=(layer,) * self.num_hidden_layers,
            norm="layer",
            norm_eps=self.layer_norm_eps,
            biases=LAYER_BIASES | {"patch", "final_norm"},
            parts=(
                matrix("patch", width, 3 * self.patch_size**2, exact=True),
                TensorSpec("positions", (self.side**2, width), "position_embedding"),
                TensorSpec("final_norm", (width,), "norm"),
                *connector,
            ),
        )


class Siglip(Vision, frozen=True, kw_only=True):
    """The start that the families on this tower share."""

    tile_size: int
    square: int  # a token stands for this many patches each way

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and the columns of a tile's tokens."""
        side = self.tile_size // self.patch_size // self.square
        return side, side

    def embed(self, run: TowerPass, inputs: Pixels) -> Pausing[Patches]:
        """Each patch's projection, plus the embedding of its place."""
        patches = self.patches(inputs)
        rows = yield from multiply(run, "patch", patches.reshape(self.most_patches, -1))
        rows += run.read_rows("positions", np.arange(len(rows), dtype=np.int32))
        return Patches(rows, patches.shape[1])
