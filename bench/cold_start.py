"""Times the first token from a model that is not loaded, against llama.cpp from its launch."""

import argparse
import statistics
import sys
import time

from bench import peer, servers
from bench.client import CHAT, Json
from bench.table import table
from cism_core import Engine, default_threads

MOST_RATIO = 1.5
# The peer's quickest start: a small context, no trial run, and no search for what fits.
PEER_OPTIONS = ("--ctx-size", 4096, "--no-warmup", "--fit", "off")
QUESTION: Json = {
    "messages": [{"role": "user", "content": "Name a river."}],
    "max_tokens": 4,
    "temperature": 0,
}


def on_demand(model: str, threads: int) -> float:
    """Seconds from a request to its first token, on a server that has never loaded a model."""
    with servers.cism("--on-demand", "--threads", threads) as server:
        return server.stream(CHAT, QUESTION | {"model": model}).first_token


def from_launch(model: str, threads: int) -> float:
    """Seconds from starting llama.cpp to its first token."""
    gguf = peer.gguf(model, peer.FORMATS["int8"])
    start = time.perf_counter()
    with servers.llama(peer.SERVER, gguf, "--threads", threads, *PEER_OPTIONS) as server:
        return time.perf_counter() - start + server.stream(CHAT, QUESTION).first_token


def main() -> None:
    parser = argparse.ArgumentParser(prog="make cold-start", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=default_threads()[0])
    options = parser.parse_args()
    if not peer.SERVER.exists():
        sys.exit("This needs llama.cpp. Run `make peer`.")
    with Engine.from_pretrained(options.model) as engine:  # which packs it
        name = engine.model_id
    # The first round only brings both files into the page cache.
    _, *rounds = (
        (on_demand(name, options.threads), from_launch(options.model, options.threads))
        for _ in range(options.rounds + 1)
    )
    ours, theirs = ([1000 * seconds for seconds in column] for column in zip(*rounds, strict=True))
    rows = [
        (title, statistics.median(times), min(times), max(times))
        for title, times in (("CISM, from the request", ours), ("llama.cpp, from its launch", theirs))
    ]
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(table((f"ms to the first token of {name}", "median", "least", "most"), rows))
    print(f"CISM takes {ratio:.2f} times as long.")
    if ratio > MOST_RATIO:
        sys.exit(f"That is over the target of {MOST_RATIO}.")


if __name__ == "__main__":
    main()
