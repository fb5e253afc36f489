"""Gives the forward pass its tensors under its own names: from the files, or made up."""

import math
import re
import zlib
from collections import defaultdict

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.loading.description import Description
from cism_core.loading.folder import USE_THE_ORIGINAL
from cism_core.loading.safetensors import FLOAT_SIZES, StoredTensor
from cism_core.spec.architecture import Tensor, Tensors

Shape = tuple[int, ...]

# Wrapper classes put these before the names of the text model's tensors.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|_orig_mod)\.)*")
# Buffers that transformers recomputes, and the parts that only images pass through.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|^(vision_tower|multi_modal_projector)\.")


class _Slice(msgspec.Struct, frozen=True):
    """One part of a stored tensor, which may hold several, one after the other."""

    stored: StoredTensor
    shape: Shape
    first_row: int
    transposed: bool
    offset: float

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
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

    name: str
    shape: Shape

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        if len(self.shape) == 1:
            return np.full(stop - start, 0 if self.name.endswith(".bias") else 1, np.float32)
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
    norm = {
        name: _Scaled(tensor, inverse) for name, tensor in tensors.items() if name.startswith("final_norm")
    }
    return {**tensors, **norm, "head": _Scaled(tensors.get("head", tensors["embedding"]), factors)}


def random_tensors(description: Description) -> Tensors:
    tied = description.config.tie_word_embeddings
    return {
        name: _Random(name, shape)
        for parts in _layout(description).values()
        for name, shape in parts
        if not (tied and name == "head")
    }


def stored_tensors(description: Description, stored: dict[str, StoredTensor]) -> Tensors:
    """Checks that the files hold just the tensors that the config calls for, in their shapes."""
    family, layout = description.family, _layout(description)
    found = {_WRAPPERS.sub("", name): tensor for name, tensor in stored.items()}
    found = {name: tensor for name, tensor in found.items() if not _UNUSED.search(name)}
    for tensor in found.values():
        if tensor.dtype not in FLOAT_SIZES:
            raise ModelError(
                f"{tensor.name!r} is {tensor.dtype!r}, not bf16, fp16 or fp32; {USE_THE_ORIGINAL}"
            )

    # Tied weights may be stored under either name, or both. If both differ, they are not tied.
    embedding, head = (f"{family.tensors[part]}.weight" for part in ("embedding", "head"))
    if description.config.tie_word_embeddings:
        if head in found and (embedding not in found or _equal(found[embedding], found[head])):
            found[embedding] = found.pop(head)
        if head not in found:
            del layout[head]

    tensors: Tensors = {}
    for their_name, parts in layout.items():
        if their_name not in found:
            raise ModelError(f"its weights lack {their_name}; check that config.json belongs with them")
        tensor = found.pop(their_name)
        first_name, first_shape = parts[0]
        transposed = family.transposed and first_name[0].isdigit() and len(first_shape) == 2
        expected = (sum(shape[0] for _, shape in parts), *first_shape[1:])[:: -1 if transposed else 1]
        if tensor.shape != expected:
            raise ModelError(
                f"{tensor.name} has shape {tensor.shape} where config.json implies {expected}; "
                "check that they belong together"
            )
        row = 0
        for name, shape in parts:
            tensors[name] = _Slice(tensor, shape, row, transposed, family.norm_offset * name.endswith("norm"))
            row += shape[0]
    if found:
        raise ModelError(
            f"its weights hold {min(found)!r}, which config.json does not account for; "
            "check that they belong together, and that it is a plain text-generation model"
        )
    return tensors


def _layout(description: Description) -> dict[str, list[tuple[str, Shape]]]:
    """For each tensor that the files should hold, the names and shapes of the parts stacked in it."""
    config, family, model = description.config, description.family, description.architecture
    hidden, queries, keys = model.hidden_size, model.heads * model.head_size, model.kv_heads * model.head_size
    shapes: dict[str, Shape] = {
        "embedding": (model.vocab_size, hidden),
        "position_embedding": (model.max_context, hidden),
        "head": (model.vocab_size, hidden),
        "query": (queries, hidden),
        "key": (keys, hidden),
        "value": (keys, hidden),
        "query_norm": (model.head_size,),
        "key_norm": (model.head_size,),
        "output": (hidden, queries),
        "gate": (model.mlp_size, hidden),
        "up": (model.mlp_size, hidden),
        "down": (hidden, model.mlp_size),
        **dict.fromkeys(("attention_norm", "output_norm", "mlp_norm", "down_norm", "final_norm"), (hidden,)),
    }
    biased = {
        *family.biases,
        *(("query", "key", "value", "output") if config.attention_bias else ()),
        *(("gate", "up", "down") if config.mlp_bias else ()),
    }
    layout = defaultdict(list)
    for part, pattern in family.tensors.items():
        for layer in range(len(model.layers)) if "{}" in pattern else [None]:
            name = part if layer is None else f"{layer}.{part}"
            layout[f"{pattern.format(layer)}.weight"].append((name, shapes[part]))
            if part in biased:
                layout[f"{pattern.format(layer)}.bias"].append((f"{name}.bias", shapes[part][:1]))
    return dict(layout)


def _equal(first: StoredTensor, second: StoredTensor, step: int = 512) -> bool:
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    spans = ((row, min(row + step, first.shape[0])) for row in range(0, first.shape[0], step))
    return all(np.array_equal(first.rows(*span), second.rows(*span)) for span in spans)
