"""Finds a Hugging Face model in the local cache, or downloads the files that it needs.

huggingface_hub is imported only where it is used: a folder, or a model in the store, needs none of it.
"""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from cism_core.api.errors import ModelError
from cism_core.api.options import Progress
from cism_core.files import read_json, read_text
from cism_core.models.families import ENCODER_FAMILIES
from cism_core.sources.classes import stated_classes
from cism_core.sources.folder import (
    ADAPTER_CONFIG_FILE,
    ADDED_TOKENS_FILE,
    MODULES_FILE,
    PREPROCESSOR_FILE,
    PROCESSOR_FILE,
    SENTENCE_FILES,
    VOCABULARY_FILE,
    is_adapter,
    needed_weights,
    tokenizer_file,
)
from cism_core.sources.gguf.names import files_of_quant
from cism_core.sources.pooling import module_files
from cism_core.sources.text_files import read_chat_template, text_files_in

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo

DEFAULT_REVISION = "main"

_log = logging.getLogger("cism")
_REPOSITORY_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_QUANT = r"(?::[\w.-]+)?"  # which chooses among a repository's GGUF files
# A model's page, or that of one of its files, as a browser shows it.
_ADDRESS = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?!(?:datasets|spaces|collections)/)"
    rf"(?P<id>{_REPOSITORY_ID.pattern}?{_QUANT})(?:\.git)?"
    r"(?:/(?:tree|blob|resolve|commit)/(?P<revision>(?:refs/pr/)?[^/?#]+)[^?#]*)?/?(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)


class Fetching(NamedTuple):
    """How a model and its base are looked for."""

    local_files_only: bool = False
    random_weights: bool = False
    progress: Progress | None = None
    commits: Mapping[str, str] = {}  # the commit to which each `REPOSITORY@REVISION` is pinned
    refresh: bool = False  # asks the hub where a branch is now, even if the cache has it


class Location(NamedTuple):
    """Where a model's files are."""

    model_id: str
    folder: Path  # in the hub's cache, it is named after the commit
    revision: str | None = None  # None for a local folder
    notices: tuple[str, ...] = ()  # about small files that the hub's cache may lack


def is_hub_id(name: str) -> bool:
    """Whether a name has the form of a Hugging Face id, with its owner or without."""
    return re.fullmatch(_REPOSITORY_ID.pattern + _QUANT * ("/" in name), name, re.ASCII) is not None


def split_address(name: str, revision: str | None = None) -> tuple[str, str | None]:
    """The id and the revision that a huggingface.co address names. Any other name is given back as it is.

    `revision` is one that was asked for, and comes before the address's.
    """
    address = _ADDRESS.fullmatch(name.strip())
    if not address:
        return name, revision
    named = unquote(address["revision"] or DEFAULT_REVISION)
    file = re.search(r"/(?:blob|resolve)/[^?#]*/([\w.-]+\.gguf)\b", name)
    return address["id"] + (f":{file[1]}" if file else ""), revision or (
        None if named == DEFAULT_REVISION else named
    )


def cached_repositories() -> dict[str, "CachedRepoInfo"]:
    """The models in Hugging Face's cache, by id. It looks at every file there, so no warm start calls it."""
    from huggingface_hub import constants, errors, scan_cache_dir

    try:
        return {
            repo.repo_id: repo
            for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos
            if repo.repo_type == "model"
        }
    except (errors.CacheNotFound, ValueError, OSError):
        return {}


def find_snapshot(repository: str, revision: str | None, fetching: Fetching) -> Location:
    """Finds the model, and fetches what the cache lacks."""
    from huggingface_hub import constants

    revision = revision or DEFAULT_REVISION
    if not is_hub_id(repository):
        raise ModelError("there is no such folder, and it is not a Hugging Face id like owner/name")
    if not revision.isprintable() or revision.startswith("/") or ".." in revision:
        raise ModelError(f"{revision!r} is not a revision; give a branch, a tag or a commit")
    weights, offline = not fetching.random_weights, None
    if fetching.local_files_only or constants.HF_HUB_OFFLINE:
        offline = "--local-files-only" if fetching.local_files_only else "HF_HUB_OFFLINE"
    pinned = fetching.commits.get(f"{repository}@{revision}", revision)
    folder = cached_folder(repository, pinned, weights)
    if not offline and (fetching.refresh or not folder):
        from cism_core.sources.download import download

        try:
            downloaded = download(repository, pinned, weights=weights, progress=fetching.progress)
            return Location(repository, downloaded, revision)
        except ModelError as error:
            if not folder:
                raise
            _log.warning("Cannot look for a newer commit of %s: %s.", repository, error)
    if folder and ":" in repository:
        return Location(repository, folder, revision)
    if folder:
        return Location(repository, folder, revision, _fetch_missing(repository, folder, weights, offline))

    if not (cached := cached_repositories().get(repository.partition(":")[0])):
        raise ModelError(f"it is neither a folder nor in the cache, and {offline} forbids downloading it")
    if any(pinned in (each.commit_hash, *each.refs) for each in cached.revisions):
        raise ModelError(f"only some of its files are in the cache, and {offline} forbids downloading")
    others = sorted(name for each in cached.revisions for name in each.refs or [each.commit_hash])
    raise ModelError(
        f"its revision {pinned!r} is not in the cache, and {offline} forbids downloading it; "
        f"the cache has {', '.join(others) or 'no other'}"
    )


