"""Tells Anthropic's and Ollama's clients from OpenAI's, whose shapes are the default."""

from aiohttp import web

_MESSAGES = "/v1/messages"
_MODELS = "/v1/models"  # both APIs have it


def is_anthropic_path(path: str) -> bool:
    """Whether a path is Anthropic's alone."""
    return _is_under(path, _MESSAGES)


def is_anthropic(request: web.Request) -> bool:
    """Whether a request expects Anthropic's shapes. Those clients always send their version."""
    lists_models = request.method == "GET" and _is_under(request.path, _MODELS)
    return is_anthropic_path(request.path) or (lists_models and "anthropic-version" in request.headers)


def is_ollama_path(path: str) -> bool:
    """Whether a path is Ollama's."""
    return _is_under(path, "/api")


def id_headers(request: web.Request, job_id: str) -> dict[str, str]:
    """The headers that tell a client the id of its job."""
    return {"X-Request-Id": job_id} | ({"Request-Id": job_id} if is_anthropic(request) else {})


def _is_under(path: str, root: str) -> bool:
    return path == root or path.startswith(f"{root}/")
