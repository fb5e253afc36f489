"""Writes the reference values. Needs torch and transformers, and imports nothing of CISM's.

Given the names of tiny models, it writes only theirs.
"""

import json
import sys
import tempfile
from pathlib import Path

import jinja2
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests import reference, tiny
from tests.reference import fwkv

# Either side of the first block's end and of each tiny model's window, then far along.
POSITIONS = (0, 1, 15, 16, 36, 37, 44, 45, 63, 64, 69, 70, 119, 500, 1001, 1029, 1099)
REAL_LENGTHS = {"smollm2": 1030, "granite": 120, "gpt2": 120}


def load_model(source):
    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if report["missing_keys"] or (isinstance(source, Path) and report["unexpected_keys"]):
        raise SystemExit(f"{source} does not load cleanly: {report}")
    return model


def logprobs(model, tokens):
    return pick_logprobs(model(torch.tensor([tokens]), use_cache=False).logits[0])


def fwkv_logprobs(folder, tokens):
    config = json.loads((folder / "config.json").read_text())
    return pick_logprobs(torch.tensor(fwkv.logits(config, load_file(folder / "model.safetensors"), tokens)))


def pick_logprobs(rows):
    """Rows of [position, token, logprob]: the two likeliest tokens, and an arbitrary one."""
    values = []
    for position in (position for position in POSITIONS if position < len(rows)):
        row = rows[position].double().log_softmax(-1)
        for token in (*row.topk(2).indices.tolist(), position % 500):
            values.append([position, token, round(row[token].item(), 5)])
    return values


def saved_config(model, folder):
    AutoConfig.from_pretrained(model.name_or_path).save_pretrained(folder)  # with any wrapper that it has
    return json.loads((folder / "config.json").read_text())


def text_values(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    encoded = [tokenizer.encode(text) for text in reference.TEXTS]
    chats = {}
    for name, chat in reference.CHATS.items():
        # A template that knows no tools gets CISM's own prompt, which transformers does not have.
        if not tokenizer.chat_template or ("tools" in chat and "tool_calls" not in tokenizer.chat_template):
            continue
        try:
            chats[name] = tokenizer.apply_chat_template(
                chat["messages"], tools=chat.get("tools"), add_generation_prompt=True, return_dict=False
            )
        except jinja2.TemplateError as error:
            chats[name] = str(error)
    decoded = [tokenizer.decode(ids, skip_special_tokens=True) for ids in encoded]
    return {"encoded": encoded, "decoded": decoded, "chats": chats}


def real_values(source, length):
    model, tokenizer = load_model(source), AutoTokenizer.from_pretrained(source)
    prose = " ".join((reference.FOLDER.parents[1] / "LICENSE").read_text().split())
    tokens = tokenizer.encode(prose[:6000])[:length]
    prompt = torch.tensor([tokenizer.encode(reference.GREEDY_PROMPT)])
    output = model.generate(prompt, max_new_tokens=reference.GREEDY_TOKENS, do_sample=False)
    greedy = tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)
    return {"tokens": tokens, "logprobs": logprobs(model, tokens), "greedy": greedy}


def write(name, values):
    """Replaces these entries of a file, and keeps the others."""
    values = reference.load(name) | values
    lines = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in values.items())
    (reference.FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


@torch.no_grad()
def main(names):
    with tempfile.TemporaryDirectory() as root:
        folders = {name: tiny.build(name, Path(root) / name) for name in names or tiny.TINY_MODELS}
        if folder := folders.pop("fwkv", None):
            write("tiny", {"fwkv": fwkv_logprobs(folder, reference.tiny_tokens())})
        models = {name: load_model(folder) for name, folder in folders.items()}
        write("tiny", {name: logprobs(model, reference.tiny_tokens()) for name, model in models.items()})
        write("configs", {name: saved_config(model, Path(root) / "saved") for name, model in models.items()})
        if names:
            return
        sources = {name: folders[name] for name in reference.TINY_TOKENIZERS} | reference.REAL_MODELS
        write("text", {name: text_values(source) for name, source in sources.items()})
    write(
        "real",
        {name: real_values(source, REAL_LENGTHS[name]) for name, source in reference.REAL_MODELS.items()},
    )


if __name__ == "__main__":
    main(sys.argv[1:])
