"""Compiles grammars against one model's vocabulary, and keeps the latest."""

import functools
import threading

from llguidance import LLTokenizer, TokenizerWrapper

from cism_core.api.errors import SchemaError
from cism_core.api.params import Structure
from cism_core.constraints.constraint import CompiledGrammar
from cism_core.loading.checkpoint import Checkpoint
from cism_core.text.chat import ChatPrompt
from cism_core.text.grammars import ReplyShape, document_for, write_grammar
from cism_core.text.tool_use import ToolUse

CACHED_GRAMMARS = 32


class _Vocabulary:
    """A tokenizer in the shape that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self.eos_token_id = min(checkpoint.eos_ids)
        # A leading 0xFF marks a control token, which no text in a grammar matches.
        self.tokens = [
            (token not in checkpoint.eos_ids and tokenizer.visible_bytes(token))
            or b"\xff" + tokenizer.token_bytes(token)
            for token in range(checkpoint.token_count)
        ]
        self.tokens += [b""] * (checkpoint.architecture.vocab_size - checkpoint.token_count)
        self._of_byte = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        ids = self._tokenizer.encode_continuation(data.decode())
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        # The tokenizer has normalised the text, and the grammar wants these very bytes.
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


class Compiler:
    """Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None  # takes a moment to build, and most requests need none
        self._cached = functools.lru_cache(CACHED_GRAMMARS)(_compile)

    def compile(
        self, structure: Structure | None, tools: ToolUse | None = None, chat: ChatPrompt | None = None
    ) -> CompiledGrammar | None:
        """None if the reply is free."""
        if structure is None and tools is None:
            return None
        document = None if structure is None else document_for(structure)
        shape = (
            ReplyShape(document, tools, chat.tool_formats, chat.thinking) if chat else ReplyShape(document)
        )
        if not self._checkpoint.eos_ids:
            raise SchemaError("This model has no end token, so it cannot follow a grammar.", shape.param)
        with self._lock:
            if self._tokenizer is None:
                vocabulary = TokenizerWrapper(_Vocabulary(self._checkpoint))
                self._tokenizer = LLTokenizer(vocabulary, eos_token=sorted(self._checkpoint.eos_ids))
            tokenizer = self._tokenizer
        return self._cached(tokenizer, shape)

    def clear(self) -> None:
        self._cached.cache_clear()
        self._tokenizer = None


def _compile(tokenizer: LLTokenizer, shape: ReplyShape) -> CompiledGrammar:
    is_json = shape.document is None or shape.document.language == "json_schema"
    return CompiledGrammar(tokenizer, write_grammar(shape), shape.param, is_json=is_json)
