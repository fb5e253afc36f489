"""The fields of vLLM and llama.cpp that would change the output, and that this server lacks."""

import inspect
from collections.abc import Container
from functools import cache
from typing import Any, ClassVar

import msgspec


class ForeignFields(msgspec.Struct, kw_only=True):
    """Read only to be reported. Each default is the value at which the field changes nothing.

    A field that only tunes another, such as `mirostat_tau`, is left out.
    """

    honoured: ClassVar[frozenset[str]] = frozenset()  # those that a subclass does support

    # vLLM's
    add_special_tokens: Any = True
    allowed_token_ids: Any = None
    bad_words: Any = None
    chat_template: Any = None
    guided_whitespace_pattern: Any = None
    include_reasoning: Any = True
    include_stop_str_in_output: Any = False
    length_penalty: Any = 1
    logits_processors: Any = None
    logprob_token_ids: Any = None
    prompt_embeds: Any = None
    repetition_detection: Any = None
    return_tokens_as_token_ids: Any = False
    skip_special_tokens: Any = True
    structural_tag: Any = None
    truncation_side: Any = "left"
    use_beam_search: Any = False
    vllm_xargs: Any = None
    # llama.cpp's
    adaptive_target: Any = -1
    dry_multiplier: Any = 0
    dynatemp_range: Any = 0
    grammar_lazy: Any = False
    grammar_triggers: Any = None
    lora: Any = None
    min_keep: Any = 0
    mirostat: Any = 0
    n_cmpl: Any = 1
    n_indent: Any = 0
    n_probs: Any = 0
    post_sampling_probs: Any = False
    preserved_tokens: Any = None
    reasoning_format: Any = "auto"
    repeat_last_n: Any = -1  # penalties here look at the whole context
    response_fields: Any = None
    return_tokens: Any = False
    samplers: Any = None
    t_max_predict_ms: Any = 0
    tfs_z: Any = 1
    top_n_sigma: Any = -1
    typical_p: Any = 1
    xtc_probability: Any = 0

    def foreign_warnings(self) -> list[str]:
        """A warning for each of these fields that asks for something. A subclass may change a default."""
        return skipped_fields(self, ForeignFields, self.honoured)


_ALSO_NEUTRAL = {
    "min_keep": 1,
    "rank_fields": ["text"],
    "reasoning_format": "deepseek",
    "t_max_predict_ms": -1,
    "top_n_sigma": 0,
}


def skipped_fields(
    request: msgspec.Struct, foreign: type[msgspec.Struct], honoured: Container[str] = ()
) -> list[str]:
    """A warning for each field that `foreign` itself declares, and that `request` moves off its default."""
    values = msgspec.structs.asdict(request)
    return [
        skipped(name)
        for name, default in _defaults(type(request), foreign).items()
        if name not in honoured and values[name] not in (None, "", [], {}, default, _ALSO_NEUTRAL.get(name))
    ]


@cache
def _defaults(request: type[msgspec.Struct], foreign: type[msgspec.Struct]) -> dict[str, object]:
    declared = inspect.get_annotations(foreign)
    return {field.name: field.default for field in msgspec.structs.fields(request) if field.name in declared}


def skipped(field: str) -> str:
    """The warning for a field that had no effect."""
    return f"`{field}` was skipped: CISM does not support it."
