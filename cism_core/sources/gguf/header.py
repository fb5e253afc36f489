"""Reads what GGUF files say of themselves, and where their tensors lie."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.sources.safetensors import StoredTensor, damaged


class GgufTensor(StoredTensor, frozen=True):
    """A tensor whose `dtype` names one of GGML's types. Its rows are whole blocks."""

    @property
    def is_readable(self) -> bool:
        """The library dequantises it."""
        return True

    @property
    def bits(self) -> float:
        """For each value, with the scales."""
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.dtype]]
        return 8 * size / values

    def _read(self, starts: Sequence[int], count: int) -> NDArray[np.float32]:
        kind = gguf.GGMLQuantizationType[self.dtype]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        raw = self.read_bytes([start // values * size for start in starts], count // values * size)
        try:
            with np.errstate(all="ignore"):  # the caller refuses what is not finite
                return np.asarray(gguf.dequantize(raw, kind), np.float32)
        except NotImplementedError:
            raise ModelError(f"{self.name} is {self.dtype}, which CISM cannot read; choose another") from None


class Header(NamedTuple):
    """A model's metadata, and the tensors of all its files."""

    fields: dict[str, Any]
    tensors: dict[str, GgufTensor]


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        # The library's own reads short at the file's end, and so can loop for ever on a damaged count.
        return np.frombuffer(self.data, dtype, int(count), int(offset))


def read_header(paths: Sequence[Path]) -> Header:
    """Reads the files of one model. Raises `ModelError` unless each of them is whole."""
    header = _read_file(paths[0])
    for path in paths[1:]:
        tensors = _read_file(path).tensors
        if repeated := tensors.keys() & header.tensors.keys():
            raise damaged(path, f"another of its files also holds {min(repeated)!r}")
        header.tensors.update(tensors)
    if header.fields.get("split.count") not in (None, 0, len(paths)):
        raise ModelError(
            f"{paths[0].name} is one of several files; keep them together, with names that end as "
            "-00001-of-00002.gguf does"
        )
    return header


def _read_file(path: Path) -> Header:
    if not path.is_file():
        raise ModelError(f"it lacks {path.name}; download all of its files")
    try:
        reader = _Reader(path)
        if reader.byte_order != "I":
            raise ValueError("it is big-endian")
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, TypeError, RecursionError) as error:
        is_short = "buffer" in str(error)
        raise damaged(path, "it ends before all that it lists" if is_short else str(error)[:200]) from None
    tensors, end = {}, 0
    for each in sorted(reader.tensors, key=lambda each: each.data_offset):
        shape = tuple(reversed(each.shape.tolist()))
        if not shape or not math.prod(shape) or each.data_offset < end:
            raise damaged(path, f"{each.name!r} is empty, or overlaps another tensor")
        end = int(each.data_offset) + each.n_bytes
        tensors[each.name] = GgufTensor(each.name, path, each.tensor_type.name, shape, int(each.data_offset))
    return Header(fields, tensors)
