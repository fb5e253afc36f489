"""Describes a family of models by its differences from Llama."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.models.architecture import Architecture
from cism_core.models.config import Config, unsupported
from cism_core.models.experts import Experts
from cism_core.models.layers import Attention, Rope, Sublayer
from cism_core.models.pooling import DenseActivation, PoolingMode
from cism_core.models.rope import build_rope

T = TypeVar("T")
# Takes an architecture a step further from Llama's. It also gets all that config.json states, from which it
# reads the fields that are its own, with a struct of its own.
Change = Callable[[Architecture, Config, dict[str, Any]], Architecture]

# Our parts to their tensors' names; "{}" is the layer, and "{previous}" the one before it, or the last.
# Parts that share a name are stacked in this order. So are a layer's experts, along a first axis of their
# own, unless "{expert}" gives each a name.
LLAMA_TENSORS = {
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
HEAD_NORMS = {"query_norm": "layers.{}.self_attn.q_norm", "key_norm": "layers.{}.self_attn.k_norm"}
USE_THE_ORIGINAL = "name the safetensors original instead, which CISM quantises itself"
OUTPUT_NORMS = {  # as Gemma names them
    "output_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "down_norm": "layers.{}.post_feedforward_layernorm",
}
# Config fields beyond `COMMON_FIELDS`.
LLAMA_LIKE = frozenset(
    {
        *("intermediate_size", "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "rope_theta"),
        *("rope_scaling", "rope_parameters", "partial_rotary_factor", "original_max_position_embeddings"),
    }
)
BIAS_FLAGS = frozenset({"attention_bias", "mlp_bias"})
WINDOW_FIELDS = frozenset({"sliding_window", "layer_types"})
QWEN_SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}  # Qwen's for thinking with no penalty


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


def per_layer(config: Config, name: str, values: list[T]) -> list[T]:
    """Checks that the field `name` has a value for each layer, and returns them."""
    if len(values) != config.num_hidden_layers:
        raise ModelError(
            f"{name} in config.json must have one entry for each of {config.num_hidden_layers} layers"
        )
    return values


def layer_kinds(config: Config, default: Iterable[str], known: Collection[str]) -> list[str]:
    """Each layer's entry in `layer_types`, which must be `known`. `default` is for configs without them."""
    kinds = list(default) if config.layer_types is None else config.layer_types
    for kind in per_layer(config, "layer_types", kinds):
        if kind not in known:
            raise unsupported("a layer type", kind)
    return kinds


def layer_windows(config: Config, slides: Iterable[bool]) -> list[int | None]:
    """Each layer's window. `slides` is the family's rule, for configs without `layer_types`."""
    default = ("sliding_attention" if sliding else "attention" for sliding in slides)
    kinds = layer_kinds(config, default, ("attention", "full_attention", "sliding_attention"))
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def full_layers(config: Config) -> list[Positioning]:
    """Every layer has the config's rope, and no window."""
    return [Positioning(build_rope(config))] * config.num_hidden_layers


def sliding_layers(config: Config) -> list[Positioning]:
    """Every layer has the config's rope and its window, unless `layer_types` says otherwise."""
    rope = build_rope(config)
    return [Positioning(rope, window) for window in layer_windows(config, [True] * config.num_hidden_layers)]


def unrotated_layers(config: Config) -> list[Positioning]:
    """No layer has a rope or a window."""
    return [Positioning(None)] * config.num_hidden_layers


def with_attention(model: Architecture, **settings: Any) -> Architecture:
    """Changes those settings in every layer that has attention."""
    layers = (
        replace(layer, mixer=replace(layer.mixer, **settings))
        if isinstance(layer.mixer, Attention)
        else layer
        for layer in model.layers
    )
    return replace(model, layers=tuple(layers))


def with_mixer(
    model: Architecture, mixer: Sublayer, chosen: list[bool], biases: Iterable[str] = ()
) -> Architecture:
    """Puts `mixer` in place of the attention of the chosen layers, and gives those parts a bias."""
    layers = (
        replace(layer, mixer=mixer) if is_chosen else layer
        for layer, is_chosen in zip(model.layers, chosen, strict=True)
    )
    return replace(model, layers=tuple(layers), biases=model.biases.union(biases))


