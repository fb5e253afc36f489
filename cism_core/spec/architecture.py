"""The description that drives the one forward pass."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from cism_core.spec.layers import Activation, KvShape, Layer, Sublayer, TwoWayAttention
from cism_core.spec.tensors import TensorSpec


class Architecture(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides a model's maths, apart from the values of its weights."""

    model_type: str
    vocab_size: int
    max_context: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float
    biases: frozenset[str] = frozenset()  # the norms and projections that add one, by part
    learned_positions: bool = False  # a position has an embedding, which is added to the token's
    first_position: int = 0  # the row of those embeddings that position 0 takes
    token_types: int = 0  # so does each of this many types, which tell the two texts of a pair apart
    has_head: bool = True  # without one, it gives hidden states and no logits
    tied_head: bool = False  # the embedding serves as the head
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each branch as it is added to the stream
    logit_scale: float = 1.0  # multiplies the logits

    def sublayers(self) -> Iterator[tuple[int, Sublayer]]:
        """Each mixer and feed-forward in the order that they run, with the number of its layer."""
        for number, layer in enumerate(self.layers):
            yield number, layer.mixer
            yield number, layer.feed_forward

    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor by name, in the order of use; the embeddings, which give only rows, come last."""
        weights = [
            replace(spec, layer=number, site=spec.site and f"{number}.{spec.site}")
            for number, sublayer in self.sublayers()
            for spec in sublayer.tensors(self.hidden_size)
        ]
        weights.append(TensorSpec("final_norm", (self.hidden_size,), "norm"))
        if self.has_head:
            weights.append(self.head)
        if not self.tied_head:
            weights.append(TensorSpec("embedding", self.head.shape, "embedding"))
        if self.learned_positions:
            shape = (self.first_position + self.max_context, self.hidden_size)
            weights.append(TensorSpec("position_embedding", shape, "position_embedding"))
        if self.token_types:
            shape = (self.token_types, self.hidden_size)
            weights.append(TensorSpec("type_embedding", shape, "position_embedding"))

        specs = []
        for weight in weights:
            specs.append(weight)
            if weight.part in self.biases:
                specs.append(TensorSpec(weight.part, weight.shape[:1], "bias", layer=weight.layer))
        return {spec.name: spec for spec in specs}

    @property
    def head(self) -> TensorSpec:
        """The matrix that gives the logits."""
        part = "embedding" if self.tied_head else "head"
        return TensorSpec(part, (self.vocab_size, self.hidden_size), "head", "head_input")

    @property
    def is_encoder(self) -> bool:
        """Whether its attention looks both ways."""
        return isinstance(self.layers[0].mixer, TwoWayAttention)

    @property
    def caches(self) -> list[KvShape]:
        """What the layers keep of a sequence, in their order. An encoder's all take turns in one."""
        caches = [sublayer.cache for _, sublayer in self.sublayers() if sublayer.cache]
        return caches[:1] if self.is_encoder else caches

    @property
    def multiplications_per_token(self) -> int:
        """What a token at position 0 costs in all the layers."""
        return sum(sublayer.multiplications_per_token(self.hidden_size) for _, sublayer in self.sublayers())

    @property
    def multiplications_per_position(self) -> int:
        """What each earlier position adds to that, at most."""
        return sum(sublayer.multiplications_per_position for _, sublayer in self.sublayers())

    # A summary for people. Code that runs a model asks each layer.

    @property
    def heads(self) -> int:
        """The first layer's query heads."""
        return self.layers[0].mixer.heads

    @property
    def kv_heads(self) -> int:
        """The first layer's heads of keys and values."""
        return self.layers[0].mixer.kv_heads

    @property
    def head_size(self) -> int:
        """The channels in each of the first layer's heads."""
        return self.layers[0].mixer.head_size

    @property
    def attention_scale(self) -> float:
        """What multiplies query . key in the first layer."""
        return self.layers[0].mixer.scale

    @property
    def mlp_size(self) -> int:
        """The inner width of the first layer's MLP."""
        return self.layers[0].feed_forward.size

    @property
    def activation(self) -> Activation:
        """The activation of the first layer's MLP."""
        return self.layers[0].feed_forward.activation
