"""Checks a prompt and its parameters against a model, and builds the request. All slow work is here."""

import operator
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.chunks import Sampler
from cism_core.api.errors import ContextLengthError, ParameterError, PromptError, check_cancel
from cism_core.api.params import DEFAULT_NEW_TOKENS, Infill, JsonSchema, SamplingParams
from cism_core.api.spans import Span
from cism_core.api.warnings import RequestWarning
from cism_core.engine.pictures import PromptPictures
from cism_core.engine.request import Request
from cism_core.sources.checkpoint import Checkpoint
from cism_core.structured.constraint import Constraint, GrammarBudget
from cism_core.structured.grammar import CompiledGrammar
from cism_core.structured.masks import mask_of
from cism_core.tasks.decode import Decode, Goal
from cism_core.tasks.score import Score
from cism_core.tasks.task import Task
from cism_core.tasks.thinking import ThinkingBudget
from cism_core.tasks.transcript import Endings, Transcript
from cism_core.text.chat import ChatPrompt
from cism_core.text.decoding import Decoder
from cism_core.text.infill import InfillFormat, infill_marks

MAX_NLL_WINDOW = 2048
_SLICE = 1 << 16  # characters
TOKENS_PER_CUT = 64  # far more than cutting a text in two adds to its count
_NO_THOUGHTS = RequestWarning(
    "`thinking_token_budget` was skipped: only a chat's reply has thoughts.", "field_skipped"
)

Prompt = str | Sequence[int]


