"""Tiny Gemma 4 models, with the tensors that the published ones store."""

from tests.tiny.model import Tiny, like_llama
from tests.tiny.weights import seeded

SLIDING, FULL = "sliding_attention", "full_attention"
_VOCABULARY = 613
_NORMS = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm")


def _layer_shapes(config, number):
    width, size = config["hidden_size"], config["hidden_size_per_layer_input"]
    shared = number >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    mlp = config["intermediate_size"] * (2 if shared and config.get("use_double_wide_mlp") else 1)
    own = config | config.get("per_layer_config", {}).get(str(number), {})
    head = own["head_dim"]
    if "global_head_dim" in config and config["layer_types"][number] == FULL:
        head = config["global_head_dim"]
    queries, keys = head * config["num_attention_heads"], head * own["num_key_value_heads"]
    attention = {"q_proj": (queries, width), "q_norm": (head,), "o_proj": (width, queries)}
    attention |= {"k_proj": (keys, width), "k_norm": (head,), "v_proj": (keys, width)}  # even if shared
    shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
    shapes |= {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width), "mlp.down_proj": (width, mlp)}
    shapes |= dict.fromkeys((*_NORMS, "post_feedforward_layernorm"), (width,))
    if size:
        shapes |= {"per_layer_input_gate": (size, width), "per_layer_projection": (width, size)}
        shapes["post_per_layer_input_norm"] = (width,)
    return shapes


def make_tensors(config):
    width, vocabulary, layers = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    shapes = {"embed_tokens": (vocabulary, width), "norm": (width,)}
    if size := config["hidden_size_per_layer_input"]:
        shapes["embed_tokens_per_layer"] = (vocabulary, layers * size)
        shapes["per_layer_model_projection"] = (layers * size, width)
        shapes["per_layer_projection_norm"] = (size,)
    for number in range(layers):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in _layer_shapes(config, number).items()}
    shapes = {f"model.{name}.weight": shape for name, shape in shapes.items()}
    shapes |= {f"model.layers.{number}.layer_scalar": (1,) for number in range(layers)}
    tensors = seeded("gemma4", shapes)
    # Its attention has no scale of its own: trained norms make up for that.
    return {name: values / 8 if ".k_norm." in name else values for name, values in tensors.items()}


def _gemma4(**changes):
    config = like_llama(
        "gemma4_text",
        vocab_size=_VOCABULARY,
        vocab_size_per_layer_input=_VOCABULARY,
        hidden_size=72,
        num_attention_heads=2,
        num_hidden_layers=len(changes["layer_types"]),
        sliding_window=37,
        tie_word_embeddings=True,
        **changes,
    )
    return Tiny(config, tokenizer="sentencepiece", templates=("alternating",), tensors=make_tensors)


GEMMA4_MODELS = {
    # As E2B is published.
    "gemma4": _gemma4(
        layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        head_dim=40,
        global_head_dim=72,
        hidden_size_per_layer_input=21,
        final_logit_softcapping=6.0,
    ),
    # With heads as transformers saves them, and with no part that is optional.
    "gemma4-plain": _gemma4(
        layer_types=[SLIDING, FULL],
        num_kv_shared_layers=0,
        head_dim=24,
        per_layer_config={"1": {"head_dim": 64, "num_key_value_heads": 2}},
        hidden_size_per_layer_input=0,
        rope_parameters={
            SLIDING: {"rope_type": "default", "rope_theta": 3000.0},
            FULL: {
                "rope_type": "proportional",
                "rope_theta": 5e4,
                "partial_rotary_factor": 0.4,
                "factor": 2.0,
            },
        },
    ),
}
