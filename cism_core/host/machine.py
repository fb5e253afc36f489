"""What this machine offers: cores, memory, instruction sets and read bandwidth."""

import ctypes
import mmap
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cism_core.api.options import MAX_THREADS
from cism_core.native.kernels import available
from cism_core.native.packing import scan
from cism_core.native.team import bound_cpus

_ROOT = Path("/")
_LEAST_CAPACITY = 0.6  # of the fastest core's: Arm's little cores have up to a half, its middle ones more
_FEATURES = ("avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512bw", "avx512_vnni", "asimd", "asimddp")


def default_threads(root: Path = _ROOT) -> tuple[int, str]:
    """How many threads a model should run on, and what decided that.

    It is OMP_NUM_THREADS if that is set, and otherwise the lesser of the cores and the cgroup's quota.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # a list is for nested teams
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS), "OMP_NUM_THREADS"
    limits = [_count_cores(root), (MAX_THREADS, "the most that CISM uses")]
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
        # Past memory.high the process is not killed, but it is throttled until it is of no use.
        stated = (_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        limits = [int(limit) for limit in stated if limit.isdigit()]
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limits and used.isdigit():
            usage = _fields(group / "memory.stat")
            cached = sum(usage.get(f"total_{k}", usage.get(k, 0)) for k in ("active_file", "inactive_file"))
            room.append(max(0, min(limits) - int(used) + cached))
    return min(room)


def kernels() -> list[str]:
    """The kernels that this CPU can run, fastest first."""
    return available()


def cpu_features() -> list[str]:
    """The machine's architecture, then those of its features that choose a kernel."""
    present = set(_read(Path("/proc/cpuinfo")).split())
    return [platform.machine(), *(feature for feature in _FEATURES if feature in present)]


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed memory on huge pages where there are any. It is taken when touched, and returned when freed."""
    # The last page is left plain, to keep neighbours apart. Linux would merge them, and it refuses to fork a
    # process with one mapping that is larger than the machine's memory.
    memory = mmap.mmap(-1, size + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size)
    return np.frombuffer(memory, np.uint8, size)


def discard(memory: NDArray[np.uint8]) -> None:
    """Gives the system the pages of all that `allocate` gave. They are taken again when they are touched."""
    ctypes.CDLL(None).madvise(
        ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size), mmap.MADV_DONTNEED
    )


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


def _count_cores(root: Path) -> tuple[int, str]:
    """The physical cores that may be used. Efficiency cores are left out: a stage would wait for them."""
    if sys.platform == "darwin":
        # Only Apple silicon has the first, and -i skips a name that is unknown.
        command = [str(root / "usr/sbin/sysctl"), "-in", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
        return int(subprocess.check_output(command).split()[0]), "the performance cores"

    every = set(range(os.cpu_count() or 1))
    allowed = bound_cpus() or (os.sched_getaffinity(0) if sys.platform == "linux" else every)
    fast = _performance_cpus(root, allowed)
    folder = root / "sys/devices/system/cpu"
    cores = {_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or f"cpu{cpu}" for cpu in fast}
    why = "the physical cores" if fast == allowed else "the performance cores"
    return len(cores), f"{why} that the CPU affinity allows" if len(allowed) < len(every) else why


def _performance_cpus(root: Path, allowed: set[int]) -> set[int]:
    """The faster kind among `allowed`. Intel lists its efficiency cores, and Arm rates each core."""
    efficient: set[int] = set()
    for span in filter(None, _read(root / "sys/devices/cpu_atom/cpus").split(",")):
        first, _, last = span.partition("-")
        efficient.update(range(int(first), int(last or first) + 1))
    folder = root / "sys/devices/system/cpu"
    capacities = {
        cpu: int(_read(folder / f"cpu{cpu}/cpu_capacity") or 0) for cpu in (allowed - efficient or allowed)
    }
    least = _LEAST_CAPACITY * max(capacities.values())
    return {cpu for cpu, capacity in capacities.items() if capacity >= least}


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
