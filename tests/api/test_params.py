import math

import pytest

from cism_core import EngineOptions, ParameterError, SamplingParams, SettingError

LIMITS = [
    ("max_tokens", 0, -1),
    ("max_tokens", 10**30, 1.5),
    ("min_tokens", 0, -1),
    ("n", 16, 17),
    ("n", 1, 0),
    ("temperature", 2, 2.01),
    ("temperature", 0, math.nan),
    ("top_p", 0, -0.1),
    ("top_k", -1, -2),
    ("min_p", 1, 1.1),
    ("repetition_penalty", 0.5, 0),
    ("presence_penalty", -2, -2.1),
    ("frequency_penalty", 2, math.inf),
    ("logit_bias", {1: -100}, {1: 101}),
    ("seed", 2**64 - 1, 2**64),
    ("stop", ["x"] * 32, ["x"] * 33),
    ("stop", ["x" * 256], ["x" * 257]),
    ("stop", [""], "text"),
    ("stop_token_ids", [1] * 1024, [1] * 1025),
    ("logprobs", 20, 21),
    ("prompt_logprobs", 0, -1),
    ("truncate_prompt_tokens", -1, 0),
    ("spec_k", 16, 17),
    ("priority", 3, 4),
]


@pytest.mark.parametrize(("name", "good", "bad"), LIMITS)
def test_a_value_past_its_limit_is_refused_by_name(name, good, bad):
    SamplingParams(**{name: good})
    with pytest.raises(ParameterError, match=name) as refusal:
        SamplingParams(**{name: bad})
    assert refusal.value.param == name


def test_min_tokens_cannot_pass_max_tokens():
    with pytest.raises(ParameterError, match="min_tokens"):
        SamplingParams(min_tokens=5, max_tokens=4)


def test_prompts_add_their_index_to_a_given_seed_only():
    seeds = [SamplingParams(seed=seed).for_prompt(2).seed for seed in (5, 2**64 - 1, -1, None)]
    assert seeds == [7, 1, -1, None]


@pytest.mark.parametrize(
    ("name", "value"), [("max_batch", 0), ("kv_cache_mb", math.inf), ("max_wait", math.nan), ("spec_k", 17)]
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(SettingError, match=name):
        EngineOptions(**{name: value})
