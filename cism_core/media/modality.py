"""What a family supplies so that its tower can be loaded and run."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.models.layers import Activation
from cism_core.models.tensors import Tensor, TensorSpec
from cism_core.models.tower import Tower
from cism_core.native.tower import TowerPass

T = TypeVar("T")
Rows = NDArray[np.float32]
Pausing = Generator[None, None, T]  # work that yields every few hundredths of a second, and returns a T

_ROWS_AT_ONCE = 256


class Files(Protocol):
    """A checkpoint's tensors, by their names without any wrapper's prefix."""

    def part(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        place: tuple[int, int] = (0, 1),
        transposed: bool = False,
        offset: float = 0.0,
    ) -> Tensor:
        """A stored tensor, read in this shape. `place` says that it is one of so many, stacked."""

    def number(self, name: str) -> float:
        """A stored scalar, which may be infinite."""


class Computed(msgspec.Struct, frozen=True):
    """A small tensor that is worked out whole, each time that it is read."""

    shape: tuple[int, ...]
    compute: Callable[[], Rows]

    def read(self, start: int = 0, stop: int | None = None) -> Rows:
        """Rows `start` to `stop`."""
        return np.ascontiguousarray(self.compute()[start:stop], np.float32)


class Patches(msgspec.Struct):
    """An input on its way through a tower's layers: a grid of rows, one grid row after another."""

    rows: Rows
    columns: int
    kept: list[Rows] = []  # the copies that were taken after each of `Modality.kept_layers`

    def coordinates(self) -> NDArray[np.int32]:
        """The row and the column of each."""
        return np.stack(np.divmod(np.arange(len(self.rows), dtype=np.int32), self.columns), axis=1)


class Modality(msgspec.Struct, frozen=True, kw_only=True):
    """A tower, and the steps either side of its layers.

    Those steps use numpy only element by element, or to add whole rows in order, so their bits are the same
    on every machine.
    """

    tower: Tower
    # The stored module of each part, in which "{}" is the layer. Parts that share one are stacked in order.
    names: Mapping[str, str]
    most_patches: int  # in one input
    most_tokens: int  # that one input gives
    kept_layers: tuple[int, ...] = ()

    def tensor(self, spec: TensorSpec, files: Files) -> Tensor:
        """One of the tower's tensors, from the checkpoint's."""
        module = self.names[spec.part]
        stacked = [part for part, name in self.names.items() if name == module]
        name = module.format(spec.layer) + (".bias" if spec.role == "bias" else ".weight")
        return files.part(name, spec.shape, place=(stacked.index(spec.part), len(stacked)))

    def embed(self, run: TowerPass, inputs: NDArray[Any]) -> Pausing[Patches]:
        """What the first layer reads."""
        raise NotImplementedError

    def connect(self, run: TowerPass, patches: Patches) -> Pausing[Rows]:
        """What the language model reads, from what the last layer wrote."""
        raise NotImplementedError


def multiply(run: TowerPass, part: str, rows: Rows, activation: Activation | None = None) -> Pausing[Rows]:
    """`run.multiply`, a few rows at a time."""
    products = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        piece = np.ascontiguousarray(rows[start : start + _ROWS_AT_ONCE])
        products.append(run.multiply(part, piece, activation))
        yield
    return np.concatenate(products)


def matrix(part: str, outputs: int, inputs: int, *, exact: bool = False) -> TensorSpec:
    """Declares a matrix outside the layers. An `exact` one stays in fp32."""
    return TensorSpec(part, (outputs, inputs), "router" if exact else "projection", f"{part}_input")
