"""`cism prepare`: packing a model ahead of time, into the store or into a folder of the user's."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cism_core.api.errors import ModelError, SettingError
from cism_core.api.options import PRECISIONS, LoadOptions, Precision, Progress
from cism_core.files import absolute_path, short_digest
from cism_core.runtime.model import choose_settings
from cism_core.sources.checkpoint import Checkpoint
from cism_core.sources.folder import MANIFEST_FILE, PACKED_FILE
from cism_core.store import index
from cism_core.store.container import OWN_FILES, FirstManifest, list_files, read_manifest
from cism_core.store.entry import Entry, entry_key
from cism_core.store.loading import fill_weights, write_copy
from cism_core.store.names import matching_names
from cism_core.store.opening import OpenedModel, open_model
from cism_core.store.replacing import locked, replacing

_NAME = re.compile(r"\w[\w.:-]*(/\w[\w.:-]*)?")
_MAX_NAME = 200


class Prepared(NamedTuple):
    """What was prepared, and where it is."""

    name: str
    precision: Precision
    folder: Path


def prepare_model(
    model: str | Path,
    options: LoadOptions,
    progress: Progress | None = None,
    *,
    name: str | None = None,
    output: str | Path | None = None,
    force: bool = False,
) -> Prepared:
    """Packs the newest commit of a model, or its folder as it is now. Raises `ModelError` or `SettingError`.

    `force` lets it replace another model that has the `name`, or that is at `output`.
    """
    if name is not None and (not _NAME.fullmatch(name) or len(name) > _MAX_NAME):
        raise SettingError(
            f"{name!r} cannot be a name: use letters, digits, `.`, `-`, `_`, `:` and at most one `/`."
        )
    try:
        opened = open_model(model, options, progress, refresh=True)
    except ModelError as error:
        try:  # the store's copy may be all that is left of it
            opened = open_model(model, replace(options, local_files_only=True))
        except ModelError:
            raise error from None
    return _prepare(opened, options, progress, name, output, force)


def prepare_folder(
    checkpoint: Checkpoint,
    output: str | Path,
    precision: Precision | None = None,
    *,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> None:
    """Packs a model into a folder that needs nothing else to be served, as `cism prepare --output` does."""
    if checkpoint.random_weights:
        raise SettingError("A model of random weights cannot be prepared.")
    options = LoadOptions(precision=precision, revision=checkpoint.revision, threads=threads)
    _prepare(open_model(checkpoint.source, options, progress), options, progress, None, output, force)


def _prepare(
    opened: OpenedModel,
    options: LoadOptions,
    progress: Progress | None,
    name: str | None,
    output: str | Path | None,
    force: bool,
) -> Prepared:
    target = None if output is None else Path(os.path.realpath(absolute_path(output)))
    if target:
        _check_replaceable(target, opened, force)
    named = _named_entry(opened, name, force) if name else None
    settings = choose_settings(opened.checkpoint, opened.precision, options)
    opened, weights = fill_weights(opened, settings, options.local_files_only, progress)
    prepared = Prepared(opened.checkpoint.model_id, opened.precision, opened.checkpoint.folder)
    if target:
        was_version_1 = _is_version_1(target)
        _write_folder(target, opened, partial(write_copy, opened, weights, settings), force)
        if was_version_1:
            _remove_converted_copies(target)
        if _comes_from(opened.entry, target):  # what it was opened from is gone
            opened = open_model(target, options)
    if entry := named or opened.entry:
        has_copy = not named and (
            opened.manifest is not None or (target is not None and opened.precision == "fp32")
        )
        try:
            write = None if has_copy else partial(write_copy, opened, weights, settings)
            entry = index.record(entry, opened.precision, write, chosen=True, prepared=True)
        except OSError as error:
            if named or not target:
                advice = "set CISM_CACHE_DIR to a writable folder"
                raise SettingError(
                    f"Cannot write {entry.folder.parent}: {error.strerror}; {advice}."
                ) from None
        prepared = Prepared(entry.name, opened.precision, entry.copies().get(opened.precision, entry.folder))
    return prepared._replace(folder=target or prepared.folder)


def _named_entry(opened: OpenedModel, name: str, force: bool) -> Entry:
    """The entry that `--name` makes. With `force`, it takes the place of one that `--name` made before."""
    checkpoint, key = opened.checkpoint, entry_key(name.lower(), f"--name {name.lower()}")
    made_from = opened.entry or Entry(
        key=key, name=name, model_id=checkpoint.model_id, source=checkpoint.source, origin=checkpoint.origin
    )
    known = index.entries()
    holders = [entry for entry in known.values() if entry.key == key or matching_names(name, [entry.name])]
    for holder in holders:
        if (holder.source, holder.revision) != (made_from.source, made_from.revision) and not force:
            raise SettingError(
                f"{name} is the name of {holder.source or holder.name}; give --force to take it."
            )
    return replace(made_from, key=key, name=name, named=True)


def _check_replaceable(target: Path, opened: OpenedModel, force: bool) -> None:
    try:
        names = list_files(target)
    except FileNotFoundError:
        return
    except OSError as error:
        raise SettingError(f"Cannot write {target}: {error.strerror}.") from None
    is_prepared = MANIFEST_FILE in names or PACKED_FILE in names
    foreign = names - OWN_FILES if is_prepared else names
    if foreign:
        raise SettingError(
            f"{target} holds {min(foreign)}, which `cism prepare` did not write; name a new or empty folder."
        )
    if os.path.ismount(target) or target == Path.cwd():
        raise SettingError(
            f"{target} is in use as a mount or as the working folder; name a folder inside it."
        )
    if not force and _comes_from(opened.entry, target) and _is_version_1(target):
        raise SettingError(
            f"{target} may be the only copy of its weights, and converting can round them again; name a new "
            "folder, prepare the original, or give --force."
        )
    if is_prepared and not force and not _is_made_from(target, opened):
        raise SettingError(
            f"{target} may be the only copy of another model; give --force, or name a new folder."
        )


def _comes_from(entry: Entry | None, folder: Path) -> bool:
    return bool(
        entry and entry.source and not entry.from_hub and os.path.realpath(entry.source) == str(folder)
    )


def _is_version_1(folder: Path) -> bool:
    with suppress(ModelError):
        return isinstance(read_manifest(folder), FirstManifest)
    return False


def _remove_converted_copies(folder: Path) -> None:
    """A folder that is no longer of version 1 runs as it lies, so the store's copy of it is of no use."""
    for entry in index.entries().values():
        if _comes_from(entry, folder) and not entry.named:
            with suppress(OSError):
                index.remove(entry.key, PRECISIONS)


def _is_made_from(folder: Path, opened: OpenedModel) -> bool:
    """Whether a prepared folder is known to come from the same id or path as the model."""
    checkpoint = opened.checkpoint
    with suppress(ModelError):
        present = read_manifest(folder)
        if isinstance(present, FirstManifest):  # it has only the id, or the folder's name
            return present.original == checkpoint.source
        return present.source_digest == (
            opened.manifest.source_digest if opened.manifest else short_digest(checkpoint.source)
        )
    return False


def _write_folder(target: Path, opened: OpenedModel, write: Callable[[Path], None], force: bool) -> None:
    staging = target.with_name(
        f".{target.name}.cism-partial"
    )  # one name, so that a killed writer's is reused
    try:
        with locked(staging, wait=False):
            try:
                with replacing(target, staging) as folder:
                    write(folder)
                    _check_replaceable(target, opened, force)  # packing takes minutes
            finally:
                with suppress(OSError):
                    staging.rmdir()
    except BlockingIOError:
        raise SettingError(f"Another `cism prepare` is writing {target}.") from None
    except OSError as error:
        raise SettingError(f"Cannot write {target}: {error.strerror}.") from None
