"""Measures how fast the CPU multiplies, which limits prefill as the memory's bandwidth limits decoding."""

import time
from concurrent.futures import ThreadPoolExecutor

from cism_core.native.kernels import spin

_ROUNDS = 80_000_000  # a fifth of a second: threads that have just woken may share a core for a while


def multiply_rate(kernel: str, threads: int) -> float:
    """Exact products of two bytes a second, from a kernel's bare instructions: the best of five runs."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            products = sum(pool.map(spin, [kernel] * threads, [_ROUNDS] * threads))
            rates.append(products / (time.perf_counter() - start))
    return max(rates)
