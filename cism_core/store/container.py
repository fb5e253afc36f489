"""The prepared folder: all that a model needs, in the store or wherever `--output` put it.

docs/formats.md describes it. Users delete the original, so every version of it must open for ever.
"""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec
from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.api.options import Precision
from cism_core.files import file_stamp, short_digest
from cism_core.models.description import describe
from cism_core.models.families.fwkv import is_pre_norm_fwkv, with_pre_norm
from cism_core.quant.measurement import Measurement
from cism_core.quant.weights import Layout, Weights, plan_of
from cism_core.sources.checkpoint import RANDOM_NOTICE, Checkpoint, Origin, text_reader
from cism_core.sources.classes import check_class
from cism_core.sources.first_prepared import read_version_1
from cism_core.sources.folder import (
    MANIFEST_FILE,
    PACKED_FILE,
    PREPARE_AGAIN,
    TABLE_FILE,
    TEMPLATE_FOLDER,
    TEXT_FILES,
    TOWER_FILE,
    VOCABULARY_FILE,
)
from cism_core.sources.safetensors import write_matrix
from cism_core.sources.tensors import random_tensors, stored_table
from cism_core.sources.text_files import text_files_in, tokenizer_source
from cism_core.store.pooler_file import POOLER_FILE, PoolerRecord, read_pooler, write_pooler
from cism_core.store.tower_file import TowerRecord, open_tower, write_tower

VERSION = 2
OWN_FILES = frozenset({MANIFEST_FILE, PACKED_FILE, POOLER_FILE, TABLE_FILE, TOWER_FILE, *TEXT_FILES})


class _Envelope(msgspec.Struct):
    version: int
    sha256: str = ""  # of the text of `contents`
    contents: msgspec.Raw = msgspec.Raw()


class FileRecord(msgspec.Struct, frozen=True):
    """What one of the folder's files must be."""

    size: int
    sha256: str | None  # None for weights, which `Manifest.checksum` covers as they are read


class _Contents(msgspec.Struct, frozen=True, kw_only=True):
    """What a folder of any version holds, and all that was worked out from the original's weights."""

    original: str  # the id or the folder's name, for people
    precision: Precision
    checksum: str  # of the packed weights
    files: dict[str, FileRecord]
    vocab_size: int  # an adapter may have changed it
    has_head: bool
    tied_head: bool
    pooler: PoolerRecord | None
    notices: tuple[str, ...]
    stored_names: tuple[str, ...]  # the original's tensors, which tell the parts that are optional


class FirstManifest(_Contents, frozen=True, kw_only=True):
    """The manifest of version 1, whose weights must be packed again."""

    packing_key: str


class Manifest(_Contents, frozen=True, kw_only=True):
    """The manifest of a folder whose weights run as they lie."""

    source_digest: str  # of the id or the folder's path
    layout: Layout
    measurement: Measurement | None
    rounded: bool  # as in `Checkpoint`
    pre_norm: bool = False  # it is an FWKV whose norms were found to come before each sublayer
    tower: TowerRecord | None = None

    @property
    def from_original(self) -> Measurement | None:
        """The measurement, if it was taken against the original."""
        return None if self.rounded else self.measurement


def read_manifest(folder: Path) -> Manifest | FirstManifest:
    """A prepared folder's manifest. Raises `ModelError` if it is missing, damaged or from a later release."""
    try:
        envelope = msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=_Envelope)
        if envelope.version > VERSION:
            raise ModelError(
                f"{MANIFEST_FILE} is of version {envelope.version}, and this CISM reads up to {VERSION}; "
                "upgrade CISM"
            )
        if envelope.version < 1 or hashlib.sha256(envelope.contents).hexdigest() != envelope.sha256:
            raise _damaged(MANIFEST_FILE, "its checksum does not match")
        manifest = _decode_contents(envelope)
    except OSError as error:
        raise _unreadable(MANIFEST_FILE, error) from None
    except (ValueError, RecursionError) as error:
        raise _damaged(MANIFEST_FILE, str(error)) from None
    others = manifest.files.keys() - TEXT_FILES
    if any(PurePosixPath(name).name != name or not name.isprintable() for name in others):
        raise _damaged(MANIFEST_FILE, "it names a file that is not beside it")
    return manifest


