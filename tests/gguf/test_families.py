"""Every family that llama.cpp converts comes back from GGUF as it went in.

Each tiny model first loses the settings that GGUF has no key for, and that no published model has.
"""

import numpy as np
import pytest

from cism_core import Engine, ModelError
from tests import tiny
from tests.gguf.converting import convert, name_class
from tests.native.steps import random_tokens
from tests.tiny import pooling

_MAMBA = {"time_step_limit": None, "hidden_size": 96, "mamba_d_head": 32}
_ROPES = {"sliding_attention": {"rope_type": "default", "rope_theta": 3000.0}}
_ROPES["full_attention"] = {"rope_type": "proportional", "rope_theta": 50_000.0, "partial_rotary_factor": 0.4}
_GEMMA = {"query_pre_attn_scalar": 48, "head_dim": 48, "num_hidden_layers": 7, "layer_types": None}
_LFM2 = {
    "layer_types": ["conv", "full_attention", "conv"],
    "conv_bias": False,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
}
DECODERS = {
    **dict.fromkeys(("llama", "llama2", "llama3", "llama-linear", "llama-yarn"), ("Llama", {})),
    "mistral": ("Mistral", {"sliding_window": None}),
    "smollm3": ("SmolLM3", {}),
    "qwen2": ("Qwen2", {"use_sliding_window": False}),
    "qwen3": ("Qwen3", {}),
    "qwen3.5": ("Qwen3_5", {}),
    "gemma2": ("Gemma2", {"query_pre_attn_scalar": 40}),
    "gemma3-sections": ("Gemma3", _GEMMA),
    "gemma4": ("Gemma4", {"rope_parameters": _ROPES}),
    "gemma4-plain": ("Gemma4", {"rope_parameters": _ROPES}),
    "phi3": ("Phi3", {"original_max_position_embeddings": 4096, "rope_theta": 10_000.0}),
    "phi4-mini": ("Phi3", {"rope_theta": 10_000.0}),
    "granite3": ("Granite", {}),
    "granite4": (
        "GraniteMoeHybrid",
        {"mamba_n_groups": 1, "mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 8},
    ),
    "granite4-h": ("GraniteMoeHybrid", _MAMBA),
    "granite4-h-moe": ("GraniteMoeHybrid", _MAMBA),
    "granite-moe": ("GraniteMoe", {}),
    "granite-moe-shared": ("GraniteMoeShared", {"hidden_act": "silu"}),
    "lfm2": ("Lfm2", _LFM2),
    "lfm2-moe": ("Lfm2Moe", {"routed_scaling_factor": 1.0, "norm_eps": 1e-5}),
    "lfm3": ("Lfm3", {"rope_parameters": _ROPES}),
    "ministral3": ("Ministral3", {}),
}
_NOMIC = dict.fromkeys(
    ("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"), False
)
_NOMIC |= {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    "rotary_emb_base": 1000,
}
_MODERN = {"global_rope_theta": 160_000.0, "local_rope_theta": 10_000.0}
POOLERS = {
    "bert": ("BertModel", {}),
    "nomic_bert": ("NomicBertModel", _NOMIC),
    "modernbert": ("ModernBertModel", _MODERN),
    "embeddinggemma": ("Gemma3TextModel", _GEMMA),
    "qwen3-embedding": ("Qwen3Model", {}),
    "modernbert-reranker": ("ModernBertForSequenceClassification", _MODERN),
    "bert-reranker": ("BertForSequenceClassification", {}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    folders = [
        name_class(tiny.build(name, root / name, **changes), f"{kind}ForCausalLM")
        for name, (kind, changes) in DECODERS.items()
    ]
    for path in root.glob("gemma4*/tokenizer.json"):  # as the published one, it puts no space first
        path.write_text(path.read_text().replace('"first"', '"never"'))
    convert(
        folders
        + [
            name_class(pooling.build(name, root / name, **changes), kind)
            for name, (kind, changes) in POOLERS.items()
        ]
    )
    return root


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_has_its_originals_logits(root, name):
    with (
        Engine.from_pretrained(root / name, "fp32") as original,
        Engine.from_pretrained(root / f"{name}.gguf", "fp32") as converted,
    ):
        text = "hello world, the 日é 12\n\n<tool_call>"
        assert converted.encode(text) == original.encode(text)
        logits = [
            engine.logits(random_tokens(300), all_positions=True)[:, :256] for engine in (original, converted)
        ]
        assert np.abs(logits[0] - logits[1]).max() < 2e-3


@pytest.mark.parametrize("name", list(POOLERS)[:-1])
def test_a_pooler_has_its_originals_results(root, name):
    def run(path):
        with Engine.from_pretrained(path, "fp32") as engine:
            if "reranker" in name:
                return np.array(engine.rerank("what is red", ["roses are red", "the city " * 40]))
            return engine.embed([[token % 200 for token in random_tokens(200)]], normalize=True)

    assert np.abs(run(root / name) - run(root / f"{name}.gguf")).max() < 1e-4


def test_a_bert_that_reranks_is_refused_since_the_converter_drops_its_pooler(root):
    with pytest.raises(ModelError, match="does not keep its pooler"):
        Engine.from_pretrained(root / "bert-reranker.gguf")
