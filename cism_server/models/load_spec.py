"""The one way to load an engine, whether a command or a request names the model."""

import os
from pathlib import Path
from typing import Any, Self

import msgspec

from cism_core import Engine, EngineOptions, LoadOptions
from cism_core.api.options import DEFAULT_PRECISION, Precision, Progress
from cism_core.engine.load_plan import LoadPlan, plan_load
from cism_core.sources.gguf.names import is_gguf
from cism_core.sources.hub import is_hub_id, split_address
from cism_core.store.loading import Keep
from cism_server.errors import ApiError
from cism_server.models.registry import ServedModel
from cism_server.settings import Settings


class LoadSpec(msgspec.Struct, frozen=True):
    """All that decides how a model is loaded."""

    name: str  # what clients call it
    source: str  # a Hugging Face id, or a folder
    load_options: LoadOptions
    engine_options: EngineOptions
    preferred: Precision | None = None  # used if the options name none, and the model can run at it
    keep: Keep = "choice"

    @classmethod
    def of(cls, source: str, settings: Settings, name: str | None = None) -> Self:
        """A model with the server's options. `source` is trusted: for a client's, use `find_source`."""
        return cls(split_address(name or source)[0], source, settings.load_options, settings.engine_options)

    @classmethod
    def of_another(cls, name: str, source: str, settings: Settings) -> Self:
        """A model that the command line does not name. --revision and --draft-model are not for it."""
        return cls.of(source, settings, name).changed(revision=None).configured(draft_model=None)

    def among_others(self, default: Precision | None = None) -> Self:
        """Makes the precision only a preference, since it was chosen for several models at once."""
        return msgspec.structs.replace(
            self.changed(precision=None), preferred=self.load_options.precision or default
        )

    def changed(self, **load_options: Any) -> Self:
        """The same model with other `LoadOptions`."""
        changed = msgspec.structs.replace(self.load_options, **load_options)
        return msgspec.structs.replace(self, load_options=changed)

    def configured(self, **engine_options: Any) -> Self:
        """The same model with other `EngineOptions`."""
        changed = msgspec.structs.replace(self.engine_options, **engine_options)
        return msgspec.structs.replace(self, engine_options=changed)

    def as_asked(self, **load_options: Any) -> Self:
        """The same model with a request's `LoadOptions`. Those that are None change nothing."""
        given = {name: value for name, value in load_options.items() if value is not None}
        precision = self.load_options.precision or self.preferred or DEFAULT_PRECISION
        if given.get("precision", precision) != precision:
            given.setdefault("act_precision", None)  # the old one may not suit the new weights
            if self.load_options.kv_precision == precision == "fp32":
                given.setdefault("kv_precision", None)
        return self.changed(**given)

    def plan(self, progress: Progress | None = None) -> LoadPlan:
        """Opens the model, so that it can be sized. It may download."""
        return plan_load(self.source, self.load_options, self.engine_options, progress, self.preferred)

    def load(self, progress: Progress | None = None, plan: LoadPlan | None = None) -> Engine:
        """Loads the model on the calling thread, from its plan if it has been opened already."""
        return Engine(plan or self.plan(progress), progress, self.keep)


def loaded_with(engine: Engine) -> LoadOptions:
    """The options that would load the engine's model as it is now. `EngineInfo` has them by name."""
    return msgspec.convert(engine.info, LoadOptions, from_attributes=True)


def spec_of(model: ServedModel, settings: Settings) -> LoadSpec:
    """What would load a served model as it is now. It names a `kv_precision` only if the user did."""
    engine = model.engine
    spec = LoadSpec(model.name, engine.source, loaded_with(engine), engine.options)
    if model.reservation.default_cache_mb:
        spec = spec.configured(kv_cache_mb=None)
    return spec.changed(
        kv_precision=engine.load_options.kv_precision, local_files_only=settings.load_options.local_files_only
    )


def folder_in(model_dir: str | None, name: str) -> str | None:
    """The path of the folder or GGUF file of this name in --model-dir. No link may lead out of that."""
    if model_dir is None:
        return None
    folder = Path(os.path.realpath(Path(model_dir, name)))
    inside = Path(os.path.realpath(model_dir)) in folder.parents and (
        os.path.isdir(folder) or is_gguf(folder)
    )
    return str(folder) if inside else None


def find_source(name: str, model_dir: str | None, field: str = "model") -> str:
    """What to load for a name that a client has sent in `field`."""
    if folder := folder_in(model_dir, name):
        return folder
    # The library would take an id that is also a path, from the working directory, for that folder.
    if not is_hub_id(split_address(name)[0]) or os.path.lexists(name):
        message = f"`{field}` must be a Hugging Face id, or a folder inside the server's --model-dir."
        raise ApiError("forbidden", message, field)
    return name
