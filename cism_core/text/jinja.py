"""Jinja, set up as transformers sets it up for chat templates."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from cism_core.api.errors import ModelError, PromptError
from cism_core.text.markers import BREAK

# What a template's expressions raise on input that its author did not expect.
_FAILURES = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RecursionError,
)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks what to train on. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    def __init__(self, source: str) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"The chat template has an error on line {error.lineno} ({error.message}); "
                "give a working one with --chat-template."
            ) from None

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except _FAILURES as error:
            reason = str(error).replace(BREAK, "")
            raise PromptError(f"The chat template refused these messages: {reason}", "messages") from None
