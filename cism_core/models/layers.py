"""The kinds of layer. A layer is a mixer, which looks across positions, and then a feed-forward.

Each kind declares its tensors in their order of use, what it caches, and its cost. Loading, packing,
calibration, memory and pacing all follow from that. Its arithmetic is a module of `native/layers/`.
"""

import math
from collections.abc import Iterator
from typing import Literal

import msgspec

from cism_core.models.tensors import TensorSpec

Activation = Literal["silu", "gelu_tanh", "gelu"]


class Rope(msgspec.Struct, frozen=True, repr_omit_defaults=True):
    """Rotates channel i of a head with channel i + len(frequencies). Later channels pass unchanged."""

    frequencies: tuple[float, ...]  # radians a position, with any scaling applied
    magnitude: float = 1.0  # multiplies cosine and sine
    # If given, the coordinate that each frequency follows: 0 is a token's time, 1 its row and 2 its column.
    # In text the three are equal, and a picture advances them by only its longer side.
    axes: tuple[int, ...] = ()


class QueryGrowth(msgspec.Struct, frozen=True):
    """Sharpens attention in long contexts: multiplies a query by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


class KvShape(msgspec.Struct, frozen=True):
    """What a layer caches of each token: a key and a value for each of `heads`."""

    heads: int
    head_size: int
    window: int | None  # only this many of the latest positions are read again


class StateShape(msgspec.Struct, frozen=True):
    """A matrix of floats that a layer keeps of a whole sequence. Each channel advances by itself."""

    rows: int
    channels: int


class Sublayer(msgspec.Struct, frozen=True, kw_only=True):
    """A mixer or a feed-forward. It reads the normed residual stream, and adds its output to it."""

    output_norm: bool = False  # the output is normed before it is added
    # Its normed input replaces the residual, so its norm is the post-norm of the sublayer before it.
    norm_replaces_residual: bool = False
    post_norm: bool = False  # it reads the residual as it is, and norms it once the output has been added

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        """Its tensors in their order of use, without their biases."""
        raise NotImplementedError

    @property
    def cache(self) -> KvShape | None:
        """What it keeps of each token from one step to the next."""
        return None

    @property
    def states(self) -> tuple[StateShape, ...]:
        """What it keeps of a sequence that does not grow with its length."""
        return ()

    def multiplications_per_token(self, hidden_size: int) -> int:
        """What a token costs at position 0."""
        return sum(math.prod(spec.shape) for spec in self.tensors(hidden_size) if spec.role == "projection")

    def further_weights(self, hidden_size: int, rows: int) -> float:
        """How many more weights a step of that many rows is expected to read than a step of one."""
        return 0

    @property
    def multiplications_per_position(self) -> int:
        """What each earlier position adds to a token's cost, at most."""
        return 0


class Attention(Sublayer, frozen=True, kw_only=True):
    """Causal attention, in which groups of query heads share a key and a value."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # multiplies query . key
    rope: Rope | None = None
    window: int | None = None  # a query sees this many positions, its own included
    head_norms: bool = False  # each head's query and key are normed, before the rotation
    # A sigmoid scales what was attended to: one for each head, or one for each channel. Those of the channels
    # come from the query matrix, in which each head's rows are followed by as many for its gates.
    gates: Literal["none", "heads", "channels"] = "none"
    value_norm: bool = False  # each head's value is normed, with no weight
    query_growth: QueryGrowth | None = None
    kv_source: int | None = None  # the earlier layer whose keys and values it reads, if it makes none
    score_cap: float | None = None  # each score x becomes cap * tanh(x / cap)
    # If given, a score gains a learned bias: that of its head, and of the bucket for its key's offset from
    # its query. This lists the buckets of offsets -n to n, and further ones take the nearest.
    buckets: tuple[int, ...] = ()
    sees_whole_pictures: bool = False  # a picture's token sees the later tokens of that picture too

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        """Its tensors in their order of use, without their biases."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield TensorSpec("attention_norm", (hidden_size,), "norm")
        query_rows = 2 * queries if self.gates == "channels" else queries
        yield TensorSpec("query", (query_rows, hidden_size), "projection", "attention_input")
        if self.kv_source is None:
            yield TensorSpec("key", (keys, hidden_size), "projection", "attention_input")
            yield TensorSpec("value", (keys, hidden_size), "projection", "attention_input")
        if self.gates == "heads":
            shape = (self.heads, hidden_size)
            yield TensorSpec("head_gates", shape, "projection", "attention_input")
        if self.head_norms:
            yield TensorSpec("query_norm", (self.head_size,), "norm")
        if self.head_norms and self.kv_source is None:
            yield TensorSpec("key_norm", (self.head_size,), "norm")
        yield TensorSpec("output", (hidden_size, queries), "projection", "attended")
        if self.output_norm:
            yield TensorSpec("output_norm", (hidden_size,), "norm")

    @property
    def cache(self) -> KvShape | None:
        """The keys and values of the positions so far, unless they are another layer's."""
        return KvShape(self.kv_heads, self.head_size, self.window) if self.kv_source is None else None

    @property
    def multiplications_per_position(self) -> int:
        """Each head scores the position's key, and weighs its value."""
        return 2 * self.heads * self.head_size


