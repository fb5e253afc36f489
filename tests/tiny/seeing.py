"""Tiny models that see. transformers chose their tensors' names and shapes, which `reference/` records."""

import io
import math
from base64 import b64encode
from dataclasses import dataclass

import numpy as np
from PIL import Image

from tests import reference, tiny
from tests.tiny import vocabulary
from tests.tiny.model import like_llama
from tests.tiny.weights import encode_safetensors, noise

VOCABULARY = 640
_SIGLIP = {"hidden_size": 52, "intermediate_size": 71, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 40,
    "intermediate_size": 71,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 96,
    "num_position_embeddings": 49,
}
_QWEN = {
    "processor": {
        "size": {"shortest_edge": 300, "longest_edge": 5000},
        "patch_size": 4,
        "image_mean": [0.4, 0.5, 0.6],
    },
    "tokens": {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    "picture": "<|vision_start|><|image_pad|><|vision_end|>",
}
_IDEFICS = {
    "processor": {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
    "tokens": {"image_token_id": "<image>"},
    "more_tokens": (
        *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in "123" for column in "123"),
    ),
    "picture": "<image>",
}
_GEMMA = {"hidden_size": 72, "num_attention_heads": 2, "head_dim": 40, "tie_word_embeddings": True}


@dataclass(frozen=True)
class Seeing:
    config: dict
    processor: dict
    tokens: dict  # from a field of the config to the token that it names
    picture: str  # what its template writes for one
    more_tokens: tuple = ()


def _idefics(model_type):
    tower = _SIGLIP | {"image_size": 24, "patch_size": 3}
    config = {"scale_factor": 2, "vision_config": tower, "text_config": like_llama("llama", pad_token_id=0)}
    return Seeing({"model_type": model_type, "pad_token_id": 0, **config}, **_IDEFICS)


def _gemma4(text, **tower):
    layers = ["sliding_attention", "full_attention"] * 2
    sizes = {"num_hidden_layers": 4, "layer_types": layers, "global_head_dim": 48, "sliding_window": 37}
    tower |= _SIGLIP | {
        "num_key_value_heads": 1,
        "head_dim": 24,
        "patch_size": 2,
        "position_embedding_size": 500,
    }
    return Seeing(
        {
            "model_type": "gemma4",
            "vision_config": tower,
            "text_config": like_llama(
                "gemma4_text",
                **_GEMMA,
                **sizes,
                **text,
                vocab_size_per_layer_input=VOCABULARY,
                pad_token_id=3,
            ),
        },
        processor={"patch_size": 2, "max_soft_tokens": 140},
        tokens={"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
        picture="<|image|>",
    )


MODELS = {
    "idefics3": _idefics("idefics3"),
    "smolvlm": _idefics("smolvlm"),
    "qwen3-vl": Seeing(
        {
            "model_type": "qwen3_vl",
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
            "text_config": like_llama(
                "qwen3_vl_text",
                num_hidden_layers=3,
                head_dim=32,
                rope_scaling={"rope_type": "default", "mrope_section": [8, 4, 4], "mrope_interleaved": True},
                rope_theta=1000.0,
            ),
        },
        **_QWEN,
    ),
    "qwen3.5-sees": Seeing(
        {
            "model_type": "qwen3_5",
            "vision_config": _QWEN_TOWER,
            "text_config": tiny.TINY_MODELS["qwen3.5"].config["text_config"]
            | {"hidden_size": 96, "tie_word_embeddings": False},
        },
        **_QWEN,
    ),
    "gemma3-sees": Seeing(
        {
            "model_type": "gemma3",
            "mm_tokens_per_image": 49,
            "vision_config": _SIGLIP | {"image_size": 42, "patch_size": 3, "vision_use_head": False},
            "text_config": like_llama("gemma3_text", **_GEMMA, sliding_window=37, sliding_window_pattern=2),
        },
        processor={"size": {"height": 42, "width": 42}},
        tokens={
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        picture="<start_of_image>",
    ),
    # As E2B is published, and then as the larger ones are.
    "gemma4-sees": _gemma4(
        {"hidden_size_per_layer_input": 21, "num_kv_shared_layers": 2}, use_clipped_linears=True
    ),
    "gemma4-two-way": _gemma4(
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}, standardize=True
    ),
}


def write_text_files(name, folder):
    model, tokenizer = MODELS[name], vocabulary.byte_level()
    folder.mkdir(parents=True, exist_ok=True)
    added = tokenizer["added_tokens"]
    for token in (*model.tokens.values(), *model.more_tokens):
        added.append(added[0] | {"id": added[-1]["id"] + 1, "content": token})
    ids = {token["content"]: token["id"] for token in added}
    config = model.config | {field: ids[token] for field, token in model.tokens.items()}
    config["text_config"] = config["text_config"] | {"vocab_size": VOCABULARY}
    tiny.write_json(folder / "config.json", config)
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    tiny.write_json(folder / "tokenizer_config.json", named)
    tiny.write_json(folder / "preprocessor_config.json", model.processor)
    (folder / "chat_template.jinja").write_text(tiny.template("parts").replace("PICTURE", model.picture))


def seeded_tensors(name, shapes):
    """As `weights.seeded`, for convolutions and limits too. Inputs that are equal have equal limits."""
    tensors = {}
    for part, shape in shapes.items():
        values = noise(f"{name} {part}", shape)
        if part.endswith(("_min", "_max")):
            limit = 1.5 if ".input_" in part else 2 + abs(values)
            values = np.array(limit if part.endswith("_max") else -0.8 * limit, np.float32)
        elif len(shape) > 1:
            values = values * np.float32(
                2.5 / math.sqrt(math.prod(shape[1:]) if len(shape) != 3 else shape[-1])
            )
        elif part.endswith("bias"):
            values = values / 4
        else:
            values = (values / 2 + 1) / (8 if name.startswith("gemma4") and ".k_norm." in part else 1)
        tensors[part] = values
    return tensors


def build(name, folder, shapes=None):
    write_text_files(name, folder)
    shapes = shapes or reference.load("seeing")[name]["shapes"]
    (folder / "model.safetensors").write_bytes(encode_safetensors(seeded_tensors(name, shapes)))
    return folder


def picture(width, height, seed=0):
    """Broad waves under fine noise, so that both the place of a patch and the filter of a resize matter."""
    y, x = np.mgrid[:height, :width]
    waves = np.stack([(x * 500 // width + seed * 40) % 200, y * 200 // height, (x + 2 * y) % 200], axis=-1)
    return Image.fromarray((waves + 27 + 27 * noise(f"picture {seed}", waves.shape)).astype(np.uint8))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{b64encode(data).decode()}"


def asking(*contents):
    """A user's message of texts and pictures."""
    parts = [
        {"type": "text", "text": it} if isinstance(it, str) else {"type": "image", "image": it}
        for it in contents
    ]
    return {"role": "user", "content": parts}


TINY_CHATS = {
    "wide": lambda: [asking(picture(131, 47), "What is in the picture?")],
    "small and tall": lambda: [asking("Look: ", picture(5, 13), " and say what it is")],
    "turns": lambda: [
        asking(picture(64, 64), "and", picture(33, 201, 1), "Which is red?"),
        {"role": "assistant", "content": [{"type": "text", "text": "The first"}]},
        asking("Now", picture(640, 9, 2), "this is the last one"),
    ],
}
REAL_CHATS = {
    "wide": lambda: [asking(picture(701, 149), "What colours do you see in this picture? Name them all.")],
    "tall": lambda: [
        asking("Here is a strip. ", picture(37, 311, 1), " Describe it for me in one sentence.")
    ],
}
REAL_MODELS = {
    "smolvlm-256m": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "docling": "ibm-granite/granite-docling-258M",
}
