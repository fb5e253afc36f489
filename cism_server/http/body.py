"""JSON in and out: request bodies are read leniently and within limits."""

import asyncio
import codecs
import io
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from cism_core import Priority
from cism_core.text.json_input import parse_json
from cism_server.errors import ApiError
from cism_server.http.admission import QUOTA
from cism_server.http.keys import SETTINGS
from cism_server.requests.lanes import MEDIUM_BYTES, Quota

T = TypeVar("T")

MAX_BODY_BYTES = 8 * 2**20
MAX_BODY_WITH_PICTURES = 64 * 2**20
_ESCAPED = 1.125  # what a byte of base64 may take in JSON, whose writers may escape `/`, `+` and newlines


class _Prioritised(msgspec.Struct):
    priority: float | str = Priority.NORMAL


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    """A response that holds `value` as JSON. A large value should come as bytes, encoded off the loop."""
    json = value if isinstance(value, bytes) else msgspec.json.encode(value)
    # aiohttp sends a file object in pieces, where it would copy bytes whole.
    body = io.BytesIO(json) if len(json) > MEDIUM_BYTES else json
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def read_body(request: web.Request, shape: type[T], *, pictures: bool = False) -> T:
    """The body as a `shape`, whatever its content type says.

    With `pictures` it may be larger, and the caller must then `check_text_size`.
    """
    quota, data = request[QUOTA], await _read_bytes(request, pictures)
    await quota.wait_for_room(_priority_in(data))
    return await quota.run(lambda: parse_json(bytes(data) or b"{}", shape))


def check_text_size(quota: Quota, picture_bytes: int) -> None:
    """Refuses a body that is large for another reason than its pictures."""
    if quota.body_bytes - picture_bytes * _ESCAPED > MAX_BODY_BYTES:
        raise _too_large(pictures=True)


async def _read_bytes(request: web.Request, pictures: bool) -> bytearray:
    timeout, quota = request.app[SETTINGS].client_timeout, request[QUOTA]
    data, most, commas = bytearray(), MAX_BODY_WITH_PICTURES if pictures else MAX_BODY_BYTES, 0
    try:
        async with asyncio.timeout(timeout):
            async for part in request.content.iter_any():
                data += part
                commas += part.count(b",")  # base64 has none, and each may become an object when parsed
                if max(len(data), request.content_length or 0) > most or 2 * commas > MAX_BODY_BYTES:
                    raise _too_large(pictures)
                quota.receive(len(part))
    except TimeoutError:
        raise ApiError("request_timeout", f"The body did not arrive within {timeout:g} s.") from None
    except web.RequestPayloadError:
        raise ApiError("invalid_request", "The body does not match its length or encoding headers.") from None
    return data


def _too_large(pictures: bool) -> ApiError:
    more = f" for text, or {MAX_BODY_WITH_PICTURES >> 20} MiB with pictures" if pictures else ""
    return ApiError("request_too_large", f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB{more}.")


def _priority_in(data: bytearray) -> int:
    """The `priority` of a body that has yet to be parsed. An invalid one is left for the route to refuse."""
    # Skipping the other fields builds nothing, so it takes a few milliseconds for the largest body.
    with suppress(msgspec.DecodeError, ValueError, KeyError, OverflowError, RecursionError):
        if b'"priority"' in data:
            given = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=_Prioritised).priority
            return Priority[given.upper()] if isinstance(given, str) else Priority(int(given))
    return Priority.NORMAL
