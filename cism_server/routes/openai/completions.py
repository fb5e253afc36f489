"""`/v1/completions`, and `/v1/batch`, which differs only in its seeds and its envelope."""

from functools import partial
from typing import Any, ClassVar, cast

import msgspec
from aiohttp import web
from msgspec import UNSET, UnsetType

from cism_core import Content, Engine, Request
from cism_server.http.body import json_response, read_body
from cism_server.http.openapi import describe
from cism_server.routes.openai.envelope import Envelope, EnvelopeFormat
from cism_server.routes.openai.fields import GenerationRequest, refuse
from cism_server.routes.openai.generation import Generation, Prepare, Rendered, generate, render
from cism_server.routes.openai.logprobs import CompletionLogprobs, CompletionScorer, TopCount
from cism_server.serving.choice import Choice, Delta, FinishReason, text_of
from cism_server.serving.errors import ApiError

DEFAULT_MAX_TOKENS = 128
MAX_SEQUENCES = 256  # prompts times `n`

Prompt = str | list[int]

routes = web.RouteTableDef()


class _TextRequest(GenerationRequest, kw_only=True):
    logprobs: TopCount | None = None
    echo: bool | None = None
    # Read only to be refused.
    suffix: str | None = None
    best_of: int | None = None

    def work(self, prompts: list[Prompt], field: str, seed_step: int = 0) -> Prepare:
        params = self.params(DEFAULT_MAX_TOKENS, self.logprobs, self.logprobs if self.echo else None)
        refuse(suffix=self.suffix, best_of=self.best_of not in (None, 1, params.n))
        if not prompts:
            raise ApiError("invalid_prompt", f"`{field}` is an empty list.", field)
        if len(prompts) * params.n > MAX_SEQUENCES:
            message = f"A request may hold at most {MAX_SEQUENCES} sequences (prompts times `n`)."
            raise ApiError("invalid_parameter", message, field)
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError("invalid_prompt", f"`{field}` mixes token ids with whole prompts.", field)

        def prepare(engine: Engine) -> list[Request]:
            return [
                engine.prepare(prompt, params.for_prompt(i * seed_step)) for i, prompt in enumerate(prompts)
            ]

        return prepare


class CompletionRequest(_TextRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]

    def prompts(self) -> list[Prompt]:
        """Goes by the first item, since a walk over millions would stall the loop. The engine checks ids."""
        single = isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int))
        return cast(list[Prompt], [self.prompt] if single else self.prompt)


class BatchRequest(_TextRequest, kw_only=True):
    prompts: list[Prompt]


class CompletionChoice(msgspec.Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class Completion(Envelope[CompletionChoice], tag="text_completion"):
    pass


class SchedulerLimits(msgspec.Struct):
    max_batch_tokens: int
    prefill_chunk_tokens: int
    block_size: int
    num_blocks: int


class BatchCompletion(Envelope[CompletionChoice], tag="batch.completion"):
    scheduler: SchedulerLimits | UnsetType = UNSET


class CompletionFormat(EnvelopeFormat):
    reply_type: ClassVar[type[Envelope[Any]]] = Completion
    chunk_type = Completion

    def __init__(self, body: _TextRequest, prompts: list[Prompt], generation: Generation) -> None:
        super().__init__(body, generation)
        self._prompts = prompts
        self._echo = bool(body.echo)
        self._scorers: dict[Choice, CompletionScorer] = {}

    def whole_choice(self, delta: Delta) -> CompletionChoice:
        choice = delta.choice
        text = text_of(delta.pieces, Content)
        if self._echo and delta.first:
            text = self._prompt_text(choice) + text
        part = CompletionChoice(
            choice.index, text, self._logprobs(delta), choice.finish_reason, choice.stop_reason
        )
        if self.with_token_ids:
            part.token_ids = delta.token_ids
            part.prompt_token_ids = choice.request.prompt if delta.first else UNSET
        return part

    def chunks(self, delta: Delta) -> list[Envelope[Any]]:
        return [self.chunk(self.whole_choice(delta))]

    def _logprobs(self, delta: Delta) -> CompletionLogprobs | None:
        if delta.logprobs is None:
            return None
        choice, logprobs = delta.choice, CompletionLogprobs()
        if delta.first:
            self._scorers[choice] = CompletionScorer(self.generation.tokenizer, self._prompt_text(choice))
            if self._echo:
                self._scorers[choice].add_prompt(
                    logprobs, choice.request.prompt, choice.request.prompt_logprobs
                )
        self._scorers[choice].add_output(logprobs, delta.logprobs)
        return logprobs

    def _prompt_text(self, choice: Choice) -> str:
        params = choice.request.params
        prompt = self._prompts[choice.index // params.n]
        if isinstance(prompt, str) and params.truncate_prompt_tokens is None:
            return prompt
        return self.generation.tokenizer.decode(choice.request.prompt, keep_special=True)


class BatchFormat(CompletionFormat):
    reply_type = BatchCompletion

    def reply(self) -> Envelope[Any]:
        limits = msgspec.convert(self.generation.job.engine.info, SchedulerLimits, from_attributes=True)
        return msgspec.structs.replace(super().reply(), scheduler=limits)


@routes.post("/v1/completions")
@describe(CompletionRequest, Completion, chunk=Completion)
async def completions(request: web.Request) -> web.StreamResponse:
    """Continue one prompt or several."""
    body = await read_body(request, CompletionRequest)
    prompts = body.prompts()
    return await generate(
        request, body, body.work(prompts, "prompt"), "cmpl-", partial(CompletionFormat, body, prompts)
    )


@routes.post("/v1/completions/render")
@describe(CompletionRequest, list[Rendered])
async def render_completions(request: web.Request) -> web.Response:
    """The token ids of each prompt of a completion request, for routers."""
    body = await read_body(request, CompletionRequest)
    return json_response(await render(request, body, body.work(body.prompts(), "prompt")))


@routes.post("/v1/batch")
@describe(BatchRequest, BatchCompletion, chunk=Completion)
async def batch(request: web.Request) -> web.StreamResponse:
    """Continue many prompts. Prompt i is sampled with `seed + i`."""
    body = await read_body(request, BatchRequest)
    work = body.work(body.prompts, "prompts", seed_step=1)
    return await generate(request, body, work, "batch-", partial(BatchFormat, body, body.prompts))
