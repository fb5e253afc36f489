"""Times `cism run-batch` against the engine alone, on the same requests."""

import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

from bench.checks import Figure
from bench.client import CHAT, BenchError
from bench.voices import sentences
from cism_core import Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LINES, _TOKENS = 3000, 8


def batch_rate(kernel: str, threads: int, rounds: int, llama: Path | None) -> list[Figure]:
    """The two take turns, since a machine's speed drifts by more than they differ."""
    pairs = [_seconds(kernel, threads) for _ in range(rounds)]
    share = median(alone / command for alone, command in pairs)
    return [
        Figure("lines of run-batch", _LINES / median(command for _, command in pairs), "a second"),
        Figure("  of the engine's own rate", 100 * share, "%", "at least", 95),
    ]


def _seconds(kernel: str, threads: int) -> tuple[float, float]:
    """The engine's time; and the command's, less that of a run with nothing to do, which only loads."""
    chats = [[{"role": "user", "content": text}] for text in islice(sentences("en", 0), _LINES)]
    with Engine.from_pretrained(MODEL, kernel=kernel, threads=threads) as engine:
        start = time.perf_counter()
        outputs = engine.complete(
            [engine.prepare_chat(chat, SamplingParams(max_tokens=_TOKENS)) for chat in chats]
        )
        alone = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        bodies = ({"messages": chat, "max_tokens": _TOKENS} for chat in chats)
        source.write_text("".join(json.dumps({"url": CHAT, "body": body}) + "\n" for body in bodies))
        options = ("-i", source, "-o", output, "--kernel", kernel, "--threads", threads)
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "cism_server", "run-batch", MODEL, *map(str, options)], check=True
            )
            seconds.append(time.perf_counter() - start)
        replies = [json.loads(line)["response"]["body"] for line in output.read_text().splitlines()]
    if [reply["choices"][0]["message"]["content"].strip() for reply in replies] != [
        it.text.strip() for it in outputs
    ]:
        raise BenchError("The command's replies are not the engine's.")
    return alone, seconds[0] - seconds[1]
