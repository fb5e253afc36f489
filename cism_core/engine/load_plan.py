"""An engine that is about to be loaded: its models are open, so the memory that it needs is known."""

from pathlib import Path
from typing import Any, Self

import msgspec

from cism_core.api.options import EngineOptions, LoadOptions, Precision, Progress
from cism_core.models.architecture import Architecture
from cism_core.runtime.memory import Footprint, Sizes, footprint_of, tower_bytes
from cism_core.speculation.draft_model import open_draft_model
from cism_core.store.opening import OpenedModel, open_model


class LoadPlan(msgspec.Struct, frozen=True):
    """What `Engine` loads."""

    model: OpenedModel
    draft: OpenedModel | None
    loading: LoadOptions
    options: EngineOptions

    @property
    def footprint(self) -> Footprint:
        """The memory that the engine may come to use. Before packing, its KV cache counts as fp16."""
        kv_precision = self.loading.kv_precision or self.model.kv_precision
        footprint = self._footprint_with(kv_precision)
        if kv_precision or self.model.precision == "fp32" or self.loading.random_weights:
            return footprint
        # Packing may yet choose int8. The same cache then holds more tokens, and so must the draft model's.
        return msgspec.structs.replace(footprint, draft_ratio=self._footprint_with("int8").draft_ratio)

    def _footprint_with(self, kv_precision: str | None) -> Footprint:
        context_length, draft = self.options.context_length, self.draft
        architecture = self.model.checkpoint.for_context(context_length).architecture
        served = _sizes(self.model, architecture, kv_precision)
        drafting = _sizes(draft, draft.checkpoint.architecture, draft.kv_precision) if draft else None
        return footprint_of(served, drafting, context_length)

    def configured(self, **options: Any) -> Self:
        """The same models with other `EngineOptions`."""
        return msgspec.structs.replace(self, options=msgspec.structs.replace(self.options, **options))


def plan_load(
    model: str | Path,
    loading: LoadOptions,
    options: EngineOptions,
    progress: Progress | None = None,
    preferred: Precision | None = None,
) -> LoadPlan:
    """Opens a model and its draft model. It may download, but reads no weights. See `open_model`."""
    opened, draft = open_model(model, loading, progress, preferred=preferred), None
    if options.draft_model and opened.checkpoint.architecture.writes_text:
        draft = open_draft_model(options.draft_model, loading, progress)
    return LoadPlan(opened, draft, loading, options)


def estimate_footprint(model: str | Path, loading: LoadOptions, options: EngineOptions) -> Footprint:
    """The memory of the engine that these options would load."""
    return plan_load(model, loading, options).footprint


def _sizes(model: OpenedModel, architecture: Architecture, kv_precision: str | None) -> Sizes:
    """Those of a model that is not loaded. The weights' is exact once they have been packed."""
    sizes = Sizes.of(architecture, model.precision, kv_precision, rounded=model.checkpoint.rounded)
    if tower := model.checkpoint.tower:
        sizes = sizes._replace(tower_bytes=tower_bytes(tower.modality, architecture, model.precision))
    return sizes._replace(weight_bytes=model.manifest.layout.size) if model.manifest else sizes
