"""Gemma 4 and Ministral 3 as they are published, and what of them is refused."""

import json
from pathlib import Path

import numpy as np
import pytest

from cism_core import Engine, open_checkpoint
from cism_core.runtime.memory import Sizes
from tests import tiny
from tests.native.steps import random_tokens
from tests.sources.test_checkpoint import edit, refusal, save

E2B = json.loads((Path(__file__).parents[2] / "bench/configs/gemma-4-e2b.json").read_text())
E4B = E2B | {
    **{"hidden_size": 2560, "intermediate_size": 10240, "use_double_wide_mlp": False},
    **{"num_hidden_layers": 42, "num_kv_shared_layers": 18, "num_key_value_heads": 2, "layer_types": None},
}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def weights_of(name, folder):
    return tiny.TINY_MODELS[name].tensors(config_of(folder))


def assert_same_tensors(found, expected):
    assert found.architecture.layers == expected.architecture.layers
    assert found.tensors.keys() == expected.tensors.keys()
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(found.tensors[name].read(), tensor.read())


@pytest.mark.parametrize(
    ("name", "wrapper", "prefix", "others"),
    [
        (
            "gemma4",
            "gemma4",
            "model.language_model.",
            [
                f"model.{part}.0.weight"
                for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio")
            ],
        ),
        ("ministral3", "mistral3", "language_model.model.", ["vision_tower.a", "multi_modal_projector.b"]),
    ],
)
def test_a_wrapper_that_describes_no_tower_is_read_as_its_text_half(tmp_path, name, wrapper, prefix, others):
    plain = open_checkpoint(tiny.build(name, tmp_path / "plain"))
    folder = tiny.build(name, tmp_path / "wrapped")
    text = config_of(folder)
    stored = {key.replace("model.", prefix, 1): values for key, values in weights_of(name, folder).items()}
    save(folder, stored | dict.fromkeys(others, np.ones(3, np.float32)), "BF16")
    del text["tie_word_embeddings"]
    text |= {"num_experts": None, "enable_moe_block": False}
    tiny.write_json(folder / "config.json", {"model_type": wrapper, "text_config": text})
    wrapped = open_checkpoint(folder)
    assert_same_tensors(wrapped, plain)
    assert wrapped.notices == ()


def test_layers_that_share_keys_and_values_may_store_their_own_or_not(tmp_path, tiny_model):
    folder = tiny.build("gemma4", tmp_path)
    stored = weights_of("gemma4", folder)
    idle = [f"layers.{n}.self_attn.{part}" for n in (3, 4) for part in ("k_", "v_")]
    needed = {name: values for name, values in stored.items() if not any(part in name for part in idle)}
    assert len(needed) == len(stored) - 6
    save(folder, needed, "BF16")
    assert_same_tensors(open_checkpoint(folder), open_checkpoint(tiny_model("gemma4")))
    del needed["model.layers.2.self_attn.k_proj.weight"]
    save(folder, needed)
    assert "lack layers.2.self_attn.k_proj.weight" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma4", {"enable_moe_block": True, "num_experts": 128}, "enable_moe_block"),
        ("gemma4", {"attention_k_eq_v": True}, "attention_k_eq_v"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no earlier one of its kind"),
        ("gemma4", {"num_kv_shared_layers": 9}, "no earlier one of its kind"),
        ("gemma4", {"per_layer_config": {"4": {"head_dim": 72}}}, "no earlier one of its kind"),
        ("gemma4", {"per_layer_config": {"5": {}}}, "'5', which is not a layer"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 9}}}, "sliding_window"),
        ("gemma4", {"per_layer_config": {"1": {"num_key_value_heads": 3}}}, "must be a multiple"),
        ("gemma4", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "for sliding_attention"),
        ("gemma4", {"final_logit_softcapping": 0}, "final_logit_softcapping"),
        ("ministral3", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, changes, cause):
    edit(tiny.build(name, tmp_path) / "config.json", **changes)
    assert cause in refusal(tmp_path)


def test_ministral_is_mistral_with_a_type_for_each_layer(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    model = open_checkpoint(tiny.build("mistral", tmp_path, model_type="ministral", layer_types=kinds))
    assert [layer.mixer.window for layer in model.architecture.layers] == [None, 45]


@pytest.mark.parametrize(
    ("config", "channels"), [(E2B, 12 * 256 + 3 * 512), (E4B, 2 * (20 * 256 + 4 * 512))], ids=["E2B", "E4B"]
)
def test_the_published_sizes_waste_no_kv_and_leave_the_table_out_of_memory(tmp_path, config, channels):
    tiny.write_json(tiny.build("gemma4", tmp_path) / "config.json", config)
    checkpoint = open_checkpoint(tmp_path, random_weights=True)
    sizes = {name: np.prod(spec.shape) for name, spec in checkpoint.architecture.tensors().items()}
    _, weight_bytes, token_bytes, _ = Sizes.of(checkpoint.architecture, "int8")
    assert weight_bytes < 1.05 * (sum(sizes.values()) - sizes["per_layer_table"])
    assert token_bytes == channels * 2 * 2  # a key and a value, in fp16


def test_e2b_has_the_weights_that_transformers_counts_and_a_prompt_skips_most_of_them(tmp_path):
    tiny.write_json(tiny.build("gemma4", tmp_path) / "config.json", E2B)
    model = open_checkpoint(tmp_path, random_weights=True).architecture
    assert sum(np.prod(spec.shape) for spec in model.tensors().values()) == 4_628_569_379
    assert model.kv_depth == 14 * 3 + 1  # up to the attention of the last layer that stores
    assert model.multiplications_per_token > 3.3 * model.multiplications_per_prompt_token


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_gemma4_pools_the_hidden_states_that_give_its_logits(tmp_path, mode):
    folder = tiny.build("gemma4", tmp_path, final_logit_softcapping=None)
    modules = [("", "Transformer"), ("pooling", "Pooling")]
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    tiny.write_json(folder / "modules.json", listing)
    (folder / "pooling").mkdir()
    tiny.write_json(folder / "pooling/config.json", {"pooling_mode": mode})
    tokens, head = random_tokens(300), open_checkpoint(folder).tensors["embedding"].read()
    with Engine.from_pretrained(folder, "fp32", threads=1) as engine:
        (pooled,), logits = engine.embed([tokens]), engine.logits(tokens, all_positions=True)
    np.testing.assert_allclose(head @ pooled, logits.mean(0) if mode == "mean" else logits[-1], atol=1e-4)


def test_the_soft_cap_holds_for_every_part_of_the_logits(tmp_path):
    def logits(cap):
        sizes = {"vocab_size": 3001, "vocab_size_per_layer_input": 3001}
        folder = tiny.build("gemma4", tmp_path / str(cap), **sizes, final_logit_softcapping=cap)
        with Engine.from_pretrained(folder, "hybrid-int4", threads=1, random_weights=True) as engine:
            return engine.logits(random_tokens(20), all_positions=True)

    np.testing.assert_allclose(logits(1.5), 1.5 * np.tanh(logits(None) / 1.5), atol=1e-6)
