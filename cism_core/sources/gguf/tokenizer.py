"""From a GGUF file's vocabulary to the text files of its original."""

import base64
import json
from typing import Annotated, Any, NamedTuple

import msgspec
from gguf import TokenType

from cism_core.api.errors import ModelError
from cism_core.files import convert
from cism_core.sources.folder import VOCABULARY_FILE

_Json = dict[str, Any]
_SPACE = "▁"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Rule(NamedTuple):
    """How byte-level BPE splits a text before it merges. The file only names it."""

    pattern: str | None = None  # None is GPT-2's
    single_digits: bool = False
    composes: bool = False  # to NFC
    whole_words: bool = False  # a word that is a token is taken as it is
    adds_bos: bool = False  # unless the file says


_UP_TO_THREE = r"\p{N}{1,3}"
_RULES = {
    **dict.fromkeys(("gpt-2", "roberta-bpe", "granite-docling", "jina-v2-code"), _Rule()),
    "modern-bert": _Rule(composes=True),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Rule(single_digits=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Rule(_words(_UP_TO_THREE))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        _Rule(_words(_UP_TO_THREE), whole_words=True, adds_bos=True),
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Rule(_words(r"\p{N}"), composes=True)),
    "qwen35": _Rule(_words(r"\p{N}", r"\p{L}\p{M}"), composes=True),
    **dict.fromkeys(("tekken", "pixtral"), _Rule(_cased_words(r"\p{N}"), whole_words=True, adds_bos=True)),
    "gpt-4o": _Rule(_cased_words(_UP_TO_THREE, f"{_ENDINGS}?")),
}
# A file names one end of its original's several. llama.cpp knows the others by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<eos>", "<end_of_turn>", "<turn|>"),
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class _Vocabulary(msgspec.Struct):
    """The keys under `tokenizer.ggml`, with underscores for dots."""

    model: str
    tokens: Annotated[list[str], msgspec.Meta(min_length=1)]
    token_type: list[int]
    pre: str = "default"
    scores: list[float] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_space_prefix: bool = True
    precompiled_charsmap: list[Annotated[int, msgspec.Meta(ge=-128, le=255)]] = []
    normalizer_nfc: bool | None = None
    normalizer_lowercase: bool = True
    normalizer_strip_accents: bool | None = None

    @property
    def ids(self) -> dict[str, int]:
        return {token: number for number, token in reversed(list(enumerate(self.tokens)))}


def text_files_of(fields: _Json) -> dict[str, str]:
    """The contents of the tokenizer's files and of the generation config, by name."""
    prefix = "tokenizer.ggml."
    own = {
        key.removeprefix(prefix).replace(".", "_"): it for key, it in fields.items() if key.startswith(prefix)
    }
    vocabulary = convert(own, _Vocabulary, "its tokenizer")
    tokens, types = vocabulary.tokens, vocabulary.token_type
    needs_scores = vocabulary.model in ("llama", "t5")
    if len(types) != len(tokens) or (needs_scores and len(vocabulary.scores) != len(tokens)):
        raise ModelError("its tokenizer has more or fewer types or scores than tokens; download it again")
    while len(tokens) > 1 and types[-1] == TokenType.UNUSED:  # the embedding's padding
        del tokens[-1], types[-1]
    known = {
        key.removesuffix("_token_id"): value
        for key, value in own.items()
        if key.endswith("_token_id") and isinstance(value, int) and 0 <= value < len(tokens)
    }
    named = {f"{ours}_token": tokens[known[theirs]] for ours, theirs in _ROLES.items() if theirs in known}
    ends = {known[role] for role in ("eos", "eot", "eom") if role in known}
    ends |= {n for n, token in enumerate(tokens) if token in _ENDS}
    for end in ends:  # llama.cpp too mends the files in which an end is plain text
        types[end] = TokenType.CONTROL
    sampling = {
        ours: round(value, 6)  # the file has single precision
        for theirs, ours in _SAMPLING.items()
        if isinstance(value := fields.get(f"general.sampling.{theirs}"), int | float)
    }
    templates = [
        {"name": name, "template": fields[key]}
        for name, key in (
            ("default", "tokenizer.chat_template"),
            ("tool_use", "tokenizer.chat_template.tool_use"),
        )
        if key in fields
    ]
    config: _Json = named | {"chat_template": templates or None}
    generation = {
        "eos_token_id": sorted(ends),
        "do_sample": bool(sampling) or None,
        "_from_model_config": True,
    }
    files = {"generation_config.json": json.dumps(generation | sampling)}
    if vocabulary.model == "bert":
        words = (
            token if kind == TokenType.CONTROL else token[1:] if token.startswith(_SPACE) else f"##{token}"
            for token, kind in zip(tokens, types, strict=True)
        )
        files[VOCABULARY_FILE] = "\n".join(words)
        config |= {
            "tokenizer_class": "BertTokenizer",
            "cls_token": named.get("bos_token"),
            "do_lower_case": vocabulary.normalizer_lowercase,
            "strip_accents": vocabulary.normalizer_strip_accents,
        }
    else:
        files["tokenizer.json"] = json.dumps(_tokenizer(vocabulary, named, fields["general.architecture"]))
    return files | {"tokenizer_config.json": json.dumps(config)}