class TwoWayAttention(Attention, frozen=True, kw_only=True):
    """An encoder's attention. A query sees later positions too, and its window reaches both ways.

    So a sequence is computed whole, and nothing of it is read again.
    """

    @property
    def cache(self) -> KvShape:
        """The keys and values of the whole sequence, for as long as this layer runs."""
        return KvShape(self.kv_heads, self.head_size, None)

    @property
    def multiplications_per_position(self) -> int:
        """There are as many later positions as earlier ones."""
        return 4 * self.heads * self.head_size


class CrossAttention(Attention, frozen=True, kw_only=True):
    """Attention to a memory, which is an encoder's output for the first `length` positions of the sequence.

    Those positions go through no layer. Their keys and values take their places in the cache of the layer's
    own attention, which must have the same heads, and which sees only the text after them.
    """

    length: int

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        """Its tensors in their order of use, without their biases."""
        width = self.heads * self.head_size
        yield TensorSpec("cross_attention_norm", (hidden_size,), "norm")
        yield TensorSpec("cross_query", (width, hidden_size), "projection", "cross_input")
        yield TensorSpec("cross_output", (hidden_size, width), "projection", "cross_attended")
        yield TensorSpec("cross_key", (width, hidden_size), "projection", "memory")
        yield TensorSpec("cross_value", (width, hidden_size), "projection", "memory")

    @property
    def cache(self) -> None:
        """It has none of its own."""
        return None


class Mlp(Sublayer, frozen=True, kw_only=True):
    """A dense feed-forward: down(activation(gate) * up), or down(activation(up)) without a gate."""

    size: int
    activation: Activation = "silu"
    gated: bool = True

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        """Its tensors in their order of use, without their biases."""
        yield TensorSpec("mlp_norm", (hidden_size,), "norm")
        if self.gated:
            yield TensorSpec("gate", (self.size, hidden_size), "projection", "mlp_input")
        yield TensorSpec("up", (self.size, hidden_size), "projection", "mlp_input")
        yield TensorSpec("down", (hidden_size, self.size), "projection", "activated")
        if self.output_norm:
            yield TensorSpec("down_norm", (hidden_size,), "norm")


class PerLayerInput(Sublayer, frozen=True, kw_only=True):
    """Brings the token in again: output(activation(gate) * its embedding for this layer).

    The gate reads the residual unnormed. If one layer of a model has this, all do, and at one size.
    """

    size: int
    activation: Activation

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        """Its tensors in their order of use."""
        yield TensorSpec("per_layer_gate", (self.size, hidden_size), "projection", "residual")
        yield TensorSpec("per_layer_output", (hidden_size, self.size), "projection", "gated_input")
        yield TensorSpec("per_layer_output_norm", (hidden_size,), "norm")


class Layer(msgspec.Struct, frozen=True):
    """One layer of a model. Any of its settings may differ from the next layer's."""

    mixer: Sublayer
    feed_forward: Sublayer
    per_layer_input: PerLayerInput | None = None
    scaled: bool = False  # it ends by multiplying the residual by a number of its own
    cross_attention: CrossAttention | None = None

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        """Those that it has, in the order that they run."""
        return tuple(
            filter(None, (self.mixer, self.cross_attention, self.feed_forward, self.per_layer_input))
        )

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        """Its tensors in their order of use, without their biases."""
        for sublayer in self.sublayers:
            yield from sublayer.tensors(hidden_size)
        if self.scaled:
            yield TensorSpec("layer_scale", (1,), "parameter")
