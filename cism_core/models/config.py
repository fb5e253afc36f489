"""The fields of config.json that decide a model's maths, under the names that Llama uses."""

import sys
from typing import Annotated, Any, Literal

import msgspec

from cism_core.api.chunks import MAX_TWO_WAY_TOKENS
from cism_core.api.errors import ModelError
from cism_core.models.layers import Activation

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
HeadSize = Annotated[int, msgspec.Meta(gt=0, le=4096)]  # or a count of heads
Taps = Annotated[int, msgspec.Meta(ge=2, le=256)]  # of a convolution
ExpertCount = Annotated[int, msgspec.Meta(gt=0, le=1024)]
TwoWayTokens = Annotated[int, msgspec.Meta(gt=0, le=MAX_TWO_WAY_TOKENS)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Config(msgspec.Struct, kw_only=True):
    """A config's fields, with transformers' defaults. A family says which it reads, and its own defaults."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size | None = None  # None is four times hidden_size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)]
    num_attention_heads: HeadSize
    num_key_value_heads: Size | None = None
    head_dim: HeadSize | None = None
    max_position_embeddings: Size = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    # Only some rope types read these two, so `rope` checks them.
    partial_rotary_factor: Any = None
    original_max_position_embeddings: Any = None

    layer_types: list[str] | None = None
    sliding_window: Size | None = None
    use_sliding_window: bool = False

    max_window_layers: int = 28
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: Size = 4
    sliding_window_pattern: Size = 6
    rope_local_base_freq: Positive | None = 10_000.0
    query_pre_attn_scalar: Positive = 256.0
    position_embedding_type: str | None = None
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    use_bidirectional_attention: bool | None = False
    type_vocab_size: Annotated[int, msgspec.Meta(ge=0, le=4096)] = 0
    pad_token_id: Annotated[int, msgspec.Meta(ge=0, le=4096)] = 1
    norm_bias: bool = False
    classifier_pooling: Literal["cls", "mean"] | None = None
    classifier_activation: str = "gelu"

    @property
    def mlp_size(self) -> int:
        """The inner width of a dense MLP."""
        return self.intermediate_size or 4 * self.hidden_size

    @property
    def head_size(self) -> int:
        """The channels in each head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        """What `hidden_act` names. Raises `ModelError` if that is not implemented."""
        return activation_named(self.hidden_act)


def activation_named(name: str) -> Activation:
    """The activation that a config names. Raises `ModelError` if that is not implemented."""
    if name not in _ACTIVATIONS:
        raise unsupported("the activation", name, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


# The fields that are read for every family, by transformers or by the library whose models set them.
COMMON_FIELDS = frozenset(
    {
        *("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
        *("max_position_embeddings", "tie_word_embeddings", "is_causal", "per_layer_config"),
        *("use_bidirectional_attention", "rope_traditional"),
    }
)
# Options that change the maths in a way that the forward pass lacks, and the value that does not.
_NEUTRAL: dict[str, object] = {
    "add_cross_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_decoder": False,
    "moe_every_n_layers": 0,
    "per_layer_config": {},
    "parallel_block": False,
    "prenorm": False,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "rope_interleaved": False,
    "rope_traditional": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_rms_norm": False,
}
# Methods that only round the weights, so that a model whose weights are floats again is the plain one.
_ROUNDING_METHODS = (
    *("auto-round", "awq", "bitsandbytes", "compressed-tensors", "eetq", "fbgemm_fp8", "fp8", "gptq", "hqq"),
    *("modelopt", "mxfp4", "quanto", "torchao"),
)


def states_quantisation(stated: dict[str, Any]) -> bool:
    """Whether the config says that the weights are quantised, as it often still does once they are floats.

    Raises `ModelError` if the method computes otherwise even with floats, as BitNet does.
    """
    section = stated.get("quantization_config") or stated.get("quantization")
    if isinstance(section, dict):
        if section.get("quant_method") not in (None, *_ROUNDING_METHODS):
            raise unsupported("quant_method", section["quant_method"])
        if section.get("transform_config"):
            raise unsupported("transform_config", "transforms of the activations")
    return bool(section)


def unimplemented_options(fields: dict[str, Any]) -> list[str]:
    """The names of the options among `fields` that ask for maths which the forward pass lacks."""
    return [name for name, neutral in _NEUTRAL.items() if fields.get(name) not in (None, neutral)]


def unsupported(option: str, value: object, known: object = None) -> ModelError:
    """The error for an option's value that is not implemented. `known` lists those that are."""
    advice = f"it implements {known}" if known else "choose a model without it"
    return ModelError(f"config.json sets {option} to {value!r}, which CISM does not implement; {advice}")
