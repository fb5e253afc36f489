"""Learns what a step of so many rows costs, on this machine and model."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from cism_core.scheduling.pacing import BALANCE_ROWS

MAX_ROWS = 64  # beyond this, a step's cost is in proportion to its rows
LEAST_RISE, MOST_RISE = 0.005, 0.5  # bounds on the logarithm of what one more row multiplies the cost by
MOST_SURPRISE = 0.3  # in the logarithm of a step's time: any more is a disturbance, and not news
LEAST_DOUBT = 0.05  # keeps it learning, since costs change with the length of the context
SPEED_RATE = 0.25


class StepCosts:
    """Holds the shape of the cost apart from the speed of the machine.

    The speed can move by a third within a minute. So the shape is learnt only from pairs of steps that
    follow each other, have the same number of sequences, and differ in their rows.

    `weights_read` is `Architecture.weights_read(MAX_ROWS)`: a row that brings in more experts costs more.
    """

    def __init__(self, weights_read: Sequence[float] = (1.0,) * MAX_ROWS) -> None:
        self.seconds = 0.0  # for a step of one row, lately; 0 until a step has been timed
        guesses = (math.hypot(read, rows / BALANCE_ROWS) for rows, read in enumerate(weights_read, 1))
        # Entry n is about going from n + 1 rows to n + 2.
        self._rises = [math.log(more / fewer) for fewer, more in pairwise(guesses)]
        self._most_rises = [MOST_RISE + math.log(more / fewer) for fewer, more in pairwise(weights_read)]
        self._evidence = [0.0] * len(self._rises)
        self._costs = self._tabulate()
        self._last = (0, 0, 0.0)  # the sequences, rows and seconds of the step before

    def __call__(self, rows: int) -> float:
        """The cost of a step of that many rows, where that of one row is 1."""
        return self._costs[rows - 1] if rows <= MAX_ROWS else self._costs[-1] * rows / MAX_ROWS

    def observe(self, sequences: int, rows: int, seconds: float) -> None:
        """Learns from a step in which every row was read out."""
        last_sequences, last_rows, last_seconds = self._last
        self._last = sequences, rows, seconds
        if sequences == last_sequences and rows != last_rows and max(rows, last_rows) <= MAX_ROWS:
            (fewer, shorter), (more, longer) = sorted([(rows, seconds), (last_rows, last_seconds)])
            self._learn(fewer, more, longer / shorter)
        one_row = seconds / self(rows)
        if self.seconds:
            one_row = self.seconds * math.exp(SPEED_RATE * _surprise(one_row / self.seconds))
        self.seconds = one_row

    def _learn(self, fewer: int, more: int, ratio: float) -> None:
        """Shares the error in a ratio among the rises that make it up, most of it to the least known."""
        entries = range(fewer - 1, more - 1)
        doubts = [max(1 / (1 + self._evidence[entry]), LEAST_DOUBT) for entry in entries]
        correction = _surprise(ratio * self(fewer) / self(more)) / (1 + sum(doubts))
        for entry, doubt in zip(entries, doubts, strict=True):
            rise = self._rises[entry] + correction * doubt
            self._rises[entry] = min(max(rise, LEAST_RISE), self._most_rises[entry])
            self._evidence[entry] += 1 / len(entries)
        self._costs = self._tabulate()

    def _tabulate(self) -> list[float]:
        return list(map(math.exp, accumulate(self._rises, initial=0.0)))


def _surprise(ratio: float) -> float:
    return min(max(math.log(ratio), -MOST_SURPRISE), MOST_SURPRISE)
