"""Gemma 4's per-layer table is read from its file, a few rows at a time."""

import json

import numpy as np
import pytest

from cism_core import Engine, ModelError, open_checkpoint, prepare_folder
from cism_core.loading.safetensors import StoredTensor
from tests import tiny
from tests.tiny import gemma4
from tests.tiny.weights import encode_safetensors

TABLE = "model.embed_tokens_per_layer.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny.build("gemma4", tmp_path)


def with_row(folder, token, value):
    """The bytes of the folder's weights, with one value of the table changed."""
    tensors = gemma4.make_tensors(json.loads((folder / "config.json").read_text()))
    tensors[TABLE][token, 3] = value
    return encode_safetensors(tensors, "BF16")


def load(folder):
    return Engine.from_pretrained(folder, threads=1, prefix_cache=False)


def test_a_start_from_packed_weights_reads_only_the_rows_of_its_tokens(folder, monkeypatch):
    with load(folder) as engine:
        expected = engine.logits([5, 9, 5])
    read, rows = [], StoredTensor.rows
    monkeypatch.setattr(StoredTensor, "rows", lambda self, *span: read.append(span) or rows(self, *span))
    with load(folder) as engine:
        np.testing.assert_array_equal(engine.logits([5, 9, 5]), expected)
    assert sorted(read) == [(5, 6), (9, 10)]


def test_a_model_outlasts_the_removal_of_its_file(folder):
    with load(folder) as engine:
        expected = engine.logits([5, 9])
        (folder / "model.safetensors").unlink()
        np.testing.assert_array_equal(engine.logits([5, 9]), expected)


def test_a_row_that_is_written_over_is_an_error_and_then_another_fingerprint(folder):
    with load(folder) as engine:
        before = engine.model.fingerprint
        (folder / "model.safetensors").write_bytes(with_row(folder, 9, 0.5))
        with pytest.raises(ModelError, match="has changed"):
            engine.logits([5, 9])
        assert np.isfinite(engine.logits([5, 8])).all()
    with load(folder) as engine:
        assert engine.model.fingerprint != before


def test_a_row_that_is_not_finite_is_refused_at_the_start(folder):
    (folder / "model.safetensors").write_bytes(with_row(folder, 600, np.nan))
    with pytest.raises(ModelError, match=r"embed_tokens_per_layer\.weight .* holds NaN"):
        load(folder)


@pytest.mark.parametrize(("dtype", "size"), [("BF16", 2), ("F16", 4), ("F32", 4)])
def test_a_prepared_folder_keeps_every_bit_of_it(folder, tmp_path_factory, dtype, size):
    tensors = gemma4.make_tensors(json.loads((folder / "config.json").read_text()))
    (folder / "model.safetensors").write_bytes(encode_safetensors(tensors, dtype))
    original, output = open_checkpoint(folder), tmp_path_factory.mktemp("prepared")
    prepare_folder(original, output, threads=1)
    found, expected = (
        model.tensors["per_layer_table"].read() for model in (open_checkpoint(output), original)
    )
    np.testing.assert_array_equal(found, expected)
    assert (output / "table.safetensors").stat().st_size // expected.size == size
