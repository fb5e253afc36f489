"""Chat messages and tools as clients send them, and as the library takes them."""

import json
from typing import Annotated, Any, Literal

import msgspec

from cism_core import NamedTool
from cism_core.api.params import ToolChoice
from cism_core.text.messages import is_picture
from cism_server.errors import ApiError, unsupported

MAX_MESSAGES = 4096

Role = Literal["system", "developer", "user", "assistant", "tool"]


class ImageUrl(msgspec.Struct):
    """Where a picture is, and how closely to look at it."""

    url: str
    detail: str | None = None


class ContentPart(msgspec.Struct):
    """One part of a message's content."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    detail: str | None = None


class PlacedPart(ContentPart):
    """A part that a route has moved out of the field in which the client sent it."""

    place: str = ""


Content = str | list[ContentPart] | None
ToolResult = Content | dict[str, Any] | int | float | bool  # a client may forget to write it as text
# PHP and Lua write an empty object as an empty array.
Parameters = dict[str, Any] | Annotated[list[Any], msgspec.Meta(max_length=0)] | None


class CalledFunction(msgspec.Struct):
    """The function and the arguments of an earlier call."""

    name: str
    arguments: str | dict[str, Any] | list[Any] | int | float | bool | None = None


class PastCall(msgspec.Struct):
    """A call that the assistant made earlier."""

    function: CalledFunction
    id: str | None = None


class Message(msgspec.Struct):
    """One turn of a conversation."""

    role: Role
    content: ToolResult = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    name: str | None = None
    images: list[str] | None = None  # Ollama's place for pictures, in base64


Messages = Annotated[list[Message], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]


class Function(msgspec.Struct, omit_defaults=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Parameters = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.parameters == []:
            self.parameters = {}


class Tool(msgspec.Struct):
    """A tool that a request declares."""

    type: str = "function"
    function: Function | None = None


class AllowedTools(msgspec.Struct):
    """The declared tools among which the model may choose."""

    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolSelection(Tool):
    """A `tool_choice` that names one tool, or several."""

    allowed_tools: AllowedTools | None = None


class ReasoningOptions(msgspec.Struct):
    """How much the model should think."""

    effort: str | None = None


ToolMode = Literal["auto", "required", "none"]


def choose_tools(
    tools: list[Tool] | None, choice: ToolMode | ToolSelection | None
) -> tuple[list[dict[str, Any]], ToolChoice]:
    """The tools to offer, as the library takes them, and how the model must use them."""
    functions = [declared_function(tool, "tools") for tool in tools or ()]
    if not isinstance(choice, ToolSelection):
        return plain_tools(functions), choice or "auto"
    if choice.allowed_tools is None:
        return plain_tools(functions), NamedTool(declared_function(choice, "tool_choice").name)
    allowed = {declared_function(tool, "tool_choice").name for tool in choice.allowed_tools.tools}
    return plain_tools(functions, allowed), choice.allowed_tools.mode


def plain_tools(functions: list[Function], allowed: set[str] | None = None) -> list[dict[str, Any]]:
    """The functions as the library takes them: all, or those that `tool_choice` has `allowed`."""
    if allowed is not None:
        if unknown := allowed - {function.name for function in functions}:
            raise ApiError("invalid_parameter", f"`tools` declares no {min(unknown)!r}.", "tool_choice")
        functions = [function for function in functions if function.name in allowed]
    return [{"type": "function", "function": msgspec.to_builtins(function)} for function in functions]


def template_variables(given: dict[str, Any] | None, effort: str | None, **fields: object) -> dict[str, Any]:
    """The variables for the chat template. A reasoning effort sets the two that templates know it by.

    `fields` are variables that the request has fields for. Those that are set win.
    """
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return implied | (given or {}) | {name: value for name, value in fields.items() if value is not None}


def plain_messages(messages: list[Message]) -> list[dict[str, Any]]:
    """The messages as the library takes them. Only an assistant's or a tool's may lack `content`."""
    for index, message in enumerate(messages):
        if message.role == "tool":
            message.content = result_content(message.content)
        elif not isinstance(message.content, str | list) and (
            message.content is not None or message.role != "assistant"
        ):
            place = f"messages[{index}]"
            problem = f"`{place}` needs `content`: a string, or a list of parts."
            raise ApiError("invalid_parameter", problem, f"{place}.content")
    plain: list[dict[str, Any]] = msgspec.to_builtins(messages)
    for index, (message, fields) in enumerate(zip(messages, plain, strict=True)):
        if isinstance(message.content, list):
            fields["content"] = plain_parts(message.content, f"messages[{index}].content")
        if images := fields.pop("images"):
            text = fields["content"]
            parts = text if isinstance(text, list) else [{"type": "text", "text": text or ""}]
            fields["content"] = [*base64_pictures(images, f"messages[{index}].images"), *parts]
    return plain


def plain_parts(parts: list[ContentPart], place: str) -> list[dict[str, Any]]:
    """The parts of the field `place`, as the library takes them."""
    plain = []
    for index, part in enumerate(parts):
        fields = {"type": part.type, "text": part.text, "refusal": part.refusal}
        if is_picture(fields):
            image = part.image_url if isinstance(part.image_url, ImageUrl) else ImageUrl(part.image_url or "")
            own_place = part.place if isinstance(part, PlacedPart) else f"{place}[{index}]"
            fields = picture_part(image.url, own_place, image.detail or part.detail, part.type)
        plain.append(fields)
    return plain


def picture_part(url: str, place: str, detail: str | None = None, kind: str = "image") -> dict[str, Any]:
    """A picture as the library takes it. It is always a URL, so that no request can name a file."""
    return {"type": kind, "image_url": url, "detail": detail, "place": place}


def base64_pictures(images: list[str], place: str) -> list[dict[str, Any]]:
    """Ollama's pictures as parts. Some of its clients send whole `data:` URLs."""
    urls = (image if image.startswith("data:") else f"data:;base64,{image}" for image in images)
    return [picture_part(url, f"{place}[{index}]") for index, url in enumerate(urls)]


def result_content(result: ToolResult) -> Content:
    """A tool's result as content. One that is not text is written as JSON."""
    return result if isinstance(result, str | list | None) else json.dumps(result, ensure_ascii=False)


def paragraphs(*texts: str | None) -> str:
    """Joins the texts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, texts))


def declared_function(tool: Tool, place: str) -> Function:
    """The function of a tool in the field `place`. Refuses any other kind of tool."""
    if tool.type != "function":
        raise unsupported(
            f"tools of type {tool.type!r}", place, "Declare a function, and run it in the client."
        )
    if tool.function is None:
        raise ApiError("invalid_parameter", f"A tool in `{place}` does not name its function.", place)
    return tool.function
