"""What the Responses API remembers: `previous_response_id`, `item_reference`, and a response by its id."""

import msgspec
from aiohttp import web

from cism_server.errors import ApiError
from cism_server.http.admission import QUOTA
from cism_server.http.body import json_response
from cism_server.http.keys import CALLER, SERVICE
from cism_server.http.openapi import describe
from cism_server.requests.kept_responses import IDLE_SECONDS, MOST_BYTES_EACH, KeptResponses
from cism_server.routes.openai.messages import MAX_MESSAGES
from cism_server.routes.openai.response_input import InputItem, ResponsesRequest

routes = web.RouteTableDef()

_decode = msgspec.json.Decoder(InputItem).decode


class Deleted(msgspec.Struct):
    """A response that is no longer kept."""

    id: str
    object: str = "response.deleted"
    deleted: bool = True


async def recall(request: web.Request, body: ResponsesRequest) -> None:
    """Puts in the body's `input` the items that it refers to."""
    store = body.kept_in = _store(request)
    items: list[InputItem | bytes] = []
    if body.previous_response_id:
        if not (previous := store.get(body.previous_response_id)):
            raise _gone("previous_response_not_found", body.previous_response_id, "previous_response_id")
        items += previous.items
    for index, item in enumerate(body.items):
        found = store.item(item.id or "") if item.is_reference else item
        if found is None:
            raise _gone("not_found", item.id or "", f"input[{index}]")
        items.append(found)
    size = sum(len(item) for item in items if isinstance(item, bytes))
    if size > MOST_BYTES_EACH or len(items) > MAX_MESSAGES:
        limits = f"{MOST_BYTES_EACH >> 20} MiB or {MAX_MESSAGES} items"
        raise ApiError("request_too_large", f"With what it refers to, `input` is over {limits}.", "input")
    if size:
        quota = request[QUOTA]
        await quota.enlarge(size)
        body.input = await quota.run(lambda: [_decode(it) if isinstance(it, bytes) else it for it in items])
        body.__post_init__()


@routes.get("/v1/responses/{id}")
@describe()
async def get_response(request: web.Request) -> web.Response:
    """A response that this server has kept."""
    if kept := _store(request).get(request.match_info["id"]):
        return json_response(kept.response)
    raise _gone("not_found", request.match_info["id"], None)


@routes.delete("/v1/responses/{id}")
@describe(reply=Deleted)
async def delete_response(request: web.Request) -> web.Response:
    """Forget a response."""
    if _store(request).delete(request.match_info["id"]):
        return json_response(Deleted(request.match_info["id"]))
    raise _gone("not_found", request.match_info["id"], None)


def _store(request: web.Request) -> KeptResponses:
    return request.app[SERVICE].kept_responses[request[CALLER]]


def _gone(code: str, missing: str, param: str | None) -> ApiError:
    return ApiError(
        code,
        f"{missing[:100]!r} is not kept here: it was made with `store: false`, by another replica or with "
        f"another key, or it has expired ({IDLE_SECONDS // 60} idle minutes, a restart, or a lack of room). "
        "Send the whole conversation in `input`.",
        param,
    )
