"""Gemma 4's dense text models, alone or as the text half of those that also see and hear."""

import math
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.files import convert
from cism_core.models.architecture import Architecture
from cism_core.models.config import Config, HeadSize, Positive, Size, unsupported
from cism_core.models.families.family import (
    HEAD_NORMS,
    LLAMA_TENSORS,
    OUTPUT_NORMS,
    WINDOW_FIELDS,
    Family,
    layer_kinds,
    unrotated_layers,
)
from cism_core.models.layers import Attention, Layer, Mlp, PerLayerInput
from cism_core.models.rope import build_rope

_Count = Annotated[int, msgspec.Meta(ge=0, le=4096)]
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES: dict[str, dict[str, Any]] = {
    _SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    """All that one layer may set for itself."""

    head_dim: HeadSize | None = None
    num_key_value_heads: Size | None = None


class _Gemma4Config(msgspec.Struct):
    global_head_dim: HeadSize = 512  # of the layers without a window, unless there is a per_layer_config
    per_layer_config: dict[str, _Heads] | None = None  # by the layer's number, which may be padded with zeros
    num_kv_shared_layers: _Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: _Count | None = 256
    vocab_size_per_layer_input: int = 262_144
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: str | bool | None = None
    attention_k_eq_v: bool = False
    enable_moe_block: bool = False
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] | None = None


def _as_gemma4(model: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
    own = convert(stated, _Gemma4Config, "config.json")
    _refuse_unimplemented(own, config)
    size = own.hidden_size_per_layer_input
    per_layer_input = PerLayerInput(size=size, activation=config.activation) if size else None
    layers = []
    for mixer in _share_kv(_attentions(own, config), own.num_kv_shared_layers):
        widening = 2 if own.use_double_wide_mlp and mixer.kv_source is not None else 1
        mlp = Mlp(size=widening * config.mlp_size, activation=config.activation, output_norm=True)
        layers.append(Layer(mixer, mlp, per_layer_input, scaled=True))
    padding = min(own.pad_token_id or 0, config.vocab_size - 1)
    return replace(model, layers=tuple(layers), logit_cap=own.final_logit_softcapping, picture_token=padding)


def _refuse_unimplemented(own: _Gemma4Config, config: Config) -> None:
    if own.enable_moe_block or own.attention_k_eq_v:
        option = "enable_moe_block" if own.enable_moe_block else "attention_k_eq_v"
        raise unsupported(option, True, "Gemma 4 E2B and E4B")
    if own.use_bidirectional_attention not in (None, False, "vision"):  # which leaves text causal
        raise unsupported("use_bidirectional_attention", own.use_bidirectional_attention)
    if own.hidden_size_per_layer_input and own.vocab_size_per_layer_input != config.vocab_size:
        raise unsupported("vocab_size_per_layer_input", own.vocab_size_per_layer_input, "only vocab_size")


def _attentions(own: _Gemma4Config, config: Config) -> list[Attention]:
    """Each layer's attention. Whatever the config says, the last has no window, as in transformers."""
    regular = (_SLIDING if (number + 1) % 6 else _FULL for number in range(config.num_hidden_layers))
    kinds = [*layer_kinds(config, regular, (_SLIDING, _FULL))[:-1], _FULL]
    ropes = convert(config.rope_parameters or _ROPES, dict[str, dict[str, Any]], "rope_parameters")
    attentions = []
    for kind, heads in zip(kinds, _heads(own, kinds), strict=True):
        kv_heads = heads.num_key_value_heads or config.num_key_value_heads or config.num_attention_heads
        head_size = heads.head_dim or config.head_size
        if config.num_attention_heads % kv_heads:
            raise ModelError("num_attention_heads in config.json must be a multiple of num_key_value_heads")
        if not ropes.get(kind):
            raise ModelError(f"rope_parameters in config.json must have a section for {kind}")
        attention = Attention(
            heads=config.num_attention_heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=1.0,
            rope=build_rope(replace(config, head_dim=head_size), ropes[kind]),
            window=config.sliding_window if kind == _SLIDING else None,
            head_norms=True,
            value_norm=True,
            sees_whole_pictures=kind == _SLIDING and own.use_bidirectional_attention == "vision",
            output_norm=True,
        )
        attentions.append(attention)
    return attentions


def _heads(own: _Gemma4Config, kinds: list[str]) -> list[_Heads]:
    """What each layer sets for itself: transformers saves that, where Google gives `global_head_dim`."""
    if own.per_layer_config is None:
        return [_Heads(own.global_head_dim if kind == _FULL else None) for kind in kinds]
    by_number = {f"{number:04}": _Heads() for number in range(len(kinds))}
    for key, heads in own.per_layer_config.items():
        if key.zfill(4) not in by_number:
            raise ModelError(f"per_layer_config in config.json names {key!r}, which is not a layer")
        by_number[key.zfill(4)] = heads
    return list(by_number.values())


def _share_kv(attentions: list[Attention], count: int) -> list[Attention]:
    """Makes the last `count` layers read the KV of the latest earlier layer with the same window."""
    storing = attentions[: max(0, len(attentions) - count)]
    sources = {attention.window: number for number, attention in enumerate(storing)}
    sharing = []
    for attention in attentions[len(storing) :]:
        source = sources.get(attention.window)
        if source is None or storing[source] != attention:
            raise ModelError(
                "num_kv_shared_layers in config.json leaves a layer with no earlier one of its kind, whose "
                "keys and values it could share"
            )
        sharing.append(replace(attention, kv_source=source))
    return storing + sharing


_GEMMA4 = Family(
    reads=WINDOW_FIELDS
    | {"text_config", "intermediate_size", "num_key_value_heads", "head_dim", "rms_norm_eps"}
    | {"rope_parameters", "attention_bias"},
    renames={"hidden_activation": "hidden_act"},
    own_options=frozenset({"per_layer_config", "final_logit_softcapping", "use_bidirectional_attention"}),
    defaults={
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "rope_parameters": _ROPES,
        "sliding_window": 512,
    },
    layers=unrotated_layers,  # a layer's rope depends on its heads
    scales=lambda config: {"embedding_scale": math.sqrt(config.hidden_size)},
    tensors=LLAMA_TENSORS | HEAD_NORMS | OUTPUT_NORMS | {"layer_scale": "layers.{}.layer_scalar"},
    optional_tensors={
        "per_layer_table": "embed_tokens_per_layer",
        "per_layer_projection": "per_layer_model_projection",
        "per_layer_norm": "per_layer_projection_norm",
        "per_layer_gate": "layers.{}.per_layer_input_gate",
        "per_layer_output": "layers.{}.per_layer_projection",
        "per_layer_output_norm": "layers.{}.post_per_layer_input_norm",
    },
    bare=frozenset({"layer_scale"}),
    changes=(_as_gemma4,),
    unused=r"^(audio_tower|embed_vision|embed_audio)\.",
    leftovers=("key", "value", "key_norm"),
    thinking_sampling={"temperature": 1.0, "top_p": 0.95, "top_k": 64},
)

GEMMA4_FAMILIES = {"gemma4_text": _GEMMA4, "gemma4": _GEMMA4}
