"""Sizes prompt chunks by the time that they will take."""

import math
from typing import NamedTuple


class Pace(NamedTuple):
    seconds: float  # what a step should take
    least_tokens: int  # what a prompt gets however slow the model is


# While others wait for their next token. The slack up to a quarter of a second is for a wrong estimate.
SHARED = Pace(seconds=0.11, least_tokens=8)
# With nobody to hold up, the only reasons to stop are to let in arrivals and cancellations.
ALONE = Pace(seconds=0.6, least_tokens=128)


class Pacer:
    """Estimates the time of a step, and learns from the steps that have run.

    Work is counted in tokens at position 0. A token at position `crossover` counts twice: there,
    attention takes as long as the matrices do.
    """

    def __init__(self, seconds_per_token: float, crossover: float) -> None:
        self._seconds_per_token = seconds_per_token
        self._crossover = crossover

    def work(self, start: int, end: int) -> float:
        return (end - start) * (1 + (start + end) / 2 / self._crossover)

    def work_within(self, seconds: float) -> float:
        return seconds / self._seconds_per_token

    def tokens_within(self, work: float, start: int) -> int:
        """The inverse of `work`: how many tokens from `start` it pays for."""
        base = self._crossover + start
        return int(math.sqrt(base * base + 2 * self._crossover * max(work, 0)) - base)

    def observe(self, work: float, seconds: float) -> None:
        # A slow step is believed at once and a fast one by degrees: a long gap is the worse mistake.
        seen = seconds / work
        self._seconds_per_token = max(seen, (seen + self._seconds_per_token) / 2)
