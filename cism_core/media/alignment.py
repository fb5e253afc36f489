"""Finds when each token was said, from where some heads of cross-attention look as they predict it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cism_core.media import elementary
from cism_core.media.elementary import Doubles

_MEDIAN = 7  # positions


def attention_scores(queries: NDArray[np.float32], keys: NDArray[np.float32]) -> Doubles:
    """How well each token goes with each position of the sound. Both are (count, heads, head size)."""
    total = np.zeros((len(queries), len(keys)))
    for head in range(queries.shape[1]):
        # Rounded so that every product and sum is exact, and so the same in any BLAS.
        query, key = (np.rint(each[:, head].astype(np.float64) * 1024) / 1024 for each in (queries, keys))
        scores = query @ key.T / np.sqrt(queries.shape[2])
        weights = elementary.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= np.cumsum(weights, axis=1)[:, -1:]
        weights -= weights.mean(axis=0)
        weights /= np.sqrt(np.square(weights).mean(axis=0)) + 1e-30
        near = sliding_window_view(np.pad(weights, ((0, 0), (_MEDIAN // 2,) * 2), "edge"), _MEDIAN, axis=1)
        total += np.sort(near, axis=2)[:, :, _MEDIAN // 2]
    return total


def token_starts(scores: Doubles) -> list[int]:
    """Each token's first position, on the best path that takes the tokens in order (dynamic time warping)."""
    tokens, positions = scores.shape
    if positions < tokens:
        return [positions * token // tokens for token in range(tokens)]
    best = np.full(tokens + 1, -np.inf)  # of the paths that have reached each token; the first is for none
    best[1], moved = scores[0, 0], np.zeros((positions, tokens), bool)
    for position in range(1, positions):
        moved[position] = best[:-1] > best[1:]
        best[1:] = np.maximum(best[:-1], best[1:]) + scores[:, position]
    starts, token = [0] * tokens, tokens - 1
    for position in range(positions - 1, 0, -1):
        if moved[position, token]:
            starts[token], token = position, token - 1
    return starts
