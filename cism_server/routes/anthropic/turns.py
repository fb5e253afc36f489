"""Anthropic's system prompt and messages, as the chat messages that the library takes."""

import re
from itertools import groupby
from typing import Any, Literal, NamedTuple

import msgspec

from cism_core.api.warnings import RequestWarning
from cism_core.text.messages import content_text, is_picture, pending_question
from cism_server.errors import ApiError, unsupported
from cism_server.routes.fields import read_field
from cism_server.routes.openai.messages import paragraphs, picture_part, result_content

# Claude Code starts its system prompt with this line, and changes it on every request. Where a proxy has
# joined the blocks, the prompt follows the last `name=value;` on the same line.
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:(?: ?[\w.-]+=[^;\n]*;)*+(?:(?<=;)(?=\S)|.*)")
_FOREIGN_SKIPPED = RequestWarning(
    "Redacted thoughts and the blocks of Anthropic's own tools were skipped.", "content_skipped"
)


class BlockSource(msgspec.Struct):
    """Where a document's or an image's content is."""

    type: str = ""
    data: str | None = None
    url: str | None = None
    content: Any = None  # a string or blocks


class InputBlock(msgspec.Struct):
    """One block of a message's content, with the fields of every type that is read."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None  # each of Anthropic's own tools has another shape for its results
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None
    title: str | None = None
    context: str | None = None
    source: BlockSource | str | None = None


Blocks = str | list[InputBlock]


class _Placed(NamedTuple):
    block: InputBlock
    place: str  # the field that holds it
    index_there: int


class Turn(msgspec.Struct):
    """One message."""

    role: Literal["user", "assistant", "system"]
    content: Blocks


class History:
    """A request's `system` and `messages` as chat messages, and what was skipped on the way."""

    def __init__(self, system: Blocks | None, turns: list[Turn]) -> None:
        self.messages: list[dict[str, Any]] = []
        self.warnings: list[str] = []
        question = pending_question([turn.role for turn in turns], turns[-1].role == "assistant")
        self._question = f"messages[{question}].content"
        if instructions := _without_billing_line(self._text(system, "system")):
            self.messages.append({"role": "system", "content": instructions})
        # Messages of one role in a row are one turn.
        for role, run in groupby(enumerate(turns), lambda numbered: numbered[1].role):
            blocks = [
                _Placed(block, f"messages[{number}].content", index)
                for number, turn in run
                for index, block in enumerate(_as_blocks(turn.content))
                if not self._skips(block)
            ]
            if role == "assistant":
                self._add_answer(blocks)
            else:
                self._add_input(role, blocks)
        if self.messages[1:] and self.messages[-1] == {"role": "assistant", "content": ""}:
            self.messages.pop()  # an empty prefill is none

    def _skips(self, block: InputBlock) -> bool:
        """Whether only Anthropic's own servers can read the block. If so, adds a warning."""
        foreign = block.type == "redacted_thinking" or block.type.endswith(("_tool_use", "_tool_result"))
        if foreign:
            self.warnings.append(_FOREIGN_SKIPPED)
        return foreign

    def _add_answer(self, blocks: list[_Placed]) -> None:
        texts, thoughts, calls = [], [], []
        for block, place, _ in blocks:
            if block.type == "thinking":
                thoughts.append(block.thinking or "")
            elif block.type == "tool_use":
                function = {"name": _needed(block.name, "name", place), "arguments": block.input}
                calls.append({"id": block.id, "type": "function", "function": function})
            else:
                texts.append(self._block_text(block, place))
        # The API cuts an answer into blocks even inside a sentence, so nothing goes between them.
        answer = {"role": "assistant", "content": "".join(texts)}
        optional = {"reasoning_content": paragraphs(*thoughts), "tool_calls": calls}
        self.messages.append(answer | {name: value for name, value in optional.items() if value})

    def _add_input(self, role: str, blocks: list[_Placed]) -> None:
        """Adds a user's or system turn. Results go first: templates want them straight after their calls."""
        results = [self._result(*placed) for placed in blocks if placed.block.type == "tool_result"]
        text = self._content([placed for placed in blocks if placed.block.type != "tool_result"])
        if role == "system" and isinstance(text, str):  # where a proxy may have put the system prompt
            text = _without_billing_line(text)
        self.messages += results
        if text or not results:
            self.messages.append({"role": role, "content": text})

    def _result(self, block: InputBlock, place: str, index: int) -> dict[str, Any]:
        blocks = _as_blocks(read_field(result_content(block.content) or "", Blocks, place))
        inner = [_Placed(one, f"{place}[{index}].content", at) for at, one in enumerate(blocks)]
        content = self._content(inner, in_result=True)
        if block.is_error or block.status == "failed":  # no template has a field for it
            content = f"Error: {content}" if isinstance(content, str) else [_text_part("Error: "), *content]
        return {"role": "tool", "content": content, "tool_call_id": block.tool_use_id}

    def _content(self, blocks: list[_Placed], in_result: bool = False) -> str | list[dict[str, Any]]:
        """Their text, or parts if some are pictures: whether the model sees is not known yet."""
        parts: list[dict[str, Any]] = []
        for are_pictures, run in groupby(blocks, lambda placed: placed.block.type == "image"):
            if are_pictures:
                parts += (_picture(placed) | {"earlier": placed.place != self._question} for placed in run)
            else:
                texts = (self._block_text(block, place, in_result) for block, place, _ in run)
                parts.append(_text_part(paragraphs(*texts)))
        parts = [part for part in parts if part.get("text") != ""]
        for index, part in enumerate(parts):
            if is_picture(part):
                is_before_text = index + 1 < len(parts) and not is_picture(parts[index + 1])
                part["margins"] = "\n\n" * (index > 0), "\n\n" * is_before_text
        return parts if any(map(is_picture, parts)) else "".join(part["text"] for part in parts)

    def _text(self, content: Any, place: str, in_result: bool = False) -> str:
        """The text of `system`, or of a block's `content`. A client may forget to write a result as text."""
        blocks = _as_blocks(read_field(result_content(content) or "", Blocks, place))
        return paragraphs(*(self._block_text(block, place, in_result) for block in blocks))

    def _block_text(self, block: InputBlock, place: str, in_result: bool = False) -> str:
        if not _is_text(block):
            return self._stand_in(block, place, in_result)
        if block.type == "text":
            return _needed(block.text, "text", place)
        if block.type == "tool_reference":
            return _needed(block.tool_name, "tool_name", place)
        if isinstance(block.source, BlockSource):
            body = block.source.data or self._text(block.source.content, place, in_result)
        else:
            body = paragraphs(block.source, self._text(block.content, place, in_result))
        if block.type == "compaction" and body:  # the summary of earlier turns, which an answer may follow
            body += "\n\n"
        return paragraphs(block.title, block.context, body)

    def _stand_in(self, block: InputBlock, place: str, in_result: bool) -> str:
        """A placeholder for a file, unless the user is asking about it. Nothing for the rest."""
        kind = "file" if block.type == "container_upload" else block.type
        placeholder = content_text([{"type": kind}], place, self.warnings)
        if placeholder and place == self._question and not in_result:
            raise unsupported(f"blocks of type {block.type!r} here", place, "Send text only.")
        return placeholder


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _picture(placed: _Placed) -> dict[str, Any]:
    source = placed.block.source if isinstance(placed.block.source, BlockSource) else BlockSource()
    url = f"data:;base64,{source.data}" if source.data else source.url or ""
    return picture_part(url, f"{placed.place}[{placed.index_there}]")


def _is_text(block: InputBlock) -> bool:
    if block.type == "document":
        return isinstance(block.source, BlockSource) and block.source.type in ("text", "content")
    return block.type in ("text", "search_result", "tool_reference", "compaction")


def _as_blocks(content: Blocks) -> list[InputBlock]:
    return [InputBlock("text", content)] if isinstance(content, str) else content


def _needed(value: str | None, field: str, place: str) -> str:
    if value is None:
        raise ApiError("invalid_parameter", f"A block in `{place}` lacks its `{field}`.", place)
    return value


def _without_billing_line(system: str) -> str:
    """Removes Claude Code's billing line, which would make every request miss the prefix cache."""
    line = _BILLING_LINE.match(system)
    return system[line.end() :].lstrip() if line else system
