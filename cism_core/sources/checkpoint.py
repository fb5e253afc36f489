"""A model that has been found and checked, and whose tokenizer and weights have yet to be read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.api.options import KvPrecision, Precision
from cism_core.files import Stamp, file_stamp, short_digest
from cism_core.models.architecture import Architecture
from cism_core.models.description import Description
from cism_core.models.pooling import Pooler
from cism_core.models.tensors import Tensors
from cism_core.sources.text_files import ModelText, TextFiles, read_model_text, with_speech_settings
from cism_core.sources.tower import TowerSource

RANDOM_NOTICE = "Its weights are random: speed and memory are real, and the text is noise."


class Origin(msgspec.Struct, frozen=True):
    """Which version of its source a model was read from. An adapter has its own and its base's."""

    commits: dict[str, str] = {}  # by `REPOSITORY@REVISION`
    stamps: dict[str, Stamp] = {}  # by path, of each local file that is read if it exists
    complete: bool = True  # false if the hub could not be asked for small files that its cache lacked

    @property
    def digest(self) -> str:
        """A short hash of all its fields."""
        return short_digest(repr((sorted(self.commits.items()), sorted(self.stamps.items()), self.complete)))


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A model's files, checked against each other."""

    model_id: str  # the Hugging Face id, or the folder's name
    source: str  # what would open it again: the id, or the folder's path
    revision: str | None = None  # None for a folder, and for the default branch
    folder: Path
    origin: Origin
    stamps: dict[str, Stamp]  # as the origin's, and also of the files in Hugging Face's cache
    architecture: Architecture
    long_context: Architecture | None  # as in `Description`
    pooler: Pooler | None  # if it embeds or reranks
    tensors: Tensors  # those still to be packed, and any table; values are read, and checked, on demand
    tower: TowerSource | None = None  # if it sees or hears
    rounded: bool = False  # it came from quantised weights, so its divergence from the original is unknown
    stored_names: tuple[str, ...]  # of the tensors in the original's files
    random_weights: bool
    prepared_precision: Precision | None = None  # the one precision of a prepared folder
    kv_precisions: dict[str, KvPrecision] = {}  # the default that was measured at each precision, for sizing
    notices: tuple[str, ...]  # what to tell the user at start-up
    text_files: TextFiles  # an adapter's lie in two folders
    read_text: Callable[[], ModelText]

    @property
    def text(self) -> ModelText:
        """Its tokenizer, templates and defaults. The first use takes as long as reading a small model."""
        return self.read_text()

    def for_context(self, context_length: int | None) -> Self:
        """The model with the rope factors for a context, or for its whole one. The tensors are the same."""
        long = self.long_context
        if long is None or (context_length or long.max_context) <= self.architecture.max_context:
            return self
        architecture = replace(self.architecture, layers=long.layers, max_context=long.max_context)
        notice = (
            "Its long rope factors apply to every request. For the replies that transformers gives to short "
            f"ones, set --context-length to {self.architecture.max_context}."
        )
        return replace(self, architecture=architecture, long_context=None, notices=(*self.notices, notice))


def text_reader(model_id: str, files: TextFiles, description: Description) -> Callable[[], ModelText]:
    """Makes a checkpoint's `read_text`, which reads the files on its first call only."""

    @cache
    def read() -> ModelText:
        with naming_failures(model_id):
            vocab_size = description.architecture.vocab_size
            text = read_model_text(files, vocab_size, description.family.thinking_sampling)
            hears = description.architecture.memory_length
            return with_speech_settings(text, files, vocab_size) if hears else text

    return read


def have_changed(stamps: Mapping[str, Stamp]) -> bool:
    """Whether a file has been written, added or removed since it was stamped."""
    return any(file_stamp(path) != stamp for path, stamp in stamps.items())


@contextmanager
def naming_failures(model_id: str) -> Iterator[None]:
    """Makes a failure to open a model into a whole sentence that names it."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot load {model_id!r}: {error}.") from None
    except OSError as error:
        raise ModelError(f"Cannot load {model_id!r}: {error.strerror}.") from None
