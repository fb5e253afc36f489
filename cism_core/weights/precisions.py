"""Which format each tensor takes at each precision."""

import math
from typing import Literal

import msgspec

from cism_core.api.errors import SettingError
from cism_core.loading.checkpoint import Checkpoint
from cism_core.native.matmul import packed_bytes

Format = Literal["fp32", "int8", "int4", "fp4"]

BODY_FORMATS: dict[str, Format] = {"fp32": "fp32", "int8": "int8", "hybrid-int4": "int4", "hybrid-fp4": "fp4"}
PRECISIONS = tuple(BODY_FORMATS)
PLANES = 8
# The order of use, which is the order in memory: prefetching runs on from one matrix into the next.
_LAYER_ORDER = (
    *("attention_norm", "query", "key", "value", "query_norm", "key_norm", "output", "output_norm"),
    *("mlp_norm", "gate", "up", "down", "down_norm"),
)


class Slot(msgspec.Struct, frozen=True):
    """One tensor's place among the packed weights."""

    name: str
    source: str  # the checkpoint's tensor
    shape: tuple[int, ...]
    format: Format

    @property
    def extent(self) -> tuple[int, int]:
        """Bytes of data, and bytes in each plane."""
        if len(self.shape) == 1:
            return -(-self.shape[0] // 32) * 32 * 4, 0  # plain floats, padded as a matrix's rows are
        return packed_bytes(self.format, *self.shape)

    @property
    def size(self) -> int:
        data, plane = self.extent
        return data + PLANES * plane

    @property
    def in_body(self) -> bool:
        return len(self.shape) == 2 and self.name[0].isdigit()

    @property
    def four_bit(self) -> bool:
        return self.format in ("int4", "fp4")


def plan_slots(checkpoint: Checkpoint, precision: str) -> list[Slot]:
    if precision not in BODY_FORMATS:
        raise SettingError(f"Unknown precision {precision!r}: choose from {', '.join(PRECISIONS)}.")
    body, tensors = BODY_FORMATS[precision], checkpoint.tensors
    wide: Format = "fp32" if body == "fp32" else "int8"
    layers = len(checkpoint.architecture.layers)

    def slot(name: str, format: Format, source: str | None = None) -> Slot:
        shape = tensors[source or name].shape
        return Slot(name, source or name, shape, format if len(shape) == 2 else "fp32")

    slots = [
        slot(name, wide if _sensitive(part, layer, layers) else body)
        for layer in range(layers)
        for part in _LAYER_ORDER
        for name in (f"{layer}.{part}", f"{layer}.{part}.bias")
        if name in tensors
    ]
    slots += [slot(name, "fp32") for name in ("final_norm", "final_norm.bias") if name in tensors]
    if body != wide:
        slots.append(slot("screen", "int4", "head" if "head" in tensors else "embedding"))
    slots += [slot(name, wide) for name in ("head", "embedding") if name in tensors]
    if "position_embedding" in tensors:
        slots.append(slot("position_embedding", "fp32"))
    return slots


def _sensitive(part: str, layer: int, layers: int) -> bool:
    """Where 8 bits cut the KL divergence most for their size, as measured on SmolLM2 and Granite."""
    return part == "value" or (part == "down" and layer >= layers - layers // 10)


def body_bits(slots: list[Slot]) -> float:
    """Bits for each weight of the layers' matrices, scales included."""
    body = [slot for slot in slots if slot.in_body]
    return 8 * sum(slot.size for slot in body) / sum(math.prod(slot.shape) for slot in body)


def decode_bytes(slots: list[Slot]) -> int:
    """The weights that decoding one token reads in full. Embeddings and a screened head give a few rows."""
    sizes = {slot.name: slot.size for slot in slots}
    head = next(sizes[name] for name in ("screen", "head", "embedding") if name in sizes)
    return head + sum(slot.size for slot in slots if slot.in_body)
