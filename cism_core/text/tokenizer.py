"""Text to token ids and back, for byte-level BPE, SentencePiece and WordPiece."""

import codecs
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import islice

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError, PromptError, check_cancel
from cism_core.host.fork import held_across_fork
from cism_core.text.cuts import PIECE_LENGTH, Cutter
from cism_core.text.encoders import MAX_PIECE_BYTES, AddedToken, Encoder
from cism_core.text.formats import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from cism_core.text.markers import Markers, keep_breaks

# Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Docling's markup is made of special tokens. They are its text, unlike those that frame turns and pictures.
_DOCTAGS = "<doctag>"
_DOCTAG = re.compile(r"<(?!\||row_\d|image>|global-img>|fake_token_around_image>|end_of_utterance>)")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SLICE = 1 << 16  # items handled at a time by calls that hold the GIL
# Characters before a piece that are read with it, so that it is not taken for a text's start.
_LEAD_LENGTH = 256
_KNOWN_TOKENS = 1 << 14  # whose bytes are kept, since replies use the same few again and again
_LARGE_PIECE_BYTES = 1 << 17
_HUGE_PIECE_BYTES = 1 << 19  # an encoder never frees its scratch memory, so such a piece gets one of its own

# Large pieces take turns, since each needs up to hundreds of times its size in memory.
_large_piece_lock = held_across_fork(threading.Lock(), "model")


class _DecodingStep(msgspec.Struct):
    type: str
    decoders: list["_DecodingStep"] = []
    start: int = 0  # of a Strip: how many leading spaces go
    prepend_scheme: str = "always"  # of a Metaspace
    prefix: str = "##"  # of a WordPiece: marks a piece that continues a word


class _TokenizerFile(msgspec.Struct):
    """The parts of tokenizer.json that the library does not show before it compiles."""

    added_tokens: list[AddedToken] = []
    decoder: _DecodingStep | None = None


class Framing(msgspec.Struct, frozen=True):
    """The special tokens that a model wants around a text, or around and between a pair."""

    before: list[int]
    after: list[int]
    between: list[int] = []
    second_type_from: int | None = None  # where the second type starts, counted from the second text


