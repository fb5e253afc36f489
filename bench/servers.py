"""Starts and stops the servers under test, on loopback, and reads their memory."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from bench.client import BenchError, Client

# Flags in /proc/cpuinfo, and llama.cpp's names for them.
VECTOR_INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma": "FMA",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
}


class Server(Client):
    def __init__(self, port: int, process: subprocess.Popen[bytes], log: Path) -> None:
        super().__init__(port)
        self.process = process
        self.log = log

    def wait_until(self, path: str) -> None:
        while self.process.poll() is None:
            with suppress(ConnectionError):
                if self.status(path) == 200:
                    return
            time.sleep(0.02)
        raise BenchError(f"A server did not start:\n{self.log.read_text(errors='replace')[-1000:]}")

    def stop(self) -> list[str]:
        """Sends SIGTERM, waits for the exit, and returns what was wrong with it or with the log."""
        faults = []
        self.process.terminate()
        if status := self.process.wait(timeout=60):
            faults.append(f"the server's exit status was {status}")
        if "Traceback" in (log := self.log.read_text(errors="replace")):
            faults.append(f"the server logged an error:\n{log[log.index('Traceback') :][:3000]}")
        return faults

    def megabytes(self, field: str) -> float:
        """VmRSS is what is resident now, and VmHWM the most there has been."""
        (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(kilobytes) / 1024


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def launch(command: Sequence[object], port: int, ready_path: str, **variables: str) -> Iterator[Server]:
    # Either server would take options from the environment, and the report would not show them.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "CISM_CACHE_DIR" or not name.startswith(("CISM_", "LLAMA_"))
    }
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=environment | variables
        ) as process,
    ):
        try:
            server = Server(port, process, Path(log.name))
            server.wait_until(ready_path)
            yield server
        finally:
            process.kill()


def flags(**settings: object) -> list[object]:
    """Keywords of `Engine.from_pretrained` as options of `cism serve`."""
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]


def cism(model: str, *options: object, **variables: str) -> AbstractContextManager[Server]:
    return cism_from([sys.executable], model, *options, **variables)


def cism_from(
    python: Sequence[object], model: str, *options: object, **variables: str
) -> AbstractContextManager[Server]:
    """Starts the CISM that this Python command imports."""
    port = free_port()
    command = [*python, "-m", "cism_server", "serve", model, *options, "--port", port]
    return launch(command, port, "/ready", **variables)


def llama(binary: Path, gguf: Path, *options: object) -> AbstractContextManager[Server]:
    port = free_port()
    command = [binary, "--model", gguf, "--jinja", "--host", "127.0.0.1", "--port", port, *options]
    return launch(command, port, "/health")


def peer_features(binary: Path) -> str:
    """The peer's CPU feature line, which it logs before it finds that the model is no model."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(binary), "--verbose", "--model", f"{folder}/absent.gguf", "--port", "0"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    line = re.search(r"system.info.*?\| (.*\w = [01].*)", result.stdout + result.stderr)
    if line is None:
        raise BenchError(f"{binary} printed no CPU feature line. Is it a llama-server?")
    return line[1].strip(' |"')


def missing_instructions(feature_line: str, cpu_flags: set[str]) -> list[str]:
    """The vector instructions that this CPU has, and that the peer was built without."""
    built = set(re.findall(r"(\w+) = 1", feature_line))
    return [name for flag, name in VECTOR_INSTRUCTIONS.items() if flag in cpu_flags and name not in built]
