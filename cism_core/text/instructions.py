"""Merges system and developer messages, for a template that would drop or refuse some of them."""

import re
from collections.abc import Callable

from cism_core.api.errors import PromptError
from cism_core.text.tool_prompt import PlainMessage

_ROLES = ("system", "developer")
_PROBE = re.compile(r"probe_\d+_end")
_MOVED = (
    "The chat template has no place for a later system or developer message, so it was moved to the start."
)
_AS_USER = "The chat template has no system role, so the instructions open the first user message."


def fit_instructions(
    messages: list[PlainMessage],
    render: Callable[[list[PlainMessage]], str],
    has_system: bool,
    warnings: list[str],
) -> list[PlainMessage]:
    """The messages as they are, unless only merging their instructions gets all of them rendered."""
    places = [index for index, message in enumerate(messages) if message["role"] in _ROLES]
    if not places or (places == [0] and has_system) or _renders_instructions(messages, render):
        return messages
    merged = _merge(messages)
    if not _renders_instructions(merged, render):
        if has_system or not _renders_instructions(merged, lambda turns: render(_as_user(turns))):
            return messages
        warnings.append(_AS_USER)
        return _as_user(merged)
    if places[-1] >= len(places):
        warnings.append(_MOVED)
    return merged


def _renders_instructions(messages: list[PlainMessage], render: Callable[[list[PlainMessage]], str]) -> bool:
    probes = {index: f"probe_{index}_end" for index, m in enumerate(messages) if m["role"] in _ROLES}
    try:
        text = render([m | {"content": probes.get(index, "Text.")} for index, m in enumerate(messages)])
    except PromptError:
        return False
    return set(_PROBE.findall(text)) >= set(probes.values())


def _merge(messages: list[PlainMessage]) -> list[PlainMessage]:
    """One system message, and then the rest. A user's turn that an instruction split is joined again."""
    instructions: list[str] = []
    turns: list[list[PlainMessage]] = []
    after_instruction = False
    for message in messages:
        role = message["role"]
        if role in _ROLES:
            instructions.append(message["content"])
        elif after_instruction and turns and role == turns[-1][0]["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
        after_instruction = role in _ROLES
    return [
        {"role": "system", "content": "\n\n".join(filter(None, instructions))},
        *(turn[0] | {"content": "\n\n".join(part["content"] for part in turn)} for turn in turns),
    ]


def _as_user(merged: list[PlainMessage]) -> list[PlainMessage]:
    """The system message as the start of the user's first turn."""
    system, *turns = merged
    first = turns.pop(0) if turns and turns[0]["role"] == "user" else {"role": "user", "content": ""}
    return [first | {"content": "\n\n".join(filter(None, (system["content"], first["content"])))}, *turns]
