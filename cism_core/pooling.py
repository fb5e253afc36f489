"""Checks and tokenizes texts to embed or to rank, and builds the request."""

import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ContextLengthError, ParameterError, PromptError, check_cancel
from cism_core.api.params import Priority, SamplingParams
from cism_core.loading.checkpoint import Checkpoint
from cism_core.preparation import TOKENS_PER_CUT, Prompt
from cism_core.request import Request
from cism_core.spec.pooling import Pooler
from cism_core.tasks.pool import Pool, PoolInput
from cism_core.text.markers import Markers, keep_breaks

MAX_POOLED_INPUTS = 2048

InputType = Literal["query", "document"]

# The words that Qwen3-Reranker was trained on.
_QUESTION_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_QUESTION = "<Instruct>: {instruction}\n<Query>: {query}\n<Document>:"
_QUESTION_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class Pooled(NamedTuple):
    """A request with one sequence for each input, and the array that it fills as it runs."""

    request: Request
    values: NDArray[np.float32]  # (inputs, width) for embeddings, and (documents,) for scores


def pooling_params(
    truncate_prompt_tokens: int | None = None, priority: int = Priority.NORMAL, cache_salt: str | None = None
) -> SamplingParams:
    """The few parameters that mean something to a request that pools, checked."""
    return SamplingParams(
        max_tokens=0, truncate_prompt_tokens=truncate_prompt_tokens, priority=priority, cache_salt=cache_salt
    )


