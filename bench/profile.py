"""Prints where a step's time goes, for each kind of step, without HTTP."""

import argparse
import sys
import time

import numpy as np

from bench.peer import locate
from bench.table import table
from cism_core import CismError, Engine, SamplingParams
from cism_core.native.workspace import STAGE_NAMES

# name: (sequences, prompt tokens, output tokens). With one output token, the prompt's steps are timed.
CASES = {
    "decode": (1, 32, 128),
    "decode2k": (1, 2048, 64),
    "crowd": (8, 64, 96),
    "prefill": (1, 512, 1),
    "prefill2k": (1, 2048, 1),
}
PARTS = (*STAGE_NAMES, "entering and leaving the kernels", "plan and commit (Python)", "whole step")


def profile(engine: Engine, sequences: int, prompt_tokens: int, output_tokens: int) -> list[float]:
    """Mean milliseconds a step, for each of PARTS."""
    params = SamplingParams(
        max_tokens=output_tokens, temperature=0.8, top_p=0.95, top_k=40, ignore_eos=True, spec_k=0
    )
    prompts = np.random.default_rng().integers(engine.tokenizer.token_count, size=(sequences, prompt_tokens))
    requests = [engine.prepare(prompt.tolist(), params) for prompt in prompts]
    for request in requests:
        engine.submit(request)
    while output_tokens > 1 and any(request.timeline.first_token is None for request in requests):
        step = engine.plan()
        engine.run(step)
        engine.commit(step)

    stages = engine.model.record_seconds()
    steps, running, started = 0, 0.0, time.perf_counter()
    while engine.has_work:
        step = engine.plan()
        running -= time.perf_counter()
        engine.run(step)
        running += time.perf_counter()
        engine.commit(step)
        steps += 1
    whole = time.perf_counter() - started
    return [1000 * seconds / steps for seconds in (*stages, running - stages.sum(), whole - running, whole)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make profile", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    try:
        engine = Engine.from_pretrained(
            locate(options.model), options.precision, threads=options.threads, kernel=options.kernel
        )
        fitting = {name: case for name, case in CASES.items() if sum(case[1:]) <= engine.context_length}
        columns = [profile(engine, *case) for case in fitting.values()]
    except CismError as error:
        sys.exit(str(error))
    info = engine.info
    print(f"{info.model_id}, {info.precision}, {info.kernel}, {info.threads} threads\n")
    print(table(["milliseconds a step", *fitting], list(zip(PARTS, *columns, strict=True))))


if __name__ == "__main__":
    main()
