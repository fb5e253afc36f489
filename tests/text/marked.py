"""A tiny model whose tokenizer has other families' marks."""

import json

from tests import tiny


def build(folder, special, model="llama"):
    """The model, with these special tokens. To its tokenizer, any other mark is plain text."""
    path = tiny.build(model, folder, vocab_size=640) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    last = tokenizer["added_tokens"][-1]
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    for number, mark in enumerate([mark for mark in special if mark not in added], last["id"] + 1):
        added[mark] = last | {"id": number, "content": mark}
    tokenizer["added_tokens"] = [
        token | {"special": token["special"] or mark in special} for mark, token in added.items()
    ]
    path.write_text(json.dumps(tokenizer))
    return folder
