"""Products with rotated matrices, against double precision.

The matrix is a model's head, since a readout gives both its input and its output.
"""

from array import array

import numpy as np
import pytest
from msgspec.structs import replace

from cism_core import open_checkpoint
from cism_core.api.chunks import Chunk, Readout
from cism_core.host.machine import kernels
from cism_core.native.packed import Transform
from cism_core.native.transformer import Transformer
from cism_core.quant.plan import plan_packing
from cism_core.quant.weights import Weights
from tests import tiny
from tests.native import rotated
from tests.native.steps import random_tokens

# Padded; each kind of reflection; a count of groups with none; and more than one Hadamard transform takes.
WIDTHS = [97, 160, 224, 352, 576, 1024, 1536, 4096]
APART = [3, 70]
TOKENS = array("i", random_tokens(45))


def head_products(checkpoint, weights, kernel, quantise):
    """The head's inputs, and its outputs."""
    architecture = checkpoint.architecture
    settings = {"token_count": 500, "kernel": kernel, "threads": 1, "kv_precision": "fp16"}
    transformer = Transformer(architecture, weights.tensors, **settings, quantise_activations=quantise)
    transformer.set_pool(np.zeros(1 << 16, np.uint8))
    inputs = np.empty((len(TOKENS), architecture.hidden_size), np.float32)
    outputs = np.empty((len(TOKENS), architecture.vocab_size), np.float32)
    readouts = [
        readout
        for at in range(len(TOKENS))
        for readout in (Readout(at, hidden=inputs[at]), Readout(at, logits=outputs[at]))
    ]
    transformer.run([Chunk(TOKENS, 0, len(TOKENS), [array("i", range(3))], readouts)])
    return inputs.astype(np.float64), outputs


@pytest.fixture(scope="module", params=WIDTHS)
def model(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("model"), request.param, "rotated-int8")


def build(folder, width, format):
    """A checkpoint and its weights. The head's input has means, uneven factors and channels set apart."""
    rng = np.random.default_rng(0)
    sizes = {"hidden_size": width, "head_dim": 32, "num_hidden_layers": 1}
    checkpoint = open_checkpoint(tiny.build("llama", folder, **sizes))
    means, factors = values = np.zeros((2, -(-width // 32) * 32), np.float32)
    means[:width] = rng.uniform(-0.3, 0.3, width)
    factors[:width] = rng.uniform(0.8, 1.25, width) * rng.choice([-1, 1], width)
    values[:, APART] = 0
    plan = plan_packing(checkpoint.architecture, "int8", {"head_input": len(APART)})
    weights = Weights([replace(place, format=format) if place.transformed else place for place in plan])
    weights.set_transforms({"head_input": Transform(np.array(APART, np.int32), means, factors)})
    weights.fill(checkpoint.tensors, "portable", 1, lambda done: None)
    return checkpoint, weights


def relative_errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def test_rows_come_back_within_half_a_step_of_their_rotation(model):
    checkpoint, weights = model
    head, packed = checkpoint.tensors["head"].read().astype(np.float64), weights.tensors["head"]
    (rows, width), factors = head.shape, packed.transform.factors
    scales, offsets, *apart = rotated.floats_of(packed)[:rows].T
    np.testing.assert_array_equal(apart, head[:, APART].T)
    np.testing.assert_allclose(offsets, head @ packed.transform.means[:width], atol=1e-6)

    balanced = np.pad(head, [(0, 0), (0, len(factors) - width)]) / np.where(factors, factors, np.inf)
    turn = rotated.rotation(len(factors))
    expected = balanced @ turn / (turn[0] @ turn[0]) / scales[:, None]
    assert np.abs(rotated.codes_of(packed)[:rows] - expected).max() < 0.501


def test_no_half_of_a_group_can_overflow_16_bits_and_each_row_comes_near(model):
    checkpoint, weights = model
    codes = rotated.codes_of(weights.tensors["head"])[: checkpoint.architecture.vocab_size]
    lengths = rotated.longest_halves(codes)
    assert lengths.max() <= rotated.WEIGHT_LENGTH
    assert ((lengths > 0.97 * rotated.WEIGHT_LENGTH) | (np.abs(codes).max(axis=1) == 127)).all()


def test_with_float_inputs_a_product_is_that_of_the_stored_weights(model):
    checkpoint, weights = model
    inputs, outputs = head_products(checkpoint, weights, kernels()[0], quantise=False)
    expected = rotated.product(weights.tensors["head"], inputs, quantise=False)[:, : outputs.shape[1]]
    assert relative_errors(outputs, expected).max() < 1e-5


def test_with_8_bit_inputs_every_kernel_gives_the_product_of_the_codes(model):
    checkpoint, weights = model
    results = [head_products(checkpoint, weights, kernel, quantise=True) for kernel in kernels()]
    assert len({outputs.tobytes() for _, outputs in results}) == 1
    (inputs, outputs), packed = results[0], weights.tensors["head"]
    expected = rotated.product(packed, inputs, quantise=True)[:, : outputs.shape[1]]
    errors = relative_errors(outputs, expected)
    assert np.quantile(errors, 0.8) < 1e-5
    assert errors.max() < 0.005  # a value on the edge between two codes may round the other way
    # Each side's step is about 1/30 of its deviation, which gives an error of 1/100.
    assert relative_errors(outputs, inputs @ checkpoint.tensors["head"].read().T).mean() < 0.017


@pytest.mark.parametrize("format", rotated.LEVELS)
@pytest.mark.parametrize("width", [97, 576])
def test_a_narrow_matrix_gives_the_product_of_its_levels_with_every_kernel(tmp_path, width, format):
    checkpoint, weights = build(tmp_path, width, format)
    for quantise in (False, True):
        results = [head_products(checkpoint, weights, kernel, quantise) for kernel in kernels()]
        assert len({outputs.tobytes() for _, outputs in results}) == 1
        inputs, outputs = results[0]
        expected = rotated.product(weights.tensors["head"], inputs, quantise)[:, : outputs.shape[1]]
        errors = relative_errors(outputs, expected)
        assert np.quantile(errors, 0.8) < 1e-5 and errors.max() < (0.005 if quantise else 1e-5)


def test_a_token_that_is_far_smaller_than_the_means_keeps_its_own_precision(tmp_path):
    checkpoint, weights = build(tmp_path, 576, "rotated-int8")
    weights.tensors["final_norm"].data.view(np.float32)[:] *= 0.01
    inputs, outputs = head_products(checkpoint, weights, kernels()[0], quantise=True)
    assert relative_errors(outputs, inputs @ checkpoint.tensors["head"].read().T).mean() < 0.017
