"""The families of encoders.

In a post-norm model, the norm after one sublayer is what the next one reads. So it is named here as that
one's input norm: the embeddings' norm is the first attention's, and the last layer's is the final norm.
"""

from typing import Any

from msgspec.structs import replace

from cism_core.files import convert
from cism_core.models.architecture import Architecture
from cism_core.models.config import Config
from cism_core.models.families.family import (
    Classifier,
    Family,
    Positioning,
    full_layers,
    layer_windows,
    unrotated_layers,
    with_attention,
)
from cism_core.models.rope import build_rope

_QKV = ("query", "key", "value")
_NORMS = ("attention_norm", "mlp_norm", "final_norm")
_ROPE = frozenset({"rope_theta", "rope_scaling", "rope_parameters"})
_BUCKETS, _FURTHEST = 32, 128  # of MPNet's relative positions
# The heads that encoders are pretrained with, and buffers that transformers recomputes.
_PRETRAINING = r"^(pooler|cls|lm_head|head|decoder)\.|\.(position|token_type)_ids$"


def _modernbert_layers(config: Config) -> list[Positioning]:
    sections = convert(config.rope_parameters or {}, dict[str, dict[str, Any]], "rope_parameters")
    far, near = (
        build_rope(config, {"rope_theta": theta, **sections.get(kind, {}), **(config.rope_scaling or {})})
        for kind, theta in (
            ("full_attention", config.rope_theta),
            ("sliding_attention", config.rope_local_base_freq or config.rope_theta),
        )
    )
    local = (n % config.sliding_window_pattern > 0 for n in range(config.num_hidden_layers))
    return [Positioning(near if window else far, window) for window in layer_windows(config, local)]


