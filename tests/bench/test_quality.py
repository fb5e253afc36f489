import math

import numpy as np
import pytest

from bench import corpus, divergence, texts
from bench.client import BenchError
from cism_core import Engine


@pytest.fixture(scope="module")
def fp32(tiny_llama):
    with Engine.from_pretrained(tiny_llama, "fp32", threads=1, kv_cache_mb=8) as engine:
        yield engine


def test_kl_divergence_runs_from_the_reference_and_ignores_a_shift():
    reference = np.log(np.array([[0.5, 0.5], [0.9, 0.1]], np.float32))
    other = np.log(np.array([[0.25, 0.75], [0.9, 0.1]], np.float32)) + 7
    expected = (0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)) / 2
    assert divergence.kl_divergence(reference, other) == pytest.approx(expected, abs=1e-6)


def test_only_a_quantised_model_diverges(fp32, tiny_llama):
    references = [divergence.predict(fp32, list(range(300)))]
    assert divergence.of_engine(fp32, references) == divergence.Divergence(0, 1, 0)
    with Engine.from_pretrained(tiny_llama, "int8", threads=1, kv_cache_mb=8) as engine:
        found = divergence.of_engine(engine, references)
    assert found.kl > 0
    assert 0 < found.first_position_kl != found.kl


def test_each_conversation_fills_its_window_and_opens_with_its_own_question(fp32):
    windows = corpus.conversations(fp32, 2, 400)
    assert [len(window) for window in windows] == [400, 400]
    assert all(texts.TALK[n] in fp32.decode(window[:100]) for n, window in enumerate(windows))


def test_a_text_too_short_for_its_windows_is_refused():
    assert corpus.cut([1, 2, 3, 4, 5], 2, 2) == [[1, 2], [3, 4]]
    with pytest.raises(BenchError, match="5 tokens, and 6 are needed"):
        corpus.cut([1, 2, 3, 4, 5], 2, 3)
