"""`/v1/rerank`, in the shape that Cohere, Jina and vLLM share."""

from typing import Annotated, Any

import msgspec
import numpy as np
from aiohttp import web
from msgspec import UNSET, UnsetType
from numpy.typing import NDArray

from cism_core import Pooled
from cism_server.http.admission import CLAIM, admit
from cism_server.http.body import encoded_response, read_body
from cism_server.http.openapi import describe
from cism_server.routes.openai.foreign_fields import skipped_fields
from cism_server.routes.retrieval.pooling import PoolingReply, PoolingRequest, envelope, pool
from cism_server.serving.errors import ApiError
from cism_server.serving.job import Job

routes = web.RouteTableDef()

DocumentFields = dict[str, Any]  # its `text` is scored, and its other fields are only given back


class _ForeignRerankFields(PoolingRequest, kw_only=True):
    """Read only to be reported. Each default is the value at which the field changes nothing."""

    # Cohere's
    max_chunks_per_doc: Any = 1
    rank_fields: Any = None
    # Jina's
    return_embeddings: Any = False
    truncation: Any = True
    # vLLM's
    activation: Any = True
    chat_template_kwargs: Any = None
    instruction: Any = None
    max_tokens_per_query: Any = 0
    truncation_side: Any = "right"
    use_activation: Any = True


class RerankRequest(_ForeignRerankFields, kw_only=True):
    """A query, and the documents to rank for it."""

    query: str
    documents: list[str | DocumentFields]
    top_n: Annotated[int, msgspec.Meta(ge=0)] | None = None  # 0 is all, as in vLLM
    return_documents: bool | None = None
    max_tokens_per_doc: int | None = None  # 0 is no limit, likewise

    def texts(self) -> list[str]:
        """What is scored of each document."""
        texts = []
        for index, document in enumerate(self.documents):
            text = document if isinstance(document, str) else document.get("text")
            if not isinstance(text, str):
                message = f"documents[{index}] must be a string, or an object whose `text` is one."
                raise ApiError("invalid_prompt", message, "documents")
            texts.append(text)
        return texts


class RerankResult(msgspec.Struct):
    """One document's place in the request, and its relevance from 0 to 1."""

    index: int
    relevance_score: float
    document: DocumentFields | UnsetType = UNSET


class Ranking(PoolingReply, kw_only=True):
    """The documents, best first."""

    results: list[RerankResult]


@routes.post("/v1/rerank")
@routes.post("/v2/rerank")
@routes.post("/rerank")
@describe(RerankRequest, Ranking)
async def rerank(request: web.Request) -> web.Response:
    """Order documents by their relevance to a query."""
    body = await read_body(request, RerankRequest)
    async with admit(request, body.model, "rerank-", "rerank") as job:
        scores = await pool(job, lambda: _prepare(job, body))
        ranking = await job.write(
            lambda: msgspec.json.encode(_ranking(job, body, scores)), request[CLAIM].body_bytes
        )
    response = encoded_response(ranking)
    response.headers["X-Request-Id"] = job.id
    return response


def _prepare(job: Job, body: RerankRequest) -> Pooled:
    return job.engine.prepare_rerank(
        body.query,
        body.texts(),
        max_tokens_per_doc=body.max_tokens_per_doc or None,
        cancel=job.cancel,
        **body.keywords(),
    )


def _ranking(job: Job, body: RerankRequest, scores: NDArray[np.float32]) -> Ranking:
    best = np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    results = [RerankResult(index, float(scores[index])) for index in best]
    if body.return_documents is not False:
        for result in results:
            document = body.documents[result.index]
            result.document = {"text": document} if isinstance(document, str) else document
    return Ranking(**envelope(job, skipped_fields(body, _ForeignRerankFields)), results=results)
