"""A model's packed weights: one block of memory, filled from a checkpoint a few rows at a time."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.machine import allocate
from cism_core.models.architecture import Tensors
from cism_core.models.hub import Progress
from cism_core.models.precisions import Format, Slot
from cism_core.native.packing import pack, packed_bytes

Importance = Mapping[str, NDArray[np.float32]]  # by slot: the weight of each column's squared error

_PIECE_VALUES = 1 << 20  # of a matrix, held in fp32 at once
_CHECKSUM_BYTES = 1 << 23


class Packed(msgspec.Struct, frozen=True):
    format: Format
    data: NDArray[np.uint8]


class Weights:
    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.memory = allocate(sum(slot.size for slot in slots))
        self.tensors: dict[str, Packed] = {}
        offset = 0
        for slot in slots:
            self.tensors[slot.name] = Packed(slot.format, self.memory[offset : offset + slot.size])
            offset += slot.size

    def fill(
        self, sources: Tensors, importance: Importance, kernel: str, threads: int, progress: Progress
    ) -> None:
        done = 0
        for slot in self.slots:
            source, out = sources[slot.source], self.tensors[slot.name].data
            if len(slot.shape) == 1:
                out.view(np.float32)[: slot.shape[0]] = source.read()
            else:
                rows, columns = slot.shape
                step = max(1, _PIECE_VALUES // columns // 32) * 32
                for start in range(0, rows, step):
                    stop = min(rows, start + step)
                    first, last = (packed_bytes(slot.format, row, columns) for row in (start, stop))
                    values = source.read(start, stop)
                    pack(values, slot.format, importance.get(slot.name), out[first:last], kernel, threads)
                    progress("packing", (done + last) / self.memory.size)
            done += slot.size

    def checksum(self, threads: int) -> str:
        """A CRC for each 8 MiB, in hex. It guards against damage, not forgery."""
        starts = range(0, self.memory.size, _CHECKSUM_BYTES)
        with ThreadPoolExecutor(threads) as pool:
            sums = pool.map(zlib.crc32, (self.memory[at : at + _CHECKSUM_BYTES].data for at in starts))
        return "".join(f"{value:08x}" for value in sums)
