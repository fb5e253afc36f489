"""From whatever names a model to the files that a load will read: the store's copy, or else the source."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cism_core.api.errors import ModelError, SettingError
from cism_core.api.options import (
    DEFAULT_PRECISION,
    NARROW_PRECISIONS,
    PRECISIONS,
    KvPrecision,
    LoadOptions,
    Precision,
    Progress,
)
from cism_core.files import Stamp, absolute_path, file_stamp
from cism_core.sources.checkpoint import Checkpoint, have_changed, naming_failures
from cism_core.sources.folder import is_prepared
from cism_core.sources.hub import (
    DEFAULT_REVISION,
    Fetching,
    cached_folder,
    cached_repositories,
    is_hub_id,
    split_address,
)
from cism_core.sources.reading import read_source
from cism_core.store.container import Manifest, read_prepared, usable_manifest
from cism_core.store.entry import Entry, entry_for, read_entry
from cism_core.store.index import entries
from cism_core.store.names import matching_names, resolve_name

_log = logging.getLogger("cism")


class OpenedModel(msgspec.Struct, frozen=True, kw_only=True):
    """A model at one precision, of which neither the tokenizer nor the weights have been read."""

    checkpoint: Checkpoint
    precision: Precision
    manifest: Manifest | None = None  # if the weights in `checkpoint.folder` need no packing
    entry: Entry | None = None  # None for such a folder if it is not the store's
    watched: dict[str, Stamp]  # the source's files

    @property
    def kv_precision(self) -> KvPrecision | None:
        """The default that packing chose for its KV cache, if it is packed."""
        measured = self.manifest and self.manifest.measurement
        return measured.kv_precision if measured and not self.checkpoint.random_weights else None

    def files_changed(self) -> bool:
        """Whether opening it again would give another model. It reads none of the model's files."""
        present = read_entry(self.entry.folder) if self.entry else None
        return have_changed(self.watched) or bool(
            self.entry and present and present.origin != self.entry.origin
        )


def open_model(
    model: str | Path,
    options: LoadOptions,
    progress: Progress | None = None,
    *,
    preferred: Precision | None = None,
    refresh: bool = False,
    prefer_source: bool = False,
) -> OpenedModel:
    """Finds or downloads a model, and checks its files. Raises `ModelError` or `SettingError`.

    Unless the options name a precision, it has the `preferred` one if it can. `refresh` takes the newest
    commit, or the folder as it is now. `prefer_source` takes a copy only if the source is gone.
    """
    if options.precision not in (None, *PRECISIONS):
        raise SettingError(f"Unknown precision {options.precision!r}: choose from {', '.join(PRECISIONS)}.")
    with naming_failures(Path(model).name if _is_path(model) else str(model)):
        entry = locate(model, options.revision)
        precision = options.precision or _default_precision(entry, preferred or DEFAULT_PRECISION)
        fetching = Fetching(
            options.local_files_only,
            options.random_weights,
            progress,
            {} if refresh else entry.origin.commits,
            refresh,
        )
        skips_copy = refresh or ((prefer_source or options.random_weights) and entry.has_source())
        opened = None if skips_copy else _current_copy(entry, precision, fetching)
        opened = opened or _source_or_copy(entry, precision, fetching, prefer_source)

    checkpoint = opened.checkpoint
    if options.precision not in (None, opened.precision) and not options.random_weights:
        raise SettingError(
            f"{checkpoint.model_id} was prepared at {opened.precision}, and cannot run at "
            f"{options.precision}: leave out --precision, or prepare the original again."
        )
    if (
        not options.precision
        and opened.precision in NARROW_PRECISIONS
        and not checkpoint.architecture.writes_text
    ):
        _log.warning(
            "%s runs at int8: %s is only for models that generate.", checkpoint.model_id, opened.precision
        )
        return open_model(model, replace(options, precision="int8"), progress, refresh=refresh)
    return replace(opened, precision=options.precision or opened.precision)


def open_checkpoint(
    model: str | Path,
    *,
    revision: str | None = None,
    local_files_only: bool = False,
    random_weights: bool = False,
    progress: Progress | None = None,
) -> Checkpoint:
    """Finds or downloads a model, and checks all of its files but the values of its weights."""
    options = LoadOptions(revision=revision, local_files_only=local_files_only, random_weights=random_weights)
    checkpoint = _with_kv_precisions(open_model(model, options, progress, prefer_source=True))
    checkpoint.read_text()
    return checkpoint


def outline_model(
    model: str | Path, *, revision: str | None = None, local_files_only: bool = False
) -> Checkpoint:
    """As `open_checkpoint`, but it leaves the tokenizer unread."""
    options = LoadOptions(revision=revision, local_files_only=local_files_only)
    return _with_kv_precisions(open_model(model, options, prefer_source=True))


def _with_kv_precisions(opened: OpenedModel) -> Checkpoint:
    """Its checkpoint, with what the store's copies or its own manifest say."""
    manifests = [opened.manifest]
    if entry := opened.entry and read_entry(opened.entry.folder):
        manifests += [usable_manifest(entry.copy_path(each)) for each in PRECISIONS if entry.is_current(each)]
    measured = {it.precision: it.measurement.kv_precision for it in manifests if it and it.measurement}
    return replace(opened.checkpoint, kv_precisions=measured)


