"""Times transformers on the benchmark's prompt. A script, so that the server never imports torch."""

import json
import sys
import time
from importlib import import_module


def main() -> None:
    folder, prompt, tokens, threads, compiled = json.load(sys.stdin)
    torch, transformers = import_module("torch"), import_module("transformers")  # neither is a dependency
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, use_safetensors=True
    )
    forward = torch.compile(model, dynamic=True) if compiled else model

    def generate(count: int) -> list[float]:
        """The time at the start, and after each token."""
        ids, cache, times = torch.tensor([prompt]), None, [time.perf_counter()]
        for _ in range(count):
            output = forward(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            times.append(time.perf_counter())
        return times

    with torch.no_grad():
        generate(4)  # compiles each shape before the clock starts
        start, first, *_, last = generate(tokens)
    prefill, decode = len(prompt) / (first - start), (tokens - 1) / (last - first)
    print(json.dumps({"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}))


if __name__ == "__main__":
    main()
