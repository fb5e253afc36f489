"""Finds a model or an adapter, in a folder or on Hugging Face, and checks its config against its weights."""

import os
from pathlib import Path

from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.files import absolute_path, file_stamp, read_json
from cism_core.models.description import Description, describe
from cism_core.sources import pooling, safetensors
from cism_core.sources.adapter import adapter_text_files, merge_adapter
from cism_core.sources.adapter_config import AdapterConfig, read_adapter_config
from cism_core.sources.checkpoint import RANDOM_NOTICE, Checkpoint, Origin, text_reader
from cism_core.sources.classes import check_class
from cism_core.sources.folder import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    ADDED_TOKENS_FILE,
    MODULES_FILE,
    OPTIONAL_FILES,
    REQUIRED_FILES,
    VOCABULARY_FILE,
    check_listing,
    has_weights,
    is_adapter,
    is_prepared,
)
from cism_core.sources.fp8 import widen_fp8
from cism_core.sources.gguf.names import files_of_quant, is_gguf, split_files
from cism_core.sources.hub import DEFAULT_REVISION, Fetching, Location, find_snapshot, is_hub_id, names_under
from cism_core.sources.safetensors import StoredTensor
from cism_core.sources.tensors import (
    balance_head,
    plain_names,
    random_tensors,
    refuse_quantised,
    stored_tensors,
)
from cism_core.sources.text_files import text_files_in
from cism_core.sources.tower import read_tower

_ADAPTER_NOTICE = (
    "The adapter in its folder is applied to its weights. If they hold it already, remove its files."
)


def read_source(source: str, revision: str | None, fetching: Fetching) -> Checkpoint:
    """Opens an absolute path or a Hugging Face id, which it may download. Raises `ModelError`."""
    if os.path.isabs(source) and is_gguf(source):
        path = Path(source)
        return _read_gguf(Location(path.name, path.parent), split_files(path.name), fetching)
    place = _in_folder(Path(source)) if os.path.isabs(source) else find_snapshot(source, revision, fetching)
    if place.revision and (quant := source.partition(":")[2]):
        return _read_gguf(place, files_of_quant(names_under(place.folder), quant), fetching)
    names = os.listdir(place.folder)
    if not is_adapter(names):
        _check_model(place.folder, fetching)
        return _read_checkpoint(place, place, None, fetching.random_weights)
    check_listing(names, weights=not fetching.random_weights)
    adapter = read_adapter_config(place.folder)
    # As in transformers, the weights beside an adapter are its base in a folder, and not in a repository.
    if not place.revision and "config.json" in names and has_weights(names):
        _check_model(place.folder, fetching)
        checkpoint = _read_checkpoint(place, place, adapter, fetching.random_weights)
        return replace(checkpoint, notices=(*checkpoint.notices, _ADAPTER_NOTICE))
    return _read_checkpoint(place, _find_base(place, adapter, fetching), adapter, fetching.random_weights)


def _read_gguf(place: Location, names: list[str], fetching: Fetching) -> Checkpoint:
    from cism_core.sources.gguf.reading import read_gguf  # no other source needs its library

    return read_gguf(place, [place.folder / name for name in names], fetching.random_weights)


def _check_model(folder: Path, fetching: Fetching) -> None:
    """Checks a model that is no adapter. An unknown family is blamed before a missing file."""
    check_class(folder)
    check_listing(set(os.listdir(folder)) - {ADAPTER_CONFIG_FILE}, weights=not fetching.random_weights)
    describe(folder)


def _in_folder(folder: Path) -> Location:
    if not folder.is_dir():
        raise ModelError(
            "there is no such folder, or it is a file and not GGUF; name the folder that holds config.json"
        )
    return Location(folder.name, folder)


def _find_base(place: Location, adapter: AdapterConfig, fetching: Fetching) -> Location:
    """Finds an adapter's base as PEFT does, or beside it. A downloaded adapter may name only an id."""
    name = adapter.base_model_name_or_path
    if not name:
        raise ModelError(f"{ADAPTER_CONFIG_FILE} has no base_model_name_or_path; put its base's id there")
    if is_gguf(absolute_path(name)) or (":" in name and is_hub_id(name)):
        raise ModelError("its base is a GGUF file, which takes no adapter; name that file's original")
    paths = [] if place.revision else [absolute_path(name), absolute_path(place.folder / name)]
    folder = next(filter(os.path.exists, paths), None)
    try:
        base = _in_folder(folder) if folder else find_snapshot(name, adapter.revision, fetching)
        names = os.listdir(base.folder)
        if is_adapter(names) or is_prepared(names):
            raise ModelError("it is an adapter or a prepared folder, and not the original weights")
        _check_model(base.folder, fetching)
    except ModelError as error:
        raise ModelError(f"{ADAPTER_CONFIG_FILE} names {name!r} as its base, but {error}") from None
    return base


