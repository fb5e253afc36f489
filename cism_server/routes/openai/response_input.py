"""The body of `/v1/responses` as a conversation, and its input items as chat messages."""

from functools import cached_property
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import UNSET

from cism_core.api.warnings import RequestWarning
from cism_core.text.messages import content_text, is_picture, pending_question
from cism_server.errors import ApiError
from cism_server.requests.inputs import Conversation
from cism_server.requests.kept_responses import KeptResponses
from cism_server.routes.fields import GenerationRequest, TopCount, read_field
from cism_server.routes.foreign_fields import Refuse
from cism_server.routes.openai.messages import (
    MAX_MESSAGES,
    CalledFunction,
    Content,
    ContentPart,
    Message,
    PastCall,
    PlacedPart,
    ReasoningOptions,
    ToolMode,
    ToolResult,
    plain_messages,
    result_content,
    template_variables,
)
from cism_server.routes.openai.response_tools import (
    CUSTOM_ARGUMENT,
    FlatSelection,
    FlatTool,
    Toolset,
    flat_name,
)
from cism_server.routes.structures import ResponseFormat, SchemaDeclaration

_ItemRole = Literal["system", "developer", "user", "assistant"]
_Truncation = Literal["auto", "disabled"]
_ROLES = get_args(_ItemRole)
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_STATEFUL = Refuse(False, advice="Use `previous_response_id`, or send the whole conversation in `input`.")


def _documented_as(shape: Any) -> msgspec.Meta:
    """Shows a field in OpenAPI with the shape that it has in the items which are read."""
    (schema,), _ = msgspec.json.schema_components([shape], ref_template="#/components/schemas/{name}")
    return msgspec.Meta(extra_json_schema=schema)


class InputItem(msgspec.Struct, omit_defaults=True):
    """A message, a call, a call's output, earlier reasoning, more tools, or an item that is skipped.

    Each type of item gives its own shape to a field of any type, so those are checked where they are read.
    """

    type: str | None = None
    id: str | None = None
    role: Annotated[Any, _documented_as(_ItemRole | None)] = None
    content: Annotated[Any, _documented_as(Content)] = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Annotated[Any, _documented_as(str | None)] = None  # of a custom tool
    output: Annotated[Any, _documented_as(ToolResult)] = UNSET
    tools: Annotated[Any, _documented_as(list[FlatTool] | None)] = None
    # Of a `configuration_update`.
    text: Any = None
    reasoning: Any = None

    @property
    def is_reference(self) -> bool:
        """Whether it stands for an item of an earlier response."""
        is_bare = self.type is None and self.id is not None and self.role is None and self.content is None
        return self.type == "item_reference" or is_bare


