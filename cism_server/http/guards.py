"""Who may call: the API key, browser origins, host names, and the operator's routes."""

import hashlib
import hmac
from collections.abc import Callable, Sequence
from typing import TypeVar

from aiohttp import HttpVersion11, hdrs, web
from aiohttp.typedefs import Handler
from yarl import URL

from cism_server.errors import ApiError
from cism_server.http.keys import CALLER, SETTINGS
from cism_server.settings import Settings, is_loopback

H = TypeVar("H", bound=Callable[..., object])

KEY_HEADER = "x-api-key"  # where Anthropic's clients send the key

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip")  # by their beginnings

PUBLIC: set[object] = set()
_OPERATOR: set[object] = set()
ALWAYS_OPEN: set[object] = set()


def public(handler: H) -> H:
    """Marks a handler that needs no key, and is always open."""
    PUBLIC.add(handler)
    return always_open(handler)


def operator(handler: H) -> H:
    """Marks a handler that only a caller on this machine may use, unless the server has a key."""
    _OPERATOR.add(handler)
    return handler


def always_open(handler: H) -> H:
    """Marks a handler that answers while the server starts and stops, too."""
    ALWAYS_OPEN.add(handler)
    return handler


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Refuses a caller whose host, origin or key is not allowed, and answers preflights."""
    settings = request.app[SETTINGS]
    local = _is_local(request, settings)
    if local:
        _check_host(request, settings)
    if hdrs.ORIGIN in request.headers:
        if not _origin_allowed(request):
            raise ApiError("forbidden", "This origin may not call the server. Add it with --allow-origin.")
        if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            return _preflight(request)
    target = request.match_info.handler
    request[CALLER] = ""
    if target in PUBLIC:
        pass
    elif settings.api_key:
        request[CALLER] = _digest(_find_key(request, settings.api_key))
    elif not local and not settings.no_api_key:
        raise ApiError("forbidden", "Beyond loopback, the server needs `api_key`, or else `no_api_key`.")
    elif target in _OPERATOR and (not local or _is_forwarded(request)):
        message = "Beyond loopback or behind a proxy, this route needs the server to run with --api-key."
        raise ApiError("forbidden", message)
    return await handler(request)


async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Lets an allowed origin read the reply. Runs as headers go out, so streams and errors get them too."""
    if hdrs.ORIGIN in request.headers and _origin_allowed(request):
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = request.headers[hdrs.ORIGIN]
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "Retry-After, X-Request-Id, Request-Id"
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)


def _is_local(request: web.Request, settings: Settings) -> bool:
    # A program that embeds the app may bind it elsewhere than `host` says, so ask the socket too.
    address = request.get_extra_info("sockname")
    return is_loopback(settings.host) and (not isinstance(address, tuple) or is_loopback(address[0]))


def _is_forwarded(request: web.Request) -> bool:
    """Whether a proxy has passed the request on. nginx may add no header, but then it speaks HTTP/1.0."""
    return (
        any(name.lower().startswith(_PROXY_HEADERS) for name in request.headers)
        or not is_loopback(_host_name(request.headers.get(hdrs.HOST, "localhost").lower()))
        or request.version < HttpVersion11
    )


def _check_host(request: web.Request, settings: Settings) -> None:
    """Refuses DNS rebinding: a page that points its name at 127.0.0.1 still sends it as `Host`."""
    host = request.headers.get(hdrs.HOST, "localhost").lower()
    name = _host_name(host)
    if not is_loopback(name) and {"*", host, name}.isdisjoint(map(str.lower, settings.allow_host)):
        raise ApiError("forbidden", "The Host header names another server. Add it with --allow-host.")


def _host_name(header: str) -> str:
    """The name in a `Host` header, without port or brackets. Empty if the header is malformed."""
    try:
        url = URL.build(authority=header)
        return "" if "@" in header else url.raw_host or ""
    except ValueError:
        return ""


def _origin_allowed(request: web.Request) -> bool:
    origin, host = request.headers[hdrs.ORIGIN].lower(), request.headers.get(hdrs.HOST, "").lower()
    allowed = {entry.lower().rstrip("/") for entry in request.app[SETTINGS].allow_origin}
    return "*" in allowed or origin in allowed or origin in (f"http://{host}", f"https://{host}")


def _preflight(request: web.Request) -> web.Response:
    headers = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST, DELETE",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ""),
        hdrs.ACCESS_CONTROL_MAX_AGE: "600",
    }
    return web.Response(status=204, headers=headers)


def _digest(key: str) -> str:
    return hashlib.blake2b(
        key.encode(errors="surrogateescape"), digest_size=32, person=b"cism key"
    ).hexdigest()


def _find_key(request: web.Request, keys: Sequence[str]) -> str:
    """The key that a request holds. Claude Code can send both headers, and only one of them be meant."""
    scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    for offered in (token if scheme.lower() == "bearer" else "", request.headers.get(KEY_HEADER, "")):
        for key in keys:
            if hmac.compare_digest(_digest(offered.strip()), _digest(key)):
                return key
    message = f"Send the server's API key as `Authorization: Bearer KEY`, or as `{KEY_HEADER}: KEY`."
    raise ApiError("invalid_api_key", message)
