"""Options that belong to one command. Like the server's, each can also be set as `CISM_<NAME>`."""

import argparse
import os
from collections.abc import Callable


def _from_environment(flag: str) -> str | None:
    return os.environ.get("CISM_" + flag.removeprefix("--").replace("-", "_").upper()) or None


def add_option(
    parser: argparse.ArgumentParser, flag: str, kind: Callable[[str], object], metavar: str, text: str
) -> None:
    parser.add_argument(flag, type=kind, metavar=metavar, help=text, default=_from_environment(flag))


def add_switch(parser: argparse.ArgumentParser, flag: str, text: str) -> None:
    on = (_from_environment(flag) or "").lower() in ("1", "true", "yes", "on")
    parser.add_argument(flag, action="store_true", help=text, default=on)


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part]
