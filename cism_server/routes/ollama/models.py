"""Ollama's routes that describe models, and those that would change its store."""

import hashlib
import json
import time
from datetime import UTC, datetime
from typing import Any

import msgspec
from aiohttp import web

from cism_core.store.presets import Preset, find_preset
from cism_server.errors import unsupported
from cism_server.http.body import json_response, read_body
from cism_server.http.keys import SERVICE
from cism_server.http.openapi import describe
from cism_server.models.library import Details
from cism_server.requests.service import Service
from cism_server.version import package_version

routes = web.RouteTableDef()

_API_VERSION = (
    "0.13.0"  # of Ollama, whose routes these are. Clients compare it with the least that they need.
)
_FOR_EVER = 200 * 365 * 86_400
_CAPABILITIES = {"infill": "insert"} | {
    it: it for it in ("completion", "tools", "thinking", "vision", "embedding")
}
_OLLAMAS_NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
_COMMANDS = {
    "pull": "cism prepare MODEL",
    "push": "cism prepare MODEL --output FOLDER",
    "create": "cism create NAME -f Modelfile",
    "blobs": "cism create NAME -f Modelfile",
    "copy": "cism create NAME --from MODEL",
    "delete": "cism rm MODEL",
}


class OllamaModel(msgspec.Struct, omit_defaults=True):
    """A model. One that is loaded has the last three fields in `/api/ps`."""

    name: str
    model: str
    modified_at: datetime
    size: int
    digest: str
    details: dict[str, Any]
    expires_at: datetime | None = None
    size_vram: int | None = None
    context_length: int | None = None


class OllamaModels(msgspec.Struct):
    """Some models."""

    models: list[OllamaModel]


class ShowRequest(msgspec.Struct):
    """The model to describe."""

    model: str | None = None
    name: str | None = None  # as older clients have it


async def _all_details(service: Service) -> dict[str, tuple[int, Details]]:
    """When each model was made, and what it is."""
    models, listings = service.registry.models, await service.library.listings()
    details = await service.library.details([listings[name] for name in listings if name not in models])
    found = {name: (it.created, details[it]) for name, it in listings.items() if it in details}
    return found | {name: (model.created, Details.of_engine(model.engine)) for name, model in models.items()}


def _model(name: str, created: int, details: Details) -> OllamaModel:
    tagged = name if ":" in name else f"{name}:latest"
    count = details.parameters
    about = {
        "parent_model": "",
        "format": "cism",
        "family": details.architecture,
        "families": [details.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": details.precision,
    }
    digest = hashlib.sha256(f"{name!a} {details.precision}".encode()).hexdigest()
    return OllamaModel(
        tagged, tagged, datetime.fromtimestamp(created, UTC), details.weight_bytes, digest, about
    )


@routes.get("/api/tags")
@describe(reply=OllamaModels)
async def tags(request: web.Request) -> web.Response:
    """The models that a request may name, as Ollama lists them."""
    service = request.app[SERVICE]
    found = await _all_details(service)
    models = [_model(name, *each) for name, each in found.items()]
    models += [_model(it.name, it.created, found[base][1]) for it, base in service.presets_of(found)]
    return json_response(OllamaModels(models))


@routes.get("/api/ps")
@describe(reply=OllamaModels)
async def running(request: web.Request) -> web.Response:
    """The loaded models, as Ollama lists them."""
    service, models = request.app[SERVICE], []
    for served in service.registry.models.values():
        model = _model(served.name, served.created, Details.of_engine(served.engine))
        left = min(served.seconds_left(service.settings.idle_unload), _FOR_EVER)
        model.expires_at = datetime.fromtimestamp(time.time() + left, UTC)
        model.size, model.size_vram = served.reservation.size, 0
        model.context_length = served.engine.context_length
        models.append(model)
    return json_response(OllamaModels(models))


@routes.post("/api/show")
@describe(ShowRequest)
async def show(request: web.Request) -> web.Response:
    """What a model is and can do, as Ollama says it. Asking does not load it."""
    body, service = await read_body(request, ShowRequest), request.app[SERVICE]
    asked = body.model or body.name
    name = await service.find(asked)
    created, details = (await _all_details(service)).get(name) or (0, Details("unknown", "unknown"))
    preset = (name != asked and find_preset(asked)) or Preset(name=name, base=name, created=created)
    parameters = [
        f"{_OLLAMAS_NAMES.get(key, key)} {json.dumps(each)}"
        for key, value in preset.sampling.items()
        for each in (value if isinstance(value, list) else [value])
    ]
    lines = [f"FROM {name}", *[f'SYSTEM """{preset.system}"""'] * bool(preset.system)]
    lines += [f"PARAMETER {parameter}" for parameter in parameters]
    lines += [f'MESSAGE {turn.role} """{turn.content}"""' for turn in preset.messages]
    model, family = _model(preset.name, preset.created, details), details.architecture
    return json_response(
        {
            "modelfile": "\n".join(lines) + "\n",
            "parameters": "\n".join(parameters),
            "template": "",
            "system": preset.system,
            "messages": preset.messages,
            "modified_at": model.modified_at,
            "details": model.details,
            "model_info": {
                "general.architecture": family,
                "general.basename": preset.name,
                "general.parameter_count": details.parameters,
                f"{family}.context_length": details.context_length,
                f"{family}.embedding_length": details.hidden_size,
            },
            "capabilities": [_CAPABILITIES[it] for it in details.capabilities or () if it in _CAPABILITIES],
        }
    )


@routes.get("/api/version")
@describe()
async def version(request: web.Request) -> web.Response:
    """The version of Ollama whose API this is, and CISM's own."""
    return json_response({"version": _API_VERSION, "cism_version": package_version()})


@routes.route("*", "/api/{action:pull|push|create|copy|delete|blobs}{rest:(/.*)?}")
async def _change_the_store(request: web.Request) -> web.Response:
    advice = f"On its machine, run `{_COMMANDS[request.match_info['action']]}`."
    raise unsupported("changing its models through Ollama's API", None, advice)
