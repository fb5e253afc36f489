"""The compiled engine: the forward pass, its kernels and the sampler, under OpenMP."""

import importlib
import os
import sys

# Turns that a waiting thread spins before it sleeps. libgomp's own 300,000 can last 20 ms, and on shared
# cores they keep out the very thread that is waited for.
_SPIN_COUNT = 10_000


def _load_openmp() -> None:
    """Loads libgomp, which reads its settings only then, and leaves the process as it found it."""
    # Under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, it pins the thread that loads it to one core.
    # Every thread and process that it later started would inherit that, and only the teams should be bound.
    allowed = os.sched_getaffinity(0)
    user_chose_waiting = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if not user_chose_waiting:
        os.environ["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
    try:
        importlib.import_module("cism_core.native.team")
    finally:
        if not user_chose_waiting:
            del os.environ["GOMP_SPINCOUNT"]
    os.sched_setaffinity(0, allowed)


if sys.platform == "linux":
    _load_openmp()