def cached_folder(repository: str, revision: str, weights: bool = True) -> Path | None:
    """The revision's folder, if it holds all the files without which a model cannot load."""
    from huggingface_hub import constants

    # Not `try_to_load_from_cache`, which fails on the newline in a ref that was written by hand.
    repository, _, quant = repository.partition(":")
    root = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    ref = root / "refs" / revision
    folder = root / "snapshots" / (read_text(ref).strip() if os.path.isfile(ref) else revision)
    if not os.path.isdir(folder):
        return None
    names = os.listdir(folder)
    if quant:
        try:
            needed = files_of_quant(names_under(folder), quant)
        except ModelError:
            return None
    else:
        needed = [ADAPTER_CONFIG_FILE] if is_adapter(names) else ["config.json", tokenizer_file(names)]
        needed += needed_weights(folder, names) if weights else []
    return folder if all((folder / name).is_file() for name in needed) else None


def names_under(folder: Path) -> list[str]:
    """The files of a snapshot, as its repository names them."""
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _fetch_missing(repository: str, folder: Path, weights: bool, offline: str | None) -> tuple[str, ...]:
    """Fetches the small files that another program left out of the cache.

    If it cannot, it refuses a model whose results may depend on them, and returns notices for any other.
    """
    missing = _unknown(repository, folder, _result_files(folder, weights))
    # Without these, a model that generates refuses to embed, to chat or to see, and gives no wrong result.
    extras = _unknown(repository, folder, [MODULES_FILE, *_template_files(folder), *_processor_files(folder)])
    if not missing and not extras:
        return ()
    reason = f"{offline} forbids downloading"
    if not offline:
        from cism_core.sources.download import download_optional_files

        try:
            download_optional_files(repository, folder, weights=weights)
            return ()
        except ModelError as error:
            reason = str(error)
            missing = _unknown(repository, folder, _result_files(folder, weights))  # some may have come
    if missing:
        raise ModelError(
            f"the cache lacks {', '.join(missing)}, which the model may have and which would change its "
            f"results, and {reason}; load it once online, or if it has no such files, name its folder in "
            "the cache"
        )
    uses = {MODULES_FILE: "embed", PREPROCESSOR_FILE: "see", PROCESSOR_FILE: "see"}
    lost = " or ".join(dict.fromkeys(uses.get(name, "chat") for name in extras))
    return (f"It cannot {lost}, since the cache does not show whether it has {', '.join(extras)}: {reason}.",)


def _result_files(folder: Path, weights: bool) -> list[str]:
    """The optional files without which the model might give other results."""
    names = ["tokenizer_config.json", "tokenizer.json"]  # an adapter may lack both
    names += [ADDED_TOKENS_FILE] if tokenizer_file(os.listdir(folder)) == VOCABULARY_FILE else []
    if (folder / MODULES_FILE).exists():
        names += [*SENTENCE_FILES, *module_files(folder, weights=weights)]
    elif _only_pools(folder):
        names += [MODULES_FILE]
    if not _only_pools(folder):
        names += ["generation_config.json"]
        model_type = read_json(folder / "config.json").get("model_type")
        if model_type == "whisper":
            names += [PREPROCESSOR_FILE]
        # GPT-2 is older than chat templates, and a cache that lacks one for it is usually whole.
        elif model_type != "gpt2":
            names += _template_files(folder)
    return names


def _template_files(folder: Path) -> list[str]:
    """Where the template of a model that generates may be, if the cache has none."""
    config = read_json(folder / "config.json")
    if (
        _only_pools(folder)
        or config.get("model_type") == "whisper"
        or read_chat_template(text_files_in(folder))
    ):
        return []
    return ["chat_template.jinja", *(["chat_template.json"] if "text_config" in config else [])]


def _processor_files(folder: Path) -> list[str]:
    """Where the settings of a model that has a tower may be."""
    config = read_json(folder / "config.json")
    return [PREPROCESSOR_FILE, PROCESSOR_FILE] if config.get("vision_config") else []


def _only_pools(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    return (
        str(config.get("model_type")) in ENCODER_FAMILIES
        or config.get("use_bidirectional_attention") is True
        or any(re.search("(?<!LMHead)Model$", name) for name in stated_classes(folder))
    )


def _unknown(repository: str, folder: Path, names: list[str]) -> list[str]:
    """Those of the files that are neither in the cache nor known to be absent."""
    from huggingface_hub import errors, try_to_load_from_cache

    unknown = [
        name for name in names if try_to_load_from_cache(repository, name, revision=folder.name) is None
    ]
    if not unknown:
        return []

    from huggingface_hub import get_cached_repo_tree  # it imports the whole client, which is slow

    try:  # `snapshot_download` leaves a commit's list of files
        listing = {file.path for file in get_cached_repo_tree(repository, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return unknown
    return [name for name in unknown if name in listing]