def _with_position_bias(model: Architecture, config: Config, stated: dict[str, Any]) -> Architecture:
    """T5's buckets, half for each direction: one for each near offset, and then two for each doubling."""

    def bucket(offset: int) -> int:
        distance, near = abs(offset), _BUCKETS // 4
        far = near + (distance**2 // near**2).bit_length() - 1
        return (offset > 0) * _BUCKETS // 2 + (distance if distance < near else min(far, _BUCKETS // 2 - 1))

    return with_attention(model, buckets=tuple(map(bucket, range(-_FURTHEST, _FURTHEST + 1))))


_BERT = Family(
    reads=frozenset({"intermediate_size", "hidden_act", "type_vocab_size", "is_decoder"}),
    only={"position_embedding_type": "absolute"},
    renames={"layer_norm_eps": "rms_norm_eps"},
    defaults={
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "use_bidirectional_attention": True,
    },
    layers=unrotated_layers,
    norm="layer",
    norms_on_residual="all",
    tensors={
        "embedding": "embeddings.word_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "type_embedding": "embeddings.token_type_embeddings",
        "attention_norm": "encoder.layer.{previous}.output.LayerNorm",
        "query": "encoder.layer.{}.attention.self.query",
        "key": "encoder.layer.{}.attention.self.key",
        "value": "encoder.layer.{}.attention.self.value",
        "output": "encoder.layer.{}.attention.output.dense",
        "mlp_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "up": "encoder.layer.{}.intermediate.dense",
        "down": "encoder.layer.{}.output.dense",
        "final_norm": "encoder.layer.{previous}.output.LayerNorm",
    },
    first_norm="embeddings.LayerNorm",
    biases=(*_NORMS, *_QKV, "output", "up", "down"),
    unused=_PRETRAINING,
    classifier=Classifier("cls", "classifier", "pooler.dense", "tanh"),
)
_ROBERTA = replace(
    _BERT,
    reads=_BERT.reads | {"pad_token_id"},
    first_position=lambda config: config.pad_token_id + 1,
    classifier=Classifier("cls", "classifier.out_proj", "classifier.dense", "tanh"),
)

ENCODER_FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        reads=frozenset({"intermediate_size", "hidden_act"}),
        only={"relative_attention_num_buckets": _BUCKETS},
        defaults={**_BERT.defaults, "type_vocab_size": 0},
        tensors={part: name for part, name in _BERT.tensors.items() if part != "type_embedding"}
        | {part: f"encoder.layer.{{}}.attention.attn.{part[0]}" for part in (*_QKV, "output")}
        | {
            "mlp_norm": "encoder.layer.{}.attention.LayerNorm",
            "position_bias": "encoder.relative_attention_bias",
        },
        changes=(_with_position_bias,),
    ),
    "distilbert": replace(
        _BERT,
        reads=frozenset(),
        renames={
            "dim": "hidden_size",
            "hidden_dim": "intermediate_size",
            "n_layers": "num_hidden_layers",
            "n_heads": "num_attention_heads",
            "activation": "hidden_act",
        },
        defaults={**_BERT.defaults, "rms_norm_eps": 1e-12, "type_vocab_size": 0},
        tensors={
            "embedding": "embeddings.word_embeddings",
            "position_embedding": "embeddings.position_embeddings",
            "attention_norm": "layer.{previous}.output_layer_norm",
            **{part: f"layer.{{}}.attention.{part[0]}_lin" for part in _QKV},
            "output": "layer.{}.attention.out_lin",
            "mlp_norm": "layer.{}.sa_layer_norm",
            "up": "layer.{}.ffn.lin1",
            "down": "layer.{}.ffn.lin2",
            "final_norm": "layer.{previous}.output_layer_norm",
        },
        unused=rf"^vocab_|{_PRETRAINING}",
        classifier=Classifier("cls", "classifier", "pre_classifier", "relu"),
    ),
    "nomic_bert": replace(
        _BERT,
        reads=_ROPE
        | {"intermediate_size", "hidden_act", "head_dim", "type_vocab_size"}
        | {"prenorm", "rotary_emb_interleaved", "rotary_emb_fraction", "moe_every_n_layers"}
        | {"parallel_block", "rotary_emb_scale_base", "use_rms_norm"}
        | {"scale_attn_weights", "scale_attn_by_inverse_layer_idx"},
        only={"activation_function": "swiglu", "causal": False},
        # Its published configs have GPT-2's names, and transformers writes BERT's.
        renames={"layer_norm_eps": "rms_norm_eps"},
        old_names={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "max_trained_positions": "max_position_embeddings",
            "layer_norm_epsilon": "layer_norm_eps",
            "rotary_emb_base": "rope_theta",
        },
        defaults={
            **_BERT.defaults,
            "hidden_act": "silu",
            "max_position_embeddings": 2048,
            "rope_theta": 1000.0,
        },
        layers=full_layers,
        tensors={
            "embedding": "embeddings.word_embeddings",
            "type_embedding": "embeddings.token_type_embeddings",
            "attention_norm": "encoder.layers.{previous}.norm2",
            **dict.fromkeys(_QKV, "encoder.layers.{}.attn.Wqkv"),
            "output": "encoder.layers.{}.attn.out_proj",
            "mlp_norm": "encoder.layers.{}.norm1",
            "gate": "encoder.layers.{}.mlp.fc12",
            "up": "encoder.layers.{}.mlp.fc11",
            "down": "encoder.layers.{}.mlp.fc2",
            "final_norm": "encoder.layers.{previous}.norm2",
        },
        first_norm="emb_ln",
        biases=_NORMS,
    ),
    "modernbert": Family(
        reads=frozenset(
            {"intermediate_size", "rope_scaling", "rope_parameters", "layer_types"}
            | {"attention_bias", "mlp_bias", "norm_bias", "classifier_pooling", "classifier_activation"}
        ),
        renames={
            "hidden_activation": "hidden_act",
            "norm_eps": "rms_norm_eps",
            "local_attention": "sliding_window",
            "global_attn_every_n_layers": "sliding_window_pattern",
            "global_rope_theta": "rope_theta",
            "local_rope_theta": "rope_local_base_freq",
        },
        defaults={
            "hidden_activation": "gelu",
            "norm_eps": 1e-5,
            "max_position_embeddings": 8192,
            "local_attention": 128,
            "global_attn_every_n_layers": 3,
            "global_rope_theta": 160_000.0,
            "use_bidirectional_attention": True,
        },
        layers=_modernbert_layers,
        norm="layer",
        norms_on_residual="first",
        tensors={
            "embedding": "embeddings.tok_embeddings",
            "attention_norm": "layers.{}.attn_norm",
            **dict.fromkeys(_QKV, "layers.{}.attn.Wqkv"),
            "output": "layers.{}.attn.Wo",
            "mlp_norm": "layers.{}.mlp_norm",
            **dict.fromkeys(("gate", "up"), "layers.{}.mlp.Wi"),
            "down": "layers.{}.mlp.Wo",
            "final_norm": "final_norm",
        },
        first_norm="embeddings.norm",
        unused=_PRETRAINING,
        classifier=Classifier("cls", "classifier", "head.dense", "gelu", "head.norm"),
    ),
}
