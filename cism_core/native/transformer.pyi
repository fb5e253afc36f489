from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cism_core.spec.architecture import Architecture
from cism_core.spec.chunks import Chunk, Picked
from cism_core.weights.packed import Packed

STAGE_NAMES: tuple[str, ...]

class Transformer:
    """A model's forward pass and its scratch. It serves one caller at a time."""

    def __new__(
        cls,
        architecture: Architecture,
        weights: Mapping[str, Packed],
        *,
        token_count: int,
        kernel: str,
        threads: int,
        quantise_activations: bool,
        half_kv: bool,
    ) -> Transformer: ...
    @property
    def threads(self) -> int: ...
    def set_threads(self, threads: int) -> None: ...
    def set_pool(self, memory: NDArray[np.uint8]) -> None:
        """Keeps keys and values in `memory`: as many blocks as fit."""

    def run(self, chunks: Sequence[Chunk]) -> list[list[Picked]]: ...
    def record_squares(self) -> NDArray[np.float64]:
        """Gives sums to which later steps add the square of each matrix input: (layer, site, channel).

        The sites are the inputs of query, output, up and down. One layer more holds the head's, at site 0.
        """

    def record_seconds(self) -> NDArray[np.float64]:
        """Gives sums to which later steps add their time, in the order of `STAGE_NAMES`."""
