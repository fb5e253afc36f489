"""Reads what a model folder says about text: the tokenizer, the chat template, ends and defaults."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from cism_core.api.errors import ModelError
from cism_core.files import convert, read_json, read_text
from cism_core.host.heap import trim_heap
from cism_core.sources.folder import JINJA_FILES, TEXT_FILES, VOCABULARY_FILE, tokenizer_file
from cism_core.sources.wordpiece import wordpiece_tokenizer
from cism_core.text.encoders import AddedToken
from cism_core.text.tokenizer import Tokenizer

TextFiles = dict[str, Path]  # where each of `TEXT_FILES` is, or would be

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_THINKS = re.compile(r"<think>|\[THINK\]|enable_thinking")  # in a chat template


class ModelText(msgspec.Struct, frozen=True, kw_only=True):
    """All that says how a text becomes tokens, and how a reply is drawn and ended."""

    tokenizer: Tokenizer
    tokenizer_digest: str
    token_count: int  # ids from here up are padding in the embedding, with no text
    chat_template: str | None
    tool_template: str | None  # the one named `tool_use`
    bos_id: int | None
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # empty for a model that is decoded greedily
    # Whisper's: the tokens that it must not write, and the layer and number of the heads that follow the
    # sound.
    suppressed_ids: tuple[int, ...] = ()
    alignment_heads: tuple[tuple[int, int], ...] = ()


class _Speech(msgspec.Struct):
    suppress_tokens: tuple[int, ...] = ()
    alignment_heads: tuple[tuple[int, int], ...] = ()


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}


class _Ends(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class _Sampling(msgspec.Struct):
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None


def text_files_in(folder: Path) -> TextFiles:
    """The paths of the text files of a model that has them all in one folder."""
    present = [name for name in ("tokenizer.json", VOCABULARY_FILE) if (folder / name).exists()]
    return {name: folder / name for name in TEXT_FILES} | {"tokenizer.json": folder / tokenizer_file(present)}


def read_model_text(files: TextFiles, vocab_size: int, thinking_sampling: Mapping[str, float]) -> ModelText:
    """Reads the tokenizer and the other text files, and checks them against the embedding's size."""
    source = tokenizer_source(files)
    config = _tokenizer_config(files)
    named = {name: config[name] for name in _NAMED_TOKENS if config.get(name)}
    added = convert(config, _TokenizerConfig, "tokenizer_config.json").added_tokens_decoder
    tokenizer = Tokenizer(source, named, [added[n] for n in sorted(added)])
    trim_heap()  # parsing frees more memory than the tokenizer keeps
    # Gemma's tokenizer has an image token that its text models lack: a few such are harmless.
    token_count = min(tokenizer.token_count, vocab_size)
    if any(token not in tokenizer.special_ids for token in range(token_count, tokenizer.token_count)):
        raise ModelError(
            f"its tokenizer has {tokenizer.token_count:,} tokens and its embedding only "
            f"{vocab_size:,}; check that they belong together"
        )
    bos_id, eos_ids = _read_ends(files, tokenizer, token_count)
    template = read_chat_template(files)
    return ModelText(
        tokenizer=tokenizer,
        tokenizer_digest=hashlib.sha256(source + ascii(config).encode()).hexdigest(),
        token_count=token_count,
        chat_template=template,
        tool_template=read_chat_template(files, "tool_use"),
        bos_id=bos_id,
        eos_ids=eos_ids,
        sampling_defaults=_read_sampling_defaults(files, template, thinking_sampling),
    )


def with_speech_settings(text: ModelText, files: TextFiles, vocab_size: int) -> ModelText:
    """Adds what a model that transcribes needs. Older tokenizers lack its timestamps, which count too."""
    stated = _without_nulls(read_json(files["config.json"])) | _without_nulls(
        read_json(files["generation_config.json"])
    )
    speech = convert(stated, _Speech, "generation_config.json")
    return msgspec.structs.replace(
        text,
        token_count=vocab_size,
        suppressed_ids=speech.suppress_tokens,
        alignment_heads=speech.alignment_heads,
    )


def tokenizer_source(files: TextFiles) -> bytes:
    """The text of tokenizer.json, which may have to be made from a vocab.txt."""
    path = files["tokenizer.json"]
    if path.name != VOCABULARY_FILE:
        return read_text(path).encode()
    return wordpiece_tokenizer(path, _tokenizer_config(files), read_json(files["config.json"]))


def _tokenizer_config(files: TextFiles) -> dict[str, Any]:
    """Merges the tokenizer's two configs, with each named token as its text."""
    fields = read_json(files["special_tokens_map.json"]) | _without_nulls(
        read_json(files["tokenizer_config.json"])
    )
    for name in _NAMED_TOKENS:
        if token := fields.get(name):
            text = token.get("content") if isinstance(token, dict) else token
            fields[name] = convert(text, str, f"{name} of the tokenizer")
    return _without_nulls(fields)


def read_chat_template(files: TextFiles, name: str = "default") -> str | None:
    """The source of the chat template of that name, from the newest of the places that holds any."""
    sources = ((kind, read_text(files[path])) for path, kind in JINJA_FILES.items() if files[path].exists())
    if named := {kind: source for kind, source in sources if source.strip()}:
        return named.get(name)
    for filename in ("tokenizer_config.json", "chat_template.json"):
        if stated := convert(read_json(files[filename]), _TokenizerConfig, filename).chat_template:
            entries = [_NamedTemplate("default", stated)] if isinstance(stated, str) else stated
            return {entry.name: entry.template for entry in entries}.get(name) or None
    return None


def _read_ends(files: TextFiles, tokenizer: Tokenizer, token_count: int) -> tuple[int | None, frozenset[int]]:
    """The id that starts a text, and every id that any of the files says ends one."""
    starts = [tokenizer.named_id("bos_token")]
    ends = [tokenizer.named_id("eos_token")]
    config = read_json(files["config.json"])
    sections = {  # a section for images or sound has another vocabulary
        "generation_config.json": read_json(files["generation_config.json"]),
        "config.json": config,
        "text_config in config.json": config.get("text_config") or {},
    }
    for place, section in sections.items():
        stated = convert(section, _Ends, place)
        starts.append(stated.bos_token_id)
        ends += stated.eos_token_id if isinstance(stated.eos_token_id, list) else [stated.eos_token_id]

    def known(ids: list[int | None]) -> list[int]:
        return [token for token in ids if token is not None and 0 <= token < token_count]

    return next(iter(known(starts)), None), frozenset(known(ends))


def _read_sampling_defaults(
    files: TextFiles, template: str | None, thinking_sampling: Mapping[str, float]
) -> dict[str, Any]:
    """The fields of `SamplingParams` that the model sets, if it asks for sampling.

    A reasoning model gets `thinking_sampling` if it has no generation config, or only the one that
    `save_pretrained` derives from config.json.
    """
    fields = read_json(files["generation_config.json"])
    is_silent = not fields or (fields.get("_from_model_config") and fields.get("do_sample") is None)
    if is_silent and _THINKS.search(template or ""):
        return dict(thinking_sampling)
    if not fields.get("do_sample"):
        return {}
    return _without_nulls(
        msgspec.structs.asdict(convert(_without_nulls(fields), _Sampling, "generation_config.json"))
    )


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
