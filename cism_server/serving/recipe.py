"""The one way to load an engine, whether a command or a request names the model."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from cism_core import (
    Capability,
    Engine,
    EngineOptions,
    LoadOptions,
    Progress,
    default_kv_precision,
    open_checkpoint,
)
from cism_server.serving.errors import ApiError
from cism_server.serving.log import log
from cism_server.serving.registry import Registry
from cism_server.serving.threads import run_detached
from cism_server.settings import Settings

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Recipe(msgspec.Struct, frozen=True):
    """All that decides how a model is loaded."""

    name: str  # what clients call it
    source: str  # a Hugging Face id, or a folder
    load_options: LoadOptions
    engine_options: EngineOptions
    shares_precision: bool = False  # the precision is that of several models, and may be meant for another

    @classmethod
    def of(cls, source: str, settings: Settings) -> Self:
        """A model with the server's options. `source` is trusted: for a client's, use `find_recipe`."""
        return cls(source, source, settings.load_options, settings.engine_options)

    def changed(self, **load_options: Any) -> Self:
        """The same model with other `LoadOptions`."""
        changed = msgspec.structs.replace(self.load_options, **load_options)
        return msgspec.structs.replace(self, load_options=changed)

    def configured(self, **engine_options: Any) -> Self:
        """The same model with other `EngineOptions`."""
        changed = msgspec.structs.replace(self.engine_options, **engine_options)
        return msgspec.structs.replace(self, engine_options=changed)

    def as_asked(self, **load_options: Any) -> Self:
        """The same model, changed by a request's fields, of which unset ones change nothing."""
        given = {name: value for name, value in load_options.items() if value is not None}
        if given.get("precision") not in (None, self.load_options.precision):
            given.setdefault("act_precision", None)  # the old one may not suit the new weights
            if self.load_options.kv_precision == default_kv_precision(self.load_options.precision):
                given.setdefault("kv_precision", None)
        shared = self.shares_precision and "precision" not in given
        return msgspec.structs.replace(self.changed(**given), shares_precision=shared)

    def load(self, progress: Progress | None = None) -> Engine:
        """Loads the model on the calling thread."""
        options = msgspec.structs.asdict(self.load_options) | msgspec.structs.asdict(self.engine_options)
        if self._too_coarse_for_model(progress):
            log.warning(
                "%s runs at int8: %s is only for models that generate.", self.name, options["precision"]
            )
            options["precision"] = "int8"
        return Engine.from_pretrained(self.source, progress=progress, **options)

    async def load_in_background(self, progress: Progress) -> Engine:
        """Loads the model while the others go on serving."""
        return await run_detached(partial(self.load, progress), "cism-load")

    def _too_coarse_for_model(self, progress: Progress | None) -> bool:
        """Whether a shared precision has 4-bit weights, which only a model that generates can calibrate."""
        options = self.load_options
        if not self.shares_precision or options.precision in ("fp32", "int8"):
            return False
        checkpoint = open_checkpoint(
            self.source,
            revision=options.revision,
            local_files_only=options.local_files_only,
            random_weights=options.random_weights,
            progress=progress,
        )
        return not checkpoint.architecture.has_head


def loaded_with(engine: Engine) -> LoadOptions:
    """The options that would load the engine's model as it is now. `EngineInfo` has them by name."""
    return msgspec.convert(engine.info, LoadOptions, from_attributes=True)


def find_recipe(
    name: str | None, registry: Registry, settings: Settings, purpose: Capability | None = None
) -> Recipe:
    """What a client means by `name`: a loaded model as it is now, or a new one with the server's options."""
    if name is not None and name not in registry.models:
        # --revision and --draft-model belong to the models on the command line.
        options = msgspec.structs.replace(settings.engine_options, draft_model=None)
        source = _find_source(name, settings.model_dir)
        shared = any(model.can_do("completion") for model in registry.models.values())
        return Recipe(name, source, settings.load_options, options, shared).changed(revision=None)
    model = registry.get(name, purpose)
    recipe = Recipe(model.name, model.engine.source, loaded_with(model.engine), model.engine.options)
    return recipe.changed(local_files_only=settings.load_options.local_files_only)


def _find_source(name: str, model_dir: str | None) -> str:
    if model_dir is not None:
        folder = Path(os.path.realpath(Path(model_dir, name)))
        if Path(os.path.realpath(model_dir)) in folder.parents and os.path.isdir(folder):
            return str(folder)
    # The library would take an id that is also a path, from the working directory, for that folder.
    if not _HUB_ID.fullmatch(name) or os.path.lexists(name):
        message = "`model` must be a Hugging Face id, or a folder inside the server's --model-dir."
        raise ApiError("forbidden", message, "model")
    return name
