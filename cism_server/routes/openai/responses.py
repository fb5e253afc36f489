"""`/v1/responses`: a reply as output items, and as the typed events that build them."""

import secrets
from typing import Any, Literal

import msgspec
from aiohttp import web
from msgspec import UNSET, UnsetType

from cism_core import Content, Reasoning
from cism_core.api.outputs import Timings
from cism_core.api.warnings import RequestWarning
from cism_server.errors import ApiError
from cism_server.http.body import read_body
from cism_server.http.delivery import event
from cism_server.http.errors import error_reply
from cism_server.http.openapi import describe
from cism_server.requests.choice import Call, CallPiece, Delta, Piece
from cism_server.requests.kept_responses import MOST_BYTES_EACH, Kept
from cism_server.requests.reply import Reply
from cism_server.requests.server_tools import ServerCall
from cism_server.routes.openai.envelope import CompletionDetails, Speculation, usage_of
from cism_server.routes.openai.logprobs import ScoredToken, scored_tokens
from cism_server.routes.openai.response_input import ResponsesRequest, TextFormat, TextOptions
from cism_server.routes.openai.response_store import recall
from cism_server.routes.openai.response_tools import InputReader
from cism_server.routes.replies import DONE, ReplyWriter, answer

routes = web.RouteTableDef()

ItemStatus = Literal["in_progress", "completed", "incomplete"]
_NOT_KEPT = RequestWarning(
    f"The response was not stored, since its conversation is over {MOST_BYTES_EACH >> 20} MiB.", "not_stored"
)


class OutputText(msgspec.Struct, tag="output_text"):
    """The text of a message."""

    text: str = ""
    annotations: tuple[()] = ()
    logprobs: list[ScoredToken] = []


class ReasoningText(msgspec.Struct, tag="reasoning_text"):
    """The text of the model's thoughts."""

    text: str = ""


class _ItemFields(msgspec.Struct):
    id: str
    status: ItemStatus = "in_progress"


class MessageItem(_ItemFields, tag="message"):
    """What the model says."""

    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = []


class ReasoningItem(_ItemFields, tag="reasoning"):
    """What the model thought."""

    summary: tuple[()] = ()
    content: list[ReasoningText] = []


