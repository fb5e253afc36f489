"""Kernels that this machine may lack, against its own portable one. `make test-emulated`, on x86-64 Linux.

Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user and libsimde-dev.
"""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import cism_core
from cism_core import Engine

HERE = Path(__file__).parent
ISA = Path(cism_core.__file__).parent / "native" / "isa"
QUICK = ["-O1", "-DCISM_NO_UNROLL"]


def build(folder, compiler, *flags):
    command = [compiler, *flags, "-ffp-contract=off", "-fno-strict-aliasing", f"-I{ISA}"]
    sources = [HERE / "digests.c", *ISA.glob("*.c")]
    compilers = [subprocess.Popen([*command, "-c", source], cwd=folder) for source in sources]
    assert [process.wait() for process in compilers] == [0] * len(sources)
    subprocess.run([*command, *folder.glob("*.o"), "-lm", "-o", folder / "digests"], check=True)
    return folder / "digests"


def digests(*command):
    kernels = defaultdict(dict)
    for line in subprocess.check_output(command, text=True).splitlines():
        kernel, tile, digest = line.split()
        kernels[kernel][tile] = digest
    return kernels


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    portable = digests(build(tmp_path_factory.mktemp("native"), "gcc", *QUICK))["portable"]
    assert len(set(portable.values())) == 10
    return portable


def test_the_newer_x86_kernels_match_under_simde(expected, tmp_path):
    flags = [*QUICK, "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-include", HERE / "simde_x86.h"]
    found = digests(build(tmp_path, "gcc", *flags))
    assert found == dict.fromkeys(["portable", "avx2", "avx-vnni", "avx512", "avx512-vnni"], expected)


def test_arm_matches_and_uses_neon_only_where_it_has_the_dot_product(expected, tmp_path):
    program = build(tmp_path, "aarch64-linux-gnu-gcc", "-O3", "-static")
    assert digests("qemu-aarch64", "-cpu", "neoverse-n1", program) == {"portable": expected, "neon": expected}
    assert digests("qemu-aarch64", "-cpu", "cortex-a53", program) == {"portable": expected}


@pytest.mark.parametrize("baseline", ["armv8-a+crc", "armv8.2-a+crypto"])
def test_arm_builds_with_a_distributions_flags(tmp_path, baseline):
    flags = [*QUICK, f"-march={baseline}", "-D_FORTIFY_SOURCE=2", "-Werror"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, "-c", ISA / "neon.c"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("cpu", "kernel"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_the_installed_engine_runs_on_an_older_cpu(tiny_llama, cpu, kernel):
    program = (
        "import sys; from cism_core import Engine; engine = Engine.from_pretrained(sys.argv[1]);"
        "print(engine.info.kernel, engine.logits(list(range(40))).tobytes().hex())"
    )
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", program, tiny_llama]
    found = subprocess.check_output(command, text=True).split()
    assert found == [kernel, Engine.from_pretrained(tiny_llama).logits(list(range(40))).tobytes().hex()]
