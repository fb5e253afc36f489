"""Lets a process fork while it has engines, so that the child can use them or load its own.

A child has only the thread that forked. So a fork first waits for the locks that other threads hold, and ends
the forking thread's team, for whose missing threads libgomp would wait for ever.
"""

import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Literal, TypeVar, get_args

from cism_core.native.team import release_threads

# A thread that holds a lock of one level may wait only for locks of later ones.
LockLevel = Literal["state", "step", "model"]
_Lock = TypeVar("_Lock", bound=AbstractContextManager[bool])

_locks: dict[str, set[weakref.ref[AbstractContextManager[bool]]]] = {
    level: set() for level in get_args(LockLevel)
}
_forking = threading.Lock()  # over `_held`
_held = ExitStack()


def held_across_fork(lock: _Lock, level: LockLevel) -> _Lock:
    """Makes every fork wait for `lock`, for as long as it lives. Returns it."""
    _locks[level].add(weakref.ref(lock, _locks[level].discard))
    return lock


def _before_fork() -> None:
    _forking.acquire()
    for references in _locks.values():
        for reference in references.copy():  # other threads may add to the set meanwhile
            if lock := reference():
                _held.enter_context(lock)
    release_threads()


def _after_fork() -> None:
    _held.close()
    _forking.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
