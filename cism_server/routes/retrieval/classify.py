"""`/classify`, as vLLM has it."""

import time

import msgspec
import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from cism_core.engine.pooling import Pooled
from cism_server.http.admission import admit
from cism_server.http.body import json_response, read_body
from cism_server.http.openapi import describe
from cism_server.requests.job import Job
from cism_server.routes.fields import PromptsField, as_prompts
from cism_server.routes.foreign_fields import Refused, refuse_fields
from cism_server.routes.retrieval.pooling import PoolingReply, PoolingRequest, envelope, pool

routes = web.RouteTableDef()

_NUMBER_BYTES = 20


class ClassifyRequest(PoolingRequest, kw_only=True):
    """One text or several."""

    input: PromptsField
    add_special_tokens: bool | None = None
    use_activation: Refused = True
    activation: Refused = True
    softmax: Refused = True


class Classification(msgspec.Struct):
    """One input's likeliest label, and the probabilities of all in the model's order."""

    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(PoolingReply, kw_only=True):
    """A result for each input."""

    object: str = "list"
    created: int
    data: list[Classification]


@routes.post("/classify")
@routes.post("/v1/classify")
@describe(ClassifyRequest, Classifications)
async def classify(request: web.Request) -> web.Response:
    """Give each text one of a classifier's labels."""
    body = await read_body(request, ClassifyRequest)
    refuse_fields(body)
    async with admit(request, body.model, "classify-", "classification") as job:
        return json_response(await classified(job, body), headers={"X-Request-Id": job.id})


async def classified(job: Job, body: ClassifyRequest) -> bytes:
    """Runs an admitted request, and gives its reply."""
    values = await pool(job, len(as_prompts(body.input)), lambda: _prepare(job, body))
    return await job.write(lambda: msgspec.json.encode(_reply(job, values)), values.size * _NUMBER_BYTES)


def _prepare(job: Job, body: ClassifyRequest) -> Pooled:
    return job.engine.prepare_classify(
        as_prompts(body.input),
        truncate=body.truncates,
        add_special_tokens=body.add_special_tokens is not False,
        cancel=job.cancel,
        **body.keywords(),
    )


def _reply(job: Job, values: NDArray[np.float32]) -> Classifications:
    labels = job.engine.info.labels
    data = [
        Classification(index, labels[row.argmax()], row.tolist(), len(row))
        for index, row in enumerate(values)
    ]
    return Classifications(**envelope(job), created=int(time.time()), data=data)