class PoolPreparer:
    """Makes requests for one embedder or reranker. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, pooler: Pooler, context_length: int) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = checkpoint.tokenizer
        self._pooler = pooler
        self._max_length = min(pooler.max_length, context_length)
        added, special = self._tokenizer.added_ids, self._tokenizer.special_ids
        self._markers = Markers([text for text in added if added[text] in special or text.startswith("<")])

    def embeddings(
        self,
        texts: Iterable[Prompt],
        dimensions: int | None,
        input_type: InputType | None,
        params: SamplingParams,
        cancel: threading.Event | None,
    ) -> Pooled:
        """A request to embed. A text gets the model's prompt and special tokens; ids stay as they are."""
        width = self._pooler.width
        if dimensions is not None and (not isinstance(dimensions, int) or not 1 <= dimensions <= width):
            raise ParameterError(f"dimensions must be an integer from 1 to {width}.", "dimensions")
        if input_type not in (None, *get_args(InputType)):
            raise ParameterError('input_type must be "query" or "document".', "input_type")
        prompt, limit = self._pooler.prompts.get(input_type, ""), self._limit(params)
        frame = self._tokenizer.frame()
        room = limit - len(frame.before) - len(frame.after)
        if room < 1:
            raise ParameterError("truncate_prompt_tokens leaves no room for text.", "truncate_prompt_tokens")
        first_pooled = 0
        if prompt and not self._pooler.include_prompt:
            first_pooled = len(frame.before) + len(self._start_of(keep_breaks(prompt), room, cancel))

        inputs = []
        for index, text in enumerate(_checked_list(texts, "input")):
            check_cancel(cancel)
            if isinstance(text, str):
                ids = self._start_of(keep_breaks(prompt + text), room, cancel)
                fits = len(ids) <= room
                source = PoolInput([*frame.before, *ids[:room], *frame.after], first_pooled)
            else:
                if prompt and input_type:
                    raise ParameterError(
                        "input_type adds a prompt to text, and not to token ids.", "input_type"
                    )
                fits, source = len(text) <= limit, PoolInput(self._checked_ids(text[:limit], index))
            if not fits and params.truncate_prompt_tokens is None:
                raise ContextLengthError(
                    f"input[{index}] is longer than the {limit} tokens that this model takes. Shorten it, "
                    "or set truncate_prompt_tokens to -1 to keep its start.",
                    "input",
                )
            inputs.append(source)
        return self._request(inputs, dimensions or width, params)

    def scores(
        self,
        query: str,
        documents: Iterable[str],
        max_tokens_per_doc: int | None,
        params: SamplingParams,
        cancel: threading.Event | None,
    ) -> Pooled:
        """A request to rank. Markers stay text, and a document that does not fit is cut, with a warning."""
        if not isinstance(query, str) or not query:
            raise PromptError("query must be a string that is not empty.", "query")
        if max_tokens_per_doc is not None and (
            not isinstance(max_tokens_per_doc, int) or max_tokens_per_doc < 1
        ):
            raise ParameterError("max_tokens_per_doc must be an integer of at least 1.", "max_tokens_per_doc")
        limit, query = self._limit(params), self._markers.disarm(query)
        prompt, tokenizer = self._pooler.prompts.get(None, ""), self._tokenizer
        if self._pooler.asks_yes_or_no:
            question = _QUESTION.format(instruction=prompt or _INSTRUCTION, query=query)
            before = tokenizer.encode_marked(_QUESTION_OPENING) + self._start_of(question, limit, cancel)
            lead, after, second_text = " ", tokenizer.encode_marked(_QUESTION_CLOSING), None
        else:
            frame = tokenizer.frame(pair=True)
            before = [*frame.before, *self._start_of(prompt + query, limit, cancel), *frame.between]
            lead, after = "", frame.after
            second_text = None if frame.second_type_from is None else len(before) + frame.second_type_from
        room = limit - len(before) - len(after)
        if room < 1:
            raise ContextLengthError(
                f"The query leaves no room for a document in this request's {limit} tokens. Shorten it.",
                "query",
            )
        room = min(room, max_tokens_per_doc or room)

        inputs, cut = [], []
        for index, document in enumerate(_checked_list(documents, "documents")):
            if not isinstance(document, str):
                raise PromptError(f"documents[{index}] must be a string.", "documents")
            ids = self._start_of(lead + self._markers.disarm(document), room, cancel)
            inputs.append(PoolInput([*before, *ids[:room], *after], 0, second_text))
            if len(ids) > room:
                cut.append(index)
        request, values = self._request(inputs, 1, params, _say_cut(cut, room))
        return Pooled(request, values[:, 0])

    def _limit(self, params: SamplingParams) -> int:
        wanted = params.truncate_prompt_tokens
        return self._max_length if wanted in (None, -1) else min(wanted or 0, self._max_length)

    def _start_of(self, text: str, wanted: int, cancel: threading.Event | None) -> list[int]:
        """The ids of the text; or, if it has more than `wanted`, of enough of its start to show that."""
        if self._pooler.lower_case:
            text = text.lower()
        length = 16 * (wanted + TOKENS_PER_CUT)
        while True:
            ids = self._tokenizer.encode_marked(text[:length], cancel=cancel)
            if length >= len(text) or len(ids) > wanted + TOKENS_PER_CUT:
                return ids
            length *= 4

    def _checked_ids(self, tokens: Sequence[int], index: int) -> list[int]:
        count = self._checkpoint.token_count
        try:
            ids = list(map(operator.index, tokens))
        except TypeError:
            raise PromptError(f"input[{index}] must be a string or a list of token ids.", "input") from None
        if min(ids) < 0 or max(ids) >= count:
            raise PromptError(f"Token ids in input[{index}] must be from 0 to {count - 1}.", "input")
        return ids

    def _request(
        self, inputs: list[PoolInput], width: int, params: SamplingParams, warnings: Sequence[str] = ()
    ) -> Pooled:
        architecture, values = self._checkpoint.architecture, np.zeros((len(inputs), width), np.float32)
        for index, source in enumerate(inputs):
            if not source.ids:
                raise PromptError(f"input[{index}] has no tokens.", "input")
        tasks = [Pool(n, source, architecture, self._pooler, values[n]) for n, source in enumerate(inputs)]
        request = Request([], params, private=architecture.is_encoder, tasks=tasks, warnings=warnings)
        return Pooled(request, values)


def _checked_list(items: Iterable[Prompt], name: str) -> list[Prompt]:
    if isinstance(items, str):
        raise PromptError(f"{name} must be a list of texts.", name)
    listed = list(items)
    if not 1 <= len(listed) <= MAX_POOLED_INPUTS:
        raise PromptError(f"{name} must have from 1 to {MAX_POOLED_INPUTS} entries, not {len(listed)}.", name)
    for index, item in enumerate(listed):
        if not isinstance(item, Sequence | np.ndarray):
            raise PromptError(f"{name}[{index}] must be a string or a list of token ids.", name)
        if not len(item):
            raise PromptError(f"{name}[{index}] is empty.", name)
    return listed


def _say_cut(indexes: list[int], room: int) -> list[str]:
    if not indexes:
        return []
    listed = ", ".join(map(str, indexes[:10])) + (
        f" and {len(indexes) - 10} more" if len(indexes) > 10 else ""
    )
    return [f"Only the first {room} tokens were scored of these documents: {listed}."]
