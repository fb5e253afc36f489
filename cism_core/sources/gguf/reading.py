"""Opens a model in GGUF. Its metadata is written out as its original's small files, and read as those are."""

import json
import math
from collections import Counter
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gguf import PoolingType
from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.files import Stamp, file_stamp
from cism_core.host.heap import trim_heap
from cism_core.models.description import Description, describe
from cism_core.models.pooling import Pooler
from cism_core.sources import pooling, safetensors
from cism_core.sources.checkpoint import RANDOM_NOTICE, Checkpoint, Origin, text_reader
from cism_core.sources.folder import MODULES_FILE
from cism_core.sources.gguf.config import architecture_name, config_of
from cism_core.sources.gguf.header import GgufTensor, Header, read_header
from cism_core.sources.gguf.tensors import gguf_tensors
from cism_core.sources.gguf.tokenizer import text_files_of
from cism_core.sources.hub import DEFAULT_REVISION, Location
from cism_core.sources.tensors import balance_head, random_tensors
from cism_core.sources.text_files import ModelText, text_files_in

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


class _Unpacked(NamedTuple):
    name: str  # llama.cpp's, of the architecture
    tensors: dict[str, GgufTensor]
    small_files: TemporaryDirectory[str]  # removed when nothing holds it


def read_gguf(place: Location, paths: list[Path], random_weights: bool) -> Checkpoint:
    """Checks the files of one model, which are in `place`. Raises `ModelError`."""
    stamps = {str(path): file_stamp(path) for path in paths}
    unpacked = _unpack(tuple(stamps.items()))
    folder = Path(unpacked.small_files.name)
    description = describe(folder)
    classifies = "cls.output.weight" in unpacked.tensors
    has_head = description.architecture.has_head and not classifies
    description = description.with_changes(has_head=has_head)
    tensors = gguf_tensors(unpacked.name, description.architecture, unpacked.tensors)
    tensors = random_tensors(description) if random_weights else tensors
    if description.family.outsized_final_norm:
        tensors = balance_head(tensors)
    if classifies:
        pooler: Pooler | None = _read_classifier(folder, description, unpacked.tensors)
    else:
        pooler = pooling.read_pooler(folder, description, tensors, random_weights)

    text_files = text_files_in(folder)
    read = text_reader(place.model_id, text_files, description)

    def read_text(_held: _Unpacked = unpacked) -> ModelText:
        return read()

    values: Counter[tuple[str, float]] = Counter()
    for tensor in unpacked.tensors.values():
        values[tensor.dtype, tensor.bits] += math.prod(tensor.shape)
    kind = values.most_common(1)[0][0]
    notices = [*description.notices, *([RANDOM_NOTICE] if random_weights else [])]
    if kind[1] < 8:
        notices.append(
            f"Its weights are mostly {kind[0]}. They keep that error, and take the memory of the precision "
            "that they run at. Its original would be more exact, and no larger in memory."
        )
    return Checkpoint(
        model_id=place.model_id,
        source=place.model_id if place.revision else str(paths[0].with_name(place.model_id)),
        revision=None if place.revision == DEFAULT_REVISION else place.revision,
        folder=place.folder,
        origin=Origin(commits={f"{place.model_id}@{place.revision}": place.folder.name})
        if place.revision
        else Origin(stamps=stamps),
        stamps=stamps,
        architecture=replace(description.architecture, tied_head=has_head and "head" not in tensors),
        long_context=description.long_context,
        pooler=pooler,
        tensors=tensors,
        rounded=kind[1] < 8,
        stored_names=(),
        random_weights=random_weights,
        notices=tuple(notices),
        text_files=text_files,
        read_text=read_text,
    )


@lru_cache(maxsize=8)  # a large vocabulary takes seconds to read
def _unpack(stamps: tuple[tuple[str, Stamp], ...]) -> _Unpacked:
    header = read_header([Path(path) for path, _ in stamps])
    files = {"config.json": json.dumps(config_of(header))} | text_files_of(header.fields)
    unpacked = _Unpacked(architecture_name(header), header.tensors, TemporaryDirectory(prefix="cism-gguf-"))
    folder = Path(unpacked.small_files.name)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    _write_modules(folder, header)
    del header, files
    trim_heap()
    return unpacked


def _write_modules(folder: Path, header: Header) -> None:
    """Writes an embedder's modules. As in llama.cpp, its vectors have the length 1."""
    name = architecture_name(header)
    stated = header.fields.get(f"{name}.pooling_type")
    mode = next((mode for kind, mode in _MODES.items() if stated == kind), None)
    if "cls.output.weight" in header.tensors or not (mode or "bert" in name):
        return
    modules: dict[str, tuple[str, object]] = {"pooling": ("Pooling", {"pooling_mode": mode or "mean"})}
    for path in ("dense_2", "dense_3"):
        if dense := header.tensors.get(f"{path}.weight"):
            modules[path] = "Dense", {"out_features": dense.shape[0], "activation_function": "Identity"}
            (folder / path).mkdir()
            weights = {"linear.weight": dense.rows(0, dense.shape[0])}
            safetensors.write_arrays(folder / path / safetensors.SINGLE_FILE, weights)
    for path, (_, config) in modules.items():
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
    listed = [("", "Transformer"), *((path, kind) for path, (kind, _) in modules.items()), ("", "Normalize")]
    (folder / MODULES_FILE).write_text(json.dumps([{"path": path, "type": kind} for path, kind in listed]))


def _read_classifier(folder: Path, description: Description, tensors: dict[str, GgufTensor]) -> Pooler:
    head = description.family.classifier
    if not description.architecture.is_encoder or "cls.weight" not in tensors:
        lost = "pooler's weights" if description.architecture.is_encoder else "input template"
        raise ModelError(f"it classifies or reranks, and GGUF does not keep its {lost}; name its original")
    stored: dict[str, safetensors.StoredTensor] = {}
    for theirs, ours in (("cls", head.dense), ("cls.norm", head.norm), ("cls.output", head.score)):
        for suffix in (".weight", ".bias"):
            if tensor := tensors.get(theirs + suffix):
                is_row = theirs + suffix == "cls.output.weight" and len(tensor.shape) == 1
                stored[f"{ours}{suffix}"] = replace(tensor, shape=(1, *tensor.shape)) if is_row else tensor
    return pooling.read_classifier(folder, description, stored)
