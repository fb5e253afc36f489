"""Granite 3.1's mixture of experts, on its published weights. At fp32 it takes 6 GB of memory."""

import pytest

from cism_core import Engine
from tests import reference
from tests.loading.test_families import divergence, largest_error

MODEL, EXPECTED = reference.PUBLISHED_MODELS["granite-moe"], reference.load("published")["granite-moe"]


@pytest.fixture(scope="module")
def exact():
    with Engine.from_pretrained(MODEL, "fp32") as engine:
        yield engine


def test_it_matches_transformers(exact):
    assert largest_error(exact, EXPECTED["tokens"], EXPECTED["logprobs"]) < 0.002
    reply = exact.generate(reference.GREEDY_PROMPT, max_new_tokens=reference.GREEDY_TOKENS, temperature=0)
    assert reply.text == EXPECTED["greedy"]


def test_at_int8_it_stays_close_to_fp32(exact):
    """The text is the Apache licence, on which the divergence is some six times that on prose."""
    tokens = EXPECTED["tokens"][:512]
    with Engine.from_pretrained(MODEL, "int8") as engine:
        rough = engine.logits(tokens, all_positions=True)
    assert divergence(exact.logits(tokens, all_positions=True), rough) < 0.02
