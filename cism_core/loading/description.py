"""From config.json to the architecture that the forward pass runs."""

from collections.abc import Collection
from pathlib import Path

import msgspec

from cism_core.api.errors import ModelError
from cism_core.loading import rope
from cism_core.loading.config import (
    COMMON_FIELDS,
    Config,
    refuse_unknown,
    refuse_unsupported,
    unimplemented_options,
)
from cism_core.loading.families import FAMILIES, Family
from cism_core.loading.files import convert, read_json
from cism_core.spec.architecture import Architecture
from cism_core.spec.layers import Attention, Layer, Mlp, TwoWayAttention

# Config flags, and the parts to which each gives a bias.
_BIASED_PARTS = {
    "attention_bias": ("query", "key", "value", "output"),
    "mlp_bias": ("gate", "up", "down"),
    "norm_bias": ("attention_norm", "mlp_norm", "final_norm"),
}


class Description(msgspec.Struct, frozen=True):
    """What config.json says. The head is untied here: only the weights can settle that."""

    config: Config
    family: Family
    architecture: Architecture
    notices: tuple[str, ...]


def describe(folder: Path, stored: Collection[str] = ()) -> Description:
    """Reads a folder's config.json, and refuses what the forward pass cannot run.

    `stored` names the tensors in its weights, where those are known.
    """
    stated = read_json(folder / "config.json")
    model_type = stated.get("model_type")
    family = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    if isinstance(stated.get("text_config"), dict) and (family is None or "text_config" in family.reads):
        tied = stated.get("tie_word_embeddings") and "lm_head.weight" not in stored  # either half may say so
        stated = stated | stated["text_config"] | {"model_type": model_type}
        stated |= {"tie_word_embeddings": True} if tied else {}
    if family is None:
        refuse_unknown(stated)  # for a more telling reason, if there is one
        raise ModelError(f"its model_type is {model_type!r}; choose one of {', '.join(sorted(FAMILIES))}")
    stated = {new: stated[old] for old, new in family.old_names.items() if stated.get(old)} | stated
    read = COMMON_FIELDS | family.reads | family.renames.keys() | _flags_with_biases(family, stored)
    general = {name: value for name, value in stated.items() if name not in family.own_options}
    fields = {name: value for name, value in general.items() if name in read}
    if family.defaults.get("use_bidirectional_attention") and not fields.get("is_causal"):
        fields.pop("is_causal", None)
    refuse_unsupported(fields)
    fields = {**family.defaults, **fields}
    fields |= {ours: fields[theirs] for theirs, ours in family.renames.items() if theirs in fields}
    config = convert(fields, Config, "config.json")

    layers = _layers(config, family)
    notices = [family.notice] if family.notice else []
    settings = rope.read_settings(config, (config.rope_parameters or {}).get("full_attention"))
    context = rope.context_length(config, settings) - family.first_position(config)
    if context < 1:
        raise ModelError("max_position_embeddings in config.json leaves no position for a token")
    if settings.rope_type in rope.LENGTH_DEPENDENT:
        notices.append(
            f"Its {settings.rope_type} rope changes with the length past {context:,} tokens, which would "
            "break prefix reuse, so the context ends there."
        )
    if "auto_map" in stated:
        notices.append(f"It comes with code of its own, which is never run: it is served as {model_type}.")
    for option in unimplemented_options(general):
        notices.append(
            f"Its config.json sets {option}, which {model_type} models ignore, as in transformers."
        )

    architecture = Architecture(
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        max_context=context,
        hidden_size=config.hidden_size,
        layers=layers,
        norm=family.norm,
        norm_eps=config.rms_norm_eps,
        biases=_biases(config, family),
        learned_positions="position_embedding" in family.tensors,
        first_position=family.first_position(config),
        token_types=config.type_vocab_size,
        has_head=not config.use_bidirectional_attention,
    )
    architecture = msgspec.structs.replace(architecture, **family.scales(config))
    for change in family.changes:
        architecture = change(architecture, config, stated)
    return Description(config, family, architecture, tuple(notices))


def _layers(config: Config, family: Family) -> tuple[Layer, ...]:
    activation = config.activation
    kv_heads = config.num_key_value_heads or config.num_attention_heads
    if config.num_attention_heads % kv_heads:
        raise ModelError("num_attention_heads in config.json must be a multiple of num_key_value_heads")
    if config.head_size == 0:
        raise ModelError("num_attention_heads in config.json must not exceed hidden_size")

    two_way, post_norm = config.use_bidirectional_attention, family.norms_that_stay == "all"
    attention = (TwoWayAttention if two_way else Attention)(
        heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_size=config.head_size,
        scale=family.attention_scale(config),
        head_norms="query_norm" in family.tensors,
        branch_norm="output_norm" in family.tensors,
    )
    mlp = Mlp(
        size=config.intermediate_size or 4 * config.hidden_size,
        activation=activation,
        gated="gate" in family.tensors,
        branch_norm="down_norm" in family.tensors,
        norm_stays=post_norm,
    )
    layers: list[Layer] = []
    for rotation, window in family.layers(config):
        if window and two_way:  # the config gives its whole width
            window = window // 2 + 1
        norm_stays = post_norm or (family.norms_that_stay == "first" and not layers)
        mixer = msgspec.structs.replace(attention, rope=rotation, window=window, norm_stays=norm_stays)
        layers.append(Layer(mixer, mlp))
    return tuple(layers)


def _flags_with_biases(family: Family, stored: Collection[str]) -> set[str]:
    """The flags whose biases the weights hold. These count in any family: the model was trained with them."""
    held = {
        part for part, pattern in family.tensors.items() if f"{pattern.replace('{}', '0')}.bias" in stored
    }
    return {
        flag for flag, parts in _BIASED_PARTS.items() if held.difference(family.biases).intersection(parts)
    }


def _biases(config: Config, family: Family) -> frozenset[str]:
    fields = msgspec.structs.asdict(config)
    return frozenset(family.biases).union(*(parts for flag, parts in _BIASED_PARTS.items() if fields[flag]))
