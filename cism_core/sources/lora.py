"""A stored matrix with low-rank updates added, a slice at a time, to the same bits on any machine."""

import itertools
import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.sources.safetensors import StoredTensor

_EXACT_BITS = 53  # of a float64
# Beyond this many multiplications, BLAS wakes threads of its own, which spin on the cores that are packing.
_TILE_MULTIPLICATIONS = 1 << 18

Span = tuple[int, int]


class LowRank(msgspec.Struct, frozen=True):
    """`scale` times B . A, or the transpose of that."""

    a: StoredTensor  # (rank, inputs)
    b: StoredTensor  # (outputs, rank)
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the matrix which it is added to."""
        shape = (self.b.shape[0], self.a.shape[1])
        return shape[::-1] if self.transposed else shape

    def block(self, rows: Span, columns: Span) -> NDArray[np.float64]:
        """Its values in those rows and columns.

        The factors are first rounded to so few bits (24 at rank 32, 22 at rank 512) that every product and
        every partial sum is exact. So no BLAS, thread count or order of summing can give another result.
        """
        outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
        bits = (_EXACT_BITS - (self.a.shape[0] - 1).bit_length()) // 2
        left = _rounded(self.b, self.b.rows(*outputs), bits)
        right = _rounded(self.a, self.a.columns(*inputs), bits)
        product = _multiply(right, left) if self.transposed else _multiply(left, right)
        product += 0.0  # a sum of zeros may have either sign
        product *= self.scale
        return product


class MergedTensor(StoredTensor, frozen=True, kw_only=True):
    """A stored matrix that is read with its updates added."""

    base: StoredTensor
    updates: tuple[LowRank, ...]

    def held_open(self) -> StoredTensor:
        """The same sum, of a base that is held open."""
        return msgspec.structs.replace(self, base=self.base.held_open())

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """Those rows of the sum."""
        return self._merged(self.base.rows(start, stop), (start, stop), (0, self.shape[1]))

    def columns(self, start: int, stop: int) -> NDArray[np.float32]:
        """Those columns of the sum, as rows."""
        merged = self._merged(self.base.columns(start, stop).T, (0, self.shape[0]), (start, stop))
        return np.ascontiguousarray(merged.T)

    def _merged(self, values: NDArray[np.float32], rows: Span, columns: Span) -> NDArray[np.float32]:
        total = values.astype(np.float64)
        for update in self.updates:
            total += update.block(rows, columns)
        return total.astype(np.float32)


def with_updates(tensor: StoredTensor, updates: list[LowRank]) -> StoredTensor:
    """The tensor with the updates added. Raises `ModelError` if one has another shape."""
    for update in updates:
        if update.shape != tensor.shape:
            raise ModelError(
                f"its {update.a.name} is for a matrix of shape {update.shape}, and {tensor.name} has "
                f"{tensor.shape}; check that it was trained on this base"
            )
    place = (tensor.name, tensor.path, tensor.dtype, tensor.shape, tensor.offset, tensor.format)
    return MergedTensor(*place, base=tensor, updates=tuple(updates)) if updates else tensor


def _multiply(left: NDArray[np.float64], right: NDArray[np.float64]) -> NDArray[np.float64]:
    """`left @ right.T`, a tile at a time."""
    product = np.empty((len(left), len(right)))
    side = max(1, math.isqrt(_TILE_MULTIPLICATIONS // left.shape[1]))
    for row, column in itertools.product(range(0, len(left), side), range(0, len(right), side)):
        rows, columns = slice(row, row + side), slice(column, column + side)
        np.matmul(left[rows], right[columns].T, out=product[rows, columns])
    return product


def _rounded(source: StoredTensor, values: NDArray[np.float32], bits: int) -> NDArray[np.float64]:
    """Each row as whole multiples of a power of two of its own, of which none is over 2**bits."""
    if not np.isfinite(values).all():
        raise ModelError(
            f"{source.name} in {source.path.name} holds NaN or infinity; save the adapter again from before "
            "its training diverged"
        )
    _, exponents = np.frexp(np.abs(values).max(axis=1, keepdims=True))
    step = np.ldexp(1.0, exponents - bits)
    rounded: NDArray[np.float64] = np.rint(values / step) * step
    return rounded
