"""Measures CISM over HTTP, in turns with llama.cpp, OpenVINO and another revision of itself."""

import argparse
import platform
import re
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from bench import batch, embed, openvino_peer, peer, pictures, servers
from bench.base import Base, find_base
from bench.checks import CHECKS, Figure, Subject
from bench.client import BenchError, Client, Completer
from bench.embed import EMBED_CHECKS
from bench.multiply import multiply_rate
from bench.pictures import PICTURE_CHECKS
from bench.race import BASE, OPENVINO, OURS, Peer, Result, race
from bench.servers import Server
from bench.speech import SPEECH_CHECKS
from bench.table import filled_table, table
from bench.workloads import WORKLOADS, warm_up
from cism_core import CismError, Engine
from cism_core.api.options import PRECISIONS, EngineInfo
from cism_core.host.machine import default_threads, read_bandwidth

LONG = ["prefill6k", "decode6k"]
GROUPS = {
    "races": [name for name in WORKLOADS if name not in LONG],
    "long": LONG,
    "checks": list(CHECKS),
    "embed": list(EMBED_CHECKS),
    "pictures": list(PICTURE_CHECKS),
    "speech": list(SPEECH_CHECKS),
}
OTHER_CHECKS = PICTURE_CHECKS | SPEECH_CHECKS | {"run-batch": batch.batch_rate}  # each has a model of its own
MB = 2**20


class Run(msgspec.Struct):
    """One model at one precision."""

    model: str
    precision: str
    kernel: str
    base_kernel: str | None
    peer_format: str | None
    races: list[Result]
    figures: list[Figure]


class Report(msgspec.Struct):
    cpu: str
    threads: int
    rounds: int
    peer_features: str | None
    openvino: str | None  # its version
    base: str | None  # a commit
    settings: dict[str, Any]  # the checkout's, as keywords of `Engine.from_pretrained`
    speculation: bool  # the checkout's; the base's is always off
    runs: list[Run] = []
    failures: list[str] = []


def cpu_field(*names: str) -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    match = re.search(rf"^(?:{'|'.join(names)})\s*: (.*)", cpuinfo, re.MULTILINE)
    return match[1] if match else platform.machine()


def fair_peer_features(binary: Path) -> str:
    features = servers.peer_features(binary)
    if missing := servers.missing_instructions(features, set(cpu_field("flags", "Features").split())):
        raise BenchError(f"{binary} was built without this CPU's {', '.join(missing)}. Use `make peer`.")
    return features


def bandwidth_figures(results: list[Result], decode_bytes: int, bandwidth: float) -> list[Figure]:
    figures = [Figure("read bandwidth", bandwidth / 1e9, "GB/s")]
    for result in results:
        if result.workload == "decode":
            share = 100 * result.cism * decode_bytes / bandwidth
            figures.append(Figure("the share of it that decode reads in weights", share, "%"))
    return figures


def multiply_figures(results: list[Result], token_products: int, rate: float) -> list[Figure]:
    """The multiply rate, and prefill's share of it. Attention's own products are not counted."""
    figures = [Figure("multiply rate", rate / 1e9, "GMAC/s")]
    for result in results:
        if result.workload == "prefill":
            share = 100 * result.cism * token_products / rate
            figures.append(Figure("the share of it that prefill spends on weights", share, "%"))
    return figures


def memory_figures(server: Server, info: EngineInfo, has_drafter: bool) -> list[Figure]:
    peak, weight_mb = server.megabytes("VmHWM"), info.weight_mb
    (stats,) = server.call("/v1/stats")["models"].values()
    kv_mb = (stats["blocks_used"] + stats["blocks_cached"]) / info.num_blocks * info.cache_bytes / MB
    rest = peak - weight_mb - kv_mb
    return [
        Figure("peak memory while serving", peak, "MB"),
        Figure("  weights", weight_mb, "MB"),
        Figure("  KV in use or cached", kv_mb, "MB"),
        Figure("  the drafter and the rest", rest, "MB")
        if has_drafter
        else Figure("  the rest", rest, "MB", "at most", 200),
    ]


def draft_figures(server: Server) -> list[Figure]:
    (stats,) = server.call("/v1/stats")["models"].values()
    return [
        Figure("draft tokens proposed in the races", stats["spec_proposed"], "tokens"),
        Figure("  accepted", stats["spec_accepted"], "tokens"),
    ]


