"""A reply as one of Anthropic's messages, and as the events that build it."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from cism_core import Reasoning, RequestError
from cism_core.api.outputs import Timings
from cism_core.api.warnings import RequestWarning
from cism_core.text.json_input import parse_json
from cism_server.errors import ApiError
from cism_server.http.delivery import event
from cism_server.http.errors import anthropic_error_reply
from cism_server.requests.choice import CallPiece, Delta, Piece
from cism_server.requests.reply import Reply
from cism_server.requests.server_tools import ServerCall
from cism_server.routes.anthropic.request import MessagesRequest
from cism_server.routes.replies import ReplyWriter

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextBlock(msgspec.Struct, tag="text"):
    """What the model says."""

    text: str = ""


class ThinkingBlock(msgspec.Struct, tag="thinking"):
    """What the model thought. Nothing is signed, and no signature is checked."""

    thinking: str = ""
    signature: str = ""


class ToolUseBlock(msgspec.Struct, tag="tool_use"):
    """A call of a tool, for the client to run."""

    id: str
    name: str
    input: dict[str, Any] = {}


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock

# The type of a block's deltas, and their field.
_DELTAS = {
    TextBlock: ("text_delta", "text"),
    ThinkingBlock: ("thinking_delta", "thinking"),
    ToolUseBlock: ("input_json_delta", "partial_json"),
}


class ThinkingDetails(msgspec.Struct):
    """The output tokens that were thoughts."""

    thinking_tokens: int


class MessageUsage(msgspec.Struct):
    """The token counts of a message. The prompt's are the sum of the three for input."""

    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingDetails
    cache_creation_input_tokens: int = 0  # what Anthropic bills for writing; nothing is billed here


class AnthropicMessage(msgspec.Struct, tag="message", kw_only=True):
    """A whole reply, or the start of a streamed one."""

    id: str
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[OutputBlock] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage
    system_fingerprint: str
    timings: Timings | UnsetType = UNSET
    cism_warnings: list[str] | UnsetType = UNSET
    cism_tool_calls: list[ServerCall] | UnsetType = UNSET


class MessageWriter(ReplyWriter[MessagesRequest]):
    """Writes a reply as a message: each run of thoughts or of text is a block, and so is each call."""

    id_prefix = "msg_"

    def __init__(self, body: MessagesRequest, reply: Reply) -> None:
        super().__init__(body, reply)
        self._blocks: list[OutputBlock] = []  # without their content; the last is open
        self._warnings: list[str] = []
        asked_to_think = body.thinking is not None and body.thinking.type == "enabled"
        if asked_to_think and not reply.job.model.can_do("thinking"):
            sentence = "`thinking` was skipped: the model's chat template has no thoughts."
            self._warnings.append(RequestWarning(sentence, "thinking_skipped"))

    def whole(self) -> AnthropicMessage:
        """The message, with its blocks filled."""
        runs: list[list[str]] = []
        for delta in self.reply.whole_choices():
            for piece in delta.pieces:
                if self._opens_block(piece):
                    runs.append([])
                runs[-1].append(piece.text)
        for block, texts in zip(self._blocks, runs, strict=True):
            self._fill(block, "".join(texts))
        message = self._message()
        message.content = self._blocks
        return msgspec.structs.replace(message, **self._stop(), **self._additions())

    def events(self, delta: Delta) -> bytes:
        """A delta's events. The message starts with the first, when the cache's part in it is known."""
        events = [_event("message_start", message=self._message())] if delta.first else []
        for piece in delta.pieces:
            if self._opens_block(piece):
                index = len(self._blocks) - 1
                events += self._block_stop(index - 1)
                events.append(_event("content_block_start", index=index, content_block=self._blocks[-1]))
            if piece.text:
                kind, field = _DELTAS[type(self._blocks[-1])]
                events.append(_block_delta(len(self._blocks) - 1, {"type": kind, field: piece.text}))
        return b"".join(events)

    def closing(self) -> bytes:
        """The end of the last block, why the message ended, and its end."""
        additions = {name: value for name, value in self._additions().items() if value is not UNSET}
        ending = _event("message_delta", delta=self._stop(), usage=self._usage(), **additions)
        return b"".join([*self._block_stop(len(self._blocks) - 1), ending, _event("message_stop")])

    @staticmethod
    def error_event(error: ApiError) -> bytes:
        """An error event in Anthropic's shape."""
        return event(anthropic_error_reply(error), "error")

    def _opens_block(self, piece: Piece) -> bool:
        """Adds a block for the piece, unless it goes on with the last."""
        if isinstance(piece, CallPiece):
            if piece.opens:
                self._blocks.append(ToolUseBlock(piece.call.id, piece.call.name))
            return piece.opens
        kind = ThinkingBlock if isinstance(piece, Reasoning) else TextBlock
        if self._blocks and isinstance(self._blocks[-1], kind):
            return False
        self._blocks.append(kind())
        return True

    def _block_stop(self, index: int) -> list[bytes]:
        if index < 0:
            return []
        stop = _event("content_block_stop", index=index)
        if isinstance(self._blocks[index], ThinkingBlock):  # some clients drop thoughts that lack this event
            return [_block_delta(index, {"type": "signature_delta", "signature": ""}), stop]
        return [stop]

    def _fill(self, block: OutputBlock, text: str) -> None:
        if isinstance(block, TextBlock):
            block.text = text
        elif isinstance(block, ThinkingBlock):
            block.thinking = text
        else:
            try:
                block.input = parse_json(text.encode(), dict[str, Any], "input")
            except RequestError:
                sentence = f"The call of `{block.name}` is not whole, so its `input` is empty."
                self._warnings.append(RequestWarning(sentence, "call_cut_short"))

    def _message(self) -> AnthropicMessage:
        reply = self.reply
        return AnthropicMessage(
            id=reply.job.id,
            model=reply.job.model_name,
            usage=self._usage(),
            system_fingerprint=reply.fingerprint,
        )

    def _usage(self) -> MessageUsage:
        reply, usage = self.reply, self.reply.job.usage
        return MessageUsage(
            input_tokens=usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens=usage.cached_tokens,
            output_tokens=reply.tokens,
            output_tokens_details=ThinkingDetails(reply.reasoning_tokens),
        )

    def _stop(self) -> dict[str, str | None]:
        (choice,) = self.reply.choices
        sequence = choice.stop_reason if isinstance(choice.stop_reason, str) else None
        reason: StopReason = "end_turn" if sequence is None else "stop_sequence"
        if choice.finish_reason == "tool_calls":
            reason, sequence = "tool_use", None
        elif choice.finish_reason == "length":
            used_up = self.reply.tokens == choice.request.params.max_tokens
            reason = "max_tokens" if used_up else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _additions(self) -> dict[str, object]:
        reply = self.reply
        return {
            "timings": reply.job.timings,
            "cism_warnings": [*reply.warnings, *reply.job.warn(self._warnings)] or UNSET,
            "cism_tool_calls": reply.server_calls or UNSET,
        }


def _block_delta(index: int, delta: dict[str, str]) -> bytes:
    return _event("content_block_delta", index=index, delta=delta)


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, kind)
