"""The task of turning one input into a vector.

The sums here run down the rows of an array, which numpy adds in order. Unlike a matrix product's, their bits
are the same on every CPU.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import CismError, ContextLengthError, GenerationError
from cism_core.api.outputs import FinishReason
from cism_core.spec.architecture import Architecture
from cism_core.spec.chunks import Reading, Readout, Sampler
from cism_core.spec.pooling import (
    Dense,
    DenseActivation,
    LayerNorm,
    Normalize,
    Pooler,
    PoolingMode,
    PoolingStage,
)
from cism_core.tasks.task import Ask, Report

Vector = NDArray[np.float32]

_ACTIVATIONS: dict[DenseActivation, Callable[[float], float]] = {
    "identity": float,
    "tanh": math.tanh,
    "relu": lambda x: max(x, 0.0),
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "sigmoid": lambda x: 1 / (1 + math.exp(min(-x, 700))),
}


class PoolInput(NamedTuple):
    """The tokens of one text, or of a pair."""

    ids: Sequence[int]
    first_pooled: int = 0  # a prompt before this position is read, and not pooled
    second_text: int | None = None


class Pool:
    """Reads out the hidden states that its model pools, and writes the result into `out`."""

    draft_room = 0
    guess = ()
    sampler = Sampler()

    def __init__(
        self, index: int, source: PoolInput, architecture: Architecture, pooler: Pooler, out: Vector
    ) -> None:
        self.index = index
        self.tokens = array("i", source.ids)
        self.atomic = architecture.is_encoder
        self._second_text = source.second_text
        self._hidden_size = architecture.hidden_size
        self._pooler = pooler
        self._out = out
        end = len(self.tokens)
        first = end - 1 if pooler.modes == ("lasttoken",) else min(source.first_pooled, end - 1)
        self._positions = range(first, first + 1 if pooler.modes == ("cls",) else end)
        self._rows: list[Vector] = []  # those of `_positions` that have been read out
        self._error: CismError | None = None

    @property
    def reusable(self) -> int:
        """A decoder's tokens before the next that is pooled. An encoder's depend on all that follow."""
        return 0 if self.atomic else min(self._positions.start + len(self._rows), len(self.tokens) - 1)

    def within(self, context_length: int) -> Self:
        """Itself, if it still fits."""
        if len(self.tokens) > context_length:
            raise ContextLengthError(
                f"The context has shrunk below the length of input {self.index}.", "input"
            )
        return self

    def ask(self, end: int, draft: Sequence[int]) -> Ask:
        """The hidden states that a chunk up to `end` adds."""
        positions = range(self._positions.start + len(self._rows), min(self._positions.stop, end))
        rows = np.empty((len(positions), self._hidden_size), np.float32)
        readouts = [Readout(position, hidden=row) for position, row in zip(positions, rows, strict=True)]
        return Ask(readouts, second_text=self._second_text)

    def accept(self, ask: Ask, readings: Sequence[Reading]) -> int:
        """Keeps the rows, which the model has filled, and pools them once all are in."""
        self._rows += [readout.hidden for readout in ask.readouts if readout.hidden is not None]
        if ask.readouts and len(self._rows) == len(self._positions):
            rows = np.array(self._rows)
            if np.isfinite(rows).all():
                self._out[:] = _vector(rows, self._positions, self._pooler, len(self._out))
            else:
                self._error = GenerationError(f"The hidden states of input {self.index} are not finite.")
        return 0

    def report(self, computed: int) -> Report:
        """It ends as soon as it has its vector."""
        if self._error:
            return self.cut("error", self._error)
        return Report(finish_reason="stop" if len(self._rows) == len(self._positions) else None)

    def cut(self, reason: FinishReason, error: CismError | None) -> Report:
        """It has nothing to give but the end."""
        return Report(finish_reason=reason, error=error)


def _vector(rows: Vector, positions: range, pooler: Pooler, width: int) -> Vector:
    vector = np.concatenate([_pool(rows, positions, mode) for mode in pooler.modes])
    for stage in pooler.stages:
        vector = _apply(stage, vector)
    if width < len(vector) and Normalize() in pooler.stages:
        return _apply(Normalize(), vector[:width])
    return vector[:width]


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


def _apply(stage: PoolingStage, vector: Vector) -> Vector:
    if isinstance(stage, Normalize):
        length = math.sqrt(math.fsum((vector * vector).tolist()))
        return (vector / np.float32(max(length, 1e-12))).astype(np.float32)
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
