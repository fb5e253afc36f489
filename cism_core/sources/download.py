"""Downloads a model from the Hugging Face Hub into its cache. Imported only when that is needed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download
from tqdm import tqdm

from cism_core.api.errors import ModelError
from cism_core.api.options import Progress
from cism_core.models.description import describe
from cism_core.models.families.family import USE_THE_ORIGINAL
from cism_core.sources.adapter_config import read_adapter_config
from cism_core.sources.classes import check_class
from cism_core.sources.folder import (
    ADAPTER_CONFIG_FILE,
    ADDED_TOKENS_FILE,
    OPTIONAL_FILES,
    REQUIRED_FILES,
    VOCABULARY_FILE,
    check_listing,
    has_weights,
    is_adapter,
    needed_weights,
    tokenizer_file,
)
from cism_core.sources.fp8 import FP8
from cism_core.sources.gguf.names import files_of_quant
from cism_core.sources.pooling import module_files
from cism_core.sources.safetensors import FLOAT_SIZES

# Seconds to wait for the list of files: for a model that cannot load without it, and for one that can.
_TIMEOUT = 30
_SHORT_TIMEOUT = 3
_PICKLES = {"pytorch_model.bin", "pytorch_model.bin.index.json"}
_CONVERTER = "SFconvertbot"  # the hub's own; anyone else's pull request could hold any weights
# The client reads any 200 as the JSON that it expects, and fails with one of these on anything else.
_BAD_REPLY = (ValueError, LookupError, TypeError)


def download(repository: str, revision: str, *, weights: bool, progress: Progress | None) -> Path:
    """Fetches a model, and gives its folder. Without `progress`, the Hub draws its own bars on a terminal."""
    repository, _, quant = repository.partition(":")
    with _failures_explained(repository, revision):
        listing, dtypes = _list_files(repository, revision, _TIMEOUT)
        if quant:
            return _fetch_weights(repository, files_of_quant(listing, quant), revision, progress)
        if "config.json" in listing and not is_adapter(listing):
            # The folder is named after the commit. All else comes from that, since a branch might move.
            folder = _fetch(repository, "config.json", revision).parent
            check_class(folder)
            only_pickles = weights and listing & _PICKLES and not has_weights(listing)
            if only_pickles and (commit := _find_conversion(repository, folder.name)):
                return download(repository, commit, weights=True, progress=progress)
        check_listing(listing, weights=weights)
        if is_adapter(listing):
            folder = _fetch(repository, ADAPTER_CONFIG_FILE, revision).parent
        _fetch_small_files(repository, folder, listing)
        _check_config(folder, listing, dtypes if weights else set())
        _fetch_modules(repository, folder, listing, weights)

        if weights:
            _fetch_weights(repository, needed_weights(folder, listing), folder.name, progress)
    return folder


def _fetch_weights(repository: str, names: list[str], revision: str, progress: Progress | None) -> Path:
    """Fetches the files from one commit, and gives its folder."""
    for index, name in enumerate(names):
        path = _fetch(
            repository, name, revision, _bar_class(progress, index, len(names)) if progress else None
        )
        folder = path.parents[name.count("/")]
        revision = folder.name
    return folder


def download_optional_files(repository: str, folder: Path, *, weights: bool) -> None:
    """Adds to a cached commit the small files that it lacks."""
    with _failures_explained(repository, folder.name):
        listing, _ = _list_files(repository, folder.name, _SHORT_TIMEOUT)
        _fetch_small_files(repository, folder, listing)
        _fetch_modules(repository, folder, listing, weights)


def _fetch_small_files(repository: str, folder: Path, listing: set[str]) -> None:
    """Fetches the configs and the tokenizer, and has the cache record which of them the commit lacks."""
    names = [*OPTIONAL_FILES, *REQUIRED_FILES]  # in this order, a cache that has the last has them all
    if tokenizer_file(listing) == VOCABULARY_FILE:
        names += [ADDED_TOKENS_FILE, VOCABULARY_FILE]
    for name in names:
        if name in listing:
            _fetch(repository, name, folder.name)
    # The library marks a file as absent when the hub says so. Those marks are the quickest to read.
    with suppress(errors.HfHubHTTPError, OSError):
        for name in set(names) - listing:
            with suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(repository, name, revision=folder.name)
    # A mirror's answers may leave no marks, so it is also asked for the commit's list of files.
    with suppress(errors.HfHubHTTPError, OSError):
        cached = [name for name in (*names, ADAPTER_CONFIG_FILE) if (folder / name).exists()]
        snapshot_download(repository, revision=folder.name, allow_patterns=cached, tqdm_class=_NO_BAR)


def _check_config(folder: Path, listing: set[str], dtypes: set[str]) -> None:
    """Refuses what can be refused before the weights are fetched."""
    if is_adapter(listing):
        read_adapter_config(folder)
        return
    check_class(folder)
    description = describe(folder)
    if description.says_quantised and dtypes - {*FLOAT_SIZES, FP8}:
        raise ModelError(f"it is already quantised; {USE_THE_ORIGINAL}")


def _find_conversion(repository: str, commit: str) -> str | None:
    """Finds the pull request in which the hub converted this commit to safetensors, as transformers does."""
    api = HfApi()
    with suppress(errors.HfHubHTTPError, *_BAD_REPLY):  # a mirror has no discussions
        for request in api.get_repo_discussions(
            repository, author=_CONVERTER, discussion_type="pull_request", discussion_status="open"
        ):
            if request.author == _CONVERTER and request.git_reference:
                commits = api.list_repo_commits(repository, revision=request.git_reference)
                if [parent.commit_id for parent in commits[1:2]] == [commit]:
                    return commits[0].commit_id
    return None


def _fetch_modules(repository: str, folder: Path, listing: set[str], weights: bool) -> None:
    for name in module_files(folder, weights=weights):
        if name in listing:
            _fetch(repository, name, folder.name)


def _list_files(repository: str, revision: str, timeout: float) -> tuple[set[str], set[str]]:
    """The names of a revision's files, and the dtypes of its weights if the hub has read them."""
    try:
        info = HfApi().model_info(repository, revision=revision, timeout=timeout)
    except errors.HfHubHTTPError as error:
        # A mirror may answer alike for a wrong name and a wrong revision.
        is_vague = type(error) is errors.HfHubHTTPError and error.response.status_code in (400, 403, 404)
        if is_vague and _exists(repository, timeout):
            raise _no_revision(revision) from None
        raise
    except errors.HFValidationError:
        raise
    except _BAD_REPLY as error:
        raise ModelError(
            "the hub's address answered with something else, such as a web page; check HF_ENDPOINT, and any "
            "proxy or network that wants a sign-in"
        ) from error
    dtypes = set(info.safetensors.parameters) if info.safetensors else set()
    return {file.rfilename for file in info.siblings or ()}, dtypes


