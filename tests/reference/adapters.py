"""Adapters of tiny models, as PEFT trained them. `python -m tests.reference.make_adapters` writes them."""

import json
import shutil
from dataclasses import dataclass, field

from tests import reference, tiny

FOLDER = reference.FOLDER / "adapters"
TOKENS = reference.tiny_tokens()[:120]
NEW_TOKENS = [f"<new{n}>" for n in range(9)]  # more than the embedding has spare rows for
NEW_TEMPLATE = "{% for message in messages %}<new1>{{ message.content }}{% endfor %}<new8>"

_NARROW = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 2, "num_key_value_heads": 2}
_TIED = _NARROW | {"tie_word_embeddings": True}
_ATTENTION = ["q_proj", "v_proj"]


@dataclass(frozen=True)
class Case:
    base: str
    changes: dict  # to the base's config
    lora: dict = field(default_factory=dict)  # arguments of LoraConfig
    resized: bool = False  # it gets new tokens, and a template that uses them


CASES = {
    "all-linear": Case("llama", _NARROW),
    "rslora-patterns": Case(
        "llama",
        _NARROW,
        {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 5, "^model.layers.0.mlp.up_proj": 1},
            "alpha_pattern": {r"layers\.1\..*_proj": 1.5, "proj": 99},
        },
    ),
    "biases": Case("llama2", _NARROW, {"bias": "all"}),
    "gpt2": Case(
        "gpt2", {"n_embd": 12}, {"target_modules": ["c_attn", "c_proj", "c_fc"], "bias": "lora_only"}
    ),
    "gpt2-head": Case("gpt2", {"n_embd": 12}, {"target_modules": ["c_proj", "lm_head", "wpe"]}),
    "fused-phi3": Case("phi3", _NARROW),
    "fused-granite": Case("granite4", _NARROW),
    "qwen3.5": Case("qwen3.5", {}),
    "lfm2": Case("lfm2", {}),
    "granite4-h": Case(
        "granite4-h", {"mamba_chunk_size": 16}, {"target_modules": ["in_proj", "q_proj", "input_linear"]}
    ),
    "gemma4": Case("gemma4", {}),
    "experts": Case("granite-moe", {}, {"target_modules": _ATTENTION}),
    "saved-norms": Case("gemma3", _NARROW | {"head_dim": 8}, {"modules_to_save": ["input_layernorm"]}),
    "embedding-and-head": Case("llama", _NARROW, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-embedding": Case("llama", _TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-embedding-and-head": Case("llama", _TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-embedding-kept-tied": Case(
        "llama", _TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}
    ),
    "tied-saved-embedding": Case("llama", _TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": Case("llama", _TIED, {"modules_to_save": ["lm_head"]}),
    "tied-saved-kept-tied": Case(
        "llama", _TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    ),
    "resized": Case("llama", _NARROW, {"target_modules": _ATTENTION}, resized=True),
    "resized-tied": Case("llama", _TIED, {"target_modules": _ATTENTION}, resized=True),
    "resized-tied-saved-head": Case("llama", _TIED, {"modules_to_save": ["lm_head"]}, resized=True),
}


def build_base(name, folder):
    case = CASES[name]
    return tiny.build(case.base, folder, **case.changes)


def build(name, root, **config_changes):
    """Writes the adapter and its base into `root`, and returns the adapter's folder."""
    folder = shutil.copytree(FOLDER / name, root / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(build_base(name, root / "base"))
    tiny.write_json(folder / "adapter_config.json", config | config_changes)
    if CASES[name].resized:
        shutil.copy(FOLDER / "tokenizer.json", folder)
    return folder