def _read_checkpoint(
    place: Location, whole: Location, adapter: AdapterConfig | None, random: bool
) -> Checkpoint:
    """Checks the files against each other. `whole` is an adapter's base, or else the same as `place`."""
    base = whole.folder
    adapter = None if random else adapter  # its tensors are not read, so its tokenizer might not fit
    modules = place.folder if adapter and (place.folder / MODULES_FILE).exists() else base
    text_files = text_files_in(base)
    watched = [base / name for name in (*REQUIRED_FILES, *OPTIONAL_FILES)]
    watched += [modules / name for name in pooling.module_files(modules, weights=not random)]
    if not random:
        watched += [base / safetensors.SINGLE_FILE, base / ADAPTER_CONFIG_FILE]
        watched += [base / name for name in safetensors.weight_files(base)]
    if text_files["tokenizer.json"].name == VOCABULARY_FILE:
        watched += [base / VOCABULARY_FILE, base / ADDED_TOKENS_FILE]
    if adapter:
        text_files |= adapter_text_files(place.folder, base)
        watched += [place.folder / ADAPTER_CONFIG_FILE, place.folder / ADAPTER_WEIGHTS_FILE]
        watched += [place.folder / name for name in (*REQUIRED_FILES, *OPTIONAL_FILES)]
    # They are stamped before they are read, so that a change during the reading is seen later too.
    stamps = {str(path): file_stamp(path) for path in watched}

    stored = None if random else plain_names(safetensors.read_folder(base))
    stored = stored and widen_fp8(stored, read_json(base / "config.json"))
    stored_names = tuple(stored or ())
    description = describe(base, stored_names)
    refuse_quantised(description, stored or {})
    if adapter and stored:
        stored = merge_adapter(place.folder, adapter, description, stored)
        if embedding := stored.get(f"{description.family.tensors['embedding']}.weight"):
            description = description.with_changes(vocab_size=embedding.shape[0])
    classifies = pooling.is_classifier(base, description, stored)
    has_head = not classifies and _has_head(modules, description, stored)
    description = description.with_changes(has_head=has_head)
    # A classifier's head is taken out first: every tensor that is left must be the architecture's.
    pooler = pooling.read_classifier(base, description, stored) if classifies else None

    tensors = random_tensors(description) if stored is None else stored_tensors(description, stored)
    if description.family.outsized_final_norm:
        tensors = balance_head(tensors)
    notices = [*description.notices, *dict.fromkeys(place.notices + whole.notices)]
    try:
        pooler = pooler or pooling.read_pooler(modules, description, tensors, random)
    except ModelError as error:
        if not has_head:
            raise
        notices.append(f"It generates text, and cannot embed or rerank: {error}.")
    try:
        tower = read_tower(base, description.architecture, stored, place.folder if adapter else None)
    except ModelError as error:
        if description.architecture.memory_length:
            raise
        tower = None
        notices.append(f"It reads text, and cannot see: {error}.")
    on_hub = [each for each in (place, whole) if each.revision]
    snapshots = tuple(f"{each.folder}/" for each in on_hub)
    return Checkpoint(
        model_id=place.model_id,
        source=place.model_id if place.revision else str(place.folder),
        revision=None if place.revision == DEFAULT_REVISION else place.revision,
        folder=place.folder,
        origin=Origin(
            commits={f"{each.model_id}@{each.revision}": each.folder.name for each in on_hub},
            stamps={path: stamp for path, stamp in stamps.items() if not path.startswith(snapshots)},
            complete=not place.notices and not whole.notices,
        ),
        stamps=stamps,
        architecture=replace(description.architecture, tied_head=has_head and "head" not in tensors),
        long_context=description.long_context,
        pooler=pooler,
        tensors=tensors,
        tower=tower if has_head else None,
        stored_names=stored_names,
        random_weights=random,
        notices=(*notices, *([RANDOM_NOTICE] if random else [])),
        text_files=text_files,
        read_text=text_reader(place.model_id, text_files, description),
    )


def _has_head(modules: Path, description: Description, stored: dict[str, StoredTensor] | None) -> bool:
    """Whether it can generate. A decoder saved for embedding can only if its head is tied or stored."""
    if not description.architecture.has_head:
        return False
    if stored is None or not (modules / MODULES_FILE).exists():
        return True
    return description.config.tie_word_embeddings or f"{description.family.tensors['head']}.weight" in stored
