"""A family of models is its differences from Llama. These are the decoders."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.loading.config import Config, unsupported
from cism_core.loading.files import convert
from cism_core.loading.rope import build_rope
from cism_core.spec.layers import Rope
from cism_core.spec.pooling import DenseActivation, PoolingMode

T = TypeVar("T")

# Our parts to their tensors' names; "{}" is the layer, and "{previous}" the one before it, or the last.
# Parts that share a name are stacked in this order.
_LLAMA_TENSORS = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "head": "lm_head",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "output": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
}
_HEAD_NORMS = {"query_norm": "layers.{}.self_attn.q_norm", "key_norm": "layers.{}.self_attn.k_norm"}
# Config fields beyond `COMMON_FIELDS`.
_LLAMA_LIKE = frozenset(
    {
        *("intermediate_size", "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "rope_theta"),
        *("rope_scaling", "rope_parameters", "partial_rotary_factor", "original_max_position_embeddings"),
    }
)
_BIASES = frozenset({"attention_bias", "mlp_bias"})
_WINDOWS = frozenset({"sliding_window", "layer_types"})
_QWEN_WINDOWS = _WINDOWS | {"use_sliding_window", "max_window_layers"}
_MULTIPLIERS = frozenset(
    {"attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"}
)
_QKV = ("query", "key", "value")


class Positioning(NamedTuple):
    """How one layer's attention treats positions."""

    rope: Rope | None
    window: int | None = None


class Classifier(NamedTuple):
    """A family's classification head: how it pools, and the names of its layers in their order of use."""

    mode: PoolingMode
    score: str
    dense: str | None = None  # before `score`, and followed by `activation` and then `norm`
    activation: DenseActivation = "identity"
    norm: str | None = None


def _per_layer(config: Config, name: str, values: list[T]) -> list[T]:
    if len(values) != config.num_hidden_layers:
        raise ModelError(
            f"{name} in config.json must have one entry for each of {config.num_hidden_layers} layers"
        )
    return values


def layer_windows(config: Config, slides: Iterable[bool]) -> list[int | None]:
    """Each layer's window. `slides` is the family's rule, for configs without `layer_types`."""
    if config.layer_types is not None:
        for kind in _per_layer(config, "layer_types", config.layer_types):
            if kind not in ("attention", "full_attention", "sliding_attention"):
                raise unsupported("a layer type", kind)
        slides = (kind == "sliding_attention" for kind in config.layer_types)
    return [config.sliding_window if sliding else None for sliding in slides]


def _full_layers(config: Config) -> list[Positioning]:
    return [Positioning(build_rope(config))] * config.num_hidden_layers


def _sliding_layers(config: Config) -> list[Positioning]:
    rope = build_rope(config)
    return [Positioning(rope, window) for window in layer_windows(config, [True] * config.num_hidden_layers)]


def _qwen_layers(config: Config) -> list[Positioning]:
    rope = build_rope(config)
    windows = layer_windows(config, (n >= config.max_window_layers for n in range(config.num_hidden_layers)))
    return [Positioning(rope, window if config.use_sliding_window else None) for window in windows]


def _smollm3_layers(config: Config) -> list[Positioning]:
    rope = build_rope(config)
    regular = [(n + 1) % config.no_rope_layer_interval for n in range(config.num_hidden_layers)]
    rotates = _per_layer(config, "no_rope_layers", config.no_rope_layers or regular)  # 0 is "no rope"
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


def _unrotated_layers(config: Config) -> list[Positioning]:
    return [Positioning(None)] * config.num_hidden_layers


def _granite4_layers(config: Config) -> list[Positioning]:
    return _full_layers(config) if config.position_embedding_type == "rope" else _unrotated_layers(config)


def _granite_scales(config: Config) -> dict[str, float]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """How a `model_type` differs from Llama. It has the optional parts whose tensors it names."""

    reads: frozenset[str] = _LLAMA_LIKE | _BIASES  # config fields; it ignores others, as transformers does
    renames: Mapping[str, str] = {}  # more that it reads: their name to Llama's
    old_names: Mapping[str, str] = {}  # for fields that it reads, which count where today's is left out
    defaults: Mapping[str, object] = {}  # for config fields that are left out
    layers: Callable[[Config], list[Positioning]] = _full_layers
    attention_scale: Callable[[Config], float] = lambda config: 1 / math.sqrt(config.head_size)
    scales: Callable[[Config], dict[str, float]] = lambda _: {}  # fields of Architecture
    norm: Literal["rms", "layer"] = "rms"
    tensors: Mapping[str, str] = msgspec.field(default_factory=lambda: _LLAMA_TENSORS)
    biases: tuple[str, ...] = ()  # parts that have one whatever the config says
    norm_offset: float = 0.0  # added to stored norm weights
    transposed: bool = False  # a layer's matrices are stored as (inputs, outputs)
    outsized_final_norm: bool = False  # a few of its gains are over ten times the rest
    norms_that_stay: Literal["none", "first", "all"] = "none"  # see `Sublayer.norm_stays`
    first_norm: str | None = None  # the tensor of layer 0's `attention_norm`, if it breaks the pattern
    first_position: Callable[[Config], int] = lambda _: 0
    unused: str | None = None  # a pattern for stored tensors that serve other uses of the model
    classifier: Classifier = Classifier("lasttoken", "score")


_GEMMA = Family(
    reads=_LLAMA_LIKE
    | _WINDOWS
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
    tensors=_LLAMA_TENSORS
    | _HEAD_NORMS
    | {
        "output_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "down_norm": "layers.{}.post_feedforward_layernorm",
    },
    norm_offset=1.0,
)
_GRANITE = Family(
    reads=_LLAMA_LIKE | _BIASES | _MULTIPLIERS,
    attention_scale=lambda config: config.attention_multiplier,
    scales=_granite_scales,
)
_QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}

DECODER_FAMILIES = {
    "llama": Family(),
    "mistral": Family(
        reads=_LLAMA_LIKE | _WINDOWS,
        defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
        layers=_sliding_layers,
    ),
    "smollm3": Family(
        reads=_LLAMA_LIKE
        | _BIASES
        | _WINDOWS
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
        reads=_LLAMA_LIKE | _QWEN_WINDOWS, defaults=_QWEN_DEFAULTS, layers=_qwen_layers, biases=_QKV
    ),
    "qwen3": Family(
        reads=_LLAMA_LIKE | _QWEN_WINDOWS | {"attention_bias"},
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        layers=_qwen_layers,
        tensors=_LLAMA_TENSORS | _HEAD_NORMS,
    ),
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,  # the text half of the models that also see
    "phi3": Family(
        reads=_LLAMA_LIKE | {"sliding_window"},
        defaults={
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "original_max_position_embeddings": 4096,
        },
        layers=_sliding_layers,
        tensors=_LLAMA_TENSORS
        | dict.fromkeys(_QKV, "layers.{}.self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj"),
    ),
    "granite": _GRANITE,
    "granitemoehybrid": replace(
        _GRANITE,
        reads=_LLAMA_LIKE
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
        tensors=_LLAMA_TENSORS
        | dict.fromkeys(("gate", "up"), "layers.{}.shared_mlp.input_linear")
        | {"down": "layers.{}.shared_mlp.output_linear"},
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
        layers=_unrotated_layers,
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
