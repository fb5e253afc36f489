"""`/v1/embeddings`, in OpenAI's shape."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from cism_core import InputType
from cism_server.http.admission import admit
from cism_server.http.body import encoded_response, read_body
from cism_server.http.delivery import send_in_pieces
from cism_server.http.openapi import describe
from cism_server.routes.openai.fields import PromptsField, as_prompts
from cism_server.routes.openai.foreign_fields import skipped_fields
from cism_server.routes.retrieval.pooling import PoolingReply, PoolingRequest, envelope, pool

routes = web.RouteTableDef()

_NUMBERS_A_PIECE = 2**13  # which take under a millisecond to write as JSON


class _ForeignEmbeddingFields(PoolingRequest, kw_only=True):
    """Read only to be reported. Each default is the value at which the field changes nothing."""

    # vLLM's
    add_special_tokens: Any = True
    embed_dtype: Any = "float32"
    endianness: Any = "native"
    normalize: Any = None
    truncation_side: Any = "right"
    use_activation: Any = True
    # llama.cpp's
    embd_normalize: Any = None
    # Jina's
    embedding_type: Any = "float"
    late_chunking: Any = False
    normalized: Any = None
    task: Any = None
    truncate: Any = False


class EmbeddingRequest(_ForeignEmbeddingFields, kw_only=True):
    """The texts to embed."""

    input: PromptsField
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    input_type: InputType | None = None


class Embedding(msgspec.Struct, tag_field="object", tag="embedding"):
    """The vector of one input: numbers, or little-endian float32 in base64."""

    index: int
    embedding: list[float] | bytes


class EmbeddingList(PoolingReply, kw_only=True, tag_field="object", tag="list"):
    """A vector for each input, in their order."""

    data: list[Embedding]  # last, so that the vectors can be written after all the rest


@routes.post("/v1/embeddings")
@routes.post("/embeddings")
@describe(EmbeddingRequest, EmbeddingList)
async def embeddings(request: web.Request) -> web.StreamResponse:
    """A vector for each text."""
    body = await read_body(request, EmbeddingRequest)
    async with admit(request, body.model, "embd-", "embedding") as job:
        prepare = partial(job.engine.prepare_embed, cancel=job.cancel, **body.keywords())
        vectors = await pool(job, partial(prepare, as_prompts(body.input), body.dimensions, body.input_type))
        reply = EmbeddingList(**envelope(job, skipped_fields(body, _ForeignEmbeddingFields)), data=[])
    pieces, headers = _pieces(reply, vectors, body.encoding_format == "base64"), {"X-Request-Id": job.id}
    if vectors.size > _NUMBERS_A_PIECE:
        return await send_in_pieces(request, pieces, headers)
    response = encoded_response(b"".join(pieces))
    response.headers.update(headers)
    return response


def _pieces(reply: EmbeddingList, vectors: NDArray[np.float32], base64: bool) -> Iterator[bytes]:
    """The JSON of `reply` with the vectors as its data. Whole, it would be five times their size."""
    yield msgspec.json.encode(reply).removesuffix(b"]}")
    step = max(_NUMBERS_A_PIECE // vectors.shape[1], 1)
    for start in range(0, len(vectors), step):
        data = [
            Embedding(index, vector.astype("<f4").tobytes() if base64 else vector.tolist())
            for index, vector in enumerate(vectors[start : start + step], start)
        ]
        yield (b"," if start else b"") + msgspec.json.encode(data)[1:-1]
    yield b"]}"
