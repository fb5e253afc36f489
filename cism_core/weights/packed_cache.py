"""Packed weights on disk, so that quantising and calibrating happen once.

A file is one line of JSON (`Header`), then the bytes of `Weights.memory`. Anything unexpected in it, or any
failure to read or write it, only means that the weights are packed again.
"""

import fcntl
import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from cism_core.loading.checkpoint import Checkpoint
from cism_core.weights.packed import Weights

# Raise this whenever the same checkpoint would pack to other bytes: layout, quantiser or calibration.
VERSION = 1

_MAX_HEADER = 1 << 20
_log = logging.getLogger("cism")


class Header(msgspec.Struct, frozen=True):
    """The first line of a packed file."""

    version: int
    key: str  # a hash of the checkpoint's identity and every tensor's format
    checksum: str


def cache_folder() -> Path:
    """Where CISM keeps what it can make again."""
    if chosen := os.environ.get("CISM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cism")


class PackedFile:
    """The file that holds, or will hold, a checkpoint's weights at one precision."""

    def __init__(self, checkpoint: Checkpoint, precision: str, weights: Weights) -> None:
        self._weights = weights
        self._key = _key(checkpoint, weights)
        # Named for the folder and not its contents, so that an edited model replaces its stale file.
        name = re.sub(r"[^\w.-]+", "--", checkpoint.model_id, flags=re.ASCII)[-80:]
        source = _digest(repr(str(checkpoint.folder)))[:12]
        self.path = cache_folder() / f"{name}-{source}-{precision}.weights"

    def load(self, threads: int) -> str | None:
        """Fills the weights and gives their checksum; or gives None, and leaves them zeroed."""
        try:
            with self.path.open("rb") as file:
                header = msgspec.json.decode(file.readline(_MAX_HEADER), type=Header)
                if (header.version, header.key) != (VERSION, self._key):
                    return None
                whole = file.readinto(self._weights.memory.data) == self._weights.memory.size
            if whole and self._weights.checksum(threads) == header.checksum:
                return header.checksum
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, RecursionError):
            pass
        _log.warning("The packed weights in %s are damaged or unreadable; packing them again.", self.path)
        self._weights.memory.fill(0)
        return None

    def save(self, checksum: str) -> bool:
        """Writes beside the file and then renames, so that a reader sees all of it or none."""
        partial = self.path.with_suffix(".partial")  # one name, so a killed writer's leavings get reused
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if not (partial.exists() and os.path.samestat(partial.stat(), os.fstat(file.fileno()))):
                    return self.path.exists()  # another process held the lock, and has done the job
                try:
                    file.truncate(0)
                    file.write(msgspec.json.encode(Header(VERSION, self._key, checksum)) + b"\n")
                    file.write(self._weights.memory.data)
                    file.flush()
                    partial.replace(self.path)
                except OSError:
                    with suppress(OSError):
                        partial.unlink()
                    raise
        except OSError as error:
            _log.warning("Cannot cache the packed weights in %s: %s.", self.path.parent, error.strerror)
            return False
        return True


def _key(checkpoint: Checkpoint, weights: Weights) -> str:
    """The text that is hashed is part of the format: released files are found by it, so it never changes."""
    places = ", ".join(
        f"Slot(name={place.name!r}, source={place.source.name!r}, shape={place.source.shape!r}, "
        f"format={place.format!r})"
        for place in weights.plan
    )
    return _digest(f"({checkpoint.identity!r}, [{places}], {weights.memory.size})")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
