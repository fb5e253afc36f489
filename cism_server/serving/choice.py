"""One choice of a reply: what the engine's outputs add up to."""

import secrets
from bisect import bisect_left
from itertools import accumulate
from typing import Literal

import msgspec

from cism_core import (
    THINK_CLOSE,
    CallArguments,
    CallStart,
    Content,
    Output,
    Reasoning,
    ReplyParser,
    Request,
    Tokenizer,
    TokenLogprob,
)

FinishReason = Literal["stop", "length", "tool_calls"]


class Call(msgspec.Struct):
    index: int | None  # among the client's calls; None if the server runs it
    id: str
    name: str
    fragments: list[str] = []

    @property
    def arguments(self) -> str:
        return "".join(self.fragments)


class CallPiece(msgspec.Struct):
    call: Call
    text: str
    opens: bool = False


Piece = Content | Reasoning | CallPiece


class Delta(msgspec.Struct):
    """What one output adds to a choice."""

    choice: "Choice"
    first: bool
    pieces: list[Piece]
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None


class Choice:
    """It spans several turns of the model when the server runs tools in between."""

    def __init__(self, index: int, request: Request, server_tool: str | None) -> None:
        self.index = index
        self.request = request  # that of the first turn
        self.deltas: list[Delta] = []
        self.calls: list[Call] = []  # for the client to run
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.reasoning_tokens = 0
        self.begin_turn(request, server_tool)

    def begin_turn(self, request: Request, server_tool: str | None) -> None:
        """Calls of `server_tool` in this turn are kept from the client."""
        self.finish_reason = self.stop_reason = None
        self.turn_calls: list[Call] = []
        self._turn_start = len(self.deltas)
        self._server_tool = server_tool
        self._parser = None if request.chat is None else ReplyParser(request.chat)

    def add(self, output: Output, tokenizer: Tokenizer) -> Delta:
        delta = Delta(self, not self.deltas, self._parse(output), output.token_ids, output.logprobs)
        self.deltas.append(delta)
        if output.finish_reason is not None:
            self._end_turn(output, tokenizer)
        return delta

    def whole(self) -> Delta:
        return self._join(self.deltas)

    def turn(self) -> Delta:
        return self._join(self.deltas[self._turn_start :])

    def _parse(self, output: Output) -> list[Piece]:
        if self._parser is None:
            return [Content(output.text)]
        parsed = self._parser.feed(output.text)
        if output.finish_reason is not None:
            parsed += self._parser.finish()
        pieces: list[Piece] = []
        for item in parsed:
            piece = self._call_piece(item) if isinstance(item, CallStart | CallArguments) else item
            if not isinstance(piece, CallPiece) or piece.call.index is not None:
                pieces.append(piece)
        return pieces

    def _call_piece(self, item: CallStart | CallArguments) -> CallPiece:
        if isinstance(item, CallArguments):
            self.turn_calls[-1].fragments.append(item.text)
            return CallPiece(self.turn_calls[-1], item.text)
        call = Call(None, "call_" + secrets.token_hex(12), item.name)
        if item.name != self._server_tool:
            call.index = len(self.calls)
            self.calls.append(call)
        self.turn_calls.append(call)
        return CallPiece(call, "", opens=True)

    def _end_turn(self, output: Output, tokenizer: Tokenizer) -> None:
        self.stop_reason = output.stop_reason
        self.finish_reason = "length" if output.finish_reason == "length" else "stop"
        if self._parser is None:
            return
        if self.finish_reason == "stop" and self.turn_calls and not self._parser.call_open:
            self.finish_reason = "tool_calls"
        turn = self.turn()
        if text_of(turn.pieces, Reasoning):
            self.reasoning_tokens += _count_thoughts(
                [tokenizer.token_bytes(token) for token in turn.token_ids]
            )

    def _join(self, deltas: list[Delta]) -> Delta:
        wanted = self.request.params.logprobs is not None
        return Delta(
            self,
            first=True,
            pieces=[piece for delta in deltas for piece in delta.pieces],
            token_ids=[token for delta in deltas for token in delta.token_ids],
            logprobs=[score for delta in deltas for score in delta.logprobs or ()] if wanted else None,
        )


def text_of(pieces: list[Piece], kind: type[Content | Reasoning]) -> str:
    return "".join([piece.text for piece in pieces if isinstance(piece, kind)])


def _count_thoughts(tokens: list[bytes]) -> int:
    """Counted in tokens, not outputs, so that speculation does not change it."""
    thoughts, close, _ = b"".join(tokens).partition(THINK_CLOSE.encode())
    return bisect_left(list(accumulate(map(len, tokens))), len(thoughts + close)) + 1
