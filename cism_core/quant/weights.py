"""A model's packed weights: one block of memory, filled from a checkpoint a few rows at a time."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.host import machine
from cism_core.models.architecture import Architecture
from cism_core.models.tensors import Tensor, Tensors, pieces_of
from cism_core.native.matmul import packed_bytes
from cism_core.native.packed import PLANES, Format, Packed, Transform
from cism_core.native.packing import pack
from cism_core.quant.balance import plain_transform
from cism_core.quant.measurement import Measurement
from cism_core.quant.plan import Placement, plan_packing
from cism_core.quant.table import sum_rows

_CHANNELS_BYTES = 64  # the room for those that are set apart, which ends a transform on a cache line
_CHECKSUM_BYTES = 1 << 23
_USUAL_APART = 2  # channels of an input, on average over published models


class TensorPlace(msgspec.Struct, frozen=True):
    """Where one packed tensor lies."""

    shape: tuple[int, ...]
    format: Format
    data: int  # bytes from the start of the data, which follows the planes
    plane: int  # bytes from the start of each plane


class TransformPlace(msgspec.Struct, frozen=True):
    """Where the transform of one input lies in the data: its means, its factors, and its channels."""

    width: int  # padded to a multiple of 32
    apart: int
    data: int

    def view(self, data: NDArray[np.uint8]) -> Transform:
        """The transform, as it lies in `data`."""
        means, factors, channels = np.split(data[self.data :], [4 * self.width, 8 * self.width])
        return Transform(
            channels[: 4 * self.apart].view(np.int32), means.view(np.float32), factors.view(np.float32)
        )


class Layout(msgspec.Struct, frozen=True):
    """How a block of memory holds a model's tensors: `PLANES` planes of codes, and then all the rest."""

    plane_bytes: int
    data_bytes: int
    tensors: dict[str, TensorPlace]
    transforms: dict[str, TransformPlace]  # by `TensorSpec.input`

    @property
    def size(self) -> int:
        """Bytes in all."""
        return PLANES * self.plane_bytes + self.data_bytes


