"""Limits are read from a made-up /proc and /sys."""

import os

import pytest

from cism_core.host import machine

GIB = 1 << 30


def make_root(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


V1 = {
    "proc/self/cgroup": "5:memory:/job\n4:cpu,cpuacct:/job",
    "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": 100000,
}
V2 = {"proc/self/cgroup": "0::/pod/job"}
SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
}


@pytest.mark.parametrize(
    ("allowed", "files", "threads", "why"),
    [
        (range(16), {}, 16, "physical cores"),
        (range(16), SIBLINGS, 8, "physical cores"),
        ([0, 1, 8], SIBLINGS, 2, "affinity"),
        (range(16), {**V2, "sys/fs/cgroup/pod/job/cpu.max": "max 100000"}, 16, "physical cores"),
        (range(16), {**V2, "sys/fs/cgroup/pod/job/cpu.max": "390000 100000"}, 3, "quota"),
        (range(16), {**V2, "sys/fs/cgroup/pod/cpu.max": "200000 100000"}, 2, "quota"),
        (range(16), {**V2, "sys/fs/cgroup/cpu.max": "50000 100000"}, 1, "quota"),
        (range(16), {**V1, "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": 450000}, 4, "quota"),
        (range(16), {**V1, "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": -1}, 16, "physical cores"),
    ],
)
def test_threads_are_the_least_of_cores_affinity_and_quota(
    tmp_path, monkeypatch, allowed, files, threads, why
):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)
    count, reason = machine.default_threads(make_root(tmp_path, files))
    assert count == threads
    assert why in reason


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8 * GIB),
        ({**V2, "sys/fs/cgroup/pod/memory.max": "max", "sys/fs/cgroup/pod/memory.current": GIB}, 8 * GIB),
        (
            {
                **V2,
                "sys/fs/cgroup/pod/memory.max": 4 * GIB,
                "sys/fs/cgroup/pod/memory.current": 3 * GIB,
                "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GIB}\ninactive_file {GIB}",
            },
            2 * GIB,
        ),
        (
            {
                **V1,
                "sys/fs/cgroup/memory/job/memory.limit_in_bytes": 4 * GIB,
                "sys/fs/cgroup/memory/job/memory.usage_in_bytes": GIB,
            },
            3 * GIB,
        ),
    ],
)
def test_available_memory_respects_the_cgroup(tmp_path, files, expected):
    root = make_root(
        tmp_path, {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {8 << 20} kB", **files}
    )
    assert machine.available_memory(root) == expected
