"""Times a decoding step by how many rows go through the matrices together."""

import time
from collections.abc import Mapping

from bench.client import BenchError
from cism_core import Engine, SamplingParams

ROW_COUNTS = (1, 2, 3, 4, 6, 8, 16, 32)
_STEPS = 3  # timed at each count


def step_seconds(engine: Engine) -> Mapping[int, list[float]]:
    """Samples for each of `ROW_COUNTS`. A row is a sequence, so short that its attention costs nothing."""
    params = SamplingParams(max_tokens=64, temperature=0, ignore_eos=True, spec_k=0)
    requests = [engine.prepare([token], params) for token in range(max(ROW_COUNTS))]
    for request in requests:
        engine.submit(request)
    while any(request.timeline.first_token is None for request in requests):
        _step(engine)  # not timed, since it is the first to touch each sequence's block

    samples = {}
    for count in reversed(ROW_COUNTS):
        while len(requests) > count:
            engine.abort(requests.pop())
        steps = [_step(engine) for _ in range(_STEPS)]
        if any(tokens != count for tokens, _ in steps):
            raise BenchError(f"A step of {count} sequences did not give a token to each.")
        samples[count] = [seconds for _, seconds in steps]
    engine.abort(requests.pop())
    while engine.has_work:
        _step(engine)
    return samples


def _step(engine: Engine) -> tuple[int, float]:
    """The tokens that it gave, and the seconds that the model took."""
    step = engine.plan()
    start = time.perf_counter()
    engine.run(step)
    seconds = time.perf_counter() - start
    return sum(len(output.token_ids) for output in engine.commit(step)), seconds
