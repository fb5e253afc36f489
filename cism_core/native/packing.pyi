from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Format: TypeAlias = Literal["fp32", "int8", "int4", "fp4"]

FORMATS: dict[_Format, int]

def packed_bytes(format: _Format, rows: int, columns: int) -> int:
    """The size of a packed matrix. Runs of 32 rows are independent, so it can be packed in pieces."""

def pack(
    weights: NDArray[np.float32],
    format: _Format,
    importance: NDArray[np.float32] | None,
    out: NDArray[np.uint8],
    kernel: str,
    threads: int,
) -> None:
    """Packs (rows, columns) into `out`. `importance` weighs each column's squared error."""

def scan(data: NDArray[np.uint8], kernel: str, threads: int) -> None:
    """Reads `data` once, as fast as the machine can."""
