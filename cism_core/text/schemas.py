"""Readies a JSON schema for llguidance."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance import LLMatcher

from cism_core.api.errors import ParameterError, SchemaError
from cism_core.api.params import MAX_SCHEMA_BYTES

Schema = dict[str, Any]

MAX_OPTIONAL_KEYS = 400  # compiling takes time with their square, and the parser holds no more than 500

# One spelling of a document, the one that models are trained on. It bounds whitespace, and makes all
# that lies between two values forced.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINE = ("$ref", "anyOf", "oneOf", "allOf")
_ADMIT_OTHER_KEYS = ("additionalProperties", "patternProperties", "minProperties", "const", "enum")
# What llguidance enforces only for some values, and then fails on even when it is lenient.
_FRAGILE = ("pattern", "patternProperties", "multipleOf", "minProperties", "maxProperties")


def schema_text(schema: Mapping[str, Any], param: str) -> str:
    """The schema as JSON of a bounded size: a value to cache by."""
    try:
        text = json.dumps(dict(schema), separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError):
        raise SchemaError(
            "A schema must be a JSON object, with finite numbers and whole characters.", param
        ) from None
    if size > MAX_SCHEMA_BYTES:
        raise ParameterError(f"A schema must be at most {MAX_SCHEMA_BYTES // 1024} KiB.", param)
    return text


def document_schema(text: str) -> Schema:
    return _enforceable(json.loads(text), True, "The schema", "response_format")


def arguments_schema(tool: str, text: str, strict: bool) -> Schema:
    """Unless it is `strict`, what cannot be enforced is left out."""
    schema = json.loads(text)
    if schema.setdefault("type", "object") != "object":
        raise SchemaError(f'The parameters of the tool "{tool}" must be of type "object".', "tools")
    if not any(schema.get(keyword) for keyword in ("properties", "required", *_COMBINE, *_ADMIT_OTHER_KEYS)):
        schema["additionalProperties"] = False
    return _enforceable(schema, strict, f'The schema of the tool "{tool}"', "tools")


def one_line(message: str) -> str:
    """An error of llguidance, which may quote a whole grammar, cut to size."""
    return " ".join(message[:2000].split())[:300]


def _enforceable(schema: Schema, strict: bool, subject: str, param: str) -> Schema:
    for node in _nodes(schema):
        node.pop("x-guidance", None)
        if len(_keys(node, "properties") - _keys(node, "required")) > MAX_OPTIONAL_KEYS:
            raise SchemaError(
                f"{subject} has an object with over {MAX_OPTIONAL_KEYS} optional properties.", param
            )
    schema["x-guidance"] = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    problem = _problem(schema)
    if problem and not strict:
        for node in _nodes(schema):
            for keyword in _FRAGILE:
                node.pop(keyword, None)
        problem = _problem(schema)
    if problem:
        raise SchemaError(f"{subject} cannot be enforced: {one_line(problem)}", param)
    _close_objects(schema)
    return schema


def _problem(schema: Schema) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(
        json.dumps({"grammars": [{"json_schema": schema}]})
    )
    return messages[0] if failed else ""


def _close_objects(schema: Schema) -> None:
    """Keeps objects to the keys that they list. Small models invent others without end.

    Every document that remains is valid under the schema as it was given.
    """
    nodes = list(_nodes(schema))
    if any(map(_has_parts, nodes)):
        return  # closing one part would shut out the keys of the others
    for node in nodes:
        listed = _keys(node, "properties")
        if listed and listed >= _keys(node, "required") and node.keys().isdisjoint(_ADMIT_OTHER_KEYS):
            node["additionalProperties"] = False


def _has_parts(node: Schema) -> bool:
    """Whether two schemas here describe the same value."""
    parts = len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0
    parts += sum(keyword in node for keyword in ("$ref", "anyOf", "oneOf"))
    return (
        parts + any(keyword in node for keyword in ("properties", "required", "items", "minProperties")) > 1
    )


def _keys(node: Schema, keyword: str) -> set[str]:
    names = node.get(keyword)
    return {name for name in names if isinstance(name, str)} if isinstance(names, list | dict) else set()


def _nodes(schema: Schema) -> Iterator[Schema]:
    """The schema, and every schema inside it."""
    stack: list[object] = [schema]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict):
            yield node
            stack += [node.get(keyword) for keyword in _HOLD_SCHEMAS]
            for keyword in _NAME_SCHEMAS:
                if isinstance(named := node.get(keyword), dict):
                    stack += named.values()
