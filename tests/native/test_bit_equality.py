"""Logits depend on the tokens alone: not on the batch, the chunks, the blocks, the threads or the kernel."""

import itertools
from array import array

import numpy as np
import pytest

from cism_core import SettingError
from cism_core.api.chunks import Chunk, Readout
from cism_core.host.machine import kernels
from tests.native.steps import load, logits_of, random_tokens
from tests.tiny import TINY_MODELS

SETTINGS = [
    {"precision": "fp32"},
    {"precision": "int8"},
    {"precision": "int8", "act_precision": "fp32"},
    {"precision": "hybrid-int4"},
    {"precision": "hybrid-int4", "act_precision": "fp32"},
    {"precision": "hybrid-fp4"},
    {"precision": "int6"},
    {"precision": "int8", "act_precision": "int8", "kv_precision": "fp16"},
]
every_setting = pytest.mark.parametrize("settings", SETTINGS, ids=lambda given: "+".join(given.values()))


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize(
    ("precision", "kv_precision"),
    [("fp32", None), ("int8", "fp16"), ("hybrid-int4", None), ("hybrid-fp4", "fp16"), ("int8", "int8")],
)
@pytest.mark.parametrize("name", TINY_MODELS)
def test_every_family_gives_the_same_bits_however_it_is_run(tiny_model, name, precision, kv_precision):
    settings = {"precision": precision, "kv_precision": kv_precision}
    if (name, kv_precision) == ("gemma2", "int8"):  # the tiles for 8-bit keys cannot cap scores
        with pytest.raises(SettingError, match="fp16 or fp32"):
            load(tiny_model(name), **settings)
        return
    tokens = random_tokens(290)  # 19 blocks, two attention spans, and past every window
    (expected,) = logits_of(load(tiny_model(name), **settings, threads=1), [tokens])
    sizes = itertools.cycle([37, 5, 1, 16])
    for index, kernel in enumerate(reversed(kernels())):
        model = load(tiny_model(name), **settings, kernel=kernel, threads=2 + index % 2)
        found = logits_of(model, [random_tokens(20, seed=1), tokens], [3, next(sizes)], seed=index)
        assert_same_bits(found[1], expected)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_every_family_gives_the_same_bits_in_one_slice_or_two(tiny_model, name):
    model, tokens = load(tiny_model(name), precision="int8", threads=1), random_tokens(540)
    assert_same_bits(logits_of(model, [tokens])[0], logits_of(model, [tokens], [200])[0])


@every_setting
def test_batches_of_one_to_nine(tiny_llama, settings):
    model = load(tiny_llama, **settings)
    sequences = [random_tokens(40 + 3 * n, seed=n) for n in range(9)]
    alone = [logits_of(model, [tokens])[0] for tokens in sequences]
    for size in range(1, 10):
        for found, expected in zip(logits_of(model, sequences[:size], [1] * size), alone, strict=False):
            assert_same_bits(found, expected)


@every_setting
def test_chunk_sizes_and_threads_over_several_spans(tiny_model, settings):
    model = load(tiny_model("qwen2"), **settings)  # seven heads a group, and a window on one layer
    tokens = random_tokens(600)
    (expected,) = logits_of(model, [tokens])
    for threads, size in [(1, 1), (2, 1), (3, 2), (1, 7), (2, 17), (3, 100), (2, 257), (2, 513)]:
        model.threads = threads
        assert_same_bits(logits_of(model, [tokens], [size], seed=size)[0], expected)


@pytest.mark.parametrize("precision", ["int8", "hybrid-int4"])
def test_a_real_model_in_any_batch_with_any_kernel(smollm2, precision):
    tokens = random_tokens(270)
    model = load(smollm2, precision=precision, threads=1)
    (expected,) = logits_of(model, [tokens])
    model.threads = 3
    # The neighbours leave one by one, so the batch shrinks from nine to one.
    neighbours = [random_tokens(n, seed=n) for n in range(1, 9)]
    assert_same_bits(logits_of(model, [tokens[:20], *neighbours], [1] * 9)[0], expected[:20])
    for kernel in kernels():
        length = 50 if kernel == "portable" else 270
        model = load(smollm2, precision=precision, kernel=kernel, threads=2)
        assert_same_bits(logits_of(model, [tokens[:length]], [43])[0], expected[:length])


@pytest.mark.parametrize("stale", [0xFF, 0x7F, 0x80])  # NaN, then huge, then tiny and negative
@pytest.mark.parametrize("kv_precision", ["fp32", "fp16", "int8"])
def test_stale_entries_in_the_pool_reach_no_sum(tiny_model, kv_precision, stale):
    model = load(tiny_model("mistral"), kv_precision=kv_precision)
    tokens = random_tokens(300)
    (expected,) = logits_of(model, [tokens])
    model.kv_memory.rows.fill(stale)
    assert_same_bits(logits_of(model, [tokens], [5])[0], expected)


def test_a_chunk_may_read_blocks_that_an_earlier_chunk_of_its_step_fills(tiny_llama):
    model = load(tiny_llama)
    tokens = random_tokens(40)
    (expected,) = logits_of(model, [tokens])
    found = np.zeros_like(expected[-1])
    model.allocate_kv(4)
    ids = array("i", tokens)
    model.run(
        [
            Chunk(ids, 0, 35, [array("i", [0, 1, 2])]),
            Chunk(ids, 32, 40, [array("i", [0, 1, 3])], [Readout(39, logits=found)]),
        ]
    )
    assert_same_bits(found, expected[-1])


@pytest.mark.parametrize("precision", ["int8", "hybrid-int4"])
def test_every_number_of_rows_in_a_step(tiny_llama, precision):
    tokens = random_tokens(100)
    (expected,) = logits_of(load(tiny_llama, precision=precision, kernel="portable"), [tokens])
    model = load(tiny_llama, precision=precision)
    for rows in range(1, len(tokens) + 1):
        assert_same_bits(logits_of(model, [tokens[:rows]])[0], expected[:rows])


@pytest.mark.parametrize("positions", [[555], [0, 1, 7, 7, 511], [3, 3, 3, 512, 554]])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["llama", "gemma4"])  # whose last layers, attention and all, store nothing
def test_readouts_do_not_depend_on_which_other_positions_have_one(tiny_model, name, precision, positions):
    model = load(tiny_model(name), precision=precision)
    tokens = random_tokens(556)  # two slices
    (expected,) = logits_of(model, [tokens])
    model.allocate_kv(35)  # without the keys and values of that run
    found = np.zeros_like(expected[positions])
    readouts = [Readout(position, logits=row) for position, row in zip(positions, found, strict=True)]
    tables = [array("i", range(35 * group, 35 * (group + 1))) for group in range(len(model.cache_windows))]
    model.run([Chunk(array("i", tokens), 0, 556, tables, readouts)])
    assert_same_bits(found, expected[positions])
