"""Embeddings and scores, against sentence-transformers and against themselves."""

import json
import random

import numpy as np
import pytest

from cism_core import (
    Engine,
    ModelError,
    ParameterError,
    Priority,
    PromptError,
    SettingError,
    UnsupportedError,
    kernels,
)
from tests import reference
from tests.engine.test_core import drain, step, with_blocks
from tests.reference.pooling import (
    ODD_TEXTS,
    PASSAGES,
    QUERY,
    REAL_EMBEDDER,
    REAL_RERANKER,
    TINY_QUERY,
    TINY_TEXTS,
    words,
)
from tests.tiny import pooling, write_json

EXPECTED = reference.load("pooling")
CUT = {"truncate_prompt_tokens": -1}


def cosines(vectors, expected):
    return (vectors * expected).sum(1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(expected, axis=1)


def run(engine, texts):
    if "embedding" in engine.info.capabilities:
        return engine.embed(texts, **CUT)
    return engine.rerank(TINY_QUERY, texts)


@pytest.mark.parametrize("name", pooling.EMBEDDERS)
def test_a_tiny_embedder_matches_sentence_transformers(load, name):
    engine, expected = load(name, precision="fp32"), EXPECTED[name]
    np.testing.assert_allclose(engine.embed(TINY_TEXTS, **CUT), expected["plain"], atol=5e-5)
    for kind in ("query", "document") if pooling.MODELS[name].prompts else ():
        np.testing.assert_allclose(engine.embed(TINY_TEXTS[:2], input_type=kind), expected[kind], atol=5e-5)
    assert cosines(load(name).embed(TINY_TEXTS, **CUT), expected["plain"]).min() > 0.995


@pytest.mark.parametrize("name", pooling.RERANKERS)
def test_a_tiny_reranker_matches_transformers(load, name):
    for precision, bound in (("fp32", 2e-5), ("int8", 0.03)):
        scores = load(name, precision=precision).rerank(TINY_QUERY, TINY_TEXTS[:4])
        np.testing.assert_allclose(scores, EXPECTED[name], atol=bound)


def test_the_real_embedder_matches_sentence_transformers():
    expected = EXPECTED[REAL_EMBEDDER]["plain"]
    with Engine.from_pretrained(REAL_EMBEDDER, "fp32") as engine:
        np.testing.assert_allclose(engine.embed(PASSAGES, **CUT), expected, atol=1e-4)
        assert (engine.context_length, engine.info.capabilities) == (256, ("embedding",))
    with Engine.from_pretrained(REAL_EMBEDDER) as engine:
        assert cosines(engine.embed(PASSAGES, **CUT), expected).min() >= 0.998


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("int8", 0.02)])
def test_the_real_reranker_matches_sentence_transformers(precision, bound):
    with Engine.from_pretrained(REAL_RERANKER, precision) as engine:
        np.testing.assert_allclose(engine.rerank(QUERY, PASSAGES), EXPECTED[REAL_RERANKER], atol=bound)


def test_a_cross_encoders_activations_stay_in_fp32_unless_asked(load):
    exact, rounded = (
        load("bert-reranker", precision="int8"),
        load("bert-reranker", precision="int8", act_precision="int8"),
    )
    assert (exact.info.act_precision, rounded.info.act_precision) == ("fp32", "int8")
    np.testing.assert_allclose(run(rounded, PASSAGES[:4]), run(exact, PASSAGES[:4]), atol=0.05)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("modernbert", "fp32"),
        *((name, "int8") for name in ("embeddinggemma", "qwen3-embedding", "bert-reranker")),
    ],
)
def test_a_text_gives_the_same_bits_alone_and_in_any_batch_on_any_kernel(load, tiny_model, name, precision):
    rng = random.Random(0)
    texts = [words(count) for count in (1, 14, 15, 100, 254, 255, 520, *rng.choices(range(2, 60), k=16))]
    engine = load(name, precision=precision, prefix_cache=False)
    alone = np.concatenate([run(engine, [text]) for text in texts])
    for threads, kernel in enumerate(kernels(), 2):
        order = rng.sample(range(len(texts)), len(texts))
        options = {"max_batch_tokens": rng.choice([50, 700]), "prefill_chunk_tokens": 37}
        with Engine.from_pretrained(
            tiny_model(name), precision, threads=threads, kernel=kernel, **options
        ) as other:
            assert np.array_equal(run(other, [texts[n] for n in order]), alone[order])


def test_requests_share_steps_and_a_small_one_does_not_wait_for_a_large_one(load):
    engine = load("bert")
    large, vectors = engine.prepare_embed([words(n % 50 + 1) for n in range(2048)])
    engine.submit(large)
    step(engine)
    small, vector = engine.prepare_embed([words(3)])
    engine.submit(small)
    assert {output.request for output in step(engine)} == {large, small}
    assert (small.finish_reason, large.finish_reason) == ("stop", None)
    drain(engine)
    assert np.array_equal(vectors[2002], vector[0])
    assert large.usage.prompt_tokens == sum(n % 50 + 3 for n in range(2048))
    assert (engine.stats().prefix_hits, engine.stats().blocks_cached) == (0, 0)


