"""Gives the forward pass its tensors under its own names: from the files, or made up."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Container, Mapping
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.models.description import Description
from cism_core.models.families import Family
from cism_core.models.families.family import USE_THE_ORIGINAL
from cism_core.models.tensors import Tensor, Tensors, TensorSpec
from cism_core.sources.safetensors import FLOAT_SIZES, StoredTensor, read_header

# Wrapper classes put these before the names of the text model's tensors.
_WRAPPERS = re.compile(
    r"^((model|transformer|language_model|_orig_mod|bert|roberta|nomic_bert|mpnet|distilbert)\.)*"
)
# Buffers that transformers recomputes, and the parts that only images pass through.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|^(vision_tower|multi_modal_projector)\.")
_ROWS_AT_ONCE = 512


class StoredPart(msgspec.Struct, frozen=True):
    """One part of a stored tensor, which may hold several, one after the other."""

    stored: StoredTensor
    shape: tuple[int, ...]
    first_row: int
    transposed: bool
    offset: float

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Rows `start` to `stop`."""
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        if len(self.shape) < len(self.stored.shape):  # parameters are a flat list, however they are stored
            values = self.stored.rows(0, self.stored.shape[0]).reshape(-1)[start:stop]
        else:
            read = self.stored.columns if self.transposed else self.stored.rows
            values = read(self.first_row + start, self.first_row + stop)
        if not np.isfinite(values).all():
            raise ModelError(
                f"{self.stored.name} in {self.stored.path.name} holds NaN or infinity; "
                "download it again, or save the model again from before its training diverged"
            )
        return values + np.float32(self.offset) if self.offset else values


class _Random(msgspec.Struct, frozen=True):
    """Uniform noise, scaled so that activations keep their size. Norm weights are one."""

    name: str  # seeds the noise
    shape: tuple[int, ...]
    is_bias: bool

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        if len(self.shape) == 1:
            return np.full(stop - start, 0 if self.is_bias else 1, np.float32)
        width = self.shape[1]
        bits = np.random.PCG64(zlib.crc32(self.name.encode())).advance(start * width)
        values = bits.random_raw((stop - start, width)).astype(np.int16).astype(np.float32)
        values *= np.float32(math.sqrt(3 / width) / 2**15)
        return values


class _Scaled(msgspec.Struct, frozen=True):
    """A tensor whose last axis is multiplied by `factors`."""

    source: Tensor
    factors: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        factors = self.factors[start:stop] if len(self.shape) == 1 else self.factors
        return self.source.read(start, stop) * np.array(factors, np.float32)


def balance_head(tensors: Tensors) -> Tensors:
    """Moves the final norm's outsized gains into the head, which unties it from the embedding.

    A few huge channels leave no precision for the rest of their quantisation groups. The factors are
    powers of two, so unquantised logits keep every bit.
    """
    gains = np.abs(tensors["final_norm"].read())
    _, exponents = np.frexp(gains / (np.median(gains) or 1))
    factors = tuple(2.0 ** max(int(exponent) - 1, 0) for exponent in exponents)
    inverse = tuple(1 / factor for factor in factors)
    norm: Tensors = {
        name: _Scaled(tensors[name], inverse) for name in ("final_norm", "final_norm.bias") if name in tensors
    }
    return {**tensors, **norm, "head": _Scaled(tensors.get("head", tensors["embedding"]), factors)}


def random_tensors(description: Description) -> Tensors:
    """Seeded noise in the shapes that the config calls for."""
    tied = description.config.tie_word_embeddings
    _layout(description)  # raises if the family names the wrong tensors
    specs = description.architecture.tensors().values()
    return {spec.name: random_tensor(spec) for spec in specs if not (tied and spec.role == "head")}


def random_tensor(spec: TensorSpec) -> Tensor:
    """Seeded noise in the shape of one tensor."""
    return _Random(spec.name, spec.shape, spec.role == "bias")


