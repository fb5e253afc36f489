"""Fills an opened model's weights, by reading or by packing them, and keeps what was packed in the store."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.api.options import LoadOptions, Progress
from cism_core.quant.norm_order import settle_norm_order
from cism_core.quant.packer import pack_model
from cism_core.quant.table import LookUp, table_reader
from cism_core.quant.tower import pack_tower
from cism_core.quant.weights import Weights
from cism_core.runtime.memory import check_room_to_load
from cism_core.runtime.model import Model, ModelSettings, choose_activations, choose_settings
from cism_core.sources.checkpoint import Checkpoint, have_changed, naming_failures
from cism_core.sources.folder import TABLE_FILE
from cism_core.sources.hub import Fetching
from cism_core.sources.tensors import stored_table
from cism_core.store import index
from cism_core.store.container import read_weights, usable_manifest, write_prepared
from cism_core.store.entry import read_entry
from cism_core.store.opening import OpenedModel, open_source
from cism_core.store.tower_file import tower_reader

# What a load leaves in the store. A draft model or a measurement leaves only a copy: its precision was not
# the user's choice, and so does not decide the library's.
Keep = Literal["choice", "copy", "nothing"]

_log = logging.getLogger("cism")


def load_model(
    opened: OpenedModel,
    options: LoadOptions,
    context_length: int | None,
    progress: Progress | None,
    keep: Keep,
) -> tuple[OpenedModel, Checkpoint, Model]:
    """The model in memory, with the files and the checkpoint that it came from in the end."""
    settings = choose_settings(opened.checkpoint, opened.precision, options)
    opened, weights = fill_weights(opened, settings, options.local_files_only, progress)
    if keep != "nothing":
        opened = keep_in_store(opened, weights, settings, chosen=keep == "choice")
    checkpoint = opened.checkpoint.for_context(context_length)
    look_up, read_tower = _table_reader(opened, weights), _tower_reader(opened, settings)
    return opened, checkpoint, Model(checkpoint, weights, look_up, settings, read_tower)


def fill_weights(
    opened: OpenedModel, settings: ModelSettings, local_files_only: bool, progress: Progress | None
) -> tuple[OpenedModel, Weights]:
    """The weights, and what they were read from: the source, if the store's copy proves damaged."""
    checkpoint, entry = opened.checkpoint, opened.entry
    check_room_to_load(checkpoint, opened.precision, packs=opened.manifest is None)
    if opened.manifest is None or checkpoint.random_weights:
        progress = progress or (lambda stage, done: None)
        checkpoint = settle_norm_order(checkpoint, settings.kernel, settings.threads, progress)
        return replace(opened, checkpoint=checkpoint), _pack(checkpoint, settings, progress)
    # A tokenizer takes as long to read as a small model's weights, so it gets one of the threads.
    with ThreadPoolExecutor(1, "cism-read") as pool:
        reading = pool.submit(read_weights, checkpoint, opened.manifest, max(1, settings.threads - 1))
        checkpoint.read_text()
    with naming_failures(checkpoint.model_id):
        try:
            return opened, reading.result()
        except ModelError as error:
            if entry is None or (local_files_only and not entry.has_source()):
                raise
            _log.warning(
                "The stored copy of %s cannot be used, so it is packed again: %s.", entry.name, error
            )
        del reading  # whose traceback holds the weights
        opened = open_source(
            entry, opened.precision, Fetching(local_files_only, False, progress, entry.origin.commits)
        )
    return fill_weights(opened, settings, local_files_only, progress)


