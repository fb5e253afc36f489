"""The request fields that every generation endpoint takes, and their way into `SamplingParams`."""

from typing import Any, Literal, TypeVar, cast

import msgspec

from cism_core import Priority, SamplingParams
from cism_server.routes.openai.logprobs import TopCount
from cism_server.routes.openai.structures import StructureFields
from cism_server.serving.errors import ApiError, unsupported
from cism_server.serving.inputs import Translation

UNLIMITED = -1  # as a token limit, the same as none

N = TypeVar("N", int, float)
PromptsField = str | list[int | str | list[int]]
PriorityField = Literal["background", "normal", "high", "critical"] | int

_UNLIMITED_PREDICTIONS = (UNLIMITED, -2)  # to llama.cpp, -2 is until the context is full
_STRUCTURE_PARAMS = ("response_format", "structured_outputs")  # which the library blames for a structure

# These go to `SamplingParams` as they are. It checks their ranges.
_PLAIN = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty"),
    *("min_tokens", "ignore_eos", "stop_token_ids", "truncate_prompt_tokens", "spec_k", "cache_salt"),
)


class StreamOptions(msgspec.Struct):
    """What a stream should add."""

    include_usage: bool | None = None


class GenerationRequest(StructureFields, kw_only=True):
    """The fields that every generating route takes."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: TopCount | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = None
    spec_k: int | None = None
    priority: PriorityField | None = None
    thinking_token_budget: int | None = None
    thinking_budget_tokens: int | None = None

    @property
    def include_usage(self) -> bool:
        """Whether a stream ends with a chunk of token counts."""
        return self.stream_options is not None and bool(self.stream_options.include_usage)

    def params(
        self,
        default_limit: int | None = None,
        logprobs: int | None = None,
        echo_logprobs: int | None = None,
    ) -> SamplingParams:
        """The fields as `SamplingParams`, with those that each route spells in its own way."""
        limits = (self.max_completion_tokens, self.max_tokens)
        limit = next((limit for limit in limits if limit not in (None, UNLIMITED)), None)
        n_predict = None if self.n_predict in _UNLIMITED_PREDICTIONS else self.n_predict
        limit = _either("max_tokens", limit, "n_predict", n_predict)
        if limit is None and default_limit:
            limit = max(default_limit, self.min_tokens or 0)
        prompt_counts = [count for count in (self.prompt_logprobs, echo_logprobs) if count is not None]
        fields = msgspec.structs.asdict(self)
        given: dict[str, Any] = {name: fields[name] for name in _PLAIN} | {
            "max_tokens": limit,
            "repetition_penalty": _either(
                "repetition_penalty", self.repetition_penalty, "repeat_penalty", self.repeat_penalty
            ),
            "thinking_token_budget": _either(
                "thinking_token_budget",
                self.thinking_token_budget,
                "thinking_budget_tokens",
                self.thinking_budget_tokens,
            ),
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "priority": None if self.priority is None else priority_of(self.priority),
            "structure": self.structure()[1],
            "logprobs": logprobs,
            "prompt_logprobs": max(prompt_counts, default=None),
        }
        with self.translation().naming_fields():
            return SamplingParams(**{name: value for name, value in given.items() if value is not None})

    def translation(self, *warnings: str) -> Translation:
        """What became of these fields on their way to the library, with a route's own `warnings`."""
        options = self.structured_outputs.warnings() if self.structured_outputs else []
        return Translation((*self.foreign_warnings(), *options, *warnings), self.field_names())

    def field_names(self) -> dict[str, str]:
        """From the library's name for a field to the one that the client used, where they differ."""
        names = {}
        if self.n_predict is not None:
            names["max_tokens"] = "n_predict"
        if self.repeat_penalty is not None:
            names["repetition_penalty"] = "repeat_penalty"
        if self.thinking_budget_tokens is not None:
            names["thinking_token_budget"] = "thinking_budget_tokens"
        if (field := self.structure()[0]) not in (None, *_STRUCTURE_PARAMS):
            names |= dict.fromkeys(_STRUCTURE_PARAMS, str(field))
        return names

    def refuse_all_but_one_text(self) -> None:
        """For a route whose reply has no place for a second choice, or for the prompt's ids and scores."""
        refuse(
            "Use /v1/chat/completions.",
            n=self.n not in (None, 1),
            return_token_ids=self.return_token_ids,
            prompt_logprobs=self.prompt_logprobs is not None,
        )


def as_prompts(field: PromptsField) -> list[str | list[int]]:
    """One prompt or several, as a list. It goes by the first item: a walk over millions would be slow."""
    single = isinstance(field, str) or (field and isinstance(field[0], int))
    return cast(list[str | list[int]], [field] if single else field)


def priority_of(field: PriorityField) -> int:
    """A priority that was given by name or by number, as the library takes it."""
    return Priority[field.upper()] if isinstance(field, str) else field


def _either(name: str, value: N | None, other_name: str, other: N | None) -> N | None:
    """The value of a field that has two names."""
    if None not in (value, other) and value != other:
        message = f"`{other_name}` is another name for `{name}`, and the two differ. Give only one."
        raise ApiError("invalid_parameter", message, other_name)
    return other if value is None else value


def refuse(advice: str = "", **features: object) -> None:
    """Refuses the first of these fields that is set: each asks for something that the server lacks."""
    for name, value in features.items():
        if value:
            raise unsupported(f"`{name}`", name, advice)
