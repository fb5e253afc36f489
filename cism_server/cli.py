"""The `cism` command."""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence

from cism_core import CismError, SettingError
from cism_server.commands import bench, chat, cluster, info
from cism_server.commands.serve import serve
from cism_server.http.openapi import package_version
from cism_server.serving.loading import load_engine, terminal_progress
from cism_server.settings import add_options, read_settings

MODEL_HELP = "a Hugging Face id, such as ibm-granite/granite-4.0-350m, or a local folder"

_EPILOG = """\
start with:
  cism serve ibm-granite/granite-4.0-350m

`cism COMMAND --help` lists a command's options. Each can also be set in the environment:
--max-batch as CISM_MAX_BATCH."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("cism").setLevel(logging.INFO)
    try:
        status: int = arguments.run(arguments)
    except CismError as error:
        print(f"cism: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cism",
        description="Small language models on CPUs, behind the OpenAI API.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"cism {package_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")

    _add_serve(command("serve", "serve models through the OpenAI HTTP API"))
    _add_prepare(command("prepare", "download, quantise and cache a model ahead of time"))
    for name, module, text in (
        ("chat", chat, "chat with a model in the terminal"),
        ("bench", bench, "find a model's fastest settings on this machine"),
        ("info", info, "show the CPU, kernel and threads, and the memory that a model needs"),
        ("cluster", cluster, "serve replicas of a model behind vllm-router"),
    ):
        subparser = command(name, text)
        subparser.add_argument(
            "model", metavar="MODEL", nargs="?" if module is info else None, help=MODEL_HELP
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def _add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="*", help=MODEL_HELP)
    parser.usage = "cism serve MODEL [MODEL ...] [options]"
    parser.epilog = "Each option can also be set as CISM_<NAME>, such as CISM_MAX_BATCH; MODEL as CISM_MODEL."
    add_options(parser)
    parser.set_defaults(run=_serve)


def _serve(arguments: argparse.Namespace) -> int:
    models = arguments.models or [name for name in os.environ.get("CISM_MODEL", "").split(",") if name]
    if not models:
        raise SettingError(f"name a model to serve: {MODEL_HELP}")
    return serve(models, read_settings(arguments))


def _add_prepare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_options(parser, "precision", "act_precision", "revision", "local_files_only", "threads", "kernel")
    parser.set_defaults(run=_prepare)


def _prepare(arguments: argparse.Namespace) -> int:
    start = time.monotonic()
    with terminal_progress() as progress:
        engine = load_engine(arguments.model, read_settings(arguments), progress)
    with engine:
        info, cache = engine.info, engine.model.cache_path
    if cache is None and info.precision != "fp32":  # which is read straight from the checkpoint
        raise SettingError("the packed weights could not be saved; set CISM_CACHE_DIR to a writable folder")
    seconds, place = time.monotonic() - start, f", cached as {cache}" if cache else ""
    print(f"Prepared {info.model_id} at {info.precision} in {seconds:.1f} s: {info.weight_mb:,.0f} MB{place}")
    return 0