class _CallFields(_ItemFields, kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET


class CallItem(_CallFields, tag="function_call", kw_only=True):
    """A call of a function, for the client to run."""

    arguments: str = ""


class CustomCallItem(_CallFields, tag="custom_tool_call", kw_only=True):
    """A call of a custom tool, for the client to run."""

    input: str = ""


Item = MessageItem | ReasoningItem | CallItem | CustomCallItem


class InputDetails(msgspec.Struct):
    """The input tokens that came from the prefix cache."""

    cached_tokens: int
    cache_write_tokens: int = 0  # what OpenAI bills for writing; nothing is billed here


class ResponseUsage(Speculation):
    """The token counts of a response."""

    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputDetails
    output_tokens_details: CompletionDetails


class Response(msgspec.Struct, tag_field="object", tag="response"):
    """A response, whole or as far as it has come. It first repeats some fields of its request."""

    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    temperature: float | None
    top_p: float | None
    text: Any
    tool_choice: Any
    tools: list[Any]
    id: str
    created_at: int
    model: str
    system_fingerprint: str
    status: ItemStatus | Literal["failed"] = "in_progress"
    output: list[Item] = []
    usage: ResponseUsage | None = None
    incomplete_details: dict[str, str] | None = None
    error: dict[str, str] | None = None
    store: bool = False
    previous_response_id: str | None = None
    timings: Timings | UnsetType = UNSET
    cism_warnings: list[str] | UnsetType = UNSET
    cism_tool_calls: list[ServerCall] | UnsetType = UNSET


class ResponseWriter(ReplyWriter[ResponsesRequest]):
    """Builds the response as the events describe it, so a whole reply equals the stream's last event."""

    id_prefix = "resp_"
    stream_end = DONE
    closes_with_whole = True

    def __init__(self, body: ResponsesRequest, reply: Reply) -> None:
        super().__init__(body, reply)
        self._input = InputReader()  # of the open item, if it is a custom call
        form = (body.text and body.text.format) or TextFormat("text")
        if form.type == "json_schema":
            form.name = form.name or "response"
        self._response = Response(
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            metadata=body.metadata or {},
            parallel_tool_calls=body.parallel_tool_calls is not False,
            temperature=body.temperature,
            top_p=body.top_p,
            text=TextOptions(form),
            tool_choice=body.tool_choice or "auto",
            tools=body.toolset.kept,
            id=reply.job.id,
            created_at=reply.created,
            model=reply.job.model_name,
            system_fingerprint=reply.fingerprint,
            store=body.store is not False,
            previous_response_id=body.previous_response_id,
        )
        self._inputs = tuple(map(msgspec.json.encode, body.items)) if self._response.store else ()
        self._texts: list[str] = []  # of the open item, which is the last
        self._scores: list[ScoredToken] = []  # of tokens whose text is still held back
        self._events: list[bytes] | None = None  # None unless streaming
        self._count = 0

    def whole(self) -> Response:
        """The response, with its last item closed."""
        self._finish()
        return self._response

    def opening(self) -> bytes:
        """The events that say that the response has begun."""
        self._events = []
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        return self._flush()

    def heartbeat(self) -> bytes:
        """Says again that the response is in progress: Codex gives up after 300 s without an event."""
        self._emit("response.in_progress", response=self._response)
        return self._flush()

    def events(self, delta: Delta) -> bytes:
        """The events that add a delta to the output items."""
        self.note(delta)
        return self._flush()

    def closing(self) -> bytes:
        """The events that close the last item, and then the whole response."""
        self._finish()
        return self._flush()

    def failure(self, error: ApiError) -> bytes:
        """An error event, and then the response as failed."""
        self._response.status = "failed"
        self._response.error = {"code": "server_error", "message": error_reply(error).error.message}
        self._emit("error", **_error_fields(error))
        self._emit("response.failed", response=self._response)
        return self._flush()

    @staticmethod
    def error_event(error: ApiError) -> bytes:
        """The only event of a stream whose response never began."""
        return event({"type": "error", "sequence_number": 0, **_error_fields(error)}, "error")

    def note(self, delta: Delta) -> None:
        """Adds a delta to the open item, or opens another."""
        self._scores += scored_tokens(delta.logprobs or (), self.reply.tokenizer)
        for piece in delta.pieces:
            item = self._item_for(piece)
            scores, self._scores = self._scores, []
            text = self._input.feed(piece.text) if isinstance(item, CustomCallItem) else piece.text
            self._texts.append(text)
            if isinstance(item, MessageItem):
                item.content[0].logprobs += scores
                self._emit_about("response.output_text.delta", content_index=0, delta=text, logprobs=scores)
            elif isinstance(item, ReasoningItem):
                self._emit_about("response.reasoning_text.delta", content_index=0, delta=text)
            elif text and isinstance(item, CustomCallItem):
                self._emit_about("response.custom_tool_call_input.delta", delta=text)
            elif text:
                self._emit_about("response.function_call_arguments.delta", delta=text)

    def _item_for(self, piece: Piece) -> Item:
        output = self._response.output
        last = output[-1] if output else None
        if isinstance(piece, CallPiece):
            if piece.opens:
                self._open_call(piece.call)
        elif isinstance(piece, Content) and not isinstance(last, MessageItem):
            self._open(MessageItem(_new_id("msg")))
        elif isinstance(piece, Reasoning) and not isinstance(last, ReasoningItem):
            self._open(ReasoningItem(_new_id("rs")))
        return output[-1]

    def _open_call(self, call: Call) -> None:
        tool, self._input = self.body.toolset.declared[call.name], InputReader()
        kind, prefix = (CustomCallItem, "ctc") if tool.custom else (CallItem, "fc")
        self._open(kind(_new_id(prefix), call_id=call.id, name=tool.name, namespace=tool.namespace or UNSET))

    def _open(self, item: Item) -> None:
        output = self._response.output
        if output:
            self._close("completed")
        output.append(item)
        self._emit("response.output_item.added", output_index=len(output) - 1, item=item)
        if isinstance(item, _CallFields):
            return
        if isinstance(item, MessageItem):
            item.content.append(OutputText())
        else:
            item.content.append(ReasoningText())
        self._emit_about("response.content_part.added", content_index=0, part=item.content[0])

    def _close(self, status: ItemStatus) -> None:
        output = self._response.output
        item, text = output[-1], "".join(self._texts)
        self._texts.clear()
        item.status = status
        if isinstance(item, CallItem):
            item.arguments = text
            self._emit_about("response.function_call_arguments.done", name=item.name, arguments=text)
        elif isinstance(item, CustomCallItem):
            item.input = text
            self._emit_about("response.custom_tool_call_input.done", input=text)
        else:
            part = item.content[0]
            part.text = text
            if isinstance(part, OutputText):
                self._emit_about(
                    "response.output_text.done", content_index=0, text=text, logprobs=part.logprobs
                )
            else:
                self._emit_about("response.reasoning_text.done", content_index=0, text=text)
            self._emit_about("response.content_part.done", content_index=0, part=part)
        self._emit("response.output_item.done", output_index=len(output) - 1, item=item)

    def _finish(self) -> None:
        reply, response = self.reply, self._response
        status: ItemStatus = "incomplete" if reply.choices[0].finish_reason == "length" else "completed"
        if not response.output:
            self._open(MessageItem(_new_id("msg")))
        self._close(status)
        usage = usage_of(reply)
        response.status = status
        response.incomplete_details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        response.usage = ResponseUsage(
            *(usage.spec_proposed, usage.spec_accepted, usage.spec_accept_rate),
            *(usage.prompt_tokens, usage.completion_tokens, usage.total_tokens),
            InputDetails(usage.prompt_tokens_details.cached_tokens),
            usage.completion_tokens_details,
        )
        response.timings = reply.job.timings
        response.cism_warnings = reply.warnings or UNSET
        response.cism_tool_calls = reply.server_calls or UNSET
        if response.store:
            self._keep()
        self._emit(f"response.{status}", response=response)

    def _keep(self) -> None:
        response, encode = self._response, msgspec.json.encode
        kept = Kept(encode(response), self._inputs, {item.id: encode(item) for item in response.output})
        if self.body.kept_in and kept.size <= MOST_BYTES_EACH:
            self.body.kept_in.put(response.id, kept)
        else:
            response.store = False
            response.cism_warnings = [*self.reply.warnings, *self.reply.job.warn([_NOT_KEPT])]

    def _emit_about(self, kind: str, **fields: object) -> None:
        """An event about the open item."""
        output = self._response.output
        self._emit(kind, item_id=output[-1].id, output_index=len(output) - 1, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        if self._events is not None:
            self._events.append(event({"type": kind, "sequence_number": self._count, **fields}, kind))
            self._count += 1

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events or ())


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _error_fields(error: ApiError) -> dict[str, object]:
    """An error twice: the event's type has it at the top, and the `openai` client raises on `error`."""
    detail = error_reply(error).error
    return {"code": detail.code, "message": detail.message, "param": detail.param, "error": detail}


@routes.post("/v1/responses")
@describe(ResponsesRequest, Response)
async def responses(request: web.Request) -> web.StreamResponse:
    """Answer a conversation, in the shape of the Responses API."""
    body = await read_body(request, ResponsesRequest, pictures=True)
    await recall(request, body)
    return await answer(request, body, ResponseWriter)