class Tokenizer:
    """Turns text into ids and back. Safe to share between threads.

    Long input is handled in pieces, mostly without the GIL. Setting `cancel` raises `AbortedError`.
    """

    def __init__(
        self, source: str | bytes, named: Mapping[str, str], added: Sequence[AddedToken] = ()
    ) -> None:
        """`source` is tokenizer.json. `named` maps roles such as "bos_token" to their text."""
        try:
            data = source.encode() if isinstance(source, str) else source
            outline = msgspec.json.decode(data, type=_TokenizerFile)
            all_added = [*outline.added_tokens, *added]
            self._new_encoder = partial(Encoder, data, all_added, list(named.values()))
            self._encoder = self._new_encoder()
        except (ValueError, RecursionError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(f"tokenizer.json is not valid ({reason}); download it again") from None

        steps = [outline.decoder, *outline.decoder.decoders] if outline.decoder else []
        kinds = {step.type for step in steps} - {"Sequence"}
        self._byte_level = kinds == {"ByteLevel"}
        self._continuation = steps[-1].prefix if kinds == {"WordPiece"} else None
        if not (self._byte_level or self._continuation) and not (
            kinds and kinds <= {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"}
        ):
            raise ModelError(
                f"tokenizer.json decodes with {sorted(kinds)}; CISM reads byte-level BPE, SentencePiece and "
                "WordPiece"
            )
        # SentencePiece puts a space before a text, and takes it off again.
        self.strips_first_space = bool(self._continuation) or any(
            step.start
            if step.type == "Strip"
            else step.type == "Metaspace" and step.prepend_scheme != "never"
            for step in steps
        )

        tokens = self._encoder.added
        self.named = dict(named)
        self.token_count = max(self._encoder.vocab_size, max(tokens, default=0) + 1)
        self.added_ids = {token.content: index for index, token in tokens.items()}
        writes_doctags = _DOCTAGS in self.added_ids
        self.special_ids = frozenset(
            index
            for index, token in tokens.items()
            if token.special and not (writes_doctags and _DOCTAG.match(token.content))
        )
        self._added = {index: token.content for index, token in tokens.items()}
        # Replies are parsed as text, so their tags must show even where a model calls them special.
        tags = {self.added_ids.get(tag) for tag in (CALL_OPEN, CALL_CLOSE, THINK_OPEN, THINK_CLOSE)}
        self._known_bytes: dict[int, bytes] = {}
        self._hidden_ids = self.special_ids - tags
        self._special_markers = Markers([self._added[token] for token in self.special_ids])
        framed = self._encoder.encode("a", framed=True).tolist()
        self._bos: list[int] = (
            framed[:1] if framed != self.encode_marked("a") and framed[0] in self.special_ids else []
        )

    def named_id(self, role: str) -> int | None:
        """The id of the token in a role such as "bos_token", if there is one."""
        return self.added_ids.get(self.named.get(role, ""))

    def encode(self, text: str, *, add_bos: bool = True, cancel: threading.Event | None = None) -> list[int]:
        """The ids of a raw prompt, whose markers are control tokens. It gets one BOS if that is wanted."""
        ids = self.encode_marked(keep_breaks(text), cancel=cancel)
        return self.with_bos(ids) if add_bos else ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids with one BOS before them, if the model wants one."""
        return ids if ids[:1] == self._bos or not self._bos else self._bos + ids

    def encode_marked(self, text: str, *, cancel: threading.Event | None = None) -> list[int]:
        """The ids of a text in which `Markers.disarm` has hidden the markers that are to stay text."""
        check_cancel(cancel)
        if len(text) <= PIECE_LENGTH:
            return list(self._encode_piece(text, cancel).tolist())
        ids: list[int] = []
        shared = np.arange(self.token_count).astype(object)  # else each of millions would be its own object
        for piece in self._encode_pieces(text, cancel):
            for start in range(0, len(piece), _SLICE):
                ids += shared[piece[start : start + _SLICE]].tolist()
        return ids

    def frame(self, pair: bool = False) -> Framing:
        """What the model wants around an input, judged by how a probe is encoded."""
        first, second = self.encode_marked("a"), self.encode_marked("b")
        if not pair:
            ids = self._encoder.encode("a", framed=True).tolist()
            start = ids.index(first[0])
            return Framing(ids[:start], ids[start + len(first) :])
        ids, types = self._encoder.encode_pair("a", "b")
        first_end = ids.index(first[0]) + len(first)
        start = ids.index(second[0], first_end)
        second_type_from = types.index(1) - start if 1 in types else None
        return Framing(
            ids[: first_end - len(first)], ids[start + len(second) :], ids[first_end:start], second_type_from
        )

    def encode_continuation(self, text: str, marks: Collection[str] = ()) -> list[int]:
        """The ids of text from the middle of a reply: no BOS, no added space, and no special tokens.

        Those among `marks`, which are a `ChatPrompt`'s, are the exception.
        """
        text = self._special_markers.disarm(text)
        for mark in marks:
            text = text.replace(self._special_markers.disarm(mark), mark)
        return self.encode_fragment(text)

    def encode_fragment(self, text: str, *, cancel: threading.Event | None = None) -> list[int]:
        """As `encode_marked`, for text from the middle of another: no space is put before it."""
        lead = "\x02" if self.strips_first_space else ""  # takes the space, and merges with nothing
        return self.encode_marked(lead + text, cancel=cancel)[len(self.encode_marked(lead)) :]

    def token_bytes(self, token: int) -> bytes:
        """The bytes of a token. A special one gives its name, and an id with no token gives nothing."""
        piece = self._added.get(token) or self._encoder.id_to_token(token)
        if self._byte_level:
            if token in self._added:
                return piece.encode()
            try:
                return piece.translate(_TO_LATIN1).encode("latin-1")
            except UnicodeEncodeError:  # a word put into the vocabulary as plain text
                return piece.encode()
        if self._continuation and piece:
            continues = piece.startswith(self._continuation)
            return (piece.removeprefix(self._continuation) if continues else f" {piece}").encode()
        if _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def visible_bytes(self, token: int, marks: Collection[str] = ()) -> bytes:
        """What the token adds to a reply whose `ChatPrompt` has these `marks`."""
        if token in self._hidden_ids and self._added[token] not in marks:
            return b""
        data = self._known_bytes.get(token)
        if data is None:
            if len(self._known_bytes) >= _KNOWN_TOKENS:
                self._known_bytes.clear()
            data = self._known_bytes[token] = self.token_bytes(token)
        return data

    def decode(
        self,
        ids: Iterable[int],
        keep_special: bool = False,
        *,
        max_bytes: int | None = None,
        cancel: threading.Event | None = None,
    ) -> str:
        """The text of token ids. One of more than `max_bytes` in UTF-8 raises `PromptError`."""
        bytes_of = cache(self.token_bytes if keep_special else self.visible_bytes)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        tokens, parts, size = iter(ids), [], 0
        while some := list(islice(tokens, _SLICE)):
            check_cancel(cancel)
            data = b"".join(map(bytes_of, some))
            size += len(data)
            if max_bytes is not None and size > max_bytes:
                raise PromptError(f"The tokens spell over {max_bytes:,} bytes. Send fewer at once.", "tokens")
            parts.append(decoder.decode(data))
        text = "".join([*parts, decoder.decode(b"", final=True)])
        return text.removeprefix(" ") if self.strips_first_space else text

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(map(self.token_bytes, range(self.token_count)))

    def _encode_pieces(self, text: str, cancel: threading.Event | None) -> Iterator[NDArray[np.uint32]]:
        spans = list(self._cutter.spans(text, cancel))
        for start, end in spans:
            _check_piece_size(end - start)  # before any work, as far as characters can tell
        for start, end in spans:
            check_cancel(cancel)
            lead = text[max(start - _LEAD_LENGTH, 0) : start]
            skipped = len(self._encode_piece(lead, cancel)) if lead else 0  # no token spans a cut
            yield self._encode_piece(lead + text[start:end], cancel)[skipped:]

    def _encode_piece(self, text: str, cancel: threading.Event | None) -> NDArray[np.uint32]:
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        size = len(text.encode())
        if size <= _LARGE_PIECE_BYTES:
            return self._encoder.encode(text)
        _check_piece_size(size)
        while not _large_piece_lock.acquire(timeout=0.05):
            check_cancel(cancel)
        try:
            return (self._new_encoder() if size > _HUGE_PIECE_BYTES else self._encoder).encode(text)
        finally:
            _large_piece_lock.release()


def _check_piece_size(size: int) -> None:
    if size > MAX_PIECE_BYTES:
        raise PromptError(
            f"The text goes on for about {MAX_PIECE_BYTES // 1024:,} KiB or more without the end of a word, "
            "which is too much to tokenize. Break it up, or shorten it."
        )