def test_a_large_request_can_be_aborted_or_preempted_part_of_the_way(load):
    texts = [words(n + 20) for n in range(40)]
    expected = load("bert").embed(texts)
    engine = with_blocks(load("bert", max_batch_tokens=30), 9)
    (low, vectors), (aborted, _) = engine.prepare_embed(texts), engine.prepare_embed(texts)
    engine.submit(low), engine.submit(aborted)
    step(engine)
    engine.abort(aborted)
    engine.embed([words(130)], priority=Priority.HIGH)
    drain(engine)
    assert np.array_equal(vectors, expected)
    assert (aborted.finish_reason, low.timings.preemptions > 0) == ("abort", True)


@pytest.mark.parametrize("name", ["qwen3-embedding", "qwen3-reranker"])
def test_a_decoder_pools_from_the_prefix_cache_and_still_generates(load, name):
    engine, text = load(name), words(100)
    cold = run(engine, [text])
    assert np.array_equal(run(engine, [text]), cold)
    assert engine.stats().prefix_hits >= 96
    assert engine.generate("a", 3, ignore_eos=True).completion_tokens == 3


def test_fewer_dimensions_are_the_first_and_stay_normalised(load):
    whole = load("bert").embed(["hello"])[0, :7]
    np.testing.assert_allclose(load("bert").embed(["hello"], 7)[0], whole / np.linalg.norm(whole), atol=1e-6)
    engine = load("nomic_bert")
    assert np.array_equal(engine.embed(["hello"], 7), engine.embed(["hello"])[:, :7])


def test_the_ids_of_a_text_embed_as_the_text_does(load):
    engine = load("bert")
    ids = engine.encode("Hello, the ferry")
    assert np.array_equal(engine.embed([ids]), engine.embed(["Hello, the ferry"]))
    assert engine.decode(ids) == "hello , the ferry"


def test_truncation_keeps_the_start_and_the_special_tokens(load):
    engine = load("bert")
    assert np.array_equal(engine.embed([words(50)], truncate_prompt_tokens=12), engine.embed([words(10)]))
    assert np.array_equal(engine.embed([words(700) + " x" * 2_000_000], **CUT), engine.embed([words(598)]))


def test_markers_in_a_pair_stay_text(load):
    engine = load("bert-reranker")
    assert np.array_equal(engine.rerank("a [SEP]", ["[CLS] b"]), engine.rerank("a [ sep ]", ["[ cls ] b"]))
    engine = load("qwen3-turns-reranker")
    end, request = engine.tokenizer.added_ids["</s>"], engine.prepare_rerank("a </s>", ["</s> b"]).request
    assert request.unfinished[0].tokens.count(end) == 3  # the template's own, after each of its turns


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([[]], PromptError, "from 1 to 2048"),
        ([["a"] * 2049], PromptError, "not 2049"),
        (["a"], PromptError, "a list"),
        ([[""]], PromptError, r"input\[0\] is empty"),
        ([["a", []]], PromptError, r"input\[1\] is empty"),
        ([["a", 5]], PromptError, r"input\[1\] must be"),
        ([[[1], [10_000]]], PromptError, r"input\[1\] must be from 0"),
        ([["a"], 43], ParameterError, "from 1 to 42"),
        ([["a"], None, "title"], ParameterError, "input_type"),
        ([[[1]], None, "query"], ParameterError, "token ids"),
    ],
)
def test_bad_input_is_refused_by_name(load, arguments, error, message):
    with pytest.raises(error, match=message):
        load("bert").embed(*arguments)


def test_a_model_says_what_it_can_do(load):
    with pytest.raises(UnsupportedError, match="It can do: embedding"):
        load("bert").generate("a")
    with pytest.raises(UnsupportedError, match="It can do: rerank"):
        load("bert-reranker").embed(["a"])
    with pytest.raises(UnsupportedError, match="It can do: completion, chat, tools, thinking"):
        load("qwen3").rerank("a", ["b"])
    with pytest.raises(SettingError, match="int8 or fp32"):
        load("bert", precision="hybrid-int4")


def edit(path, change):
    write_json(path, change(json.loads(path.read_text())))


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("bert", "modules.json", lambda m: [*m, {"type": "sentence_transformers.models.LSTM"}], "'LSTM'"),
        ("bert", "modules.json", lambda m: [*m, {"type": "custom.Normalize"}], "'custom.Normalize'"),
        ("bert", "modules.json", lambda m: [m[0], m[1] | {"path": "../x"}], "not a folder beside"),
        ("bert", "modules.json", lambda m: [m[0], m[1] | {"path": "gone"}], "lacks gone/config.json"),
        ("bert", "modules.json", lambda m: m[:1], "Transformer and Pooling"),
        ("bert", "1_Pooling/config.json", lambda c: {"pooling_mode": "median"}, "median"),
        ("bert-stages", "3_Dense/config.json", lambda c: c | {"activation_function": "x.Mish"}, "Mish"),
        ("bert-stages", "3_Dense/config.json", lambda c: c | {"out_features": 5}, "linear.weight"),
        ("bert", "config.json", lambda c: c | {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", "config.json", lambda c: c | {"is_decoder": True}, "is_decoder"),
        (
            "bert-reranker",
            "config.json",
            lambda c: c | {"id2label": {"0": "a", "1": "b"}},
            "classifier.weight",
        ),
    ],
)
def test_what_a_folder_asks_for_and_we_lack_is_refused_by_name(tmp_path, name, file, change, message):
    edit(pooling.build(name, tmp_path) / file, change)
    with pytest.raises(ModelError, match=message):
        Engine.from_pretrained(tmp_path)


