"""`/api/chat` and `/api/generate`: a reply as one object, or as lines of JSON."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from aiohttp import web

from cism_core import Content, Reasoning
from cism_server.errors import ApiError
from cism_server.http.admission import admit
from cism_server.http.body import json_response, read_body
from cism_server.http.delivery import json_line
from cism_server.http.errors import ollama_error_reply
from cism_server.http.keys import SERVICE
from cism_server.http.openapi import describe
from cism_server.requests.choice import Delta, text_of
from cism_server.requests.job import Job
from cism_server.requests.reply import Reply
from cism_server.routes.ollama.request import OllamaChat, OllamaGenerate, OllamaRequest, keep_alive_seconds
from cism_server.routes.openai.logprobs import ScoredToken, scored_tokens
from cism_server.routes.replies import ReplyWriter, answer

routes = web.RouteTableDef()


class OllamaCall(msgspec.Struct):
    """A whole call of a tool. Its function has an `index`, a `name`, and `arguments` as an object."""

    id: str
    function: dict[str, Any]


class OllamaAnswer(msgspec.Struct, omit_defaults=True):
    """What the model said."""

    role: str
    content: str
    thinking: str = ""
    tool_calls: list[OllamaCall] = []


class OllamaReply(msgspec.Struct, omit_defaults=True):
    """A reply, or a line of one. A chat has `message` in place of `response`. Durations are nanoseconds."""

    model: str
    created_at: datetime
    done: bool
    message: OllamaAnswer | None = None
    response: str | None = None
    thinking: str = ""
    logprobs: list[ScoredToken] = []
    done_reason: str | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None
    cism_warnings: list[str] = []


def durations(job: Job) -> dict[str, Any]:
    """How long a job has taken, and how much of that it waited for its model."""
    return {
        "total_duration": int((time.monotonic() - job.admitted) * 1e9),
        "load_duration": int(job.load_seconds * 1e9),
    }


def _reply(body: OllamaRequest, name: str, text: str = "", thoughts: str = "") -> OllamaReply:
    reply = OllamaReply(body.model or name, datetime.now(UTC), False)
    if isinstance(body, OllamaChat):
        reply.message = OllamaAnswer("assistant", text, thoughts)
    else:
        reply.response, reply.thinking = text, thoughts
    return reply


class OllamaWriter(ReplyWriter[OllamaRequest]):
    """Writes a reply as Ollama does: calls come whole, and the last line has the counts."""

    id_prefix = "ollama-"

    def __init__(self, body: OllamaRequest, reply: Reply) -> None:
        super().__init__(body, reply)
        reply.job.model.keep_alive = keep_alive_seconds(body.keep_alive)

    def whole(self) -> OllamaReply:
        """The one choice, with the counts."""
        return self._ended(self._part(self.reply.choices[0].whole()))

    def events(self, delta: Delta) -> bytes:
        """A line, if the delta adds anything."""
        part = self._part(delta)
        has_text = any(isinstance(piece, Content | Reasoning) and piece.text for piece in delta.pieces)
        return (
            json_line(part)
            if has_text or part.logprobs or (part.message and part.message.tool_calls)
            else b""
        )

    def closing(self) -> bytes:
        """The line that is `done`."""
        return json_line(self._ended(_reply(self.body, self.reply.job.model_name)))

    @staticmethod
    def error_event(error: ApiError) -> bytes:
        """A line with only `error`."""
        return json_line(ollama_error_reply(error))

    def _part(self, delta: Delta) -> OllamaReply:
        texts = text_of(delta.pieces, Content), text_of(delta.pieces, Reasoning)
        part = _reply(self.body, self.reply.job.model_name, *texts)
        part.logprobs = scored_tokens(delta.logprobs or (), self.reply.tokenizer)
        for call in delta.choice.calls if delta.choice.finish_reason and part.message else ():
            with suppress(msgspec.DecodeError):  # a limit may have cut the last one short
                function = {
                    "index": call.index,
                    "name": call.name,
                    "arguments": msgspec.json.decode(call.arguments),
                }
                assert part.message
                part.message.tool_calls.append(OllamaCall(call.id, function))
        return part

    def _ended(self, part: OllamaReply) -> OllamaReply:
        job = self.reply.job
        usage, timings = job.usage, job.timings
        return msgspec.structs.replace(
            part,
            done=True,
            done_reason="length" if self.reply.choices[0].finish_reason == "length" else "stop",
            prompt_eval_count=usage.prompt_tokens,
            prompt_eval_cached_count=usage.cached_tokens,
            prompt_eval_duration=max(int(timings.prefill_ms * 1e6), 1),  # clients divide by these
            eval_count=usage.completion_tokens,
            eval_duration=max(int(timings.decode_ms * 1e6), 1),
            cism_warnings=self.reply.warnings,
            **durations(job),
        )


async def _respond(request: web.Request, shape: type[OllamaRequest]) -> web.StreamResponse:
    body = await read_body(request, shape, pictures=True)
    seconds = keep_alive_seconds(body.keep_alive)
    if not body.is_empty:
        return await answer(request, body, OllamaWriter)
    service = request.app[SERVICE]
    name = await service.find(body.model)
    if seconds != 0 or name in service.registry.models:
        async with admit(request, body.model, "load-") as job:
            job.model.keep_alive = seconds
    reply = _reply(body, name)
    reply.done, reply.done_reason = True, "load" if seconds != 0 else "unload"
    return json_response(json_line(reply))


@routes.post("/api/chat")
@describe(OllamaChat, OllamaReply)
async def chat(request: web.Request) -> web.StreamResponse:
    """Answer a conversation, as Ollama does. With no messages, load or unload the model."""
    return await _respond(request, OllamaChat)


@routes.post("/api/generate")
@describe(OllamaGenerate, OllamaReply)
async def generate(request: web.Request) -> web.StreamResponse:
    """Answer or continue a prompt, as Ollama does. With none, load or unload the model."""
    return await _respond(request, OllamaGenerate)
