"""What surrounds the choices in chat and completion replies: ids, usage and timings."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from cism_core.api.outputs import Timings
from cism_core.engine.request import Request
from cism_server.http.delivery import event
from cism_server.requests.choice import Delta
from cism_server.requests.reply import Reply
from cism_server.requests.server_tools import ServerCall
from cism_server.routes.fields import StreamOptions
from cism_server.routes.openai.logprobs import RANK_BYTES, PromptScores, prompt_scores
from cism_server.routes.replies import DONE, B, ReplyWriter

C = TypeVar("C")


class PromptDetails(msgspec.Struct):
    """The prompt tokens that came from the prefix cache."""

    cached_tokens: int


class CompletionDetails(msgspec.Struct):
    """The output tokens that were thoughts."""

    reasoning_tokens: int


class Speculation(msgspec.Struct):
    """How many draft tokens were proposed, and kept."""

    spec_proposed: int
    spec_accepted: int
    spec_accept_rate: float | None


class CompletionUsage(Speculation):
    """The token counts of a reply."""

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
    prompt_logprobs: PromptScores | UnsetType = UNSET
    cism_warnings: list[str] | UnsetType = UNSET
    cism_tool_calls: list[ServerCall] | UnsetType = UNSET
    cism_completion_tokens: int | UnsetType = UNSET
    cism_tokens_per_second: float | UnsetType = UNSET


def usage_of(reply: Reply) -> CompletionUsage:
    """A reply's token counts so far."""
    usage = reply.job.usage
    return CompletionUsage(
        spec_proposed=usage.spec_proposed,
        spec_accepted=usage.spec_accepted,
        spec_accept_rate=usage.spec_accepted / usage.spec_proposed if usage.spec_proposed else None,
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        prompt_tokens_details=PromptDetails(usage.cached_tokens),
        completion_tokens_details=CompletionDetails(reply.reasoning_tokens),
    )


class EnvelopeWriter(ReplyWriter[B]):
    """Writes the envelope of a reply or a chunk. A subclass only writes choices."""

    stream_end = DONE
    reply_type: ClassVar[type[Envelope[Any]]]
    chunk_type: ClassVar[type[Envelope[Any]]]

    def __init__(self, body: B, reply: Reply) -> None:
        super().__init__(body, reply)
        self._options = body.stream_options or StreamOptions()

    def echoed_bytes(self) -> int:
        """Counts what ranks add to the scores of `prompt_logprobs`."""
        if self.body.prompt_logprobs is None:
            return 0
        tokens = sum(len(request.prompt) * request.params.n for request in self.reply.requests)
        return tokens * (self.body.prompt_logprobs + 1) * RANK_BYTES

    def prompt_logprobs(self, request: Request) -> PromptScores | UnsetType:
        """The scores of a request's prompt, if the field `prompt_logprobs` asked for them."""
        if self.body.prompt_logprobs is None:
            return UNSET
        return prompt_scores(request, self.body.prompt_logprobs, self.reply.tokenizer)

    @abstractmethod
    def whole_choice(self, delta: Delta) -> object:
        """A delta as a choice of the reply."""

    @abstractmethod
    def chunks(self, delta: Delta) -> list[Envelope[Any]]:
        """A delta as chunks of a stream."""

    def whole(self) -> Envelope[Any]:
        """All the choices, with usage, timings and warnings."""
        # Encoded one at a time, so that a large reply neither holds the GIL for long nor exists twice over.
        choices = [
            msgspec.Raw(msgspec.json.encode(self.whole_choice(delta))) for delta in self.reply.whole_choices()
        ]
        envelope = self._wrap(self.reply_type, choices)
        envelope.usage = usage_of(self.reply)
        envelope.cism_warnings = self.reply.warnings or UNSET
        return self._conclude(envelope)

    def chunk(self, *choices: object) -> Envelope[Any]:
        """A chunk that holds `choices`."""
        chunk = self._wrap(self.chunk_type, choices)
        if self._options.include_usage:
            chunk.usage = usage_of(self.reply) if self._options.continuous_usage_stats else None
        chunk.cism_completion_tokens = self.reply.tokens
        chunk.cism_tokens_per_second = round(self.reply.job.timings.tokens_per_second, 1)
        return chunk

    def events(self, delta: Delta) -> bytes:
        """A delta's chunks. The reply's last has its timings."""
        chunks = self.chunks(delta)
        if self.reply.finished:
            self._conclude(chunks[-1])
            if not self._options.include_usage:
                chunks[-1].cism_warnings = self.reply.warnings or UNSET
        return b"".join(map(event, chunks))

    def closing(self) -> bytes:
        """The chunk of token counts, if it was asked for."""
        if not self._options.include_usage:
            return b""
        chunk = self.chunk()
        chunk.usage, chunk.timings = usage_of(self.reply), self.reply.job.timings
        chunk.cism_warnings = self.reply.warnings or UNSET
        return event(chunk)

    def _wrap(self, kind: type[Envelope[Any]], choices: Sequence[object]) -> Envelope[Any]:
        reply = self.reply
        return kind(reply.job.id, reply.created, reply.job.model_name, reply.fingerprint, choices)

    def _conclude(self, envelope: Envelope[Any]) -> Envelope[Any]:
        envelope.timings = self.reply.job.timings
        envelope.cism_tool_calls = self.reply.server_calls or UNSET
        return envelope
