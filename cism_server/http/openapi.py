"""`/openapi.json`, generated from the routes and the structs that they read and write.

A handler without a docstring is left out.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from cism_server.http.body import json_response
from cism_server.http.dialects import is_anthropic_path, is_ollama_path
from cism_server.http.errors import AnthropicErrorReply, ErrorReply, OllamaErrorReply
from cism_server.http.guards import KEY_HEADER, PUBLIC, H, public
from cism_server.version import package_version

routes = web.RouteTableDef()


class _Shapes(NamedTuple):
    body: object = None
    reply: object = None
    chunk: object = None
    status: int = 200
    is_form: bool = False


_shapes: dict[object, _Shapes] = {}


def describe(
    body: object = None,
    reply: object = None,
    *,
    chunk: object = None,
    status: int = 200,
    is_form: bool = False,
) -> Callable[[H], H]:
    """Records the types of a handler's body, reply and streamed chunks. Its docstring is the summary."""

    def record(handler: H) -> H:
        _shapes[handler] = _Shapes(body, reply, chunk, status, is_form)
        return handler

    return record


@routes.get("/openapi.json")
@public
async def openapi(request: web.Request) -> web.Response:
    """This description of the API."""
    used = [kind for shapes in _shapes.values() for kind in shapes[:3] if kind is not None]
    kinds = [ErrorReply, AnthropicErrorReply, OllamaErrorReply, *used]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(kinds, schemas, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in request.app.router.routes():
        if route.resource is not None and route.method in ("GET", "POST", "DELETE") and route.handler.__doc__:
            path = route.resource.canonical
            paths.setdefault(path, {})[route.method.lower()] = _operation(path, route.handler, schema_of)
    return json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": "CISM", "version": package_version()},
            "paths": paths,
            "components": {
                "schemas": components,
                "securitySchemes": {
                    "key": {"type": "http", "scheme": "bearer"},
                    "header_key": {"type": "apiKey", "in": "header", "name": KEY_HEADER},
                },
            },
        }
    )


def _operation(path: str, handler: object, schema_of: dict[object, dict[str, Any]]) -> dict[str, Any]:
    def content(json: object, events: object = None) -> dict[str, Any]:
        kinds = {"application/json": json, "text/event-stream": events}
        return {media: {"schema": schema_of[kind]} for media, kind in kinds.items() if kind is not None}

    shapes = _shapes.get(handler, _Shapes())
    error: type = AnthropicErrorReply if is_anthropic_path(path) else ErrorReply
    error = OllamaErrorReply if is_ollama_path(path) else error
    operation = {
        "summary": (inspect.getdoc(handler) or "").partition("\n")[0],
        "security": [] if handler in PUBLIC else [{"key": []}, {"header_key": []}],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {
            str(shapes.status): {"description": "Success", "content": content(shapes.reply, shapes.chunk)},
            "default": {"description": "An error", "content": content(error)},
        },
    }
    if shapes.body is not None:
        media = "multipart/form-data" if shapes.is_form else "application/json"
        operation["requestBody"] = {"required": True, "content": {media: {"schema": schema_of[shapes.body]}}}
    return operation
