"""Counting tokens, reading them back, and scoring a text."""

from typing import Annotated, Any

import msgspec
from aiohttp import web

from cism_core.engine.request import Request, mean_nll
from cism_server.errors import ApiError
from cism_server.http.admission import QUOTA, admit
from cism_server.http.body import check_text_size, json_response, read_body
from cism_server.http.keys import SETTINGS
from cism_server.http.openapi import describe
from cism_server.http.pictures import admit_pictures, picture_bytes
from cism_server.measure.shootout import perplexity
from cism_server.requests.job import Job
from cism_server.routes.fields import refuse
from cism_server.routes.foreign_fields import Refused, refuse_fields
from cism_server.routes.openai.messages import (
    Message,
    Tool,
    ToolMode,
    ToolSelection,
    choose_tools,
    plain_messages,
    template_variables,
)

routes = web.RouteTableDef()

MAX_WINDOWS = 256
MAX_TEXT_BYTES = 16 * 2**20  # that detokenizing gives
_WINDOWS_AT_ONCE = 8  # so that a long text leaves the batch and the queue open to others


class TokenizeRequest(msgspec.Struct):
    """A text or a conversation to count."""

    model: str | None = None
    text: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None  # llama.cpp's name for it
    messages: list[Message] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolMode | ToolSelection | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    documents: list[dict[str, Any]] | None = None
    # vLLM's and llama.cpp's
    chat_template: Refused = None
    images: Refused = None
    parse_special: Refused = True
    return_token_strs: Refused = False
    system: Refused = None
    truncate_prompt_tokens: Refused = None
    with_pieces: Refused = False


class KvCost(msgspec.Struct):
    """The memory that tokens take in the KV cache."""

    bytes_per_token: int
    bytes_at_prompt: int
    bytes_at_full_context: int
    state_bytes: int = 0  # what a recurrent model takes beside those, at any length


class Tokenized(msgspec.Struct):
    """The tokens, and whether they fit."""

    tokens: list[int]
    count: int
    context_length: int
    fits_context: bool  # with room for a token of output, if the model generates
    kv_cache: KvCost


class DetokenizeRequest(msgspec.Struct):
    """Tokens to read back."""

    tokens: list[int]
    model: str | None = None
    skip_special_tokens: bool | None = None


class Detokenized(msgspec.Struct):
    """The text of the tokens."""

    text: str


class NllRequest(msgspec.Struct):
    """A text to score."""

    text: str
    model: str | None = None
    window: Annotated[int, msgspec.Meta(ge=2, le=2048)] | None = None
    add_special_tokens: bool | None = None


class Nll(msgspec.Struct):
    """How unlikely the model finds a text."""

    nll: float
    perplexity: float
    tokens: int  # those scored: all but the first


@routes.post("/v1/tokenize")
@describe(TokenizeRequest, Tokenized)
async def tokenize(request: web.Request) -> web.Response:
    """The tokens of a text or a chat, and the room that they take."""
    body = await read_body(request, TokenizeRequest, pictures=True)
    refuse_fields(body)
    messages = await request[QUOTA].run(lambda: plain_messages(body.messages or []))
    check_text_size(request[QUOTA], picture_bytes(messages))
    async with admit(request, body.model, "tokenize-", None if body.messages is None else "chat") as job:
        await admit_pictures(job, messages, request.app[SETTINGS].allow_media_host)
        return json_response(await job.prepare(lambda: msgspec.json.encode(_tokenize(job, body, messages))))


def _tokenize(job: Job, body: TokenizeRequest, messages: list[dict[str, Any]]) -> Tokenized:
    engine = job.engine
    special = body.add_special if body.add_special_tokens is None else body.add_special_tokens
    if body.text is not None and body.messages is None:
        refuse("Send it with `messages`.", tools=body.tools, documents=body.documents)
        tokens = _encode(job, body.text, special)
    elif body.messages is not None and body.text is None:
        tools, choice = choose_tools(body.tools, body.tool_choice)
        variables = template_variables(
            body.chat_template_kwargs,
            body.reasoning_effort,
            continue_final_message=body.continue_final_message,
            add_generation_prompt=body.add_generation_prompt,
            documents=body.documents,
        )
        tokens = engine.format_chat(messages, () if choice == "none" else tools, variables, cancel=job.cancel)
        tokens = engine.tokenizer.with_bos(tokens) if special else tokens
    else:
        raise ApiError("invalid_parameter", "Give either `text` or `messages`.", "text")
    count, context, size = len(tokens), engine.context_length, engine.info.kv_bytes_per_token
    fits = count < context if job.model.can_do("completion") else count <= context
    return Tokenized(
        tokens, count, context, fits, KvCost(size, size * count, size * context, engine.info.state_bytes)
    )


def _encode(job: Job, text: str, add_special_tokens: bool | None) -> list[int]:
    if add_special_tokens is False:
        return job.engine.tokenizer.encode(text, add_bos=False, cancel=job.cancel)
    return job.engine.encode(text, cancel=job.cancel)


@routes.post("/v1/detokenize")
@describe(DetokenizeRequest, Detokenized)
async def detokenize(request: web.Request) -> web.Response:
    """The text of some tokens, special ones included."""
    body = await read_body(request, DetokenizeRequest)
    async with admit(request, body.model, "detokenize-") as job:
        return json_response(await job.prepare(lambda: msgspec.json.encode(_detokenize(job, body))))


def _detokenize(job: Job, body: DetokenizeRequest) -> Detokenized:
    keep_special = not body.skip_special_tokens
    return Detokenized(
        job.engine.decode(body.tokens, keep_special, max_bytes=MAX_TEXT_BYTES, cancel=job.cancel)
    )


@routes.post("/v1/nll")
@describe(NllRequest, Nll)
async def nll(request: web.Request) -> web.Response:
    """A text's mean negative log-likelihood and perplexity."""
    body = await read_body(request, NllRequest)
    async with admit(request, body.model, "nll-", "completion") as job:
        windows = await job.prepare(lambda: _windows(job, body))
        for start in range(0, len(windows), _WINDOWS_AT_ONCE):
            await job.complete(windows[start : start + _WINDOWS_AT_ONCE])
    mean, tokens = mean_nll(windows)
    return json_response(Nll(mean, perplexity(mean), tokens))


def _windows(job: Job, body: NllRequest) -> list[Request]:
    tokens, window = _encode(job, body.text, body.add_special_tokens), body.window or 128
    if len(tokens) - 1 > MAX_WINDOWS * (window - 1):
        message = f"The text has {len(tokens)} tokens, which is over the limit of {MAX_WINDOWS} windows."
        raise ApiError("invalid_parameter", f"{message} Shorten it, or raise `window`.", "text")
    return job.engine.prepare_nll(tokens, window, cancel=job.cancel)
