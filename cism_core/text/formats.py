"""How models mark their tool calls and thoughts. The parser and the grammar both work from this."""

import json
from typing import Literal

import msgspec

Thinking = Literal["never", "optional", "open"]  # "open": the prompt ends inside the thoughts

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"


class ToolFormat(msgspec.Struct, frozen=True):
    """A call is `opening`, `head(name)`, the arguments as a JSON object, "}", and `closing`."""

    opening: str
    closing: str
    arguments_key: str
    # If true, `opening` starts a call anywhere. If false, a call can only start the reply, and is
    # known to be one once it has named a declared tool.
    after_text: bool
    separator: str | None  # between calls; None if the format has room for only one

    def head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


TAGGED = ToolFormat(f"{CALL_OPEN}\n", f"\n{CALL_CLOSE}", "arguments", after_text=True, separator="\n")
BARE = ToolFormat("", "", "parameters", after_text=False, separator="\n")
FENCED = ToolFormat("```json\n", "\n```", "arguments", after_text=False, separator=None)
