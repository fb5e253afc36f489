"""Every option of `cism serve`, declared once for the command line, the environment and `create_app`."""

import argparse
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from aiohttp import web
from msgspec import Meta

from cism_core import SettingError

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Timeout = Annotated[float, Meta(gt=0, le=1e9)]
Threads = Annotated[int, Meta(ge=1, le=256)]
SpecK = Annotated[int, Meta(ge=0, le=16)]
Precision = Literal["fp32", "int8", "hybrid-int4", "hybrid-fp4"]
ActPrecision = Literal["int8", "fp32"]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    api_key: str = ""
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    sse_keepalive: Seconds = 15
    client_timeout: Timeout = 30
    shutdown_grace: Seconds = 25

    precision: Precision = "int8"
    act_precision: ActPrecision | None = None
    revision: str | None = None
    served_name: tuple[str, ...] = ()
    context_length: Count | None = None
    chat_template: str | None = None
    local_files_only: bool = False
    model_dir: str | None = None
    random_weights: bool = False

    threads: Threads | None = None
    kernel: str = "auto"
    kv_cache_mb: Annotated[float, Meta(gt=0, le=2**30)] | None = None
    lock_pages: bool = False
    keep_warm: Seconds = 0

    queue_size: Count = 256
    queue_timeout: Timeout = 300
    max_batch: Count | None = None
    max_batch_tokens: Count | None = None
    prefill_chunk_tokens: Count | None = None
    max_wait: Timeout | None = None
    no_prefix_cache: bool = False
    spec_k: SpecK | None = None

    server_tools: tuple[Literal["calc"], ...] = ()


SETTINGS = web.AppKey("settings", Settings)

# For each option, what its value is called (nothing, for a switch) and its help.
_HELP = {
    "network": {
        "host": ("ADDRESS", "address to listen on"),
        "port": ("PORT", "port to listen on; 0 takes a free one"),
        "api_key": ("KEY", "require this bearer token; CISM_API_KEY keeps it out of `ps`"),
        "allow_origin": ("ORIGIN", "let pages from this origin call the server; * allows all"),
        "allow_host": ("NAME", "accept this Host header on a loopback bind; * allows all"),
        "sse_keepalive": ("SECONDS", "send a comment on a stream that has been quiet this long; 0 is off"),
        "client_timeout": ("SECONDS", "drop a client that takes this long to send or to read"),
        "shutdown_grace": ("SECONDS", "time that open requests get after SIGTERM or Ctrl-C"),
    },
    "model": {
        "precision": ("NAME", f"of the weights: {', '.join(get_args(Precision))}"),
        "act_precision": ("NAME", "of the activations: int8 (the default for quantised weights) or fp32"),
        "revision": ("REVISION", "branch, tag or commit on Hugging Face"),
        "served_name": ("NAME", "what clients call the model; give one for each MODEL"),
        "context_length": ("TOKENS", "limit on prompt plus output (default: the model's own)"),
        "chat_template": ("FILE", "Jinja template to use in place of the model's"),
        "local_files_only": ("", "never download"),
        "model_dir": ("FOLDER", "folder whose models may be loaded over HTTP"),
        "random_weights": ("", "build the model from its config and tokenizer alone, to size a machine"),
    },
    "machine": {
        "threads": ("N", "compute threads (default: the physical cores that this process may use)"),
        "kernel": ("NAME", "instruction set: auto, portable, avx2 and others that `cism info` lists"),
        "kv_cache_mb": ("MB", "KV cache of each model (default: a quarter of free memory, at most 4096)"),
        "lock_pages": ("", "keep the weights from being paged out"),
        "keep_warm": ("SECONDS", "read the weights this often while idle; 0 is off"),
    },
    "scheduling": {
        "queue_size": ("N", "open requests, running ones included, beyond which the answer is 429"),
        "queue_timeout": ("SECONDS", "wait for a first step after which the answer is 503"),
        "max_batch": ("N", "sequences that run at once (default: 32)"),
        "max_batch_tokens": ("TOKENS", "tokens in a step (default: 1024)"),
        "prefill_chunk_tokens": ("TOKENS", "most tokens of one prompt in a step (default: 512)"),
        "max_wait": ("SECONDS", "wait after which a request rises in priority (default: 30)"),
        "no_prefix_cache": ("", "compute every prompt afresh"),
        "spec_k": ("N", "most draft tokens a step; 0 is off (default: draft while it pays)"),
    },
    "tools": {"server_tools": ("NAME", "tool that the server runs itself when a request declares it: calc")},
}
_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def make_settings(options: Mapping[str, object]) -> Settings:
    """Check options that come as values or as text. `None` means unset."""
    if unknown := options.keys() - _FIELDS.keys():
        raise SettingError(f"unknown option: {', '.join(sorted(unknown))}")
    return Settings(**{name: _convert(name, value) for name, value in options.items() if value is not None})


def add_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """Give a command the named options, or all of them."""
    for title, options in _HELP.items():
        group = parser.add_argument_group(f"{title} options")
        for name, (value, text) in options.items():
            if names and name not in names:
                continue
            default = _FIELDS[name].default
            text += f" (default: {default})" if default else ""
            if value:
                group.add_argument(
                    _flag(name), metavar=value, help=text, action="append" if _is_list(name) else "store"
                )
            else:
                group.add_argument(_flag(name), help=text, action="store_true", default=None)


def read_settings(arguments: argparse.Namespace) -> Settings:
    """A command's options: each from its flag, or else from `CISM_<NAME>`."""
    return make_settings(
        {
            name: (os.environ.get(_variable(name)) or None) if value is None else value
            for name, value in vars(arguments).items()
            if name in _FIELDS
        }
    )


def _convert(name: str, value: object) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if _is_list(name):
        entries = value if isinstance(value, list | tuple | set) else [value]
        value = [part.strip() for entry in entries for part in str(entry).split(",") if part.strip()]
    elif _FIELDS[name].type is bool and isinstance(value, str):
        value = _SWITCHES.get(value.lower(), value)
    try:
        return msgspec.convert(value, _FIELDS[name].type, strict=False)
    except msgspec.ValidationError as error:
        meaning = next(options[name][1] for options in _HELP.values() if name in options)
        reason = str(error).partition(" - at `")[0].replace(" | null", "")
        raise SettingError(f"invalid {_flag(name)} or {_variable(name)} ({meaning}): {reason}") from None


def _is_list(name: str) -> bool:
    return get_origin(_FIELDS[name].type) is tuple


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return "CISM_" + name.upper()
