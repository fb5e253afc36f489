"""Writes a checkpoint of seeded noise, run as a script in the peer's environment.

Its arguments are a config and a new folder. transformers gives the tensors' names and shapes, and a
stand-in tokenizer fills the vocabulary, so that CISM and the peer's converter both read the folder.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from transformers.core_model_loading import revert_weight_conversion  # type: ignore[import-not-found]

STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the converter takes only tokenizers that it knows
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
PIECE_VALUES = 1 << 20  # held in memory at once
MUFFLED = 1 / 16  # the scale of a token's row, if the token must not be sampled

Json = dict[str, Any]


def stand_in_file(name: str) -> Json:
    return dict(json.loads(Path(hf_hub_download(STAND_IN, name)).read_text(encoding="utf-8")))


def with_byte_fallback(byte_level: Json) -> Json:
    """The ASCII part of a byte-level tokenizer in SentencePiece's form, which Gemma's converter demands."""
    decoder: Any = decoders.ByteLevel()
    texts = {token: decoder.decode([token]) for token in byte_level["model"]["vocab"]}
    pieces = {token: text.replace(" ", "▁") for token, text in texts.items() if text.isascii()}
    tokens = [*pieces.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
    pairs = (merge.split(" ") for merge in byte_level["model"]["merges"])
    merges = [(pieces[left], pieces[right]) for left, right in pairs if left + right in pieces]
    tokenizer: Any = Tokenizer(BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return dict(json.loads(tokenizer.to_str()), added_tokens=byte_level["added_tokens"])


def write_tokenizer(config: Json, folder: Path) -> Any:
    """Writes the stand-in, with made-up words up to the size of the model's vocabulary."""
    definition, settings = stand_in_file("tokenizer.json"), stand_in_file("tokenizer_config.json")
    if config["model_type"].startswith("gemma"):
        definition = with_byte_fallback(definition)
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"word{token}": token for token in range(len(vocabulary), config["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    kept = {name: settings[name] for name in (*SPECIAL_TOKENS, "chat_template")}
    kept["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(kept))
    return transformers.AutoTokenizer.from_pretrained(folder)


def token_scales(tokenizer: Any) -> NDArray[np.float32]:
    """Keeps the model from writing special tokens and broken characters, which can end a reply early."""
    backend = tokenizer.backend_tokenizer
    texts = (backend.decode([token]) for token in range(len(tokenizer)))
    return np.array([1 if text and "\ufffd" not in text else MUFFLED for text in texts], np.float32)


def tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """The tensors that transformers would save for the folder's config."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, tensors).items()}


def bfloat16(values: NDArray[np.float32]) -> bytes:
    return (values.view(np.uint32) >> 16).astype("<u2").tobytes()


def write_weights(shapes: dict[str, tuple[int, ...]], scales: NDArray[np.float32], path: Path) -> None:
    """Matrices are normal, and keep their input's size. Biases are zero, and other vectors one."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    draws = random.standard_normal(1 << 16, np.float32)  # looking one up costs far less than drawing one
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            if len(shape) < 2:
                file.write(bfloat16(np.full(shape or 1, 0 if name.endswith("bias") else 1, np.float32)))
                continue
            rows, width = math.prod(shape[:-1]), shape[-1]
            scaled, step = draws / np.float32(math.sqrt(width)), PIECE_VALUES // width
            for first in range(0, rows, step):
                picks = random.integers(len(draws), size=(min(step, rows - first), width), dtype=np.uint16)
                values = scaled.take(picks)
                if shape[0] == len(scales):
                    values *= scales[first : first + step, None]
                file.write(bfloat16(values))


def main() -> None:
    source, folder = map(Path, sys.argv[1:])
    config = json.loads(source.read_text())
    tokenizer = write_tokenizer(config, folder)
    config["bos_token_id"] = tokenizer.bos_token_id
    config["eos_token_id"] = config["pad_token_id"] = tokenizer.eos_token_id
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}, indent=2))
    shapes = tensor_shapes(folder)
    print(f"{source.stem}: writing {sum(map(math.prod, shapes.values())):,} random weights")
    write_weights(shapes, token_scales(tokenizer), folder / "model.safetensors")


if __name__ == "__main__":
    main()
