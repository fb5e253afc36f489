"""Sends each kind of costly request to a server of its own under a 2 GB cap, and watches what others feel."""

import argparse
import http.client
import resource
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec

from bench import servers
from bench.client import COMPLETIONS, Json, form
from bench.servers import Server
from bench.table import cell, table
from tests.stress.harm_cases import CASES, OTHER, Call, Case

CAP_BYTES = 2 * 2**30  # of address space, which is stricter than a cgroup's count of resident pages
MOST_GROWTH_MB = 400
MOST_KEPT_MB = 100  # beside what the prefix cache holds
MOST_GRAMMAR_GROWTH = 2  # of the cached grammars' reckoned size, from a case's first round to its last
MAIN = "main"  # the name of the first model
LONGEST_WAIT = 0.75
GRACE = 1  # the server's, in seconds
EXIT_SECONDS = 1.5  # for the process to end once the grace is over


def megabytes_with_children(pid: int) -> float:
    """What is resident in a process and all below it. One that has just ended counts for nothing."""
    total = 0.0
    with suppress(FileNotFoundError, ProcessLookupError):
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(megabytes_with_children(int(child)) for child in listing.read_text().split())
    return total


def send_all(server: Server, case: Case, calls: list[tuple[str, bytes]]) -> Counter[str]:
    """Runs a case, and counts how its requests ended."""

    def send(index: int) -> str:
        time.sleep(index * case.stagger)
        try:
            with server.send(*calls[index], case.patience) as (response, _):
                response.read()
                return str(response.status)
        except TimeoutError:
            return "left" if case.leaves else "hung"
        except (ConnectionError, http.client.HTTPException):
            return "dropped"

    with ExitStack() as idle, ThreadPoolExecutor(len(calls) + 1) as clients:
        for _ in range(case.idle_connections):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        time.sleep(case.patience if case.idle_connections else 0)
        return Counter(clients.map(send, range(len(calls))))


def most_of(reading: Callable[[], float], done: threading.Event) -> float:
    """The largest of the readings that are taken until `done`."""
    most = reading()
    while not done.wait(0.05):
        most = max(most, reading())
    return most


def seconds_for(server: Server, path: str, body: Json | None = None) -> float:
    """How long a request takes: for ever, if it is refused or fails."""
    start = time.perf_counter()
    with suppress(OSError, http.client.HTTPException):
        if server.status(path, body) == 200:
            return time.perf_counter() - start
    return float("inf")


def addressed(call: Call) -> Call:
    """The call, for the first model if it generates and names none."""
    path, body = call
    if "file" in body:
        return path, {"model": OTHER} | body
    return path, {"model": OTHER if path in ("/v1/embeddings", "/v1/rerank") else MAIN} | body


def encoded(call: Call) -> tuple[str, bytes]:
    path, body = addressed(call)
    return path, form(**body) if "file" in body else msgspec.json.encode(body)


def measure(server: Server, case: Case, folder: Path) -> tuple[list[object], list[str]]:
    """A row of the table, and what went wrong. It ends the server, while the case runs a second time."""
    calls = list(map(encoded, case.calls()))
    one_token = COMPLETIONS, {"prompt": "Hello", "max_tokens": 1} | case.probe
    probes = [addressed(probe) for probe in (one_token, case.other_probe) if probe]
    for probe in probes:
        server.call(*probe)
    if case.first_use:
        server.call(*encoded(case.first_use()))
        time.sleep(1)  # for its memory to be returned
    if case.mishap:
        case.mishap(folder)
    before, done = megabytes_with_children(server.process.pid), threading.Event()

    def growth() -> float:
        return megabytes_with_children(server.process.pid) - before

    def stats() -> Json:
        return dict(server.call("/v1/stats")["models"][MAIN])

    readings: list[Callable[[], float]] = [growth, partial(seconds_for, server, "/health")]
    readings += [partial(seconds_for, server, *probe) for probe in probes]
    with ThreadPoolExecutor(len(readings)) as threads:
        watchers = [threads.submit(most_of, reading, done) for reading in readings]
        try:
            endings = send_all(server, case, calls)
            first = stats() if server.process.poll() is None else {}
            for _ in range(case.rounds - 1):
                endings += send_all(server, case, calls)
            time.sleep(1.5)  # for work to stop, and memory to be returned
        finally:
            done.set()
        peak, health_wait, *waits = (watcher.result() for watcher in watchers)
        if server.process.poll() is not None:
            return ["the server died", *[None] * 5], server.stop()
        last = stats()
        models = server.call("/v1/stats")["models"].values()
        kept = growth() - case.kv_cache_mb * sum(it["blocks_cached"] / it["blocks_total"] for it in models)
        threads.submit(send_all, server, msgspec.structs.replace(case, stagger=0), calls)
        time.sleep(0.3)
        start = time.perf_counter()
        faults = server.stop()
        exit_seconds = time.perf_counter() - start
    checks = {
        "a request hung, was dropped or got another status": bool(
            endings.keys() - {"left", *map(str, case.statuses)}
        ),
        f"memory grew by over {MOST_GROWTH_MB} MB": peak > MOST_GROWTH_MB,
        f"over {MOST_KEPT_MB} MB did not come back": kept > MOST_KEPT_MB,
        f"another client was refused, or waited over {LONGEST_WAIT} s": max(health_wait, *waits)
        > LONGEST_WAIT,
        "a stream was preempted": last["preemptions"] > 0 and not case.preempts,
        "a grammar's reckoned size grew with use": case.rounds > 1
        and last["grammar_bytes"] > MOST_GRAMMAR_GROWTH * first["grammar_bytes"],
        "SIGTERM took too long": exit_seconds > GRACE + EXIT_SECONDS,
    }
    replies = ", ".join(f"{count} x {ending}" for ending, count in sorted(endings.items()))
    faults += [fault for fault, found in checks.items() if found]
    return [replies, peak, kept, max(waits), health_wait, exit_seconds], faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="make harm", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", default=",".join(CASES), help="default: %(default)s")
    options = parser.parse_args()
    names = options.cases.split(",")
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    python = ["prlimit", f"--as={CAP_BYTES}", "--nofile=128:", sys.executable]
    rows, faults = [], []
    for name in names:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            models = (
                [case.other(Path(folder)), "--served-name", f"{MAIN},{OTHER}"]
                if case.other
                else ["--served-name", MAIN]
            )
            settings = (*models, "--kv-cache-mb", case.kv_cache_mb, "--shutdown-grace", GRACE, *case.options)
            with servers.cism_from(python, options.model, *settings) as server:
                row, found = measure(server, case, Path(folder))
        rows.append([name, *row])
        print(name, *map(cell, row), file=sys.stderr)
        faults += [f"{name}: {fault}" for fault in found]
    header = ("RLIMIT_AS 2 GB", "replies", "peak MB", "kept MB", "bystander, s", "/health, s", "SIGTERM, s")
    print(table(header, rows))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
