"""Qwen3.5's text model: Gated DeltaNet, and gated attention in every few layers."""

from typing import Any

import msgspec

from cism_core.api.errors import ModelError
from cism_core.files import convert
from cism_core.models.architecture import Architecture
from cism_core.models.config import Config, HeadSize, Size, Taps
from cism_core.models.families.family import (
    HEAD_NORMS,
    LLAMA_LIKE,
    LLAMA_TENSORS,
    QWEN_SAMPLING,
    Family,
    layer_kinds,
    with_attention,
    with_mixer,
)
from cism_core.models.families.seeing import with_three_axes
from cism_core.models.recurrent import GatedDeltaNet


class _DeltaNetFields(msgspec.Struct):
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_num_key_heads: HeadSize = 16
    linear_num_value_heads: HeadSize = 32


def _mixers(architecture: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
    fields = convert(stated, _DeltaNetFields, "config.json")
    if fields.linear_num_value_heads % fields.linear_num_key_heads:
        raise ModelError("linear_num_value_heads in config.json must be a multiple of linear_num_key_heads")
    delta_net = GatedDeltaNet(
        heads=fields.linear_num_value_heads,
        head_size=fields.linear_value_head_dim,
        key_heads=fields.linear_num_key_heads,
        key_size=fields.linear_key_head_dim,
        taps=fields.linear_conv_kernel_dim,
        activation=config.activation,
    )
    default = (
        "linear_attention" if (n + 1) % fields.full_attention_interval else "full_attention"
        for n in range(config.num_hidden_layers)
    )
    kinds = layer_kinds(config, default, ("linear_attention", "full_attention"))
    gated = with_attention(architecture, gates="channels")
    return with_mixer(gated, delta_net, [kind == "linear_attention" for kind in kinds])


_QWEN3_5 = Family(
    reads=LLAMA_LIKE | {"text_config", "attention_bias", "layer_types"},
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    },
    changes=(_mixers, with_three_axes((11, 11, 10))),
    tensors=LLAMA_TENSORS | HEAD_NORMS,
    optional_tensors={
        "mixer_input": "layers.{}.linear_attn.in_proj_qkv",
        "mixer_step": "layers.{}.linear_attn.in_proj_a",
        "mixer_strength": "layers.{}.linear_attn.in_proj_b",
        "mixer_gate": "layers.{}.linear_attn.in_proj_z",
        "convolution": "layers.{}.linear_attn.conv1d",
        "step_bias": "layers.{}.linear_attn.dt_bias",
        "log_rates": "layers.{}.linear_attn.A_log",
        "mixer_norm": "layers.{}.linear_attn.norm",
        "mixer_output": "layers.{}.linear_attn.out_proj",
    },
    bare=frozenset({"step_bias", "log_rates"}),
    norm_offset=1.0,
    thinking_sampling=QWEN_SAMPLING,
    unused=r"^(visual|mtp)\.",
)

QWEN3_5_FAMILIES = {"qwen3_5": _QWEN3_5, "qwen3_5_text": _QWEN3_5}
