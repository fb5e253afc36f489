"""Turns a conversation into a prompt with the model's own chat template."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from cism_core.api.errors import ParameterError, PromptError, check_cancel
from cism_core.api.options import Capability
from cism_core.api.warnings import RequestWarning
from cism_core.text.alternation import alternating
from cism_core.text.formats import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    THINK_TAGS,
    Thinking,
    ThoughtMarks,
    ToolFormat,
)
from cism_core.text.instructions import fit_instructions
from cism_core.text.jinja import Template
from cism_core.text.markers import BREAK, Markers
from cism_core.text.messages import RAW_ARGUMENTS, PicturePart, normalise_message, pending_question
from cism_core.text.parameter_kinds import ParameterKinds
from cism_core.text.picture_marks import (
    PictureMarks,
    picture_marker,
    render_pictures,
    split_at_pictures,
    with_parts,
)
from cism_core.text.thoughts import ThoughtSupport
from cism_core.text.tokenizer import Tokenizer
from cism_core.text.tool_prompt import (
    QUESTION,
    RESULT_CLOSE,
    RESULT_OPEN,
    PlainMessage,
    PlainTool,
    ToolSupport,
)

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_END = BREAK * 2  # marks the end of a message that is to be continued; no disarmed text holds it
_ANSWER = {"role": "assistant", "content": "probe_answer"}


class ChatPrompt(msgspec.Struct, frozen=True):
    """A rendered conversation, and what may be expected of the reply."""

    token_ids: list[int]
    tool_formats: tuple[ToolFormat, ...] = ()  # empty without tools; the model's own comes first
    tool_names: tuple[str, ...] = ()
    thinking: Thinking = "never"
    continued: str = ""  # the text of the final message, if the reply goes on from it
    warnings: tuple[str, ...] = ()  # what was relaxed or skipped to render it
    thought_marks: ThoughtMarks = THINK_TAGS
    parameter_kinds: dict[str, ParameterKinds] = {}  # by tool, as the reply's grammar has them
    end_ids: frozenset[int] = frozenset()  # what closes the assistant's turn, and so ends the reply

    @property
    def marks(self) -> tuple[str, ...]:
        """The tokens that the reply's parser reads, which its text shows even if they are special."""
        of_calls = tuple(token for form in self.tool_formats for token in form.tokens)
        return of_calls if self.thinking == "never" else of_calls + self.thought_marks.tokens