def keep_in_store(
    opened: OpenedModel, weights: Weights, settings: ModelSettings, *, chosen: bool
) -> OpenedModel:
    """Adds a loaded model to the store. If that cannot be written, the next load only takes longer."""
    entry, checkpoint, precision = opened.entry, opened.checkpoint, opened.precision
    if entry is None or checkpoint.random_weights:
        return opened
    # At fp32, a copy would be larger than the source, and no quicker to read.
    is_new = opened.manifest is None and precision != "fp32"
    is_recorded = entry == read_entry(entry.folder) and precision not in entry.released_files.values()
    if not is_new and is_recorded and (precision in entry.chosen or not chosen):
        return opened
    try:
        write = partial(write_copy, opened, weights, settings) if is_new else None
        entry = index.record(entry, precision, write, chosen=chosen, prepared=False)
        if is_new and checkpoint.architecture.table and entry.copy_path(precision).exists():
            folder = entry.copy_path(precision)  # from now on the table is read from there
            checkpoint = replace(
                checkpoint,
                folder=folder,
                tensors=stored_table(folder / TABLE_FILE, checkpoint.architecture.table),
            )
    except OSError as error:
        if is_new:
            _log.warning("Cannot keep the packed weights in %s: %s.", entry.folder.parent, error.strerror)
    return replace(opened, checkpoint=checkpoint, entry=entry)


def write_copy(opened: OpenedModel, weights: Weights, settings: ModelSettings, folder: Path) -> None:
    """Writes a model into an empty folder, unless its files have changed since it was opened."""
    read_tower = _tower_reader(opened, settings)
    tower = read_tower() if read_tower else None
    write_prepared(folder, opened.checkpoint, weights, tower, opened.precision, opened.manifest)
    _check_unchanged(opened.checkpoint)


def _pack(checkpoint: Checkpoint, settings: ModelSettings, progress: Progress) -> Weights:
    checkpoint.read_text()  # so that a fault in those files comes before the long wait
    quantises = choose_activations(checkpoint, settings.precision) == "int8"
    weights = pack_model(
        checkpoint, settings.precision, quantises, settings.kernel, settings.threads, progress
    )
    _check_unchanged(checkpoint)
    return weights


def _check_unchanged(checkpoint: Checkpoint) -> None:
    if have_changed(checkpoint.stamps):
        raise ModelError(f"The files of {checkpoint.model_id!r} changed while it was packed; try again.")


def _tower_reader(opened: OpenedModel, settings: ModelSettings) -> Callable[[], Weights] | None:
    """What gives the weights of a model's tower: from a prepared folder if it has one, or else by packing."""
    checkpoint, entry, source = opened.checkpoint, opened.entry, opened.checkpoint.tower
    if source is None:
        return None
    folder, manifest, tower = checkpoint.folder, opened.manifest, source.modality.tower
    if entry and not manifest and entry.is_current(opened.precision):  # the copy that this load has written
        folder = entry.copy_path(opened.precision)
        manifest = usable_manifest(folder)

    def pack() -> Weights:
        weights = pack_tower(tower, source.tensors, opened.precision, settings.kernel, settings.threads)
        _check_unchanged(checkpoint)
        return weights

    if not (manifest and manifest.tower) or checkpoint.random_weights:
        return pack
    read, name = tower_reader(folder, manifest.tower, tower, settings.threads), checkpoint.model_id

    def read_or_explain() -> Weights:
        try:
            return read()
        except ModelError as error:
            if entry:
                index.mark_damaged(folder)
            advice = "Load it again." if entry else "Copy or prepare its folder again."
            raise ModelError(f"The tower of {name!r} cannot be used: {error}. {advice}") from None

    return read_or_explain


def _table_reader(opened: OpenedModel, weights: Weights) -> LookUp | None:
    """What looks up a model's table. A damaged row fails the step, and has the copy made again."""
    checkpoint, entry = opened.checkpoint, opened.entry
    read = table_reader(checkpoint.architecture.table, checkpoint.tensors, weights.tensors)
    if read is None:
        return None
    name, copy = (
        checkpoint.model_id,
        checkpoint.folder if entry and checkpoint.folder.parent == entry.folder else None,
    )

    def look_up(ids: list[int]) -> NDArray[np.float32]:
        try:
            return read(ids)
        except ModelError as error:
            if copy:
                index.mark_damaged(copy)
            advice = "Load it again." if entry else "Copy or prepare its folder again."
            raise ModelError(
                f"The per-layer embeddings of {name!r} cannot be used: {error}. {advice}"
            ) from None

    return look_up
