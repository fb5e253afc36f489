"""The decoders that have attention and a dense MLP in every layer."""

import math
from typing import Any

import msgspec
from msgspec.structs import replace

from cism_core.files import convert
from cism_core.models.architecture import Architecture
from cism_core.models.config import Config, Positive
from cism_core.models.families.family import (
    BIAS_FLAGS,
    HEAD_NORMS,
    LLAMA_LIKE,
    LLAMA_TENSORS,
    OUTPUT_NORMS,
    QWEN_SAMPLING,
    WINDOW_FIELDS,
    Family,
    Positioning,
    layer_windows,
    per_layer,
    sliding_layers,
    unrotated_layers,
    with_attention,
)
from cism_core.models.families.seeing import seeing_whole_pictures
from cism_core.models.rope import build_rope

_QWEN_WINDOWS = WINDOW_FIELDS | {"use_sliding_window", "max_window_layers"}
_QKV = ("query", "key", "value")


def _qwen_layers(config: Config) -> list[Positioning]:
    rope = build_rope(config)
    windows = layer_windows(config, (n >= config.max_window_layers for n in range(config.num_hidden_layers)))
    return [Positioning(rope, window if config.use_sliding_window else None) for window in windows]


def _smollm3_layers(config: Config) -> list[Positioning]:
    rope = build_rope(config)
    regular = [(n + 1) % config.no_rope_layer_interval for n in range(config.num_hidden_layers)]
    rotates = per_layer(config, "no_rope_layers", config.no_rope_layers or regular)  # 0 is "no rope"
    windows = layer_windows(config, (config.use_sliding_window and not flag for flag in rotates))
    return [
        Positioning(rope if flag else None, window) for flag, window in zip(rotates, windows, strict=True)
    ]


def _gemma_layers(config: Config) -> list[Positioning]:
    sections = convert(config.rope_parameters or {}, dict[str, dict[str, Any]], "rope_parameters")
    far = {
        "rope_theta": config.rope_theta,
        **sections.get("full_attention", {}),
        **(config.rope_scaling or {}),
    }
    near = {"rope_theta": config.rope_local_base_freq, **sections.get("sliding_attention", {})}
    far_rope, near_rope = build_rope(config, far), build_rope(config, near)
    local = ((n + 1) % config.sliding_window_pattern > 0 for n in range(config.num_hidden_layers))
    return [Positioning(near_rope if window else far_rope, window) for window in layer_windows(config, local)]


def _gemma2_layers(config: Config) -> list[Positioning]:
    windows = layer_windows(config, (n % 2 == 0 for n in range(config.num_hidden_layers)))
    return [Positioning(build_rope(config), window) for window in windows]


class _SoftCaps(msgspec.Struct):
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0


def _with_soft_caps(model: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
    caps = convert(stated, _SoftCaps, "config.json")
    capped = with_attention(model, score_cap=caps.attn_logit_softcapping)
    return replace(capped, logit_cap=caps.final_logit_softcapping)


_GEMMA = Family(
    reads=LLAMA_LIKE
    | WINDOW_FIELDS
    | {
        "text_config",
        "attention_bias",
        "query_pre_attn_scalar",
        "rope_local_base_freq",
        "sliding_window_pattern",
    }
    | {"attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"},
    renames={"hidden_activation": "hidden_act"},
    defaults={
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "sliding_window": 4096,
    },
    layers=_gemma_layers,
    attention_scale=lambda config: 1 / math.sqrt(config.query_pre_attn_scalar),
    scales=lambda config: {"embedding_scale": math.sqrt(config.hidden_size)},
    tensors=LLAMA_TENSORS | HEAD_NORMS | OUTPUT_NORMS,
    norm_offset=1.0,
)
_MISTRAL = Family(
    reads=LLAMA_LIKE | WINDOW_FIELDS,
    defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    layers=sliding_layers,
)
_QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}

DENSE_FAMILIES = {
    "llama": Family(),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "smollm3": Family(
        reads=LLAMA_LIKE
        | BIAS_FLAGS
        | WINDOW_FIELDS
        | {"use_sliding_window", "no_rope_layers", "no_rope_layer_interval"},
        defaults={
            "max_position_embeddings": 32_768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
        layers=_smollm3_layers,
    ),
    "qwen2": Family(
        reads=LLAMA_LIKE | _QWEN_WINDOWS, defaults=_QWEN_DEFAULTS, layers=_qwen_layers, biases=_QKV
    ),
    "qwen3": Family(
        reads=LLAMA_LIKE | _QWEN_WINDOWS | {"attention_bias"},
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        layers=_qwen_layers,
        tensors=LLAMA_TENSORS | HEAD_NORMS,
        thinking_sampling=QWEN_SAMPLING,
    ),
    "gemma3_text": _GEMMA,
    "gemma3": replace(_GEMMA, changes=(seeing_whole_pictures,)),
    "gemma2": replace(
        _GEMMA,
        reads=LLAMA_LIKE | WINDOW_FIELDS | {"attention_bias", "query_pre_attn_scalar"},
        own_options=frozenset({"attn_logit_softcapping", "final_logit_softcapping"}),
        defaults={**_GEMMA.defaults, "max_position_embeddings": 8192, "rope_theta": 10_000.0},
        layers=_gemma2_layers,
        tensors=LLAMA_TENSORS | OUTPUT_NORMS,
        changes=(_with_soft_caps,),
    ),
    "phi3": Family(
        reads=LLAMA_LIKE | {"sliding_window"},
        defaults={
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "original_max_position_embeddings": 4096,
        },
        layers=sliding_layers,
        tensors=LLAMA_TENSORS
        | dict.fromkeys(_QKV, "layers.{}.self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj"),
    ),
    "gpt2": Family(
        reads=frozenset({"add_cross_attention", "scale_attn_by_inverse_layer_idx", "scale_attn_weights"}),
        renames={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
        },
        defaults={
            "n_positions": 1024,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        },
        layers=unrotated_layers,
        norm="layer",
        tensors={
            "embedding": "wte",
            "position_embedding": "wpe",
            "final_norm": "ln_f",
            "head": "lm_head",
            "attention_norm": "h.{}.ln_1",
            **dict.fromkeys(_QKV, "h.{}.attn.c_attn"),
            "output": "h.{}.attn.c_proj",
            "mlp_norm": "h.{}.ln_2",
            "up": "h.{}.mlp.c_fc",
            "down": "h.{}.mlp.c_proj",
        },
        biases=("final_norm", "attention_norm", *_QKV, "output", "mlp_norm", "up", "down"),
        transposed=True,
        outsized_final_norm=True,
    ),
}
