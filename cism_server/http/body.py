"""JSON in and out: request bodies are read leniently and within limits."""

import asyncio
import codecs
import re
from typing import TypeVar

import msgspec
import numpy as np
from aiohttp import web

from cism_server.serving.errors import ApiError
from cism_server.settings import SETTINGS

T = TypeVar("T")

MAX_BODY_BYTES = 8 * 2**20
MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 200_000  # building millions of arrays would hold the GIL for seconds

_INLINE_BYTES = 16 * 2**10  # a body up to this size parses faster than a thread wakes
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:%b(?!\\u[dD]%b)|%b(?<!\\u[dD]%b\\u[dD]%b))" % (_HIGH, _LOW, _LOW, _HIGH, _LOW)
)
_FIELD_PATH = re.compile(r" - at (?:`key` in )?`\$\.(.+)`$|missing required field `(.+)`$")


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


def parse_json(data: bytes, shape: type[T], field: str | None = None) -> T:
    """Parse a body, or the JSON held in its `field`."""
    data = data.removeprefix(codecs.BOM_UTF8)
    subject = f"`{field}`" if field else "The body"
    _check_structure(data, subject, field)
    if _SURROGATE.search(data):
        # With escaped backslashes respelled, every backslash left starts an escape.
        data = _LONE_SURROGATE.sub(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"))
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        path = _FIELD_PATH.search(str(error))  # msgspec gives the place only in its message
        param = field or (path and (path[1] or path[2]))
        if param is None:
            raise ApiError("invalid_request", f"The body must be a JSON object. {error}.") from None
        reason = str(error).partition(" - at `")[0]
        raise ApiError("invalid_parameter", f"Invalid `{param}`: {reason}.", param) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError("invalid_request", f"{subject} is not valid JSON: {error}.", field) from None


def _check_structure(data: bytes, subject: str, field: str | None) -> None:
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return
    unescaped = data.replace(rb"\\", b"").replace(rb"\"", b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError("invalid_request", f"{subject} is nested more than {MAX_JSON_DEPTH} deep.", field)
    if np.count_nonzero(opens) > MAX_JSON_CONTAINERS:
        message = f"{subject} holds more than {MAX_JSON_CONTAINERS} arrays and objects."
        raise ApiError("invalid_request", message, field)
