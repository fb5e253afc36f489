"""The error shape, and the one place where exceptions become HTTP."""

import logging
from typing import Literal

import msgspec
from aiohttp import web

from cism_core import (
    ContextLengthError,
    GenerationError,
    ParameterError,
    PromptError,
    QueueTimeoutError,
    RequestError,
    SchemaError,
    UnsupportedError,
)

log = logging.getLogger("cism")

_STATUS = {
    "invalid_request": 400,
    "invalid_parameter": 400,
    "invalid_prompt": 400,
    "unsupported": 400,
    "unsupported_schema": 400,
    "context_length_exceeded": 400,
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
}
_CODES: dict[type[Exception], str] = {
    ParameterError: "invalid_parameter",
    UnsupportedError: "unsupported",
    PromptError: "invalid_prompt",
    SchemaError: "unsupported_schema",
    ContextLengthError: "context_length_exceeded",
    RequestError: "invalid_request",
    QueueTimeoutError: "queue_timeout",
    GenerationError: "generation_failed",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MAX_MESSAGE = 2000  # characters: a message may quote the request


class ErrorDetail(msgspec.Struct):
    message: str
    type: Literal["authentication_error", "rate_limit_error", "server_error", "invalid_request_error"]
    param: str | None
    code: str


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


class ApiError(Exception):
    """A refusal or failure as the client sees it. The code decides the status."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = _STATUS[code]

    def reply(self) -> ErrorReply:
        detail = ErrorDetail(str(self)[:_MAX_MESSAGE], "invalid_request_error", self.param, self.code)
        if self.status == 401:
            detail.type = "authentication_error"
        elif self.status == 429:
            detail.type = "rate_limit_error"
        elif self.status >= 500:
            detail.type = "server_error"
        return ErrorReply(detail)

    def response(self) -> web.Response:
        return web.Response(
            body=msgspec.json.encode(self.reply()),
            status=self.status,
            headers=_HEADERS.get(self.status),
            content_type="application/json",
        )


def unsupported(feature: str, param: str | None, advice: str = "") -> ApiError:
    return ApiError("unsupported", f"This server does not support {feature}. {advice}".rstrip(), param)


def as_api_error(error: Exception) -> ApiError:
    """What to tell the client. An error that nobody raised on purpose is logged and not described."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPNotFound):
        return ApiError("not_found", "There is no such route. GET /openapi.json lists them.")
    if isinstance(error, web.HTTPMethodNotAllowed):
        return ApiError("method_not_allowed", f"This route takes {', '.join(sorted(error.allowed_methods))}.")
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return ApiError(code, str(error), error.param if isinstance(error, RequestError) else None)
    log.error("A request failed unexpectedly", exc_info=error)
    return ApiError("internal_error", "The request failed inside the server. Its log has the cause.")
