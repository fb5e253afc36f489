"""Sizes prompt chunks by the time that they will take."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LEAST_TOKENS = 8  # what a step gives for each sequence in it, however slow the model is
BALANCE_ROWS = 4  # the first guess at how many rows it takes for multiplying to take as long as reading
_MOST_SPREAD = 2  # bounds the factor by which reading more experts raises `Pace.least_work`


class Pace(NamedTuple):
    """How long a step should be."""

    seconds: float
    least_work: float  # however long that takes: less would waste the reading of a large model's weights


# While others wait for their next token. The slack up to a quarter of a second is for a wrong estimate.
SHARED = Pace(seconds=0.11, least_work=0)
# With nobody to hold up, the only reasons to stop are to let in arrivals and cancellations.
ALONE = Pace(seconds=0.4, least_work=128)


class Pacer:
    """Estimates the time of a step, and learns from the steps that have run.

    Work is counted in tokens at position 0. A token at position `crossover` counts twice: there,
    attention takes as long as the matrices do. The more rows a step has, the more experts it reads, and that
    counts as work too: `weights_read` is `Architecture.weights_read`, and its last entry holds for any more.
    A prompt that is read out at every position goes through the last layers and the head, which other prompts
    skip: its tokens count `readout_cost` times.
    """

    def __init__(
        self,
        seconds_per_token: float,
        crossover: float,
        weights_read: Sequence[float] = (1.0,),
        readout_cost: float = 1.0,
    ) -> None:
        self.readout_cost = readout_cost
        self._seconds_per_token = seconds_per_token
        self._crossover = crossover
        self._spread = min(weights_read[-1], _MOST_SPREAD)
        # Entry n of each is about a step of n + 1 rows: the work of reading its experts, and all of its work.
        self._reading = [BALANCE_ROWS * (read - 1) for read in weights_read]
        self._totals = [rows + reading for rows, reading in enumerate(self._reading, 1)]

    def work(self, start: int, end: int) -> float:
        """The work of computing those positions of a sequence."""
        return (end - start) * (1 + (start + end) / 2 / self._crossover)

    def work_within(self, pace: Pace) -> float:
        """The work that a step at that pace may spend on its tokens."""
        total = pace.seconds / self._seconds_per_token
        reading = self._reading[max(bisect(self._totals, total) - 1, 0)]
        return max(total - reading, pace.least_work * self._spread)

    def seconds(self, work: float) -> float:
        """How long that much work takes."""
        return work * self._seconds_per_token

    def tokens_within(self, work: float, start: int) -> int:
        """The inverse of `work`: how many tokens from `start` it pays for."""
        base = self._crossover + start
        return int(math.sqrt(base * base + 2 * self._crossover * max(work, 0)) - base)

    def observe(self, rows: int, work: float, seconds: float) -> None:
        """Learns from a step that has run, given the work of its tokens."""
        # A slow step is believed at once and a fast one by degrees: a long gap is the worse mistake.
        seen = seconds / (work + self._reading[min(rows, len(self._reading)) - 1])
        self._seconds_per_token = max(seen, (seen + self._seconds_per_token) / 2)


@dataclass(slots=True)
class Budget:
    """The tokens and the work that are left to give out in a step."""

    pacer: Pacer
    tokens: int
    work: float
    assured: int = 0  # tokens that it gives even when the work has run out

    def spend(self, start: int, wanted: int, cost: float) -> int:
        """Pays for up to `wanted` tokens from `start`, each weighted by `cost`. Returns how many."""
        count = min(wanted, self.tokens)
        if count > self.assured:
            affordable = self.pacer.tokens_within(self.work / cost, start)
            count = min(count, max(affordable - affordable % LEAST_TOKENS, self.assured))
        self._pay(start, count, cost)
        return count

    def spend_all(self, count: int, regardless: bool) -> bool:
        """Pays for a whole sequence if it can, or `regardless`. Says whether it did."""
        paid = regardless or count <= min(
            self.tokens, max(self.pacer.tokens_within(self.work, 0), self.assured)
        )
        if paid:
            self._pay(0, count)
        return paid

    def spend_rest(self) -> float:
        """Gives all the work that is left to a tower. Returns the seconds that this stands for."""
        seconds, self.work = self.pacer.seconds(max(self.work, 0)), min(self.work, 0)
        return seconds

    def halve(self) -> "Budget":
        """Moves half of everything into a new budget."""
        half = Budget(self.pacer, self.tokens // 2, self.work / 2, self.assured // 2)
        self.tokens -= half.tokens
        self.work -= half.work
        self.assured -= half.assured
        return half

    def take_back(self, half: "Budget") -> None:
        """Adds what another budget has not spent."""
        self.tokens += half.tokens
        self.work += half.work
        self.assured += half.assured

    def _pay(self, start: int, count: int, cost: float = 1.0) -> None:
        self.tokens = max(self.tokens - count, 0)
        self.work -= cost * self.pacer.work(start, start + count)
        self.assured = max(self.assured - count, 0)