def _tokenizer(vocabulary: _Vocabulary, named: dict[str, str], architecture: str) -> _Json:
    if vocabulary.model == "gpt2":
        if vocabulary.pre not in _RULES:
            raise ModelError(
                f"its tokenizer splits text by the rule {vocabulary.pre[:80]!r}, which CISM does not know; "
                f"it knows {', '.join(sorted(_RULES))}"
            )
        steps, adds_bos = _byte_level(vocabulary, _RULES[vocabulary.pre]), _RULES[vocabulary.pre].adds_bos
    elif vocabulary.model in ("llama", "gemma4"):
        steps, adds_bos = _sentencepiece(vocabulary, named), True
    elif vocabulary.model == "t5":
        steps, adds_bos = _unigram(vocabulary), True
    else:
        raise ModelError(f"its tokenizer is of the kind {vocabulary.model[:80]!r}, which CISM does not know")

    is_encoder = "bert" in architecture
    adds_bos = adds_bos or is_encoder if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    adds_eos = is_encoder if vocabulary.add_eos_token is None else vocabulary.add_eos_token
    before = [named["bos_token"]] if adds_bos and "bos_token" in named else []
    after = [named["eos_token"]] if adds_eos and "eos_token" in named else []
    between = after * (2 if architecture == "bert" else 1)  # which is then a RoBERTa
    strips = architecture == "phi3" and vocabulary.model == "llama"
    kinds = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    added = [
        {"id": number, "content": token, "special": kind != TokenType.USER_DEFINED}
        | {"rstrip": strips and token.startswith("<|") and token != "<|endoftext|>"}
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        for number, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.token_type, strict=True))
        if kind in kinds and token
    ]

    def template(*pieces: list[str] | str) -> list[_Json]:
        return [
            {"Sequence" if isinstance(piece, str) else "SpecialToken": {"id": name, "type_id": 0}}
            for piece in pieces
            for name in piece
        ]

    ids = vocabulary.ids
    framing = {
        "type": "TemplateProcessing",
        "single": template(before, "A", after),
        "pair": template(before, "A", between, "B", after),
        "special_tokens": {it: {"id": it, "ids": [ids[it]], "tokens": [it]} for it in before + after},
    }
    return {"version": "1.0", "added_tokens": added, "post_processor": framing, **steps}


def _byte_level(vocabulary: _Vocabulary, rule: _Rule) -> _Json:
    bytes_step = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": not rule.pattern,
    }
    splitting: list[_Json] = [{"type": "Digits", "individual_digits": True}] if rule.single_digits else []
    if rule.pattern:
        splitting += [
            {"type": "Split", "pattern": {"Regex": rule.pattern}, "behavior": "Isolated", "invert": False}
        ]
    composes = rule.composes if vocabulary.normalizer_nfc is None else vocabulary.normalizer_nfc
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splitting, bytes_step]}
        if splitting
        else bytes_step,
        "decoder": bytes_step,
        "model": {
            "type": "BPE",
            "vocab": vocabulary.ids,
            "merges": _merges(vocabulary),
            "ignore_merges": rule.whole_words,
        },
    }


def _sentencepiece(vocabulary: _Vocabulary, named: dict[str, str]) -> _Json:
    spaces: list[_Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[_Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if vocabulary.add_space_prefix:
        spaces.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {
        "type": "BPE",
        "vocab": vocabulary.ids,
        "merges": _merges(vocabulary) or _merges_by_score(vocabulary),
    }
    return {
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"byte_fallback": True, "fuse_unk": True, "unk_token": named.get("unk_token")},
    }


def _unigram(vocabulary: _Vocabulary) -> _Json:
    normalizers: list[_Json] = []
    if table := bytes(value & 0xFF for value in vocabulary.precompiled_charsmap):
        normalizers += [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}]
    scheme = "always" if vocabulary.add_space_prefix else "never"
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": True}
    types = vocabulary.token_type
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        # XLM-RoBERTa's always joins runs of spaces, though the converter may record that it does not.
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "decoder": spaces,
        "model": {
            "type": "Unigram",
            "vocab": list(zip(vocabulary.tokens, vocabulary.scores, strict=False)),
            "unk_id": types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else None,
        },
    }


def _merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """The file's own. It lists each as two pieces with a space between."""
    pairs = [
        (merge[0] + rest[0], rest[2])
        for merge in vocabulary.merges
        if merge
        for rest in [merge[1:].partition(" ")]
    ]
    ids = vocabulary.ids
    for left, right in pairs:
        if not (left in ids and right in ids and left + right in ids):
            raise ModelError(f"its tokenizer merges {left[:40]!r} and {right[:40]!r}, but lacks such tokens")
    return pairs


def _merges_by_score(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece with the highest score."""
    tokens, types = vocabulary.tokens, vocabulary.token_type
    plain = [n for n, kind in enumerate(types) if kind == TokenType.NORMAL]
    pieces = {tokens[n] for n in plain}
    return [
        (tokens[n][:cut], tokens[n][cut:])
        for n in sorted(plain, key=lambda n: -vocabulary.scores[n] if vocabulary.scores else n)
        for cut in range(1, len(tokens[n]))
        if tokens[n][:cut] in pieces and tokens[n][cut:] in pieces
    ]