def locate(model: str | Path, revision: str | None = None) -> Entry:
    """The entry that a name means, which may be one that the store does not have yet.

    A path that exists comes first, then a name in the store, and then a Hugging Face id.
    """
    known, path = entries(), absolute_path(model)
    if path.name in known and known[path.name].folder == path:
        return known[path.name]
    of_folder = entry_for(str(path))
    if _is_path(model) or (of_folder.key in known and not is_hub_id(str(model))):
        entry = of_folder
    else:
        name, revision = split_address(str(model), revision)
        by_name = {
            entry.name: entry for entry in sorted(known.values(), key=lambda entry: not entry.revision)
        }
        found = by_name.get(resolve_name(name, by_name) or "") if name == model else None
        if found and (found.named or not found.from_hub):
            entry = found
        elif not found and of_folder.key in known:  # such as `run2/final`, once that folder is gone
            entry = of_folder
        else:
            revision = None if revision == DEFAULT_REVISION else revision
            entry = entry_for(found.model_id if found else _with_owner(name, revision), revision)
    if revision and revision != entry.revision:
        raise ModelError("it is a folder or a name of your own, which has no revisions; leave out --revision")
    return replace(known.get(entry.key, entry), source=entry.source, model_id=entry.model_id)


def open_source(entry: Entry, precision: Precision, fetching: Fetching) -> OpenedModel:
    """Opens what an entry is made from. A prepared folder has its own precision."""
    if entry.source is None:
        raise ModelError("an earlier release did not record its folder; name that folder")
    if os.path.isdir(entry.source) and not entry.from_hub and is_prepared(os.listdir(entry.source)):
        checkpoint, manifest = read_prepared(Path(entry.source), entry.model_id, fetching.random_weights)
        precision = checkpoint.prepared_precision or precision
        if manifest:
            return OpenedModel(
                checkpoint=checkpoint, precision=precision, manifest=manifest, watched=checkpoint.stamps
            )
    else:
        checkpoint = read_source(entry.source, entry.revision, fetching)
    if (
        entry.named
        and not fetching.refresh
        and not fetching.random_weights
        and checkpoint.origin != entry.origin
    ):
        raise ModelError("its original has changed since it was given this name; prepare it again")
    entry = replace(entry, origin=checkpoint.origin)
    return OpenedModel(
        checkpoint=_as_named(checkpoint, entry), precision=precision, entry=entry, watched=_watched(entry)
    )


def _current_copy(entry: Entry, precision: Precision, fetching: Fetching) -> OpenedModel | None:
    may_gain_files = not entry.origin.complete and not entry.named and entry.has_source()
    if may_gain_files or not entry.is_current(precision):
        return None
    try:
        return _open_copy(entry, precision, fetching)
    except (ModelError, OSError) as error:
        _log.warning("The stored copy of %s cannot be used, so it is packed again: %s.", entry.name, error)
        return None


def _source_or_copy(
    entry: Entry, precision: Precision, fetching: Fetching, prefer_source: bool
) -> OpenedModel:
    """The source, unless a copy turns out to be made from just that, or is all that is left of it."""
    try:
        opened = open_source(entry, precision, fetching)
    except (ModelError, OSError):
        copy = entry.copies().get(precision)
        if not copy or fetching.refresh or entry.has_source():
            raise
        _log.warning("The original of %s is gone, so it runs as it was prepared.", entry.name)
        return _open_copy(entry, precision, fetching, copy)
    if opened.entry and not prefer_source and not fetching.random_weights:
        with suppress(ModelError, OSError):
            return _open_copy(opened.entry, opened.precision, fetching)
    return opened


def _open_copy(
    entry: Entry, precision: Precision, fetching: Fetching, outdated: Path | None = None
) -> OpenedModel:
    copy = outdated or entry.copy_path(precision)
    checkpoint, manifest = read_prepared(copy, entry.model_id, fetching.random_weights)
    checkpoint = replace(checkpoint, source=entry.source, revision=entry.revision, prepared_precision=None)
    return OpenedModel(
        checkpoint=_as_named(checkpoint, entry),
        precision=precision,
        manifest=manifest,
        entry=entry,
        watched=_watched(entry),
    )


def _as_named(checkpoint: Checkpoint, entry: Entry) -> Checkpoint:
    """A model with a name of its own is opened again by its entry, since its source may become another."""
    named = replace(checkpoint, model_id=entry.name, source=str(entry.folder), revision=None)
    return named if entry.named else checkpoint


def _watched(entry: Entry) -> dict[str, Stamp]:
    return {} if entry.named else {path: file_stamp(path) for path in entry.origin.stamps}


def _default_precision(entry: Entry, preferred: Precision) -> Precision:
    """A model that cannot be packed anew runs at a precision that it has."""
    copies = entry.copies()
    if not copies or preferred in copies or (not entry.named and entry.has_source()):
        return preferred
    return entry.precision if entry.precision in copies else next(iter(copies))


def _is_path(model: str | Path) -> bool:
    return isinstance(model, Path) or (model != "" and os.path.exists(absolute_path(model)))


def _with_owner(name: str, revision: str | None) -> str:
    """The id of the one downloaded model that a name without an owner fits; or else the name as it is."""
    if "/" in name or not is_hub_id(name):
        return name
    fitting = matching_names(name, cached_repositories())
    downloaded = [
        other for other in fitting if cached_folder(other, revision or DEFAULT_REVISION, weights=False)
    ]
    return resolve_name(name, downloaded) or name
