"""Writing to clients that may have stopped reading: whole replies, and server-sent events."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Self

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from cism_server.http.dialects import is_anthropic, is_ollama_path
from cism_server.http.keys import SETTINGS

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
# JSON allows these in a string, but a client that calls `splitlines` would cut an event at them.
_LINE_BREAKS = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "\x85\u2028\u2029"]
_encode = msgspec.json.Encoder().encode


def json_line(data: object) -> bytes:
    """`data` as one line of JSON, with its newline."""
    line = _encode(data)
    if not line.isascii():
        for raw, escaped in _LINE_BREAKS:
            line = line.replace(raw, escaped)
    return line + b"\n"


def event(data: object, name: str | None = None) -> bytes:
    """A server-sent event that holds `data` as JSON."""
    line = json_line(data)
    return b"event: %b\ndata: %b\n" % (name.encode(), line) if name else b"data: %b\n" % line


@web.middleware
async def deliver(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Finishes each reply here, since aiohttp would wait for the client without end."""
    response = await handler(request)
    with suppress(ConnectionError):
        await _in_time(request, _finish(request, response))
    if isinstance(response, web.Response):
        response.body = None  # an idle connection keeps its last response
    return response


async def send_in_pieces(
    request: web.Request, pieces: Iterable[bytes], headers: Mapping[str, str]
) -> web.StreamResponse:
    """Sends JSON that is too large to hold, as fast as the client reads. Others run between its pieces."""
    response = web.StreamResponse(headers={"Content-Type": "application/json", **headers})
    with suppress(ConnectionError):
        await response.prepare(request)
        for piece in pieces:
            await _in_time(request, response.write(piece))
            await asyncio.sleep(0)
    return response


async def _finish(request: web.Request, response: web.StreamResponse) -> None:
    await response.prepare(request)
    await response.write_eof()
    if request.transport is not None and request.transport.get_write_buffer_size():
        request.transport.set_write_buffer_limits(0)  # makes `drain` wait for the last byte
        await request.writer.drain()


async def _in_time(request: web.Request, write: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(request.app[SETTINGS].client_timeout):
            await write
    except TimeoutError:
        if request.transport is not None:
            request.transport.abort()
        raise ConnectionResetError("the client stopped reading") from None


class EventStream:
    """A response of server-sent events that sends comments, or pings, while it has nothing else to send."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_STREAM_HEADERS)
        self._ping = event({"type": "ping"}, "ping") if is_anthropic(request) else b": keep-alive\n\n"
        if is_ollama_path(request.path):  # it has lines of JSON, which may start with spaces
            self.response.content_type, self._ping = "application/x-ndjson", b" "
        self.heartbeat: Callable[[], bytes] = bytes  # gives an event to send in place of a comment, if any
        self._request = request
        self._loop = asyncio.get_running_loop()
        self._last_sent = -math.inf
        self._keepalive: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._keepalive is not None:
            self._keepalive.cancel()

    @property
    def is_open(self) -> bool:
        """Whether its headers are out, so that an error can only be an event."""
        return self._keepalive is not None

    async def open(self, headers: Mapping[str, str], *, overdue: bool = False) -> None:
        """Sends the headers, unless they are out. An `overdue` stream gets its first comment at once."""
        if not self.is_open:
            self.response.headers.update(headers)
            await self.response.prepare(self._request)
            if not overdue:
                self._last_sent = self._loop.time()
            self._keepalive = asyncio.create_task(self._keep_alive(self._request.app[SETTINGS].sse_keepalive))

    async def send(self, data: bytes) -> None:
        """Writes events. Raises `ConnectionError` if the client has left, or takes too long to read."""
        self._last_sent = self._loop.time()
        transport = self._request.transport
        if transport is None or (len(data) < 4096 and not transport.get_write_buffer_size()):
            await self.response.write(data)  # cannot wait, so a token is spared the cost of a timer
        else:
            await _in_time(self._request, self.response.write(data))

    async def _keep_alive(self, interval: float) -> None:
        with suppress(ConnectionError):
            while interval:
                await asyncio.sleep(max(0, self._last_sent + interval - self._loop.time()))
                if self._loop.time() >= self._last_sent + interval:
                    await self.send(self.heartbeat() or self._ping)
