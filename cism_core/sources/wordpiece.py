"""Makes the tokenizer.json that transformers would of a BERT's vocab.txt."""

import json
from pathlib import Path
from typing import Any

import msgspec

from cism_core.api.errors import ModelError
from cism_core.files import convert, read_json, read_text
from cism_core.sources.folder import ADDED_TOKENS_FILE, WRITE_A_TOKENIZER

# Others that keep a vocab.txt, such as BertJapaneseTokenizer, split words in ways of their own.
_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")


class _Settings(msgspec.Struct):
    tokenizer_class: str | None = None
    do_lower_case: bool = True
    tokenize_chinese_chars: bool = True
    strip_accents: bool | None = None
    unk_token: str = "[UNK]"
    cls_token: str = "[CLS]"
    sep_token: str = "[SEP]"
    pad_token: str = "[PAD]"
    mask_token: str = "[MASK]"
    added_tokens_decoder: dict[str, Any] = {}


def wordpiece_tokenizer(path: Path, stated: dict[str, Any], config: dict[str, Any]) -> bytes:
    """Converts the vocab.txt at `path`. `stated` is the tokenizer's config, and `config` is the model's."""
    settings = convert(stated, _Settings, "tokenizer_config.json")
    usual = _CLASSES[0] if config.get("model_type") in ("bert", "distilbert") else None
    kind = settings.tokenizer_class or config.get("tokenizer_class") or usual
    if str(kind).removesuffix("Fast") not in _CLASSES:
        raise ModelError(f"its {path.name} is for {kind or 'no BERT'}, and {WRITE_A_TOKENIZER}")
    words = {word: n for n, word in enumerate(read_text(path).removesuffix("\n").split("\n"))}
    first, last = settings.cls_token, settings.sep_token
    if missing := {settings.unk_token, first, last} - words.keys():
        raise ModelError(f"{path.name} lacks the token {min(missing)}; download it again")

    special = {settings.unk_token, first, last, settings.pad_token, settings.mask_token}
    added = {token: words[token] for token in special & words.keys()}
    if not settings.added_tokens_decoder:  # newer configs have that in place of the file
        added |= convert(read_json(path.with_name(ADDED_TOKENS_FILE)), dict[str, int], ADDED_TOKENS_FILE)
    single = [_piece("SpecialToken", first, 0), _piece("Sequence", "A", 0), _piece("SpecialToken", last, 0)]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": added[token], "content": token, "special": token in special}
            | {"normalized": token not in special, "single_word": False, "lstrip": False, "rstrip": False}
            for token in sorted(added, key=added.__getitem__)
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.tokenize_chinese_chars,
            "strip_accents": settings.strip_accents,
            "lowercase": settings.do_lower_case,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, _piece("Sequence", "B", 1), _piece("SpecialToken", last, 1)],
            "special_tokens": {
                token: {"id": token, "ids": [words[token]], "tokens": [token]} for token in (first, last)
            },
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": settings.unk_token,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": words,
        },
    }
    return json.dumps(tokenizer).encode()


def _piece(kind: str, name: str, type_id: int) -> dict[str, Any]:
    return {kind: {"id": name, "type_id": type_id}}
