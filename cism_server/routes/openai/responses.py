"""`/v1/responses`, stateless: its request, as a conversation."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from cism_core import content_text
from cism_server.http.body import read_body
from cism_server.http.openapi import describe
from cism_server.routes.openai.fields import GenerationRequest, ResponseFormat, SchemaDeclaration, refuse
from cism_server.routes.openai.logprobs import TopCount
from cism_server.routes.openai.messages import (
    MAX_MESSAGES,
    AllowedTools,
    CalledFunction,
    ContentPart,
    Function,
    Message,
    PastCall,
    Tool,
    ToolMode,
    ToolSelection,
    choose_tools,
    plain_messages,
    template_variables,
)
from cism_server.routes.openai.response_output import Echo, Response, ResponseWriter
from cism_server.routes.replies import send_reply
from cism_server.serving.errors import ApiError, unsupported
from cism_server.serving.inputs import Conversation

routes = web.RouteTableDef()


class InputItem(msgspec.Struct):
    """A message, a function call, a function's output or earlier reasoning."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    output: str | list[ContentPart] | None = None


class FlatTool(msgspec.Struct, omit_defaults=True):
    """A tool as this route declares it, without chat's nesting."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def function(self) -> Function | None:
        """The function that it declares, if it names one."""
        return (
            None if self.name is None else Function(self.name, self.description, self.parameters, self.strict)
        )

    def nested(self) -> Tool:
        """The tool as chat declares it."""
        return Tool(self.type, self.function())


class FlatSelection(FlatTool):
    """A `tool_choice` that names one tool, or several."""

    mode: Literal["auto", "required"] | None = None
    tools: list[FlatTool] | None = None

    def nested(self) -> ToolSelection:
        if self.type != "allowed_tools":
            return ToolSelection(self.type, self.function())
        allowed = AllowedTools(self.mode or "auto", [tool.nested() for tool in self.tools or ()])
        return ToolSelection(allowed_tools=allowed)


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
            self.response_format = ResponseFormat(form.type, SchemaDeclaration(form.schema))

    def as_conversation(self) -> Conversation:
        """What the request asks for. Refuses what the server lacks."""
        refuse(
            "It keeps no state: send the whole conversation in `input`.",
            previous_response_id=self.previous_response_id,
            conversation=self.conversation,
            prompt=self.prompt,
            background=self.background,
        )
        refuse("Shorten `input`.", truncation=self.truncation == "auto")
        refuse("Use /v1/chat/completions.", n=self.n not in (None, 1), return_token_ids=self.return_token_ids)
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        choice = (
            self.tool_choice.nested() if isinstance(self.tool_choice, FlatSelection) else self.tool_choice
        )
        return Conversation(
            plain_messages(self._messages()),
            self.params(logprobs=(self.top_logprobs or 0) if scored else None),
            *choose_tools([tool.nested() for tool in self.tools or ()], choice),
            parallel_calls=self.parallel_tool_calls is not False,
            variables=template_variables(
                self.chat_template_kwargs, self.reasoning.effort if self.reasoning else None
            ),
        )

    def echo(self) -> Echo:
        """The fields that the response repeats."""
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
            tools=self.tools or [],
        )

    def _messages(self) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            _add_item(messages, item, f"input[{index}]")
        return messages


def _add_item(messages: list[Message], item: InputItem, place: str) -> None:
    """The reasoning, text and calls of one turn are separate items here, but one message to a template."""

    def turn() -> Message:
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        return messages[-1]

    match item:
        case InputItem(type="message" | None, role="assistant"):
            message = turn()
            message.content = message.content if isinstance(message.content, list) else []
            message.content.append(ContentPart("text", _text(item.content, f"{place}.content")))
        case InputItem(type="message" | None) if item.role is not None and item.content is not None:
            messages.append(Message(item.role, _text(item.content, f"{place}.content")))
        case InputItem(type="reasoning"):
            turn().reasoning_content = _text(item.content, f"{place}.content")
        case InputItem(type="function_call", name=str(name), arguments=str() | None):
            calls = turn().tool_calls = turn().tool_calls or []
            calls.append(PastCall(CalledFunction(name, item.arguments), item.call_id))
        case InputItem(type="function_call_output") if item.output is not None:
            messages.append(Message("tool", _text(item.output, f"{place}.output"), tool_call_id=item.call_id))
        case InputItem(type="message" | "function_call" | "function_call_output" | None):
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
    source, writer = body.as_conversation(), partial(ResponseWriter, body.echo())
    return await send_reply(
        request, source, writer, model=body.model, streamed=bool(body.stream), id_prefix="resp_"
    )
