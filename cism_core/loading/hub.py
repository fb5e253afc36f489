"""Finds a Hugging Face model in the local cache, or downloads the files that it needs."""

import re
from collections.abc import Callable
from pathlib import Path

from cism_core.api.errors import ModelError
from cism_core.api.options import Progress
from cism_core.loading.folder import REQUIRED_FILES
from cism_core.loading.safetensors import weight_files

_REPOSITORY_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def find_snapshot(
    repository: str,
    revision: str | None,
    *,
    weights: bool,
    local_files_only: bool,
    check: Callable[[Path], object],
    progress: Progress | None,
) -> Path:
    """The folder that holds the model. `check` may refuse it before its weights are downloaded."""
    # This module is light. The rest of the library takes longer to import than a warm start may.
    from huggingface_hub import constants

    if not _REPOSITORY_ID.fullmatch(repository):
        raise ModelError("there is no such folder, and it is not a Hugging Face id like owner/name")
    revision = revision or "main"
    if not revision.isprintable() or revision.startswith("/") or ".." in revision:
        raise ModelError(f"{revision!r} is not a revision; give a branch, a tag or a commit")

    cache = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    reference = cache / "refs" / revision
    folder = cache / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    needed = [*REQUIRED_FILES, *(weight_files(folder) if weights else ())]
    if all((folder / name).is_file() for name in needed):
        return folder
    if local_files_only or constants.HF_HUB_OFFLINE:
        setting = "--local-files-only" if local_files_only else "HF_HUB_OFFLINE"
        raise ModelError(f"it is neither a folder nor in the cache, and {setting} forbids downloading it")

    from cism_core.loading.download import download

    return download(repository, revision, weights=weights, check=check, progress=progress)
