"""Reads Ollama's Modelfile."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast, get_args

import msgspec

from cism_core import SettingError
from cism_core.files import read_text
from cism_core.store.presets import Role, Turn

_BLANK = re.compile(r"(?:\s+|#.*)*")
_WORD = re.compile(r"(\S+)[^\S\n]*")
# A quoted text may span lines, and ends with the first quote that ends a line.
_VALUE = re.compile(r'(?:"""(?s:(.*?))"""|"(?!"")(?s:(.*?))"|(?!")(.*?))[^\S\n]*$', re.MULTILINE)
_ROLES = get_args(Role)
_UNUSED = ("LICENSE", "REQUIRES")
_TEMPLATES = ("TEMPLATE", "RENDERER", "PARSER")


class Modelfile(msgspec.Struct):
    """What a Modelfile says. Paths in it are as it has them."""

    base: str = ""
    adapter: str = ""
    system: str | None = None
    messages: list[Turn] = []
    parameters: list[tuple[str, str]] = []


def read_modelfile(path: Path) -> Modelfile:
    """Raises `SettingError`, with the line, for whatever cannot be honoured."""
    file = Modelfile()
    for place, command, key, value in _instructions(read_text(path), path.name):
        if command in _TEMPLATES:
            raise SettingError(
                f"{place}: CISM does not run {command}, since it uses the model's own chat template. Delete "
                "it; or write it in Jinja, and give that to `cism serve --chat-template`."
            )
        if (command == "FROM" and file.base) or (command == "ADAPTER" and file.adapter):
            raise SettingError(f"{place} is a second {command}; keep only the language model's.")
        if command == "FROM":
            file.base = value
        elif command == "ADAPTER":
            file.adapter = value
        elif command == "SYSTEM":
            file.system = value.strip()
        elif command == "PARAMETER":
            file.parameters.append((key, value))
        elif command == "MESSAGE" and key in _ROLES:
            file.messages.append(Turn(cast(Role, key), value.strip()))
        elif command == "MESSAGE":
            raise SettingError(f"{place}: a MESSAGE is from {', '.join(_ROLES)}, and not from {key!r}.")
        elif command not in _UNUSED:
            raise SettingError(
                f"{place} starts with {command[:40]!r}, and not with FROM, SYSTEM, PARAMETER, MESSAGE or "
                'ADAPTER. Put a text of several lines between """ and """.'
            )
    return file


def _instructions(text: str, name: str) -> Iterator[tuple[str, str, str, str]]:
    """Each instruction's place, its command, a parameter's key or a message's role, and its value."""
    position = 0
    while (blank := _BLANK.match(text, position)) and (first := _WORD.match(text, blank.end())):
        place = f"Line {text.count(chr(10), 0, first.start()) + 1} of {name}"
        command = first[1].upper()
        key = _WORD.match(text, first.end()) if command in ("PARAMETER", "MESSAGE") else None
        if not (value := _VALUE.match(text, (key or first).end())):
            raise SettingError(f"{place} opens a quotation that no line ends with a closing quote.")
        position = value.end()
        yield place, command, key[1].lower() if key else "", value[1] or value[2] or value[3] or ""
