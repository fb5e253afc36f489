"""`/v1/embeddings`, in OpenAI's shape."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from cism_core.engine.pooling import MAX_POOLED_INPUTS, InputType, Pooled
from cism_server.errors import ApiError
from cism_server.http.admission import admit
from cism_server.http.body import json_response, read_body
from cism_server.http.delivery import send_in_pieces
from cism_server.http.openapi import describe
from cism_server.requests.job import Job
from cism_server.routes.fields import PromptsField, as_prompts
from cism_server.routes.foreign_fields import Refuse, Refused, refuse_fields
from cism_server.routes.retrieval.pooling import PoolingReply, PoolingRequest, agreed, envelope, pool

routes = web.RouteTableDef()

_NUMBERS_A_PIECE = 2**13  # which take under a millisecond to write as JSON


class EmbeddingRequest(PoolingRequest, kw_only=True):
    """The texts to embed."""

    input: PromptsField
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    output_dimension: int | None = None  # Voyage's and Mistral's name
    input_type: InputType | None = None
    add_special_tokens: bool | None = None
    normalize: bool | None = None
    normalized: bool | None = None  # Jina's name
    use_activation: bool | None = None  # vLLM's
    embd_normalize: Literal[-1, 2] | None = None  # llama.cpp's: not at all, or to unit length
    embed_dtype: Annotated[Any, Refuse("float32")] = None
    embedding_type: Annotated[Any, Refuse("float", ["float"])] = None
    embedding_types: Annotated[Any, Refuse(["float"])] = None
    endianness: Annotated[Any, Refuse("little", "native")] = None
    late_chunking: Refused = False
    messages: Refused = None
    modality: Annotated[Any, Refuse("text")] = None
    options: Refused = None
    output_dtype: Annotated[Any, Refuse("float")] = None
    prompt_name: Refused = None
    return_multivector: Refused = False
    task: Refused = None

    @property
    def normalizes(self) -> bool | None:
        """Whether the vectors are to have unit length, if the client has said."""
        return agreed(
            normalize=self.normalize,
            normalized=self.normalized,
            use_activation=self.use_activation,
            embd_normalize=None if self.embd_normalize is None else self.embd_normalize == 2,
        )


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
    refuse_fields(body)
    async with admit(request, body.model, "embd-", "embedding") as job:
        pieces, numbers = await embedded(job, body)
    headers = {"X-Request-Id": job.id}
    if numbers > _NUMBERS_A_PIECE:
        return await send_in_pieces(request, pieces, headers)
    return json_response(b"".join(pieces), headers=headers)


async def embedded(job: Job, body: EmbeddingRequest) -> tuple[Iterator[bytes], int]:
    """Runs an admitted request. Gives the pieces of its reply, and how many numbers they hold."""
    vectors = await pool(job, len(as_prompts(body.input)), lambda: _prepare(job, body))
    reply = EmbeddingList(**envelope(job), data=[])
    return _pieces(reply, vectors, body.encoding_format == "base64"), vectors.size


def _prepare(job: Job, body: EmbeddingRequest) -> Pooled:
    inputs, framed = as_prompts(body.input), body.add_special_tokens is not False
    if framed:
        _refuse_foreign_ids(job, inputs)
    return job.engine.prepare_embed(
        inputs,
        agreed(dimensions=body.dimensions, output_dimension=body.output_dimension),
        body.input_type,
        truncate=body.truncates,
        normalize=body.normalizes,
        add_special_tokens=framed,
        cancel=job.cancel,
        **body.keywords(),
    )


def _refuse_foreign_ids(job: Job, inputs: list[str | list[int]]) -> None:
    """Refuses token ids that lack the model's opening and closing tokens: they may be OpenAI's."""
    frame = job.engine.tokenizer.frame()
    before, after = frame.before, frame.after
    for index, ids in enumerate(inputs[:MAX_POOLED_INPUTS]):
        if not isinstance(ids, list) or not ids:
            continue
        if not before and not after:
            fault = "may be another tokenizer's, and this model has no opening or closing token to tell by"
        elif ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
            shape = ", ".join(map(str, [*before, "...", *after]))
            fault = f"seem to be another tokenizer's, since this model's look like [{shape}]"
        else:
            continue
        raise ApiError(
            "invalid_prompt",
            f"The token ids of input[{index}] {fault}. Send text: with LangChain's OpenAIEmbeddings, pass "
            "check_embedding_ctx_length=False. If the ids are this model's own, set add_special_tokens "
            "to false.",
            "input",
        )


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
