"""Downloads a model from the Hugging Face Hub into its cache. Imported only when that is needed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from tqdm import tqdm

from cism_core.api.errors import ModelError
from cism_core.api.options import Progress
from cism_core.loading.folder import OPTIONAL_FILES, REQUIRED_FILES, check_listing
from cism_core.loading.safetensors import weight_files

_TIMEOUT = 30  # seconds to wait for the list of files


def download(
    repository: str,
    revision: str,
    *,
    weights: bool,
    check: Callable[[Path], object],
    progress: Progress | None,
) -> Path:
    """Reports to `progress` if there is one, and otherwise draws the Hub's own bars."""
    try:
        info = HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT)
        listing = {file.rfilename for file in info.siblings or ()}
        check_listing(listing, weights=weights)

        # The required files come last, so that a cache which has them has the others too.
        for name in (*OPTIONAL_FILES, *REQUIRED_FILES):
            if name in listing:
                path = hf_hub_download(repository, name, revision=revision, tqdm_class=_bar(None))
                folder = Path(path).parent
                revision = folder.name  # the commit: a branch might move meanwhile
        check(folder)

        names = weight_files(folder) if weights else []
        for index, name in enumerate(names):
            bar = _bar(progress, index, len(names)) if progress else None
            hf_hub_download(repository, name, revision=revision, tqdm_class=bar)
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


def _bar(progress: Progress | None, index: int = 0, count: int = 1) -> Any:
    """A class of progress bar that draws nothing, and reports on file `index` of `count`."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if progress and self.total:
                progress("download", (index + min(self.n / self.total, 1)) / count)

    return Bar
