"""Tiny models whose tokenizers have the marks for filling in a middle."""

import json

from tests import tiny

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>")


def build(name, folder, marks=QWEN, special=False):
    """The marks take the embedding's spare rows."""
    path = tiny.build(name, folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    last = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [
        last | {"id": token, "content": mark, "special": special}
        for token, mark in enumerate(marks, last["id"] + 1)
    ]
    tiny.write_json(path, tokenizer)
    return folder
