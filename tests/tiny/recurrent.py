"""Tiny models that have recurrent layers."""

from tests.tiny.model import GRANITE, Tiny, like_llama
from tests.tiny.weights import seeded


def _attention(config, output="o_proj", norms=(), query_copies=1):
    width = config["hidden_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"q_proj": (query_copies * queries, width), "k_proj": (keys, width), "v_proj": (keys, width)}
    shapes |= {output: (width, queries), **dict.fromkeys(norms, (head,))}
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def _whole(config, layers, final_norm="norm", prefix="model."):
    """The shapes of a model whose layers have these shapes."""
    width = config["hidden_size"]
    shapes = {"embed_tokens.weight": (config["vocab_size"], width), f"{final_norm}.weight": (width,)}
    for n, layer in enumerate(layers):
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer.items()}
    shapes = {prefix + name: shape for name, shape in shapes.items()}
    return shapes | (
        {} if config["tie_word_embeddings"] else {"lm_head.weight": (config["vocab_size"], width)}
    )


def with_long_memories(tensors):
    """Some heads forget within a token, and others remember for hundreds. Taps keep the size of a signal."""
    for name, values in tensors.items():
        if name.endswith("A_log"):
            tensors[name] = (values - 1.3) * 8
        elif values.ndim == 3:
            tensors[name] = values / 2.5
    return tensors


def lfm_shapes(config, mlp):
    """`mlp` is the size of every layer's."""
    width, is_third = config["hidden_size"], config["model_type"] == "lfm3"
    if is_third:
        attention = _attention(config, norms=("q_norm", "k_norm"))
        attention["self_attn.gate_proj.weight"] = (config["num_attention_heads"], width)
    else:
        attention = _attention(config, "out_proj", ("q_layernorm", "k_layernorm"))
    convolution = {
        "conv.in_proj.weight": (3 * width, width),
        "conv.conv.weight": (width, 1, config["conv_L_cache"]),
        "conv.out_proj.weight": (width, width),
    }
    if config.get("conv_bias"):
        convolution |= {name.replace("weight", "bias"): shape[:1] for name, shape in convolution.items()}
    norms = ("operator_norm", "ffn_norm", *(("post_operator_norm", "post_ffn_norm") if is_third else ()))
    rest = {f"{name}.weight": (width,) for name in norms}
    rest |= {f"feed_forward.w{n}.weight": (width, mlp) if n == 2 else (mlp, width) for n in (1, 2, 3)}
    kinds = config.get("layer_types") or [
        "attention" if n in config["full_attn_idxs"] else "conv" for n in range(config["num_hidden_layers"])
    ]
    layers = [(convolution if kind == "conv" else attention) | rest for kind in kinds]
    return _whole(config, layers, "embedding_norm")


def _lfm_tensors(mlp):
    return lambda config: with_long_memories(seeded(config["model_type"], lfm_shapes(config, mlp)))


def _qwen_tensors(config):
    config = config | config["text_config"]
    width, mlp, heads = config["hidden_size"], config["intermediate_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    convolved = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    delta_net = {
        "in_proj_qkv.weight": (convolved, width),
        "in_proj_z.weight": (values, width),
        "in_proj_a.weight": (heads, width),
        "in_proj_b.weight": (heads, width),
        "conv1d.weight": (convolved, 1, config["linear_conv_kernel_dim"]),
        "dt_bias": (heads,),
        "A_log": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (width, values),
    }
    mixers = {
        "linear_attention": {f"linear_attn.{name}": shape for name, shape in delta_net.items()},
        "full_attention": _attention(config, norms=("q_norm", "k_norm"), query_copies=2),
    }
    rest = {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width), "mlp.down_proj": (width, mlp)}
    rest |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    rest = {f"{name}.weight": shape for name, shape in rest.items()}
    shapes = _whole(
        config, [mixers[kind] | rest for kind in config["layer_types"]], prefix="model.language_model."
    )
    shapes |= {"model.visual.patch_embed.proj.bias": (5,), "mtp.fc.weight": (width, 2 * width)}
    tensors = with_long_memories(seeded("qwen3_5", shapes))
    return {  # these are stored less one
        name: values - 1 if name.endswith("norm.weight") and "linear_attn" not in name else values
        for name, values in tensors.items()
    }


