"""Text to token ids and back, for byte-level BPE and for SentencePiece with byte fallback."""

import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np
import tokenizers
from tokenizers import normalizers

from cism_core.api.errors import ModelError
from cism_core.text.formats import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from cism_core.text.markers import BREAK, keep_breaks

# Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SLICE = 1 << 16  # items handled at a time by calls that hold the GIL


class AddedToken(msgspec.Struct, frozen=True):
    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Decoder(msgspec.Struct):
    type: str
    decoders: list["_Decoder"] = []
    start: int = 0  # of a Strip: how many leading spaces go
    prepend_scheme: str = "always"  # of a Metaspace


class _Outline(msgspec.Struct):
    """The parts of tokenizer.json that the library does not show before it compiles."""

    added_tokens: list[AddedToken] = []
    decoder: _Decoder | None = None


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, source: str, named: Mapping[str, str], added: Sequence[AddedToken] = ()) -> None:
        """`source` is tokenizer.json. `named` maps roles such as "bos_token" to their text."""
        try:
            outline = msgspec.json.decode(source, type=_Outline)
            self._compiled = _compile(source, [*outline.added_tokens, *added], named.values())
        except (ValueError, RecursionError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(f"tokenizer.json is not valid ({reason}); download it again") from None

        steps = [outline.decoder, *outline.decoder.decoders] if outline.decoder else []
        kinds = {step.type for step in steps} - {"Sequence"}
        self._byte_level = kinds == {"ByteLevel"}
        if not self._byte_level and not (
            kinds and kinds <= {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"}
        ):
            raise ModelError(
                f"tokenizer.json decodes with {sorted(kinds)}; CISM reads byte-level BPE and SentencePiece"
            )
        # SentencePiece puts a space before a text, and takes it off again.
        self.strips_first_space = any(
            step.start
            if step.type == "Strip"
            else step.type == "Metaspace" and step.prepend_scheme != "never"
            for step in steps
        )

        tokens = self._compiled.added_tokens
        self.named = dict(named)
        self.token_count = max(self._compiled.get_vocab_size(), max(tokens, default=0) + 1)
        self.added_ids = {token.content: index for index, token in tokens.items()}
        self.special_ids = frozenset(index for index, token in tokens.items() if token.special)
        self._added = {index: token.content for index, token in tokens.items()}
        # Replies are parsed as text, so their tags must show even where a model calls them special.
        tags = {self.added_ids.get(tag) for tag in (CALL_OPEN, CALL_CLOSE, THINK_OPEN, THINK_CLOSE)}
        self._hidden_ids = self.special_ids - tags
        framed = self._compiled.encode("a", add_special_tokens=True).ids
        self._bos = framed[:1] if framed != self.encode_marked("a") and framed[0] in self.special_ids else []

    def named_id(self, role: str) -> int | None:
        return self.added_ids.get(self.named.get(role, ""))

    def encode(self, text: str) -> list[int]:
        """A raw prompt: markers in it are control tokens. It gets BOS if the model wants one, once."""
        ids = self.encode_marked(keep_breaks(text))
        if ids[:1] != self._bos:
            ids[:0] = self._bos
        return ids

    def encode_marked(self, text: str) -> list[int]:
        """Text in which `Markers.disarm` has hidden the markers that are to stay text."""
        if not text.isascii():
            slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
            text = "".join(_SURROGATE.sub("\ufffd", part) for part in slices)
        encoding = self._compiled.encode(text, add_special_tokens=False)
        if len(encoding) <= _SLICE:
            return encoding.ids
        values = np.from_dlpack(encoding.ids_dlpack)
        ids: list[int] = []
        for start in range(0, len(values), _SLICE):
            ids += values[start : start + _SLICE].tolist()
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Text from the middle of a reply: no BOS, no added space, and no special tokens."""
        lead = "\x02" if self.strips_first_space else ""  # takes the space, and merges with nothing
        skipped, ids = (
            self._compiled.encode(part, add_special_tokens=False, encode_special_tokens=True).ids
            for part in (lead, lead + keep_breaks(text))
        )
        return ids[len(skipped) :]

    def token_bytes(self, token: int) -> bytes:
        """A special token gives its name, and an id with no token gives nothing."""
        piece = self._added.get(token) or self._compiled.id_to_token(token) or ""
        if self._byte_level:
            if token in self._added:
                return piece.encode()
            try:
                return piece.translate(_TO_LATIN1).encode("latin-1")
            except UnicodeEncodeError:  # a word put into the vocabulary as plain text
                return piece.encode()
        if _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def visible_bytes(self, token: int) -> bytes:
        """What the token adds to a reply."""
        return b"" if token in self._hidden_ids else self.token_bytes(token)

    def decode(self, ids: Iterable[int], keep_special: bool = False) -> str:
        bytes_of = self.token_bytes if keep_special else self.visible_bytes
        text = b"".join([bytes_of(token) for token in ids]).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_first_space else text


def _compile(source: str, added: Sequence[AddedToken], named: Iterable[str]) -> tokenizers.CompiledTokenizer:
    tokenizers.set_max_threads(1)  # the other cores are the engine's
    tokenizer = tokenizers.Tokenizer.from_str(source)
    tokenizer.truncation = tokenizer.padding = None  # fine-tunes often keep these from training

    tokens = {token.content: token for token in added}
    for content in named:
        tokens[content] = msgspec.structs.replace(tokens.get(content, AddedToken(content)), special=True)
    for token in tokens.values():
        # A marker that was looked for after normalising could not be hidden by a BREAK.
        marker = token.special or token.content.startswith(("<", "["))
        options = msgspec.structs.asdict(token)
        options["normalized"] = token.normalized and not marker
        tokenizer.add_tokens([tokenizers.AddedToken(**options)])
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
    return tokenizer.compile()
