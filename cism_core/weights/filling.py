"""Fills a model's weights by the shortest way: from a packed file, or else by packing its checkpoint."""

from pathlib import Path

from cism_core.api.errors import ModelError
from cism_core.api.options import Progress
from cism_core.loading.checkpoint import Checkpoint
from cism_core.loading.folder import PACKED_FILE
from cism_core.loading.manifest import Manifest, damaged
from cism_core.loading.outline import naming_failures
from cism_core.weights.calibration import calibrate
from cism_core.weights.catalog import supersede
from cism_core.weights.packed import Weights
from cism_core.weights.packed_cache import PackedFile, packing_key


def fill_weights(
    weights: Weights,
    checkpoint: Checkpoint,
    precision: str,
    kernel: str,
    threads: int,
    progress: Progress | None,
) -> tuple[str, Path | None]:
    """Fills the weights. Gives their checksum, and the file that holds them, if one does."""
    if manifest := checkpoint.manifest:
        with naming_failures(checkpoint.folder):
            _read_prepared(weights, checkpoint.folder, manifest, threads)
        return manifest.checksum, checkpoint.folder / PACKED_FILE
    if precision == "fp32" or checkpoint.random_weights:  # packing these is as quick as reading them
        return _pack(weights, checkpoint, kernel, threads, progress), None
    packed_file = PackedFile(checkpoint, precision, weights)
    checksum = packed_file.load(threads)
    if checksum is None:
        checksum = _pack(weights, checkpoint, kernel, threads, progress)
        if not packed_file.save(checksum):
            return checksum, None
    supersede(checkpoint, packed_file.name)
    return checksum, packed_file.path


def _read_prepared(weights: Weights, folder: Path, manifest: Manifest, threads: int) -> None:
    if manifest.packing_key != packing_key("", weights):
        raise ModelError("another release of CISM packed it in a layout that this one lacks; upgrade CISM")
    with (folder / PACKED_FILE).open("rb") as file:
        if weights.read(file, threads) != manifest.checksum:
            raise damaged(PACKED_FILE, "its checksum does not match")


def _pack(
    weights: Weights, checkpoint: Checkpoint, kernel: str, threads: int, progress: Progress | None
) -> str:
    progress = progress or (lambda stage, done: None)
    calibrated = not checkpoint.random_weights and any(place.four_bit for place in weights.plan)
    importance = calibrate(checkpoint, weights, kernel, threads, progress) if calibrated else {}
    weights.fill(checkpoint.tensors, importance, kernel, threads, progress)
    return weights.checksum(threads)
