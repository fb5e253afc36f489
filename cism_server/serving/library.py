"""The models on this machine that a request may load: those that are prepared, and those in --model-dir."""

import os
from collections.abc import Collection
from pathlib import Path

import msgspec

from cism_server.serving.errors import ApiError
from cism_server.serving.names import full_name, missing_model
from cism_server.serving.recipe import Recipe, folder_in
from cism_server.serving.threads import run_detached
from cism_server.settings import Settings


class Listing(msgspec.Struct, frozen=True):
    """A model of the library, and how a request would load it."""

    recipe: Recipe
    created: int


class Library:
    """Reads the disk each time that it is asked, so it sees at once what was prepared or removed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def listings(self) -> dict[str, Listing]:
        """Its models by name. There are none unless the server loads on demand."""
        return await run_detached(self._read, "cism-library") if self._settings.on_demand else {}

    async def find(self, name: str | None, loaded: Collection[str]) -> str:
        """The full name of one of its models, or of a `loaded` one. With no name, that of the only one."""
        known = sorted({*loaded, *await self.listings()})
        if name and (found := full_name(name, known)):
            return found
        if not name and len(known) == 1:
            return known[0]
        if not name and known:
            raise ApiError("invalid_parameter", f"Say which `model` to use: {', '.join(known)}.", "model")
        raise missing_model(name, known, on_demand=True)

    async def recipe(self, name: str) -> Recipe:
        """How to load the model of this full name, without a download."""
        listings = await self.listings()
        if name not in listings:
            raise missing_model(name, listings, on_demand=True)
        return listings[name].recipe

    def _read(self) -> dict[str, Listing]:
        return {listing.recipe.name: listing for listing in self._folders()}

    def _folders(self) -> list[Listing]:
        root = self._settings.model_dir
        if root is None:
            return []
        found = []
        for config in sorted([*Path(root).glob("*/config.json"), *Path(root).glob("*/*/config.json")]):
            name = config.parent.relative_to(root).as_posix()
            if source := folder_in(root, name):
                recipe = Recipe.of_another(name, source, self._settings, shares_precision=True)
                found.append(Listing(recipe.changed(local_files_only=True), int(os.path.getmtime(source))))
        return found
