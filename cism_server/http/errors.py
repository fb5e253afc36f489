"""The error shapes, and the one place where exceptions become HTTP."""

import logging

import msgspec
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from cism_server.errors import ApiError, as_api_error
from cism_server.http.body import json_response
from cism_server.http.dialects import is_anthropic, is_ollama_path
from cism_server.http.keys import SERVICE
from cism_server.log import get_logger

http_log = get_logger("cism.http")

_STATUS = {
    "invalid_request": 400,
    "invalid_parameter": 400,
    "invalid_prompt": 400,
    "unsupported": 400,
    "unsupported_schema": 400,
    "context_length_exceeded": 400,
    "previous_response_not_found": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "remote_code_disabled": 403,
    "model_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "model_busy": 409,
    "bench_in_progress": 409,
    "request_too_large": 413,
    "queue_full": 429,
    "load_in_progress": 429,
    "internal_error": 500,
    "queue_timeout": 503,
    "server_unavailable": 503,
    "generation_failed": 503,
    "insufficient_memory": 503,
    "model_load_failed": 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_OPENAI_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_MAX_MESSAGE = 2000  # characters: a message may quote the request


class ErrorDetail(msgspec.Struct):
    """What went wrong, and in which field."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(msgspec.Struct):
    """The body of every error for OpenAI's clients."""

    error: ErrorDetail


class AnthropicErrorReply(ErrorReply, tag="error"):
    """The body of every error for Anthropic's clients."""


class OllamaErrorReply(msgspec.Struct):
    """The body of every error for Ollama's clients."""

    error: str


def status_of(error: ApiError) -> int:
    """The HTTP status that goes with its code."""
    return _STATUS[error.code]


def ollama_error_reply(error: ApiError) -> OllamaErrorReply:
    """The body that tells one of Ollama's clients of `error`."""
    message = str(error)[:_MAX_MESSAGE]
    # Clients look for these words.
    return OllamaErrorReply(f"model not found: {message}" if error.code == "model_not_found" else message)


def error_reply(error: ApiError) -> ErrorReply:
    """The body that tells a client of `error`."""
    kind = _OPENAI_TYPES.get(_STATUS[error.code], "invalid_request_error")
    return ErrorReply(ErrorDetail(str(error)[:_MAX_MESSAGE], kind, error.param, error.code))


def anthropic_error_reply(error: ApiError) -> AnthropicErrorReply:
    """The body that tells one of Anthropic's clients of `error`."""
    kind = _ANTHROPIC_TYPES.get(_STATUS[error.code], "invalid_request_error")
    message = str(error)[:_MAX_MESSAGE]
    if error.code == "context_length_exceeded":  # agents shorten their history when they see these words
        message = f"prompt is too long: {message}"
    return AnthropicErrorReply(ErrorDetail(message, kind, error.param, error.code))


def error_response(request: web.Request, error: ApiError) -> web.Response:
    """The response that tells a request's client of `error`. Its code decides the status."""
    reply: object = anthropic_error_reply(error) if is_anthropic(request) else error_reply(error)
    reply = ollama_error_reply(error) if is_ollama_path(request.path) else reply
    status = _STATUS[error.code]
    return json_response(reply, status, _HEADERS.get(status))


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answers, counts and logs whatever a handler raises."""
    try:
        return await handler(request)
    except ConnectionError:
        return web.Response(status=400)  # nobody is left to read it
    except web.HTTPNotFound:
        return _refuse(
            request, ApiError("not_found", "There is no such route. GET /openapi.json lists them.")
        )
    except web.HTTPMethodNotAllowed as error:
        message = f"This route takes {', '.join(sorted(error.allowed_methods))}."
        response = _refuse(request, ApiError("method_not_allowed", message))
        response.headers[hdrs.ALLOW] = error.headers[hdrs.ALLOW]
        return response
    except Exception as error:  # noqa: BLE001 - `as_api_error` logs what it does not know
        response = _refuse(request, as_api_error(error))
        error.__traceback__ = None  # its frames hold the parsed body, in a cycle through the lane's future
        return response


def record_refusal(request: web.Request, error: ApiError) -> None:
    """Counts and logs a request that is refused."""
    request.app[SERVICE].metrics.errors.labels(error.code).inc()
    # The message may quote the prompt, and the query may hold a key, so neither is logged.
    http_log.info(
        "Refused %s %.100s status=%d code=%s param=%.100s%.200s",
        *(request.method, request.rel_url.raw_path, _STATUS[error.code], error.code, error.param or "-"),
        f" model={error.model}" if error.model else "",
    )


def _refuse(request: web.Request, error: ApiError) -> web.Response:
    record_refusal(request, error)
    response = error_response(request, error)
    if not request.content.is_eof():
        response.force_close()
    return response


def _not_about_malformed_http(record: logging.LogRecord) -> bool:
    """Drops aiohttp's records of malformed HTTP, whose quoted bytes may hold a key or a prompt."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


http_log.addFilter(_not_about_malformed_http)
