"""`/v1/messages`, and counting the tokens of its prompt."""

import msgspec
from aiohttp import web

from cism_server.http.admission import admit
from cism_server.http.body import json_response
from cism_server.http.keys import SERVICE
from cism_server.http.openapi import describe
from cism_server.requests.inputs import Conversation
from cism_server.routes.anthropic.output import AnthropicMessage, MessageWriter
from cism_server.routes.anthropic.request import MessagesRequest
from cism_server.routes.replies import read_source, ready_pictures, send_reply

routes = web.RouteTableDef()


class TokenCount(msgspec.Struct):
    """The length of a prompt."""

    input_tokens: int


@routes.post("/v1/messages")
@describe(MessagesRequest, AnthropicMessage)
async def messages(request: web.Request) -> web.StreamResponse:
    """Answer a conversation, in the shape of Anthropic's Messages API."""
    return await send_reply(request, MessagesRequest, MessageWriter)


@routes.post("/v1/messages/count_tokens")
@describe(MessagesRequest, TokenCount)
async def count_tokens(request: web.Request) -> web.Response:
    """The tokens in a message's prompt, whether or not they fit."""
    body, conversation = await read_source(request, MessagesRequest)
    assert isinstance(conversation, Conversation)
    async with admit(request, body.model, "count-", conversation.purpose) as job:
        await ready_pictures(request.app[SERVICE], job, conversation)
        count = await job.prepare(lambda: len(conversation.prompt_ids(job.engine, job.cancel)))
    return json_response(TokenCount(count))