def with_experts(model: Architecture, experts: Experts, first_layer: int = 0) -> Architecture:
    """Puts `experts` in place of the MLP of every layer from `first_layer` on."""
    if experts.chosen > experts.count:
        raise ModelError(f"num_experts_per_tok in config.json must be at most its {experts.count} experts")
    dense, sparse = model.layers[:first_layer], model.layers[first_layer:]
    return replace(model, layers=(*dense, *(replace(layer, feed_forward=experts) for layer in sparse)))


def fused_experts(module: str) -> dict[str, str]:
    """The experts' names inside transformers 5, which trainers that save its state as it is write too."""
    return {
        **dict.fromkeys(("expert_gate", "expert_up"), f"{module}.experts.gate_up_proj"),
        "expert_down": f"{module}.experts.down_proj",
    }


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """How a `model_type` differs from Llama. It has the optional parts whose tensors it names."""

    reads: frozenset[str] = LLAMA_LIKE | BIAS_FLAGS  # config fields; it ignores others, as transformers does
    renames: Mapping[str, str] = {}  # more that it reads: their name to Llama's
    old_names: Mapping[str, str] = {}  # for fields that it reads, which count where today's is left out
    defaults: Mapping[str, object] = {}  # for config fields that are left out
    layers: Callable[[Config], list[Positioning]] = full_layers
    attention_scale: Callable[[Config], float] = lambda config: 1 / math.sqrt(config.head_size)
    scales: Callable[[Config], dict[str, float]] = lambda _: {}  # fields of Architecture
    norm: Literal["rms", "layer"] = "rms"
    tensors: Mapping[str, str] = msgspec.field(default_factory=lambda: LLAMA_TENSORS)
    optional_tensors: Mapping[str, str] = {}  # as `tensors`, for parts that only some configs call for
    bare: frozenset[str] = frozenset()  # parts whose tensors' names do not end in ".weight"
    aliases: Mapping[str, str] = {}  # pieces of tensors' names that some checkpoints have, to those used here
    other_names: Mapping[str, str] = {}  # as `tensors`, but whole: for parts that are also saved another way
    changes: tuple[Change, ...] = ()  # applied in order, to layers that all have attention and an MLP
    own_options: frozenset[str] = frozenset()  # that `config.py` would refuse, and `changes` deal with
    notice: str | None = None  # what to tell the user at start-up
    biases: tuple[str, ...] = ()  # parts that have one whatever the config says
    norm_offset: float = 0.0  # added to stored norm weights
    transposed: bool = False  # a layer's matrices are stored as (inputs, outputs)
    outsized_final_norm: bool = False  # a few of its gains are over ten times the rest
    norms_on_residual: Literal["none", "first", "all"] = "none"  # see `Sublayer.norm_replaces_residual`
    first_norm: str | None = None  # the tensor of layer 0's `attention_norm`, if it breaks the pattern
    first_position: Callable[[Config], int] = lambda _: 0
    unused: str | None = None  # a pattern for stored tensors that serve other uses of the model
    leftovers: tuple[str, ...] = ()  # parts that may be stored even for the layers that lack them
    classifier: Classifier = Classifier("lasttoken", "score")
    only: Mapping[str, object] = {}  # config fields of its own, and the one value of each that CISM runs
    in_transformers: bool = True  # whether it has classes there, which `architectures` must then name
    # For a model that thinks and names no sampling, since greedy thoughts loop. This is DeepSeek's for R1,
    # and SmolLM3's.
    thinking_sampling: Mapping[str, float] = msgspec.field(
        default_factory=lambda: {"temperature": 0.6, "top_p": 0.95}
    )

    @property
    def is_encoder(self) -> bool:
        """Whether all its models attend both ways."""
        return bool(self.defaults.get("use_bidirectional_attention"))
