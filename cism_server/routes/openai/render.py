"""What the render routes share: preparing a request, and giving its prompt in place of a reply."""

import msgspec
from aiohttp import web

from cism_server.http.admission import admit
from cism_server.http.body import json_response
from cism_server.http.keys import SERVICE
from cism_server.requests.inputs import Conversation
from cism_server.routes.fields import GenerationRequest
from cism_server.routes.replies import read_source, ready_pictures


class Rendered(msgspec.Struct):
    """A prompt as the model would read it."""

    token_ids: list[int]


async def render(request: web.Request, shape: type[GenerationRequest]) -> web.Response:
    """The prompt of a conversation, or a list with each of several prompts."""
    body, source = await read_source(request, shape)
    async with admit(request, body.model, "render-", source.purpose) as job:
        await ready_pictures(request.app[SERVICE], job, source)

        def work() -> bytes:
            rendered = [Rendered(prepared.prompt) for prepared in source.prepare(job.engine, job.cancel)]
            return msgspec.json.encode(rendered[0] if isinstance(source, Conversation) else rendered)

        return json_response(await job.prepare(work, compiles=source.compiles))
