"""Sends each kind of costly request to a server of its own under a 2 GB cap, and watches what others feel."""

import argparse
import http.client
import resource
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from bench import hostile, servers
from bench.client import COMPLETIONS, Json
from bench.hostile import as_format, as_tools, chat
from bench.limits import BODY_LIMIT
from bench.servers import Server
from bench.table import cell, table

CAP_BYTES = 2 * 2**30  # of address space, which is stricter than a cgroup's count of resident pages
MOST_GROWTH_MB = 400
LONGEST_WAIT = 0.75
GRACE = 1  # the server's, in seconds
EXIT_SECONDS = 1.5  # for the process to end once the grace is over

Call = tuple[str, Json]


class Case(msgspec.Struct):
    """Requests that are sent together. The clients leave after `patience` seconds."""

    calls: Callable[[], list[Call]]
    patience: float = 40
    leaves: bool = False  # whether the clients are meant to run out of patience
    stagger: float = 0  # seconds between one request and the next
    idle_connections: int = 0
    options: tuple[object, ...] = ()
    probe: Json = {}


def _structured(*outputs: Json, **fields: object) -> list[Call]:
    return [chat({"structured_outputs": output, **fields}) for output in outputs]


def _completion(tokens: int, **fields: object) -> Call:
    return COMPLETIONS, {
        "prompt": [300 + (n * n + tokens) % 977 for n in range(tokens)],
        "max_tokens": 1,
    } | fields


def _chains() -> list[Call]:
    schema = hostile.chained_schema(1500)
    tool = {"type": "object", "properties": {"a": {"$ref": schema["$ref"]}}, "$defs": schema["$defs"]}
    return [
        chat(as_format(schema)),
        chat(as_tools([tool])),
        *_structured({"grammar": hostile.lark_chain(4000)}),
    ]


def _wide_tools() -> list[Call]:
    """Cut to fit the context: else the prompt would be refused before its grammar is tried."""
    tools = (as_tools([hostile.wide_object(400, letter)] * 128) for letter in "abcdef")
    return [chat(fields | {"truncate_prompt_tokens": 16}) for fields in tools]


def _forced() -> list[Call]:
    doubling = hostile.lark_chain(20, "NEXT NEXT", "T")
    return _structured(
        {"json": {"type": "array", "minItems": 10_000, "items": {"const": "abcdefghij"}}},
        {"regex": "a{1000000}"},
        {"regex": "[bc]a{1000000}"},
        {"grammar": doubling},
        {"grammar": doubling.replace("start:", "start: /[bc]/")},
    )


def _huge_texts() -> list[Call]:
    text = "a" * (BODY_LIMIT - 100)
    return [
        *[("/v1/tokenize", {"text": text})] * 3,
        ("/v1/nll", {"text": text}),
        ("/v1/detokenize", {"tokens": [300] * (BODY_LIMIT // 4 - 100)}),
        (COMPLETIONS, {"prompt": text, "truncate_prompt_tokens": 16, "max_tokens": 1}),
    ]


def _no_room() -> list[Call]:
    """The third cannot fit beside the first, even if the second gives way."""
    endless = {"max_tokens": 300, "ignore_eos": True}
    return [
        _completion(500, priority=3, **endless),
        _completion(9, priority=0, **endless),
        _completion(800, priority=2),
    ]


_STOPS = [chr(0x1F600 + n) * 256 for n in range(32)]
CASES = {
    "chains": Case(_chains),
    "wide-tools": Case(_wide_tools, patience=4, leaves=True),
    "quadratic": Case(lambda: _structured({"regex": "a?" * 30_000}, {"grammar": hostile.gbnf_chain(2000)})),
    "forced": Case(_forced),
    "ambiguous": Case(
        lambda: _structured({"grammar": hostile.AMBIGUOUS}, n=16, max_tokens=400, ignore_eos=True)
    ),
    "huge-text": Case(_huge_texts, patience=10, leaves=True),
    "stops": Case(lambda: [_completion(1, prompt=["a"] * 256, stop=_STOPS)], probe={"priority": 3}),
    "echo": Case(lambda: [_completion(1, prompt=[[300] * 4000] * 4, echo=True, logprobs=20, n=16)]),
    "long-prompt": Case(lambda: [_completion(4000)], patience=4, leaves=True),
    "drafts": Case(lambda: [_completion(8000, n=16, max_tokens=8)], patience=3, leaves=True),
    "no-room": Case(
        _no_room, 3, leaves=True, stagger=1, options=("--kv-cache-mb", 24), probe={"priority": 3}
    ),
    "open-files": Case(list, patience=2, idle_connections=200),
}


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
    """How long a request takes: for ever, if it fails. A full queue's 429 is an answer."""
    start = time.perf_counter()
    with suppress(OSError, http.client.HTTPException):
        if server.status(path, body) in (200, 429):
            return time.perf_counter() - start
    return float("inf")


def measure(server: Server, case: Case) -> tuple[list[object], list[str]]:
    """A row of the table, and what went wrong. It ends the server, while the case runs a second time."""
    calls = [(path, msgspec.json.encode(body)) for path, body in case.calls()]
    one_token = {"prompt": "Hello", "max_tokens": 1} | case.probe
    server.call(COMPLETIONS, one_token)
    before, done = megabytes_with_children(server.process.pid), threading.Event()

    def growth() -> float:
        return megabytes_with_children(server.process.pid) - before

    readings = (
        growth,
        lambda: seconds_for(server, COMPLETIONS, one_token),
        lambda: seconds_for(server, "/health"),
    )
    with ThreadPoolExecutor(len(readings)) as threads:
        watchers = [threads.submit(most_of, reading, done) for reading in readings]
        try:
            endings = send_all(server, case, calls)
            time.sleep(1.5)  # for work to stop, and memory to be returned
        finally:
            done.set()
        peak, token_wait, health_wait = (watcher.result() for watcher in watchers)
        if server.process.poll() is not None:
            return ["the server died", *[None] * 5], server.stop()
        kept = growth()
        (stats,) = server.call("/v1/stats")["models"].values()
        threads.submit(send_all, server, msgspec.structs.replace(case, stagger=0), calls)
        time.sleep(0.3)
        start = time.perf_counter()
        faults = server.stop()
        exit_seconds = time.perf_counter() - start
    checks = {
        "a request hung, was dropped or got a 5xx": any(
            e in ("hung", "dropped") or e[0] == "5" for e in endings
        ),
        f"memory grew by over {MOST_GROWTH_MB} MB": peak > MOST_GROWTH_MB,
        f"another client waited over {LONGEST_WAIT} s": max(token_wait, health_wait) > LONGEST_WAIT,
        "a stream was preempted": stats["preemptions"] > 0,
        "SIGTERM took too long": exit_seconds > GRACE + EXIT_SECONDS,
    }
    replies = ", ".join(f"{count} x {ending}" for ending, count in sorted(endings.items()))
    faults += [fault for fault, found in checks.items() if found]
    return [replies, peak, kept, token_wait, health_wait, exit_seconds], faults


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
        settings = ("--kv-cache-mb", 256, "--shutdown-grace", GRACE, *case.options)
        with servers.cism_from(python, options.model, *settings) as server:
            row, found = measure(server, case)
        rows.append([name, *row])
        print(name, *map(cell, row), file=sys.stderr)
        faults += [f"{name}: {fault}" for fault in found]
    header = ("RLIMIT_AS 2 GB", "replies", "peak MB", "kept MB", "one token, s", "/health, s", "SIGTERM, s")
    print(table(header, rows))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
