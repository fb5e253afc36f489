"""Published models, as llama.cpp converts and quantises them."""

import shutil
from pathlib import Path
from unicodedata import is_normalized

import numpy as np
import pytest

from bench import peer
from bench.divergence import kl_divergence
from cism_core import Engine, open_checkpoint
from cism_core.sources.gguf.header import read_header
from cism_core.sources.gguf.tokenizer import text_files_of
from cism_core.sources.safetensors import read_folder
from cism_core.sources.text_files import read_model_text, text_files_in
from tests import reference
from tests.gguf.converting import name_class
from tests.reference.pooling import CLASSIFIED, SENTIMENT
from tests.tiny.weights import encode_safetensors

AWKWARD = [
    " leading space,  two,   three\n\n\ttabs\r\nand I'LL've 1234567.890 or ٣٤٥",
    "naïve cafe\u0301 Ünï 日本語のテキスト 한국어 العربية हिन्दी 👩‍👩‍👧 🇫🇷 \u200b\u00a0ﬁ",
    "def f(x):\n        return x**2  # <|im_end|> <|endoftext|> [SEP] <s>\n\n\n",
    "",
]
LICENCE = (Path(__file__).parents[2] / "LICENSE").read_text()
DECODERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m", "openai-community/gpt2"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARIES = ["llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "starcoder", "bert-bge"]
SEPARATOR = "\n__ggml_vocab_test__\n"
FORMATS = ["F16", "Q8_0", "Q4_K_M"]


def without_masks(model, folder):
    """GPT-2's file holds its causal masks, on which the converter fails."""
    shutil.copytree(peer.download(model), folder)
    stored = {name: it for name, it in read_folder(folder).items() if not name.endswith(".attn.bias")}
    tensors = {name: tensor.rows(0, tensor.shape[0]) for name, tensor in stored.items()}
    (folder / "model.safetensors").write_bytes(encode_safetensors(tensors))
    return str(folder)


def run(model, precision):
    with Engine.from_pretrained(model, precision, kv_cache_mb=128) as engine:
        ids = [engine.encode(text) for text in AWKWARD]
        if "MiniLM" in str(model):
            return ids, engine.embed(
                [" ".join(LICENCE.split()[start : start + 100]) for start in range(0, 1500, 100)]
            )
        return ids, engine.logits(engine.encode(" ".join(LICENCE.split()))[:384], all_positions=True)


@pytest.mark.parametrize("model", [*DECODERS, MINILM])
def test_a_file_has_its_originals_tokens_and_adds_little_to_its_own_error(model, tmp_path):
    def error(outputs):
        return (
            float(np.mean(1 - (exact * outputs).sum(axis=1)))
            if model == MINILM
            else kl_divergence(exact, outputs)
        )

    ids, exact = run(model, "fp32")
    convertible = without_masks(model, tmp_path / "gpt2") if "gpt2" in model else model
    ours = error(run(model, "int8")[1])
    for name in FORMATS:
        path = peer.gguf(convertible, name)
        own, (found_ids, found) = error(run(path, "fp32")[1]), run(path, "int8")
        print(
            f"{model} {name}: the file {own:.5f}, at int8 {error(found):.5f}, the original at int8 {ours:.5f}"
        )
        assert found_ids == ids
        assert error(found) <= 1.25 * (own + ours)
        assert name != "F16" or own < 1e-4
        if convertible != model:
            path.unlink()


@pytest.mark.parametrize("name", VOCABULARIES)
def test_other_tokenizers_give_the_ids_that_llama_cpp_recorded_from_their_originals(name, tmp_path):
    path = peer.SOURCE / f"models/ggml-vocab-{name}.gguf"
    for filename, text in text_files_of(read_header([path]).fields).items():
        (tmp_path / filename).write_text(text)
    tokenizer = read_model_text(text_files_in(tmp_path), 1 << 20, {}).tokenizer
    texts = Path(f"{path}.inp").read_text().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    # llama.cpp does not compose characters, where the originals of some of these do.
    cases = [(text, ids) for text, ids in zip(texts, expected, strict=True) if is_normalized("NFC", text)]
    assert len(cases) > 40 and [(text, tokenizer.encode(text, add_bos=False)) for text, _ in cases] == cases


def test_an_xlm_roberta_has_its_originals_tokens_and_vectors(tmp_path):
    model = "FacebookAI/xlm-roberta-base"
    folder = shutil.copytree(open_checkpoint(model).folder, tmp_path / "xlm-roberta")
    stored = read_folder(folder)
    body = {name: it.rows(0, it.shape[0]) for name, it in stored.items() if "lm_head" not in name}
    (folder / "model.safetensors").write_bytes(encode_safetensors(body, "F16"))
    path = peer.gguf(str(name_class(folder, "XLMRobertaModel")), "F16")
    with (
        Engine.from_pretrained(folder, "fp32") as original,
        Engine.from_pretrained(path, "fp32") as converted,
    ):
        assert [converted.encode(text) for text in AWKWARD] == [original.encode(text) for text in AWKWARD]
        assert np.abs(converted.embed(AWKWARD) - original.embed(AWKWARD, normalize=True)).max() < 1e-4
    path.unlink()


def test_a_distilbert_has_its_originals_labels_and_probabilities():
    with Engine.from_pretrained(peer.gguf(SENTIMENT, "F16"), "fp32") as engine:
        assert engine.info.labels == ("NEGATIVE", "POSITIVE")
        assert np.abs(engine.classify(CLASSIFIED) - reference.load("classifiers")[SENTIMENT]).max() < 0.002
