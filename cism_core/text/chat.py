"""Turns a conversation into a prompt with the model's own chat template."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from cism_core.api.errors import ParameterError, PromptError
from cism_core.text.formats import CALL_CLOSE, CALL_OPEN, FENCED, THINK_CLOSE, THINK_OPEN, ToolFormat
from cism_core.text.jinja import Template
from cism_core.text.markers import Markers
from cism_core.text.messages import normalise_message
from cism_core.text.tokenizer import Tokenizer
from cism_core.text.tool_prompt import RESULT_CLOSE, RESULT_OPEN, Message, Tool, ToolSupport

Thinking = Literal["never", "optional", "open"]  # "open": the prompt ends inside the thoughts

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class ChatPrompt(msgspec.Struct, frozen=True):
    """A rendered conversation, and what may be expected of the reply."""

    token_ids: list[int]
    tool_formats: tuple[ToolFormat, ...] = ()  # empty without tools; the model's own comes first
    tool_names: tuple[str, ...] = ()
    thinking: Thinking = "never"


class ChatTemplate:
    """A model's chat template, and what it is able to render. Safe to share between threads."""

    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = None if source is None else Template(source)
        source = source or ""
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._thinks = THINK_OPEN in source or THINK_CLOSE in source

        # Special tokens are never a caller's to write. The tags of calls, results and thoughts are for
        # the system and the assistant, who may quote them, and not for users and tools.
        special = {text for text, token in tokenizer.added_ids.items() if token in tokenizer.special_ids}
        reply_tags = {CALL_OPEN, CALL_CLOSE, THINK_OPEN, THINK_CLOSE}
        tags = {*_TAG.findall(source), *reply_tags, RESULT_OPEN, RESULT_CLOSE} & tokenizer.added_ids.keys()
        self._own_markers = Markers(special - reply_tags)
        self._all_markers = Markers(special | tags)
        self._tools = ToolSupport(lambda messages, tools: self._text(messages, tools, {}))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        check: Callable[[str], None] | None = None,
    ) -> ChatPrompt:
        """Renders and tokenizes a conversation, whose messages and tools are as in OpenAI's chat API.

        `variables` are extra ones for the template.
        `check` may refuse the text, by raising, before it is tokenized.
        """
        if not messages:
            raise PromptError("There must be at least one message.", "messages")
        if taken := {"messages", "tools"} & set(variables or ()):
            raise ParameterError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
        conversation, offered = self._tools.adapt(
            [self._prepare(message, index) for index, message in enumerate(messages)],
            _disarm(tools, self._own_markers),
        )
        text = self._text(conversation, offered, _disarm(variables or {}, self._own_markers))
        if check:
            check(text)

        ending = text[-64:].rstrip()
        thinking: Thinking = "optional" if self._thinks and not ending.endswith(THINK_CLOSE) else "never"
        return ChatPrompt(
            token_ids=self._tokenizer.encode_marked(text),
            tool_formats=(self._tools.format, FENCED) if tools else (),
            tool_names=tuple(tool["function"]["name"] for tool in tools),
            thinking="open" if ending.endswith(THINK_OPEN) else thinking,
        )

    def _prepare(self, stated: Mapping[str, Any], index: int) -> Message:
        message = normalise_message(stated, index)
        if message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        own = message["role"] in ("system", "developer", "assistant")
        return dict(_disarm(message, self._own_markers if own else self._all_markers))

    def _text(self, messages: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        if self._template is None:
            raise PromptError(
                "This model has no chat template. Use completions, or give it one with --chat-template.",
                "messages",
            )
        defaults = {**self._tokenizer.named, "add_generation_prompt": True, "documents": None}
        return self._template.render({**defaults, **variables, "messages": messages, "tools": tools or None})


def _disarm(value: Any, markers: Markers) -> Any:
    """A copy in which no string, at any depth, holds a live marker."""
    if isinstance(value, str):
        return markers.disarm(value)
    if isinstance(value, Mapping):
        return {_disarm(key, markers): _disarm(item, markers) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_disarm(item, markers) for item in value]
    return value
