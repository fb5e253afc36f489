"""Finds out what a template can do with tools, and does the rest in plain messages."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from cism_core.api.errors import PromptError
from cism_core.text.formats import BARE, CALL_OPEN, TAGGED, ToolFormat

PlainMessage = dict[str, Any]
PlainTool = dict[str, Any]

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
_INSTRUCTIONS = f"""You can call these functions, each described in JSON:
%s

To call one, write this and wait for its result:
{TAGGED.opening}{TAGGED.head("the function's name")}{{"a parameter": "its value"}}}}{TAGGED.closing}

If no function is needed, or you have the results, answer in plain words."""

_PROBE, _CALLED = "probe_name", "probe_call"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}},
    },
}
_PROBE_CALL = {"id": "probe0001", "type": "function", "function": {"name": _CALLED, "arguments": {}}}
QUESTION = {"role": "user", "content": "A question."}
_EXCHANGE = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "probe_result", "tool_call_id": _PROBE_CALL["id"]},
]


class ToolSupport:
    """What a template does with tools, judged by what it renders. An unknown format counts as none."""

    def __init__(self, render: Callable[[list[PlainMessage], Sequence[PlainTool]], str]) -> None:
        def probe(messages: list[Any], tools: Sequence[PlainTool] = ()) -> str:
            try:
                return render(messages, tools)
            except PromptError:
                return ""

        offer, history = probe([QUESTION], [_PROBE_TOOL]), probe(_EXCHANGE, [_PROBE_TOOL])
        tagged = CALL_OPEN in offer and '"arguments"' in offer
        bare = not tagged and BARE.head(_CALLED) in history
        self.format: ToolFormat = BARE if bare else TAGGED
        self._offers_tools = _PROBE in offer and (tagged or bare)
        self._writes_calls = self._offers_tools and _CALLED in history
        self._writes_results = self._offers_tools and "probe_result" in history
        self.has_system = _PROBE in probe([{"role": "system", "content": _PROBE}, QUESTION])

    def adapt(
        self, messages: list[PlainMessage], tools: Sequence[PlainTool]
    ) -> tuple[list[PlainMessage], Sequence[PlainTool]]:
        """The messages and tools to give to the template."""
        messages = [part for message in messages for part in self._calls(message)]
        if not self._writes_results:
            messages = _results_as_user_turns(messages)
        if not tools or self._offers_tools:
            return messages, tools
        listing = "\n".join(_json(tool.get("function", tool)) for tool in tools)
        instructions, first = _INSTRUCTIONS % listing, messages[0]
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *messages[1:]], ()
        if self.has_system:
            return [{"role": "system", "content": instructions}, *messages], ()
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *messages[1:]], ()

    def _calls(self, message: PlainMessage) -> list[PlainMessage]:
        calls = message.get("tool_calls")
        if not calls:
            return [message]
        if self._writes_calls:  # Llama 3's template takes one call a message
            return [message | {"tool_calls": [call]} for call in calls] if self.format is BARE else [message]
        lines = [message["content"]] if message["content"] else []
        for call in calls:
            name, arguments = call["function"]["name"], _json(call["function"]["arguments"])
            lines.append(f"{self.format.opening}{self.format.head(name)}{arguments}}}{self.format.closing}")
        return [{"role": message["role"], "content": "\n".join(lines)}]


def _results_as_user_turns(messages: list[PlainMessage]) -> list[PlainMessage]:
    """Results in a row, and a user's words after them, share a turn: some templates demand alternation."""
    turns: list[PlainMessage] = []
    results: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(f"{RESULT_OPEN}\n{message['content']}\n{RESULT_CLOSE}")
        elif results and message["role"] == "user":
            results.append(message["content"])
        else:
            turns += [*_user_turn(results), message]
            results = []
    return turns + _user_turn(results)


def _user_turn(parts: list[str]) -> list[PlainMessage]:
    return [{"role": "user", "content": "\n".join(parts)}] if parts else []


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
