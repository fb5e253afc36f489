"""Tells the kinds of a tool's parameters, for a notation in which a string has no quotes.

There, text that looks like another kind which its parameter may have is read as that kind. So the grammar
keeps such text out of strings, and what is read is always what the grammar held to the schema.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import msgspec

from cism_core.text.schemas.nodes import KINDS
from cism_core.text.schemas.numbers import INTEGER, NUMBER
from cism_core.text.schemas.rules import Member, ObjectForm
from cism_core.text.schemas.spelling import not_starting_with

Kinds = frozenset[str]

# How a value starts, with a line break after its end. In Python's syntax and in llguidance's.
_LOOKS = {
    "null": r"(?:null|None)\n",
    "boolean": r"(?:true|false|True|False)\n",
    "integer": rf"{INTEGER}(?:\.0+|(?:\.[0-9]+)?e\+[0-9]+)?\n",
    "fraction": rf"{NUMBER}\n",
    "array": r"\[",
    "object": r"\{",
}


class ParameterKinds(msgspec.Struct, frozen=True):
    """The kinds of value that each parameter of a tool may have."""

    listed: dict[str, Kinds] = {}
    others: Kinds = frozenset(KINDS)

    def of(self, name: str) -> Kinds:
        """Those of one parameter."""
        return self.listed.get(name, self.others)


def parameter_kinds(
    forms: list[ObjectForm], kinds_of: Callable[[int], Kinds]
) -> tuple[ParameterKinds, dict[int, Kinds]]:
    """The kinds by name, whichever form the arguments take, and the kinds that each value may be read as."""
    places: dict[str | None, list[Member]] = {member.name: [] for form in forms for member in form.listed}
    places[None] = []
    for form in forms:
        own = {member.name: [member] for member in form.listed}
        for name, members in places.items():
            members += own.get(name, form.others)

    by_name: dict[str | None, Kinds] = {}
    by_value: dict[int, Kinds] = defaultdict(frozenset)
    for name, members in places.items():
        by_name[name] = frozenset().union(*(kinds_of(member.value) for member in members))
        for member in members:
            by_value[member.value] |= by_name[name]
    listed = {name: kinds for name, kinds in by_name.items() if name is not None}
    return ParameterKinds(listed, by_name[None]), by_value


def looks_like(text: str, kinds: Iterable[str]) -> bool:
    """Whether the text starts as a value of one of the kinds does, strings aside."""
    return any(re.match(look, f"{text}\n") for look in _looks(kinds))


def unlike(kinds: Iterable[str]) -> list[str]:
    """Conditions on a Lark terminal for a string and the line break after it: that it `looks_like` none."""
    return [not_starting_with("|".join(looks))] if (looks := _looks(kinds)) else []


def _looks(kinds: Iterable[str]) -> list[str]:
    return [look for kind, look in _LOOKS.items() if kind in kinds]
