"""How a model's hidden states become an embedding, a score of relevance, or the probabilities of labels.

The sums here run down the rows of an array, which numpy adds in order. Unlike a matrix product's, their bits
are the same on every CPU.
"""

import math
from collections.abc import Callable, Mapping
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

# In the order in which sentence-transformers joins them, when a folder asks for several.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["identity", "tanh", "relu", "gelu", "sigmoid"]
Purpose = Literal["embedding", "rerank", "classification"]
Vector = NDArray[np.float32]

_ACTIVATIONS: dict[DenseActivation, Callable[[float], float]] = {
    "identity": float,
    "tanh": math.tanh,
    "relu": lambda x: max(x, 0.0),
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "sigmoid": lambda x: 1 / (1 + math.exp(min(-x, 700))),
}


class Dense(msgspec.Struct, frozen=True, eq=False):
    """activation(x . weight + bias)"""

    weight: NDArray[np.float32]  # (inputs, outputs)
    bias: NDArray[np.float32] | None
    activation: DenseActivation


class LayerNorm(msgspec.Struct, frozen=True, eq=False):
    """Centres a vector and scales it to unit variance, and then weighs each channel."""

    weight: NDArray[np.float32]
    bias: NDArray[np.float32] | None
    eps: float


class Normalize(msgspec.Struct, frozen=True):
    """Scales a vector to unit length."""


class Softmax(msgspec.Struct, frozen=True):
    """Turns logits into probabilities."""


PoolingStage = Dense | LayerNorm | Normalize | Softmax


class InputTemplate(msgspec.Struct, frozen=True):
    """What a chat template writes around a text, or before, between and after a query and a document."""

    pieces: dict[str, tuple[str, ...]]  # by input type; "" is for no type
    strips: bool = False  # it takes the white space off the ends of each text


class Pooler(msgspec.Struct, frozen=True, kw_only=True):
    """All that lies between a text and its vector, but for the tokenizer and the forward pass.

    A reranker's vector is one number, from 0 to 1. A classifier's has a probability for each label.
    """

    purpose: Purpose
    modes: tuple[PoolingMode, ...]
    stages: tuple[PoolingStage, ...]  # applied in turn to the pooled vector
    width: int  # of the result, which may be only the start of what the stages give
    max_length: int  # tokens in an input
    prompts: Mapping[str | None, str] = {}  # put before a text, by its input type; None is for no type
    include_prompt: bool = True  # whether the prompt's positions are pooled
    lower_case: bool = False
    template: InputTemplate | None = None  # takes the place of the prompts, and of the special tokens
    labels: tuple[str, ...] = ()

    @property
    def normalizes(self) -> bool:
        """Whether its stages end in unit length."""
        return self.stages[-1:] == (Normalize(),)


def relevance(logit: float) -> float:
    """The score from 0 to 1 that a reranker's logit stands for, as a float32."""
    return float(np.float32(_ACTIVATIONS["sigmoid"](logit)))


def pool_rows(rows: Vector, positions: range, pooler: Pooler) -> Vector:
    """The vector for the hidden states of these positions."""
    vector = np.concatenate([_pool(rows, positions, mode) for mode in pooler.modes])
    for stage in pooler.stages:
        vector = apply_stage(stage, vector)
    return vector


def _pool(rows: Vector, positions: range, mode: PoolingMode) -> Vector:
    match mode:
        case "cls":
            pooled = rows[0]
        case "lasttoken":
            pooled = rows[-1]
        case "max":
            pooled = rows.max(axis=0)
        case "mean":
            pooled = rows.sum(axis=0) / np.float32(len(rows))
        case "mean_sqrt_len_tokens":
            pooled = rows.sum(axis=0) / np.float32(math.sqrt(len(rows)))
        case "weightedmean":
            weights = np.array(positions, np.float32) + 1
            pooled = (rows * weights[:, None]).sum(axis=0) / np.float32(sum(positions) + len(positions))
    return np.asarray(pooled)


def apply_stage(stage: PoolingStage, vector: Vector) -> Vector:
    """What one stage makes of a pooled vector."""
    if isinstance(stage, Normalize):
        length = math.sqrt(math.fsum((vector * vector).tolist()))
        return (vector / np.float32(max(length, 1e-12))).astype(np.float32)
    if isinstance(stage, Softmax):
        weights = list(map(math.exp, (vector - vector.max()).tolist()))
        return np.array(np.divide(weights, math.fsum(weights)), np.float32)
    result: Vector
    if isinstance(stage, LayerNorm):
        centred = vector - np.float32(math.fsum(vector.tolist()) / len(vector))
        variance = math.fsum((centred * centred).tolist()) / len(vector)
        result = centred / np.float32(math.sqrt(variance + stage.eps)) * stage.weight
    else:
        result = (stage.weight * vector[:, None]).sum(axis=0)
    if stage.bias is not None:
        result += stage.bias
    if isinstance(stage, Dense):
        return np.array(list(map(_ACTIVATIONS[stage.activation], result.tolist())), np.float32)
    return result
