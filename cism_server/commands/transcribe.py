"""`cism transcribe`: what recordings say, as text, JSON or subtitles."""

import argparse
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec

from cism_core import AudioError, Engine, SettingError
from cism_core.api.options import Option
from cism_core.api.transcripts import Transcript
from cism_core.store.presets import find_preset
from cism_server.commands.flags import REAL_LOAD_OPTIONS
from cism_server.commands.progress import load_showing_progress, shown_progress
from cism_server.models.load_spec import LoadSpec
from cism_server.requests.transcripts import TranscriptFormat, written
from cism_server.settings import Settings, declared_options, fields_of

_SUFFIXES = {"text": ".txt", "verbose_json": ".json"}


class TranscribeOptions(msgspec.Struct, frozen=True):
    """The options that only `cism transcribe` has."""

    format: Annotated[TranscriptFormat, Option("command", "NAME", "text, srt, vtt, json or verbose_json")] = (
        "text"
    )
    language: Annotated[str | None, Option("command", "CODE", "such as en (default: detected)")] = None
    translate: Annotated[bool, Option("command", "", "write it in English")] = False
    prompt: Annotated[str, Option("command", "TEXT", "names and terms, as they are to be spelt")] = ""
    output_dir: Annotated[
        str | None, Option("command", "FOLDER", "write a file here for each, and print nothing")
    ] = None


OPTIONS = declared_options(TranscribeOptions()) | REAL_LOAD_OPTIONS


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Transcribes each file. One that cannot be read is reported, and the others are still done."""
    options = TranscribeOptions(**fields_of(TranscribeOptions, values))
    paths = list(map(Path, arguments.files))
    if missing := [path for path in paths if not path.exists()]:
        raise SettingError(f"There is no recording at {missing[0]}.")
    targets = _targets(paths, options)
    preset, failed = find_preset(arguments.model), 0
    engine = load_showing_progress(
        LoadSpec.of(preset.base if preset else arguments.model, Settings.of(values))
    )
    for path, target in zip(paths, targets, strict=True):
        try:
            transcript = _transcribe(engine, path, options)
        except AudioError as error:
            print(f"{path}: {error}", file=sys.stderr)
            failed += 1
            continue
        data = written(transcript, options.format, translated=options.translate, words=True)
        data += b"\n" * options.format.endswith("json")
        try:
            target.write_bytes(data) if target else print(data.decode(), end="", flush=True)
        except OSError as error:
            raise SettingError(f"Cannot write {target or 'the output'}: {error.strerror}.") from None
    if failed:
        raise SettingError(f"{failed} of {len(paths)} recordings could not be read.")


def _targets(paths: list[Path], options: TranscribeOptions) -> list[Path | None]:
    """Where each transcript goes. None is standard output."""
    if options.output_dir is None:
        if len(paths) > 1 and options.format in ("srt", "vtt"):
            raise SettingError("Subtitles of several recordings need --output-dir.")
        return [None] * len(paths)
    folder = Path(options.output_dir).expanduser()
    suffix = _SUFFIXES.get(options.format, f".{options.format}")
    targets = [folder / (path.stem + suffix) for path in paths]
    if taken := [it for number, it in enumerate(targets) if it.exists() or it in targets[:number]]:
        raise SettingError(f"{taken[0]} would be overwritten; remove it, or choose another --output-dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"Cannot write {folder}: {error.strerror}.") from None
    return list(targets)


def _transcribe(engine: Engine, path: Path, options: TranscribeOptions) -> Transcript:
    words = options.format == "verbose_json"
    transcription = engine.prepare_transcribe(
        path, options.language, translate=options.translate, prompt=options.prompt, word_timestamps=words
    )
    with shown_progress() as progress:
        while not transcription.done:
            transcription.advance()
            engine.complete([transcription.request] if transcription.request else [])
            progress(path.name, transcription.progress)
    return transcription.transcript
