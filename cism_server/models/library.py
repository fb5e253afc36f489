"""The models on this machine that a request may load: those in the store, and those in --model-dir."""

import asyncio
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from cism_core import CismError, Engine
from cism_core.api.options import Capability
from cism_core.engine.parts import capabilities_of
from cism_core.files import file_stamp
from cism_core.host.heap import return_memory
from cism_core.runtime.memory import Sizes
from cism_core.sources.folder import is_model_folder
from cism_core.sources.gguf.names import first_files
from cism_core.store.entry import Entry, entry_for
from cism_core.store.index import entries
from cism_server.errors import ApiError
from cism_server.models.load_spec import LoadSpec, folder_in
from cism_server.models.names import full_name, missing_model
from cism_server.settings import Settings
from cism_server.threads import run_detached

_CAPABILITIES_SECONDS = 2  # that a list of the models waits for them
_DESCRIBING = (".json", ".jinja")  # the files that decide what a model is and can do


class Listing(msgspec.Struct, frozen=True):
    """A model of the library, and how a request would load it."""

    spec: LoadSpec
    version: str  # changes when another model takes its place
    created: int  # when it was prepared, or its folder changed


@dataclass
class Details:
    """The facts about a model that are known only once it has been opened."""

    architecture: str
    precision: str
    capabilities: tuple[Capability, ...] | None = None  # until its tokenizer has been read
    divergence: float | None = None  # until it has been packed
    divergence_metric: str | None = None
    parameters: int = 0
    weight_bytes: int = 0
    context_length: int = 0
    hidden_size: int = 0

    @classmethod
    def of_engine(cls, engine: Engine) -> Self:
        """Those of a model that is loaded."""
        info, model = engine.info, engine.model.architecture
        measured = info.divergence, info.divergence_metric
        sizes = model.parameters, info.weight_bytes, info.context_length, model.hidden_size
        return cls(info.architecture, info.precision, info.capabilities, *measured, *sizes)


