"""A model's packed weights: one block of memory, filled from a checkpoint a few rows at a time."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.host import machine
from cism_core.loading.hub import Progress
from cism_core.native.matmul import packed_bytes
from cism_core.native.packing import pack
from cism_core.spec.architecture import Tensors
from cism_core.weights.precisions import PLANES, Format, Slot

Importance = Mapping[str, NDArray[np.float32]]  # by slot: the weight of each column's squared error

_PIECE_VALUES = 1 << 20  # of a matrix, held in fp32 at once
_CHECKSUM_BYTES = 1 << 23


class Packed(msgspec.Struct, frozen=True):
    """Views of packed memory, laid out as `native/isa/tiles.h` describes."""

    format: Format
    data: NDArray[np.uint8]  # the floats of an fp32 tensor, or the scales of a quantised one
    planes: NDArray[np.uint8]  # (PLANES, bytes): the codes

    def cut(self, format: Format, start: tuple[int, int], stop: tuple[int, int]) -> "Packed":
        return Packed(format, self.data[start[0] : stop[0]], self.planes[:, start[1] : stop[1]])


class Weights:
    """The planes run through all the tensors, so a thread's streams carry on from one to the next."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        data_bytes, plane_bytes = map(sum, zip(*(slot.extent for slot in slots), strict=True))
        plane_bytes += (576 - plane_bytes) % 4096  # staggers the streams over cache sets and page ends
        self.memory = machine.allocate(PLANES * plane_bytes + data_bytes)
        planes, data = np.split(self.memory, [PLANES * plane_bytes])
        whole = Packed("fp32", data, planes.reshape(PLANES, plane_bytes))
        self.tensors: dict[str, Packed] = {}
        start = (0, 0)
        for slot in slots:
            stop = (start[0] + slot.extent[0], start[1] + slot.extent[1])
            self.tensors[slot.name] = whole.cut(slot.format, start, stop)
            start = stop

    def fill(
        self, sources: Tensors, importance: Importance, kernel: str, threads: int, progress: Progress
    ) -> None:
        done, total = 0, sum(slot.size for slot in self.slots)
        for slot in self.slots:
            source, out = sources[slot.source], self.tensors[slot.name]
            if len(slot.shape) == 1:
                out.data.view(np.float32)[: slot.shape[0]] = source.read()
            else:
                rows, columns = slot.shape
                step = max(1, _PIECE_VALUES // columns // 32) * 32
                for start in range(0, rows, step):
                    stop = min(rows, start + step)
                    piece = out.cut(
                        slot.format, *(packed_bytes(slot.format, n, columns) for n in (start, stop))
                    )
                    pack(source.read(start, stop), importance.get(slot.name), piece, kernel, threads)
                    progress("packing", (done + slot.size * stop / rows) / total)
            done += slot.size

    def checksum(self, threads: int) -> str:
        """A CRC for each 8 MiB, in hex. It guards against damage, not forgery."""
        starts = range(0, self.memory.size, _CHECKSUM_BYTES)
        with ThreadPoolExecutor(threads) as pool:
            sums = pool.map(zlib.crc32, (self.memory[at : at + _CHECKSUM_BYTES].data for at in starts))
        return "".join(f"{value:08x}" for value in sums)
