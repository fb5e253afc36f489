"""From a model named over HTTP to a loaded engine, without leaving `--model-dir` or stopping other models."""

import asyncio
import os
import re
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, Self

import msgspec

from cism_core import CismError, Engine, EngineOptions
from cism_server.serving.errors import ApiError, as_api_error
from cism_server.serving.loading import Progress, load_engine
from cism_server.serving.service import Service
from cism_server.settings import Settings

Name = Annotated[str, msgspec.Meta(max_length=255, pattern=r"^[^\x00-\x1f\x7f]+(?!\n)$")]

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Stage(msgspec.Struct):
    stage: str
    fraction: float


class Recipe(msgspec.Struct, frozen=True):
    """All that decides how a model is loaded."""

    name: str
    source: str
    settings: Settings
    options: EngineOptions | None = None  # those of the engine that it takes after

    @classmethod
    def of(cls, name: str | None, service: Service) -> Self:
        """A loaded model as it is now, or a new one with the server's options."""
        if name is not None and name not in service.registry.models:
            # --revision belongs to the models on the command line.
            return cls(name, _find(name, service.settings.model_dir), service.settings).changed(revision=None)
        model = service.registry.get(name)
        info = model.engine.info
        return cls(model.name, model.engine.source, service.settings, model.engine.options).changed(
            precision=info.precision,
            act_precision=info.act_precision,
            revision=info.revision,
            threads=info.threads,
            kernel=info.kernel,
            random_weights=info.random_weights,
        )

    def changed(self, **settings: object) -> Self:
        return msgspec.structs.replace(self, settings=msgspec.structs.replace(self.settings, **settings))

    def as_asked(self, **fields: object) -> Self:
        """With a request's fields, of which unset ones change nothing."""
        given = {name: value for name, value in fields.items() if value is not None}
        if given.get("precision", self.settings.precision) != self.settings.precision:
            given.setdefault("act_precision", None)  # the old one may not suit the new weights
        return self.changed(**given)

    async def load(self, progress: Progress) -> Engine:
        """On a thread of its own: a daemon, so that shutting down need not wait for a download."""
        result: Future[Engine] = Future()
        result.set_running_or_notify_cancel()

        def work() -> None:
            try:
                engine = load_engine(self.source, self.settings, progress)
                if self.options is not None:
                    engine.configure(**msgspec.structs.asdict(self.options))
                result.set_result(engine)
            except Exception as error:  # noqa: BLE001 - raised again in the caller
                result.set_exception(error)

        threading.Thread(target=work, name="cism-load", daemon=True).start()
        return await asyncio.wrap_future(result)


def reason(error: Exception) -> str:
    """Why background work failed, fit for a client to read."""
    return str(error if isinstance(error, CismError) else as_api_error(error))


def _find(name: str, model_dir: str | None) -> str:
    if model_dir is not None:
        folder = Path(os.path.realpath(Path(model_dir, name)))
        if Path(os.path.realpath(model_dir)) in folder.parents and os.path.isdir(folder):
            return str(folder)
    # The library would take an id that is also a path, from the working directory, for that folder.
    if not _HUB_ID.fullmatch(name) or os.path.lexists(name):
        message = "`model` must be a Hugging Face id, or a folder inside the server's --model-dir."
        raise ApiError("forbidden", message, "model")
    return name
