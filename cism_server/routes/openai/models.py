"""`/v1/models`, and the OpenAI routes that need another kind of model."""

from datetime import UTC, datetime

import msgspec
from aiohttp import web
from msgspec import UNSET, UnsetType

from cism_core.api.options import Capability
from cism_server.errors import unsupported
from cism_server.http.body import json_response
from cism_server.http.dialects import is_anthropic
from cism_server.http.keys import SERVICE
from cism_server.http.openapi import describe
from cism_server.models.library import Details, Listing
from cism_server.models.names import full_name, missing_model
from cism_server.models.registry import ServedModel
from cism_server.requests.service import Service
from cism_server.routes.anthropic.models import AnthropicModel, AnthropicModelPage

routes = web.RouteTableDef()


class ModelCard(msgspec.Struct, tag_field="object", tag="model"):
    """A model. One that is loaded says how; the others lack most of the optional fields."""

    id: str
    created: int
    owned_by: str
    loaded: bool
    on_demand: bool  # whether it comes and goes by itself
    precision: str
    context_length: int | UnsetType = UNSET
    act_precision: str | UnsetType = UNSET
    kv_precision: str | UnsetType = UNSET
    divergence: float | UnsetType | None = UNSET
    divergence_metric: str | UnsetType | None = UNSET
    quantization: str | UnsetType = UNSET
    threads: int | UnsetType = UNSET
    kernel: str | UnsetType = UNSET
    architecture: str | UnsetType = UNSET
    weight_mb: float | UnsetType = UNSET
    random_weights: bool | UnsetType = UNSET
    page_lock_bytes: int | UnsetType = UNSET
    keep_warm: float | UnsetType = UNSET
    draft_model: str | UnsetType | None = UNSET
    capabilities: list[Capability] | UnsetType = UNSET
    parent: str | UnsetType = UNSET  # the base of a name that `cism create` made


class ModelList(msgspec.Struct, tag_field="object", tag="list"):
    """The models that are loaded, and then those that a request would load."""

    data: list[ModelCard]


async def model_cards(service: Service) -> dict[str, ModelCard]:
    """Describes each model that a request may name."""
    models, listings = service.registry.models, await service.library.listings()
    details = await service.library.details([listings[name] for name in listings if name not in models])
    cards = {name: _loaded_card(model) for name, model in models.items()}
    for name, listing in listings.items():
        cards.setdefault(name, _listed_card(listing, details.get(listing)))
    for preset, base in service.presets_of(cards):
        cards[preset.name] = msgspec.structs.replace(
            cards[base], id=preset.name, created=preset.created, parent=base
        )
    return cards


def _loaded_card(model: ServedModel) -> ModelCard:
    serving = {
        "id": model.name,
        "created": model.created,
        "owned_by": "cism",
        "loaded": True,
        "on_demand": model.on_demand,
        "page_lock_bytes": model.locked_bytes,
        "keep_warm": model.keep_warm,
    }
    return msgspec.convert(msgspec.structs.asdict(model.engine.info) | serving, ModelCard)


def _listed_card(listing: Listing, details: Details | None) -> ModelCard:
    spec = listing.spec
    card = ModelCard(
        spec.name, listing.created, "cism", loaded=False, on_demand=True, precision=str(spec.preferred)
    )
    if details:
        card.precision, card.architecture = details.precision, details.architecture
        card.divergence, card.divergence_metric = details.divergence, details.divergence_metric
        card.capabilities = UNSET if details.capabilities is None else list(details.capabilities)
    return card


def _for_anthropic(card: ModelCard) -> AnthropicModel:
    # The prompt and the reply share the context, so that is the limit of each.
    limit = None if card.context_length is UNSET else card.context_length
    return AnthropicModel(card.id, card.id, datetime.fromtimestamp(card.created, UTC), limit, limit)


@routes.get("/v1/models")
@describe(reply=ModelList)
async def list_models(request: web.Request) -> web.Response:
    """The models that a request may name."""
    cards = list((await model_cards(request.app[SERVICE])).values())
    if is_anthropic(request):
        first, last = (cards[0].id, cards[-1].id) if cards else (None, None)
        return json_response(AnthropicModelPage([_for_anthropic(card) for card in cards], first, last))
    return json_response(ModelList(cards))


@routes.get("/v1/models/{id:.+}")
@describe(reply=ModelCard)
async def get_model(request: web.Request) -> web.Response:
    """One model. Asking does not load it."""
    service, name = request.app[SERVICE], request.match_info["id"]
    cards = await model_cards(service)
    if found := full_name(name, cards):
        return json_response(_for_anthropic(cards[found]) if is_anthropic(request) else cards[found])
    raise missing_model(name, cards, service.settings.on_demand)


@routes.post("/v1/{feature:moderations|(audio|images)/[a-z]+}")
async def _lacking(request: web.Request) -> web.Response:
    raise unsupported(request.path, None, "It generates, embeds, reranks, classifies and transcribes.")
