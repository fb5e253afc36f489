"""`cism rm`: remove a model from the store, with its saved prompts."""

import argparse
import os
from typing import Any

from cism_core import remove_model
from cism_core.sources.hub import is_hub_id
from cism_core.store.presets import find_preset, list_presets, remove_preset
from cism_server.commands.flags import serve_options
from cism_server.commands.listing import megabytes

OPTIONS = serve_options("prompt_cache_dir")


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Removes the model and its saved prompts, and says what is left."""
    if preset := find_preset(arguments.model):
        remove_preset(preset)
        print(f"Removed the name {preset.name}. Its base, {preset.base}, stays.")
        return
    removal = remove_model(arguments.model, values.values())
    for model in removal.packed:
        print(f"Removed {model.name} at {model.precision}: {megabytes(model.disk_bytes)}")
    if removal.prompt_bytes:
        print(f"Removed its saved prompts: {megabytes(removal.prompt_bytes)}")
    if names := [it.name for it in list_presets() if it.base in {model.name for model in removal.packed}]:
        print(f"These names stay, and need it: {', '.join(names)}")
    source = removal.source or ""
    repository = source.partition(":")[0]
    if os.path.isabs(source) and os.path.exists(source):
        print(f"The {'folder' if os.path.isdir(source) else 'file'} {source} is yours, and stays.")
    elif is_hub_id(source) and {model.state for model in removal.packed} != {"missing"}:
        print(
            "The download stays, since other programs may use it. "
            f"To remove it: hf cache rm model/{repository}"
        )
