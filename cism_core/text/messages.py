"""Brings messages, as OpenAI's clients write them, into the one form that chat templates are given."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from cism_core.api.errors import ParameterError, PromptError, RequestError, UnsupportedError
from cism_core.api.warnings import RequestWarning
from cism_core.text.json_input import check_structure, parse_json

RAW_ARGUMENTS = "raw_arguments"  # the key that holds arguments which are not an object

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_PICTURE_PARTS = ("image_url", "input_image", "image")
_URL = re.compile(r"\s*(data:|https?://)", re.IGNORECASE)
_MEDIUM = re.compile("image|screenshot|audio|video|file|document")  # as the types of parts name them


class _FunctionShape(msgspec.Struct):
    name: str


class _CallShape(msgspec.Struct):
    function: _FunctionShape


class _MessageShape(msgspec.Struct):
    """What is read here. Other fields, such as `name`, go to the template as they are."""

    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_CallShape] | None = None


class PicturePart(msgspec.Struct, frozen=True):
    """A picture as a message gives it."""

    source: object  # a URL, bytes, a `Path` or one of Pillow's images
    low_detail: bool
    place: str  # for errors


def normalise_message(
    stated: Mapping[str, Any],
    index: int,
    wrapped: list[str] | None = None,
    warnings: list[str] | None = None,
    sees: bool = False,
    is_question: bool = False,
) -> dict[str, Any]:
    """A copy whose `content` is one string, whose calls have objects as `arguments`, and that has no nulls.

    Thoughts get both of the names that templates know them by. Arguments that are not an object, such as
    those that a limit cut short, go whole under `RAW_ARGUMENTS`, and their place is added to `wrapped`.
    `warnings` is as for `content_text`, but a question's parts are refused unless a route has marked them as
    `earlier`. If the model `sees`, content with pictures is a list: texts, with a
    `PicturePart` between each two.
    """
    try:
        shape = msgspec.convert(stated, _MessageShape)
    except msgspec.ValidationError as error:
        raise PromptError(f"Message {index} is not valid: {error}.", "messages") from None
    place = f"messages[{index}]"
    message = {name: value for name, value in stated.items() if value is not None and value != []}

    def text_of(part: Mapping[str, Any]) -> str:
        return _part_text(
            part, f"{place}.content", None if is_question and not part.get("earlier") else warnings
        )

    if not isinstance(shape.content, list):
        message["content"] = shape.content or ""
    elif sees and any(map(is_picture, shape.content)):
        message["content"] = _texts_and_pictures(shape.content, f"{place}.content", text_of)
    else:
        message["content"] = "".join(map(text_of, shape.content))
    thoughts = {name: message.pop(name) for name in _REASONING_FIELDS if name in message}
    if text := next(filter(None, thoughts.values()), None):
        message |= thoughts | {"thinking": text, "reasoning_content": text}
    if shape.tool_calls:
        message["tool_calls"] = [
            _normalise_call(
                call, f"{place}.tool_calls[{number}].function.arguments", [] if wrapped is None else wrapped
            )
            for number, call in enumerate(stated["tool_calls"])
        ]
    return message


def pending_question(roles: Sequence[str | None], continues: bool = False) -> int | None:
    """The index of the user's last message, unless an answer follows that is not to be continued.

    Only there is a part refused that the model cannot read. A client cannot take back an earlier turn or what
    a tool returned, so a refusal of those would end the conversation for good.
    """
    for index in reversed(range(len(roles) - continues)):
        if roles[index] in ("user", "assistant"):
            return index if roles[index] == "user" else None
    return None


def content_text(
    content: str | Sequence[Mapping[str, Any]] | None, place: str, warnings: list[str] | None = None
) -> str:
    """A message's content as one string: its parts are joined with nothing between. Errors name `place`.

    A part that is not text is refused, unless there are `warnings` to add to. Then a picture, a sound or a
    file becomes a placeholder, and any other is skipped.
    """
    if content is None or isinstance(content, str):
        return content or ""
    return "".join([_part_text(part, place, warnings) for part in content])


def is_picture(part: Mapping[str, Any]) -> bool:
    """Whether a part of a message's content is a picture."""
    return part.get("type") in _PICTURE_PARTS


def _texts_and_pictures(
    parts: Sequence[Mapping[str, Any]], place: str, text_of: Callable[[Mapping[str, Any]], str]
) -> list[str | PicturePart]:
    pieces: list[str | PicturePart] = []
    texts: list[str] = []
    for number, part in enumerate(parts):
        if is_picture(part):
            pieces += ["".join(texts), _picture_part(part, part.get("place") or f"{place}[{number}]")]
            texts = []
        else:
            texts.append(text_of(part))
    return [*pieces, "".join(texts)]


def _picture_part(part: Mapping[str, Any], place: str) -> PicturePart:
    """Reads OpenAI's form of a part, or transformers'. Only in the second can a string be a path."""
    source: Any = part.get("image_url") or part.get("url")
    detail = part.get("detail")
    if isinstance(source, Mapping):
        detail = source.get("detail") or detail
        source = source.get("url")
    if source is None and "image_url" not in part:
        source = part.get("image", part.get("path"))
        if isinstance(source, str) and not _URL.match(source):
            source = Path(source)
    return PicturePart(source, detail == "low", place)


def _part_text(part: Mapping[str, Any], place: str, warnings: list[str] | None) -> str:
    kind = part.get("type")
    if kind not in (*_TEXT_PARTS, "refusal"):
        if warnings is not None:
            # A route whose blocks are paragraphs says which blank lines a placeholder needs beside it.
            before, after = part.get("margins", ("", ""))
            return f"{before}{_stand_in(str(kind), warnings)}{after}"
        if is_picture(part):
            problem = f"This model cannot see, so it does not support content parts of type {kind!r}."
            raise UnsupportedError(f"{problem} Send text only.", _list_of(part.get("place")) or place)
        raise UnsupportedError(
            f"CISM does not support content parts of type {kind!r}. Send text only.", place
        )
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise ParameterError(f"A part of `{place}` lacks its text.", place)
    return text


def _list_of(place: str | None) -> str:
    """The field that holds the part at a place."""
    return (place or "").rpartition("[")[0]


def _stand_in(kind: str, warnings: list[str]) -> str:
    if medium := _MEDIUM.search(kind):
        sentence = f"What is not text (`{medium[0]}`) was left out, and the model was told so."
        warnings.append(RequestWarning(sentence, "media_left_out"))
        return f"[{medium[0]} left out: only text can be read]"
    warnings.append(RequestWarning(f"Content of type `{kind:.100}` was skipped.", "content_skipped"))
    return ""


def _normalise_call(call: Mapping[str, Any], place: str, wrapped: list[str]) -> dict[str, Any]:
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        source = arguments.strip().encode(errors="replace") or b"null"
        check_structure(source, place)
        with suppress(RequestError):  # then it stays text
            arguments = parse_json(source, object, place)
    if arguments is None:
        arguments = {}
    elif not isinstance(arguments, Mapping):
        arguments = {RAW_ARGUMENTS: arguments}
        wrapped.append(place)
    return {"id": None, "type": "function", **call, "function": {**call["function"], "arguments": arguments}}