class ChatTemplate:
    """A model's chat template, and what it is able to render. Safe to share between threads."""

    def __init__(
        self,
        source: str | None,
        tokenizer: Tokenizer,
        tool_source: str | None = None,
        pictures: PictureMarks | None = None,
    ) -> None:
        """`tool_source` is the template named `tool_use`, which renders the conversations that have tools.

        A model that sees has `pictures`.
        """
        self._for_tools = ChatTemplate(tool_source, tokenizer, None, pictures) if tool_source else None
        self._pictures = pictures
        self._tokenizer = tokenizer
        self._template = None if source is None else Template(source)
        source = source or ""
        # Some templates of models that see show nothing of a message whose content is a string.
        self._needs_parts = False
        if QUESTION["content"] not in self._probe([QUESTION], (), {}):
            self._needs_parts = QUESTION["content"] in self._probe([with_parts(QUESTION)], (), {})
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._thoughts = ThoughtSupport(source, lambda variables: self._probe([QUESTION], (), variables))
        self.capabilities: tuple[Capability, ...] = ("chat", "tools") if source or tool_source else ()
        if self._thoughts.thinks or (self._for_tools and "thinking" in self._for_tools.capabilities):
            self.capabilities += ("thinking",)
        if pictures and self.capabilities:
            self.capabilities += ("vision",)

        # Special tokens are never a caller's to write. The tags of calls, results and thoughts are for
        # the system and the assistant, who may quote them, and not for users and tools.
        special = {text for text, token in tokenizer.added_ids.items() if token in tokenizer.special_ids}
        special |= pictures.tokens if pictures else set()
        reply_tags = {CALL_OPEN, CALL_CLOSE, THINK_OPEN, THINK_CLOSE, *self._thoughts.marks.tokens}
        self._tools = ToolSupport(lambda messages, tools: self._probe(messages, tools, {}), special)
        self.call_tokens = self._tools.format.tokens  # the special tokens that its calls are written with
        tags = {*_TAG.findall(source), *reply_tags, *self.call_tokens, RESULT_OPEN, RESULT_CLOSE}
        self._own_markers = Markers(special - reply_tags)
        self._all_markers = Markers(special | (tags & tokenizer.added_ids.keys()))
        self._end_ids = self._closing_ids((special | tags) - reply_tags - {*self.call_tokens})

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[PlainTool] = (),
        variables: Mapping[str, Any] | None = None,
        check: Callable[[str], None] | None = None,
        cancel: threading.Event | None = None,
        lay_out: Callable[[list[PicturePart]], list[str]] | None = None,
    ) -> ChatPrompt:
        """Renders and tokenizes a conversation, whose messages and tools are as in OpenAI's chat API.

        `variables` are extra ones for the template. As in transformers, `continue_final_message`,
        `add_generation_prompt` and `documents` are among them.
        `check` may refuse the text, by raising, before it is tokenized. `lay_out` gives the text that stands
        for each picture, and without it the model is taken not to see.
        """
        if tools and self._for_tools:
            return self._for_tools.render(messages, tools, variables, check, cancel, lay_out)
        if not messages:
            raise PromptError("There must be at least one message.", "messages")
        if taken := {"messages", "tools"} & set(variables or ()):
            raise ParameterError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
        warnings: list[str] = []
        offered = _disarm(tools, self._own_markers, cancel)
        settings = {
            name: _disarm(value, self._all_markers if name == "documents" else self._own_markers, cancel)
            for name, value in self._thoughts.variables(variables or {}).items()
        }
        continues = bool(settings.pop("continue_final_message", False))
        pictures: list[PicturePart] = []
        conversation = self._normalise(messages, continues, warnings, pictures if lay_out else None, cancel)
        if continues:
            _check_continuable(conversation[-1], settings, self._tools.format)
            settings["add_generation_prompt"] = False

        def write(turns: list[PlainMessage], **changes: Any) -> str:
            turns, shown = self._tools.adapt(turns, offered)
            rest: dict[str, Any] = {"tools": shown, "variables": settings | changes, "cancel": cancel}
            if not (pictures and self._pictures):
                return self._text(turns, **rest)
            attempt, render = partial(self._probe, **rest), partial(self._text, **rest)
            return render_pictures(turns, self._pictures, attempt, render)

        def probe(turns: list[PlainMessage]) -> str:
            return self._probe(*self._tools.adapt(turns, offered), settings, cancel)

        def fit(turns: list[PlainMessage]) -> tuple[list[PlainMessage], str]:
            turns = fit_instructions(turns, probe, self._tools.shows_system, warnings)
            return turns, _up_to_last_word(turns, write) if continues else write(turns)

        try:
            conversation, text = fit(conversation)
        except PromptError:
            if (mended := alternating(conversation, warnings)) == conversation:
                raise
            conversation, text = fit(mended)
        if settings.get("add_generation_prompt", True):
            text = self._thoughts.switched(text, settings, warnings)
        if pictures and lay_out:
            (text, *texts), numbers = split_at_pictures(text)
            shown = lay_out([pictures[number] for number in numbers])
            text += "".join(picture + following for picture, following in zip(shown, texts, strict=True))
        if check:
            check(text)
        if settings.get("documents") and write(conversation) == write(conversation, documents=None):
            problem = "The chat template does not show `documents` to the model. Put them in a message."
            raise ParameterError(problem, "documents")

        continued = (
            split_at_pictures(conversation[-1]["content"])[0][-1].replace(BREAK, "") if continues else ""
        )
        return ChatPrompt(
            token_ids=self._tokenizer.encode_marked(text, cancel=cancel),
            tool_formats=self._tools.reply_formats if tools else (),
            tool_names=tuple(tool["function"]["name"] for tool in tools),
            thinking=self._thoughts.state(text, continued),
            continued=continued,
            warnings=tuple(dict.fromkeys(warnings)),
            thought_marks=self._thoughts.marks,
            end_ids=self._end_ids,
        )

    def _closing_ids(self, controls: set[str]) -> frozenset[int]:
        """Finds the control token that ends the assistant's turn, which a fine-tune's config may not name.

        Where nothing closes a turn, it is the one that opens the user's next.
        """
        ids = self._tokenizer.added_ids
        for messages in ([QUESTION, _ANSWER], [QUESTION, _ANSWER, QUESTION]):
            text = self._probe(messages, (), {"add_generation_prompt": False})
            rest = text.partition(_ANSWER["content"])[2].lstrip()
            rest = rest.removeprefix(self._thoughts.marks.answer_closing).lstrip()
            if found := [token for token in controls & ids.keys() if rest.startswith(token)]:
                return frozenset({ids[max(found, key=len)]})
        return frozenset()

    def _normalise(
        self,
        messages: Sequence[Mapping[str, Any]],
        continues: bool,
        warnings: list[str],
        pictures: list[PicturePart] | None,
        cancel: threading.Event | None,
    ) -> list[PlainMessage]:
        """The messages, disarmed. Their pictures are moved to `pictures`, unless that is None."""
        conversation: list[PlainMessage] = []
        wrapped: list[str] = []
        roles = [stated.get("role") if isinstance(stated, Mapping) else None for stated in messages]
        question = pending_question(roles, continues)
        for index, stated in enumerate(messages):
            message = normalise_message(
                stated, index, wrapped, warnings, pictures is not None, index == question
            )
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
            own = message["role"] in ("system", "developer", "assistant")
            message = _disarm(message, self._own_markers if own else self._all_markers, cancel)
            if pictures is not None and isinstance(pieces := message["content"], list):
                numbers = range(len(pictures), len(pictures) + len(pieces) // 2)
                pictures += pieces[1::2]
                pieces[1::2] = map(picture_marker, numbers)
                message["content"] = "".join(pieces)
            conversation.append(message)
        if wrapped:
            others = f" The same goes for {len(wrapped) - 1} more." if wrapped[1:] else ""
            sentence = f"`{wrapped[0]}` is not a JSON object, so the model sees it under `{RAW_ARGUMENTS}`."
            warnings.append(RequestWarning(sentence + others, "arguments_wrapped"))
        return conversation

    def _probe(self, *arguments: Any, **keywords: Any) -> str:
        """Renders as `_text` does, but gives "" if the template refuses."""
        try:
            return self._text(*arguments, **keywords)
        except PromptError:
            return ""

    def _text(
        self,
        messages: list[PlainMessage],
        tools: Sequence[PlainTool],
        variables: Mapping[str, Any],
        cancel: threading.Event | None = None,
    ) -> str:
        if self._template is None:
            raise PromptError(
                "This model has no chat template. Use completions, or give it one with --chat-template.",
                "messages",
            )
        if self._needs_parts:
            messages = [with_parts(message, pictures=False) for message in messages]
        defaults = {**self._tokenizer.named, "add_generation_prompt": True, "documents": None}
        return self._template.render(
            {**defaults, **variables, "messages": messages, "tools": tools or None}, cancel
        )


def gather_variables(
    variables: Mapping[str, Any] | None,
    continue_final_message: bool | None,
    add_generation_prompt: bool | None,
    documents: Sequence[Mapping[str, Any]] | None,
) -> dict[str, Any]:
    """A template's variables, with those that have arguments of their own. An argument that is set wins."""
    named = {
        "continue_final_message": continue_final_message,
        "add_generation_prompt": add_generation_prompt,
        "documents": documents,
    }
    return {**(variables or {}), **{name: value for name, value in named.items() if value is not None}}


def _begins_call(text: str, form: ToolFormat) -> bool:
    if form.after_text and form.marks[0] != CALL_OPEN and form.marks[0] in text:
        return True
    return text.rfind(CALL_OPEN) > text.rfind(CALL_CLOSE)


def _check_continuable(final: PlainMessage, variables: Mapping[str, Any], form: ToolFormat) -> None:
    if variables.get("add_generation_prompt"):
        problem = "it contradicts add_generation_prompt, which starts a new one"
    elif final.get("tool_calls") or _begins_call(final["content"], form):
        problem = "it holds a tool call. Use tool_choice to get one"
    else:
        return
    raise ParameterError(f"The final message cannot be continued: {problem}.", "continue_final_message")


def _up_to_last_word(conversation: list[PlainMessage], write: Callable[[list[PlainMessage]], str]) -> str:
    """The rendered conversation, without what closes its final message."""
    *earlier, final = conversation
    text, found, rest = write([*earlier, final | {"content": f"{final['content']}{_END} "}]).rpartition(_END)
    if not found:
        raise ParameterError(
            "The final message cannot be continued: the chat template does not show it.",
            "continue_final_message",
        )
    trims_messages = not rest.startswith(" ")
    return text.rstrip() if trims_messages and final["content"].strip() else text


def _disarm(value: Any, markers: Markers, cancel: threading.Event | None) -> Any:
    """A copy in which no string, at any depth, holds a live marker."""
    check_cancel(cancel)
    if isinstance(value, str):
        return markers.disarm(value, cancel)
    if isinstance(value, Mapping):
        return {_disarm(key, markers, cancel): _disarm(item, markers, cancel) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_disarm(item, markers, cancel) for item in value]
    return value
