"""Writes the grammar of a whole reply for llguidance: thoughts, then text, a document or tool calls.

Tags are matched as text, as the reply's parser matches them, whether or not they are single tokens.
"""

import json
import re
from typing import Any, Literal

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from cism_core.api.errors import ParameterError, SchemaError
from cism_core.api.params import MAX_SCHEMA_BYTES, Choice, JsonSchema, Regex, Structure
from cism_core.text.formats import THINK_CLOSE, THINK_OPEN, Thinking, ToolFormat
from cism_core.text.schemas import arguments_schema, document_schema, one_line, schema_text
from cism_core.text.tool_use import ToolUse

_ANYTHING = "/(?s:.*)/"
_SPACES = r"[\s\x1c-\x1f]*"  # all that Python calls whitespace
_JSON_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|[:,] |.')


class Document(msgspec.Struct, frozen=True):
    """A `Structure` as text, which can be hashed."""

    language: Literal["json_schema", "lark", "lark_or_gbnf"]
    source: str


class ReplyShape(msgspec.Struct, frozen=True):
    """All that a reply's grammar depends on."""

    document: Document | None
    tools: ToolUse | None = None
    formats: tuple[ToolFormat, ...] = ()  # the model's own comes first
    thinking: Thinking = "never"

    @property
    def param(self) -> str:
        """The field to blame if the grammar does not compile."""
        if not self.document:
            return "tools"
        return "response_format" if self.document.language == "json_schema" else "structured_outputs"


def document_for(structure: Structure) -> Document:
    if isinstance(structure, JsonSchema):
        return Document("json_schema", schema_text(structure.schema, "response_format"))
    if isinstance(structure, Choice):
        if not structure.options or isinstance(structure.options, str):
            raise ParameterError("choice must list at least one string.", "structured_outputs")
        options = _checked(" | ".join(map(_literal, structure.options)))
        return Document("lark", f"start: OPTION\nOPTION: {options}")
    if isinstance(structure, Regex):
        return Document("lark", f"start: /{regex_to_lark(_checked(structure.pattern) or '()', 'd')}/")
    return Document("lark_or_gbnf", _checked(structure.text))


def write_grammar(shape: ReplyShape) -> str:
    """A list of grammars in llguidance's JSON. The first is the reply, and refers to the others by @name."""
    parts: dict[str, dict[str, Any]] = {}
    rules: list[str] = []
    bodies: list[str] = []
    tools = shape.tools
    if shape.document:
        parts["document"] = _document_part(shape.document)
        if not (tools and tools.required):
            bodies.append("@document")
    if tools:
        for number, tool in enumerate(tools.signatures):
            parts[f"tool{number}"] = {
                "json_schema": arguments_schema(tool.name, tool.parameters, tool.strict)
            }
        if tools.required or shape.document:
            rules += _call_rules("own", shape.formats[0], tools)
            bodies.append(f"{_literal(shape.formats[0].opening)} own_call own_more")
        else:
            rules.append(f"TEXT: {_ANYTHING}")
            bodies.append("TEXT")
            for number, form in enumerate(shape.formats):
                rules += _unprompted_call_rules(f"form{number}", form, tools)
                bodies.append(f"form{number}")

    start = "body"
    if shape.thinking != "never":
        rules.append(f"think_open[lazy]: {_literal(THINK_OPEN)}")
        rules.append(f"thoughts[lazy]: {_ANYTHING} {_literal(THINK_CLOSE)}")
        thoughts = r"thoughts /\n{1,2}/?"
        start = f"{thoughts} body" if shape.thinking == "open" else f"(think_open {thoughts})? body"
    reply = "\n".join([f"start: {start}", f"body: {' | '.join(bodies)}", *rules])
    return json.dumps(
        {"grammars": [{"lark_grammar": reply}, *({"name": n} | part for n, part in parts.items())]}
    )


def _document_part(document: Document) -> dict[str, Any]:
    if document.language == "json_schema":
        return {"json_schema": document_schema(document.source)}
    if document.language == "lark":
        return {"lark_grammar": document.source}
    try:
        return {"lark_grammar": any_to_lark(document.source)}
    except Exception as error:  # the converter has no error class of its own
        raise SchemaError(
            f"The grammar is not valid: {one_line(str(error))}", "structured_outputs"
        ) from error


def _call_rules(name: str, form: ToolFormat, tools: ToolUse) -> list[str]:
    """NAME_call is a call without its opening, and NAME_more is the calls that may follow one."""
    # The lexer never backs up, so a head is cut where JSON is: else it would shut out a document.
    heads = (" ".join(map(_literal, _JSON_LEXEME.findall(form.head(tool.name)))) for tool in tools.signatures)
    calls = " | ".join(f"{head} @tool{number}" for number, head in enumerate(heads))
    more = ""
    if tools.parallel and form.separator is not None:
        more = f"({_literal(form.separator + form.opening)} {name}_call)*"
    return [f"{name}_call: ({calls}) {_literal('}' + form.closing)}", f"{name}_more: {more}"]


def _unprompted_call_rules(name: str, form: ToolFormat, tools: ToolUse) -> list[str]:
    """NAME is a reply that starts as free text, and is held to a schema once a call has opened."""
    rules = _call_rules(name, form, tools)
    if form.after_text:
        tag = form.opening.rstrip()
        rules.append(f"{name}_tag[lazy]: {_ANYTHING} {_literal(tag)}")
        first = f"{name}_tag {_literal(form.opening[len(tag) :])} {name}_call"
    else:
        for number, tool in enumerate(tools.signatures):
            head = "".join(
                _SPACES + re.escape(c) for c in form.opening + form.head(tool.name) if not c.isspace()
            )
            rules.append(f"{name}_head{number}[lazy]: /{regex_to_lark(head, '')}/")
        calls = " | ".join(
            f'{name}_head{number} " "? @tool{number}' for number in range(len(tools.signatures))
        )
        first = f"({calls}) {_literal('}' + form.closing)}"
    return [*rules, f"{name}: {first} {name}_more"]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _checked(text: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise SchemaError(
            "structured_outputs holds half of a surrogate pair.", "structured_outputs"
        ) from None
    if size > MAX_SCHEMA_BYTES:
        limit = f"{MAX_SCHEMA_BYTES // 1024} KiB"
        raise ParameterError(f"structured_outputs must be at most {limit}.", "structured_outputs")
    return text
