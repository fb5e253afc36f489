"""JSON in and out: request bodies are read leniently and within limits."""

import asyncio
import io
from collections.abc import Callable
from typing import TypeVar

import msgspec
from aiohttp import web

from cism_core import parse_json
from cism_server.http.admission import CLAIM
from cism_server.http.keys import SETTINGS
from cism_server.serving.errors import ApiError
from cism_server.serving.lanes import MEDIUM_BYTES

T = TypeVar("T")

MAX_BODY_BYTES = 8 * 2**20


def json_response(value: object, status: int = 200) -> web.Response:
    """A response that holds `value` as JSON. It is encoded on the loop, so it should be small."""
    return encoded_response(msgspec.json.encode(value), status)


def encoded_response(json: bytes, status: int = 200) -> web.Response:
    """A response that holds JSON which is already encoded."""
    # A file is sent in pieces, and never copied.
    body = io.BytesIO(json) if len(json) > MEDIUM_BYTES else json
    return web.Response(body=body, status=status, content_type="application/json")


async def read_body(request: web.Request, shape: type[T]) -> T:
    """The body as a `shape`, whatever its content type says."""
    timeout, claim = request.app[SETTINGS].client_timeout, request[CLAIM]
    data = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for part in request.content.iter_any():
                data += part
                if max(len(data), request.content_length or 0) > MAX_BODY_BYTES:
                    raise ApiError(
                        "request_too_large", f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
                    )
                claim.receive(len(part))
    except TimeoutError:
        raise ApiError("request_timeout", f"The body did not arrive within {timeout:g} s.") from None
    except web.RequestPayloadError:
        raise ApiError("invalid_request", "The body does not match its length or encoding headers.") from None
    await claim.wait_for_room()
    return await claim.run(lambda: parse_json(bytes(data) or b"{}", shape))


async def translate(request: web.Request, work: Callable[[], T]) -> T:
    """Runs a pass over a body that has been read: at once if the body is small, else off the event loop."""
    return await request[CLAIM].run(work)
