"""IBM's Granite."""

from msgspec.structs import replace

from cism_core.loading.config import Config
from cism_core.loading.families.family import (
    BIAS_FLAGS,
    LLAMA_LIKE,
    LLAMA_TENSORS,
    Family,
    Positioning,
    full_layers,
    unrotated_layers,
)

_MULTIPLIERS = frozenset(
    {"attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"}
)


def _granite4_layers(config: Config) -> list[Positioning]:
    return full_layers(config) if config.position_embedding_type == "rope" else unrotated_layers(config)


def _granite_scales(config: Config) -> dict[str, float]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


_GRANITE = Family(
    reads=LLAMA_LIKE | BIAS_FLAGS | _MULTIPLIERS,
    attention_scale=lambda config: config.attention_multiplier,
    scales=_granite_scales,
)

GRANITE_FAMILIES = {
    "granite": _GRANITE,
    "granitemoehybrid": replace(
        _GRANITE,
        reads=LLAMA_LIKE
        | _MULTIPLIERS
        | {
            "attention_bias",
            "position_embedding_type",
            "num_local_experts",
            "layer_types",
            "layers_block_type",
        },
        renames={"shared_intermediate_size": "intermediate_size"},
        defaults={"shared_intermediate_size": 1024},
        layers=_granite4_layers,
        tensors=LLAMA_TENSORS
        | dict.fromkeys(("gate", "up"), "layers.{}.shared_mlp.input_linear")
        | {"down": "layers.{}.shared_mlp.output_linear"},
    ),
}
