"""Ministral 3, alone or as the text half of the models that also see."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from cism_core.files import convert
from cism_core.models.architecture import Architecture
from cism_core.models.config import Config, unsupported
from cism_core.models.families.family import LLAMA_LIKE, Family, sliding_layers, with_attention
from cism_core.models.layers import QueryGrowth
from cism_core.models.rope import read_settings


class _QueryScaling(msgspec.Struct):
    llama_4_scaling_beta: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None


def _refuse_others(model: Architecture, _config: Config, stated: dict[str, Any]) -> Architecture:
    """Refuses a wrapper around another kind of text model."""
    if model.model_type == "mistral3":
        text = convert(stated.get("text_config") or {}, dict[str, Any], "text_config")
        if text.get("model_type") != "ministral3":
            raise unsupported("the model_type of text_config", text.get("model_type"), "ministral3")
    return model


def _with_growing_queries(model: Architecture, config: Config, _stated: dict[str, Any]) -> Architecture:
    section = config.rope_scaling or config.rope_parameters or {}
    rate = convert(section, _QueryScaling, "the rope section of config.json").llama_4_scaling_beta
    growth = QueryGrowth(rate, read_settings(config).original_max_position_embeddings) if rate else None
    return with_attention(model, query_growth=growth)


_DEFAULTS = {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_MINISTRAL3 = Family(
    reads=LLAMA_LIKE | {"text_config", "sliding_window"},
    defaults=_DEFAULTS,
    layers=sliding_layers,
    changes=(_refuse_others, _with_growing_queries),
)

MINISTRAL_FAMILIES = {
    "ministral3": _MINISTRAL3,
    "mistral3": replace(_MINISTRAL3, defaults=_DEFAULTS | {"tie_word_embeddings": True}),
}
