"""Declared options on the command line, and in the environment."""

import argparse
import math
import os
from collections.abc import Mapping
from typing import Any

from cism_core import LoadOptions
from cism_server.settings import SERVE_OPTIONS, DeclaredOption, check_options, declared_options

MODEL_HELP = "a Hugging Face id, such as ibm-granite/granite-4.0-350m, a local folder, or a GGUF file"
LOAD_OPTIONS = declared_options(LoadOptions())
REAL_LOAD_OPTIONS = {
    keyword: option for keyword, option in LOAD_OPTIONS.items() if keyword != "random_weights"
}

_GROUPS = ("command", "network", "model", "machine", "scheduling", "other")


def serve_options(*keywords: str) -> dict[str, DeclaredOption]:
    """The named options of `cism serve`, for another command to take too."""
    return {keyword: SERVE_OPTIONS[keyword] for keyword in keywords}


def add_flags(parser: argparse.ArgumentParser, options: Mapping[str, DeclaredOption]) -> None:
    """Gives a command a flag for each option."""
    groups = {title: parser.add_argument_group(f"{title} options") for title in _GROUPS}
    for option in options.values():
        about = option.about
        if not about.value_name:
            groups[about.group].add_argument(option.flag, help=about.help, action="store_true", default=None)
            continue
        default = f" (default: {option.default})" if option.default and option.default != math.inf else ""
        groups[about.group].add_argument(
            option.flag,
            metavar=about.value_name,
            help=about.help + default,
            action="append" if option.is_list else "store",
        )


def read_flags(arguments: argparse.Namespace, options: Mapping[str, DeclaredOption]) -> dict[str, Any]:
    """The checked values of the options that are set: each by its flag, or else by `CISM_<NAME>`."""
    flags = vars(arguments)
    given = {
        keyword: (os.environ.get(option.variable) or None) if flags[keyword] is None else flags[keyword]
        for keyword, option in options.items()
    }
    return check_options(options, given)
