"""How models mark their tool calls and thoughts. The parser and the grammar both work from this."""

import json
from typing import Literal

import msgspec

# "open": the prompt ends inside the thoughts. "unprompted": the template has none, yet a model may think.
Thinking = Literal["never", "unprompted", "optional", "open"]

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call


class ThoughtMarks(msgspec.Struct, frozen=True):
    """Thoughts stand between `opening` and `closing`. The answer after them may have marks of its own."""

    opening: str
    closing: str
    answer_opening: str = ""
    answer_closing: str = ""
    tokens: tuple[str, ...] = ()  # the parts that a tokenizer may have as special tokens


THINK_TAGS = ThoughtMarks(THINK_OPEN, THINK_CLOSE)  # its tokens show in all text
THOUGHT_MARKS = (
    ThoughtMarks("<|channel>thought", "<channel|>", tokens=("<|channel>", "<channel|>")),  # Gemma 4
    ThoughtMarks("[THINK]", "[/THINK]", tokens=("[THINK]", "[/THINK]")),  # Mistral
    ThoughtMarks("Here is my thought process:", "Here is my response:"),  # Granite 3.2
    ThoughtMarks(THINK_OPEN, THINK_CLOSE, "<response>", "</response>"),  # Granite 3.3
    THINK_TAGS,
)


class ToolFormat(msgspec.Struct, frozen=True):
    """A call is `opening`, `head(name)`, the arguments as a JSON object, "}", and `closing`."""

    opening: str
    closing: str
    arguments_key: str
    # If true, `opening` starts a call anywhere. If false, a call can only start the reply, and is
    # known to be one once it has named a declared tool.
    after_text: bool
    separator: str | None  # between calls; None if the format has room for only one

    # What a model may write by itself. The first of each is what its template shows, and what is forced.
    before_name: tuple[str, ...] = ('{"name": ',)
    other_arguments_keys: tuple[str, ...] = ()
    leads: tuple[str, ...] = ("",)  # before `opening`
    special_lead: str = ""  # a lead that is a special token, and so is not in the text

    @property
    def after_name(self) -> tuple[str, ...]:
        """What may stand between the tool's name and its arguments."""
        return tuple(f', "{key}": ' for key in (self.arguments_key, *self.other_arguments_keys))

    def head(self, name: str) -> str:
        """The start of a call, up to its arguments, as the template shows it."""
        return self.before_name[0] + json.dumps(name, ensure_ascii=False) + self.after_name[0]

    def starts(self) -> list[str]:
        """All that a call may start with, up to the tool's name."""
        return [lead + self.opening + before for lead in self.leads for before in self.before_name]


TAGGED = ToolFormat(f"{CALL_OPEN}\n", f"\n{CALL_CLOSE}", "arguments", after_text=True, separator="\n")
BARE = ToolFormat(
    "",
    "",
    "parameters",
    after_text=False,
    separator="\n",
    before_name=tuple(
        f'{{{kind}"{key}": ' for kind in ("", '"type": "function", ') for key in ("name", "function")
    ),
    other_arguments_keys=("arguments",),
    leads=("", PYTHON_TAG),
)
FENCED = ToolFormat("```json\n", "\n```", "arguments", after_text=False, separator=None)
