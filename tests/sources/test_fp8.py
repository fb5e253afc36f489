"""FP8 weights, with scales as Qwen3, Ministral 3 and compressed-tensors have them."""

import json

import numpy as np
import pytest

from cism_core import ModelError, open_checkpoint
from cism_core.sources.safetensors import read_folder
from tests import tiny
from tests.tiny.weights import encode_safetensors

# From the table of E4M3 in the OCP's specification: the least, the least normal, one, and the greatest.
CODES = {0x00: 0.0, 0x01: 2**-9, 0x07: 0.875 * 2**-6, 0x08: 2**-6, 0x38: 1.0, 0xBC: -1.5, 0x7E: 448.0}
DOWN = "model.layers.1.mlp.down_proj."  # (96, 101)


def quantised(folder, scale_name, scales, codes, **section):
    tiny.build("llama", folder, quantization_config={"quant_method": "fp8", **section})
    tensors = {name: tensor.rows(0, tensor.shape[0]) for name, tensor in read_folder(folder).items()}
    del tensors[f"{DOWN}weight"]
    file = encode_safetensors(tensors | {DOWN + scale_name: scales, f"{DOWN}activation_scale": np.ones(())})
    length = int.from_bytes(file[:8], "little")
    data = file[8 + length :]
    entry = {"dtype": "F8_E4M3", "shape": codes.shape, "data_offsets": [len(data), len(data) + codes.size]}
    header = json.dumps(json.loads(file[8 : 8 + length]) | {f"{DOWN}weight": entry}).encode()
    (folder / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + data + codes.tobytes()
    )
    return open_checkpoint(folder).tensors["1.down"]


@pytest.mark.parametrize(
    ("name", "shape", "block"),
    [("weight_scale_inv", (2, 2), [64, 64]), ("weight_scale_inv", (), None), ("weight_scale", (96, 1), None)],
)
def test_each_code_is_multiplied_by_its_scale(tmp_path, name, shape, block):
    rng = np.random.default_rng(0)
    codes, scales = (
        rng.choice(list(CODES), (96, 101)).astype(np.uint8),
        np.array(rng.random(shape), np.float32),
    )
    each = np.kron(scales, np.ones(block))[:96, :101] if block else scales
    expected = (np.vectorize(CODES.get)(codes) * each).astype(np.float32)
    tensor = quantised(tmp_path, name, scales, codes, weight_block_size=block)
    assert np.array_equal(tensor.read(), expected) and np.array_equal(tensor.read(60, 70), expected[60:70])


def test_scales_that_are_missing_or_do_not_fit_are_refused(tmp_path):
    codes = np.zeros((96, 101), np.uint8)
    with pytest.raises(ModelError, match="lack its scales"):
        quantised(tmp_path, "other", np.ones(()), codes)
    with pytest.raises(ModelError, match=r"shape \(1, 2\), which does not fit"):
        quantised(tmp_path, "weight_scale_inv", np.ones((1, 2)), codes, weight_block_size=[64, 64])
    with pytest.raises(ModelError, match="NaN"):
        quantised(tmp_path, "weight_scale", np.ones(()), codes + 127).read()
