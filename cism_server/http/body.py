"""JSON in and out: request bodies are read leniently and within limits."""

import asyncio
from typing import TypeVar

import msgspec
from aiohttp import web

from cism_core import parse_json
from cism_server.serving.errors import ApiError
from cism_server.settings import SETTINGS

T = TypeVar("T")

MAX_BODY_BYTES = 8 * 2**20

_INLINE_BYTES = 16 * 2**10  # a body up to this size parses faster than a thread wakes


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


async def read_body(request: web.Request, shape: type[T]) -> T:
    """The body as a `shape`, whatever its content type says."""
    timeout = request.app[SETTINGS].client_timeout
    data = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for part in request.content.iter_any():
                data += part
                if max(len(data), request.content_length or 0) > MAX_BODY_BYTES:
                    raise ApiError(
                        "request_too_large", f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
                    )
    except TimeoutError:
        raise ApiError("request_timeout", f"The body did not arrive within {timeout:g} s.") from None
    except web.RequestPayloadError:
        raise ApiError("invalid_request", "The body does not match its length or encoding headers.") from None
    if len(data) <= _INLINE_BYTES:
        return parse_json(bytes(data) or b"{}", shape)
    return await asyncio.to_thread(parse_json, bytes(data), shape)
