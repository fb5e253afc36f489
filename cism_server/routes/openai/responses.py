"""`/v1/responses`, stateless: its request, as a conversation."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import UNSET, UnsetType

from cism_core import content_text
from cism_server.http.body import read_body, translate
from cism_server.http.openapi import describe
from cism_server.routes.openai.fields import GenerationRequest, refuse
from cism_server.routes.openai.logprobs import TopCount
from cism_server.routes.openai.messages import (
    MAX_MESSAGES,
    CalledFunction,
    ContentPart,
    Message,
    PastCall,
    ToolMode,
    ToolResult,
    plain_messages,
    result_content,
    template_variables,
)
from cism_server.routes.openai.response_output import Echo, Response, ResponseWriter, refusal_event
from cism_server.routes.openai.response_tools import (
    CUSTOM_ARGUMENT,
    FlatSelection,
    FlatTool,
    Toolset,
    flat_name,
)
from cism_server.routes.openai.structures import ResponseFormat, SchemaDeclaration
from cism_server.routes.replies import send_reply
from cism_server.serving.errors import ApiError, unsupported
from cism_server.serving.inputs import Conversation
from cism_server.serving.reply import Reply

routes = web.RouteTableDef()

# What hosted tools leave in a history that began at OpenAI.
_HOSTED_ITEMS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_list_tools", "mcp_call", "mcp_approval_request", "mcp_approval_response"),
    *("local_shell_call", "local_shell_call_output", "tool_search_call", "tool_search_output"),
}


class InputItem(msgspec.Struct):
    """A message, a call, a call's output or earlier reasoning."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None  # of a custom tool
    output: ToolResult | UnsetType = UNSET


class TextFormat(msgspec.Struct, omit_defaults=True):
    """The structure that the output is held to."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    """How the output text should be."""

    format: TextFormat | None = None


class ReasoningOptions(msgspec.Struct):
    """How much the model should think."""

    effort: str | None = None


class ResponsesRequest(GenerationRequest, kw_only=True):
    """The body of a response."""

    input: str | Annotated[list[InputItem], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    text: TextOptions | None = None
    tools: list[FlatTool] | None = None
    tool_choice: ToolMode | FlatSelection | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    top_logprobs: TopCount | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: Any = False  # read only to be reported: a template writes its own
    # Read only to be refused.
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None

    def __post_init__(self) -> None:
        """Give the shared fields what this endpoint spells another way."""
        if self.max_output_tokens is not None:
            self.max_completion_tokens = self.max_output_tokens
        if self.text is not None and (form := self.text.format) is not None:
            self.response_format = ResponseFormat(
                form.type, SchemaDeclaration(form.schema, form.strict), form.schema
            )

    def translate(self) -> tuple[Conversation, Callable[[Reply], ResponseWriter]]:
        """What the request asks for, and how its reply is written. Refuses what the server lacks."""
        toolset = Toolset(self.tools or [])
        return self._conversation(toolset), partial(ResponseWriter, self._echo(toolset), toolset.declared)

    def _conversation(self, toolset: Toolset) -> Conversation:
        refuse(
            "It keeps no state: send the whole conversation in `input`.",
            previous_response_id=self.previous_response_id,
            conversation=self.conversation,
            prompt=self.prompt,
            background=self.background,
        )
        refuse("Shorten `input`.", truncation=self.truncation == "auto")
        self.refuse_all_but_one_text()
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        hosted = sorted(_HOSTED_ITEMS.intersection(item.type for item in items))
        warnings = [f"Input items of type `{kind}` were skipped." for kind in hosted]
        return Conversation(
            plain_messages(self._messages(items)),
            self.params(logprobs=(self.top_logprobs or 0) if scored else None),
            *toolset.choose(self.tool_choice),
            parallel_calls=self.parallel_tool_calls is not False,
            variables=template_variables(
                self.chat_template_kwargs, self.reasoning.effort if self.reasoning else None
            ),
            translation=self.translation(*toolset.warnings, *warnings),
        )

    def _echo(self, toolset: Toolset) -> Echo:
        form = (self.text and self.text.format) or TextFormat("text")
        if form.type == "json_schema":
            form.name = form.name or "response"
        return Echo(
            instructions=self.instructions,
            max_output_tokens=self.max_output_tokens,
            metadata=self.metadata or {},
            parallel_tool_calls=self.parallel_tool_calls is not False,
            temperature=self.temperature,
            top_p=self.top_p,
            text=TextOptions(form),
            tool_choice=self.tool_choice or "auto",
            tools=toolset.kept,
        )

    def _messages(self, items: list[InputItem]) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        for index, item in enumerate(items):
            if item.type not in _HOSTED_ITEMS:
                _add_item(messages, item, f"input[{index}]")
        return messages


def _add_item(messages: list[Message], item: InputItem, place: str) -> None:
    """The reasoning, text and calls of one turn are separate items here, but one message to a template."""

    def turn() -> Message:
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        return messages[-1]

    def add_call(name: str, arguments: Any) -> None:
        calls = turn().tool_calls = turn().tool_calls or []
        calls.append(PastCall(CalledFunction(flat_name(name, item.namespace), arguments), item.call_id))

    match item:
        case InputItem(type="message" | None, role="assistant"):
            message = turn()
            message.name = item.name or message.name
            message.content = message.content if isinstance(message.content, list) else []
            message.content.append(ContentPart("text", _text(item.content, f"{place}.content")))
        case InputItem(type="message" | None) if item.role is not None and item.content is not None:
            messages.append(Message(item.role, _text(item.content, f"{place}.content"), name=item.name))
        case InputItem(type="reasoning"):
            turn().reasoning_content = _text(item.content, f"{place}.content")
        case InputItem(type="function_call", name=str(name)):
            add_call(name, item.arguments)
        case InputItem(type="custom_tool_call", name=str(name)):
            add_call(name, {CUSTOM_ARGUMENT: item.input or ""})
        case InputItem(type="function_call_output" | "custom_tool_call_output") if item.output is not UNSET:
            result = _text(result_content(item.output), f"{place}.output")
            messages.append(Message("tool", result, tool_call_id=item.call_id))
        case InputItem(type="item_reference") | InputItem(type=None, id=str(), role=None, content=None):
            advice = "It stores nothing: set `store: false`, so that your client sends whole items."
            raise unsupported("input items of type 'item_reference'", place, advice)
        case InputItem(
            type="message"
            | "function_call"
            | "function_call_output"
            | "custom_tool_call"
            | "custom_tool_call_output"
            | None
        ):
            needs = "a message needs `role` and `content`, a call `name` and `arguments`, an output `output`"
            raise ApiError("invalid_parameter", f"`{place}` is incomplete: {needs}.", place)
        case _:
            raise unsupported(f"input items of type {item.type!r}", place)


def _text(content: str | list[ContentPart] | None, place: str) -> str:
    return content_text(msgspec.to_builtins(content), place)


@routes.post("/v1/responses")
@describe(ResponsesRequest, Response)
async def responses(request: web.Request) -> web.StreamResponse:
    """Answer a conversation, in the shape of the Responses API. Nothing is stored."""
    body = await read_body(request, ResponsesRequest)
    source, writer = await translate(request, body.translate)
    return await send_reply(
        request,
        source,
        writer,
        model=body.model,
        streamed=bool(body.stream),
        id_prefix="resp_",
        refusal=refusal_event,
    )
