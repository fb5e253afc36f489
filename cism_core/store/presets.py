"""Named models, as `cism create` makes them: another model, with a system prompt and sampling defaults."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from cism_core.api.errors import SettingError
from cism_core.files import cache_folder, short_digest

VERSION = 1
_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:[\w.-]+)?", re.ASCII)
_MAX_NAME = 128

Role = Literal["system", "user", "assistant"]


class Turn(msgspec.Struct, frozen=True):
    """A message that comes before every conversation."""

    role: Role
    content: str


class Preset(msgspec.Struct, frozen=True, kw_only=True):
    """A name, and what it adds to the requests of its base. It has no weights or engine of its own."""

    version: int = VERSION
    name: str
    base: str  # as the store names it
    system: str = ""
    messages: tuple[Turn, ...] = ()
    sampling: dict[str, Any] = {}  # fields of `SamplingParams`
    created: int = 0

    def opened(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A conversation as the base gets it. One that starts with a system prompt keeps that."""
        has_own = bool(messages) and messages[0]["role"] in ("system", "developer")
        system = messages[:1] if has_own else [{"role": "system", "content": self.system}] * bool(self.system)
        return [*system, *msgspec.to_builtins(self.messages), *messages[has_own:]]


def check_name(name: str) -> None:
    """Raises `SettingError` unless a model may be given this name."""
    if not _NAME.fullmatch(name) or len(name) > _MAX_NAME:
        raise SettingError(f"{name!r} cannot be a name: write NAME, NAME:TAG or OWNER/NAME, in ASCII.")


def find_preset(name: str | None) -> Preset | None:
    """The one of that name, in any case, with Ollama's `:latest` or without."""
    return _read(_path(name)) if name and len(name) <= 2 * _MAX_NAME else None


def list_presets() -> list[Preset]:
    """All of them, by name."""
    return sorted(filter(None, map(_read, _folder().glob("*.json"))), key=lambda preset: preset.name.lower())


def save_preset(preset: Preset) -> None:
    """Writes it whole or not at all, in place of any of its name."""
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_folder()) as scratch, open(Path(scratch, "new"), "wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(preset)))
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, _path(preset.name))
    except OSError as error:
        raise SettingError(f"Cannot write {_folder()}: {error.strerror}.") from None


def remove_preset(preset: Preset) -> None:
    """Removes the name. Its base stays."""
    try:
        _path(preset.name).unlink(missing_ok=True)
    except OSError as error:
        raise SettingError(f"Cannot remove {error.filename}: {error.strerror}.") from None


def _folder() -> Path:
    return cache_folder() / "names"


def _path(name: str) -> Path:
    return _folder() / f"{short_digest(name.lower().removesuffix(':latest'))}.json"


def _read(path: Path) -> Preset | None:
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Preset)
    return None
