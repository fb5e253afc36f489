"""Listing and removing the store's models, as `cism list` and `cism rm` do."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from cism_core.api.errors import ModelError, SettingError
from cism_core.api.options import PRECISIONS, Precision
from cism_core.cache.block_files import noted_folders, remove_blocks
from cism_core.files import absolute_path, cache_folder
from cism_core.sources.hub import DEFAULT_REVISION, cached_repositories
from cism_core.store import index
from cism_core.store.container import usable_manifest
from cism_core.store.entry import Entry
from cism_core.store.opening import locate

PreparedState = Literal["ready", "outdated", "missing", "unknown"]


class PreparedModel(msgspec.Struct, frozen=True, kw_only=True):
    """A model of the store at one precision. docs/stored-models.md describes the fields."""

    name: str
    source: str | None
    revision: str | None
    commit: str | None
    precision: Precision
    disk_bytes: int
    download_bytes: int
    needs_source: bool
    path: str
    state: PreparedState
    divergence: float | None
    divergence_metric: str | None


class Removal(msgspec.Struct, frozen=True):
    """What `remove_model` removed."""

    source: str | None  # the model's id or folder; None if that is unknown, or if one precision was named
    packed: list[PreparedModel]
    prompt_bytes: int


def list_prepared() -> list[PreparedModel]:
    """Every model of the store at each of its precisions, by name."""
    return _listed(index.entries().values())


def find_prepared(name: str) -> list[PreparedModel]:
    """Those that belong to the one model which `name` means. Raises `ModelError` if several models fit."""
    return _listed(_entries_of(name)[1])


def remove_model(name: str, prompt_cache_dirs: Iterable[str | Path] = ()) -> Removal:
    """Removes a model from the store, with its saved prompts, and never its download or its folder.

    `name` may also be the `path` of one precision, to remove that alone. Prompts are looked for in
    `prompt_cache_dirs`, and wherever an engine with this store has saved any. An engine that has the
    model loaded is unharmed. Raises `ModelError` if there is nothing to remove, or if several fit.
    """
    try:
        for entry in index.entries().values():
            for model in _precisions_of(entry, {}):
                if absolute_path(model.path) == absolute_path(name):
                    index.remove(entry.key, [model.precision])
                    return Removal(None, [model], 0)
        located, found = _entries_of(name)
        packed, freed = _listed(found), 0
        # The prompts go first: while the entry is there, running this again finds them.
        if owner := str(located.folder) if located.named else located.source:
            folders = {*noted_folders(), *map(absolute_path, prompt_cache_dirs)}
            freed = sum(remove_blocks(folder, owner) for folder in folders)
        for entry in found:
            index.remove(entry.key, PRECISIONS)
    except OSError as error:
        raise SettingError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    if not found and not freed:
        raise ModelError(f"There are no packed weights or saved prompts of {name!r}; `cism list` shows all.")
    return Removal(located.source, packed, freed)


def _entries_of(name: str) -> tuple[Entry, list[Entry]]:
    """The entry that a name means, and all that are of the same model: at any revision, or by any path."""

    def identity(entry: Entry) -> str:
        if entry.named or entry.source is None:
            return entry.key
        return entry.source if entry.from_hub else os.path.realpath(entry.source)

    located = locate(name)
    found = index.entries().values()
    return located, [
        entry for entry in found if entry.key == located.key or identity(entry) == identity(located)
    ]


def _listed(entries: Iterable[Entry]) -> list[PreparedModel]:
    entries = list(entries)
    repositories = cached_repositories() if any(entry.origin.commits for entry in entries) else {}
    downloads = {name: repository.size_on_disk for name, repository in repositories.items()}
    models = (model for entry in entries for model in _precisions_of(entry, downloads))
    return sorted(models, key=lambda model: (model.name.lower(), model.revision or "", model.precision))


def _precisions_of(entry: Entry, downloads: Mapping[str, int]) -> Iterator[PreparedModel]:
    copies = entry.copies()
    released = {precision: cache_folder() / name for name, precision in entry.released_files.items()}
    for precision in {*entry.chosen, *copies, *released}:
        path = copies.get(precision) or released.get(precision) or entry.copy_path(precision)
        state: PreparedState
        manifest = usable_manifest(path) if precision in copies else None
        if precision in copies and not manifest:  # it is damaged, or in a format that this build lacks
            state = "outdated" if entry.has_source() else "missing"
        elif manifest:
            state = "ready" if entry.is_current(precision) or not entry.has_source() else "outdated"
        else:
            state = "ready" if entry.has_source() else "missing" if entry.source else "unknown"
        measured = manifest.from_original if manifest else None
        yield PreparedModel(
            name=entry.name,
            source=entry.source,
            revision=entry.revision,
            commit=entry.origin.commits.get(f"{entry.source}@{entry.revision or DEFAULT_REVISION}"),
            precision=precision,
            disk_bytes=disk_bytes(path),
            download_bytes=sum(downloads.get(re.split("[:@]", name)[0], 0) for name in entry.origin.commits),
            needs_source=not manifest or state == "outdated",
            path=str(path),
            state=state,
            divergence=measured.divergence if measured else None,
            divergence_metric=measured.metric if measured else None,
        )


def disk_bytes(path: Path) -> int:
    """The size of a file, or of those in a folder. What is removed meanwhile counts for nothing."""
    with suppress(OSError):
        return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    return 0
