"""Sorts the layers that cache into groups. A block of the pool holds 16 tokens of one group's layers."""

import math

import msgspec

from cism_core.spec.architecture import Architecture


class CacheGroup(msgspec.Struct, frozen=True):
    """Layers that have one window, and so can keep and free their blocks together."""

    window: int | None  # None if every position is kept
    members: tuple[int, ...]  # indices into `Architecture.caches`


def cache_groups(architecture: Architecture) -> list[CacheGroup]:
    """The fewest groups that have equally many layers, so that a block which one frees suits any other.

    A model whose layers all have the same window, or none, has one group. One without attention has none.
    """
    by_window: dict[int | None, list[int]] = {}
    for index, cache in enumerate(architecture.caches):
        slides = cache.window is not None and cache.window < architecture.max_context
        by_window.setdefault(cache.window if slides else None, []).append(index)
    size = math.gcd(*map(len, by_window.values()))
    return [
        CacheGroup(window, tuple(members[first : first + size]))
        for window, members in by_window.items()
        for first in range(0, len(members), size)
    ]