def measure(model: str, precision: str, names: list[str], rival: Peer | None, report: Report) -> Run:
    print(f"{model} at {precision}", file=sys.stderr, flush=True)
    settings = report.settings
    # This also fills the packed cache, so that the server's peak memory is that of serving.
    with Engine.from_pretrained(model, precision, **settings) as engine:
        info, decode_bytes = engine.info, engine.model.decode_bytes
        token_products = engine.model.architecture.multiplications_per_prompt_token
    same = ("--precision", precision, "--threads", report.threads)
    with ExitStack() as stack:
        server = stack.enter_context(servers.cism(model, *same, *servers.flags(**settings)))
        entrants: dict[str, Completer] = {
            OURS: Client(server.port, {"spec_k": None} if report.speculation else {})
        }
        base = base_kernel = None
        if report.base and Base(report.base).has_precision(precision):
            base_kernel = Base(report.base).kernel_like(info.kernel)
            base = stack.enter_context(Base(report.base).serve(model, *same, "--kernel", base_kernel))
            entrants[BASE] = base
        if report.openvino and precision == openvino_peer.PRECISION and set(names) & set(openvino_peer.RACES):
            entrants[OPENVINO] = stack.enter_context(openvino_peer.pipeline(model, report.threads))
        subject = Subject(server, model, precision, report.threads, report.rounds, settings, base)

        bandwidth, rate = read_bandwidth(report.threads), multiply_rate(info.kernel, report.threads)
        races = [name for name in WORKLOADS if name in names]
        results = race(entrants, rival, races, info.kernel, report.threads, report.rounds)
        # The higher of two readings, since a limit that was read too low would flatter the share.
        bandwidth = max(bandwidth, read_bandwidth(report.threads))
        rate = max(rate, multiply_rate(info.kernel, report.threads))
        figures = bandwidth_figures(results, decode_bytes, bandwidth)
        figures += multiply_figures(results, token_products, rate)
        figures += memory_figures(server, info, "draft_model" in settings)
        if report.speculation:
            figures += draft_figures(server)

        warm_up(server)
        for name in (name for name in CHECKS if name in names):
            print(f"  {name}", file=sys.stderr, flush=True)
            try:
                figures += CHECKS[name](subject)
            except BenchError as error:
                report.failures.append(f"{name}: {error}")
    peer_format = peer.FORMATS[precision] if rival else None
    return Run(model, precision, info.kernel, base_kernel, peer_format, results, figures)


def measure_embeddings(names: list[str], setup: embed.Setup, report: Report) -> Run:
    print(embed.MODEL, file=sys.stderr, flush=True)
    with Engine.from_pretrained(embed.MODEL, kernel=setup.kernel) as engine:  # fills the packed cache
        info = engine.info
    setup = msgspec.structs.replace(setup, kernel=info.kernel)
    figures: list[Figure] = []
    for name in names:
        print(f"  {name}", file=sys.stderr, flush=True)
        try:
            figures += EMBED_CHECKS[name](setup)
        except BenchError as error:
            report.failures.append(f"{name}: {error}")
    base_kernel = setup.base.kernel_like(info.kernel) if setup.base else None
    return Run(embed.MODEL, info.precision, info.kernel, base_kernel, None, [], figures)


def race_table(results: list[Result]) -> str:
    """A row for each result, without the columns of whoever did not run."""
    header = (
        *("workload", "CISM", "base", "to base", "OpenVINO", "to OpenVINO", "llama.cpp", "to llama.cpp"),
        *("unit", "GMAC/s", "lowest", "llama.cpp's better setting"),
    )
    rows = [
        (
            *(r.workload, r.cism, r.base, r.base_ratio, r.openvino, r.openvino_ratio, r.peer, r.ratio),
            *(r.unit, statistics.median(r.multiply_rates), min(r.multiply_rates), r.peer_setting),
        )
        for r in results
    ]
    return filled_table(header, rows)


def describe(run: Run) -> str:
    against = f", against the base's {run.base_kernel}" if run.base_kernel else ""
    against += f", against llama.cpp {run.peer_format}" if run.peer_format else ""
    parts = [f"{run.model} at {run.precision}, kernel {run.kernel}{against}"]
    if run.races:
        parts.append(race_table(run.races))
    verdicts = {True: "met", False: "MISSED", None: ""}
    figures = [
        (f.name, f.value, f.unit, f"{f.bound} {f.goal:g}" if f.goal else "", verdicts[f.met])
        for f in run.figures
    ]
    parts.append(table(("figure", "value", "unit", "goal", ""), figures))
    return "\n\n".join(parts)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--model", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--precision", nargs="+", default=["int8", "hybrid-int4"], choices=PRECISIONS)
    parser.add_argument(
        "--workload",
        nargs="+",
        default=["races", "checks", "embed"],
        choices=[*GROUPS, *WORKLOADS, *CHECKS, *EMBED_CHECKS, *OTHER_CHECKS],
        help="races run for every model and precision, and checks for the first",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=default_threads()[0])
    parser.add_argument(
        "--peer",
        help="`llama.cpp`, `openvino`, a llama-server binary or `none`; by default all that are set up",
    )
    parser.add_argument(
        "--flash", nargs="+", choices=["on", "off"], default=["on", "off"], help="the peer's flash attention"
    )
    parser.add_argument("--kernel", default="auto", help="for the checkout, and for the base if it has it")
    parser.add_argument("--kv", help="the precision of the checkout's KV cache")
    parser.add_argument("--speculation", choices=["on", "off"], help="for the checkout alone")
    parser.add_argument("--draft", help="a draft model for the checkout and the peer; turns speculation on")
    parser.add_argument("--base", help="a git revision of CISM to race too")
    parser.add_argument("--json", action="store_true", help="print JSON, and send the tables to stderr")
    options = parser.parse_args()
    if options.draft and options.speculation == "off":
        parser.error("--draft needs speculation")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.peer == "llama.cpp":
        if not peer.SERVER.exists():
            parser.error("llama.cpp is not built: run `make peer`")
        options.peer = str(peer.SERVER)
    if options.peer not in (None, "none", OPENVINO) and not Path(options.peer).is_file():
        parser.error(f"there is no file {options.peer}")
    return options


