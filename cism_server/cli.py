"""The `cism` command."""

import argparse
import io
import logging
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

from cism_core import CismError
from cism_server.commands import (
    bench,
    chat,
    cluster,
    create,
    info,
    listing,
    prepare,
    remove,
    run_batch,
    running,
    serve,
    show,
    transcribe,
)
from cism_server.commands.flags import MODEL_HELP, REAL_LOAD_OPTIONS, add_flags, read_flags
from cism_server.settings import SERVE_OPTIONS, DeclaredOption, declared_options
from cism_server.version import package_version

_EPILOG = """\
start with:
  cism serve ibm-granite/granite-4.0-350m

`cism COMMAND --help` lists a command's options. Each can also be set in the environment:
--max-batch as CISM_MAX_BATCH."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack a model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("cism").setLevel(logging.INFO)
    try:
        arguments.run(arguments, read_flags(arguments, arguments.options))
    except CismError as error:
        print(f"cism: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cism",
        description="Small language models on CPUs, behind the OpenAI API.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"cism {package_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(
        name: str, run: Callable[..., None], options: Mapping[str, DeclaredOption], text: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        add_flags(command, options)
        command.set_defaults(run=run, options=options)
        return command

    command = add("serve", serve.run, SERVE_OPTIONS, "serve models through the OpenAI HTTP API")
    command.add_argument("models", metavar="MODEL", nargs="*", help=f"{MODEL_HELP}; with none, --on-demand")
    command.usage = "cism serve [MODEL ...] [options]"
    command.epilog = (
        "Each option can also be set as CISM_<NAME>, such as CISM_MAX_BATCH; MODEL as CISM_MODEL."
    )

    command = add(
        "prepare",
        prepare.run,
        declared_options(prepare.PrepareOptions()) | REAL_LOAD_OPTIONS,
        "download, quantise and store a model ahead of time",
    )
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.add_argument("--output", metavar="FOLDER", help="write a folder that is served with no download")

    command = add(
        "create", create.run, REAL_LOAD_OPTIONS, "name a model with its own system prompt and defaults"
    )
    command.add_argument("name", metavar="NAME", help="what requests will call it")
    command.add_argument("--from", dest="base", metavar="MODEL", help=MODEL_HELP)
    command.add_argument(
        "-f", "--file", metavar="MODELFILE", help="Ollama's Modelfile (default: ./Modelfile)"
    )
    command.add_argument("--system", metavar="TEXT", help="system prompt")
    command.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="a default, such as temperature=0.2"
    )

    command = add("show", show.run, {}, "show what a model is, and what its name adds")
    command.add_argument("model", metavar="MODEL", help="as `cism list` names it")

    add("ps", running.run_ps, running.OPTIONS, "list the models that a running server has loaded")
    command = add("stop", running.run_stop, running.OPTIONS, "unload a model from a running server")
    command.add_argument("model", metavar="MODEL", help="as `cism ps` names it")

    command = add("run-batch", run_batch.run, run_batch.OPTIONS, "answer a file of requests, with no server")
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.add_argument("-i", "--input", metavar="FILE", required=True, help="in OpenAI's batch format")
    command.add_argument("-o", "--output", metavar="FILE", required=True, help="continued, if it exists")

    command = add("list", listing.run, {}, "list the prepared models")
    command.add_argument("--json", action="store_true", help="print a JSON list")

    command = add("rm", remove.run, remove.OPTIONS, "remove a model's packed weights and saved prompts")
    command.add_argument(
        "model", metavar="MODEL", help="as `cism list` names it, or the path of one precision"
    )

    command = add("chat", chat.run, chat.OPTIONS, "chat with a model in the terminal")
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.add_argument(
        "prompt", metavar="PROMPT", nargs="?", help="answer this, after any piped input, and end"
    )
    command.add_argument(
        "--image", metavar="FILE", action="append", default=[], help="a picture to ask about"
    )

    command = add("transcribe", transcribe.run, transcribe.OPTIONS, "write down what recordings say")
    command.add_argument("model", metavar="MODEL", help="a Whisper model, such as openai/whisper-base")
    command.add_argument("files", metavar="FILE", nargs="+", help="sound or video")

    command = add("bench", bench.run, bench.OPTIONS, "find a model's fastest settings on this machine")
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)

    command = add(
        "info", info.run, info.OPTIONS, "show the CPU, kernel and threads, and the memory that a model needs"
    )
    command.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)

    command = add("cluster", cluster.run, cluster.OPTIONS, "serve replicas of a model behind vllm-router")
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.epilog = "All listen on loopback. The replicas take further options from CISM_<NAME>."
    return parser