def _exists(repository: str, timeout: float) -> bool:
    with suppress(errors.HfHubHTTPError, *_BAD_REPLY):
        HfApi().model_info(repository, revision="main", timeout=timeout)
        return True
    return False


def _no_revision(revision: str) -> ModelError:
    return ModelError(f"it has no revision {revision!r}; check --revision")


def _bar_class(progress: Progress | None, index: int = 0, count: int = 1) -> Any:
    """A class of progress bar that draws nothing, and reports on file `index` of `count`."""

    class Bar(tqdm):  # type: ignore[type-arg]
        furthest = 0.0  # Xet makes two bars for a file, of bytes received and of bytes written

        def __init__(
            self, items: Any = None, *, total: int | None = None, initial: int = 0, **_: Any
        ) -> None:
            super().__init__(items, total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if progress and self.total:
                Bar.furthest = max(Bar.furthest, min(self.n / self.total, 1))
                progress("download", (index + Bar.furthest) / count)

    return Bar


_NO_BAR = _bar_class(None)


def _fetch(repository: str, name: str, revision: str, bar_class: Any = _NO_BAR) -> Path:
    try:
        return Path(hf_hub_download(repository, name, revision=revision, tqdm_class=bar_class))
    except errors.HfHubHTTPError:
        raise
    except (RuntimeError, ConnectionError, ValueError) as error:  # hf_xet has no exceptions of its own
        raise ModelError(
            f"Hugging Face's storage failed to deliver {name}; try again later, or set HF_HUB_DISABLE_XET=1"
        ) from error


@contextmanager
def _failures_explained(repository: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"it is gated; accept its terms at https://huggingface.co/{repository}, and set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise _no_revision(revision) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            "there is no such folder or Hugging Face model; check the name, or set HF_TOKEN if it is private"
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise ModelError(
            f"Hugging Face answered {status} for it; check the name and HF_TOKEN, or try again later"
        ) from None
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        raise ModelError(f"the download failed ({reason}); check the network and the disk") from None