def lay_out(plan: list[Placement]) -> Layout:
    """Places the tensors in order. Each plane runs through them all, so prefetching carries on."""
    tensors, transforms, data, plane = {}, {}, 0, 0
    for place in plan:
        if place.transformed and place.transformed not in transforms:
            width = -(-place.source.shape[1] // 32) * 32
            transforms[place.transformed] = TransformPlace(width, place.apart, data)
            data += 8 * width + _CHANNELS_BYTES
        tensors[place.name] = TensorPlace(place.source.shape, place.format, data, plane)
        data, plane = data + place.extent[0], plane + place.extent[1]
    stagger = (576 - plane) % 4096  # spreads the streams over cache sets and page ends
    return Layout(plane + stagger, data, tensors, transforms)


def estimate_weight_bytes(architecture: Architecture, precision: str, *, rounded: bool = False) -> int:
    """What a model's packed weights will take. Only packing tells how many channels are set apart."""
    apart = {spec.input: _USUAL_APART for spec in architecture.tensors().values() if spec.input}
    return lay_out(plan_packing(architecture, precision, apart, rounded=rounded)).size


def plan_of(architecture: Architecture, layout: Layout) -> list[Placement]:
    """The plan that a stored layout was made from. Raises `ModelError` unless it fits the architecture."""
    needed = architecture.tensors()
    if {name: spec.shape for name, spec in needed.items()} == {
        name: at.shape for name, at in layout.tensors.items()
    }:
        plan = [Placement(needed[name], at.format) for name, at in layout.tensors.items()]
        if {place.transformed for place in plan} - {None} == layout.transforms.keys():
            return [
                replace(place, apart=layout.transforms[place.transformed].apart)
                if place.transformed
                else place
                for place in plan
            ]
    raise ModelError("its tensors are not those that this release reads for its config; upgrade CISM")


def fill_tensor(
    source: Tensor, out: Packed, kernel: str, threads: int, feedback: NDArray[np.float32] | None = None
) -> Iterator[NDArray[np.float32]]:
    """Packs a vector, or a matrix piece by piece. It yields the rows of each piece once that is done."""
    if len(source.shape) == 1:
        out.data.view(np.float32)[: source.shape[0]] = source.read()
        return
    apart = len(out.transform.channels) if out.transform else 0
    for span in pieces_of(source.shape):
        rows = source.read(*span)
        piece = out.cut(*(packed_bytes(out.format, row, source.shape[1], apart) for row in span))
        pack(rows, piece, kernel, threads, feedback)
        yield rows


class Weights:
    """The memory for a packing plan, and a view of each tensor in it. A prepared folder gives a layout."""

    def __init__(self, plan: list[Placement], layout: Layout | None = None) -> None:
        self.plan = plan
        self.layout = layout = layout or lay_out(plan)
        self.checksum = ""  # set once the memory is filled for good
        self.measurement: Measurement | None = None  # fp32 and random weights have none
        self.memory = machine.allocate(layout.size)
        codes, data = np.split(self.memory, [PLANES * layout.plane_bytes])
        planes = codes.reshape(PLANES, layout.plane_bytes)
        self._transforms = {name: at.view(data) for name, at in layout.transforms.items()}
        self.tensors: dict[str, Packed] = {}
        for place in plan:
            at, (data_bytes, plane_bytes) = layout.tensors[place.name], place.extent
            whole = Packed(place.format, data, planes, self._transforms.get(place.transformed or ""))
            self.tensors[place.name] = whole.cut(
                (at.data, at.plane), (at.data + data_bytes, at.plane + plane_bytes)
            )

    def set_transforms(self, transforms: Mapping[str, Transform]) -> None:
        """Stores the transform of each input, before `fill`. One that is not given is a plain rotation."""
        for name, out in self._transforms.items():
            given = transforms.get(name) or plain_transform(len(out.means))
            out.channels[:], out.means[:], out.factors[:] = given.channels, given.means, given.factors

    def copy_transforms(self) -> dict[str, Transform]:
        """The transform of each input, in memory of its own."""
        return {name: Transform(*map(np.copy, astuple(own))) for name, own in self._transforms.items()}

    def fill(self, tensors: Tensors, kernel: str, threads: int, report: Callable[[float], None]) -> None:
        """Packs each of a checkpoint's tensors into its place. Reports the share that is done."""
        done, total = 0.0, sum(place.size for place in self.plan)
        for place in self.plan:
            source, out = tensors[place.name], self.tensors[place.name]
            if place.source.role == "table":
                sum_rows(source, out)
            else:
                packed = 0
                for rows in fill_tensor(source, out, kernel, threads):
                    packed += len(rows)
                    report((done + place.size * packed / source.shape[0]) / total)
            done += place.size

    def read(self, file: int, threads: int) -> None:
        """Fills the memory from a file descriptor, and takes its checksum."""
        self.checksum = self._checksum(threads, file)

    def seal(self, threads: int) -> None:
        """Takes the checksum of memory that `fill` has packed."""
        self.checksum = self._checksum(threads)

    def _checksum(self, threads: int, file: int | None = None) -> str:
        """A CRC for each 8 MiB, in hex. It guards against damage, not forgery.

        Given a file, each thread first reads its piece: the page faults and copying take longer than the sum.
        """

        def sum_piece(offset: int) -> int:
            piece = unread = self.memory[offset : offset + _CHECKSUM_BYTES].data
            while file is not None and unread and (count := os.preadv(file, [unread], offset)):
                unread, offset = unread[count:], offset + count
            return zlib.crc32(piece)

        with ThreadPoolExecutor(threads) as pool:
            sums = pool.map(sum_piece, range(0, self.memory.size, _CHECKSUM_BYTES))
        return "".join(f"{value:08x}" for value in sums)
