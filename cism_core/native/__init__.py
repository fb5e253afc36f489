"""The compiled engine: the forward pass, its kernels and the sampler, under OpenMP."""

import importlib
import os
import sys

# Under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, libgomp pins the thread that loads it to one core.
# Every thread and process that it later started would inherit that, and only the teams should be bound.
if sys.platform == "linux":
    _allowed = os.sched_getaffinity(0)
    importlib.import_module("cism_core.native.team")
    os.sched_setaffinity(0, _allowed)
