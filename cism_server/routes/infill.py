"""`/infill`: llama.cpp's route for filling in the middle, which its editor plugins call."""

from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import UNSET, UnsetType

from cism_core import Content, Infill, SourceFile
from cism_server.http.delivery import event
from cism_server.http.openapi import describe
from cism_server.requests.choice import Delta, ReplyChoice, text_of
from cism_server.requests.inputs import Prompts
from cism_server.routes.fields import PromptRequest, refuse
from cism_server.routes.openai.completions import DEFAULT_MAX_TOKENS
from cism_server.routes.replies import ReplyWriter, send_reply

MAX_EXTRA_FILES = 1024
MAX_RESPONSE_FIELDS = 64

routes = web.RouteTableDef()


class ExtraFile(msgspec.Struct):
    """Code from elsewhere, for the model to read first."""

    text: str
    filename: str | None = None


class InfillRequest(PromptRequest, kw_only=True):
    """The body of an infill."""

    input_prefix: str
    input_suffix: str | None = None
    input_extra: Annotated[list[ExtraFile], msgspec.Meta(max_length=MAX_EXTRA_FILES)] | None = None
    prompt: str | None = None  # follows the prefix: the current line, up to the cursor
    n_indent: int | None = None
    response_fields: Annotated[list[str], msgspec.Meta(max_length=MAX_RESPONSE_FIELDS)] | None = None
    return_tokens: bool | None = None

    def __post_init__(self) -> None:
        """Cuts a prompt that does not fit, unless the request says otherwise."""
        if self.truncate_prompt_tokens is None:
            self.truncate_prompt_tokens = -1

    def source(self) -> Prompts:
        """What the request asks for. Refuses what the reply has no place for."""
        refuse("Use /v1/completions.", prompt_logprobs=self.prompt_logprobs is not None)
        refuse("Use `return_tokens`.", return_token_ids=self.return_token_ids)
        files = [SourceFile(file.text, file.filename or "") for file in self.input_extra or ()]
        infill = Infill(
            self.input_prefix + (self.prompt or ""), self.input_suffix or "", files, self.n_indent or 0
        )
        return Prompts([infill], self.params(DEFAULT_MAX_TOKENS), translation=self.translation())


class InfillTimings(msgspec.Struct):
    """The tokens that came from the cache, were read and were written, and how long that took."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class InfillChunk(msgspec.Struct):
    """What an event adds to one middle."""

    index: int
    content: str
    tokens: list[int]
    stop: bool


class InfillReply(InfillChunk):
    """One middle, or the last event of its stream."""

    model: str
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    truncated: bool
    tokens_evaluated: int
    tokens_cached: int
    tokens_predicted: int
    generation_settings: dict[str, int]
    timings: InfillTimings
    cism_warnings: list[str] | UnsetType


class InfillWriter(ReplyWriter[InfillRequest]):
    """Writes a reply as llama.cpp does."""

    id_prefix = "infill-"

    def whole(self) -> object:
        """The middle, or a list if several were asked for."""
        middles = [self._ending(delta) for delta in self.reply.whole_choices()]
        return middles[0] if len(middles) == 1 else middles

    def events(self, delta: Delta) -> bytes:
        """An event with the delta's text, and then one without any if the middle has ended."""
        chunk = InfillChunk(delta.choice.index, text_of(delta.pieces, Content), delta.token_ids, stop=False)
        if delta.choice.finish_reason is None:
            return event(chunk)
        return event(chunk) + event(self._ending(msgspec.structs.replace(delta, pieces=[], token_ids=[])))

    def _ending(self, delta: Delta) -> object:
        reply, choice = self.reply, delta.choice
        usage = choice.request.usage
        word = choice.stop_reason if isinstance(choice.stop_reason, str) else ""
        ending = InfillReply(
            index=choice.index,
            content=text_of(delta.pieces, Content),
            tokens=delta.token_ids if self.body.return_tokens else [],
            stop=True,
            model=reply.job.model_name,
            stop_type="limit" if choice.finish_reason == "length" else "word" if word else "eos",
            stopping_word=word,
            truncated=bool(choice.request.truncated_tokens),
            tokens_evaluated=usage.prompt_tokens,
            tokens_cached=usage.cached_tokens,
            tokens_predicted=choice.tokens,
            generation_settings={"n_ctx": reply.job.engine.context_length},
            timings=_timings(choice),
            cism_warnings=reply.warnings or UNSET,
        )
        fields = self.body.response_fields
        return _selected(msgspec.to_builtins(ending), fields) if fields else ending


def _timings(choice: ReplyChoice) -> InfillTimings:
    usage, timings = choice.request.usage, choice.request.timings
    read, rate = usage.prompt_tokens - usage.cached_tokens, timings.tokens_per_second
    return InfillTimings(
        cache_n=usage.cached_tokens,
        prompt_n=read,
        prompt_ms=timings.prefill_ms,
        prompt_per_token_ms=timings.prefill_ms / max(read, 1),
        prompt_per_second=1000 * read / timings.prefill_ms if timings.prefill_ms else 0.0,
        predicted_n=choice.tokens,
        predicted_ms=timings.decode_ms,
        predicted_per_token_ms=1000 / rate if rate else 0.0,
        predicted_per_second=rate,
    )


def _selected(ending: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """The values at paths such as `timings/prompt_n`, each under its whole path, and any warnings."""
    nested = {
        f"{name}/{inner}": item
        for name, value in ending.items()
        if isinstance(value, dict)
        for inner, item in value.items()
    }
    return {path: value for path, value in (ending | nested).items() if path in (*paths, "cism_warnings")}


@routes.post("/infill")
@describe(InfillRequest, InfillReply, chunk=InfillChunk)
async def infill(request: web.Request) -> web.StreamResponse:
    """Fill in the middle of a text, in the shape of llama.cpp's server."""
    return await send_reply(request, InfillRequest, InfillWriter)