def usable_manifest(folder: Path) -> Manifest | None:
    """A folder's manifest, if this build can read it and run the weights as they lie."""
    with suppress(ModelError):
        if isinstance(manifest := read_manifest(folder), Manifest):
            return manifest
    return None


def _decode_contents(envelope: _Envelope) -> Manifest | FirstManifest:
    try:
        if envelope.version == 1:
            return msgspec.json.decode(envelope.contents, type=FirstManifest)
        return msgspec.json.decode(envelope.contents, type=Manifest)
    except msgspec.ValidationError as error:  # its checksum is right, so this is no damage
        raise ModelError(
            f"another version of CISM wrote {MANIFEST_FILE} ({error}); upgrade CISM, or prepare the original"
        ) from None


def read_prepared(folder: Path, model_id: str, random_weights: bool) -> tuple[Checkpoint, Manifest | None]:
    """Opens a prepared folder, and checks all of it but the values of its weights. Raises `ModelError`.

    One of version 1 gives no manifest: like any source, it has tensors that are still to be packed.
    """
    stamps = {str(folder / name): file_stamp(folder / name) for name in OWN_FILES}
    manifest = read_manifest(folder)
    _check_files(folder, manifest)
    if manifest.pooler:  # version 1 did not check the class, and only wrong vectors would go unseen
        check_class(folder)
    description = describe(folder, manifest.stored_names)
    description = replace(
        description, config=replace(description.config, tie_word_embeddings=manifest.tied_head)
    )
    description = description.with_changes(vocab_size=manifest.vocab_size, has_head=manifest.has_head)
    architecture, text_files = (
        replace(description.architecture, tied_head=manifest.tied_head),
        text_files_in(folder),
    )
    if isinstance(manifest, Manifest) and manifest.pre_norm:
        architecture = with_pre_norm(architecture)
    if random_weights:
        tensors = random_tensors(description)
    elif isinstance(manifest, Manifest):
        tensors = stored_table(folder / TABLE_FILE, architecture.table)
    else:
        tensors = read_version_1(
            folder, architecture, manifest.precision, manifest.packing_key, manifest.checksum
        )
    tower = manifest.tower if isinstance(manifest, Manifest) else None
    checkpoint = Checkpoint(
        model_id=model_id,
        source=str(folder),
        folder=folder,
        origin=Origin(stamps=stamps),
        stamps=stamps,
        architecture=architecture,
        long_context=description.long_context,
        pooler=read_pooler(folder, manifest.pooler) if manifest.pooler else None,
        tensors=tensors,
        tower=open_tower(folder, tower, architecture, random_weights) if tower else None,
        rounded=manifest.rounded if isinstance(manifest, Manifest) else manifest.precision != "fp32",
        stored_names=manifest.stored_names,
        random_weights=random_weights,
        prepared_precision=manifest.precision,
        notices=(*manifest.notices, *([RANDOM_NOTICE] if random_weights else [])),
        text_files=text_files,
        read_text=text_reader(model_id, text_files, description),
    )
    return checkpoint, manifest if isinstance(manifest, Manifest) else None


def read_weights(checkpoint: Checkpoint, manifest: Manifest, threads: int) -> Weights:
    """Reads a prepared folder's weights, in the formats and places that it lists. Raises `ModelError`."""
    weights = Weights(plan_of(checkpoint.architecture, manifest.layout), manifest.layout)
    weights.measurement = manifest.measurement
    try:
        with (checkpoint.folder / PACKED_FILE).open("rb") as file:
            weights.read(file.fileno(), threads)
    except OSError as error:
        raise _unreadable(PACKED_FILE, error) from None
    if weights.checksum != manifest.checksum:
        raise _damaged(PACKED_FILE, "its checksum does not match")
    return weights


