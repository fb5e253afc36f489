"""Times SmolVLM on pictures: against llama.cpp, on a second question, and beside a stream."""

import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

from bench import peer, servers
from bench.checks import Figure
from bench.client import CHAT, COMPLETIONS, BenchError, Client, Reply
from bench.pages import image_part, receipt

T = TypeVar("T")

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_shades = itertools.count(255, -1)  # of the paper, so that no cache has seen any tile of a picture


def _new_pictures(count: int) -> list[dict[str, object]]:
    return [image_part(receipt(next(_shades))) for _ in range(count)]


def _ask(server: Client, pictures: list[dict[str, object]], question: str = "What is the total?") -> Reply:
    content = [*pictures, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    return server.complete(CHAT, body)


def longest_gap(server: Client, work: Callable[[], T], **fields: object) -> tuple[float, T]:
    """The longest wait for a stream's next token while `work` runs, and what that returned."""
    endless = {"prompt": "Once", "ignore_eos": True, "max_tokens": 8000, "spec_k": 0, **fields}
    longest = 0.0
    with ThreadPoolExecutor(1) as thread:
        result = None
        while result is None or not result.done():
            with closing(server.arrivals(COMPLETIONS, endless)) as arrivals:
                last = next(arrivals)
                result = result or thread.submit(work)
                for arrival in arrivals:
                    longest, last = max(longest, arrival - last), arrival
                    if result.done():
                        break
        return longest, result.result()


def picture_race(kernel: str, threads: int, rounds: int, llama: Path | None) -> list[Figure]:
    """The first token for a new picture of 1,024 by 512, and for another question about it."""
    first, second, theirs = [], [], []
    with ExitStack() as stack:
        server = stack.enter_context(servers.cism(MODEL, "--kernel", kernel, "--threads", threads))
        rivals = []
        for flash in ("on", "off") if llama else ():
            assert llama
            options = ("--mmproj", peer.projector(MODEL), "--threads", threads, "--flash-attn", flash)
            rivals.append(stack.enter_context(servers.llama(llama, peer.gguf(MODEL, "Q8_0"), *options)))
        _ask(server, [{"type": "image_url", "image_url": _new_pictures(1)[0]["image_url"], "detail": "low"}])
        for _ in range(rounds):
            pictures = _new_pictures(1)
            ours = _ask(server, pictures)
            first.append(ours.seconds)
            second.append(_ask(server, pictures, "Name the shop.").seconds)
            if replies := [_ask(rival, pictures) for rival in rivals]:
                if any(abs(reply.prompt_tokens - ours.prompt_tokens) > 16 for reply in replies):
                    raise BenchError("llama.cpp cut the picture into other tiles.")
                theirs.append(min(reply.seconds for reply in replies))
                rivals = [min(zip(rivals, replies, strict=True), key=lambda pair: pair[1].seconds)[0]]
    soon = statistics.median(first)
    figures = [
        Figure(f"first token for a picture ({ours.prompt_tokens} tokens)", soon, "s"),
        Figure("  a second question is sooner by", soon / statistics.median(second), "x", "at least", 10),
    ]
    if theirs:
        figures.append(Figure("  llama.cpp's, at Q8_0", statistics.median(theirs), "s"))
        figures.append(Figure("  sooner than that by", statistics.median(theirs) / soon, "x", "at least", 3))
    return figures


def ten_pictures(kernel: str, threads: int, rounds: int, llama: Path | None) -> list[Figure]:
    """One picture and then ten, each beside a stream."""
    with servers.cism(MODEL, "--kernel", kernel, "--threads", threads) as server:

        def timed(count: int) -> tuple[float, float]:
            pictures, start = _new_pictures(count), time.perf_counter()
            gap, _ = longest_gap(server, lambda: _ask(server, pictures))
            return gap, time.perf_counter() - start

        (first_gap, one), (gap, ten) = timed(1), timed(10)
    return [
        Figure("a stream's longest gap beside pictures", max(first_gap, gap), "s", "at most", 0.5),
        Figure("ten pictures take as long as", ten / one, "single ones", "at most", 12),
    ]


PICTURE_CHECKS = {"picture-race": picture_race, "ten-pictures": ten_pictures}
