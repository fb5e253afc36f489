"""A machine that cannot build CISM is told why, in one line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}


@pytest.mark.parametrize(
    ("variable", "message"),
    [("CC=no-such-cc", "No C compiler was found"), ("PYTHON=true", "not Python 3.11")],
)
def test_make_stops_before_it_installs_anything(tmp_path, variable, message):
    command = ["make", "serve", variable, f"VENV={tmp_path / 'venv'}"]
    result = subprocess.run(command, cwd=ROOT, env=ENV, capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode != 0
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 1", "no working C compiler"),
        ('case "$*" in *-fopenmp*) exit 1;; esac; exec cc "$@"', "brew install libomp"),
    ],
)
def test_the_build_says_what_to_install(tmp_path, script, message):
    compiler = tmp_path / "compiler"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    command = [sys.executable, "-c", "import setuptools; setuptools.setup()", "build_ext", "-t", tmp_path]
    result = subprocess.run(
        command, cwd=ROOT, env={**ENV, "CC": str(compiler)}, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert message in result.stderr.splitlines()[-1]
