"""A packed tensor, as the compiled modules take it."""

from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

Format = Literal["fp32", "int8", "bounded-int8", "int4", "fp4"]
PLANES = 8  # CISM_PLANES of isa/tiles.h


class Packed(msgspec.Struct, frozen=True):
    """Views of packed memory, laid out as `isa/tiles.h` describes."""

    format: Format
    data: NDArray[np.uint8]  # the floats of an fp32 tensor, or the scales of a quantised one
    planes: NDArray[np.uint8]  # (PLANES, bytes): the codes

    def cut(self, format: Format, start: tuple[int, int], stop: tuple[int, int]) -> "Packed":
        """The part from `start` to `stop`, each an offset into the data and one into every plane."""
        return Packed(format, self.data[start[0] : stop[0]], self.planes[:, start[1] : stop[1]])