def granite_shapes(config):
    width, mlp, heads = config["hidden_size"], config["shared_intermediate_size"], config["mamba_n_heads"]
    values = config["mamba_expand"] * width
    convolved = values + 2 * config["mamba_n_groups"] * config["mamba_d_state"]
    mamba = {
        "in_proj.weight": (values + convolved + heads, width),
        "conv1d.weight": (convolved, 1, config["mamba_d_conv"]),
        "conv1d.bias": (convolved,),
        **dict.fromkeys(("dt_bias", "A_log", "D"), (heads,)),
        "norm.weight": (values,),
        "out_proj.weight": (width, values),
    }
    if config.get("mamba_proj_bias"):
        mamba |= {"in_proj.bias": mamba["in_proj.weight"][:1], "out_proj.bias": (width,)}
    mixers = {
        "mamba": {f"mamba.{name}": shape for name, shape in mamba.items()},
        "attention": _attention(config),
    }
    rest = {"shared_mlp.input_linear": (2 * mlp, width), "shared_mlp.output_linear": (width, mlp)}
    rest |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    rest = {f"{name}.weight": shape for name, shape in rest.items()}
    return _whole(config, [mixers[kind] | rest for kind in config["layer_types"]])


def _fwkv_tensors(config):
    width, mlp = config["d_model"], config["ffn_mult"] * config["d_model"]
    layer = {f"proj_{name}.weight": (width, width) for name in ("k", "v", "r", "out")}
    layer |= {"w": (width,), "ffn.0.weight": (mlp, width), "ffn.2.weight": (width, mlp)}
    layer |= {f"{norm}.{part}": (width,) for norm in ("norm_wkv", "norm_ffn") for part in ("weight", "bias")}
    shapes = {
        "shared.weight": (config["vocab_size"], config["d_emb"]),
        "shared.proj.weight": (width, config["d_emb"]),
    }
    shapes |= {"norm.weight": (width,), "norm.bias": (width,)}
    shapes |= {
        f"blocks.{n}.{name}": shape for n in range(config["n_layers"]) for name, shape in layer.items()
    }
    # Decays from below the floor to nearly one.
    return {
        name: (values - 1) * 10 if name.endswith(".w") else values / 2 if "proj" in name else values
        for name, values in seeded("fwkv", shapes).items()
    }


GRANITE_H = like_llama(
    "granitemoehybrid",
    **GRANITE,
    hidden_size=99,
    num_hidden_layers=3,
    layer_types=["mamba", "attention", "mamba"],
    shared_intermediate_size=97,
    num_local_experts=0,
    num_experts_per_tok=0,
    position_embedding_type="nope",
    mamba_expand=2,
    mamba_n_heads=6,
    mamba_n_groups=2,
    mamba_d_state=19,
    mamba_d_conv=4,
    mamba_proj_bias=True,
    time_step_limit=[0.05, 3.0],
)

RECURRENT_MODELS = {
    "fwkv": Tiny(
        {"model_type": "fwkv", "d_model": 97, "d_emb": 37, "n_layers": 3, "ffn_mult": 2, "wkv_floor": 0.1},
        dtype="F32",
        tensors=_fwkv_tensors,
    ),
    "lfm2": Tiny(
        {
            "model_type": "lfm2",
            "hidden_size": 102,
            "block_ff_dim": 140,
            "block_multiple_of": 7,
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "conv_L_cache": 3,
            "conv_bias": True,
            "norm_eps": 1e-4,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": True,
        },
        tensors=_lfm_tensors(98),
    ),
    "lfm3": Tiny(
        {
            "model_type": "lfm3",
            "hidden_size": 70,
            "intermediate_size": 101,
            "num_hidden_layers": 4,
            "layer_types": ["conv", "sliding_attention", "conv", "full_attention"],
            "sliding_window": 45,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 40,
            "conv_L_cache": 7,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": True,
        },
        tensors=_lfm_tensors(101),
    ),
    "qwen3.5": Tiny(
        {
            "model_type": "qwen3_5",
            "tie_word_embeddings": True,
            "text_config": like_llama(
                "qwen3_5_text",
                tie_word_embeddings=True,
                hidden_size=97,
                head_dim=40,
                num_hidden_layers=3,
                layer_types=["linear_attention", "full_attention", "linear_attention"],
                rope_parameters={
                    "rope_type": "default",
                    "rope_theta": 1e5,
                    "partial_rotary_factor": 0.25,
                    "mrope_section": [2, 2, 1],
                    "mrope_interleaved": True,
                },
                linear_num_key_heads=2,
                linear_num_value_heads=4,
                linear_key_head_dim=21,
                linear_value_head_dim=37,
                linear_conv_kernel_dim=4,
            ),
        },
        templates=("tagged", "thinking"),
        tensors=_qwen_tensors,
    ),
    "granite4-h": Tiny(
        GRANITE_H, tensors=lambda config: with_long_memories(seeded("granite", granite_shapes(config)))
    ),
}
