"""The fields of other servers, and of this one's other routes, that a route lacks.

A field's annotation says whether it is refused or skipped, and its default is the value at which it asks for
nothing. A request type that declares one of these fields again supports it.
"""

from functools import cache
from typing import Annotated, Any, get_args

import msgspec

from cism_core.api.warnings import RequestWarning
from cism_server.errors import unsupported


class _Unsupported:
    def __init__(self, *neutral: object, advice: str = "") -> None:
        self.neutral = neutral  # the values that ask for nothing, beside the default and empty ones
        self.advice = advice


class Refuse(_Unsupported):
    """Marks a field that would restrict the output, or change the input or the form of the result."""


class Skip(_Unsupported):
    """Marks a field that is skipped with a warning, since the reply is still what was asked for."""


Refused = Annotated[Any, Refuse()]
Skipped = Annotated[Any, Skip()]
_Adapter = Annotated[Any, Refuse(advice="Serve the adapter as a model of its own.")]
_Media = Annotated[Any, Refuse(advice="It reads text only.")]
_Template = Annotated[Any, Refuse(advice="Load the model with `--chat-template`.")]


class SamplerFields(msgspec.Struct, kw_only=True):
    """The sampler's settings, which may be at the top of a body or in Ollama's `options`."""

    num_predict: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | list[str] | None = None
    # Other servers' samplers. A field that only tunes another, such as `mirostat_tau`, is left out.
    adaptive_target: Skipped = -1
    dry_multiplier: Skipped = 0
    dynatemp_range: Skipped = 0
    length_penalty: Skipped = 1
    min_keep: Annotated[Any, Skip(1)] = 0
    mirostat: Skipped = 0
    repeat_last_n: Skipped = -1  # penalties here look at the whole context
    samplers: Skipped = None
    t_max_predict_ms: Annotated[Any, Skip(-1)] = 0  # a reply must not depend on the load
    tfs_z: Skipped = 1
    top_n_sigma: Annotated[Any, Skip(0)] = -1
    typical_p: Skipped = 1
    xtc_probability: Skipped = 0


class ForeignFields(SamplerFields, kw_only=True):
    """The fields that a generating route refuses."""

    # vLLM's
    bad_words: Annotated[Any, Refuse(advice="Ban tokens with `logit_bias`.")] = None
    chat_template: _Template = None
    guided_whitespace_pattern: Annotated[Any, Refuse(" ")] = None
    logits_processors: Refused = None
    logprob_token_ids: Refused = None
    lora_request: _Adapter = None
    prompt_embeds: Refused = None
    repetition_detection: Refused = None
    return_prompt_text: Refused = False
    return_tokens_as_token_ids: Refused = False
    structural_tag: Refused = None
    use_beam_search: Refused = False
    vllm_xargs: Refused = None
    # llama.cpp's
    grammar_lazy: Refused = False
    grammar_triggers: Refused = None
    lora: _Adapter = None
    n_probs: Annotated[Any, Refuse(advice="Use `logprobs` in chat or completions.")] = 0
    post_sampling_probs: Refused = False
    preserved_tokens: Refused = None
    reasoning_format: Annotated[Any, Refuse("deepseek")] = "auto"
    # SGLang's
    audio_data: _Media = None
    custom_logit_processor: Refused = None
    image_data: _Media = None
    input_embeds: Refused = None
    input_ids: Refused = None
    lora_path: _Adapter = None
    return_hidden_states: Refused = False
    return_logprob: Refused = False
    return_routed_experts: Refused = False
    sampling_params: Annotated[Any, Refuse(advice="Put its fields at the top of the body.")] = None
    separate_reasoning: Refused = True
    session_params: Refused = None
    stop_regex: Refused = None
    stream_reasoning: Refused = True
    video_data: _Media = None
    # Ollama's
    context: Refused = None
    images: _Media = None
    template: _Template = None
    # Those that only some of our routes take
    add_generation_prompt: Refused = True
    continue_final_message: Refused = False
    documents: Refused = None
    echo: Refused = False
    enable_thinking: Refused = None
    include_reasoning: Refused = True
    logprobs: Refused = False
    max_output_tokens: Annotated[Any, Refuse(-1)] = None
    n_indent: Refused = 0
    raw: Annotated[Any, Refuse(advice="Use /v1/completions.")] = False
    reasoning_effort: Refused = None
    response_fields: Refused = None
    return_tokens: Refused = False
    stop_sequences: Refused = None
    suffix: Refused = None
    system: Annotated[Any, Refuse(advice="Send a system message.")] = None
    think: Refused = None
    tools: Refused = None
    top_logprobs: Refused = 0


def refuse_fields(request: msgspec.Struct, prefix: str = "") -> None:
    """Raises if a field marked `Refuse` asks for something. `prefix` is the path of `request` in the body."""
    for name, mark in _asked(request, Refuse):
        other = f", or set it to {msgspec.json.encode(mark.neutral[0]).decode()}" if mark.neutral else ""
        field = prefix + name
        raise unsupported(f"`{field}` on this route", field, mark.advice or f"Leave it out{other}.")


def skipped_fields(request: msgspec.Struct, prefix: str = "") -> list[str]:
    """A warning for each field marked `Skip` that asks for something."""
    return [skipped(prefix + name) for name, _ in _asked(request, Skip)]


def skipped(field: str) -> str:
    """The warning for a field that had no effect."""
    return RequestWarning(f"`{field}` was skipped: CISM does not support it.", "field_skipped")


def _asked(request: msgspec.Struct, kind: type[_Unsupported]) -> list[tuple[str, _Unsupported]]:
    values = msgspec.structs.asdict(request)
    return [
        (name, mark)
        for name, default, mark in _marked(type(request))
        if values[name] is not default
        and isinstance(mark, kind)
        and values[name] not in (None, "", [], {}, default, *mark.neutral)
        and not (name == "lora" and _all_off(values[name]))
    ]


def _all_off(adapters: object) -> bool:
    return isinstance(adapters, list) and all(
        isinstance(it, dict) and it.get("scale") == 0 for it in adapters
    )


@cache
def _marked(request: type[msgspec.Struct]) -> list[tuple[str, Any, _Unsupported]]:
    return [
        (field.name, field.default, mark)
        for field in msgspec.structs.fields(request)
        for mark in get_args(field.type)
        if isinstance(mark, _Unsupported)
    ]
