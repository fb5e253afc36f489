import zlib

import pytest

from cism_core import SamplingParams
from tests import reference


def check_against_transformers(engine, name, chat, messages, tolerance):
    expected = reference.load("seeing")[name]["chats"][chat]
    request = engine.prepare_chat(messages, SamplingParams(max_tokens=1, logprobs=10, prompt_logprobs=0))
    assert (len(request.prompt), zlib.crc32(repr(request.prompt).encode())) == (
        expected["length"],
        expected["crc"],
    )
    (output,) = engine.complete([request])
    scores = [score.logprob for score in request.prompt_logprobs[-len(expected["prompt"]) :]]
    top = dict(output.logprobs[0].top)
    found = scores + [top[token] for token, _ in expected["next"]]
    wanted = expected["prompt"] + [score for _, score in expected["next"]]
    assert found == pytest.approx(wanted, abs=tolerance)
    return max(abs(a - b) for a, b in zip(found, wanted, strict=True))
