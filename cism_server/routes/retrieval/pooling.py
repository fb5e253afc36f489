"""What embedding and reranking share: request fields, running the request, and the reply's envelope."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import NDArray

from cism_core.api.params import PoolingKeywords
from cism_core.engine.pooling import MAX_POOLED_INPUTS, Pooled
from cism_server.errors import ApiError
from cism_server.requests.job import Job
from cism_server.requests.lanes import MAX_REPLY_BYTES
from cism_server.routes.fields import PriorityField, priority_of
from cism_server.routes.foreign_fields import Refuse, Refused

T = TypeVar("T")


class PoolingRequest(msgspec.Struct, kw_only=True):
    """The fields that all these routes take."""

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    priority: PriorityField | None = None
    cache_salt: str | None = None
    truncate: bool | Literal["NONE", "END"] | None = None  # Cohere and NVIDIA use the words
    truncation: bool | None = None  # Voyage's and Jina's name
    chat_template_kwargs: Refused = None
    instruction: Refused = None
    truncation_direction: Annotated[Any, Refuse("right", "Right")] = None
    truncation_side: Annotated[Any, Refuse("right")] = None

    @property
    def truncates(self) -> bool | None:
        """Whether an input that is too long is to be cut, if the client has said."""
        truncate = self.truncate == "END" if isinstance(self.truncate, str) else self.truncate
        return agreed(truncate=truncate, truncation=self.truncation)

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


def agreed(**names: T | None) -> T | None:
    """The value of a field that servers call by several names."""
    given = {name: value for name, value in names.items() if value is not None}
    if len(set(given.values())) > 1:
        listed = " and ".join(f"`{name}`" for name in given)
        raise ApiError(
            "invalid_parameter", f"{listed} ask for different things. Give only one.", [*given][-1]
        )
    return next(iter(given.values()), None)


async def pool(job: Job, inputs: int, prepare: Callable[[], Pooled]) -> NDArray[np.float32]:
    """Waits for room for that many inputs, prepares a request in its lane, and runs it."""
    await job.reserve_sequences(min(inputs, MAX_POOLED_INPUTS))  # more are refused as it is prepared
    request, values = await job.prepare(prepare)
    await job.reserve_echo(min(values.nbytes, MAX_REPLY_BYTES))
    job.submit([request])
    while not (await job.next_output()).last:  # there is one for each sequence, and they hold nothing
        pass
    return values


def envelope(job: Job) -> dict[str, Any]:
    """The fields of `PoolingReply` for a job that has ended."""
    (request,) = job.requests
    tokens = request.usage.prompt_tokens
    return {
        "id": job.id,
        "model": job.model_name,
        "system_fingerprint": job.engine.info.fingerprint,
        "usage": PoolingUsage(tokens, tokens),
        "cism_warnings": job.warn(request.warnings) or UNSET,
    }
