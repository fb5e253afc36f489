"""GGUF files as sources. `python -m tests.gguf.converting` made these two with llama.cpp's converter."""

import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

from cism_core import Engine, ModelError, list_prepared, open_checkpoint
from cism_core.sources.gguf.names import files_of_quant
from tests import tiny
from tests.native.steps import divergences, random_tokens

FILES = Path(__file__).with_name("gguf-files")
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"head_dim": 16, "tie_word_embeddings": True}


def logits(path, precision="fp32"):
    with Engine.from_pretrained(path, precision) as engine:
        return engine.logits(random_tokens(700), all_positions=True)


def rewritten(target, changes=None, *, rename=None, **options):
    """A copy of the Llama 3 with other metadata, or in several files."""
    reader = gguf.GGUFReader(FILES / "llama3.gguf")
    writer = gguf.GGUFWriter(target, (changes or {}).get("general.architecture", "llama"), **options)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, (changes or {}).get(name, field.contents()), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(
            (rename or {}).get(tensor.name, tensor.name), tensor.data, raw_dtype=tensor.tensor_type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_a_file_chats_as_its_original_does(name, tmp_path):
    original, file = tiny.build(name, tmp_path, **SMALL), FILES / f"{name}.gguf"
    assert divergences(logits(original), logits(file)).mean() < 1e-3
    texts = [open_checkpoint(path).text for path in (original, file)]
    for field in ("chat_template", "bos_id", "eos_ids", "sampling_defaults", "token_count"):
        assert getattr(texts[0], field) == getattr(texts[1], field)
    with Engine.from_pretrained(original) as first, Engine.from_pretrained(file) as second:
        assert first.encode("the roses é 日\n\nred") == second.encode("the roses é 日\n\nred")


def test_split_files_and_a_blob_with_no_suffix_are_the_same_model(tmp_path):
    rewritten(tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    expected = logits(shutil.copy(FILES / "llama3.gguf", tmp_path / "sha256-0123"))
    assert np.array_equal(logits(first), expected) and np.array_equal(logits(second), expected)
    third.unlink()
    with pytest.raises(ModelError, match="lacks m-00003-of-00003"):
        open_checkpoint(first)
    with pytest.raises(ModelError, match="one of several files"):
        open_checkpoint(shutil.copy(first, tmp_path / "alone.gguf"))


def test_its_stored_copy_outlasts_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CISM_CACHE_DIR", str(tmp_path / "store"))
    path = Path(shutil.copy(FILES / "llama3.gguf", tmp_path))
    expected = logits(path, "int8")
    path.unlink()
    assert [(model.name, model.state) for model in list_prepared()] == [("llama3.gguf", "ready")]
    assert np.array_equal(logits("llama3.gguf", "int8"), expected)


@pytest.mark.parametrize(
    ("changes", "rename", "message"),
    [
        ({"general.architecture": "falcon"}, None, "architecture is 'falcon'; choose one of"),
        ({"tokenizer.ggml.pre": "viking"}, None, "by the rule 'viking'"),
        ({"general.type": "adapter"}, None, "'adapter', and no model"),
        ({"llama.block_count": 3}, None, "lack the tensor for 2"),
        ({"llama.block_count": 1}, None, "hold 'blk.1"),
        ({"llama.feed_forward_length": 96}, None, r"ffn_gate.weight has shape \(64, 32\) where"),
        ({"tokenizer.ggml.token_type": [1]}, None, "more or fewer types"),
        ({"tokenizer.ggml.merges": ["zz qq"]}, None, "merges 'zz' and 'qq'"),
        (None, {"rope_freqs.weight": "blk.0.attn_q.scale"}, "hold 'blk.0.attn_q.scale'"),
    ],
)
def test_an_unknown_or_inconsistent_file_is_refused_by_name(tmp_path, changes, rename, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(rewritten(tmp_path / "m.gguf", changes, rename=rename))


def test_a_truncated_or_damaged_file_is_a_model_error_and_nothing_else(tmp_path):
    data, rng = (FILES / "llama3.gguf").read_bytes(), random.Random(0)
    header = gguf.GGUFReader(FILES / "llama3.gguf").data_offset
    for size in (0, 3, 20, header - 40, header, len(data) - 40, *rng.sample(range(len(data) - 40), 10)):
        (tmp_path / f"{size}.gguf").write_bytes(data[:size])
        with pytest.raises(ModelError, match="truncated or damaged"):
            open_checkpoint(tmp_path / f"{size}.gguf")
    refused = 0
    for number in range(150):
        damaged = bytearray(data)
        place = rng.choice([rng.randrange(1200), header - rng.randrange(2500), rng.randrange(header)])
        damaged[place] = rng.choice([0, 1, 255, rng.randrange(256)])
        (tmp_path / f"d{number}.gguf").write_bytes(damaged)
        try:
            for tensor in open_checkpoint(tmp_path / f"d{number}.gguf").tensors.values():
                tensor.read()
        except ModelError:
            refused += 1
    assert refused > 50


def test_a_quantisations_name_chooses_a_repositorys_files():
    split = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.q4_k.gguf", "m-f16.gguf", "mmproj-F16.gguf", *split]
    wanted = ("q4_k_m", "latest", "UD-Q4_K_XL", "Q4_K", "F16", "m-f16.gguf")
    assert [files_of_quant(names, quant)[0] for quant in wanted] == [names[n] for n in (0, 0, 1, 2, 3, 3)]
    assert files_of_quant(names, "BF16") == split
    with pytest.raises(ModelError, match=r"no files for Q8_0; choose from BF16, Q4_K_M"):
        files_of_quant(names, "Q8_0")
