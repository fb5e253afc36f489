import json

import numpy as np
import pytest

from cism_core import open_checkpoint
from cism_core.api.errors import ModelError
from cism_core.models.families import FAMILIES, Family
from tests import reference, tiny
from tests.tiny import pooling
from tests.tiny.weights import encode_safetensors, make_tensors

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"
# transformers gives the same logits with these as without them.
STRAY_FIELDS = {
    "llama": {
        **{"sliding_window": 0, "max_window_layers": None, "logits_scaling": 0, "position_embedding_type": 1},
        **{"rope_interleaved": True, "final_logit_softcapping": 30.0, "num_local_experts": 8},
        **{"partial_rotary_factor": 0.5, "original_max_position_embeddings": -1},
    },
    "mistral": {"attention_bias": True, "use_sliding_window": None, "partial_rotary_factor": None},
    "smollm3": {"max_window_layers": "all", "scale_attn_weights": False},
    "qwen2": {"attention_bias": True, "mlp_bias": True, "no_rope_layers": 2},
    "qwen3": {"mlp_bias": True, "query_pre_attn_scalar": None, "num_experts": 4},
    "gemma3": {"hidden_act": None, "mlp_bias": True, "embedding_multiplier": None},
    "phi3": {"attention_bias": True, "layer_types": ["full_attention"] * 2},
    "granite3": {"sliding_window": -1, "attn_logit_softcapping": 50.0},
    "granite4": {"mlp_bias": True, "rope_local_base_freq": None},
    "gpt2": {"intermediate_size": 7, "head_dim": 5, "num_key_value_heads": 2, "rope_theta": None},
}


@pytest.fixture
def folder(tmp_path):
    return tiny.build("llama", tmp_path / "tuned")


def edit(path, **changes):
    tiny.write_json(path, json.loads(path.read_text()) | changes)


def weights(folder):
    return make_tensors(json.loads((folder / "config.json").read_text()))


def save(folder, tensors, dtype="F32"):
    (folder / "model.safetensors").write_bytes(encode_safetensors(tensors, dtype))


def refusal(model, **options):
    with pytest.raises(ModelError) as caught:
        open_checkpoint(model, **options)
    message = str(caught.value)
    assert message.startswith("Cannot load ") and "\n" not in message
    return message


