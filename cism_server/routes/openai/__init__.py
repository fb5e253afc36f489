"""OpenAI's routes. Each also answers without `/v1`, for a base URL that lacks it."""

from aiohttp import web

from cism_server.routes.openai import audio, chat, completions, models, response_store, responses

_VERSIONED = [
    *chat.routes,
    *completions.routes,
    *responses.routes,
    *response_store.routes,
    *audio.routes,
    *models.routes,
]

routes = [
    web.route(route.method, prefix + route.path.removeprefix("/v1"), route.handler, **route.kwargs)
    for prefix in ("/v1", "")
    for route in _VERSIONED
    if isinstance(route, web.RouteDef)
]
