"""What a caller may ask of a generation, and the limits on it."""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, Literal, TypedDict

import msgspec

from cism_core.api.chunks import MAX_TOP_LOGPROBS
from cism_core.api.errors import ParameterError

DEFAULT_NEW_TOKENS = 128
MAX_CHOICES = 16
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256  # characters
MAX_LISTED_TOKENS = 1024  # in `logit_bias`, and in `stop_token_ids`
MAX_SPEC_K = 16
MAX_PICTURES = 100  # in a conversation
MAX_PICTURE_BYTES = 48 * 2**20  # of one file
MAX_PICTURE_PIXELS = 110_000_000  # a phone's largest usual photo has 108 million
MAX_PICTURE_SIDE = 65_535
MAX_PROMPT_PIXELS = 600_000_000  # of all a conversation's pictures
MAX_SCHEMA_BYTES = 256 * 1024


class Priority(IntEnum):
    """Who goes first, and who may preempt whom."""

    BACKGROUND = 0
    NORMAL = 1
    HIGH = 2
    CRITICAL = 3


class JsonSchema(msgspec.Struct, frozen=True):
    """The output is a JSON document. `JsonSchema({"type": "object"})` is any object.

    What cannot be enforced is refused if `strict`. Otherwise it is relaxed, and named in `Request.warnings`.
    """

    schema: Mapping[str, Any]
    strict: bool = True


class Regex(msgspec.Struct, frozen=True):
    """The whole output matches the pattern."""

    pattern: str


class Choice(msgspec.Struct, frozen=True):
    """The output is one of the options."""

    options: Sequence[str]


class Grammar(msgspec.Struct, frozen=True):
    """The output follows a grammar in Lark or GBNF."""

    text: str


Structure = JsonSchema | Regex | Choice | Grammar


class SourceFile(msgspec.Struct, frozen=True):
    """Another file, or a part of one, that helps to fill in a middle."""

    text: str
    name: str = ""


class Infill(msgspec.Struct, frozen=True):
    """A prompt whose reply is what belongs between `prefix` and `suffix`. All of it is read as plain text."""

    prefix: str
    suffix: str = ""
    files: Sequence[SourceFile] = ()  # truncating drops the earliest of them first
    min_indent: int = 0  # the middle ends before a later line that has fewer spaces and tabs than this


class NamedTool(msgspec.Struct, frozen=True):
    """The reply is exactly one call of this tool."""

    name: str


ToolChoice = Literal["auto", "required", "none"] | NamedTool


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True):
    """How to generate. Construction checks every range, and raises `ParameterError`."""

    max_tokens: int | None = None  # None runs to the end of the context; 0 only scores the prompt
    min_tokens: int = 0
    n: int = 1

    # Where one of these five is None, the model's own default applies.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 are off
    min_p: float | None = None
    repetition_penalty: float | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = {}
    seed: int | None = None  # None or negative is random
    structure: Structure | None = None
    allowed_token_ids: Sequence[int] = ()  # if there are any, no other token is sampled

    stop: Sequence[str] = ()  # empty strings are ignored
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    logprobs: int | None = None  # how many top logprobs to report beside each token; None reports nothing
    prompt_logprobs: int | None = None  # the same for the prompt

    truncate_prompt_tokens: int | None = None  # keep this many of the last; -1 keeps as many as fit
    add_special_tokens: bool | None = None  # BOS; None adds it to a text, and leaves a chat to its template
    spec_k: int | None = None
    priority: int = Priority.NORMAL
    cache_salt: str | None = None
    thinking_token_budget: int | None = None  # in a chat; None is the engine's default, and -1 is no limit

    def __post_init__(self) -> None:
        _check_integer("max_tokens", self.max_tokens, 0)
        _check_integer("min_tokens", self.min_tokens, 0)
        _check_integer("n", self.n, 1, MAX_CHOICES)
        _check_integer("top_k", self.top_k, -1)
        _check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        _check_integer("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        _check_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS)
        _check_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, -1)
        _check_integer("spec_k", self.spec_k, 0, MAX_SPEC_K)
        _check_integer("thinking_token_budget", self.thinking_token_budget, -1)
        _check_integer("priority", self.priority, Priority.BACKGROUND, Priority.CRITICAL)
        _check_range("temperature", self.temperature, 0, 2)
        _check_range("top_p", self.top_p, 0, 1)
        _check_range("min_p", self.min_p, 0, 1)
        _check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)

        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ParameterError("min_tokens must not be more than max_tokens.", "min_tokens")
        if self.truncate_prompt_tokens == 0:
            raise ParameterError(
                "truncate_prompt_tokens must be at least 1, or -1 for as many as fit.",
                "truncate_prompt_tokens",
            )
        if isinstance(self.stop, str):
            raise ParameterError("stop must be a list of strings.", "stop")
        if len(self.stop) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop):
            raise ParameterError(
                f"stop takes at most {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH} characters.",
                "stop",
            )
        for name, listed in (("logit_bias", self.logit_bias), ("stop_token_ids", self.stop_token_ids)):
            if len(listed) > MAX_LISTED_TOKENS:
                raise ParameterError(f"{name} takes at most {MAX_LISTED_TOKENS} tokens.", name)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, -100, 100)

    def longest_prompt(self, context_length: int) -> int:
        """The most tokens that a prompt may have. A reply needs room for one at least."""
        return context_length if self.max_tokens == 0 else context_length - 1

    def for_prompt(self, index: int) -> "SamplingParams":
        """The parameters for one prompt of a batch, whose index is added to the seed."""
        if self.seed is None or self.seed < 0:
            return self
        return msgspec.structs.replace(self, seed=(self.seed + index) % 2**64)


class SamplingKeywords(TypedDict, total=False):
    """The fields of `SamplingParams` that `generate`, `stream` and `generate_batch` take as keywords."""

    max_tokens: int | None  # another name for `max_new_tokens`
    min_tokens: int
    n: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    spec_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    structure: Structure | None
    allowed_token_ids: Sequence[int]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    add_special_tokens: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    truncate_prompt_tokens: int | None
    priority: int
    cache_salt: str | None
    thinking_token_budget: int | None


class PoolingKeywords(TypedDict, total=False):
    """The fields of `SamplingParams` that `Engine.embed` and `Engine.rerank` take."""

    truncate_prompt_tokens: int | None  # keeps this many from the start; -1 keeps as many as fit
    priority: int
    cache_salt: str | None


def params_from_arguments(max_new_tokens: int | None, more: SamplingKeywords) -> SamplingParams:
    """Builds `SamplingParams` from the arguments of `Engine.generate`, which is greedy by default."""
    max_tokens, stop = more.get("max_tokens", max_new_tokens), more.get("stop") or ()
    if max_new_tokens not in (DEFAULT_NEW_TOKENS, max_tokens):
        raise ParameterError("max_tokens is another name for max_new_tokens: give only one.", "max_tokens")
    fields: dict[str, Any] = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, **more}
    fields.update(max_tokens=max_tokens, stop=[stop] if isinstance(stop, str) else stop)
    return SamplingParams(**fields)


def _check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ParameterError(f"{name} must be {span}.", name)


def _check_integer(name: str, value: int | None, low: int, high: float = math.inf) -> None:
    if value is not None and not isinstance(value, int):
        raise ParameterError(f"{name} must be an integer.", name)
    _check_range(name, value, low, high)
