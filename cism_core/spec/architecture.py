"""The description that drives the one forward pass, and the weights that go with it."""

from typing import Literal, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray


class Rope(msgspec.Struct, frozen=True):
    """Rotates channel i of a head with channel i + len(frequencies). Later channels pass unchanged."""

    frequencies: tuple[float, ...]  # radians a position, with any scaling applied
    magnitude: float = 1.0  # multiplies cosine and sine


class Layer(msgspec.Struct, frozen=True):
    """What may differ from one layer to the next."""

    rope: Rope | None
    window: int | None = None  # a query sees this many positions, its own included


class Architecture(msgspec.Struct, frozen=True, kw_only=True):
    model_type: str
    vocab_size: int
    max_context: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float
    activation: Literal["silu", "gelu_tanh"] = "silu"
    attention_scale: float  # multiplies query . key
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what attention and the MLP add to the stream
    logit_scale: float = 1.0  # multiplies the logits


class Tensor(Protocol):
    """A vector, or a matrix of shape (outputs, inputs), that is read a slice at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Rows `start` to `stop`: C-contiguous and finite, or a `ModelError`."""


# Tensors go by these names. The forward pass skips a part whose tensor, marked ?, is absent.
#
#   embedding, position_embedding?, final_norm, head? (absent when tied to the embedding)
#   and for layer n, after "n.":
#     attention_norm, query, key, value, query_norm?, key_norm?, output, output_norm?,
#     mlp_norm, gate?, up, down, down_norm?
#
# Any norm, and any matrix of a layer, may have a bias: its name and ".bias". A norm's weight is the
# plain multiplier. `query_norm` and `key_norm` act on each head, before the rotation. `output_norm`
# and `down_norm` act on a branch before it joins the stream.
Tensors = dict[str, Tensor]
