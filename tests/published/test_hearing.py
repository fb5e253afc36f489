"""whisper-base and whisper-small, on their published weights."""

import pytest

from cism_core import Engine
from tests.media.hearing_checks import check_against_transformers
from tests.reference.speech import LARGER_CASES


@pytest.mark.parametrize("case", LARGER_CASES)
def test_greedy_tokens_and_logprobs_are_those_of_transformers(case):
    model, clip, options = LARGER_CASES[case]
    with Engine.from_pretrained(model, "fp32") as engine:
        check_against_transformers(engine, case, clip, options)
