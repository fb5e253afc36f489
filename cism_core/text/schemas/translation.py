"""Reads a whole schema into the forms of its values, and writes those as a grammar."""

import json
from collections import defaultdict
from typing import Any

from cism_core.text.schemas.alternatives import Alternatives, Expander
from cism_core.text.schemas.nodes import COMBINATORS, KINDS, Conjunction, Findings, Node, count_range, kind_of
from cism_core.text.schemas.numbers import number_fits, number_forms, number_terminal
from cism_core.text.schemas.objects import ADMIT_OTHER_KEYS, object_form
from cism_core.text.schemas.rules import ArrayForm, Form, RuleWriter, Scalar
from cism_core.text.schemas.spelling import quoted
from cism_core.text.schemas.strings import string_fits, string_forms

_NOTHING_FITS = 'no value fits it, as when "minimum" is above "maximum", or an object must contain itself'


def document_grammar(text: str, strict: bool) -> tuple[str, list[str]]:
    """The grammar of a document that fits a schema, and warnings of what was relaxed."""
    findings = Findings("The schema", "response_format", strict)
    grammar = _GrammarWriter(Node(json.loads(text), findings)).grammar(any_order=False)
    if grammar is None:
        raise findings.refusal(_NOTHING_FITS)
    return grammar, list(findings.warnings)


def arguments_grammar(tool: str, text: str, strict: bool) -> tuple[str, list[str]]:
    """The grammar of a tool's arguments, and warnings of what was relaxed."""
    findings = Findings(f'The schema of the tool "{tool}"', "tools", strict)
    schema = json.loads(text)
    an_object = Node({"type": "object"}, findings)
    limit = Node({"const": {}}, findings) if _takes_nothing(schema) else an_object
    grammar = _GrammarWriter(Node(schema, findings), limit).grammar(any_order=not strict)
    if grammar is None:
        findings.relax('no value of type "object" fits it', "the arguments may be any object")
        grammar = _GrammarWriter(an_object).grammar(any_order=False)
        assert grammar
    return grammar, list(findings.warnings)


def _takes_nothing(schema: dict[str, Any]) -> bool:
    """Whether a tool lists no parameters, as opposed to leaving them open with a bare type."""
    describing = ("properties", "required", "const", "enum", *COMBINATORS, *ADMIT_OTHER_KEYS)
    if any(schema.get(keyword) for keyword in describing) or schema.get("additionalProperties") == {}:
        return False
    return "properties" in schema or "type" not in schema


class _GrammarWriter:
    """Numbers each distinct value as it is met, so that recursive schemas end. Value 0 is the whole."""

    def __init__(self, root: Node, *further: Node) -> None:
        self._findings = root.findings
        self._expander = Expander(root)
        self._numbers: dict[Alternatives, int] = {}
        self._values: list[Alternatives] = []
        self._literals: dict[str, Node] = {}
        self._value_of((root, *further))

    def grammar(self, any_order: bool) -> str | None:
        """The rules in Lark. None if no value fits."""
        forms: list[list[Form]] = []
        for alternatives in self._values:  # which grows meanwhile
            forms.append([form for parts in alternatives for form in self._forms(parts)])
        self._expander.relax_overlaps()
        possible = _possible_values(forms)
        if 0 not in possible:
            return None
        writer = RuleWriter(any_order)
        for number in sorted(possible):
            writer.add_value(number, _narrowed(forms[number], possible))
        return "\n".join(["start: v0", *writer.lines])

    def _value_of(self, parts: Conjunction) -> int:
        self._findings.spend(1 + len(parts))
        alternatives = self._expander.expand(parts)
        if alternatives not in self._numbers:
            self._numbers[alternatives] = len(self._values)
            self._values.append(alternatives)
        return self._numbers[alternatives]

    def _forms(self, parts: Conjunction) -> list[Form]:
        kinds, values = self._expander.allowed(parts)
        self._findings.spend(1 + len(values or ()))
        for kind in KINDS:
            for node in parts if kind in kinds else ():
                node.relax_unenforced(kind)
        if values is not None:
            return [form for value in values.values() for form in self._literal_forms(parts, value, kinds)]
        forms: list[Form] = []
        if "null" in kinds:
            forms.append(Scalar('"null"'))
        if "boolean" in kinds:
            forms.append(Scalar('"true" | "false"'))
        if "integer" in kinds:
            forms += number_forms(parts, whole="fraction" not in kinds)
        if "string" in kinds:
            forms += string_forms(parts)
        if "array" in kinds:
            forms.append(self._array_form(parts))
        if "object" in kinds:
            forms.append(object_form(parts, self._value_of))
        return forms

    def _literal_forms(self, parts: Conjunction, value: Any, kinds: set[str]) -> list[Form]:
        """The form of one value from an "enum" or a "const", if it fits the other keywords."""
        match kind_of(value):
            case "string":
                return [Scalar(quoted(value))] if string_fits(parts, value) else []
            case "integer" | "fraction":
                return (
                    [Scalar(number_terminal(value, "fraction" in kinds))] if number_fits(parts, value) else []
                )
            case "array":
                items = [{"const": item} for item in value]
                shape = self._literal({"prefixItems": items, "items": False, "minItems": len(items)})
                return [self._array_form((shape, *parts))]
            case "object":
                members = {key: {"const": item} for key, item in value.items()}
                shape = self._literal(
                    {"properties": members, "required": [*value], "additionalProperties": False}
                )
                return [object_form((shape, *parts), self._value_of)]
        return [Scalar(f'"{json.dumps(value)}"')]

    def _literal(self, schema: dict[str, Any]) -> Node:
        return self._literals.setdefault(json.dumps(schema), Node(schema, self._findings))

    def _array_form(self, parts: Conjunction) -> ArrayForm:
        layouts = [_items(node) for node in parts]

        def item(index: int) -> int:
            schemas = (prefix[index : index + 1] or rest for prefix, rest in layouts)
            return self._value_of(tuple(node for nodes in schemas for node in nodes))

        length = max((len(prefix) for prefix, _ in layouts), default=0)
        return ArrayForm([item(index) for index in range(length)], item(length), *count_range(parts, "Items"))


def _items(node: Node) -> tuple[list[Node], list[Node]]:
    """The schemas of an array's first items, and the schema of the others if there is one."""
    prefix, rest = (
        ("items", "additionalItems") if isinstance(node.get("items"), list) else ("prefixItems", "items")
    )
    return node.members(prefix), [] if node.get(rest) is None else [node.child(rest)]


def _possible_values(forms: list[list[Form]]) -> set[int]:
    """The values that some document fits. A grammar with any other would lead a model into a dead end."""
    users = defaultdict(set)
    for number, own in enumerate(forms):
        for form in own:
            for value in () if isinstance(form, Scalar) else form.values():
                users[value].add(number)
    possible: set[int] = set()
    waiting = dict.fromkeys(range(len(forms)))  # a stack without repeats, with the innermost values on top
    while waiting:
        number, _ = waiting.popitem()
        if _narrowed(forms[number], possible):
            possible.add(number)
            waiting |= dict.fromkeys(users[number] - possible)
    return possible


def _narrowed(forms: list[Form], possible: set[int]) -> list[Form]:
    narrowed = (form if isinstance(form, Scalar) else form.narrowed(possible) for form in forms)
    return [form for form in narrowed if form is not None]
