"""Whisper's decoder. Its encoder is a tower, whose output takes the first positions of each sequence."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from cism_core.api.chunks import BLOCK_SIZE
from cism_core.files import convert
from cism_core.models.architecture import Architecture
from cism_core.models.config import Config
from cism_core.models.families.family import Family, unrotated_layers
from cism_core.models.layers import CrossAttention

_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}


class _Source(msgspec.Struct):
    max_source_positions: Annotated[int, msgspec.Meta(ge=50, le=1500)] = 1500


def _with_memory(model: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
    length = convert(stated, _Source, "config.json").max_source_positions
    heads, size = config.num_attention_heads, config.head_size
    cross = CrossAttention(heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, length=length)
    positions = length + -length % BLOCK_SIZE
    return replace(
        model,
        layers=tuple(replace(layer, cross_attention=cross) for layer in model.layers),
        first_position=-positions,
        max_context=positions + model.max_context,
    )


WHISPER_FAMILIES = {
    "whisper": Family(
        reads=frozenset(),
        only={"scale_embedding": False},
        renames={
            "d_model": "hidden_size",
            "decoder_ffn_dim": "intermediate_size",
            "decoder_layers": "num_hidden_layers",
            "decoder_attention_heads": "num_attention_heads",
            "max_target_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
        },
        defaults={
            "max_target_positions": 448,
            "activation_function": "gelu",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
        },
        layers=unrotated_layers,
        norm="layer",
        tensors={
            "embedding": "decoder.embed_tokens",
            "position_embedding": "decoder.embed_positions",
            "final_norm": "decoder.layer_norm",
            "head": "proj_out",
            "attention_norm": "decoder.layers.{}.self_attn_layer_norm",
            **{part: f"decoder.layers.{{}}.self_attn.{name}" for part, name in _PROJECTIONS.items()},
            "cross_attention_norm": "decoder.layers.{}.encoder_attn_layer_norm",
            **{
                f"cross_{part}": f"decoder.layers.{{}}.encoder_attn.{name}"
                for part, name in _PROJECTIONS.items()
            },
            "mlp_norm": "decoder.layers.{}.final_layer_norm",
            "up": "decoder.layers.{}.fc1",
            "down": "decoder.layers.{}.fc2",
        },
        biases=(
            *("final_norm", "mlp_norm", "up", "down"),
            *(
                own + part
                for own in ("", "cross_")
                for part in ("attention_norm", "query", "value", "output")
            ),
        ),
        changes=(_with_memory,),
        unused=r"^encoder\.",
    )
}