class Library:
    """Reads the disk each time that it is listed, so it sees at once what was prepared or removed."""

    def __init__(self, settings: Settings) -> None:
        self.on_demand = settings.on_demand
        self._settings = settings
        self._latest: dict[str, Listing] = {}
        self._listing_task: asyncio.Task[dict[str, Listing]] | None = None  # shared by all who ask meanwhile
        self._details: dict[Listing, Details] = {}
        self._capabilities_task: asyncio.Task[None] | None = None

    async def listings(self) -> dict[str, Listing]:
        """Its models by name. There are none unless the server loads on demand."""
        if self.on_demand:
            if self._listing_task is None or self._listing_task.done():
                self._listing_task = asyncio.create_task(run_detached(self._read, "cism-library"))
            self._latest = await asyncio.shield(self._listing_task)
        return self._latest

    async def find(self, name: str | None, loaded: Collection[str], purpose: Capability | None = None) -> str:
        """The full name of one of its models, or of a `loaded` one.

        With no name, it is that of the only model, or of the only one in the library that can do `purpose`.
        """
        with suppress(ApiError):  # most requests are for a loaded model, and need not wait for the disk
            if (found := _choose(name, {*loaded, *self._latest})) in loaded:
                return found
        listings = await self.listings()
        names = {*loaded, *listings}
        if not name and purpose and len(names) > 1:
            names = await self._able(listings, purpose)
        return _choose(name, names)

    async def listing(self, name: str) -> Listing:
        """The model of this full name. Its spec never downloads."""
        listings = await self.listings()
        if name not in listings:
            raise missing_model(name, listings, on_demand=True)
        return listings[name]

    async def details(
        self, listings: Collection[Listing], seconds: float | None = _CAPABILITIES_SECONDS
    ) -> Mapping[Listing, Details]:
        """Those of the models that can be opened. It waits up to `seconds` for their capabilities."""
        unknown = [listing for listing in listings if listing not in self._details]
        self._details = await run_detached(partial(_outline, unknown), "cism-library") | self._details
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while unread := [
                    it for it in listings if it in self._details and self._details[it].capabilities is None
                ]:
                    if self._capabilities_task is None or self._capabilities_task.done():
                        self._capabilities_task = asyncio.create_task(self._read_capabilities(unread))
                    await asyncio.shield(self._capabilities_task)
        return self._details

    def note_loaded(self, listing: Listing, engine: Engine) -> None:
        """Remembers what a model has turned out to be."""
        self._details[listing] = Details.of_engine(engine)

    def close(self) -> None:
        """Stops reading."""
        if self._capabilities_task is not None:
            self._capabilities_task.cancel()

    async def _able(self, listings: Mapping[str, Listing], purpose: Capability) -> set[str]:
        """The names of the models that can do `purpose`. It waits until all are known."""
        details = await self.details(listings.values(), None)
        able = {
            name
            for name, it in listings.items()
            if it in details and purpose in (details[it].capabilities or ())
        }
        if not able:
            message = f"No model of the library is for {purpose}. It has: {', '.join(listings) or 'none'}."
            raise ApiError("unsupported", message, "model")
        return able

    async def _read_capabilities(self, listings: list[Listing]) -> None:
        for listing in listings:
            if self._details[listing].capabilities is None:  # it may have been loaded meanwhile
                capabilities = await run_detached(partial(_capabilities, listing.spec), "cism-library")
                self._details[listing].capabilities = capabilities
                await run_detached(return_memory, "cism-trim")

    def _read(self) -> dict[str, Listing]:
        folders, stored, listings = dict(self._folders()), entries(), {}
        # Of the revisions of one repository, the default branch has the name.
        for entry in sorted(stored.values(), key=lambda entry: (not entry.revision, entry.created)):
            in_model_dir = not entry.named and entry.source in folders.values()
            if not in_model_dir and (entry.copies() or entry.has_source()):
                listings[entry.name] = self._listing(entry.name, str(entry.folder), entry)
        for name, folder in folders.items():
            with suppress(FileNotFoundError):  # it has been removed meanwhile
                entry = entry_for(folder)
                entry = stored.get(entry.key) or replace(entry, created=int(os.path.getmtime(folder)))
                listings[name] = self._listing(name, folder, replace(entry, source=folder))
        return dict(sorted(listings.items(), key=lambda item: item[0].lower()))

    def _listing(self, name: str, source: str, entry: Entry) -> Listing:
        spec = LoadSpec.of_another(name, source, self._settings).changed(local_files_only=True)
        version = entry.origin.digest
        if not entry.from_hub and not entry.named:
            files = [path for path in Path(entry.source or source).glob("*") if path.suffix in _DESCRIBING]
            version = str([file_stamp(path) for path in sorted(files) or [Path(entry.source or source)]])
        return Listing(spec.among_others(entry.precision), version, entry.created)

    def _folders(self) -> Iterator[tuple[str, str]]:
        """The name and the path of each model in --model-dir: NAME, or OWNER/NAME."""
        root = self._settings.model_dir

        def is_model(path: Path) -> bool:
            return is_model_folder(path) or first_files([path.name]) == [path.name]

        for child in Path(root).glob("[!.]*") if root else ():
            for folder in [child] if is_model(child) else filter(is_model, child.glob("[!.]*")):
                name = folder.relative_to(child.parent).as_posix()
                if name.isprintable() and (path := folder_in(root, name)):
                    yield name, path


def _outline(listings: Iterable[Listing]) -> dict[Listing, Details]:
    """Reads each model's details. One that cannot be opened is left out: its files may be arriving."""
    found = {}
    for listing in listings:
        with suppress(CismError):
            plan = listing.spec.plan()
            opened, model = plan.model, plan.model.checkpoint.architecture
            found[listing] = details = Details(model.model_type, opened.precision)
            details.parameters, details.hidden_size = model.parameters, model.hidden_size
            details.weight_bytes = Sizes.of(
                model, opened.precision, rounded=opened.checkpoint.rounded
            ).weight_bytes
            details.context_length = min(plan.options.context_length or model.max_context, model.max_context)
            if measured := opened.manifest and opened.manifest.from_original:
                details.divergence, details.divergence_metric = measured.divergence, measured.metric
    return found


def _capabilities(spec: LoadSpec) -> tuple[Capability, ...]:
    with suppress(CismError):
        return capabilities_of(spec.plan().model.checkpoint, spec.engine_options.chat_template)
    return ()


def _choose(name: str | None, names: Collection[str]) -> str:
    known = sorted(names)
    if name and (found := full_name(name, known)):
        return found
    if not name and len(known) == 1:
        return known[0]
    if not name and known:
        raise ApiError("invalid_parameter", f"Say which `model` to use: {', '.join(known)}.", "model")
    raise missing_model(name, known, on_demand=True)
