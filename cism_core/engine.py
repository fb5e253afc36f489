"""The public face of the library."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import (
    AbortedError,
    CismError,
    ParameterError,
    PromptError,
    SettingError,
    UnsupportedError,
)
from cism_core.api.options import MAX_DEFAULT_KV_MB, Capability, EngineInfo, EngineKeywords, EngineOptions
from cism_core.api.outputs import Stats
from cism_core.api.params import PoolingKeywords, SamplingKeywords, SamplingParams, ToolChoice
from cism_core.cache.groups import blocks_for
from cism_core.cache.manager import CacheManager
from cism_core.constraints.compiler import Compiler
from cism_core.constraints.constraint import GrammarBudget
from cism_core.core import Core, Parts
from cism_core.host.machine import available_memory
from cism_core.host.signals import interrupts_deferred
from cism_core.loading.checkpoint import Checkpoint, open_checkpoint
from cism_core.pooling import InputType, Pooled, PoolPreparer, pooling_params
from cism_core.preparation import Preparer, Prompt
from cism_core.request import Output, Request, join_outputs, mean_nll
from cism_core.runtime.fingerprint import engine_fingerprint
from cism_core.runtime.model import Model
from cism_core.scheduling.dealing import Limits
from cism_core.scheduling.pacing import Pacer
from cism_core.scheduling.scheduler import Scheduler
from cism_core.spec.chunks import BLOCK_SIZE
from cism_core.speculation.draft_model import DraftModel, load_draft_model
from cism_core.speculation.drafter import Drafter
from cism_core.speculation.proposer import Proposer
from cism_core.step import Step
from cism_core.text.chat import ChatTemplate, gather_variables
from cism_core.text.tool_prompt import Tool
from cism_core.text.tool_use import tool_use

DEFAULT_NEW_TOKENS = 128

Message = Mapping[str, Any]  # in the shape of OpenAI's chat API, as a `Tool` is


class Engine:
    """One loaded model. Any number of threads may use it at once, and their requests share its steps."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        options: EngineOptions,
        revision: str | None,
        *,
        draft: DraftModel | None = None,
        local_files_only: bool = False,
    ) -> None:
        self.model = model
        self.model_id = checkpoint.model_id
        # What `from_pretrained` would take to load it again. A folder's id is only its name.
        self.source = (
            str(checkpoint.folder) if checkpoint.model_id == checkpoint.folder.name else self.model_id
        )
        self.tokenizer = checkpoint.tokenizer
        self._checkpoint = checkpoint
        self._revision = revision
        self._draft = draft  # loaded when the options name one that this is not
        self._local_files_only = local_files_only
        self._compiler = Compiler(checkpoint)
        self._outbox: deque[Output] = deque()
        self._core = Core(model, self._set_up(options))

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path,
        precision: str = "int8",
        act_precision: str | None = None,
        threads: int | None = None,
        revision: str | None = None,
        local_files_only: bool = False,
        *,
        kernel: str = "auto",
        random_weights: bool = False,
        progress: Callable[[str, float], None] | None = None,
        **options: Unpack[EngineKeywords],
    ) -> Self:
        """Loads a Hugging Face id or a folder. `options` are the fields of `EngineOptions`."""
        checked = EngineOptions(**options)
        checkpoint = open_checkpoint(
            model,
            revision=revision,
            local_files_only=local_files_only,
            random_weights=random_weights,
            progress=progress,
        )
        draft = None
        # First, so that a wrong one is refused before the long wait.
        if checked.draft_model and checkpoint.architecture.has_head:
            draft = load_draft_model(
                checked.draft_model, checkpoint, threads, kernel, local_files_only, progress
            )
        loaded = Model(
            checkpoint,
            precision=precision,
            act_precision=act_precision,
            threads=threads,
            kernel=kernel,
            progress=progress,
        )
        return cls(checkpoint, loaded, checked, revision, draft=draft, local_files_only=local_files_only)

    def configure(self, **options: Unpack[EngineKeywords]) -> None:
        """Changes the named `EngineOptions` of an idle engine. The prefix cache and `stats` start afresh.

        Requests that are already prepared keep their prompts, and run under the new options.
        """
        changes: dict[str, Any] = {**options}
        self._core.replace_parts(
            lambda: self._set_up(EngineOptions(**msgspec.structs.asdict(self.options) | changes))
        )

    def close(self) -> None:
        """Aborts open requests, and returns the memory of the weights and the KV cache."""
        self._core.close()
        self._compiler.clear()
        self.model.close()
        if self._draft:
            self._draft.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def info(self) -> EngineInfo:
        """What is loaded, and how it is set up. It can still be read after `close`."""
        model = self.model
        return EngineInfo(
            model_id=self.model_id,
            revision=self._revision,
            architecture=model.architecture.model_type,
            random_weights=self._checkpoint.random_weights,
            precision=model.precision,
            act_precision=model.act_precision,
            quantization=model.quantization,
            kernel=model.kernel,
            threads=model.threads,
            fingerprint=self._fingerprint,
            weight_bytes=model.weight_bytes,
            weight_mb=round(model.weight_bytes / 2**20, 1),
            kv_bytes_per_token=model.kv_bytes_per_token,
            context_length=self.context_length,
            block_size=BLOCK_SIZE,
            num_blocks=self._core.parts.cache.num_blocks,
            max_batch_tokens=self.options.max_batch_tokens,
            prefill_chunk_tokens=self.options.prefill_chunk_tokens,
            notices=self._notices,
            draft_model=self._draft.model_id if self._draft else None,
            capabilities=self._capabilities,
        )

    def stats(self) -> Stats:
        """The batch and the cache now, and totals since the engine was loaded or configured."""
        return self._core.stats()

    def files_changed(self) -> bool:
        """Whether the model's files have changed on disk since they were loaded. It reads none of them."""
        return self._checkpoint.files_changed()

    # Text

    def encode(self, text: str, *, cancel: threading.Event | None = None) -> list[int]:
        """The ids of a raw prompt, with BOS if the model wants one. Special tokens in it count as such."""
        ids = self.tokenizer.encode(text, cancel=cancel)
        if not self.model.architecture.has_head:  # nothing follows its input, so that gets its end too
            ids += self.tokenizer.frame().after
        return ids

    def decode(
        self,
        ids: Sequence[int],
        keep_special: bool = False,
        *,
        max_bytes: int | None = None,
        cancel: threading.Event | None = None,
    ) -> str:
        """The text of token ids. Special tokens are left out, unless `keep_special` spells them."""
        if not all(0 <= token < self.tokenizer.token_count for token in ids):
            raise PromptError(f"Token ids must be from 0 to {self.tokenizer.token_count - 1}.", "tokens")
        return self.tokenizer.decode(ids, keep_special, max_bytes=max_bytes, cancel=cancel)

    def format_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        cancel: threading.Event | None = None,
    ) -> list[int]:
        """The ids of a conversation, rendered by the chat template up to the start of the reply."""
        self._require("completion")
        variables = gather_variables(variables, continue_final_message, add_generation_prompt, documents)
        return self._template.render(messages, tools, variables, cancel=cancel).token_ids

    # Generating and scoring. `more` are further fields of `SamplingParams`.

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = DEFAULT_NEW_TOKENS,
        temperature: float | None = 0.0,
        top_p: float | None = 1.0,
        top_k: int | None = 0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        *,
        spec_k: int | None = None,
        cancel: threading.Event | None = None,
        **more: Unpack[SamplingKeywords],
    ) -> Output:
        """Continues a prompt, and returns the whole output. Setting `cancel` ends it early."""
        params = _params(max_new_tokens, temperature, top_p, top_k, seed, stop, spec_k, more)
        if params.n > 1:
            raise ParameterError("generate returns one choice. For more, use generate_batch or stream.", "n")
        return self.complete(self._requests([prompt], params, cancel), cancel)[0]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = DEFAULT_NEW_TOKENS,
        temperature: float | None = 0.0,
        top_p: float | None = 1.0,
        top_k: int | None = 0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        spec_k: int | None = None,
        cancel: threading.Event | None = None,
        **more: Unpack[SamplingKeywords],
    ) -> Generator[Output, None, None]:
        """Continues a prompt, and yields what each step adds. Closing the iterator aborts the request."""
        params = _params(max_new_tokens, temperature, top_p, top_k, seed, stop, spec_k, more)
        return self.follow(self._requests([prompt], params, cancel), cancel)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int | None = DEFAULT_NEW_TOKENS,
        temperature: float | None = 0.0,
        top_p: float | None = 1.0,
        top_k: int | None = 0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        *,
        spec_k: int | None = None,
        cancel: threading.Event | None = None,
        **more: Unpack[SamplingKeywords],
    ) -> list[Output]:
        """Continues prompts together, and returns each one's choices in turn. Prompt i uses `seed + i`."""
        if isinstance(prompts, str):
            raise PromptError("prompts must be a list of prompts.", "prompts")
        params = _params(max_new_tokens, temperature, top_p, top_k, seed, stop, spec_k, more)
        return self.complete(self._requests(list(prompts), params, cancel), cancel)

    def logits(self, ids: Prompt, all_positions: bool = False) -> NDArray[np.float32]:
        """What predicts the next token, (vocab,), or what each position predicts, (len(ids), vocab)."""
        self._require("completion")
        request, rows = self._preparer.logits(ids, all_positions)
        self._score([request])
        return rows if all_positions else rows[0]

    def nll(self, text: Prompt, window: int = 128) -> float:
        """The mean negative log-likelihood of a token, in nats, reading `window` tokens at a time."""
        requests = self.prepare_nll(text, window)
        self._score(requests)
        return mean_nll(requests)[0]

    # Embedding and reranking

    def embed(
        self,
        texts: Iterable[Prompt],
        dimensions: int | None = None,
        input_type: InputType | None = None,
        **more: Unpack[PoolingKeywords],
    ) -> NDArray[np.float32]:
        """A vector for each text, (len(texts), width). `input_type` picks the model's own prompt."""
        request, vectors = self.prepare_embed(texts, dimensions, input_type, **more)
        self._score([request])
        return vectors

    def rerank(
        self, query: str, documents: Iterable[str], **more: Unpack[PoolingKeywords]
    ) -> NDArray[np.float32]:
        """Each document's relevance to the query, from 0 to 1, in the order given. A long one is cut."""
        request, scores = self.prepare_rerank(query, documents, **more)
        self._score([request])
        return scores

    # Requests. Preparing one is the slow part, and raises `RequestError` for all that can be known ahead.

    def prepare(
        self, prompt: Prompt, params: SamplingParams, *, cancel: threading.Event | None = None
    ) -> Request:
        """Checks and tokenizes a prompt, and compiles its structure, into a request that is ready to run."""
        return self.prepare_batch([prompt], params, cancel=cancel)[0]

    def prepare_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        *,
        seed_step: int = 1,
        cancel: threading.Event | None = None,
    ) -> list[Request]:
        """A request for each prompt. They share a grammar's time. Prompt i uses `seed + i * seed_step`."""
        self._require("completion")
        grammar, budget = self._compiler.compile(params.structure, cancel=cancel), GrammarBudget()
        return [
            self._preparer.generation(
                prompt, params.for_prompt(index * seed_step), grammar=grammar, budget=budget, cancel=cancel
            )
            for index, prompt in enumerate(prompts)
        ]

    def prepare_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams,
        *,
        tools: Sequence[Tool] = (),
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        cancel: threading.Event | None = None,
    ) -> Request:
        """Renders a conversation into a request. Read each choice's text with `ReplyParser(request.chat)`."""
        self._require("completion")
        use = tool_use(tools, tool_choice, parallel_tool_calls)
        check = partial(self._preparer.refuse_if_huge, params=params, name="messages", cancel=cancel)
        variables = gather_variables(variables, continue_final_message, add_generation_prompt, documents)
        chat = self._template.render(messages, tools if use else (), variables, check, cancel)
        grammar = self._compiler.compile(params.structure, use, chat, cancel)
        return self._preparer.generation(chat.token_ids, params, grammar=grammar, chat=chat, cancel=cancel)

    def prepare_nll(
        self, text: Prompt, window: int = 128, *, cancel: threading.Event | None = None
    ) -> list[Request]:
        """Cuts a text into requests that score it. Run them, and then give them to `mean_nll`."""
        self._require("completion")
        return self._preparer.windows(text, window, cancel)

    def prepare_embed(
        self,
        texts: Iterable[Prompt],
        dimensions: int | None = None,
        input_type: InputType | None = None,
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[PoolingKeywords],
    ) -> Pooled:
        """A request for what `embed` gives, and the array that holds it once the request has ended."""
        params = pooling_params(**more)
        return self._pooling("embedding").embeddings(texts, dimensions, input_type, params, cancel)

    def prepare_rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[PoolingKeywords],
    ) -> Pooled:
        """A request for what `rerank` gives, and the array that holds it once the request has ended."""
        return self._pooling("rerank").scores(query, documents, pooling_params(**more), cancel)

    def follow(
        self, requests: Sequence[Request], cancel: threading.Event | None = None
    ) -> Generator[Output, None, None]:
        """Runs requests together on the calling thread, as their outputs are read. Closing it aborts them."""
        core = self._core
        unfinished: set[Request] = set()
        inbox: deque[Output] = deque()
        try:
            with interrupts_deferred():
                core.submit(requests, inbox)
                unfinished.update(requests)
            while unfinished:
                if cancel and cancel.is_set():
                    cancel = None
                    for request in unfinished:
                        core.abort(request)
                if not inbox:
                    core.step()
                    continue
                output = inbox.popleft()
                if output.error:
                    raise output.error
                if output.last:
                    unfinished.remove(output.request)
                yield output
        finally:
            for request in unfinished:
                core.abort(request)

    def complete(self, requests: Sequence[Request], cancel: threading.Event | None = None) -> list[Output]:
        """Runs requests together to their ends. Returns the whole choices of each in turn."""
        parts: dict[Request, list[list[Output]]] = {r: [[] for _ in r.unfinished] for r in requests}
        with closing(self.follow(requests, cancel)) as outputs:
            for output in outputs:
                parts[output.request][output.index].append(output)
        return [join_outputs(choice) for choices in parts.values() for choice in choices]

    # The step loop, for a caller that drives it: plan, run, commit, for as long as `has_work`.
    # Only `run` is slow, and it releases the GIL.

    @property
    def has_work(self) -> bool:
        """Whether a request is open, or `commit` has outputs yet to return."""
        return self._core.busy or bool(self._outbox)

    def submit(self, request: Request) -> None:
        """Queues a request, whose outputs will come from `commit`."""
        self._core.submit([request], self._outbox)

    def abort(self, request: Request) -> None:
        """Ends a request within a step, if it is open. `commit` still returns its last outputs."""
        self._core.abort(request)

    def plan(self, shared: bool = False) -> Step:
        """Decides the next step. `shared` keeps it short, for another model's streams on the same thread."""
        return self._core.plan(shared)

    def run(self, step: Step) -> None:
        """Runs the model for a step that `plan` gave."""
        self._core.run(step)

    def commit(self, step: Step) -> list[Output]:
        """Ends a step that has run, and returns what is new for the requests that came by `submit`."""
        self._core.commit(step)
        return [self._outbox.popleft() for _ in range(len(self._outbox))]

    def _requests(
        self, prompts: Sequence[Prompt], params: SamplingParams, cancel: threading.Event | None
    ) -> list[Request]:
        try:
            return self.prepare_batch(prompts, params, cancel=cancel)
        except AbortedError:  # the caller expects outputs that end in "abort", and they need no grammar
            return self.prepare_batch(prompts, msgspec.structs.replace(params, structure=None))

    def _require(self, capability: Capability) -> None:
        if capability not in self._capabilities:
            able = ", ".join(self._capabilities)
            raise UnsupportedError(
                f"{self.model_id} is no model for {capability}. It can do: {able}.", "model"
            )

    def _pooling(self, purpose: Capability) -> PoolPreparer:
        self._require(purpose)
        assert self._pool_preparer
        return self._pool_preparer

    def _score(self, requests: Sequence[Request]) -> None:
        if any(output.finish_reason == "abort" for output in self.follow(requests)):
            raise CismError("The engine was closed before the scores were ready.")

    def _set_up(self, options: EngineOptions) -> Parts:
        checkpoint, architecture = self._checkpoint, self._checkpoint.architecture
        template_source = options.chat_template or checkpoint.chat_template
        template = ChatTemplate(template_source, self.tokenizer)
        pooler = checkpoint.pooler
        longest = pooler.max_length if pooler and not architecture.has_head else architecture.max_context
        wanted = options.context_length or longest
        if not architecture.has_head:  # the limit may be meant for a chat model that is served beside it
            wanted = min(wanted, longest)
        if wanted > longest:
            raise SettingError(f"context_length must be at most the model's {longest}.")
        megabytes = options.kv_cache_mb or min(available_memory() / 4 / 2**20, MAX_DEFAULT_KV_MB)
        block_bytes = self.model.kv_bytes_per_token * BLOCK_SIZE
        num_blocks = int(megabytes * 2**20 / block_bytes)
        if not num_blocks:
            raise SettingError(f"kv_cache_mb must be at least {block_bytes / 2**20:.3g}, to hold one block.")
        draft = self._draft_model_for(options)
        limits = Limits(
            options.max_batch,
            options.max_batch_tokens,
            options.prefill_chunk_tokens,
            options.max_wait,
        )
        cache = CacheManager(num_blocks, self.model.cache_windows, limits.step_tokens)
        context_length = cache.longest_sequence(wanted)
        drafter = Drafter(draft, self.model, max(num_blocks, blocks_for(context_length))) if draft else None
        self.model.allocate_kv(num_blocks)

        self.options, self._template, self._draft = options, template, draft
        self.context_length = context_length
        self._fingerprint = engine_fingerprint(self.model, checkpoint, template_source)
        self._notices = checkpoint.notices
        if options.draft_model and not draft:
            self._notices += ("It generates no text, so it has no use for the draft model.",)
        if self.context_length < wanted:
            self._notices += (
                f"The context is clamped from {wanted:,} to {self.context_length:,} tokens, which is all "
                "that the KV cache holds. Raise --kv-cache-mb for more.",
            )
        self._preparer = Preparer(checkpoint, self.context_length)
        self._pool_preparer = PoolPreparer(checkpoint, pooler, self.context_length) if pooler else None
        self._capabilities: tuple[Capability, ...] = (
            *(("completion", *template.capabilities) if architecture.has_head else ()),
            *([pooler.purpose] if pooler else []),
        )
        scheduler = Scheduler(cache, limits, _first_pacer(self.model))
        return Parts(options, self.context_length, cache, scheduler, Proposer(drafter))

    def _draft_model_for(self, options: EngineOptions) -> DraftModel | None:
        if not options.draft_model or not self.model.architecture.has_head:
            return None
        if self._draft and self._draft.source == options.draft_model:
            return self._draft
        threads, kernel = self.model.threads, self.model.kernel
        return load_draft_model(
            options.draft_model, self._checkpoint, threads, kernel, self._local_files_only
        )


def _params(
    max_new_tokens: int | None,
    temperature: float | None,
    top_p: float | None,
    top_k: int | None,
    seed: int | None,
    stop: str | Sequence[str] | None,
    spec_k: int | None,
    more: SamplingKeywords,
) -> SamplingParams:
    max_tokens = more.get("max_tokens", max_new_tokens)
    if max_new_tokens not in (DEFAULT_NEW_TOKENS, max_tokens):
        raise ParameterError("max_tokens is another name for max_new_tokens: give only one.", "max_tokens")
    fields: SamplingKeywords = {**more, "max_tokens": max_tokens}
    stop = [stop] if isinstance(stop, str) else stop or ()
    return SamplingParams(
        temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop, spec_k=spec_k, **fields
    )


def _first_pacer(model: Model) -> Pacer:
    """A cautious guess from the model's multiplications. The first long step corrects the speed."""
    matrices = model.multiplications_per_token
    attention = 2.5 * model.multiplications_per_position  # in floats, so slower than the matrices
    return Pacer(seconds_per_token=matrices / 50e9, crossover=matrices / attention)
