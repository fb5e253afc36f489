"""What embedding and reranking share: request fields, running the request, and the reply's envelope."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import NDArray

from cism_core import Pooled, PoolingKeywords
from cism_server.routes.openai.fields import PriorityField, priority_of
from cism_server.serving.job import Job
from cism_server.serving.lanes import MAX_REPLY_BYTES


class PoolingRequest(msgspec.Struct, kw_only=True):
    """The fields that both routes take."""

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    priority: PriorityField | None = None
    cache_salt: str | None = None

    def keywords(self) -> PoolingKeywords:
        """These fields as the library takes them."""
        given = PoolingKeywords(
            truncate_prompt_tokens=self.truncate_prompt_tokens, cache_salt=self.cache_salt
        )
        if self.priority is not None:
            given["priority"] = priority_of(self.priority)
        return given


class PoolingUsage(msgspec.Struct):
    """The tokens that the model read."""

    prompt_tokens: int
    total_tokens: int


class PoolingReply(msgspec.Struct, kw_only=True):
    """What surrounds the vectors or the scores."""

    id: str
    model: str
    system_fingerprint: str
    usage: PoolingUsage
    cism_warnings: list[str] | UnsetType = UNSET


async def pool(job: Job, prepare: Callable[[], Pooled]) -> NDArray[np.float32]:
    """Prepares a request in its lane, waits for room to hold its values, and runs it."""
    request, values = await job.prepare(prepare)
    await job.reserve_echo(min(values.nbytes, MAX_REPLY_BYTES))
    await job.complete([request])
    return values


def envelope(job: Job, warnings: Sequence[str]) -> dict[str, Any]:
    """The fields of `PoolingReply` for a job that has ended, with its route's own `warnings`."""
    (request,) = job.requests
    tokens = request.usage.prompt_tokens
    return {
        "id": job.id,
        "model": job.model.name,
        "system_fingerprint": job.engine.info.fingerprint,
        "usage": PoolingUsage(tokens, tokens),
        "cism_warnings": [*warnings, *request.warnings] or UNSET,
    }
