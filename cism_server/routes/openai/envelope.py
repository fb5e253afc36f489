"""What surrounds the choices in chat and completion replies: ids, usage and timings."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from cism_core import Timings
from cism_server.http.delivery import event
from cism_server.routes.openai.fields import GenerationRequest
from cism_server.routes.openai.generation import Format, Generation
from cism_server.routes.openai.server_tools import ServerCall
from cism_server.serving.choice import Delta

C = TypeVar("C")


class PromptDetails(msgspec.Struct):
    cached_tokens: int


class CompletionDetails(msgspec.Struct):
    reasoning_tokens: int


class Speculation(msgspec.Struct):
    spec_proposed: int
    spec_accepted: int
    spec_accept_rate: float | None


class CompletionUsage(Speculation):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Envelope(msgspec.Struct, Generic[C], tag_field="object"):
    """A reply, or a chunk of one."""

    id: str
    created: int
    model: str
    system_fingerprint: str
    choices: Sequence[C]
    usage: CompletionUsage | UnsetType | None = UNSET
    timings: Timings | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    cism_tool_calls: list[ServerCall] | UnsetType = UNSET
    cism_completion_tokens: int | UnsetType = UNSET
    cism_tokens_per_second: float | UnsetType = UNSET


def usage_of(generation: Generation) -> CompletionUsage:
    usage = generation.job.usage
    return CompletionUsage(
        spec_proposed=usage.spec_proposed,
        spec_accepted=usage.spec_accepted,
        spec_accept_rate=usage.spec_accepted / usage.spec_proposed if usage.spec_proposed else None,
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        prompt_tokens_details=PromptDetails(usage.cached_tokens),
        completion_tokens_details=CompletionDetails(generation.reasoning_tokens),
    )


class EnvelopeFormat(Format):
    """A subclass only writes choices."""

    reply_type: ClassVar[type[Envelope[Any]]]
    chunk_type: ClassVar[type[Envelope[Any]]]

    def __init__(self, body: GenerationRequest, generation: Generation) -> None:
        self.generation = generation
        self.with_token_ids = bool(body.return_token_ids)
        self._with_usage = body.include_usage

    @abstractmethod
    def whole_choice(self, delta: Delta) -> object: ...

    @abstractmethod
    def chunks(self, delta: Delta) -> list[Envelope[Any]]: ...

    def reply(self) -> Envelope[Any]:
        choices = [self.whole_choice(choice.whole()) for choice in self.generation.choices]
        reply = self._wrap(self.reply_type, choices)
        reply.usage = usage_of(self.generation)
        return self._conclude(reply)

    def chunk(self, *choices: object) -> Envelope[Any]:
        chunk = self._wrap(self.chunk_type, choices)
        chunk.usage = None if self._with_usage else UNSET
        chunk.cism_completion_tokens = self.generation.tokens
        chunk.cism_tokens_per_second = round(self.generation.job.timings.tokens_per_second, 1)
        return chunk

    def events(self, delta: Delta) -> bytes:
        chunks = self.chunks(delta)
        if self.generation.finished:
            self._conclude(chunks[-1])
        return b"".join(map(event, chunks))

    def closing(self) -> bytes:
        if not self._with_usage:
            return b""
        chunk = self.chunk()
        chunk.usage, chunk.timings = usage_of(self.generation), self.generation.job.timings
        return event(chunk)

    def _wrap(self, kind: type[Envelope[Any]], choices: Sequence[object]) -> Envelope[Any]:
        generation = self.generation
        return kind(
            generation.job.id, generation.created, generation.job.model.name, generation.fingerprint, choices
        )

    def _conclude(self, envelope: Envelope[Any]) -> Envelope[Any]:
        envelope.timings = self.generation.job.timings
        envelope.cism_tool_calls = self.generation.server_calls or UNSET
        return envelope
