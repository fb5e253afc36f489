"""The language models of Idefics3 and Qwen3-VL, and how pictures change those of other families."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from cism_core.files import convert
from cism_core.models.architecture import Architecture
from cism_core.models.config import Config, unsupported
from cism_core.models.families.family import (
    BIAS_FLAGS,
    HEAD_NORMS,
    LLAMA_LIKE,
    LLAMA_TENSORS,
    QWEN_SAMPLING,
    Change,
    Family,
    with_attention,
)
from cism_core.models.layers import Attention

_Count = Annotated[int, msgspec.Meta(ge=0)]


def has_tower(stated: dict[str, Any]) -> bool:
    """Whether a config describes a tower for pictures."""
    return isinstance(stated.get("vision_config"), dict)


def seeing_whole_pictures(model: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
    """Lets a picture's tokens see each other, in every layer."""
    return with_attention(model, sees_whole_pictures=has_tower(stated))


def with_three_axes(default: tuple[int, int, int]) -> Change:
    """Has a rope's frequencies follow a token's time, row and column in turn, as `mrope_section` counts."""

    def change(model: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
        ropes = (layer.mixer.rope for layer in model.layers if isinstance(layer.mixer, Attention))
        if not has_tower(stated) or not (rope := next(ropes, None)):
            return model
        section = (config.rope_scaling or config.rope_parameters or {}).get("mrope_section", default)
        counts = convert(section, tuple[_Count, _Count, _Count], "mrope_section in config.json")
        axes = tuple(pair % 3 if pair < 3 * counts[pair % 3] else 0 for pair in range(len(rope.frequencies)))
        return with_attention(model, rope=replace(rope, axes=axes))

    return change


def _with_added_rows(model: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
    if not has_tower(stated):
        return model
    layers = stated["vision_config"].get("deepstack_visual_indexes", (8, 16, 24))
    count = len(convert(layers, list[int], "deepstack_visual_indexes in config.json"))
    return replace(model, added_rows=min(count, len(model.layers)))


def _only_llama(model: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
    text = convert(stated.get("text_config") or {}, dict[str, Any], "text_config in config.json")
    if text.get("model_type", "llama") != "llama":
        raise unsupported("the model_type of text_config", text["model_type"], "llama")
    return model


_IDEFICS3 = Family(
    reads=LLAMA_LIKE | BIAS_FLAGS | {"text_config"},
    aliases={"text_model.": ""},
    changes=(_only_llama,),
    unused=r"^(vision_model|connector)\.",
)

SEEING_FAMILIES = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen3_vl": Family(
        reads=LLAMA_LIKE | {"text_config", "attention_bias"},
        defaults={"max_position_embeddings": 128_000, "head_dim": 128, "rope_theta": 500_000.0},
        tensors=LLAMA_TENSORS | HEAD_NORMS,
        changes=(with_three_axes((24, 20, 20)), _with_added_rows),
        thinking_sampling=QWEN_SAMPLING,
        unused=r"^visual\.",
    ),
}
