"""What this machine offers: cores, memory, instruction sets and read bandwidth."""

import mmap
import os
import platform
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cism_core.api.options import MAX_THREADS
from cism_core.native.kernels import available as kernels
from cism_core.native.packing import scan

__all__ = [
    "MAX_THREADS",
    "allocate",
    "available_memory",
    "cpu_features",
    "default_threads",
    "kernels",
    "read_bandwidth",
]

_ROOT = Path("/")
_FEATURES = ("avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512bw", "avx512_vnni", "asimd", "asimddp")


def default_threads(root: Path = _ROOT) -> tuple[int, str]:
    """The least of the allowed CPUs, their physical cores and the cgroup's quota; and which that was."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cpus = root / "sys/devices/system/cpu"
    cores = {_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or f"cpu{cpu}" for cpu in allowed}
    why = "the physical cores"
    if len(allowed) < (os.cpu_count() or 1):
        why += " that the CPU affinity allows"
    limits = [(len(cores), why), (MAX_THREADS, "the most that CISM uses")]
    for group in _cgroups(root, "cpu"):
        quota = _read(group / "cpu.max") or " ".join(
            _read(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        )
        match quota.split():
            case [share, period] if share.isdigit():  # no limit reads "max" or -1
                limits.append((max(1, int(share) // int(period)), "the cgroup's CPU quota"))
    return min(limits, key=lambda limit: limit[0])


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that this process could take without swapping or passing its cgroup's limit."""
    free = _fields(root / "proc/meminfo").get("MemAvailable:", 0) * 1024
    room = [free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            usage = _fields(group / "memory.stat")
            cached = sum(usage.get(f"total_{k}", usage.get(k, 0)) for k in ("active_file", "inactive_file"))
            room.append(max(0, int(limit) - int(used) + cached))
    return min(room)


def cpu_features() -> list[str]:
    """The machine's architecture, then those of its features that choose a kernel."""
    present = set(_read(Path("/proc/cpuinfo")).split())
    return [platform.machine(), *(feature for feature in _FEATURES if feature in present)]


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed memory on huge pages where there are any. It is taken when touched, and returned when freed."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def time_scan(data: NDArray[np.uint8], threads: int) -> float:
    """Seconds to read `data` once."""
    start = time.perf_counter()
    scan(data, kernels()[0], threads)
    return time.perf_counter() - start


def read_bandwidth(threads: int, megabytes: int = 1024) -> float:
    """Bytes a second from memory: the best of five passes."""
    data = allocate(megabytes << 20)
    data.fill(1)  # untouched pages would all be one page of zeros
    return data.size / min(time_scan(data, threads) for _ in range(5))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders, v1 and v2, with their ancestors: a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
