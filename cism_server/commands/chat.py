"""`cism chat`: a conversation in the terminal."""

import argparse
import re
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module

from cism_core import ContextLengthError, Engine, Request, SamplingParams
from cism_server.commands.options import add_option
from cism_server.serving.loading import load_engine, terminal_progress
from cism_server.settings import add_options, read_settings

# A model's output must not be able to move the cursor or retitle the window.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_option(parser, "--system", str, "TEXT", "system prompt")
    add_option(parser, "--temperature", float, "T", "0 to 2 (default: the model's own, or greedy)")
    add_option(parser, "--max-tokens", int, "N", "most tokens in a reply")
    add_option(parser, "--seed", int, "N", "make sampled replies repeatable")
    model = ("precision", "act_precision", "revision", "context_length", "chat_template", "local_files_only")
    add_options(parser, *model, "threads", "kernel", "spec_k")


def run(arguments: argparse.Namespace) -> int:
    params = SamplingParams(
        temperature=arguments.temperature, max_tokens=arguments.max_tokens, seed=arguments.seed
    )
    with terminal_progress() as progress:
        engine = load_engine(arguments.model, read_settings(arguments), progress)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    engine.format_chat([*opening, {"role": "user", "content": ""}])  # refuses a model that cannot chat
    with suppress(ImportError):
        import_module("readline")  # gives `input` line editing and history
    _note(f"{engine.model_id}: /clear starts afresh, Ctrl-C stops a reply, and Ctrl-D leaves.")

    history = opening
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                request = engine.prepare_chat(asked, params)
            except ContextLengthError:
                _note(f"The context holds only {engine.context_length:,} tokens. /clear starts afresh.")
            else:
                history = [*asked, {"role": "assistant", "content": _show_reply(engine, request)}]
    return 0


def _read_line() -> str | None:
    try:
        return input("\n> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


def _show_reply(engine: Engine, request: Request) -> str:
    cancel, pieces = threading.Event(), []
    usual_handler = signal.signal(signal.SIGINT, lambda *_: cancel.set())
    try:
        for output in engine.follow([request], cancel):
            pieces.append(output.text)
            print(_CONTROLS.sub("", output.text), end="", flush=True)
    finally:
        signal.signal(signal.SIGINT, usual_handler)
    print(flush=True)
    timings = request.timings
    ending = {"abort": ", stopped", "length": ", reached the limit"}.get(request.finish_reason or "", "")
    _note(
        f"{request.usage.completion_tokens} tokens, {timings.tokens_per_second:.1f} tokens/s, "
        f"first after {timings.prefill_ms:.0f} ms{ending}"
    )
    return "".join(pieces)


def _note(text: str) -> None:
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, file=sys.stderr)