class Preparer:
    """Makes requests for one model and context length. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, context_length: int) -> None:
        self._checkpoint = checkpoint
        self._context_length = context_length
        marks = infill_marks(checkpoint.text.tokenizer)
        self._infill_format = InfillFormat(checkpoint.text.tokenizer, marks) if marks else None

    def generation(
        self,
        prompt: Prompt | Infill,
        params: SamplingParams,
        *,
        grammar: CompiledGrammar | None = None,
        budget: GrammarBudget | None = None,
        chat: ChatPrompt | None = None,
        pictures: PromptPictures | None = None,
        private: bool = False,
        cancel: threading.Event | None = None,
    ) -> Request:
        """A request that continues the prompt or, with `max_tokens` 0, only reads it."""
        self._check_ids(params.logit_bias, "logit_bias")
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        self._check_ids(params.allowed_token_ids, "allowed_token_ids")
        eos_ids, min_indent = self._checkpoint.text.eos_ids, 0
        if isinstance(prompt, Infill):
            assert self._infill_format
            ids, truncated = self._infill_ids(self._infill_format, prompt, params, cancel)
            min_indent = prompt.min_indent
            if not grammar:  # which decides by itself where the text ends
                eos_ids |= self._infill_format.end_ids
        else:
            if chat and params.add_special_tokens:
                prompt = self._checkpoint.text.tokenizer.with_bos(chat.token_ids)
            ids, truncated = self._prompt_ids(prompt, params, "messages" if chat else "prompt", cancel)
        spans: list[Span] = []
        if pictures and isinstance(prompt, list):
            spans, dropped = pictures.spans(prompt, truncated)
            ids, truncated = ids[dropped - truncated :], dropped
        warnings: list[str] = []
        if chat:
            _check_continuation(chat, params)
            eos_ids |= chat.end_ids
            warnings += chat.warnings
            chat = _for_parser(chat, params, grammar)
        elif params.thinking_token_budget not in (None, -1):
            warnings.append(_NO_THOUGHTS)
        if grammar:
            warnings += [RequestWarning(text, "schema_relaxed") for text in grammar.warnings]
        tasks: list[Task]
        if params.max_tokens == 0 and grammar is None:
            tasks = [Score(ids, params, index) for index in range(params.n)]
        else:
            goal = self._goal(ids, params, eos_ids, min_indent, chat, grammar, budget or GrammarBudget())
            samplers = self._samplers(params, len(ids))
            tasks = [Decode(goal, sampler, self._context_length) for sampler in samplers]
        return Request(ids, params, tasks, chat, private, tuple(warnings), truncated, spans)

    def logits(self, prompt: Prompt, all_positions: bool) -> tuple[Request, NDArray[np.float32]]:
        """A request, and the rows that it fills as it runs."""
        params = SamplingParams(max_tokens=0)
        ids, _ = self._prompt_ids(prompt, params, "prompt", None)
        shape = len(ids) if all_positions else 1, self._checkpoint.architecture.vocab_size
        rows = np.empty(shape, np.float32)
        return Request(ids, params, [Score(ids, params, logits=rows)], private=True), rows

    def windows(self, text: Prompt, window: int, cancel: threading.Event | None) -> list[Request]:
        """Requests that score all tokens but the first, once each: their windows overlap by one."""
        if not 2 <= window <= MAX_NLL_WINDOW:
            raise ParameterError(f"window must be from 2 to {MAX_NLL_WINDOW}.", "window")
        ids = self._checkpoint.text.tokenizer.encode(text, cancel=cancel) if isinstance(text, str) else text
        if len(ids) < 2:
            raise PromptError("The text must have at least two tokens to be scored.", "text")
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        starts = range(0, len(ids) - 1, window - 1)
        return [
            self.generation(ids[start : start + window], params, private=True, cancel=cancel)
            for start in starts
        ]

    def refuse_if_huge(
        self, text: str, params: SamplingParams, name: str, cancel: threading.Event | None
    ) -> None:
        """Refuses a text whose start alone cannot fit. Megabytes would take seconds to tokenize whole."""
        if params.truncate_prompt_tokens is not None:
            return
        at_least = 0
        for end in range(_SLICE, len(text), _SLICE):
            ids = self._checkpoint.text.tokenizer.encode_marked(text[end - _SLICE : end], cancel=cancel)
            at_least += len(ids) - TOKENS_PER_CUT
            if at_least > self._context_length:
                raise self._too_long(f"over {at_least}", name)

    def _goal(
        self,
        ids: list[int],
        params: SamplingParams,
        eos_ids: frozenset[int],
        min_indent: int,
        chat: ChatPrompt | None,
        grammar: CompiledGrammar | None,
        budget: GrammarBudget,
    ) -> Goal:
        tokenizer = self._checkpoint.text.tokenizer
        # A structure decides every character, so a space that it starts with is meant.
        starts_text = chat is not None and not chat.continued and params.structure is None
        shown = (chat.marks if chat else ()) if params.skip_special_tokens else tokenizer.added_ids
        endings = Endings(params, tokenizer, eos_ids, chat)

        def new_transcript() -> Transcript:
            return Transcript(params, Decoder(tokenizer, ids, starts_text, shown), endings, chat, min_indent)

        allowed = None
        if params.allowed_token_ids:
            allowed = mask_of(params.allowed_token_ids, (self._checkpoint.text.token_count + 31) // 32)
        # A grammar would force text in its usual tokens, whether or not those are allowed.
        new_constraint = partial(Constraint, grammar, budget, forcing=allowed is None) if grammar else None
        new_thinking_budget, tokens = None, params.thinking_token_budget
        if tokens is not None and tokens >= 0 and chat and chat.thinking != "never":
            new_thinking_budget = partial(ThinkingBudget, tokens, chat, tokenizer)
        return Goal(ids, params, new_transcript, new_constraint, new_thinking_budget, allowed)

    def _too_long(self, tokens: int | str, name: str) -> ContextLengthError:
        return ContextLengthError(
            f"This model's maximum context length is {self._context_length} tokens, the reply included. "
            f"However, the prompt has {tokens} tokens. Shorten it.",
            name,
        )

    def _infill_ids(
        self, form: InfillFormat, infill: Infill, params: SamplingParams, cancel: threading.Event | None
    ) -> tuple[list[int], int]:
        """Like `_prompt_ids`. Truncating to fit leaves room for the middle, up to half the context."""
        if params.add_special_tokens is False:
            raise ParameterError("A middle cannot be asked for without special tokens.", "add_special_tokens")
        texts = [infill.prefix, infill.suffix, *(file.text for file in infill.files)]
        self.refuse_if_huge("".join(texts), params, "prompt", cancel)
        most = params.longest_prompt(self._context_length)
        if (keep := params.truncate_prompt_tokens) == -1:
            middle = DEFAULT_NEW_TOKENS if params.max_tokens is None else params.max_tokens
            keep = self._context_length - min(middle, self._context_length // 2)
        ids, truncated = form.prompt(infill, keep, cancel)
        if len(ids) > most:
            raise self._too_long(len(ids), "prompt")
        return ids, truncated

    def _prompt_ids(
        self, prompt: Prompt, params: SamplingParams, name: str, cancel: threading.Event | None
    ) -> tuple[list[int], int]:
        """The checked ids, and how many were dropped as `truncate_prompt_tokens` asks."""
        check_cancel(cancel)
        checkpoint = self._checkpoint
        if isinstance(prompt, str):
            self.refuse_if_huge(prompt, params, name, cancel)
            add_bos = params.add_special_tokens is not False
            prompt = checkpoint.text.tokenizer.encode(prompt, add_bos=add_bos, cancel=cancel)
            if not prompt and add_bos and checkpoint.text.bos_id is not None:
                prompt = [checkpoint.text.bos_id]
        if not len(prompt):
            raise PromptError("The prompt is empty.", name)

        length, most = len(prompt), params.longest_prompt(self._context_length)
        if (keep := params.truncate_prompt_tokens) is not None:
            prompt = prompt[-(keep if keep > 0 else max(most, 1)) :]
        if len(prompt) > most:
            raise self._too_long(len(prompt), name)
        ids = checked_ids(prompt, checkpoint.text.token_count, name, name)
        return ids, length - len(ids)

    def _check_ids(self, ids: Iterable[int], name: str) -> None:
        count = self._checkpoint.text.token_count
        if not all(isinstance(token, int) and 0 <= token < count for token in ids):
            raise ParameterError(f"Token ids in {name} must be from 0 to {count - 1}.", name)

    def _samplers(self, params: SamplingParams, prompt_length: int) -> Iterator[Sampler]:
        given = {
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k,
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
        }
        # Greedy choices would all be the same, which nobody who asks for several wants.
        settings: dict[str, Any] = {"temperature": float(params.n > 1), "top_k": 0}
        settings |= self._checkpoint.text.sampling_defaults
        settings |= {name: value for name, value in given.items() if value is not None}
        settings["top_k"] = min(max(settings["top_k"], 0), self._checkpoint.text.token_count)
        seed = secrets.randbits(64) if params.seed is None or params.seed < 0 else params.seed
        for choice in range(params.n):
            yield Sampler(
                **settings,
                seed=seed,
                choice=choice,
                presence_penalty=params.presence_penalty,
                frequency_penalty=params.frequency_penalty,
                prompt_length=prompt_length,
                logit_bias=tuple(params.logit_bias.items()),
            )


def checked_ids(tokens: Sequence[int], count: int, name: str, param: str) -> list[int]:
    """Converts a prompt that is not empty to ints below `count`. Errors call it `name`, and blame `param`."""
    try:
        ids = list(map(operator.index, tokens))
    except TypeError:
        raise PromptError(f"{name} must be a string or a list of token ids.", param) from None
    if min(ids) < 0 or max(ids) >= count:
        raise PromptError(f"Token ids in {name} must be from 0 to {count - 1}.", param)
    return ids


def _for_parser(chat: ChatPrompt, params: SamplingParams, grammar: CompiledGrammar | None) -> ChatPrompt:
    """Adds to a chat prompt what the reply's parser must know of the grammar."""
    changes: dict[str, Any] = {"parameter_kinds": grammar.parameter_kinds} if grammar else {}
    if params.structure:  # a mark inside it is the structure's own text
        formats = (msgspec.structs.replace(form, after_text=False) for form in chat.tool_formats)
        changes["tool_formats"] = tuple(formats)
        changes["thought_marks"] = msgspec.structs.replace(chat.thought_marks, reopens=False)
        changes["thinking"] = "never" if chat.thinking == "unprompted" else chat.thinking
    return msgspec.structs.replace(chat, **changes)


def _check_continuation(chat: ChatPrompt, params: SamplingParams) -> None:
    """Refuses a schema for a message that has begun its JSON: the schema would start a second document."""
    marks = chat.thought_marks
    answer = chat.continued.rpartition(marks.closing)[2].lstrip().removeprefix(marks.answer_opening)
    if isinstance(params.structure, JsonSchema) and answer.startswith(("{", "[")):
        raise ParameterError(
            "A schema cannot be enforced on a document that the final message has begun. Drop either.",
            "continue_final_message",
        )
