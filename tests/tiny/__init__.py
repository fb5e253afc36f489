"""Tiny seeded models, one for each family and rope type, written as ordinary model folders.

Their sizes are awkward on purpose, and every embedding has rows that the tokenizer lacks.
"""

import json
from pathlib import Path

from tests.tiny import vocabulary
from tests.tiny.experts import EXPERT_MODELS
from tests.tiny.gemma4 import GEMMA4_MODELS
from tests.tiny.ministral import MINISTRAL_MODELS
from tests.tiny.model import GRANITE, Tiny, like_llama
from tests.tiny.recurrent import RECURRENT_MODELS
from tests.tiny.weights import encode_safetensors


def template(*names):
    return "".join((Path(__file__).parent / "templates" / f"{name}.jinja").read_text() for name in names)


_TOKENIZERS = {
    "bytes": vocabulary.byte_level,
    "bytes+bos": lambda: vocabulary.byte_level(adds_bos=True),
    "sentencepiece": vocabulary.sentencepiece,
}


def _gemma(**changes):
    return like_llama(
        "gemma3_text",
        hidden_size=72,
        num_attention_heads=2,
        num_hidden_layers=3,
        query_pre_attn_scalar=50,
        sliding_window=37,
        tie_word_embeddings=True,
        **changes,
    )


def _granite4(**changes):
    return like_llama(
        "granitemoehybrid",
        **GRANITE,
        shared_intermediate_size=97,
        layer_types=["attention"] * 2,
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_n_heads=2,
        **changes,
    )


# Those whose bits `tests/released/` pins.
RELEASED_MODELS = {
    "llama": Tiny(like_llama("llama")),
    "llama2": Tiny(
        like_llama("llama", num_key_value_heads=3, attention_bias=True, mlp_bias=True),
        tokenizer="sentencepiece",
        templates=("alternating",),
        dtype="F16",
        shards=3,
    ),
    "llama3": Tiny(
        like_llama(
            "llama",
            head_dim=64,
            rope_theta=500_000.0,
            rope_scaling={
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 512,
            },
            max_position_embeddings=131_072,
        ),
        tokenizer="bytes+bos",
        templates=("bare",),
        generation={"do_sample": True, "temperature": 0.6, "top_p": 0.9},
    ),
    "llama-linear": Tiny(like_llama("llama", rope_scaling={"type": "linear", "factor": 4.0}), dtype="F32"),
    "llama-yarn": Tiny(
        like_llama(
            "llama",
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 50_000.0,
                "factor": 8.0,
                "original_max_position_embeddings": 512,
            },
        )
    ),
    "llama-dynamic": Tiny(like_llama("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0})),
    "mistral": Tiny(
        like_llama("mistral", hidden_size=97, head_dim=40, sliding_window=45, rope_theta=1e6),
        tokenizer="sentencepiece",
        templates=("alternating",),
    ),
    "smollm3": Tiny(
        like_llama("smollm3", num_hidden_layers=3, no_rope_layers=[1, 0, 1], tie_word_embeddings=True)
    ),
    "qwen2": Tiny(
        like_llama(
            "qwen2",
            hidden_size=7 * 34,
            num_attention_heads=7,
            use_sliding_window=True,
            sliding_window=64,
            max_window_layers=1,
        )
    ),
    "qwen3": Tiny(
        like_llama(
            "qwen3",
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=128,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        ),
        templates=("tagged", "thinking"),
    ),
    "gemma3": Tiny(
        _gemma(
            head_dim=256,
            sliding_window_pattern=2,
            rope_local_base_freq=5000.0,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
        ),
        tokenizer="sentencepiece",
        templates=("alternating",),
    ),
    "gemma3-sections": Tiny(
        _gemma(
            head_dim=48,
            layer_types=["sliding_attention", "sliding_attention", "full_attention"],
            rope_parameters={
                "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 200_000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 3000.0},
            },
        )
    ),
    "phi3": Tiny(
        like_llama("phi3", hidden_size=192, num_attention_heads=2, num_key_value_heads=2, sliding_window=70),
        tokenizer="sentencepiece",
    ),
    "phi4-mini": Tiny(
        like_llama(
            "phi3",
            partial_rotary_factor=0.75,
            max_position_embeddings=131_072,
            original_max_position_embeddings=2048,
            rope_scaling={
                "type": "longrope",
                "short_factor": [1 + n / 8 for n in range(12)],
                "long_factor": [1.0 + n for n in range(12)],
            },
            tie_word_embeddings=True,
        )
    ),
    "granite3": Tiny(like_llama("granite", **GRANITE, attention_bias=True, mlp_bias=True)),
    "granite4": Tiny(_granite4(position_embedding_type="rope", rope_theta=1e7, tie_word_embeddings=True)),
    "granite4-nope": Tiny(_granite4(position_embedding_type="nope")),
    "gpt2": Tiny(
        {"model_type": "gpt2", "n_embd": 99, "n_head": 3, "n_layer": 2, "n_positions": 1200},
        templates=(),
        dtype="F32",
    ),
}
TINY_MODELS = {
    **RELEASED_MODELS,
    "gemma2": Tiny(
        _gemma(head_dim=40, attn_logit_softcapping=1.5, final_logit_softcapping=4.0)
        | {"model_type": "gemma2"},
        tokenizer="sentencepiece",
        templates=("alternating",),
    ),
    **RECURRENT_MODELS,
    **EXPERT_MODELS,
    **GEMMA4_MODELS,
    **MINISTRAL_MODELS,
}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False))


def build(name, folder, **config_changes):
    """Writes the named model into `folder`, and returns the folder."""
    tiny = TINY_MODELS[name]
    folder.mkdir(parents=True, exist_ok=True)

    tokenizer = _TOKENIZERS[tiny.tokenizer]()
    ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    write_json(folder / "tokenizer.json", tokenizer)
    named = {"bos_token": {"__type": "AddedToken", "content": "<s>", "special": True}, "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named})
    if tiny.templates:
        (folder / "chat_template.jinja").write_text(template(*tiny.templates))

    ends = {"bos_token_id": ids["<s>"], "eos_token_id": ids["</s>"], "pad_token_id": None}
    config = {"vocab_size": max(ids.values()) + 8, **ends, **tiny.config, **config_changes}
    if "text_config" in tiny.config:
        config["text_config"] = {"vocab_size": config.pop("vocab_size"), **ends, **config["text_config"]}
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": [ids["<|im_end|>"]], **tiny.generation})

    tensors = tiny.tensors(config)
    if tiny.shards == 1:
        (folder / "model.safetensors").write_bytes(encode_safetensors(tensors, tiny.dtype))
        return folder
    places = {
        name: f"model-{index % tiny.shards + 1:05}-of-{tiny.shards:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for filename in set(places.values()):
        shard = {name: values for name, values in tensors.items() if places[name] == filename}
        (folder / filename).write_bytes(encode_safetensors(shard, tiny.dtype))
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return folder
