"""`cism prepare`: download and quantise a model ahead of time, into the store or a folder of its own."""

import argparse
import time
from typing import Annotated, Any

import msgspec

from cism_core import SettingError
from cism_core.api.options import Option
from cism_core.store.catalog import disk_bytes
from cism_core.store.preparing import prepare_model
from cism_core.store.presets import find_preset
from cism_server.commands.listing import megabytes
from cism_server.commands.progress import shown_progress
from cism_server.settings import Settings, fields_of


class PrepareOptions(msgspec.Struct, frozen=True):
    """The options that only `cism prepare` has."""

    name: Annotated[
        str | None, Option("command", "NAME", "keep it in the store under this name, as it is now")
    ] = None
    force: Annotated[bool, Option("command", "", "replace another model at --name or --output")] = False


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Packs the model, and says where it is."""
    start = time.monotonic()
    options = Settings.of(values).load_options
    if arguments.output is not None and (arguments.act_precision or arguments.kv_precision):
        raise SettingError("a folder keeps no --act-precision or --kv-precision; give them to `cism serve`")
    if taken := find_preset(values.get("name")):
        raise SettingError(f"{taken.name} is a name from `cism create`; remove it first, with `cism rm`")
    with shown_progress() as progress:
        name, precision, folder = prepare_model(
            arguments.model, options, progress, output=arguments.output, **fields_of(PrepareOptions, values)
        )
    seconds = time.monotonic() - start
    print(f"Prepared {name} at {precision} in {seconds:.1f} s: {megabytes(disk_bytes(folder))} in {folder}")
