"""`cism create`: a name for a model with its own system prompt and sampling defaults."""

import argparse
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from cism_core import ParameterError, SamplingParams, SettingError
from cism_core.files import absolute_path
from cism_core.sources.adapter_config import read_adapter_config
from cism_core.sources.folder import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from cism_core.store.index import entries
from cism_core.store.names import matching_names
from cism_core.store.opening import locate
from cism_core.store.preparing import prepare_model
from cism_core.store.presets import Preset, check_name, find_preset, save_preset
from cism_server.commands.modelfile import Modelfile, read_modelfile
from cism_server.commands.progress import shown_progress
from cism_server.settings import Settings

_KINDS: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), float),
    **dict.fromkeys(("top_k", "seed", "max_tokens", "min_tokens", "thinking_token_budget", "spec_k"), int),
}
_OLLAMAS_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
# Ollama's settings of the engine, which a name shares with its base, and samplers that CISM lacks.
_SKIPPED = {
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "repeat_last_n", "penalize_newline", "tfs_z", "typical_p"),
    *("mirostat", "mirostat_eta", "mirostat_tau"),
}


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Prepares the base if the store lacks it, and saves the name. Flags come before the Modelfile."""
    name = arguments.name.removesuffix(":latest")
    check_name(name)
    if not find_preset(name) and matching_names(name, [entry.name for entry in entries().values()]):
        raise SettingError(f"{name} is the name of a prepared model; choose another.")
    path = absolute_path(arguments.file or "Modelfile")
    if not arguments.file and not arguments.base and not path.exists():
        raise SettingError("Give --from MODEL, or -f with a Modelfile.")
    file = read_modelfile(path) if arguments.file or not arguments.base else Modelfile()
    base = arguments.base or _beside(path, file.base)
    if not base:
        raise SettingError(f"{path.name} has no FROM line; add one, or give --from.")
    flags = [(key, value) for key, _, value in (each.partition("=") for each in arguments.set)]
    parent = find_preset(base) or Preset(name=name, base=base)
    sampling = parent.sampling | _sampling(file.parameters) | _sampling(flags)
    sampling = {key: value for key, value in sampling.items() if value is not None}
    try:
        SamplingParams(**sampling)
    except ParameterError as error:
        raise SettingError(str(error)) from None
    source = _adapter(Path(_beside(path, file.adapter)), parent.base) if file.adapter else parent.base
    system = next(text for text in (arguments.system, file.system, parent.system) if text is not None)
    preset = Preset(
        name=name,
        base=_stored(source, Settings.of(values)),
        system=system.encode(errors="surrogateescape").decode(errors="replace"),
        messages=tuple(file.messages) or parent.messages,
        sampling=sampling,
        created=int(time.time()),
    )
    save_preset(preset)
    print(f"Created {name}, from {preset.base}")


def _beside(modelfile: Path, name: str) -> str:
    """A path in a Modelfile is relative to that. Anything else is a model's name."""
    path = absolute_path(modelfile.parent / os.path.expanduser(name.replace("\\", "/")))
    return str(path) if name and os.path.exists(path) else name


def _sampling(parameters: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """The fields of `SamplingParams`. None takes away an inherited one."""
    found: dict[str, Any] = {}
    for given, value in parameters:
        key = _OLLAMAS_NAMES.get(given, given)
        if key == "stop":
            found.setdefault("stop", []).append(
                value.encode(errors="surrogateescape").decode(errors="replace")
            )
        elif key in _KINDS:
            try:
                number: float = msgspec.convert(float(value.partition("#")[0]), _KINDS[key], strict=False)
            except ValueError:
                kind = "a whole number" if _KINDS[key] is int else "a number, such as 0.7"
                raise SettingError(f"{given} must be {kind}, and not {value!r}.") from None
            found[key] = None if key == "max_tokens" and number < 0 else number
        elif key in _SKIPPED:
            why = "the context is its base's; see --context-length" if key == "num_ctx" else "CISM lacks it"
            print(f"{given} is skipped: {why}.", file=sys.stderr)
        else:
            raise SettingError(f"There is no parameter {given!r}; choose from stop, {', '.join(_KINDS)}.")
    return found


def _adapter(path: Path, base: str) -> str:
    """The folder of an adapter, which is a model of its own here. It names its base, and FROM must agree."""
    folder = path.parent if path.name == ADAPTER_WEIGHTS_FILE else path
    if not (folder / ADAPTER_CONFIG_FILE).is_file():
        raise SettingError(
            f"ADAPTER must be a folder with {ADAPTER_CONFIG_FILE}, as PEFT saves it; {path} is not."
        )
    trained_on = read_adapter_config(folder).base_model_name_or_path or ""
    beside = folder / trained_on
    if locate(str(beside) if trained_on and beside.exists() else trained_on).source != locate(base).source:
        raise SettingError(
            f"The adapter was trained on {trained_on!r}; name that after FROM, in place of {base}."
        )
    return str(absolute_path(folder))


def _stored(source: str, settings: Settings) -> str:
    """The store's name for a model, which is prepared if it has no copy. A prepared one does not move."""
    if not os.path.exists(source) and "/" not in source:
        source = source.removesuffix(":latest")
    entry = locate(source)
    if entry.key in entries() and not settings.load_options.precision:
        return entry.name
    with shown_progress() as progress:
        return prepare_model(source, settings.load_options, progress).name
