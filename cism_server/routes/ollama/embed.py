"""`/api/embed`, and the older `/api/embeddings`."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from cism_core.engine.pooling import Pooled
from cism_server.http.admission import admit
from cism_server.http.body import json_response, read_body
from cism_server.http.delivery import send_in_pieces
from cism_server.http.openapi import describe
from cism_server.requests.job import Job
from cism_server.routes.foreign_fields import refuse_fields
from cism_server.routes.ollama.generate import durations
from cism_server.routes.ollama.request import KeepAlive, keep_alive_seconds
from cism_server.routes.retrieval.pooling import PoolingRequest, pool

routes = web.RouteTableDef()


class OllamaEmbed(PoolingRequest, kw_only=True):
    """The texts: `input`, or on the older route `prompt`. With none, it loads the model."""

    input: str | list[str] | None = None
    prompt: str | None = None
    dimensions: int | None = None
    keep_alive: KeepAlive = None


class OllamaEmbeddings(msgspec.Struct):
    """A vector of unit length for each text."""

    model: str
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    cism_warnings: list[str]
    embeddings: list[list[float]]  # last, so that they can be written after all the rest


class OllamaEmbedding(msgspec.Struct):
    """One vector."""

    embedding: list[float]


async def _embed(job: Job, body: OllamaEmbed, texts: str | list[str] | None) -> NDArray[np.float32]:
    refuse_fields(body)
    job.model.keep_alive = keep_alive_seconds(body.keep_alive)
    inputs = [texts] if isinstance(texts, str) else texts

    def prepare() -> Pooled:
        more: dict[str, Any] = {"truncate": body.truncates, "normalize": True, **body.keywords()}
        return job.engine.prepare_embed(inputs or [], body.dimensions, cancel=job.cancel, **more)

    return await pool(job, len(inputs), prepare) if texts and inputs else np.empty((0, 0), np.float32)


def _pieces(reply: OllamaEmbeddings, vectors: NDArray[np.float32]) -> Iterator[bytes]:
    yield msgspec.json.encode(reply).removesuffix(b"]}")
    for start in range(0, len(vectors), 8):
        yield (b"," if start else b"") + msgspec.json.encode(vectors[start : start + 8].tolist())[1:-1]
    yield b"]}"


@routes.post("/api/embed")
@describe(OllamaEmbed, OllamaEmbeddings)
async def embed(request: web.Request) -> web.StreamResponse:
    """A vector for each text, as Ollama gives them."""
    body = await read_body(request, OllamaEmbed)
    async with admit(request, body.model, "embd-", "embedding") as job:
        vectors = await _embed(job, body, body.input)
        reply = OllamaEmbeddings(
            model=body.model or job.model_name,
            prompt_eval_count=job.usage.prompt_tokens,
            cism_warnings=job.warn(warning for each in job.requests for warning in each.warnings),
            embeddings=[],
            **durations(job),
        )
    return await send_in_pieces(request, _pieces(reply, vectors), {"X-Request-Id": job.id})


@routes.post("/api/embeddings")
@describe(OllamaEmbed, OllamaEmbedding)
async def embeddings(request: web.Request) -> web.Response:
    """A vector for one text, on Ollama's older route."""
    body = await read_body(request, OllamaEmbed)
    async with admit(request, body.model, "embd-", "embedding") as job:
        vectors = await _embed(job, body, body.prompt)
    return json_response(OllamaEmbedding(vectors.ravel().tolist()), headers={"X-Request-Id": job.id})
