"""`cism prepare`: download, quantise and cache a model ahead of time."""

import argparse
import time

from cism_core import SettingError
from cism_server.commands.flags import REAL_LOAD_OPTIONS, add_flags, read_flags
from cism_server.commands.progress import load_showing_progress
from cism_server.serving.recipe import Recipe
from cism_server.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags."""
    add_flags(parser, REAL_LOAD_OPTIONS)


def run(arguments: argparse.Namespace) -> int:
    """Loads the model once, which fills the caches."""
    start = time.monotonic()
    settings = Settings.of(read_flags(arguments, REAL_LOAD_OPTIONS))
    with load_showing_progress(Recipe.of(arguments.model, settings)) as engine:
        info, cache = engine.info, engine.model.cache_path
    if cache is None and info.precision != "fp32":  # which is read straight from the checkpoint
        raise SettingError("the packed weights could not be saved; set CISM_CACHE_DIR to a writable folder")
    seconds, place = time.monotonic() - start, f", cached as {cache}" if cache else ""
    print(f"Prepared {info.model_id} at {info.precision} in {seconds:.1f} s: {info.weight_mb:,.0f} MB{place}")
    return 0
