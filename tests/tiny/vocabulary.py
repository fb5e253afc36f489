"""Two small tokenizers, written out directly so that they are the same on every machine."""

WORDS = (
    "the and of to a in is it you that for are with what hello world user assistant system name "
    "arguments parameters type function object string true false null red blue roses city weather"
)
FRAGMENTS = ['{"', '":', '",', '"}', ' "', "\n\n", "  ", "é", "日"]
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def _added(vocabulary):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": len(vocabulary) + index, "content": content, "special": content in SPECIAL, **flags}
        for index, content in enumerate(SPECIAL + TAGS)
    ]


def _tokenizer(alphabet, spell, *, adds_bos, byte_fallback, **steps):
    """Each word is built up from the left, a merge a character."""
    vocabulary, merges = {piece: index for index, piece in enumerate(alphabet)}, []
    for word in map(spell, [*(" " + word for word in WORDS.split()), *WORDS.split(), *FRAGMENTS]):
        for end in range(2, len(word) + 1):
            if word[:end] not in vocabulary and {word[: end - 1], word[end - 1]} <= vocabulary.keys():
                vocabulary[word[:end]] = len(vocabulary)
                merges.append([word[: end - 1], word[end - 1]])
    sequence = {"Sequence": {"id": "A", "type_id": 0}}
    bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence],
        "pair": [sequence, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [len(vocabulary)], "tokens": ["<s>"]}},
    }
    return {
        "version": "1.0",
        "added_tokens": _added(vocabulary),
        "normalizer": None,
        "post_processor": bos if adds_bos else None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": byte_fallback},
        **steps,
    }


def byte_level(adds_bos=False):
    """Token n is byte n, for n below 256."""
    spare = iter(range(256, 512))
    alphabet = [chr(n if chr(n).isprintable() and n != 32 else next(spare)) for n in range(256)]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return _tokenizer(
        alphabet,
        lambda word: "".join(alphabet[byte] for byte in word.encode()),
        adds_bos=adds_bos,
        byte_fallback=False,
        pre_tokenizer=step,
        decoder=step,
    )


def sentencepiece():
    """Token n is byte n here too, but the encoder uses those only for characters that it lacks."""
    alphabet = [*(f"<0x{n:02X}>" for n in range(256)), "▁", "é", *map(chr, range(33, 127))]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return _tokenizer(
        alphabet,
        lambda word: word.replace(" ", "▁"),
        adds_bos=True,
        byte_fallback=True,
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        decoder={"type": "Sequence", "decoders": decoders},
    )


def framed(tokenizer, single, pair):
    """The tokenizer with templates like "[CLS] A [SEP] B:1", where a number is a token type."""
    ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}

    def template(text):
        parts = [(*part.split(":"), 0)[:2] for part in text.split()]
        return [
            {"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": int(kind)}}
            for name, kind in parts
        ]

    special = {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in ids.items()}
    processor = {"single": template(single), "pair": template(pair), "special_tokens": special}
    return tokenizer | {"post_processor": {"type": "TemplateProcessing", **processor}}


def _with_specials_first(specials, **parts):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": content, "special": True, **flags} for n, content in enumerate(specials)]
    return {"version": "1.0", "added_tokens": added, **parts}


def wordpiece():
    specials, letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], list(map(chr, range(33, 127)))
    pieces = dict.fromkeys([*specials, *letters, *("##" + letter for letter in letters), *WORDS.split()])
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    tokenizer = _with_specials_first(
        specials,
        normalizer={"type": "BertNormalizer", **cleaning},
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        model={"type": "WordPiece", "vocab": {piece: n for n, piece in enumerate(pieces)}, **model},
    )
    return framed(tokenizer, "[CLS] A [SEP]", "[CLS] A [SEP] B:1 [SEP]:1")


def unigram():
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*specials, "▁", *map(chr, range(33, 127)), *("▁" + word for word in WORDS.split())]
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {
        "type": "Unigram",
        "unk_id": 3,
        "vocab": [[piece, -1 - n / 100] for n, piece in enumerate(pieces)],
    }
    tokenizer = _with_specials_first(
        specials, normalizer=None, pre_tokenizer=space, decoder=space, model=model
    )
    return framed(tokenizer, "<s> A </s>", "<s> A </s> </s> B </s>")
