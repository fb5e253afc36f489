"""A tiny model whose tokenizer has other families' marks."""

import json

from tests import tiny

SPARE_TOKENS = 7  # rows of a tiny model's embedding that its tokenizer leaves unused


def build(folder, special, model="llama"):
    """The model, with these special tokens. To its tokenizer, any other mark is plain text."""
    assert len(special) <= SPARE_TOKENS
    path = tiny.build(model, folder) / "tokenizer.json"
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
