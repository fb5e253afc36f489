"""The flags and variables of `cism`, and the targets and variables of `make`."""

import io
import multiprocessing
import os
import re
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

ROOT = Path(__file__).parents[3]
_COMMANDS = ("serve", "prepare", "chat", "bench", "info", "cluster")
_NO_MODEL = "./no such model"  # each command reads its options, and then stops at this
# Variables and error codes that no quick run brings out. They must at least still be spelt in the source.
_RARE_NAMES = (
    *("CISM_CACHE_DIR", "CISM_PEER_DIR", "CISM_SANITIZE", "CISM_TORCH_PYTHON"),
    *("request_timeout", "model_busy", "bench_in_progress", "queue_full", "load_in_progress"),
    *("internal_error", "queue_timeout", "server_unavailable", "generation_failed"),
)


def read(root=ROOT):
    # Commands set signal handlers and logging, so they get a process of their own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        subjects = pool.submit(_read_commands).result()
    packages = ("cism_core", "cism_server", "bench")
    source = "".join(path.read_text() for name in packages for path in (root / name).rglob("*.py"))
    subjects["the source"] = [f"names {name}" for name in _RARE_NAMES if f'"{name}"' in source]
    return subjects | make_targets((root / "Makefile").read_text())


def make_targets(makefile):
    subjects = {"make": [f"takes {name}" for name in re.findall(r"^(\w+) \?=", makefile, re.MULTILINE)]}
    for target, recipe in re.findall(r"^([a-z][\w-]*):(?!=).*\n((?:\t.*\n)*)", makefile, re.MULTILINE):
        names = " ".join(re.findall(r"\$\(call options,([^)]*)\)", recipe)).split()
        names += [name.upper() for name in re.findall(r"\$\((ARGS|MODEL|json)\)", recipe)]
        subjects[f"make {target}"] = [f"takes {name}" for name in names]
    return subjects


def flags(help_text):
    found = re.findall(r"^  (?:-\w, )?(--[\w-]+)( \S)?", help_text, re.MULTILINE)
    return [f"takes {flag} {'with a value' if value else 'alone'}" for flag, value in found]


class _WatchedEnvironment(dict):
    def __init__(self, variables):
        super().__init__(variables)
        self.asked = set()

    def get(self, name, default=None):
        self.asked.add(name)
        return super().get(name, default)

    def __getitem__(self, name):
        self.asked.add(name)
        return super().__getitem__(name)


def _cism(*words):
    sys.argv = ["cism", *words]
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()), suppress(SystemExit):
        runpy.run_module("cism_server", run_name="__main__")
    return output.getvalue()


def _read_commands():
    others = {name: value for name, value in os.environ.items() if not name.startswith("CISM_")}
    settings = {"CISM_PORT": "0", "CISM_MODEL": _NO_MODEL, "NO_COLOR": "1"}
    os.environ = environment = _WatchedEnvironment(others | settings)
    subjects = {"cism": flags(_cism("--help"))}
    for command in _COMMANDS:
        subjects[f"cism {command}"] = facts = flags(_cism(command, "--help"))
        environment.asked.clear()
        _cism(command, *([] if command == "serve" else [_NO_MODEL]))
        variables = [fact.split()[1].replace("--", "CISM_").replace("-", "_").upper() for fact in facts]
        facts += [f"reads {name}" for name in [*variables, "CISM_MODEL"] if name in environment.asked]
    return subjects
