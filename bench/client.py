"""The one HTTP client that measures every server.

It shares the cores with the server, so it does nothing a token: after a stream's first token it
sleeps until the server closes the connection, and parses when the clock has stopped.
"""

import http.client
import json
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, Protocol

import msgspec

Json = dict[str, Any]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


_BOUNDARY = b"next-part-7d1f09c3"


def form(**fields: object) -> bytes:
    """The body of a multipart form, for `Client.send`."""
    parts = (
        b'--%b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
        % (_BOUNDARY, name.encode(), value if isinstance(value, bytes) else str(value).encode())
        for name, value in fields.items()
    )
    return b"".join([*parts, b"--%b--\r\n" % _BOUNDARY])


class BenchError(Exception):
    """A server did not do the work it was given, so there is no figure."""


class Reply(msgspec.Struct):
    text: str
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    early_tokens: int  # those that had arrived by `first_token`
    first_token: float  # seconds after sending, as is the next
    seconds: float

    @property
    def decode_rate(self) -> float:
        return (self.tokens - self.early_tokens) / (self.seconds - self.first_token)


class Completer(Protocol):
    """What a workload needs of a server, or of a peer that runs without one."""

    def complete(self, path: str, body: Json) -> Reply: ...

    def stream(self, path: str, body: Json) -> Reply: ...


def text_of(message: Json) -> str:
    """The text in a reply or a chunk, of a chat or a completion."""
    if "error" in message:
        raise BenchError(f"The server failed: {message['error']}")
    if not message["choices"]:
        return ""
    choice = message["choices"][0]
    return choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""


def events(lines: Iterator[bytes]) -> Iterator[Json]:
    return (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


def summarise(messages: list[Json], early_tokens: int, first_token: float, seconds: float) -> Reply:
    text = "".join(map(text_of, messages))
    usage = messages[-1]["usage"]
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    tokens = usage["completion_tokens"]
    return Reply(text, usage["prompt_tokens"], cached, tokens, early_tokens, first_token, seconds)


class Client:
    """Talks to one server. `overrides` replace fields of each request for a completion."""

    def __init__(self, port: int, overrides: Json | None = None) -> None:
        self.port = port
        self._overrides = overrides or {}

    @contextmanager
    def send(
        self, path: str, body: Json | bytes | None = None, timeout: float = 900
    ) -> Iterator[tuple[http.client.HTTPResponse, socket.socket]]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)) as connection:
            payload = msgspec.json.encode(body) if isinstance(body, dict) else body
            headers = {"Content-Type": "application/json", "Connection": "close"}
            if payload and payload.startswith(b"--" + _BOUNDARY):
                headers["Content-Type"] = f"multipart/form-data; boundary={_BOUNDARY.decode()}"
            connection.request("GET" if body is None else "POST", path, payload, headers)
            sock = connection.sock
            with connection.getresponse() as response:
                yield response, sock

    def status(self, path: str, body: Json | bytes | None = None) -> int:
        with self.send(path, body) as (response, _):
            response.read()
            return response.status

    def call(self, path: str, body: Json | bytes | None = None) -> Json:
        with self.send(path, body) as (response, _):
            require_success(response)
            return dict(json.load(response))

    def complete(self, path: str, body: Json) -> Reply:
        start = time.perf_counter()
        message = self.call(path, body | self._overrides)
        seconds = time.perf_counter() - start
        return summarise([message], message["usage"]["completion_tokens"], seconds, seconds)

    def stream(self, path: str, body: Json) -> Reply:
        body = body | self._overrides | {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        with self.send(path, body) as (response, sock):
            require_success(response)
            messages = []
            for message in events(response):
                messages.append(message)
                if text_of(message):
                    break
            first_token = time.perf_counter() - start
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1 << 20)
            rest = response.read()
            seconds = time.perf_counter() - start
        # CISM may put several tokens in its first chunk. Counting them as one would flatter it.
        early_tokens = messages[-1].get("cism_completion_tokens", 1)
        return summarise([*messages, *events(iter(rest.splitlines()))], early_tokens, first_token, seconds)

    def arrivals(self, path: str, body: Json) -> Generator[float, None, None]:
        """The time at which each chunk arrives. Closing the iterator hangs up."""
        with self.send(path, body | {"stream": True}) as (response, _):
            require_success(response)
            for message in events(response):
                text_of(message)
                yield time.perf_counter()


def require_success(response: http.client.HTTPResponse) -> None:
    if response.status != 200:
        raise BenchError(f"The server answered {response.status}: {response.read().decode()[:300]}")
