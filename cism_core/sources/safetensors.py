"""Reads safetensors files: an 8-byte length, a JSON header of that length, then the data.

Data is read, not mapped: no file page stays in the process, and a file that shrinks is an error
instead of a crash.
"""

import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.files import convert, read_json
from cism_core.models.tensors import Tensor

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_SIZES = {"F32": 4, "F16": 2, "BF16": 2}
_MAX_HEADER = 100_000_000  # the format's own limit
_ROWS_AT_ONCE = 64

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass
class OpenFile:
    """A file descriptor that is closed when this object is collected. Any thread may read it."""

    path: Path

    def __post_init__(self) -> None:
        try:
            self.descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise _unreadable(self.path, error) from None
        weakref.finalize(self, os.close, self.descriptor)


class StoredTensor(msgspec.Struct, frozen=True):
    """Where a tensor lies."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    format: str | None = None  # the library that saved it, if its file says
    file: OpenFile | None = None  # without one, each read opens `path`

    @property
    def is_readable(self) -> bool:
        """Whether it can be read as floats."""
        return self.dtype in FLOAT_SIZES

    def held_open(self) -> "StoredTensor":
        """The same tensor, which can still be read once its file has been removed or replaced."""
        return msgspec.structs.replace(self, file=OpenFile(self.path))

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """Those rows of a matrix, or those values of a vector."""
        width = math.prod(self.shape[1:])
        return self._read([start * width], (stop - start) * width).reshape(stop - start, *self.shape[1:])

    def columns(self, start: int, stop: int) -> NDArray[np.float32]:
        """Those columns of a matrix, as rows."""
        height, width = self.shape
        return np.ascontiguousarray(self._read(range(start, start + height * width, width), stop - start).T)

    def read_bytes(self, starts: Sequence[int], count: int) -> NDArray[np.uint8]:
        """`count` of its bytes from each of `starts`: (len(starts), count)."""
        raw = np.empty((len(starts), count), np.uint8)
        file = self.file or OpenFile(self.path)
        try:
            for start, run in zip(starts, raw, strict=True):
                if os.preadv(file.descriptor, [run.data], self.offset + start) != run.size:
                    raise damaged(self.path, f"it ends inside {self.name!r}")
        except OSError as error:
            raise _unreadable(self.path, error) from None
        return raw

    def _read(self, starts: Sequence[int], count: int) -> NDArray[np.float32]:
        """`count` values from each of `starts`: (len(starts), count)."""
        size = FLOAT_SIZES[self.dtype]
        raw = self.read_bytes([start * size for start in starts], count * size)
        if self.dtype == "BF16":  # the upper half of a float32
            widened: NDArray[np.uint32] = np.left_shift(raw.view("<u2"), 16, dtype=np.uint32)
            return widened.view(np.float32)
        return raw.view(f"<f{size}").astype(np.float32, copy=False)


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the folder's weights."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    names = sorted(set(convert(read_json(folder / INDEX_FILE), _Index, INDEX_FILE).weight_map.values()))
    for name in names:
        if Path(name).name != name or not name.isprintable():
            raise ModelError(f"{INDEX_FILE} names {name!r}, which is not a file beside it")
    return names


def read_folder(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of all the folder's shards, by name."""
    tensors: dict[str, StoredTensor] = {}
    for filename in weight_files(folder):
        shard = read_header(folder / filename)
        if repeated := tensors.keys() & shard.keys():
            raise damaged(folder / filename, f"another shard also holds {min(repeated)!r}")
        tensors |= shard
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name. Raises `ModelError` unless they cover its data exactly."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            if prefix == b"version ":
                raise ModelError(f"{path.name} is only a Git LFS pointer; run `git lfs pull` in its folder")
            length = int.from_bytes(prefix, "little")
            if length > min(size - 8, _MAX_HEADER):
                raise damaged(path, "its header does not fit in it")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(header.pop("__metadata__", b"null"))
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its header is not valid: {error}") from None

    data_start = 8 + length
    covered = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = entry.data_offsets
        if start != covered or end < start:
            raise damaged(path, f"{name!r} does not start where the tensor before it ends")
        each = 1 if entry.dtype.startswith("F8") else FLOAT_SIZES.get(entry.dtype)
        if each and end - start != math.prod(entry.shape) * each:
            raise damaged(path, f"the length of {name!r} does not match its shape")
        covered = end
    if data_start + covered != size:
        raise damaged(path, f"it has {size:,} bytes where its header needs {data_start + covered:,}")
    format = str(metadata["format"]) if isinstance(metadata, dict) and "format" in metadata else None
    return {
        name: StoredTensor(name, path, entry.dtype, entry.shape, data_start + entry.data_offsets[0], format)
        for name, entry in entries.items()
    }


def write_arrays(path: Path, arrays: Mapping[str, NDArray[np.float32]]) -> None:
    """Writes a file of fp32 tensors."""
    entries, start = {}, 0
    for name, values in arrays.items():
        entries[name] = _Entry("F32", values.shape, (start, start + values.nbytes))
        start += values.nbytes
    _write(path, entries, arrays.values())


def write_matrix(path: Path, name: str, matrix: Tensor) -> None:
    """Writes a file of one matrix, a few rows at a time: in bf16 if that loses nothing, and else in fp32."""

    def pieces() -> Iterator[NDArray[np.uint32]]:
        for start in range(0, matrix.shape[0], _ROWS_AT_ONCE):
            yield matrix.read(start, start + _ROWS_AT_ONCE).view(np.uint32)

    dtype = "F32" if any((bits & 0xFFFF).any() for bits in pieces()) else "BF16"
    size = math.prod(matrix.shape) * FLOAT_SIZES[dtype]
    data = ((bits >> 16).astype("<u2") if dtype == "BF16" else bits for bits in pieces())
    _write(path, {name: _Entry(dtype, matrix.shape, (0, size))}, data)


def _write(path: Path, entries: Mapping[str, _Entry], data: Iterable[NDArray[np.generic]]) -> None:
    header = msgspec.json.encode(entries)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(values.tobytes() for values in data)


def damaged(path: Path, reason: str) -> ModelError:
    """The error for a file of weights that is not whole."""
    return ModelError(f"{path.name} is truncated or damaged ({reason}); delete it and download it again")


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path.name}: {error.strerror}")
