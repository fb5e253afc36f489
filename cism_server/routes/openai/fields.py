"""The request fields that every generation endpoint takes, and their way into `SamplingParams`."""

from typing import Any, Literal

import msgspec

from cism_core import Choice, Grammar, JsonSchema, Priority, Regex, SamplingParams, Structure
from cism_server.serving.errors import ApiError, unsupported

UNLIMITED = -1  # as a token limit, the same as none

# These go to `SamplingParams` as they are. It checks their ranges.
_PLAIN = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("min_tokens", "ignore_eos", "stop_token_ids", "truncate_prompt_tokens", "spec_k", "cache_salt"),
)
_ANY_OBJECT = JsonSchema({"type": "object"})


class SchemaDeclaration(msgspec.Struct):
    """The schema that a response format names."""

    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    """OpenAI's way to ask for JSON."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaDeclaration | None = None

    def structure(self) -> Structure | None:
        """What the output is held to, if anything."""
        if self.type != "json_schema":
            return _ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema is None:
            raise ApiError(
                "invalid_parameter", "A `json_schema` format needs its `schema`.", "response_format"
            )
        return JsonSchema(self.json_schema.schema)


class StructuredOutputs(msgspec.Struct):
    """vLLM's way to ask for a structure."""

    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json: dict[str, Any] | None = None

    def structure(self) -> Structure:
        """The one structure that is set."""
        given: list[Structure | None] = [
            None if self.regex is None else Regex(self.regex),
            None if self.choice is None else Choice(self.choice),
            None if self.grammar is None else Grammar(self.grammar),
            None if self.json is None else JsonSchema(self.json),
        ]
        structures = [structure for structure in given if structure is not None]
        if len(structures) != 1:
            message = "`structured_outputs` takes exactly one of `regex`, `choice`, `grammar` and `json`."
            raise ApiError("invalid_parameter", message, "structured_outputs")
        return structures[0]


class StreamOptions(msgspec.Struct):
    """What a stream should add."""

    include_usage: bool | None = None


class GenerationRequest(msgspec.Struct, kw_only=True):
    """The fields that every generating route takes."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = None
    spec_k: int | None = None
    priority: Literal["background", "normal", "high", "critical"] | int | None = None

    @property
    def include_usage(self) -> bool:
        """Whether a stream ends with a chunk of token counts."""
        return self.stream_options is not None and bool(self.stream_options.include_usage)

    def params(
        self,
        default_limit: int | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> SamplingParams:
        """The fields as `SamplingParams`, with those that each route spells in its own way."""
        limits = (
            self.max_completion_tokens,
            self.max_tokens,
            default_limit and max(default_limit, self.min_tokens or 0),
        )
        fields = msgspec.structs.asdict(self)
        given: dict[str, Any] = {name: fields[name] for name in _PLAIN} | {
            "max_tokens": next((limit for limit in limits if limit not in (None, UNLIMITED)), None),
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "priority": Priority[self.priority.upper()] if isinstance(self.priority, str) else self.priority,
            "structure": self._structure(),
            "logprobs": logprobs,
            "prompt_logprobs": prompt_logprobs,
        }
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})

    def _structure(self) -> Structure | None:
        structure = self.response_format.structure() if self.response_format else None
        if self.structured_outputs is None:
            return structure
        if structure is not None:
            message = "Give either a response format or `structured_outputs`, not both."
            raise ApiError("invalid_parameter", message, "structured_outputs")
        return self.structured_outputs.structure()


def refuse(advice: str = "", **features: object) -> None:
    """Refuse the first of these fields that is set: each asks for something that the server lacks."""
    for name, value in features.items():
        if value:
            raise unsupported(f"`{name}`", name, advice)
