"""Times transformers on the benchmark's prompt. It imports nothing of CISM, so another Python can run it."""

import json
import sys
import time
from importlib import import_module

NOT_INSTALLED = 3  # an exit status


class Clock:
    """A streamer for `generate`, which puts the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        """Notes the time at which tokens came."""
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Does nothing, but `generate` calls it."""


def main() -> None:
    """Reads the job from standard input, and prints the speeds as JSON."""
    folder, prompt, tokens, threads, compiled = json.load(sys.stdin)
    try:
        torch, transformers = import_module("torch"), import_module("transformers")
    except ModuleNotFoundError:
        sys.exit(NOT_INSTALLED)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, use_safetensors=True
    )
    if compiled:
        model.forward = torch.compile(model.forward, dynamic=True)

    ids = torch.tensor([prompt])
    for count in (4, tokens):  # the first run compiles each shape
        clock, length = Clock(), {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **length)
    start, first, *_, last = clock.times
    prefill, decode = len(prompt) / (first - start), (tokens - 1) / (last - first)
    print(json.dumps({"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}))


if __name__ == "__main__":
    main()
