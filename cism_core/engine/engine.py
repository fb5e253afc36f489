"""`Engine`, the library's public interface to one loaded model."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import AbortedError, CismError, ParameterError, PromptError, UnsupportedError
from cism_core.api.options import (
    ActPrecision,
    Capability,
    EngineInfo,
    EngineKeywords,
    EngineOptions,
    KvPrecision,
    LoadOptions,
    Precision,
    Progress,
)
from cism_core.api.outputs import Stats
from cism_core.api.params import (
    DEFAULT_NEW_TOKENS,
    Infill,
    SamplingKeywords,
    SamplingParams,
    ToolChoice,
    params_from_arguments,
)
from cism_core.api.transcripts import TranscribeKeywords, Transcript
from cism_core.cache.disk import FLUSH_SECONDS
from cism_core.engine.core import Core
from cism_core.engine.load_plan import LoadPlan, plan_load
from cism_core.engine.parts import Parts, build_parts, engine_info, open_prompt_files
from cism_core.engine.pictures import PromptPictures, vision_of
from cism_core.engine.pooling import (
    ClassifyKeywords,
    EmbedKeywords,
    InputType,
    Pooled,
    PoolPreparer,
    RerankKeywords,
)
from cism_core.engine.preparation import Prompt
from cism_core.engine.request import Output, Request, join_outputs, mean_nll, take_all
from cism_core.engine.step import Step
from cism_core.engine.transcription import Transcription
from cism_core.media.sound import Audio
from cism_core.runtime.memory import Sizes, footprint_of
from cism_core.speculation.draft_model import load_draft_model, open_draft_model
from cism_core.store.loading import Keep, load_model
from cism_core.structured.compiler import Compiler
from cism_core.structured.constraint import GrammarBudget
from cism_core.tasks.thinking import with_thinking_budget
from cism_core.text.chat import gather_variables
from cism_core.text.tool_prompt import PlainTool
from cism_core.text.tool_use import tool_use

GivenMessage = Mapping[str, Any]  # in the shape of OpenAI's chat API, as a tool is


class Engine:
    """One loaded model. Any number of threads may use it at once, and their requests share its steps."""

    def __init__(self, plan: LoadPlan, progress: Progress | None = None, keep: Keep = "choice") -> None:
        """Loads the models of a plan. Programs call `from_pretrained`."""
        loading, options, draft = plan.loading, plan.options, None
        if plan.draft and options.draft_model:  # first, so that a wrong one is refused before the long wait
            served = plan.model.checkpoint.for_context(options.context_length)
            draft = load_draft_model(options.draft_model, plan.draft, served, loading, progress, keep)
        self._opened, checkpoint, self.model = load_model(
            plan.model, loading, options.context_length, progress, keep
        )
        self.model_id = checkpoint.model_id
        self.source = checkpoint.source  # what `from_pretrained` would take to load it again
        self.tokenizer = checkpoint.text.tokenizer
        self._checkpoint = checkpoint
        self.load_options = loading
        self._keep: Keep = keep
        self._compiler = Compiler(checkpoint)
        self._outbox: deque[Output] = deque()
        files = open_prompt_files(checkpoint, self.model, options)
        self._core = Core(self.model, build_parts(checkpoint, self.model, draft, files, options))

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path,
        precision: str | None = None,
        *,
        act_precision: str | None = None,
        kv_precision: str | None = None,
        threads: int | None = None,
        kernel: str = "auto",
        revision: str | None = None,
        local_files_only: bool = False,
        random_weights: bool = False,
        save_packed: bool = True,
        progress: Progress | None = None,
        **options: Unpack[EngineKeywords],
    ) -> Self:
        """Loads a Hugging Face id, a folder, or a name in the store. `options` are `EngineOptions`."""
        loading = LoadOptions(
            precision=cast(Precision | None, precision),  # the three are checked against the model
            act_precision=cast(ActPrecision | None, act_precision),
            kv_precision=cast(KvPrecision | None, kv_precision),
            threads=threads,
            kernel=kernel,
            revision=revision,
            local_files_only=local_files_only,
            random_weights=random_weights,
        )
        plan = plan_load(model, loading, EngineOptions(**options), progress)
        return cls(plan, progress, "choice" if save_packed else "nothing")

    def configure(self, **options: Unpack[EngineKeywords]) -> None:
        """Changes the named `EngineOptions` of an idle engine. The prefix cache and `stats` start afresh.

        Requests that are already prepared keep their prompts, and run under the new options.
        """
        checkpoint, model, draft = self._checkpoint, self.model, self._core.parts.draft
        fields: dict[str, Any] = {**msgspec.structs.asdict(self.options), **options}
        changed = EngineOptions(**fields)
        # Downloads and the disk come first, since the core's lock would stop every other caller.
        if not changed.draft_model or not model.architecture.writes_text:
            draft = None
        elif not draft or draft.source != changed.draft_model:
            opened = open_draft_model(changed.draft_model, self.load_options, None)
            draft = load_draft_model(
                changed.draft_model, opened, checkpoint, self.load_options, None, self._keep
            )
        self.flush_prompt_cache()
        files = open_prompt_files(checkpoint, model, changed)
        self._core.replace_parts(partial(build_parts, checkpoint, model, draft, files, changed))

    def close(self) -> None:
        """Aborts open requests, and returns the memory of the weights and the KV cache."""
        self._core.close()
        self.flush_prompt_cache()
        self._compiler.clear()
        self.model.close()
        if draft := self._core.parts.draft:
            draft.model.close()

    def flush_prompt_cache(self, seconds: float = FLUSH_SECONDS) -> None:
        """Waits, up to that long, until the requests that have ended are saved in `prompt_cache_dir`."""
        if disk := self._core.parts.cache.disk:
            disk.flush(seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def options(self) -> EngineOptions:
        """The options that it was loaded with, as `configure` has changed them."""
        return self._core.parts.options

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its reply, or in an input to pool."""
        return self._core.parts.context_length

    @property
    def info(self) -> EngineInfo:
        """What is loaded, and how it is set up. It can still be read after `close`."""
        return engine_info(self._checkpoint, self.model, self._core.parts)

    @property
    def memory_bytes(self) -> int:
        """The most memory that it may come to use, as `estimate_footprint` estimates it."""
        parts = self._core.parts
        draft = Sizes.of_model(parts.draft.model) if parts.draft else None
        footprint = footprint_of(Sizes.of_model(self.model), draft, parts.context_length)
        return footprint.total_bytes(self.info.cache_bytes / 2**20)

    def stats(self) -> Stats:
        """The batch and the cache now, and totals since the engine was loaded or configured."""
        return msgspec.structs.replace(self._core.stats(), grammar_bytes=self._compiler.cached_bytes)

    def files_changed(self) -> bool:
        """Whether loading it again would read other files. It reads none of them."""
        return self._opened.files_changed()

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
        """The text of token ids. Special tokens are left out, unless `keep_special` is set."""
        if not all(0 <= token < self.tokenizer.token_count for token in ids):
            raise PromptError(f"Token ids must be from 0 to {self.tokenizer.token_count - 1}.", "tokens")
        return self.tokenizer.decode(ids, keep_special, max_bytes=max_bytes, cancel=cancel)

    def format_chat(
        self,
        messages: Sequence[GivenMessage],
        tools: Sequence[PlainTool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        cancel: threading.Event | None = None,
    ) -> list[int]:
        """The ids of a conversation, rendered by the chat template up to the start of the reply."""
        parts = self._parts_for("completion")
        variables = gather_variables(variables, continue_final_message, add_generation_prompt, documents)
        pictures = self._new_pictures(cancel)
        lay_out = pictures.lay_out if pictures else None
        return parts.template.render(messages, tools, variables, None, cancel, lay_out).token_ids

    # Generating and scoring. `more` are the fields of `SamplingParams`; here decoding is greedy by default.

    def generate(
        self,
        prompt: Prompt | Infill,
        max_new_tokens: int | None = DEFAULT_NEW_TOKENS,
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[SamplingKeywords],
    ) -> Output:
        """Continues a prompt, and returns the whole output. Setting `cancel` ends it early."""
        params = params_from_arguments(max_new_tokens, more)
        if params.n > 1:
            raise ParameterError("generate returns one choice. For more, use generate_batch or stream.", "n")
        return self.complete(self._requests([prompt], params, cancel), cancel)[0]

    def stream(
        self,
        prompt: Prompt | Infill,
        max_new_tokens: int | None = DEFAULT_NEW_TOKENS,
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[SamplingKeywords],
    ) -> Generator[Output, None, None]:
        """Continues a prompt, and yields what each step adds. Closing the iterator aborts the request."""
        return self.follow(
            self._requests([prompt], params_from_arguments(max_new_tokens, more), cancel), cancel
        )

    def generate_batch(
        self,
        prompts: Iterable[Prompt | Infill],
        max_new_tokens: int | None = DEFAULT_NEW_TOKENS,
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[SamplingKeywords],
    ) -> list[Output]:
        """Continues prompts together, and returns each one's choices in turn. Prompt i uses `seed + i`."""
        if isinstance(prompts, str):
            raise PromptError("prompts must be a list of prompts.", "prompts")
        params = params_from_arguments(max_new_tokens, more)
        return self.complete(self._requests(list(prompts), params, cancel), cancel)

    def logits(self, ids: Prompt, all_positions: bool = False) -> NDArray[np.float32]:
        """What predicts the next token, (vocab,), or what each position predicts, (len(ids), vocab)."""
        request, rows = self._parts_for("completion").preparer.logits(ids, all_positions)
        self._score([request])
        return rows if all_positions else rows[0]

    def nll(self, text: Prompt, window: int = 128) -> float:
        """The mean negative log-likelihood of a token, in nats, reading `window` tokens at a time."""
        requests = self.prepare_nll(text, window)
        self._score(requests)
        return mean_nll(requests)[0]

    # Embedding, reranking and classifying

    def embed(
        self,
        texts: Iterable[Prompt],
        dimensions: int | None = None,
        input_type: InputType | None = None,
        **more: Unpack[EmbedKeywords],
    ) -> NDArray[np.float32]:
        """A vector for each text, (len(texts), width). One that is too long is read in windows."""
        request, vectors = self.prepare_embed(texts, dimensions, input_type, **more)
        self._score([request])
        return vectors

    def rerank(
        self, query: str, documents: Iterable[str], **more: Unpack[RerankKeywords]
    ) -> NDArray[np.float32]:
        """Each document's relevance to the query, from 0 to 1, in the order given. A long pair is cut."""
        request, scores = self.prepare_rerank(query, documents, **more)
        self._score([request])
        return scores

    def classify(self, texts: Iterable[Prompt], **more: Unpack[ClassifyKeywords]) -> NDArray[np.float32]:
        """The probability of each of `info.labels`, (len(texts), labels). A long text is read in windows."""
        request, probabilities = self.prepare_classify(texts, **more)
        self._score([request])
        return probabilities

    # Transcribing

    def transcribe(
        self, audio: Audio, language: str | None = None, **more: Unpack[TranscribeKeywords]
    ) -> Transcript:
        """What a recording says. It is a path, a file or its bytes, or float samples at 16 kHz."""
        transcription = self.prepare_transcribe(audio, language, **more)
        while not transcription.done:
            transcription.advance()
            if transcription.request:
                self._score([transcription.request])
        return transcription.transcript

    # Requests. Preparing one is the slow part, and raises `RequestError` for all that can be known ahead.

    def prepare(
        self, prompt: Prompt | Infill, params: SamplingParams, *, cancel: threading.Event | None = None
    ) -> Request:
        """Checks and tokenizes a prompt, and compiles its structure, into a request that is ready to run."""
        return self.prepare_batch([prompt], params, cancel=cancel)[0]

    def prepare_batch(
        self,
        prompts: Iterable[Prompt | Infill],
        params: SamplingParams,
        *,
        seed_step: int = 1,
        cancel: threading.Event | None = None,
    ) -> list[Request]:
        """A request for each prompt. They share a grammar's time. Prompt i uses `seed + i * seed_step`."""
        prompts = list(prompts)
        parts = self._parts_for("infill" if any(isinstance(p, Infill) for p in prompts) else "completion")
        grammar, budget = self._compiler.compile(params.structure, cancel=cancel), GrammarBudget()
        return [
            parts.preparer.generation(
                prompt, params.for_prompt(index * seed_step), grammar=grammar, budget=budget, cancel=cancel
            )
            for index, prompt in enumerate(prompts)
        ]

    def prepare_chat(
        self,
        messages: Sequence[GivenMessage],
        params: SamplingParams,
        *,
        tools: Sequence[PlainTool] = (),
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        cancel: threading.Event | None = None,
    ) -> Request:
        """Renders a conversation into a request. Read each choice's text with `ReplyParser(request.chat)`."""
        parts = self._parts_for("completion")
        use = tool_use(tools, tool_choice, parallel_tool_calls)
        check = partial(parts.preparer.refuse_if_huge, params=params, name="messages", cancel=cancel)
        variables = gather_variables(variables, continue_final_message, add_generation_prompt, documents)
        pictures = self._new_pictures(cancel)
        lay_out = pictures.lay_out if pictures else None
        chat = parts.template.render(messages, tools if use else (), variables, check, cancel, lay_out)
        params = with_thinking_budget(
            params, variables.get("reasoning_effort"), parts.options.thinking_budget
        )
        grammar = self._compiler.compile(params.structure, use, chat, cancel)
        request = parts.preparer.generation(
            chat.token_ids, params, grammar=grammar, chat=chat, pictures=pictures, cancel=cancel
        )
        if request.spans and self.model.tower:
            self.model.tower.load()  # here, where it holds up no stream
        return request

    def prepare_nll(
        self, text: Prompt, window: int = 128, *, cancel: threading.Event | None = None
    ) -> list[Request]:
        """Cuts a text into requests that score it. Run them, and then give them to `mean_nll`."""
        return self._parts_for("completion").preparer.windows(text, window, cancel)

    def prepare_embed(
        self,
        texts: Iterable[Prompt],
        dimensions: int | None = None,
        input_type: InputType | None = None,
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[EmbedKeywords],
    ) -> Pooled:
        """A request for what `embed` gives, and the array that holds it once the request has ended."""
        return self._pooling("embedding").embeddings(texts, dimensions, input_type, cancel, **more)

    def prepare_rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[RerankKeywords],
    ) -> Pooled:
        """A request for what `rerank` gives, and the array that holds it once the request has ended."""
        return self._pooling("rerank").scores(query, documents, cancel, **more)

    def prepare_classify(
        self,
        texts: Iterable[Prompt],
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[ClassifyKeywords],
    ) -> Pooled:
        """A request for what `classify` gives, and the array that holds it once the request has ended."""
        return self._pooling("classification").embeddings(texts, None, None, cancel, **more)

    def prepare_transcribe(
        self,
        audio: Audio,
        language: str | None = None,
        *,
        cancel: threading.Event | None = None,
        **more: Unpack[TranscribeKeywords],
    ) -> Transcription:
        """What gives the requests for `transcribe`, one after the other."""
        transcriber = self._parts_for("transcription").transcriber
        assert transcriber and self.model.tower
        transcription = Transcription(transcriber, audio, language, cancel, **more)
        self.model.tower.load()  # here, where it holds up no stream
        return transcription

    def follow(
        self, requests: Sequence[Request], cancel: threading.Event | None = None
    ) -> Generator[Output, None, None]:
        """Runs requests together on the calling thread, as their outputs are read. Closing it aborts them."""
        return self._core.follow(requests, cancel)

    def complete(self, requests: Sequence[Request], cancel: threading.Event | None = None) -> list[Output]:
        """Runs requests together to their ends. Returns the whole choices of each in turn."""
        pieces: dict[Request, dict[int, list[Output]]] = {request: {} for request in requests}
        with closing(self.follow(requests, cancel)) as outputs:
            for output in outputs:
                pieces[output.request].setdefault(output.index, []).append(output)
        return [join_outputs(choices[index]) for choices in pieces.values() for index in sorted(choices)]

    # The step loop, for a caller that drives it: plan, run, commit, for as long as `has_work`.
    # Only `run` is slow, and it releases the GIL.

    @property
    def has_work(self) -> bool:
        """Whether a request is open, or `commit` has outputs yet to return."""
        return self._core.busy or bool(self._outbox)

    def submit(self, *requests: Request, owner: str = "") -> None:
        """Queues the requests of one caller, whose outputs will come from `commit`.

        They wait for a first step as one, and share the prefix cache only with requests of the same `owner`.
        """
        self._core.submit(requests, self._outbox, owner)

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
        return take_all(self._outbox)

    def _requests(
        self, prompts: Sequence[Prompt | Infill], params: SamplingParams, cancel: threading.Event | None
    ) -> list[Request]:
        try:
            return self.prepare_batch(prompts, params, cancel=cancel)
        except AbortedError:  # the caller expects outputs that end in "abort", and they need no grammar
            return self.prepare_batch(prompts, msgspec.structs.replace(params, structure=None))

    def _new_pictures(self, cancel: threading.Event | None) -> PromptPictures | None:
        vision = vision_of(self._checkpoint)
        return PromptPictures(self._checkpoint, vision, cancel) if vision else None

    def _parts_for(self, capability: Capability) -> Parts:
        """The current parts. Raises `UnsupportedError` if the model lacks the capability."""
        parts = self._core.parts
        if capability not in parts.capabilities:
            able = ", ".join(parts.capabilities)
            raise UnsupportedError(
                f"{self.model_id} is no model for {capability}. It can do: {able}.", "model"
            )
        return parts

    def _pooling(self, purpose: Capability) -> PoolPreparer:
        preparer = self._parts_for(purpose).pool_preparer
        assert preparer
        return preparer

    def _score(self, requests: Sequence[Request]) -> None:
        if any(output.finish_reason == "abort" for output in self.follow(requests)):
            raise CismError("The engine was closed before the results were ready.")