def test_a_folder_is_named_after_itself(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert open_checkpoint(".").model_id == open_checkpoint(f"{folder}/").model_id == "tuned"


def test_any_file_may_name_an_end(folder):
    edit(folder / "config.json", eos_token_id=7)
    edit(folder / "generation_config.json", eos_token_id=[8, 9, 10**6])
    model = open_checkpoint(folder)
    assert model.text.eos_ids == {7, 8, 9, model.text.tokenizer.added_ids["</s>"]}


def test_the_text_config_may_name_an_end_and_the_vision_config_may_not(tmp_path):
    (tiny.build("qwen3.5", tmp_path) / "generation_config.json").unlink()
    text = json.loads((tmp_path / "config.json").read_text())["text_config"] | {"eos_token_id": [7, 8]}
    edit(tmp_path / "config.json", text_config=text, eos_token_id=9, vision_config={"eos_token_id": 10})
    model = open_checkpoint(tmp_path)
    assert model.text.eos_ids == {7, 8, 9, model.text.tokenizer.added_ids["</s>"]}


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (None, {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),  # from Qwen's model cards
        ({"_from_model_config": True}, {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        ({"_from_model_config": True, "do_sample": False}, {}),
        ({"do_sample": True, "temperature": 0.3}, {"temperature": 0.3}),
    ],
)
def test_a_model_that_thinks_and_names_no_sampling_gets_its_familys(tmp_path, name, stated, expected):
    (tiny.build(name, tmp_path) / "generation_config.json").unlink()
    if stated:
        tiny.write_json(tmp_path / "generation_config.json", stated)
    assert open_checkpoint(tmp_path).text.sampling_defaults == expected


def test_only_its_template_tells_that_a_model_thinks(folder):
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).text.sampling_defaults == {}
    (folder / "chat_template.jinja").write_text(tiny.template("tagged", "thinking"))
    assert open_checkpoint(folder).text.sampling_defaults == {"temperature": 0.6, "top_p": 0.95}


def test_sampling_defaults_count_only_when_the_model_asks_for_sampling(folder):
    edit(folder / "generation_config.json", top_k=20, top_p=None, repetition_penalty=1.1)
    assert open_checkpoint(folder).text.sampling_defaults == {}
    edit(folder / "generation_config.json", do_sample=True)
    assert open_checkpoint(folder).text.sampling_defaults == {
        "temperature": 1,
        "top_k": 20,
        "repetition_penalty": 1.1,
    }


@pytest.mark.parametrize(
    ("filename", "stated"),
    [
        ("tokenizer_config.json", "T"),
        ("tokenizer_config.json", [{"name": "rag", "template": "R"}, {"name": "default", "template": "T"}]),
        ("chat_template.json", "T"),
    ],
)
def test_the_template_file_wins_over_the_older_places(folder, filename, stated):
    tiny.write_json(folder / filename, {"chat_template": stated})
    assert open_checkpoint(folder).text.chat_template == tiny.template("tagged")
    (folder / "chat_template.jinja").write_text("\n")
    assert open_checkpoint(folder).text.chat_template == "T"
    (folder / "chat_template.jinja").unlink()
    assert open_checkpoint(folder).text.chat_template == "T"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load_the_same(folder, encoding):
    def facts():
        model = open_checkpoint(folder)
        return (
            model.architecture,
            model.text.chat_template,
            model.text.eos_ids,
            model.text.tokenizer.encode("hello é"),
        )

    before = facts()
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert facts() == before


@pytest.mark.parametrize("name", reference.load("configs"))
def test_a_config_that_transformers_has_saved_again_means_the_same(tmp_path, name):
    before = open_checkpoint(tiny.build(name, tmp_path))
    tiny.write_json(
        tmp_path / "config.json", reference.load("configs")[name] | {"vision_config": None}
    )  # which transformers adds
    after = open_checkpoint(tmp_path)
    assert (after.architecture, after.tensors) == (before.architecture, before.tensors)


@pytest.mark.parametrize(("name", "stray"), STRAY_FIELDS.items())
def test_fields_that_the_family_does_not_read_change_nothing(tmp_path, name, stray):
    before = open_checkpoint(tiny.build(name, tmp_path))
    edit(tmp_path / "config.json", **stray)
    after = open_checkpoint(tmp_path)
    assert (after.architecture, after.tensors) == (before.architecture, before.tensors)


@pytest.mark.parametrize(
    ("name", "flag", "tensor"),
    [
        ("mistral", "attention_bias", "0.query.bias"),
        ("qwen2", "attention_bias", "0.output.bias"),
        ("qwen3", "mlp_bias", "0.down.bias"),
    ],
)
def test_a_bias_flag_counts_in_any_family_if_the_weights_hold_the_biases(tmp_path, name, flag, tensor):
    assert open_checkpoint(tiny.build(name, tmp_path, **{flag: True})).tensors[tensor].read().any()
    edit(tmp_path / "config.json", **{flag: False})
    with pytest.raises(ModelError, match="does not account for"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_decoder_generates_whatever_its_files_say_of_pooling(tmp_path, name):
    tiny.build(name, tmp_path, architectures=["LlamaForSequenceClassification"])
    (tmp_path / "modules.json").write_text("not JSON")
    model = open_checkpoint(tmp_path)
    assert model.architecture.has_head and model.pooler is None
    assert "modules.json is not valid JSON" in model.notices[0]


def test_pooling_settings_may_be_quoted(tmp_path):
    pooling.build("bert", tmp_path)
    flags = {"pooling_mode_cls_token": "true", "pooling_mode_mean_tokens": "false"}
    edit(tmp_path / "1_Pooling/config.json", **flags)
    (tmp_path / "sentence_bert_config.json").unlink()
    edit(tmp_path / "tokenizer_config.json", model_max_length="77")
    pooler = open_checkpoint(tmp_path).pooler
    assert (pooler.modes, pooler.max_length) == (("cls",), 77)


def test_a_broken_config_of_a_module_is_told_from_the_models_own(tmp_path):
    (pooling.build("bert", tmp_path) / "1_Pooling/config.json").write_text("{,}")
    with pytest.raises(ModelError, match=r"in 1_Pooling, config\.json is not valid JSON"):
        open_checkpoint(tmp_path)


def test_a_default_prompt_that_does_not_exist_is_refused(tmp_path):
    edit(pooling.build("bert", tmp_path) / "config_sentence_transformers.json", default_prompt_name="qurey")
    with pytest.raises(ModelError, match="no prompt 'qurey'"):
        open_checkpoint(tmp_path)


def test_an_ignored_option_that_would_change_the_maths_is_named(folder):
    edit(folder / "config.json", final_logit_softcapping=30.0)
    assert "final_logit_softcapping, which llama models ignore" in open_checkpoint(folder).notices[0]


def test_the_old_and_new_rope_layouts_agree(tmp_path):
    layouts = [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": "2"}},
        {"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    ]
    for layout in layouts:
        rope = open_checkpoint(tiny.build("llama", tmp_path, **layout)).architecture.layers[0].mixer.rope
        np.testing.assert_allclose(rope.frequencies, 500 ** -(np.arange(16) / 16) / 2, rtol=1e-7)


def test_dynamic_rope_ends_the_context_and_says_so(tiny_model):
    model = open_checkpoint(tiny_model("llama-dynamic"))
    assert model.architecture.max_context == 4096
    assert "4,096 tokens" in model.notices[0]


def test_yarn_stretches_the_context(tmp_path):
    folder = tiny.build("qwen2", tmp_path, rope_scaling={"type": "yarn", "factor": 4.0})
    assert open_checkpoint(folder).architecture.max_context == 4 * 4096


@pytest.mark.parametrize("stored", ["embedding", "head", "both, equal", "both, different"])
def test_tied_weights_load_as_transformers_loads_them(folder, stored):
    tensors = weights(folder)
    embedding, other = tensors.pop(EMBEDDING), tensors.pop(HEAD)
    other[:-1] = embedding[:-1]
    tensors |= {
        "embedding": {EMBEDDING: embedding},
        "head": {HEAD: embedding},
        "both, equal": {EMBEDDING: embedding, HEAD: embedding},
        "both, different": {EMBEDDING: embedding, HEAD: other},
    }[stored]
    save(folder, tensors)
    edit(folder / "config.json", tie_word_embeddings=True)
    loaded = open_checkpoint(folder).tensors
    np.testing.assert_array_equal(loaded["embedding"].read(), embedding)
    if stored == "both, different":
        np.testing.assert_array_equal(loaded["head"].read(), other)
    else:
        assert "head" not in loaded


def test_buffers_that_old_versions_saved_are_ignored(folder):
    before = open_checkpoint(folder).tensors.keys()
    save(folder, weights(folder) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16)})
    assert open_checkpoint(folder).tensors.keys() == before


def test_the_text_half_of_a_gemma_that_sees_loads_as_the_text_model_does(tmp_path):
    folder = tiny.build("gemma3", tmp_path)
    tensors = weights(folder)
    save(folder, tensors)
    text_only = open_checkpoint(folder)
    query = text_only.tensors["2.query"].read()

    save(
        folder, {f"language_model.{name}": v for name, v in tensors.items()} | {"vision_tower.w": np.ones(3)}
    )
    config = json.loads((folder / "config.json").read_text())
    tiny.write_json(folder / "config.json", {"model_type": "gemma3", "text_config": config})
    both = open_checkpoint(folder)
    assert both.architecture.layers == text_only.architecture.layers
    np.testing.assert_array_equal(both.tensors["2.query"].read(), query)


@pytest.mark.parametrize("name", ["llama2", "gemma3", "gpt2"])
def test_random_weights_need_no_weights_and_have_the_real_shapes(tmp_path, name):
    folder = tiny.build(name, tmp_path)
    shapes = {name: tensor.shape for name, tensor in open_checkpoint(folder).tensors.items()}
    for path in folder.glob("model*"):
        path.unlink()
    model = open_checkpoint(folder, random_weights=True)
    assert {name: tensor.read().shape for name, tensor in model.tensors.items()} == shapes
    assert model.random_weights and "random" in model.notices[0]
    up = model.tensors["1.up"]
    np.testing.assert_array_equal(up.read(3, 40), up.read()[3:40], strict=True)
    assert up.read().std() == pytest.approx(up.shape[1] ** -0.5, rel=0.05)


def test_a_models_own_code_is_never_run(folder):
    (folder / "custom.py").write_text("raise SystemExit")
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    assert "never run" in open_checkpoint(folder).notices[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "falcon"}, "'falcon'; choose one of bert, distilbert, fwkv, gemma2,"),
        ({"model_type": None}, "choose one of"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"model_type": "qwen3_moe", "num_experts": 8}, "mixture of experts"),
        ({"model_type": "surjo"}, "Surjo's own code is on Hugging Face"),
        ({"quantization_config": {"quant_method": "bitnet", "quantization_mode": "online"}}, "'bitnet'"),
        ({"quantization_config": {"transform_config": {"config_groups": {}}}}, "transform_config"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"rope_traditional": True}, "rope_traditional"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral'"),
        ({"rope_scaling": {"type": "linear"}}, "without a factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "16 values"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": {"type": "yarn"}}, "partial_rotary_factor"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 1}, "at most its 1 experts"),
        ({"model_type": "granitemoe", "num_local_experts": 0}, "num_local_experts"),
        ({"model_type": "granitemoe"}, "lack layers.0.block_sparse_moe.router.layer.weight"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window"),
        ({"hidden_act": "relu"}, "'relu'"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "each of 2 layers"),
        ({"num_attention_heads": 1e9, "head_dim": 64}, "num_attention_heads"),
        ({"hidden_size": 96.5}, "hidden_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"head_dim": 33}, "must be even"),
        ({"num_key_value_heads": 2}, "multiple of num_key_value_heads"),
        ({"intermediate_size": 100}, "has shape (101, 96) where config.json implies (100, 96)"),
        ({"num_hidden_layers": 3}, "lack layers.2."),
        ({"num_hidden_layers": 1}, "hold 'layers.1."),
        ({"attention_bias": True}, "lack layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, changes, cause):
    edit(folder / "config.json", **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("remove", "add", "cause"),
    [
        ("model.safetensors", "pytorch_model.bin", "pickled"),
        ("*", "model-q4_0.gguf", "GGUF weights; name one of those files"),
        ("[cm]o*", "adapter_config.json", "adapter without adapter_model.safetensors"),
        ("model.safetensors", "README.md", "--random-weights"),
        ("config.json", "README.md", "no config.json"),
        ("tokenizer.json", "tokenizer.model", "no tokenizer.json"),
        ("config.json", "config.json", "config.json is not valid JSON"),
        ("tokenizer.json", "tokenizer.json", "tokenizer.json is not valid"),
        ("model.safetensors", "model.safetensors", "truncated"),
    ],
)
def test_a_folder_without_the_right_files_is_refused(folder, remove, add, cause):
    for path in folder.glob(remove):
        path.unlink()
    (folder / add).touch()
    message = refusal(folder)
    assert cause in message and str(folder) not in message


def test_what_is_not_a_model_folder_is_refused(folder):
    assert "no such folder" in refusal(folder / "absent")
    assert "a file and not GGUF" in refusal(str(folder / "model.safetensors"))
    assert "no such folder" in refusal(str(folder / "absent"))
    assert "no such folder" in refusal("")
    assert "--revision" in refusal(folder, revision="v2")


def test_integer_weights_are_refused(folder):
    save(folder, weights(folder), "I8")
    assert "safetensors original" in refusal(folder)
    edit(folder / "config.json", quantization_config={"quant_method": "awq"})
    assert "already quantised" in refusal(folder)


@pytest.mark.parametrize(
    "leftover",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": {"quant_method": "fp8"}},
        {"quantization": {"group_size": 64, "bits": 4}},
    ],
)
@pytest.mark.parametrize("name", ["llama", "ministral3"])
def test_float_weights_load_whatever_the_config_says_of_quantising(tmp_path, name, leftover):
    before = open_checkpoint(tiny.build(name, tmp_path))
    edit(tmp_path / "config.json", **leftover)
    after = open_checkpoint(tmp_path)
    assert (after.architecture, after.tensors) == (before.architecture, before.tensors)


@pytest.mark.parametrize("missing", ["tokenizer.json", "model.safetensors"])
def test_an_unknown_family_is_blamed_before_a_missing_file(folder, missing):
    edit(folder / "config.json", model_type="falcon")
    (folder / missing).unlink()
    assert "its model_type is 'falcon'" in refusal(folder)


def test_an_untied_model_needs_its_head(folder):
    save(folder, {name: values for name, values in weights(folder).items() if name != HEAD})
    assert "lack lm_head.weight" in refusal(folder)


def test_a_tokenizer_larger_than_the_embedding_is_refused(tmp_path):
    assert "embedding only 400" in refusal(tiny.build("llama", tmp_path, vocab_size=400))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_weights_that_are_not_finite_are_refused_when_read(folder, value):
    tensors = weights(folder)
    tensors[UP][100, 95] = value
    save(folder, tensors)
    with pytest.raises(ModelError, match=f"{UP} in model.safetensors holds NaN or infinity"):
        open_checkpoint(folder).tensors["1.up"].read()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda names: names | {"router": "layers.{}.mlp.router"}, "'router', which no layer reads"),
        (lambda names: names | {"key_norm": "layers.{}.k_norm"}, "'key_norm', which no layer reads"),
        (lambda names: {part: names[part] for part in names.keys() - {"up"}}, "no tensor for 'up'"),
    ],
)
@pytest.mark.parametrize("random_weights", [False, True])
def test_a_family_must_name_just_the_tensors_that_its_layers_read(
    folder, monkeypatch, change, cause, random_weights
):
    monkeypatch.setitem(FAMILIES, "llama", Family(tensors=change(FAMILIES["llama"].tensors)))
    assert cause in refusal(folder, random_weights=random_weights)
