"""A tiny seeded Whisper in the form of large-v3-turbo: 128 mel bands, and a shallower decoder.

Its windows last 4 s, and its tokenizer lacks the timestamps, as older ones do.
"""

from tests.tiny import vocabulary, write_json
from tests.tiny.weights import encode_safetensors, seeded

_MARKS = (
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "startofprev",
    "nospeech",
    "notimestamps",
)
_WIDTH, _MLP, _BANDS, _POSITIONS = 42, 101, 128, 200


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = vocabulary.byte_level()
    end, like = tokenizer["added_tokens"][0]["id"], tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] = [
        like | {"id": end + n, "content": f"<|{name}|>"} for n, name in enumerate(_MARKS)
    ]
    ids = {"eos_token_id": end, "bos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
    config = {
        "model_type": "whisper",
        "d_model": _WIDTH,
        "num_mel_bins": _BANDS,
        "max_source_positions": _POSITIONS,
    }
    config |= {"vocab_size": end + len(_MARKS) + _POSITIONS + 1, "max_target_positions": 60, **ids}
    shapes = {
        "encoder.conv1": (_WIDTH, _BANDS, 3),
        "encoder.conv2": (_WIDTH, _WIDTH, 3),
        "encoder.embed_positions": (_POSITIONS, _WIDTH),
        "decoder.embed_positions": (60, _WIDTH),
        "decoder.embed_tokens": (config["vocab_size"], _WIDTH),
    }
    for half, layers, attentions in (
        ("encoder", 3, ["self_attn"]),
        ("decoder", 2, ["self_attn", "encoder_attn"]),
    ):
        config |= {f"{half}_layers": layers, f"{half}_attention_heads": layers, f"{half}_ffn_dim": _MLP}
        layer = {"fc1": (_MLP, _WIDTH), "fc2": (_WIDTH, _MLP), "final_layer_norm": (_WIDTH,)}
        for name in attentions:
            layer |= {f"{name}.{part}_proj": (_WIDTH, _WIDTH) for part in ("q", "k", "v", "out")}
            layer[f"{name}_layer_norm"] = (_WIDTH,)
        shapes |= {f"{half}.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
        shapes[f"{half}.layer_norm"] = (_WIDTH,)
    weights = {f"model.{name}.weight": shape for name, shape in shapes.items()}
    weights |= {
        f"model.{name}.bias": shape[:1]
        for name, shape in shapes.items()
        if "embed" not in name and "k_proj" not in name
    }
    (folder / "model.safetensors").write_bytes(encode_safetensors(seeded("whisper", weights)))
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer)
    speech = {
        "suppress_tokens": [40, 41],
        "no_timestamps_token_id": end + len(_MARKS) - 1,
        "max_initial_timestamp_index": 50,
    }
    write_json(folder / "generation_config.json", ids | speech | {"is_multilingual": False})
    extractor = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": _BANDS,
        "chunk_length": 4,
    }
    write_json(folder / "preprocessor_config.json", extractor)
    return folder
