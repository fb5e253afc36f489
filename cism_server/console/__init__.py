"""The console: static files that hold no key, and fetch nothing from elsewhere."""

from pathlib import Path

from aiohttp import web

from cism_core.api.options import PRECISIONS
from cism_server.http.body import json_response
from cism_server.http.guards import public
from cism_server.http.keys import SETTINGS

routes = web.RouteTableDef()

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in Path(__file__).with_name("static").iterdir() if file.suffix in _TYPES}
_HEADERS = {
    # With trusted types required, the browser itself refuses to parse a string as markup.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@routes.get("/console/setup.json")
@public
async def _setup(request: web.Request) -> web.Response:
    return json_response({"key_required": bool(request.app[SETTINGS].api_key), "precisions": PRECISIONS})


@routes.get("/")
@routes.get("/console/{name}")
@public
async def _static(request: web.Request) -> web.Response:
    file = _FILES.get(request.match_info.get("name", "index.html"))
    if file is None:
        raise web.HTTPNotFound
    return web.Response(
        body=file.read_bytes(), content_type=_TYPES[file.suffix], charset="utf-8", headers=_HEADERS
    )
