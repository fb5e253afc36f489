"""Weights that are stored as 8-bit floats (E4M3), with a scale for the tensor, each row or each block."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.files import convert
from cism_core.models.config import Size
from cism_core.sources.safetensors import FLOAT_SIZES, StoredTensor

FP8 = "F8_E4M3"
_SCALES = ("weight_scale_inv", "weight_scale")  # both multiply
_FOR_ACTIVATIONS = ("activation_scale", "input_scale", "input_scale_ub", "k_scale", "v_scale")


def _value(code: int) -> float:
    exponent, fraction = code >> 3 & 15, code & 7
    size = math.nan if code & 127 == 127 else (fraction + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 10)
    return -size if code & 128 else size


_VALUES = np.array([_value(code) for code in range(256)], np.float32)


class _Quantisation(msgspec.Struct):
    weight_block_size: tuple[Size, Size] | None = None


class _Fp8Matrix(StoredTensor, frozen=True, kw_only=True):
    """It reads as fp32."""

    scales: StoredTensor
    block: tuple[int, int]

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        width = self.shape[1]
        codes = self.read_bytes([start * width], (stop - start) * width).reshape(stop - start, width)
        scales = self.scales.rows(0, self.scales.shape[0])[np.arange(start, stop) // self.block[0]]
        return _VALUES[codes] * scales[:, np.arange(width) // self.block[1]]

    def columns(self, start: int, stop: int) -> NDArray[np.float32]:
        return np.ascontiguousarray(self.rows(0, self.shape[0])[:, start:stop].T)


def widen_fp8(stored: dict[str, StoredTensor], config: dict[str, Any]) -> dict[str, StoredTensor]:
    """The tensors, with each FP8 matrix and its scales as one of floats."""
    matrices = [name for name, tensor in stored.items() if tensor.dtype == FP8 and len(tensor.shape) == 2]
    if not matrices:
        return stored
    section = config.get("quantization_config") or {}
    stated = convert(section, _Quantisation, "quantization_config").weight_block_size
    found = {name: it for name, it in stored.items() if name.rpartition(".")[2] not in _FOR_ACTIVATIONS}
    for name in matrices:
        tensor, module = stored[name], name.removesuffix("weight")
        scales = next(filter(None, (found.pop(module + each, None) for each in _SCALES)), None)
        if not scales or scales.dtype not in FLOAT_SIZES:
            raise ModelError(f"{tensor.name} is FP8, and its weights lack its scales as floats")
        grid = (*scales.shape, 1, 1)[:2]
        block = stated or tuple(
            -(-size // max(count, 1)) for size, count in zip(tensor.shape, grid, strict=True)
        )
        if len(scales.shape) > 2 or grid != tuple(
            -(-size // max(each, 1)) for size, each in zip(tensor.shape, block, strict=True)
        ):
            raise ModelError(f"{scales.name} has shape {scales.shape}, which does not fit {tensor.shape}")
        place = tensor.name, tensor.path, "F32", tensor.shape, tensor.offset
        found[name] = _Fp8Matrix(
            *place, scales=msgspec.structs.replace(scales, shape=grid), block=(block[0], block[1])
        )
    return found
