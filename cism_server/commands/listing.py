"""`cism list`: the prepared models."""

import argparse

import msgspec

from cism_core import PreparedModel, list_prepared

_MB = 2**20
_NOTES = {
    "ready": "",
    "outdated": "a later commit is downloaded",
    "missing": "the original is gone",
    "unknown": "from an unknown folder",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags."""
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(arguments: argparse.Namespace) -> int:
    """Prints a line for each packed file."""
    models = list_prepared()
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(models)).decode())
    elif not models:
        print("No model is prepared. Try: cism prepare ibm-granite/granite-4.0-350m")
    else:
        rows = [("MODEL", "PRECISION", "SIZE", ""), *map(_row, models)]
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        for name, precision, size, notes in rows:
            print(f"{name:{widths[0]}}  {precision:{widths[1]}}  {size:>{widths[2]}}  {notes}".rstrip())
    return 0


def megabytes(size: int) -> str:
    """A size on disk, for people."""
    return f"{size / _MB:,.1f} MB"


def _row(model: PreparedModel) -> tuple[str, str, str, str]:
    notes = (
        model.revision and f"revision {model.revision}",
        None if model.from_hub else model.source or model.path,
        _NOTES[model.state],
    )
    return model.name, model.precision, megabytes(model.disk_bytes), "; ".join(filter(None, notes))
