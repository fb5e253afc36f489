"""Seeded weights under transformers' names, and a safetensors writer. Shares no code with the loader."""

import hashlib
import json
import math

import numpy as np


def noise(name, shape):
    """Uniform in [-1, 1). A hash, unlike a library's generator, gives the same values for ever."""
    data = hashlib.shake_128(name.encode()).digest(2 * math.prod(shape))
    return np.frombuffer(data, "<i2").reshape(shape).astype(np.float32) / np.float32(2**15)


def _gpt2_shapes(config):
    width = config["n_embd"]
    shapes = {"wte": (config["vocab_size"], width), "wpe": (config["n_positions"], width), "ln_f": (width,)}
    for n in range(config["n_layer"]):
        shapes |= {
            f"h.{n}.ln_1": (width,),
            f"h.{n}.attn.c_attn": (width, 3 * width),
            f"h.{n}.attn.c_proj": (width, width),
            f"h.{n}.ln_2": (width,),
            f"h.{n}.mlp.c_fc": (width, 4 * width),
            f"h.{n}.mlp.c_proj": (4 * width, width),
        }
    biases = {f"{name}.bias": shape[-1:] for name, shape in shapes.items() if name not in ("wte", "wpe")}
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return {f"transformer.{name}": shape for name, shape in (weights | biases).items()}


def llama_shapes(config):
    family, width, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q_proj": (queries, width), "k_proj": (keys, width), "v_proj": (keys, width)}
    layer = {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width), "mlp.down_proj": (width, mlp)}
    norms = ["input_layernorm", "post_attention_layernorm"]
    if family == "phi3":
        attention = {"qkv_proj": (queries + 2 * keys, width)}
        layer = {"mlp.gate_up_proj": (2 * mlp, width), "mlp.down_proj": (width, mlp)}
    if family == "granitemoehybrid":
        mlp = config["shared_intermediate_size"]
        layer = {"shared_mlp.input_linear": (2 * mlp, width), "shared_mlp.output_linear": (width, mlp)}
    if family in ("gemma2", "gemma3_text"):
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]

    biased = list(layer) if config.get("mlp_bias") else []
    if config.get("attention_bias") or family == "qwen2":
        biased += [f"self_attn.{name}" for name in attention]
    if config.get("attention_bias"):
        biased.append("self_attn.o_proj")
    attention["o_proj"] = (width, queries)
    if family in ("qwen3", "gemma3_text"):
        attention |= {"q_norm": (head,), "k_norm": (head,)}
    layer |= {f"self_attn.{name}": shape for name, shape in attention.items()} | dict.fromkeys(
        norms, (width,)
    )

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{n}.{name}.weight": shape for name, shape in layer.items()}
        shapes |= {f"model.layers.{n}.{name}.bias": layer[name][:1] for name in biased}
    return shapes


def make_tensors(config):
    family = config["model_type"]
    return seeded(family, (_gpt2_shapes if family == "gpt2" else llama_shapes)(config))


def seeded(family, shapes):
    """Norms far from one, biases far from zero, and attention sharp enough for positions to matter."""
    tensors = {}
    for name, shape in shapes.items():
        values = noise(f"{family} {name}", shape)
        if name.endswith(".bias"):
            tensors[name] = values / 4
        elif len(shape) == 1:
            tensors[name] = values / 2 + (0 if family in ("gemma2", "gemma3_text") else 1)
        else:
            inputs = shape[0] if ".c_" in name else shape[1]
            tensors[name] = values * np.float32(2.5 / math.sqrt(inputs))
    return tensors


def encode_safetensors(tensors, dtype="F32"):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        if dtype == "BF16":
            raw = (values.view("<u4") >> 16).astype("<u2").tobytes()
        else:
            raw = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[dtype]).tobytes()
        header[name] = {
            "dtype": dtype,
            "shape": list(values.shape),
            "data_offsets": [len(data), len(data) + len(raw)],
        }
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data
