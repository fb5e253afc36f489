"""One line of OpenAI's batch file, answered as its route would answer it."""

import hashlib
from functools import partial
from typing import Any, NamedTuple

import msgspec

from cism_core.text.json_input import parse_json
from cism_server.errors import ApiError, as_api_error
from cism_server.http.body import MAX_BODY_WITH_PICTURES
from cism_server.http.errors import error_reply, status_of
from cism_server.requests.lanes import Quota
from cism_server.requests.service import Service
from cism_server.routes.fields import GenerationRequest
from cism_server.routes.foreign_fields import refuse_fields
from cism_server.routes.openai.chat import ChatRequest, ChatWriter
from cism_server.routes.openai.completions import CompletionRequest, CompletionWriter
from cism_server.routes.replies import ReplyWriter, start_reply, translate, whole_reply
from cism_server.routes.retrieval.classify import ClassifyRequest, classified
from cism_server.routes.retrieval.embeddings import EmbeddingRequest, embedded

ID_PREFIX = "batch_req_"
_GENERATING: dict[str, tuple[type[GenerationRequest], type[ReplyWriter[Any]]]] = {
    "/chat/completions": (ChatRequest, ChatWriter),
    "/completions": (CompletionRequest, CompletionWriter),
}


class _Line(msgspec.Struct):
    custom_id: Any = None
    method: str = "POST"
    url: str = ""
    body: msgspec.Raw = msgspec.Raw(b"null")


class Result(NamedTuple):
    """A line of the output, with its newline."""

    line: bytes
    failed: bool


def line_id(number: int, line: bytes) -> str:
    """The id of a line's result."""
    return f"{ID_PREFIX}{number}_{hashlib.sha256(line).hexdigest()[:12]}"


async def answer_line(service: Service, model: str, number: int, data: bytes) -> Result:
    """Answers with `model`, whichever the line names. A line that fails gets its error as its result."""
    quota = Quota(service.lanes, service.settings.engine_options.queue_timeout)
    line, error, status = _Line(), None, 200
    try:
        if len(data) > MAX_BODY_WITH_PICTURES:
            raise ApiError("request_too_large", f"The line is over {MAX_BODY_WITH_PICTURES >> 20} MiB.")
        line = parse_json(data, _Line)
        quota.receive(len(data))
        await quota.wait_for_room(quota.priority)
        body: object = msgspec.Raw(await _answer(service, model, line, quota))
    except Exception as raised:  # noqa: BLE001 - `as_api_error` logs what it does not know
        refused = as_api_error(raised)
        body, status = error_reply(refused), status_of(refused)
        error = {"code": refused.code, "message": f"Line {number}: {refused}"[:2000]}
    finally:
        quota.release()
    own_id = line_id(number, data)
    response = {"status_code": status, "request_id": own_id, "body": body}
    result = {"id": own_id, "custom_id": line.custom_id, "response": response, "error": error}
    return Result(msgspec.json.encode(result) + b"\n", error is not None)


async def _answer(service: Service, model: str, line: _Line, quota: Quota) -> bytes:
    route = "/" + line.url.strip("/").removeprefix("v1/")
    admit = partial(service.admit, model, quota=quota, caller="")
    if line.method.upper() != "POST":
        raise ApiError("method_not_allowed", "`method` must be POST.", "method")
    if route in _GENERATING:
        shape, writer = _GENERATING[route]
        body = parse_json(bytes(line.body), shape)
        body.model, body.stream = model, False
        source = await translate(service, quota, body)
        async with admit(writer.id_prefix, purpose=source.purpose) as job:
            return await whole_reply(await start_reply(service, job, body, source, writer))
    if route == "/embeddings":
        refuse_fields(texts := parse_json(bytes(line.body), EmbeddingRequest))
        async with admit("embd-", purpose="embedding") as job:
            return b"".join((await embedded(job, texts))[0])
    if route == "/classify":
        refuse_fields(inputs := parse_json(bytes(line.body), ClassifyRequest))
        async with admit("classify-", purpose="classification") as job:
            return await classified(job, inputs)
    routes = "/v1/chat/completions, /v1/completions, /v1/embeddings or /v1/classify"
    raise ApiError("not_found", f"A line needs a `body`, and a `url` that is {routes}.", "url")
