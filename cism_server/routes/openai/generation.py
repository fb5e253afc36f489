"""Generation, written once: admit, prepare, submit, then collect or stream."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import msgspec
from aiohttp import web

from cism_core import Engine, Output, Request
from cism_server.http.body import json_response
from cism_server.http.delivery import DONE, EventStream, event
from cism_server.routes.openai.fields import GenerationRequest
from cism_server.routes.openai.messages import Conversation
from cism_server.routes.openai.server_tools import CALC, CalcRounds, ServerCall, is_calc
from cism_server.serving.choice import Choice, Delta
from cism_server.serving.errors import ApiError, as_api_error
from cism_server.serving.job import Job
from cism_server.serving.service import SERVICE

_MOST_BYTES_A_WRITE = 2**16

Prepare = Callable[[Engine], list[Request]]


class Rendered(msgspec.Struct):
    token_ids: list[int]


class Generation:
    """The choices of one HTTP request, numbered prompt by prompt."""

    def __init__(self, job: Job, requests: list[Request], calc: Conversation | None) -> None:
        self.job = job
        self.created = int(time.time())
        self.fingerprint = job.engine.info.fingerprint
        self.tokenizer = job.engine.tokenizer
        self.choices: list[Choice] = []
        self.tokens = 0  # in the deltas so far
        self._open: dict[tuple[Request, int], Choice] = {}
        self._rounds: dict[Choice, CalcRounds] = {}
        for request in requests:
            for index in range(request.params.n):
                choice = Choice(len(self.choices), request, None if calc is None else CALC)
                self.choices.append(choice)
                self._open[request, index] = choice
                if calc is not None:
                    self._rounds[choice] = CalcRounds(calc)
            job.submit(request)

    @property
    def finished(self) -> bool:
        return not self._open

    @property
    def server_calls(self) -> list[ServerCall]:
        return [call for rounds in self._rounds.values() for call in rounds.calls]

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    async def add(self, output: Output) -> Delta:
        choice = self._open[output.request, output.index]
        delta = choice.add(output, self.tokenizer)
        self.tokens += len(output.token_ids)
        if output.finish_reason is not None:
            del self._open[output.request, output.index]
            if choice.finish_reason == "tool_calls" and len(choice.turn_calls) > len(choice.calls):
                await self._run_tools(choice)
        return delta

    async def _run_tools(self, choice: Choice) -> None:
        rounds = self._rounds[choice]
        request = await asyncio.to_thread(rounds.follow_up, choice, self.job.engine)
        if request is not None:
            choice.begin_turn(request, rounds.tool)
            self._open[request, 0] = choice
            self.job.submit(request)
        elif not choice.calls:
            choice.finish_reason = "length"


class Format(ABC):
    """How one endpoint writes a generation: whole, or as events."""

    @abstractmethod
    def reply(self) -> object: ...

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        return event(error.reply())


async def generate(
    request: web.Request,
    body: GenerationRequest,
    work: Conversation | Prepare,
    id_prefix: str,
    make_format: Callable[[Generation], Format],
) -> web.StreamResponse:
    service = request.app[SERVICE]
    with service.admit(body.model, id_prefix) as job:
        requests = await _prepare(work, job.engine)
        declares_calc = work if isinstance(work, Conversation) and any(map(is_calc, work.functions)) else None
        generation = Generation(
            job, requests, declares_calc if CALC in service.settings.server_tools else None
        )
        form = make_format(generation)
        headers = {"X-Request-Id": job.id}
        if body.stream:
            async with EventStream(request, headers) as stream:
                with suppress(ConnectionError):  # leaving the job stops its work
                    await _stream(generation, form, stream)
                return stream.response
        while not generation.finished:
            for output in await job.outputs():
                await generation.add(output)
        response = json_response(await asyncio.to_thread(form.reply))  # many scores take a while
        response.headers.update(headers)
        return response


async def render(
    request: web.Request, body: GenerationRequest, work: Conversation | Prepare
) -> list[Rendered]:
    with request.app[SERVICE].admit(body.model, "render-") as job:
        return [Rendered(prepared.prompt) for prepared in await _prepare(work, job.engine)]


async def _prepare(work: Conversation | Prepare, engine: Engine) -> list[Request]:
    """Templates, tokenizing and schemas, off the event loop."""
    if isinstance(work, Conversation):
        return [await asyncio.to_thread(work.prepare, engine)]
    return await asyncio.to_thread(work, engine)


async def _stream(generation: Generation, form: Format, stream: EventStream) -> None:
    data = form.opening()
    try:
        while not generation.finished:
            if data:
                await stream.send(data)
                data = b""
            for output in await generation.job.outputs():
                data += form.events(await generation.add(output))
                if len(data) > _MOST_BYTES_A_WRITE:  # a backlog, which must not hog the loop or memory
                    await stream.send(data)
                    await asyncio.sleep(0)
                    data = b""
        data += form.closing()
    except ConnectionError:
        raise
    except Exception as error:  # noqa: BLE001 - the headers are out, so it goes as an event
        generation.job.fail(error)
        data += form.failure(as_api_error(error))
    await stream.send(data + DONE)
