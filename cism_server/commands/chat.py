"""`cism chat`: a conversation in the terminal."""

import argparse
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import msgspec

from cism_core import ContextLengthError, Engine, PictureError, SamplingParams, SettingError
from cism_core.api.options import Option
from cism_core.engine.request import Request
from cism_core.store.presets import Preset, find_preset
from cism_server.commands.flags import REAL_LOAD_OPTIONS, serve_options
from cism_server.commands.progress import load_showing_progress
from cism_server.models.load_spec import LoadSpec
from cism_server.settings import Settings, declared_options, fields_of

Message = dict[str, Any]

_SUFFIX = r"\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif)"
_PICTURE_PATH = re.compile(
    rf"""'([^']+{_SUFFIX})'|"([^"]+{_SUFFIX})"|((?:\\.|[^\s\\])+{_SUFFIX})\b""", re.IGNORECASE
)
# A model's output must not be able to move the cursor or retitle the window.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ChatOptions(msgspec.Struct, frozen=True):
    """The options that only `cism chat` has. `SamplingParams` checks their ranges."""

    system: Annotated[str, Option("command", "TEXT", "system prompt")] = ""
    temperature: Annotated[
        float | None, Option("command", "T", "0 to 2 (default: the model's own, or greedy)")
    ] = None
    max_tokens: Annotated[int | None, Option("command", "N", "most tokens in a reply")] = None
    seed: Annotated[int | None, Option("command", "N", "make sampled replies repeatable")] = None


OPTIONS = (
    declared_options(ChatOptions())
    | REAL_LOAD_OPTIONS
    | serve_options(
        "context_length", "chat_template", "spec_k", "draft_model", "prompt_cache_dir", "prompt_cache_mb"
    )
)


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Holds a conversation; or answers once, if there is a prompt or piped input."""
    options = ChatOptions(**fields_of(ChatOptions, values))
    preset = find_preset(arguments.model) or Preset(name=arguments.model, base=arguments.model)
    given = {name: value for name, value in fields_of(ChatOptions, values).items() if name != "system"}
    params = SamplingParams(**preset.sampling | given)
    pictures = [Path(name).expanduser() for name in arguments.image]
    for picture in pictures:
        if not picture.exists():
            raise SettingError(f"There is no picture at {picture}.")
    piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    question = "\n\n".join(filter(None, (piped.replace("\r\n", "\n").strip(), arguments.prompt)))
    if not (question or pictures or sys.stdin.isatty()):
        raise SettingError("There is nothing to answer: give a PROMPT, or some standard input.")

    engine = load_showing_progress(LoadSpec.of(preset.base, Settings.of(values)))
    opening = preset.opened([{"role": "system", "content": options.system}] if options.system else [])
    if question or not sys.stdin.isatty():
        _show_reply(engine, engine.prepare_chat([*opening, _message(question, pictures)], params))
    else:
        engine.format_chat([*opening, _message("", pictures)])  # refuses a model that cannot chat, or see
        _converse(engine, opening, params, pictures)


def _converse(engine: Engine, opening: list[Message], params: SamplingParams, pictures: list[Path]) -> None:
    """Answers each line that is typed. `pictures` go with the first."""
    with suppress(ImportError):
        import_module("readline")  # gives `input` line editing and history
    _note(f"{engine.model_id}: /clear starts afresh, Ctrl-C stops a reply, and Ctrl-D leaves.")
    history = opening
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            history = opening
        elif line:
            line, dropped = _take_paths(line) if "vision" in engine.info.capabilities else (line, [])
            asked, pictures = [*history, _message(line, pictures + dropped)], []
            try:
                request = engine.prepare_chat(asked, params)
            except ContextLengthError:
                _note(f"The context holds only {engine.context_length:,} tokens. /clear starts afresh.")
            except PictureError as error:
                _note(str(error))
            else:
                history = [*asked, {"role": "assistant", "content": _show_reply(engine, request)}]


def _message(text: str, pictures: list[Path]) -> Message:
    parts = [{"type": "image", "image": path, "place": str(path)} for path in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _take_paths(line: str) -> tuple[str, list[Path]]:
    """The line without the paths of pictures, which a terminal types when a file is dropped on it."""
    paths = []

    def take(match: re.Match[str]) -> str:
        path = Path(os.path.expanduser(match[1] or match[2] or re.sub(r"\\(.)", r"\1", match[3])))
        if not os.path.isfile(path):
            return match[0]
        paths.append(path)
        return ""

    return _PICTURE_PATH.sub(take, line).strip(), paths


def _read_line() -> str | None:
    try:
        return input("\n> ").strip()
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