def plain_names(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The same tensors, without the prefixes of wrappers, and with today's names for those of old norms."""
    return {_plain_name(name): tensor for name, tensor in stored.items()}


def family_name(name: str, family: Family) -> str:
    """The one name by which the family knows a stored tensor or module, however it was saved."""
    name = _plain_name(name)
    for alias, piece in family.aliases.items():
        name = name.replace(alias, piece)
    return name


def is_unused(name: str, family: Family) -> bool:
    """Whether the tensor of this plain name has no part in the forward pass."""
    return bool(_UNUSED.search(name) or (family.unused and re.search(family.unused, name)))


def refuse_quantised(description: Description, stored: Mapping[str, StoredTensor]) -> None:
    """Raises `ModelError` unless all the tensors that the forward pass might read are floats."""
    family = description.family
    for name, tensor in stored.items():
        if tensor.dtype not in FLOAT_SIZES and not is_unused(name, family):
            cause = "it is already quantised: " if description.says_quantised else ""
            raise ModelError(
                f"{cause}{tensor.name!r} is {tensor.dtype!r}, not bf16, fp16, fp32 or FP8; {USE_THE_ORIGINAL}"
            )


def stored_tensors(description: Description, stored: dict[str, StoredTensor]) -> Tensors:
    """Checks that the files hold just the tensors that the config calls for, in their shapes."""
    family = description.family
    # MLX saves Qwen3.5's norms with the offset added. As in MLX, convolutions of (channels, taps, 1) show it.
    from_mlx = any(name.endswith("conv1d.weight") and t.shape[2:] == (1,) for name, t in stored.items())
    norm_offset = 0.0 if from_mlx else family.norm_offset
    found = {
        family_name(name, family): tensor for name, tensor in stored.items() if not is_unused(name, family)
    }
    layout = _layout(description, found)

    # Tied weights may be stored under either name, or both. If both differ, they are not tied.
    embedding, head = (f"{family.tensors.get(part)}.weight" for part in ("embedding", "head"))
    if not description.architecture.has_head:
        found.pop(head, None)
    elif description.config.tie_word_embeddings:
        if head in found and (embedding not in found or same_values(found[embedding], found[head])):
            found[embedding] = found.pop(head)
        if head not in found:
            del layout[head]

    advice = "check that config.json belongs with the weights"
    if any(tensor.format == "mlx" for tensor in found.values()):
        advice = "MLX saved them, perhaps in a layout of its own, so name the model that it converted"
    tensors: Tensors = {}
    for their_name, parts in layout.items():
        if their_name not in found:
            raise ModelError(f"its weights lack {their_name}; {advice}")
        tensor = found.pop(their_name)
        transposed = family.transposed and parts[0].role == "projection"
        stacked = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        expected = stacked[::-1] if transposed else stacked
        if experts := _stacked_experts(parts, tensor):
            expected = (experts, stacked[0] // experts, *stacked[1:])
        flat = parts[0].role == "parameter" and tensor.shape
        if ((math.prod(tensor.shape),) if flat else tensor.shape) != expected:
            raise ModelError(
                f"{tensor.name} has shape {tensor.shape} where config.json implies {expected}; {advice}"
            )
        if experts:
            tensor = msgspec.structs.replace(tensor, shape=stacked)
        row = 0
        for part in sorted(parts, key=lambda part: part.expert or 0):
            offset = norm_offset if part.role == "norm" else 0.0
            source = tensor.held_open() if part.role == "table" else tensor
            tensors[part.name] = StoredPart(source, part.shape, row, transposed, offset)
            row += part.shape[0]
    if unexplained := found.keys() - _leftovers(description):
        raise ModelError(
            f"its weights hold {min(unexplained)!r}, which config.json does not account for; "
            "check that they belong together, and that it is a plain text-generation model"
        )
    if isinstance(widening := tensors.get("widening"), StoredPart):
        tensors["narrowing"] = msgspec.structs.replace(widening, shape=widening.shape[::-1], transposed=True)
    return tensors


def stored_table(path: Path, table: TensorSpec | None) -> Tensors:
    """A model's table, if it has one, from a file that holds it under our name."""
    if table is None:
        return {}
    stored = read_header(path).get(table.name)
    if stored is None or stored.shape != table.shape or stored.dtype not in FLOAT_SIZES:
        raise ModelError(f"{path.name} does not hold the table that config.json implies; copy it again")
    return {table.name: StoredPart(stored.held_open(), table.shape, 0, False, 0.0)}


def _leftovers(description: Description) -> set[str]:
    """The names of the tensors that the files may hold though no layer reads them."""
    return {
        description.family.tensors[part].format(layer) + suffix
        for part in description.family.leftovers
        for layer in range(len(description.architecture.layers))
        for suffix in (".weight", ".bias")
        if suffix == ".weight" or part in description.architecture.biases
    }


def _plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _stacked_experts(parts: list[TensorSpec], tensor: StoredTensor) -> int:
    """How many experts lie along the first axis of the tensor that holds these parts, or 0."""
    experts = len({part.expert for part in parts} - {None})
    return 0 if experts == 1 and len(tensor.shape) == 2 else experts


def _layout(description: Description, stored: Container[str] = ()) -> dict[str, list[TensorSpec]]:
    """For each tensor that the files should hold, the parts that are stacked in it.

    `stored` names those that they do hold, which tells the way in which they were saved.
    """
    family, model = description.family, description.architecture
    patterns = {**family.tensors, **family.optional_tensors}
    by_part = defaultdict(list)
    for spec in model.tensors().values():
        by_part[spec.part].append(spec)
    by_part.pop("narrowing", None)  # the transpose of another
    unread = family.tensors.keys() - by_part.keys() - {"head"}
    if unread and not family.changes:  # which may replace every layer that has a part
        raise ModelError(
            f"the family {model.model_type} names a tensor for {min(unread)!r}, which no layer reads"
        )
    if unnamed := by_part.keys() - patterns.keys():
        raise ModelError(f"the family {model.model_type} names no tensor for {min(unnamed)!r}")

    layout = defaultdict(list)
    for part, pattern in patterns.items():
        for spec in by_part[part]:
            suffix = "" if part in family.bare else ".bias" if spec.role == "bias" else ".weight"
            previous = (len(model.layers) if spec.layer is None else spec.layer) - 1
            name = pattern.format(spec.layer, previous=previous, expert=spec.expert)
            if (spec.layer, part) == (0, "attention_norm"):
                name = family.first_norm or name
            other_name = family.other_names.get(part, "").format(spec.layer)
            layout[other_name if other_name in stored else name + suffix].append(spec)
    return dict(layout)


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two matrices are equal. It reads a few rows at a time."""
    if first == second:
        return True
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    spans = (
        (row, min(row + _ROWS_AT_ONCE, first.shape[0])) for row in range(0, first.shape[0], _ROWS_AT_ONCE)
    )
    return all(np.array_equal(first.rows(*span), second.rows(*span)) for span in spans)
