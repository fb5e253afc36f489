from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from cism_core.models.layers import Activation
from cism_core.models.tower import Tower
from cism_core.native.packed import Packed

class TowerPass:
    """A tower's arithmetic and its scratch. It serves one caller at a time, and keeps nothing of an input.

    So any number of inputs may take turns, each a few rows and one sublayer at a time. How the rows are cut
    changes no bit. All arrays are C-contiguous.
    """

    def __new__(
        cls,
        tower: Tower,
        weights: Mapping[str, Packed],
        *,
        kernel: str,
        threads: int,
        quantise_activations: bool,
        kv_precision: str,
    ) -> TowerPass: ...
    @property
    def threads(self) -> int:
        """The size of the team that runs it."""

    def set_threads(self, threads: int) -> None:
        """Resizes the team, and replaces its scratch."""

    def kv_bytes(self, length: int) -> int:
        """What one layer's keys and values take, for an input of that many rows."""

    def store(
        self,
        sublayer: int,
        rows: NDArray[np.float32],
        coordinates: NDArray[np.int32],
        kv: NDArray[np.uint8],
        start: int,
        end: int,
    ) -> None:
        """Writes to `kv` the keys and values that a sublayer of attention makes of `rows[start:end]`.

        `coordinates` has the row and the column of each of `rows`.
        """

    def advance(
        self,
        sublayer: int,
        rows: NDArray[np.float32],
        coordinates: NDArray[np.int32],
        kv: NDArray[np.uint8],
        start: int,
        end: int,
    ) -> None:
        """Adds a sublayer's output to `rows[start:end]`. Attention needs all the rows stored first."""

    def multiply(
        self, part: str, rows: NDArray[np.float32], activation: Activation | None = None
    ) -> NDArray[np.float32]:
        """The rows' products with one of `Tower.parts`, with its bias added."""

    def normalise(self, part: str, rows: NDArray[np.float32], centre: bool) -> NDArray[np.float32]:
        """The rows after a norm among `Tower.parts`: LayerNorm with `centre`, and else RMSNorm."""

    def read_rows(self, part: str, indices: NDArray[np.int32]) -> NDArray[np.float32]:
        """Those rows of a matrix among `Tower.parts`."""
