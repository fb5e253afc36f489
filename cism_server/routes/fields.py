"""The request fields that every generation endpoint takes, and their way into `SamplingParams`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

import msgspec

from cism_core import Priority, RequestError, SamplingParams
from cism_core.api.chunks import MAX_TOP_LOGPROBS
from cism_server.errors import ApiError, unsupported
from cism_server.requests.inputs import ReplyInput, Translation
from cism_server.routes.foreign_fields import SamplerFields, Skipped, refuse_fields, skipped_fields
from cism_server.routes.structures import StructureFields

UNLIMITED = -1  # as a token limit, the same as none

TopCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)]
PromptsField = str | list[int | str | list[int]]
PriorityField = Literal["background", "normal", "high", "critical"] | int

_UNLIMITED_PREDICTIONS = (UNLIMITED, -2)  # to llama.cpp and Ollama, -2 is until the context is full
_STRUCTURE_PARAMS = ("response_format", "structured_outputs")  # which the library blames for a structure

# Other servers' names for the fields of `SamplingParams`.
_ALIASES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "no_stop_trim": "include_stop_str_in_output",
    "repeat_penalty": "repetition_penalty",
    **dict.fromkeys(("thinking_budget_tokens", "reasoning_budget_tokens"), "thinking_token_budget"),
}


class OllamaOptions(SamplerFields, kw_only=True):
    """Ollama's place for the fields that steer sampling."""

    # Ollama cuts a prompt to these. Here a prompt is read whole, or refused.
    num_ctx: Skipped = None
    num_keep: Skipped = None


class StreamOptions(msgspec.Struct):
    """What a stream should add."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(StructureFields, kw_only=True):
    """The fields that every generating route takes."""

    takes_pictures: ClassVar[bool] = True

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    max_new_tokens: int | None = None
    min_tokens: int | None = None
    min_new_tokens: int | None = None
    n: int | None = None
    n_cmpl: int | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: TopCount | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = None
    spec_k: int | None = None
    priority: PriorityField | None = None
    thinking_token_budget: int | None = None
    thinking_budget_tokens: int | None = None
    reasoning_budget_tokens: int | None = None
    options: OllamaOptions | None = None

    def source(self) -> ReplyInput:
        """Translates the request into prompts or a conversation. Refuses what the server lacks."""
        raise NotImplementedError

    def params(
        self,
        default_limit: int | None = None,
        logprobs: int | None = None,
        echo_logprobs: int | None = None,
    ) -> SamplingParams:
        """The fields as `SamplingParams`. The arguments are those that differ from route to route."""
        refuse_fields(self)
        cuts_end = self.truncation_side == "right" and self.truncate_prompt_tokens is not None
        refuse("It keeps the end of a prompt.", truncation_side=cuts_end)
        given = {name: value for name, (_, value) in self._given().items()}
        if default_limit:
            given.setdefault("max_tokens", max(default_limit, given.get("min_tokens", 0)))
        prompt_counts = [count for count in (self.prompt_logprobs, echo_logprobs) if count is not None]
        given |= {
            "priority": None if self.priority is None else priority_of(self.priority),
            "structure": self.structure()[1],
            "logprobs": logprobs,
            "prompt_logprobs": max(prompt_counts, default=None),
        }
        try:
            return SamplingParams(**{name: value for name, value in given.items() if value is not None})
        except RequestError:
            with self.translation().naming_fields():
                raise

    def take_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Sets those of these fields of `SamplingParams` that the client has not, under any name."""
        for name in defaults.keys() - self._given().keys():
            setattr(self, name, defaults[name])

    def translation(self, *warnings: str) -> Translation:
        """The warnings and field names that the client is told, with a route's own `warnings`."""
        skipped = skipped_fields(self)
        if self.options:
            skipped += skipped_fields(self.options, "options.")
        return Translation((*skipped, *warnings), self.field_names())

    def field_names(self) -> dict[str, str]:
        """From the library's name for a field to the one that the client used, where they differ."""
        names = {name: field for name, (field, _) in self._given().items() if field != name}
        if (field := self.structure()[0]) not in (None, *_STRUCTURE_PARAMS):
            names |= dict.fromkeys(_STRUCTURE_PARAMS, str(field))
        return names

    def refuse_all_but_one_text(self) -> None:
        """Refuses a second choice, and the prompt's ids and scores, which some replies have no place for."""
        refuse(
            "Use /v1/chat/completions.",
            n=self.n not in (None, 1),
            n_cmpl=self.n_cmpl not in (None, 1),
            return_token_ids=self.return_token_ids,
            prompt_logprobs=self.prompt_logprobs is not None,
        )

    def _given(self) -> dict[str, tuple[str, Any]]:
        """For each of the library's names that is set, the field that sets it and its value."""
        fields = msgspec.structs.asdict(self)
        limits = (self.max_completion_tokens, self.max_tokens)
        fields["max_tokens"] = next((limit for limit in limits if limit not in (None, UNLIMITED)), None)
        options = msgspec.structs.asdict(self.options) if self.options else {}
        given: dict[str, tuple[str, Any]] = {}
        for prefix, values in (("", fields), ("options.", options)):
            for key in (*SamplingParams.__struct_fields__, *_ALIASES) if values else ():
                if (value := values.get(key)) is None:
                    continue
                name, field = _ALIASES.get(key, key), prefix + key
                if value == [] or (key != name == "max_tokens" and value in _UNLIMITED_PREDICTIONS):
                    continue
                value = [value] if name == "stop" and isinstance(value, str) else value
                first, known = given.setdefault(name, (field, value))
                if known != value:
                    message = f"`{field}` is another name for `{first}`, and the two differ. Give only one."
                    raise ApiError("invalid_parameter", message, field)
        return given


class PromptRequest(GenerationRequest, kw_only=True):
    """The fields of a route that continues text as it stands. It has no template, so it ignores these."""

    takes_pictures: ClassVar[bool] = False

    raw: Any = None
    think: Any = None
    enable_thinking: Any = None
    reasoning_effort: Any = None
    include_reasoning: Any = None
    add_generation_prompt: Any = None
    continue_final_message: Any = None


def as_prompts(field: PromptsField) -> list[str | list[int]]:
    """One prompt or several, as a list. It goes by the first item: a walk over millions would be slow."""
    single = isinstance(field, str) or (field and isinstance(field[0], int))
    return cast(list[str | list[int]], [field] if single else field)


def priority_of(field: PriorityField) -> int:
    """A priority that was given by name or by number, as the library takes it."""
    return Priority[field.upper()] if isinstance(field, str) else field


def read_field(value: Any, shape: Any, place: str) -> Any:
    """Converts a field whose shape depends on its neighbours, and so was parsed as any JSON."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ApiError("invalid_parameter", f"Invalid `{place}`: {error}.", place) from None


def refuse(advice: str = "", **features: object) -> None:
    """Refuses the first of these fields that is set: each asks for something that the server lacks."""
    for name, value in features.items():
        if value:
            raise unsupported(f"`{name}`", name, advice)
