"""`/v1/models`, and the OpenAI routes that need another kind of model."""

import msgspec
from aiohttp import web

from cism_core import Capability
from cism_server.http.body import json_response
from cism_server.http.keys import SERVICE
from cism_server.http.openapi import describe
from cism_server.serving.errors import unsupported
from cism_server.serving.registry import ServedModel

routes = web.RouteTableDef()


class ModelCard(msgspec.Struct, tag_field="object", tag="model"):
    """A loaded model, and how it was loaded."""

    id: str
    created: int
    owned_by: str
    context_length: int
    precision: str
    act_precision: str
    kv_precision: str
    quantization: str
    threads: int
    kernel: str
    architecture: str
    weight_mb: float
    random_weights: bool
    page_lock_bytes: int
    keep_warm: float
    draft_model: str | None
    capabilities: list[Capability]


class ModelList(msgspec.Struct, tag_field="object", tag="list"):
    """The loaded models."""

    data: list[ModelCard]


def model_card(model: ServedModel) -> ModelCard:
    """Describes a served model."""
    serving = {
        "id": model.name,
        "created": model.created,
        "owned_by": "cism",
        "page_lock_bytes": model.locked_bytes,
        "keep_warm": model.keep_warm,
    }
    return msgspec.convert(msgspec.structs.asdict(model.engine.info) | serving, ModelCard)


@routes.get("/v1/models")
@describe(reply=ModelList)
async def list_models(request: web.Request) -> web.Response:
    """The loaded models."""
    return json_response(
        ModelList([model_card(model) for model in request.app[SERVICE].registry.models.values()])
    )


@routes.get("/v1/models/{id:.+}")
@describe(reply=ModelCard)
async def get_model(request: web.Request) -> web.Response:
    """One loaded model."""
    return json_response(model_card(request.app[SERVICE].registry.get(request.match_info["id"])))


@routes.post("/v1/{feature:moderations|(audio|images)/[a-z]+}")
async def _lacking(request: web.Request) -> web.Response:
    raise unsupported(request.path, None, "It generates, embeds and reranks text.")
