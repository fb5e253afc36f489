"""Downloads a model from the Hugging Face Hub into its cache. Imported only when that is needed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, errors, hf_hub_download
from tqdm import tqdm

from cism_core.errors import ModelError
from cism_core.models.folder import OPTIONAL_FILES, REQUIRED_FILES, check_listing
from cism_core.models.safetensors import weight_files


def download(
    repository: str,
    revision: str,
    *,
    weights: bool,
    check: Callable[[Path], object],
    progress: Callable[[str, float], None] | None,
) -> Path:
    """Reports to `progress` if there is one, and otherwise draws the Hub's own bars."""
    try:
        tree = HfApi().list_repo_tree(repository, revision=revision)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        check_listing(sizes, weights=weights)

        # The required files come last, so that a cache which has them has the others too.
        for name in (*OPTIONAL_FILES, *REQUIRED_FILES):
            if name in sizes:
                path = hf_hub_download(repository, name, revision=revision, tqdm_class=_bar(lambda _: None))
                folder = Path(path).parent
                revision = folder.name  # the commit: a branch might move meanwhile
        check(folder)

        names = weight_files(folder) if weights else []
        total, done = sum(sizes.get(name, 0) for name in names), 0

        def report(received: float) -> None:
            if progress:
                progress("download", min(1.0, (done + received) / max(total, 1)))

        for name in names:
            hf_hub_download(
                repository, name, revision=revision, tqdm_class=_bar(report) if progress else None
            )
            done += sizes[name]
            report(0)
    except errors.GatedRepoError:
        raise ModelError(
            f"it is gated; accept its terms at https://huggingface.co/{repository}, and set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"it has no revision {revision!r}; check --revision") from None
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
        raise ModelError(
            f"it is not cached, and the download failed ({reason}); check the network and the disk"
        ) from None
    return folder


def _bar(report: Callable[[float], None]) -> Any:
    """A progress bar class that draws nothing, and reports the bytes received so far."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            report(self.n)

    return Bar
