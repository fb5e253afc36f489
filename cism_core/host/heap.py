"""The C library's heap."""

import ctypes
from contextlib import suppress

_M_ARENA_MAX = -8


def trim_heap() -> None:
    """Returns freed memory to the system. glibc keeps it until told, and other C libraries lack the call."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def use_one_heap() -> None:
    """Call before threads start: glibc would give each a heap whose end `trim_heap` cannot reach."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