class ItemHistory:
    """A request's `instructions` and `input` as chat messages, the tools that it adds, and what was skipped.

    The reasoning, text and calls of one turn are separate items here, but one message to a template.
    """

    def __init__(self, instructions: str | None, items: list[InputItem]) -> None:
        self.messages = [Message("system", instructions)] if instructions else []
        self.tools: list[FlatTool] = []
        self.warnings: list[str] = []
        question = pending_question(["assistant" if _is_answer(item) else item.role for item in items])
        for index, item in enumerate(items):
            self._add(item, f"input[{index}]", is_question=index == question)
        last = self.messages[-1] if self.messages else None
        if last and last.content is None and not last.tool_calls:
            self.messages.pop()  # only the reasoning that led to a call which was skipped

    def _add(self, item: InputItem, place: str, is_question: bool) -> None:
        match item:
            case InputItem(type="reasoning"):
                self._turn().reasoning_content = self._text(item.content, f"{place}.content")
            case InputItem(type="function_call", name=str(name)):
                self._add_call(item, name, item.arguments)
            case InputItem(type="custom_tool_call", name=str(name)):
                text = read_field(item.input, str | None, f"{place}.input")
                self._add_call(item, name, {CUSTOM_ARGUMENT: text or ""})
            case InputItem(type=kind) if kind in _OUTPUTS and item.output is not UNSET:
                result = self._content(result_content(item.output), f"{place}.output")
                self.messages.append(Message("tool", result, tool_call_id=item.call_id))
            case InputItem(type="additional_tools"):
                self.tools += read_field(item.tools, list[FlatTool], f"{place}.tools")
            case InputItem(type="configuration_update"):  # the request reads its other settings
                if item.tools:
                    self._warn("The `tools` of a `configuration_update` were skipped.")
            case InputItem(role="assistant") if item.content is not None or item.type in ("message", None):
                message = self._turn()
                message.name = item.name or message.name
                message.content = message.content if isinstance(message.content, list) else []
                message.content.append(ContentPart("text", self._text(item.content, f"{place}.content")))
            case InputItem(role="system" | "developer" | "user" as role) if item.content is not None:
                text = self._content(item.content, f"{place}.content", is_question)
                self.messages.append(Message(role, text, name=item.name))
            case InputItem(type="message" | None, role=str(role)) if role not in _ROLES:
                problem = f"`{place}.role` must be one of {', '.join(_ROLES)}."
                raise ApiError("invalid_parameter", problem, f"{place}.role")
            case InputItem(type=kind) if kind in (None, "message", *_CALLS, *_OUTPUTS):
                needs = (
                    "a message needs `role` and `content`, a call `name` and `arguments`, an output `output`"
                )
                raise ApiError("invalid_parameter", f"`{place}` is incomplete: {needs}.", place)
            case _:  # from a history that began at OpenAI, which adds types all the time
                self._warn(f"Input items of type `{item.type:.100}` were skipped.")

    def _turn(self) -> Message:
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(Message("assistant"))
        return self.messages[-1]

    def _add_call(self, item: InputItem, name: str, arguments: Any) -> None:
        turn = self._turn()
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(
            PastCall(CalledFunction(flat_name(name, item.namespace), arguments), item.call_id)
        )

    def _text(self, content: Any, place: str, is_question: bool = False) -> str:
        parts = msgspec.to_builtins(read_field(content, Content, place))
        return content_text(parts, place, None if is_question else self.warnings)

    def _content(self, content: Any, place: str, is_question: bool = False) -> Content:
        """As `_text`, but pictures stay parts: whether the model sees is not known yet."""
        parts = read_field(content, Content, place)
        if not isinstance(parts, list) or not any(is_picture({"type": part.type}) for part in parts):
            return self._text(content, place, is_question)
        return [
            PlacedPart(part.type, image_url=part.image_url, detail=part.detail, place=f"{place}[{index}]")
            if is_picture({"type": part.type})
            else ContentPart("text", self._text([content[index]], place, is_question))
            for index, part in enumerate(parts)
        ]

    def _warn(self, sentence: str) -> None:
        self.warnings.append(RequestWarning(sentence, "item_skipped"))


def _is_answer(item: InputItem) -> bool:
    return item.type == "reasoning" or (item.type or "").endswith("_call")


class TextFormat(msgspec.Struct, omit_defaults=True):
    """The structure that the output is held to."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    """How the output text should be."""

    format: TextFormat | None = None


class ResponsesRequest(GenerationRequest, kw_only=True, dict=True):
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
    previous_response_id: str | None = None
    store: bool | None = None
    conversation: Annotated[Any, _STATEFUL] = None
    prompt: Annotated[Any, _STATEFUL] = None
    background: Annotated[bool | None, _STATEFUL] = None
    truncation: Annotated[_Truncation | None, Refuse("disabled", advice="Shorten `input`.")] = None

    def __post_init__(self) -> None:
        """Copies this route's own fields into the shared ones of the same meaning."""
        if self.max_output_tokens is not None:
            self.max_completion_tokens = self.max_output_tokens
        for index, item in enumerate(self.items):
            if item.type == "configuration_update":  # it holds until a later one changes it
                self.text = read_field(item.text, TextOptions | None, f"input[{index}].text") or self.text
                effort = read_field(item.reasoning, ReasoningOptions | None, f"input[{index}].reasoning")
                self.reasoning = effort or self.reasoning
        if self.text is not None and (form := self.text.format) is not None:
            self.response_format = ResponseFormat(
                form.type, SchemaDeclaration(form.schema, form.strict), form.schema
            )

    @cached_property
    def kept_in(self) -> KeptResponses | None:
        """Where its response is to be kept. Its route sets this."""
        return None

    @property
    def items(self) -> list[InputItem]:
        """Its input."""
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def _history(self) -> ItemHistory:
        return ItemHistory(self.instructions, self.items)

    @cached_property
    def toolset(self) -> Toolset:
        """The tools that the request declares, and those that its input adds."""
        return Toolset(self.tools or [], self._history.tools)

    def source(self) -> Conversation:
        """What the request asks for. Refuses what the server lacks."""
        history, toolset = self._history, self.toolset
        self.refuse_all_but_one_text()
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return Conversation(
            plain_messages(history.messages),
            self.params(logprobs=(self.top_logprobs or 0) if scored else None),
            *toolset.choose(self.tool_choice),
            parallel_calls=self.parallel_tool_calls is not False,
            variables=template_variables(
                self.chat_template_kwargs, self.reasoning.effort if self.reasoning else None
            ),
            translation=self.translation(*toolset.warnings, *history.warnings),
        )
