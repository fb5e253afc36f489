"""One model of the store: a folder that holds its record, and a prepared folder for each precision."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from cism_core.api.options import DEFAULT_PRECISION, PRECISIONS, Precision
from cism_core.files import cache_folder, short_digest
from cism_core.sources.checkpoint import Origin, have_changed
from cism_core.sources.folder import PACKED_FILE
from cism_core.sources.hub import cached_folder

VERSION = 1
ENTRY_FILE = "model.json"


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """What the store knows of a model. Only `index` writes it."""

    version: int = VERSION
    key: str  # the name of its folder
    name: str  # what the library calls it
    model_id: str
    source: str | None  # the id or the folder's path; None if an early release did not record it
    revision: str | None = None
    named: bool = False  # by `--name`. It then stays as it is, even if its source is a folder that changes.
    origin: Origin = Origin()
    chosen: tuple[Precision, ...] = ()  # those that the user has prepared or loaded it at
    released_files: dict[str, Precision] = {}  # in the cache, which an earlier release packed for it
    created: int = 0

    @property
    def folder(self) -> Path:
        """Where it is kept."""
        return store_folder() / self.key

    @property
    def precision(self) -> Precision:
        """The one at which the library runs it."""
        return self.chosen[0] if self.chosen and DEFAULT_PRECISION not in self.chosen else DEFAULT_PRECISION

    @property
    def from_hub(self) -> bool:
        """Whether its source is a Hugging Face id."""
        return self.source is not None and not os.path.isabs(self.source)

    def copy_path(self, precision: Precision) -> Path:
        """Where the prepared folder is, or will be, that is made from its present origin."""
        return self.folder / f"{precision}.{self.origin.digest}"

    def copies(self) -> dict[Precision, Path]:
        """Its prepared folders: for each precision that of its present origin, or else an outdated one."""
        found = {}
        with suppress(OSError):
            names = os.listdir(self.folder)
            for precision in PRECISIONS:
                if paths := [self.folder / name for name in names if name.startswith(f"{precision}.")]:
                    found[precision] = max(paths, key=lambda path: path == self.copy_path(precision))
        return found

    def is_current(self, precision: Precision) -> bool:
        """Whether it has a copy at that precision which is of its commit, or of its folder as that is now."""
        unchanged = self.named or not have_changed(self.origin.stamps)
        return unchanged and self.copy_path(precision).is_dir()

    def has_source(self) -> bool:
        """Whether the weights that it was made from seem to be still on this machine."""
        stamps, commits = self.origin.stamps, self.origin.commits
        weights = [
            path for path in stamps if stamps[path] and path.endswith((".safetensors", ".gguf", PACKED_FILE))
        ]
        return (
            (bool(commits) if self.from_hub else os.path.exists(self.source or ""))
            and all(map(os.path.exists, weights))
            and all(cached_folder(name.partition("@")[0], commit) for name, commit in commits.items())
        )


def store_folder() -> Path:
    """Where the entries are."""
    return cache_folder() / "models"


def entry_key(model_id: str, identity: str) -> str:
    """The name of an entry's folder. For a model's folder, it is how an earlier release's files begin too."""
    readable = re.sub(r"[^\w.-]+", "--", model_id, flags=re.ASCII)[-80:]
    return f"{readable}-{short_digest(identity)}"


def entry_for(source: str, revision: str | None = None) -> Entry:
    """The entry that a folder or a Hugging Face id would have, if it were new."""
    model_id = Path(source).name if os.path.isabs(source) else source
    key = entry_key(model_id, f"{source}@{revision}" if revision else source)
    return Entry(key=key, name=model_id, model_id=model_id, source=source, revision=revision)


def read_entry(folder: Path) -> Entry | None:
    """The entry in a folder of the store, unless it has none that can be read."""
    # Not msgspec's JSON, which cannot hold a path that is not UTF-8.
    with suppress(OSError, ValueError, RecursionError):
        entry = msgspec.convert(json.loads((folder / ENTRY_FILE).read_bytes()), Entry)
        return msgspec.structs.replace(entry, key=folder.name)
    return None
