"""Finds a model's tower among its files."""

import math
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.files import read_json
from cism_core.media.families import TOWERS
from cism_core.media.modality import Modality
from cism_core.models.architecture import Architecture
from cism_core.models.families.seeing import has_tower
from cism_core.models.tensors import Tensor, Tensors, pieces_of
from cism_core.sources.folder import PREPROCESSOR_FILE, PROCESSOR_FILE
from cism_core.sources.safetensors import FLOAT_SIZES, StoredTensor
from cism_core.sources.tensors import StoredPart, random_tensor


class TowerSource(msgspec.Struct, frozen=True):
    """A model's tower, whose weights have yet to be read."""

    modality: Modality
    settings: dict[str, Any]  # those of its processor, which a prepared folder keeps
    tensors: Tensors  # empty if they are packed in a prepared folder
    digest: Callable[[], str]  # of its original weights, which the first call may have to read


class _Files:
    """The stored tensors, as `modality.Files`."""

    def __init__(self, stored: dict[str, StoredTensor]) -> None:
        # transformers 4 saved Gemma 3's tower one level deeper than transformers 5 does.
        self._stored = {name.replace("tower.vision_model.", "tower."): it for name, it in stored.items()}

    def part(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        place: tuple[int, int] = (0, 1),
        transposed: bool = False,
        offset: float = 0.0,
    ) -> Tensor:
        tensor, (index, count) = self._find(name), place
        stacked = (count * shape[0], *shape[1:])
        expected = stacked[::-1] if transposed else stacked
        if math.prod(tensor.shape) != math.prod(expected) or (
            len(tensor.shape) < 3 and tensor.shape != expected
        ):
            raise ModelError(f"{tensor.name} has shape {tensor.shape} where config.json implies {expected}")
        return StoredPart(replace(tensor, shape=expected), shape, index * shape[0], transposed, offset)

    def number(self, name: str) -> float:
        tensor = self._find(name)
        if math.prod(tensor.shape) != 1:
            raise ModelError(f"{tensor.name} must be one number")
        return float(replace(tensor, shape=(1,)).rows(0, 1)[0])

    def _find(self, name: str) -> StoredTensor:
        if name not in self._stored or self._stored[name].dtype not in FLOAT_SIZES:
            raise ModelError(f"its weights lack {name} in bf16, fp16 or fp32")
        return self._stored[name]


def read_tower(
    folder: Path, text: Architecture, stored: dict[str, StoredTensor] | None, adapter: Path | None = None
) -> TowerSource | None:
    """The tower that a folder's config describes, if any. Without `stored` its weights are random.

    Raises `ModelError`. An `adapter`'s folder may have settings of its own for the processor.
    """
    config = read_json(folder / "config.json")
    if text.model_type not in TOWERS or not (text.memory_length or has_tower(config)):
        return None
    settings = (adapter and _read_settings(adapter)) or _read_settings(folder)
    if not settings:
        raise ModelError(f"it has no {PREPROCESSOR_FILE}")
    modality = describe_tower(folder, settings, text)
    specs = modality.tower.tensors()
    if stored is None:
        return TowerSource(
            modality, settings, {name: random_tensor(spec) for name, spec in specs.items()}, str
        )
    files = _Files(stored)
    tensors = {name: modality.tensor(spec, files) for name, spec in specs.items()}
    for name, spec in specs.items():
        if spec.role == "parameter":  # which a family may refuse for its values
            tensors[name].read()
    return TowerSource(modality, settings, tensors, cache(partial(_digest, tensors)))


def describe_tower(folder: Path, settings: dict[str, Any], text: Architecture) -> Modality:
    """What a folder's config and these settings say of its tower. Raises `ModelError`."""
    return TOWERS[text.model_type](read_json(folder / "config.json"), settings, text)


def _read_settings(folder: Path) -> dict[str, Any]:
    """Those of the processor's inputs, which transformers 5 keeps in the processor's own file."""
    whole = read_json(folder / PROCESSOR_FILE)
    nested = whole.get("image_processor") or whole.get("feature_extractor")
    settings = nested if isinstance(nested, dict) else read_json(folder / PREPROCESSOR_FILE)
    return {name: value for name, value in settings.items() if value is not None and name != "mel_filters"}


def _digest(tensors: Tensors) -> str:
    total = 0
    for tensor in tensors.values():
        for start, stop in pieces_of(tensor.shape) if len(tensor.shape) > 1 else [(0, tensor.shape[0])]:
            total = zlib.crc32(tensor.read(start, stop).data, total)
    return f"{total:08x}"