def test_a_change_to_the_pooling_is_seen_and_changes_the_fingerprint(tmp_path):
    before = Engine.from_pretrained(pooling.build("bert", tmp_path))
    edit(tmp_path / "1_Pooling/config.json", lambda _: {"pooling_mode": "cls"})
    assert before.files_changed()
    assert Engine.from_pretrained(tmp_path).info.fingerprint != before.info.fingerprint


def test_a_published_nomic_config_means_the_same(load, tmp_path):
    names = {"hidden_size": "n_embd", "intermediate_size": "n_inner", "num_hidden_layers": "n_layer"}
    folder = pooling.build("nomic_bert", tmp_path)
    edit(folder / "config.json", lambda config: {names.get(key, key): config[key] for key in config})
    expected = load("nomic_bert").embed(["hello"])
    assert np.array_equal(Engine.from_pretrained(folder).embed(["hello"]), expected)


@pytest.mark.parametrize("name", ["embeddinggemma", "modernbert-reranker"])
def test_random_weights_size_a_pooler_too(load, name):
    assert np.isfinite(run(load(name, random_weights=True), ["hello"])).all()


def test_a_prompt_may_be_the_default_and_a_documents_may_be_called_passage(load, tmp_path):
    prompts = {"prompts": {"passage": "it is: ", "other": "hello "}, "default_prompt_name": "other"}
    write_json(pooling.build("bert", tmp_path) / "config_sentence_transformers.json", prompts)
    engine, expected = Engine.from_pretrained(tmp_path), load("bert").embed(["it is: a", "hello a"])
    assert np.array_equal(engine.embed(["a"], input_type="document")[0], expected[0])
    assert np.array_equal(engine.embed(["a"], input_type="passage")[0], expected[0])
    assert np.array_equal(engine.embed(["a"])[0], expected[1])


@pytest.mark.parametrize("prompts", [{}, {"query": "", "document": ""}, {"title": "it is: "}])
@pytest.mark.parametrize("input_type", ["query", "document", "passage"])
def test_an_input_type_that_could_add_nothing_is_refused(tmp_path, prompts, input_type):
    write_json(pooling.build("bert", tmp_path) / "config_sentence_transformers.json", {"prompts": prompts})
    with pytest.raises(ParameterError, match="write that before each text"):
        Engine.from_pretrained(tmp_path).embed(["a"], input_type=input_type)


def test_normalising_can_be_switched_on_or_off(load, tmp_path):
    edit(pooling.build("bert", tmp_path) / "modules.json", lambda modules: modules[:2])
    bare, unit = Engine.from_pretrained(tmp_path, "fp32"), load("bert", precision="fp32")
    texts = [*TINY_TEXTS[:2], words(900)]
    assert np.array_equal(unit.embed(texts, normalize=False), bare.embed(texts))
    assert np.array_equal(bare.embed(texts, 7, normalize=True), unit.embed(texts, 7))
    assert np.linalg.norm(bare.embed(texts), axis=1).min() > 2
    cut = load("bert-cut")
    assert np.linalg.norm(cut.embed(["a"])) < 0.9
    assert np.linalg.norm(cut.embed(["a"], normalize=True)) == pytest.approx(1)


def test_special_tokens_can_be_left_out(load):
    engine = load("bert")
    bare = engine.embed(["the ferry"], add_special_tokens=False)
    assert np.array_equal(bare, engine.embed([engine.encode("the ferry")[1:-1]]))
    assert np.array_equal(
        engine.embed(["[CLS] the ferry [SEP]"], add_special_tokens=False), engine.embed(["the ferry"])
    )


def test_an_empty_text_among_others_is_its_special_tokens(load):
    engine = load("bert")
    assert np.array_equal(engine.embed(["a", ""])[1:], engine.embed([engine.encode("")]))


@pytest.mark.parametrize("name", EXPECTED["odd pairs"])
def test_a_template_is_tokenized_with_its_texts_as_one(load, name):
    engine = load(name, precision="fp32")
    scores = np.concatenate([engine.rerank(query, ODD_TEXTS) for query in ODD_TEXTS[1:]])
    np.testing.assert_allclose(scores, EXPECTED["odd pairs"][name], atol=2e-5)


def test_raw_scores_are_the_logits(load):
    for name in pooling.RERANKERS:
        logits = load(name, precision="fp32").rerank(TINY_QUERY, TINY_TEXTS[:4], raw_scores=True)
        np.testing.assert_allclose(1 / (1 + np.exp(-logits)), EXPECTED[name], atol=2e-5)
