"""The description that drives the one forward pass."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Literal

import msgspec
from msgspec.structs import replace

from cism_core.api.chunks import BLOCK_SIZE
from cism_core.models.layers import (
    Attention,
    KvShape,
    Layer,
    StateShape,
    Sublayer,
    TwoWayAttention,
)
from cism_core.models.state_layout import state_bytes
from cism_core.models.tensors import TensorSpec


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
    token_types: int = 0  # the rows of the type embedding, which tells the two texts of a pair apart
    has_head: bool = True  # without one, it gives hidden states and no logits
    tied_head: bool = False  # the embedding serves as the head
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each output as it is added to the residual
    logit_scale: float = 1.0  # multiplies the logits
    # If not 0, the embedding and the head have this many columns. One matrix widens an embedding to the
    # residual, and its transpose narrows the residual for the head.
    embedding_size: int = 0
    logit_cap: float | None = None  # each logit x becomes cap * tanh(x / cap)
    added_rows: int = (
        0  # a picture's token brings so many more rows, one to add after each of the first layers
    )
    picture_token: int = 0  # whose row of the table a picture's token takes

    def sublayers(self) -> Iterator[tuple[int, Sublayer]]:
        """Each sublayer in the order that they run, with the number of its layer."""
        for number, layer in enumerate(self.layers):
            for sublayer in layer.sublayers:
                yield number, sublayer

    def matrices_by_sublayer(self) -> list[list[str]]:
        """The names of each sublayer's matrices."""
        return [
            [replace(spec, layer=layer).name for spec in kind.tensors(self.hidden_size) if spec.input]
            for layer, kind in self.sublayers()
        ]

    @property
    def kv_depth(self) -> int:
        """How many sublayers it takes to store all that later tokens read. Only readouts need the rest."""
        return max(depth for depth, (_, kind) in enumerate(self.sublayers(), 1) if kind.cache or kind.states)

    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor by name, in the order of use; the embeddings, which give only rows, come last."""
        weights = []
        if self.embedding_size:
            shape = (self.hidden_size, self.embedding_size)
            weights.append(TensorSpec("widening", shape, "projection", "narrow_embedded"))
        if self.table:
            shape = (self.table.shape[1], self.hidden_size)
            weights.append(TensorSpec("per_layer_projection", shape, "projection", "embedded"))
            weights.append(TensorSpec("per_layer_norm", (self.per_layer_size,), "norm"))
        weights += [
            replace(spec, layer=number, input=spec.input and f"{number}.{spec.input}")
            for number, layer in enumerate(self.layers)
            for spec in layer.tensors(self.hidden_size)
        ]
        weights.append(TensorSpec("final_norm", (self.hidden_size,), "norm"))
        if self.embedding_size:
            shape = (self.embedding_size, self.hidden_size)
            weights.append(TensorSpec("narrowing", shape, "projection", "final"))
        if self.has_head:
            weights.append(self.head)
        if not self.tied_head:
            weights.append(TensorSpec("embedding", self.head.shape, "embedding", "token"))
        if self.learned_positions:
            shape = (self.first_position + self.max_context, self.hidden_size)
            weights.append(TensorSpec("position_embedding", shape, "position_embedding"))
        if self.token_types:
            shape = (self.token_types, self.hidden_size)
            weights.append(TensorSpec("type_embedding", shape, "position_embedding"))
        if isinstance(first := self.layers[0].mixer, Attention) and first.buckets:  # all the layers share it
            weights.append(
                TensorSpec("position_bias", ((max(first.buckets) + 1) * first.heads,), "parameter")
            )
        if self.table:
            weights.append(self.table)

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
        return TensorSpec(
            part, (self.vocab_size, self.embedding_size or self.hidden_size), "head", "head_input"
        )

    @property
    def per_layer_size(self) -> int:
        """The channels of a token's embedding for each layer; or 0."""
        per_layer_input = self.layers[0].per_layer_input
        return per_layer_input.size if per_layer_input else 0

    @property
    def table(self) -> TensorSpec | None:
        """The table of per-layer embeddings. Each is mixed with a projection of the token's main one."""
        shape = (self.vocab_size, len(self.layers) * self.per_layer_size)
        return TensorSpec("per_layer_table", shape, "table") if self.per_layer_size else None

    @property
    def parameters(self) -> int:
        """How many numbers its weights hold."""
        return sum(math.prod(spec.shape) for spec in self.tensors().values())

    @property
    def writes_text(self) -> bool:
        """Whether it continues a text, as an embedder or a model that transcribes does not."""
        return self.has_head and not self.memory_length

    @property
    def is_encoder(self) -> bool:
        """Whether its attention looks both ways."""
        return isinstance(self.layers[0].mixer, TwoWayAttention)

    @property
    def row_size(self) -> int:
        """The floats that a tower gives for each token."""
        return self.hidden_size * (1 + self.added_rows)

    @property
    def sees_whole_pictures(self) -> bool:
        """Whether any layer lets a picture's tokens see each other, so that they share a step."""
        return any(isinstance(kind, Attention) and kind.sees_whole_pictures for _, kind in self.sublayers())

    @property
    def changes_scores(self) -> bool:
        """Whether attention caps its scores or adds to them, which the tiles for 8-bit keys cannot."""
        kinds = (kind for _, kind in self.sublayers() if isinstance(kind, Attention))
        return any(kind.score_cap or kind.buckets for kind in kinds)

    @property
    def memory_length(self) -> int:
        """The positions before the text, which hold what cross-attention reads: whole blocks, or none."""
        cross = self.layers[0].cross_attention
        return -(-cross.length // BLOCK_SIZE) * BLOCK_SIZE if cross else 0

    @property
    def caches(self) -> list[KvShape]:
        """What the layers keep of a sequence, in their order. An encoder's all take turns in one."""
        caches = [sublayer.cache for _, sublayer in self.sublayers() if sublayer.cache]
        return caches[:1] if self.is_encoder else caches

    @property
    def states(self) -> list[StateShape]:
        """What the recurrent layers keep of a sequence, in their order."""
        return [state for _, sublayer in self.sublayers() for state in sublayer.states]

    @property
    def state_bytes(self) -> int:
        """The size of those states, at any precision and length."""
        return state_bytes(self.states)

    @property
    def multiplications_per_token(self) -> int:
        """What a token at position 0 costs in all the layers."""
        return sum(sublayer.multiplications_per_token(self.hidden_size) for _, sublayer in self.sublayers())

    @property
    def multiplications_per_prompt_token(self) -> int:
        """What a token without a readout costs. It stops at `kv_depth`."""
        sublayers = islice(self.sublayers(), self.kv_depth)
        return sum(sublayer.multiplications_per_token(self.hidden_size) for _, sublayer in sublayers)

    @property
    def readout_cost(self) -> float:
        """How many times as much a token costs whose logits are wanted."""
        head = math.prod(self.head.shape) if self.has_head else 0
        return (self.multiplications_per_token + head) / self.multiplications_per_prompt_token

    @property
    def multiplications_per_position(self) -> int:
        """What each earlier position adds to a token's cost, at most."""
        return sum(sublayer.multiplications_per_position for _, sublayer in self.sublayers())

    def weights_read(self, most_rows: int) -> list[float]:
        """The weights that a step of 1 to `most_rows` rows is expected to read, relative to one row's."""
        one_row = self.multiplications_per_token + math.prod(self.head.shape)
        kinds = Counter(layer.feed_forward for layer in self.layers).items()
        return [
            1 + sum(count * kind.further_weights(self.hidden_size, rows) for kind, count in kinds) / one_row
            for rows in range(1, most_rows + 1)
        ]