def checkout_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Engine.from_pretrained` that the options set."""
    settings = {"kernel": options.kernel, "kv_precision": options.kv, "draft_model": options.draft}
    return {name: value for name, value in settings.items() if value}


def find_peer(binary: Path, model: str, precision: str, options: argparse.Namespace) -> Peer:
    """llama.cpp with the model in the matching format, which is converted on first use."""
    drafter = peer.gguf(options.draft, "Q4_0") if options.draft else None
    return Peer(binary, peer.gguf(model, peer.FORMATS[precision]), options.flash, drafter)


def main() -> None:
    options = parse_options()
    names = [name for chosen in options.workload for name in GROUPS.get(chosen, [chosen])]
    binary = Path(options.peer or peer.SERVER).absolute()
    raced = [*WORKLOADS, "embed-rates", "picture-race"]
    has_races = any(name in raced for name in names)
    others = options.peer not in ("none", OPENVINO)  # llama.cpp and ONNX Runtime
    racing = has_races and others and binary.exists()
    openvino = has_races and (options.peer == OPENVINO if options.peer else openvino_peer.INSTALLED.exists())
    embedding = [name for name in EMBED_CHECKS if name in names]
    media = [name for name in OTHER_CHECKS if name in names]
    names = [name for name in names if name not in (*EMBED_CHECKS, *OTHER_CHECKS)]
    tables = sys.stderr if options.json else sys.stdout

    features = fair_peer_features(binary) if racing else None
    base = find_base(options.base) if options.base else None
    if base:
        base.build()
    if openvino:
        openvino_peer.install()
    report = Report(
        cpu_field("model name"),
        options.threads,
        options.rounds,
        features,
        openvino_peer.VERSION if openvino else None,
        base.commit if base else None,
        checkout_settings(options),
        options.speculation == "on" or bool(options.draft),
    )
    print(f"{report.cpu}, {report.threads} threads, medians of {report.rounds}", file=tables)
    print(f"llama.cpp: {features or 'not in this run'}", file=tables)
    print(f"OpenVINO: {report.openvino or 'not in this run'}", file=tables)
    if base:
        print(f"Base: {base.commit}", file=tables)
    flags = " ".join(map(str, servers.flags(**report.settings)))
    print(f"Checkout: {flags}, speculation {'on' if report.speculation else 'off'}", file=tables)
    options.model = [peer.locate(model) for model in options.model]
    for model in options.model:
        for precision in options.precision:
            if names:
                rival = find_peer(binary, model, precision, options) if racing else None
                report.runs.append(measure(model, precision, names, rival, report))
                print(f"\n{describe(report.runs[-1])}\n", file=tables, flush=True)
            names = [name for name in names if name in WORKLOADS]
    if embedding:
        peers = others, binary if racing else None, openvino, base
        setup = embed.Setup(options.model[0], options.kernel, options.threads, options.rounds, *peers)
        report.runs.append(measure_embeddings(embedding, setup, report))
        print(f"\n{describe(report.runs[-1])}\n", file=tables, flush=True)
    for name in media:
        print(f"  {name}", file=sys.stderr, flush=True)
        figures = OTHER_CHECKS[name](
            options.kernel, options.threads, options.rounds, binary if racing else None
        )
        model = (
            pictures.MODEL if name in PICTURE_CHECKS else "Whisper" if name in SPEECH_CHECKS else batch.MODEL
        )
        report.runs.append(Run(model, "int8", options.kernel, None, None, [], figures))
        print(f"\n{describe(report.runs[-1])}\n", file=tables, flush=True)
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(report).decode()))
    if report.failures:
        raise BenchError("\n".join(report.failures))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, CismError) as error:
        sys.exit(str(error))
