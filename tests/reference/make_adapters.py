"""Trains the named adapters, or all, and writes what their merged models predict.

Needs torch, transformers and peft, and imports nothing of CISM's.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.reference import adapters
from tests.reference.make import load_model, logprobs, write

_STEPS = 4


def open_base(folder, size):
    model = load_model(folder)
    if size:
        model.resize_token_embeddings(size)
    return model


def train(model, tokens, rate):
    optimiser = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], rate)
    ids = torch.tensor([tokens[48:72]])
    for _ in range(_STEPS):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()


def save_small(model, folder):
    """As PEFT saves it, but in fp16, without the model card, and with no path of this machine."""
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    weights = folder / "adapter_model.safetensors"
    save_file({name: values.half() for name, values in load_file(weights).items()}, weights)
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    (folder / "adapter_config.json").write_text(json.dumps(config) + "\n")


def save_new_tokenizer(base, folder):
    """Gives its size. All the adapters that have one share its largest file."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<new8>", "additional_special_tokens": adapters.NEW_TOKENS})
    tokenizer.chat_template = adapters.NEW_TEMPLATE
    tokenizer.save_pretrained(folder)
    (adapters.FOLDER / "tokenizer.json").write_text(
        json.dumps(json.loads((folder / "tokenizer.json").read_text()))
    )
    (folder / "tokenizer.json").unlink()
    return len(tokenizer)


def make(name, root):
    torch.manual_seed(0)
    case, base, folder = adapters.CASES[name], adapters.build_base(name, root / name), adapters.FOLDER / name
    size = save_new_tokenizer(base, folder) if case.resized else None
    tokens = (
        [*adapters.TOKENS[:60], *range(size - 4, size), *adapters.TOKENS[64:]] if size else adapters.TOKENS
    )
    settings = {"r": 3, "lora_alpha": 7, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | case.lora
    model = get_peft_model(open_base(base, size), LoraConfig(**settings))
    train(model, tokens, 0.02)
    save_small(model, folder)
    merged = PeftModel.from_pretrained(open_base(base, size), folder).merge_and_unload().eval()
    with torch.no_grad():
        return {"tokens": tokens, "logprobs": logprobs(merged, tokens)}


def main(names):
    with tempfile.TemporaryDirectory() as root:
        write("adapters", {name: make(name, Path(root)) for name in names or adapters.CASES})


if __name__ == "__main__":
    main(sys.argv[1:])
