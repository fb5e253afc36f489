"""Decides how much of each draft is worth checking."""

from collections.abc import Sequence

# What rows cost, where a step of one row costs 1. Those in the first tile hide behind reading the weights.
TILE_ROWS = 8
ROW_COST = 0.06
TILE_COST = 0.35
GOOD_CHANCE = 0.5  # about what it takes for a sequence to gain from a second tile


def lengths_worth_checking(chances: Sequence[Sequence[float]], rows: int) -> list[int]:
    """How many tokens of each draft to check, in a step that has `rows` anyway.

    `chances` has, for each token of each draft, the chance that it will be kept. They never rise. The aim
    is the least mean wait for a token: aiming at throughput would slow a crowd for the streams that loop.
    """
    offers = sorted(
        ((saving, owner) for owner, draft in enumerate(chances) for saving in _savings(draft)), reverse=True
    )
    if not all(draft and draft[0] >= GOOD_CHANCE for draft in chances):
        offers = offers[: -rows % TILE_ROWS]  # someone would pay for a new tile and gain nothing

    steps_a_token = float(rows)  # summed over the rows
    least_wait, best_count = steps_a_token * _cost(rows), 0
    for count, (saving, _) in enumerate(offers, 1):
        steps_a_token -= saving
        wait = steps_a_token * _cost(rows + count)
        if wait < least_wait:
            least_wait, best_count = wait, count

    lengths = [0] * len(chances)
    for _, owner in offers[:best_count]:
        lengths[owner] += 1
    return lengths


def _savings(chances: Sequence[float]) -> list[float]:
    """By how much each token of a draft cuts the steps that its sequence takes for a token."""
    savings, tokens_a_step = [], 1.0
    for chance in chances:
        savings.append(1 / tokens_a_step - 1 / (tokens_a_step + chance))
        tokens_a_step += chance
    return savings


def _cost(rows: int) -> float:
    return 1 + (rows - 1) * ROW_COST + (rows - 1) // TILE_ROWS * TILE_COST
