"""The packing plan: which format each tensor takes at each precision, and its place in memory."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from cism_core.models.architecture import Architecture
from cism_core.models.tensors import TensorSpec
from cism_core.native.matmul import packed_bytes
from cism_core.native.packed import PLANES, Format
from cism_core.quant.table import ROW_SUM

HarmKey = tuple[int | None, str]  # a layer and a part, so that a layer's experts share their formats
Harms = Mapping[HarmKey, float]  # what the same relative error in each matrix adds to the KL divergence


class _Cost(NamedTuple):
    bits: int
    error: float  # squared, over a weight's variance. At 8 bits it is raised for the lack of error feedback.


_COSTS: dict[Format, _Cost] = {
    "rotated-fp4": _Cost(4, 12.7e-3),
    "rotated-int4": _Cost(4, 9.5e-3),
    "rotated-int5": _Cost(5, 2.6e-3),
    "rotated-int6": _Cost(6, 0.77e-3),
    "rotated-int8": _Cost(8, 0.12e-3),
}


class _Budget(NamedTuple):
    formats: tuple[Format, ...]  # that the layers' matrices may take, from the narrowest
    bits: float  # on average, for their codes
    small_model_bits: float = 0  # more, for `_SMALL_MODEL`. They fall as the model grows.


# Weights in the layers. Rounding costs a small model more, and its bytes matter less.
_SMALL_MODEL = 100_000_000
_WIDER: tuple[Format, ...] = ("rotated-int5", "rotated-int6", "rotated-int8")
_BUDGETS = {
    "int6": _Budget(_WIDER, 6.1),
    "hybrid-int4": _Budget(("rotated-int4", *_WIDER), 4.795, 0.195),
    "hybrid-fp4": _Budget(("rotated-fp4", *_WIDER), 4.795, 0.195),
}


class Placement(msgspec.Struct, frozen=True):
    """One tensor's place among the packed weights."""

    source: TensorSpec
    format: Format
    apart: int = 0  # the columns of a quantised matrix that stay in fp32

    @property
    def name(self) -> str:
        """The tensor's."""
        return self.source.name

    @property
    def extent(self) -> tuple[int, int]:
        """Bytes of data, and bytes in each plane."""
        shape = self.source.shape
        if self.source.role == "table":
            return -(-shape[0] // 32) * 32 * ROW_SUM.itemsize, 0
        if len(shape) == 1:
            return -(-shape[0] // 32) * 32 * 4, 0  # plain floats, padded as a matrix's rows are
        return packed_bytes(self.format, shape[0], shape[1], self.apart)

    @property
    def size(self) -> int:
        """Bytes in all."""
        data, plane = self.extent
        return data + PLANES * plane

    @property
    def transformed(self) -> str | None:
        """The input whose transform it is packed with, if it is quantised."""
        return None if self.format == "fp32" else self.source.input

    @property
    def is_narrow(self) -> bool:
        """Whether it has fewer than 8 bits, and so gains from error feedback."""
        return self.format not in ("fp32", "rotated-int8")


def harm_key(spec: TensorSpec) -> HarmKey:
    """What a matrix's harm is measured and its format chosen under."""
    return spec.layer, spec.part


def plan_packing(
    architecture: Architecture,
    precision: str,
    apart: Mapping[str, int] | None = None,
    harms: Harms | None = None,
    *,
    rounded: bool = False,
) -> list[Placement]:
    """Each tensor's format. Without `harms` the plan has the same size, but its choices are arbitrary.

    `apart` counts each input's channels that are set apart. `rounded` is as in `Checkpoint`.
    """
    if precision not in _BUDGETS:
        format: Format = "fp32" if precision == "fp32" else "rotated-int8"
        return _plan(architecture, lambda _: format, format, apart or {})
    # With fewer bits than int6's, a second rounding would add over 30% to the error of weights that had 4.
    formats = _spend_bits(architecture, _BUDGETS["int6" if rounded else precision], harms)
    return _plan(architecture, lambda spec: formats[harm_key(spec)], "rotated-int6", apart or {})


def plan_writer(architecture: Architecture, apart: Mapping[str, int]) -> list[Placement]:
    """The plan of the model that writes the calibration text. It is about as large as one of 4 bits."""
    return _plan(architecture, lambda _: "rotated-int5", "rotated-int6", apart)


def _plan(
    architecture: Architecture, body: Callable[[TensorSpec], Format], head: Format, apart: Mapping[str, int]
) -> list[Placement]:
    """In the order of use, since prefetching runs on from one matrix to the next."""
    plan = []
    for spec in architecture.tensors().values():
        if spec.role == "projection":
            format = body(spec)
        else:
            format = head if spec.role in ("head", "embedding") else "fp32"
        plan.append(Placement(spec, format, apart.get(spec.input or "", 0) if format != "fp32" else 0))
    return plan


def _spend_bits(architecture: Architecture, budget: _Budget, harms: Harms | None) -> dict[HarmKey, Format]:
    """Starts each matrix at the narrowest format, and widens those where a bit removes the most harm."""
    counts: Counter[HarmKey] = Counter()
    for spec in architecture.tensors().values():
        if spec.role == "projection":
            counts[harm_key(spec)] += math.prod(spec.shape)
    offers = []
    for key, count in counts.items():
        for narrower, wider in itertools.pairwise(budget.formats):
            added = _COSTS[wider].bits - _COSTS[narrower].bits
            gain = (harms[key] / count if harms else 1) * (_COSTS[narrower].error - _COSTS[wider].error)
            offers.append((gain / added, added * count, key, narrower, wider))

    formats = dict.fromkeys(counts, budget.formats[0])
    bits = budget.bits + budget.small_model_bits * min(1, _SMALL_MODEL / counts.total()) ** 2
    spare = (bits - _COSTS[budget.formats[0]].bits) * counts.total()
    for _, cost, key, narrower, wider in sorted(offers, key=lambda offer: -offer[0]):
        if cost <= spare and formats[key] == narrower:
            formats[key], spare = wider, spare - cost
    return formats


def body_bits(plan: list[Placement]) -> float:
    """Bits for each weight of the layers' matrices, scales included."""
    body = [place for place in plan if place.source.role == "projection"]
    return 8 * sum(place.size for place in body) / sum(math.prod(place.source.shape) for place in body)


def decode_bytes(plan: list[Placement]) -> int:
    """The weights that decoding one token reads in full. Embeddings give only a row."""
    read = (place for place in plan if place.source.role in ("projection", "router", "head"))
    return round(sum(place.size * place.source.share for place in read))
