"""Sends a `Reply` over HTTP, whole or as events. A protocol supplies only a `ReplyWriter`."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import aclosing, suppress
from functools import partial
from typing import ClassVar, Generic, TypeVar

import msgspec
from aiohttp import web

from cism_server.errors import ApiError, as_api_error
from cism_server.http.admission import QUOTA, admit
from cism_server.http.body import check_text_size, json_response, read_body
from cism_server.http.delivery import EventStream, event
from cism_server.http.dialects import id_headers
from cism_server.http.errors import error_reply, record_refusal
from cism_server.http.keys import SERVICE, SETTINGS
from cism_server.http.pictures import admit_pictures, picture_bytes
from cism_server.requests.choice import Delta
from cism_server.requests.inputs import Conversation, ReplyInput
from cism_server.requests.job import Job, LongWait
from cism_server.requests.lanes import Quota
from cism_server.requests.reply import Reply
from cism_server.requests.server_tools import declared_tools
from cism_server.requests.service import Service
from cism_server.routes.fields import GenerationRequest

B = TypeVar("B", bound=GenerationRequest)

DONE = b"data: [DONE]\n\n"
_MOST_BYTES_A_WRITE = 2**16


class ReplyWriter(ABC, Generic[B]):
    """How one protocol writes a reply. Its methods are called one at a time, but not all on one thread."""

    id_prefix: ClassVar[str]
    stream_end = b""  # what follows the last event, even a failure
    closes_with_whole = False  # whether a stream's last events hold the whole reply again

    def __init__(self, body: B, reply: Reply) -> None:
        self.body = body
        self.reply = reply

    def echoed_bytes(self) -> int:
        """The bytes of the prompts' text and ids that the reply will repeat."""
        return 0

    def note(self, delta: Delta) -> None:
        """Receives each delta of a reply that is not streamed. Most writers read the choices at the end."""

    @abstractmethod
    def whole(self) -> object:
        """The finished reply, to be encoded as JSON."""

    def opening(self) -> bytes:
        """The events that start a stream."""
        return b""

    def heartbeat(self) -> bytes:
        """An event that says that the reply is still being made, for clients that do not count comments."""
        return b""

    @abstractmethod
    def events(self, delta: Delta) -> bytes:
        """The events for one delta."""

    def closing(self) -> bytes:
        """The events that follow the last delta."""
        return b""

    def failure(self, error: ApiError) -> bytes:
        """The events that end a stream which has failed."""
        return self.error_event(error)

    @staticmethod
    def error_event(error: ApiError) -> bytes:
        """The event for an error, which may come before there is a reply."""
        return event(error_reply(error))


async def read_source(request: web.Request, shape: type[B]) -> tuple[B, ReplyInput]:
    """Reads a body and translates it."""
    body = await read_body(request, shape, pictures=shape.takes_pictures)
    return body, await translate(request.app[SERVICE], request[QUOTA], body)


async def translate(service: Service, quota: Quota, body: GenerationRequest) -> ReplyInput:
    """What a body asks for, with what its model's name adds. A large one is read off the event loop."""
    if preset := service.preset(body.model):
        body.take_defaults(preset.sampling)
    source = await quota.run(body.source)
    if isinstance(source, Conversation):
        check_text_size(quota, picture_bytes(source.messages))
        if preset:
            return msgspec.structs.replace(source, messages=preset.opened(source.messages))
    return source


async def ready_pictures(service: Service, job: Job, source: ReplyInput) -> None:
    """Does what must come between admitting a conversation that has pictures and preparing it."""
    if isinstance(source, Conversation):
        await admit_pictures(job, source.messages, service.settings.allow_media_host)


async def start_reply(
    service: Service, job: Job, body: B, source: ReplyInput, writer_type: type[ReplyWriter[B]]
) -> ReplyWriter[B]:
    """Prepares an admitted request, and gives it to the engine."""

    def prepare() -> tuple[ReplyWriter[B], int]:
        writer = writer_type(body, Reply(job, source, declared_tools(service.server_tools, source)))
        return writer, writer.echoed_bytes()

    await ready_pictures(service, job, source)
    await job.reserve_sequences(source.sequences)
    writer, echoed_bytes = await job.prepare(prepare, compiles=source.compiles)
    await writer.reply.start(kept=not body.stream or writer.closes_with_whole, echoed_bytes=echoed_bytes)
    return writer


async def send_reply(
    request: web.Request, shape: type[B], writer_type: type[ReplyWriter[B]]
) -> web.StreamResponse:
    """Reads a request, and answers it."""
    return await answer(request, await read_body(request, shape, pictures=shape.takes_pictures), writer_type)


async def answer(request: web.Request, body: B, writer_type: type[ReplyWriter[B]]) -> web.StreamResponse:
    """Admits a request, generates its reply, and sends that.

    Every refusal comes before the headers, unless a stream has had to be kept alive while its model loaded.
    """
    service = request.app[SERVICE]
    source = await translate(service, request[QUOTA], body)
    admitted = partial(admit, request, body.model, writer_type.id_prefix, source.purpose)
    start = partial(start_reply, service, body=body, source=source, writer_type=writer_type)
    if not body.stream:
        async with admitted() as job:
            return json_response(await whole_reply(await start(job)), headers=id_headers(request, job.id))

    with EventStream(request) as stream:
        patience = request.app[SETTINGS].sse_keepalive
        long_wait = LongWait(patience, lambda job_id: stream.open(id_headers(request, job_id), overdue=True))
        try:
            async with admitted(long_wait if patience else None) as job:
                writer = await start(job)
                await stream.open(id_headers(request, job.id))
                await _stream(writer, stream)
        except Exception as error:
            if not stream.is_open:
                raise
            if not isinstance(error, ConnectionError):  # leaving the job has stopped its work
                refused = as_api_error(error)
                record_refusal(request, refused)
                with suppress(ConnectionError):
                    await stream.send(writer_type.error_event(refused) + writer_type.stream_end)
        return stream.response


async def whole_reply(writer: ReplyWriter[B]) -> bytes:
    """The JSON of a reply that has been started, once it has ended."""
    job = writer.reply.job
    job.gathers = 32  # each waking takes a core from the model, and nobody sees these deltas
    async for delta in writer.reply.deltas():
        writer.note(delta)
    return await job.write(lambda: msgspec.json.encode(writer.whole()), job.reply_bytes)


async def _stream(writer: ReplyWriter[B], stream: EventStream) -> None:
    reply, job, data = writer.reply, writer.reply.job, b""
    try:
        if opening := writer.opening():
            await stream.send(opening)
        # A heartbeat must not overtake events that are written and not yet sent.
        stream.heartbeat = lambda: b"" if data or reply.finished else writer.heartbeat()
        async with aclosing(reply.deltas()) as deltas:
            async for delta in deltas:
                if delta.first:  # it repeats the prompt, if that was asked for
                    data += await job.write(partial(writer.events, delta), reply.echo_size)
                else:
                    data += writer.events(delta)
                if len(data) > _MOST_BYTES_A_WRITE:  # a backlog, which must not hog the loop or memory
                    await stream.send(data)
                    await asyncio.sleep(0)
                    data = b""
                elif data and not (job.has_output or reply.finished):
                    await stream.send(data)
                    data = b""
        data += await job.write(writer.closing, job.reply_bytes if writer.closes_with_whole else 0)
    except ConnectionError:
        raise
    except Exception as error:  # noqa: BLE001 - the headers are out, so it goes as an event
        job.fail(error)
        data += writer.failure(as_api_error(error))
    await stream.send(data + writer.stream_end)
