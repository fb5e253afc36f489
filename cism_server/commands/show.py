"""`cism show`: what a model is, and what its name adds."""

import argparse
import json
from typing import Any

from cism_core import find_prepared, open_checkpoint
from cism_core.engine.parts import capabilities_of
from cism_core.store.presets import find_preset


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Describes a model that is on this machine. It downloads nothing."""
    preset = find_preset(arguments.model)
    name = preset.base if preset else arguments.model
    checkpoint = open_checkpoint(name, local_files_only=True)
    model = checkpoint.architecture
    rows: dict[str, object] = {
        "from" if preset else "model": checkpoint.model_id,
        "architecture": model.model_type,
        "parameters": f"{model.parameters / 1e6:,.1f}M",
        "context length": f"{model.max_context:,}",
        "embedding length": f"{model.hidden_size:,}",
        "prepared at": ", ".join(each.precision for each in find_prepared(name)) or "-",
        "capabilities": ", ".join(capabilities_of(checkpoint)),
    }
    sampling = checkpoint.text.sampling_defaults | (preset.sampling if preset else {})
    lines = [*rows.items(), *((key, json.dumps(value)) for key, value in sampling.items())]
    if preset:
        lines += [("system", preset.system)] * bool(preset.system)
        lines += [(turn.role, turn.content) for turn in preset.messages]
    for key, value in lines:
        print(f"{key:20}{value}".replace("\n", "\n" + " " * 20))