def write_prepared(
    folder: Path,
    checkpoint: Checkpoint,
    weights: Weights,
    tower_weights: Weights | None,
    precision: Precision,
    copied: Manifest | None,
) -> None:
    """Fills an empty folder. `copied` is the manifest of the prepared folder that it is made from, if any."""
    for name, path in checkpoint.text_files.items():
        if path.name == VOCABULARY_FILE:
            (folder / name).write_bytes(tokenizer_source(checkpoint.text_files))
        elif path.exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    (folder / PACKED_FILE).write_bytes(weights.memory.data)
    architecture = checkpoint.architecture
    if table := architecture.table:
        write_matrix(folder / TABLE_FILE, table.name, checkpoint.tensors[table.name])
    pooler = write_pooler(folder, checkpoint.pooler) if checkpoint.pooler else None
    tower = (
        write_tower(folder, checkpoint.tower, tower_weights) if checkpoint.tower and tower_weights else None
    )
    manifest = Manifest(
        original=copied.original if copied else ascii(checkpoint.model_id)[1:-1],
        source_digest=copied.source_digest if copied else short_digest(checkpoint.source),
        precision=precision,
        checksum=weights.checksum,
        files={name: _record_file(folder / name) for name in sorted(list_files(folder))},
        vocab_size=architecture.vocab_size,
        has_head=architecture.has_head,
        tied_head=architecture.tied_head,
        pooler=pooler,
        notices=copied.notices if copied else checkpoint.notices,
        stored_names=checkpoint.stored_names,
        layout=weights.layout,
        measurement=weights.measurement,
        rounded=checkpoint.rounded,
        pre_norm=is_pre_norm_fwkv(architecture),
        tower=tower,
    )
    contents = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
    envelope = _Envelope(VERSION, hashlib.sha256(contents).hexdigest(), msgspec.Raw(contents))
    (folder / MANIFEST_FILE).write_bytes(msgspec.json.encode(envelope))


def list_files(folder: Path) -> set[str]:
    """The names in a folder. The folder of named templates is given as the paths in it."""
    names = set(os.listdir(folder))
    if (folder / TEMPLATE_FOLDER).is_dir():
        names.remove(TEMPLATE_FOLDER)
        names.update(f"{TEMPLATE_FOLDER}/{name}" for name in os.listdir(folder / TEMPLATE_FOLDER))
    return names


def _check_files(folder: Path, manifest: _Contents) -> None:
    """Raises `ModelError` unless the files are as recorded. Of the weights, it checks only the size."""
    for name, record in manifest.files.items():
        try:
            found = _record_file(folder / name)
        except OSError as error:
            raise _unreadable(name, error) from None
        if found.size != record.size:
            raise _damaged(name, f"it has {found.size:,} bytes and not {record.size:,}")
        if found != record:
            raise _damaged(name, "its checksum does not match")
    for name in TEXT_FILES:
        if name not in manifest.files and (folder / name).exists():
            raise ModelError(f"{name} was added after it was prepared, and would change it; remove that file")


def _record_file(path: Path) -> FileRecord:
    if path.name in (PACKED_FILE, TABLE_FILE, TOWER_FILE):
        return FileRecord(path.stat().st_size, None)
    with path.open("rb") as file:
        return FileRecord(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def _damaged(name: str, reason: str) -> ModelError:
    return ModelError(f"{name} is damaged or was edited ({reason}); {PREPARE_AGAIN}")


def _unreadable(name: str, error: OSError) -> ModelError:
    if isinstance(error, FileNotFoundError):
        return ModelError(f"it is a prepared folder that lacks {name}; {PREPARE_AGAIN}")
    return ModelError(f"cannot read {name}: {error.strerror}")
