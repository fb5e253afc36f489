"""`cism list`: the models in the store."""

import argparse
import json
from typing import Any

import msgspec

from cism_core import PreparedModel, list_prepared
from cism_core.api.options import EngineInfo
from cism_core.store.presets import list_presets

_MB = 2**20
_METRICS = {"kl": "KL", "cosine": "1 - cosine", "score": "score"}
_NOTES = {
    "ready": "",
    "outdated": "its next load packs it again",
    "missing": "the original is gone",
    "unknown": "from an unknown folder",
}


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Prints a line for each model at each of its precisions."""
    models = list_prepared()
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(models), indent=2))
    elif not models:
        print("No model is prepared. Try: cism prepare ibm-granite/granite-4.0-350m")
    else:
        rows = [("MODEL", "PRECISION", "SIZE", "DOWNLOAD", "DIVERGENCE", ""), *map(_row, models)]
        widths = [max(len(row[column]) for row in rows) for column in range(5)]
        for name, precision, size, download, error, notes in rows:
            sizes = f"{size:>{widths[2]}}  {download:>{widths[3]}}"
            print(
                f"{name:{widths[0]}}  {precision:{widths[1]}}  {sizes}  {error:{widths[4]}}  {notes}".rstrip()
            )
        for preset in list_presets():
            print(f"{preset.name:{widths[0]}}  from {preset.base}")
        if any(model.download_bytes for model in models):
            print(
                "\nDOWNLOAD is what `hf cache rm model/ID` would free. A model runs without it, unless noted."
            )


def megabytes(size: int) -> str:
    """A size on disk, for people."""
    return f"{size / _MB:,.1f} MB"


def divergence_text(model: PreparedModel | EngineInfo) -> str | None:
    """How far a model is from fp32, and by which metric, if that was measured."""
    metric = model.divergence_metric
    return metric and f"{model.divergence:.2g} ({_METRICS[metric]})"


def _row(model: PreparedModel) -> tuple[str, ...]:
    notes = (
        model.revision and f"revision {model.revision}",
        None if model.source == model.name else model.source or model.path,
        "needs its original" if model.needs_source and model.state == "ready" else _NOTES[model.state],
    )
    download = megabytes(model.download_bytes) if model.download_bytes else "-"
    size, error = megabytes(model.disk_bytes), divergence_text(model) or "-"
    return model.name, model.precision, size, download, error, "; ".join(filter(None, notes))
