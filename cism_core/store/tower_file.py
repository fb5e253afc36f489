"""A prepared folder's tower, which has a file of its own so that a model can run without reading it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from cism_core.api.errors import ModelError
from cism_core.models.architecture import Architecture
from cism_core.models.tower import Tower
from cism_core.quant.weights import Layout, Weights, plan_of
from cism_core.sources.folder import TOWER_FILE
from cism_core.sources.safetensors import OpenFile
from cism_core.sources.tensors import random_tensor
from cism_core.sources.tower import TowerSource, describe_tower


class TowerRecord(msgspec.Struct, frozen=True):
    """What a manifest says of the tower."""

    settings: dict[str, Any]  # as in `TowerSource`, as is the next
    digest: str
    layout: Layout
    checksum: str


def open_tower(folder: Path, record: TowerRecord, text: Architecture, random_weights: bool) -> TowerSource:
    """A prepared folder's tower. Raises `ModelError`."""
    modality = describe_tower(folder, record.settings, text)
    specs = modality.tower.tensors() if random_weights else {}
    tensors = {name: random_tensor(spec) for name, spec in specs.items()}
    return TowerSource(modality, record.settings, tensors, partial(str, record.digest))


def tower_reader(folder: Path, record: TowerRecord, tower: Tower, threads: int) -> Callable[[], Weights]:
    """What reads the tower's weights, even once the folder has been removed or replaced."""
    file = OpenFile(folder / TOWER_FILE)

    def read() -> Weights:
        weights = Weights(plan_of(tower, record.layout), record.layout)
        try:
            weights.read(file.descriptor, threads)
        except OSError as error:
            raise ModelError(f"cannot read {TOWER_FILE}: {error.strerror}") from None
        if weights.checksum != record.checksum:
            raise ModelError(f"{TOWER_FILE} is damaged or was edited")
        return weights

    return read


def write_tower(folder: Path, source: TowerSource, weights: Weights) -> TowerRecord:
    """Writes the file, and gives its record."""
    (folder / TOWER_FILE).write_bytes(weights.memory.data)
    return TowerRecord(source.settings, source.digest(), weights.layout, weights.checksum)
