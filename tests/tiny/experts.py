"""Tiny mixtures of experts."""

from tests.tiny.model import GRANITE, Tiny, like_llama
from tests.tiny.recurrent import GRANITE_H, granite_shapes, lfm_shapes, with_long_memories
from tests.tiny.weights import llama_shapes, seeded

NEVER_CHOSEN, ALWAYS_CHOSEN = 1, 4  # among the experts of "lfm2-moe"
# Random experts have nothing in common. At full size, one choice turned by rounding would swamp all else.
_EXPERT_SCALE = 0.5


def _granite_experts(config, shapes):
    """Seeded tensors of these shapes, and every layer's experts: stacked, as they are published."""
    width, size, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    stacks = {"input_linear": (count, 2 * size, width), "output_linear": (count, width, size)}
    tensors = with_long_memories(seeded(config["model_type"], shapes))
    for n in range(config["num_hidden_layers"]):
        module = f"model.layers.{n}.block_sparse_moe"
        tensors |= seeded(config["model_type"], {f"{module}.router.layer.weight": (count, width)})
        for name, shape in stacks.items():
            rows = seeded(config["model_type"], {f"{module}.{name}.weight": (count * shape[1], shape[2])})
            tensors |= {name: values.reshape(shape) * _EXPERT_SCALE for name, values in rows.items()}
    return tensors


def _granite_tensors(config):
    """A Granite 4 without recurrent layers has the same shared MLP."""
    shapes = llama_shapes({"shared_intermediate_size": 0} | config | {"model_type": "granitemoehybrid"})
    return _granite_experts(config, {name: shape for name, shape in shapes.items() if all(shape)})


def _lfm_tensors(config):
    width, size, count = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    shapes = lfm_shapes(config, config["intermediate_size"])
    matrices = {"w1": (size, width), "w2": (width, size), "w3": (size, width)}
    for n in range(config["num_dense_layers"], config["num_hidden_layers"]):
        module = f"model.layers.{n}.feed_forward"
        shapes[f"{module}.gate.weight"] = (count, width)
        if config["use_expert_bias"]:
            shapes[f"{module}.expert_bias"] = (count,)
        for name, shape in matrices.items():
            del shapes[f"{module}.{name}.weight"]
            shapes |= {f"{module}.experts.{expert}.{name}.weight": shape for expert in range(count)}
    tensors = with_long_memories(seeded("lfm2_moe", shapes))
    for name, values in tensors.items():
        if ".experts." in name:
            tensors[name] = values * _EXPERT_SCALE
        elif name.endswith("expert_bias"):
            tensors[name] = (values - 1) / 2
            tensors[name][[NEVER_CHOSEN, ALWAYS_CHOSEN]] = -2, 2  # which no sigmoid can make up for
    return tensors


EXPERT_MODELS = {
    "granite-moe": Tiny(
        like_llama(
            "granitemoe", **GRANITE, intermediate_size=21, num_local_experts=35, num_experts_per_tok=5
        ),
        tensors=_granite_tensors,
    ),
    "granite-moe-shared": Tiny(
        like_llama(
            "granitemoeshared",
            **GRANITE,
            hidden_act="gelu",
            intermediate_size=37,
            shared_intermediate_size=50,
            num_local_experts=3,
            num_experts_per_tok=1,
        ),
        tensors=_granite_tensors,
    ),
    "granite4-h-moe": Tiny(
        GRANITE_H | {"intermediate_size": 37, "num_local_experts": 7, "num_experts_per_tok": 3},
        tensors=lambda config: _granite_experts(config, granite_shapes(config)),
    ),
    "lfm2-moe": Tiny(
        {
            "model_type": "lfm2_moe",
            "hidden_size": 102,
            "intermediate_size": 97,
            "moe_intermediate_size": 45,
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "use_expert_bias": True,
            "routed_scaling_factor": 1.3,
            "num_dense_layers": 1,
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "conv_L_cache": 3,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": True,
        },
        tensors=_lfm_tensors,
    ),
}
