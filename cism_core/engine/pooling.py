"""Checks and tokenizes texts to embed or to rank, and builds the request."""

import threading
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal, NamedTuple, Unpack, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cism_core.api.errors import ContextLengthError, ParameterError, PromptError, check_cancel
from cism_core.api.params import MAX_CHOICES, PoolingKeywords, SamplingParams
from cism_core.api.warnings import RequestWarning
from cism_core.engine.preparation import Prompt, checked_ids
from cism_core.engine.request import Request
from cism_core.models.pooling import Dense, Normalize, Pooler
from cism_core.sources.checkpoint import Checkpoint
from cism_core.tasks.pool import Pooling
from cism_core.tasks.pool_inputs import PoolInputs
from cism_core.tasks.task import Task
from cism_core.text.markers import Markers, keep_breaks
from cism_core.text.slots import Filled, Slot
from cism_core.text.tokenizer import Framing

MAX_POOLED_INPUTS = 2048

InputType = Literal["query", "document", "passage"]

_LEAD_LENGTH = 64  # characters before a document that are tokenized with it, in case a token spans its edge
_NO_FRAME = Framing([], [])


class ClassifyKeywords(PoolingKeywords, total=False):
    """What else `Engine.classify` takes."""

    truncate: bool | None  # a text that is too long is cut, is refused, or by default is read in windows
    add_special_tokens: bool  # around a text


class EmbedKeywords(ClassifyKeywords, total=False):
    """What else `Engine.embed` takes."""

    normalize: bool | None  # to unit length, or not; by default, as the model does


class RerankKeywords(PoolingKeywords, total=False):
    """What else `Engine.rerank` takes."""

    max_tokens_per_doc: int | None
    truncate: bool | None  # False refuses a pair that is too long
    raw_scores: bool  # logits, in place of scores from 0 to 1


class Pooled(NamedTuple):
    """A request with a sequence for each input or window, and the array that it fills as it runs."""

    request: Request
    values: NDArray[np.float32]  # (inputs, width) for embeddings, and (documents,) for scores


class PoolPreparer:
    """Makes requests for one embedder or reranker. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, pooler: Pooler, context_length: int) -> None:
        self._architecture = checkpoint.architecture
        self._token_count = checkpoint.text.token_count
        self._tokenizer = checkpoint.text.tokenizer
        self._pooler = pooler
        self._max_length = min(pooler.max_length, context_length)
        added, special = self._tokenizer.added_ids, self._tokenizer.special_ids
        self._markers = Markers([text for text in added if added[text] in special or text.startswith("<")])

    def embeddings(
        self,
        texts: Iterable[Prompt],
        dimensions: int | None,
        input_type: InputType | None,
        cancel: threading.Event | None,
        *,
        truncate: bool | None = None,
        normalize: bool | None = None,
        add_special_tokens: bool = True,
        **more: Unpack[PoolingKeywords],
    ) -> Pooled:
        """A request to embed. A text gets the model's prompt and special tokens; ids stay as they are."""
        params, pooler = SamplingParams(max_tokens=0, **more), self._pooler
        if dimensions is not None and (
            not isinstance(dimensions, int) or not 1 <= dimensions <= pooler.width
        ):
            raise ParameterError(f"dimensions must be an integer from 1 to {pooler.width}.", "dimensions")
        if params.truncate_prompt_tokens is not None:
            truncate = True
        slot, limit = self._slot_for(input_type), self._limit(params)
        frame = self._tokenizer.frame() if add_special_tokens and not pooler.template else _NO_FRAME
        shared = [*frame.before, *slot.opening]
        pools_prompt = pooler.include_prompt or pooler.template or not slot.opening
        inputs, first_pooled = PoolInputs(shared), 0 if pools_prompt else len(shared)

        for index, text in enumerate(_checked_texts(texts)):
            check_cancel(cancel)
            if isinstance(text, str):
                marked = self._marked(text, disarm=bool(pooler.template))
                kept, body, tail = slot.fill(marked, None if truncate is None else limit, cancel)
                kept, ending = len(frame.before) + kept, [*tail, *frame.after]
                closing = [*slot.closing, *frame.after]
            else:
                if input_type and slot.opening:
                    raise ParameterError(
                        "input_type adds a prompt to text, and not to token ids.", "input_type"
                    )
                ids = checked_ids(text, self._token_count, f"input[{index}]", "input")
                kept, body, ending = _unframed(ids, frame)
                closing = ending
            if kept + len(body) + len(ending) <= limit:
                inputs.add(index, kept, body + ending)
                continue
            room = limit - kept - len(closing)
            if truncate is False:
                raise ContextLengthError(
                    f"input[{index}] is longer than the {limit} tokens that this model takes. Shorten it, "
                    "or leave out `truncate` to have it read in windows.",
                    "input",
                )
            if room < 1:
                raise _no_room(params, limit, "input")
            for start in range(0, 1 if truncate else len(body), room):
                window = body[start : start + room]
                inputs.add(
                    index, kept, window + (closing if start + room < len(body) else ending), len(window)
                )

        if normalize is not None and normalize != pooler.normalizes:
            pooler = replace(
                pooler, stages=(*pooler.stages, Normalize()) if normalize else pooler.stages[:-1]
            )
        values = np.zeros((index + 1, dimensions or pooler.width), np.float32)
        # sentence-transformers does not normalise again what a saved `truncate_dim` has cut.
        renormalize = pooler.normalizes and bool(dimensions or normalize)
        pooling = Pooling(self._architecture, pooler, values, renormalize, inputs.longest, first_pooled)
        return Pooled(self._request(inputs, pooling, params), values)

    def scores(
        self,
        query: str,
        documents: Iterable[str],
        cancel: threading.Event | None,
        *,
        max_tokens_per_doc: int | None = None,
        truncate: bool | None = None,
        raw_scores: bool = False,
        **more: Unpack[PoolingKeywords],
    ) -> Pooled:
        """A request to rank. Markers stay text, and a pair that does not fit is cut, with a warning."""
        params, pooler = SamplingParams(max_tokens=0, **more), self._pooler
        if not isinstance(query, str) or not query:
            raise PromptError("query must be a string that is not empty.", "query")
        if max_tokens_per_doc is not None and (
            not isinstance(max_tokens_per_doc, int) or max_tokens_per_doc < 1
        ):
            raise ParameterError("max_tokens_per_doc must be an integer of at least 1.", "max_tokens_per_doc")
        limit, listed = self._limit(params), _checked_list(documents, "documents")
        frame, query_slot, asked, slot = self._pair_slots(query, cancel)
        head = [*frame.before, *query_slot.opening[: asked.kept]]
        inputs = PoolInputs([*head, *asked.body[:limit]])
        cut: dict[int, int] = {}  # how many tokens were scored of each document that lost some
        shortest_query = len(asked.body)

        for index, document in enumerate(listed):
            if not isinstance(document, str):
                raise PromptError(f"documents[{index}] must be a string.", "documents")
            kept, body, tail = slot.fill(self._marked(document), max(limit, len(asked.body)), cancel)
            merged = len(slot.opening) - kept  # tokens before the document that its first has taken in
            lengths = len(asked.body), min(len(body), max_tokens_per_doc or len(body))
            around = len(head) + len(frame.between) + len(frame.after) - merged
            between, closing = asked.tail, tail if lengths[1] == len(body) else slot.closing
            if around + sum(lengths) + len(between) + len(closing) > limit:
                if truncate is False and params.truncate_prompt_tokens is None:
                    raise ContextLengthError(
                        f"The query and documents[{index}] are longer than the {limit} tokens that this "
                        "model takes. Shorten them, or allow truncation.",
                        "documents",
                    )
                room = limit - around - len(query_slot.closing) - len(slot.closing)
                if room < 2:
                    raise _no_room(params, limit, "query")
                lengths = _longest_first(*lengths, room)
                between = between if lengths[0] == len(asked.body) else query_slot.closing
                closing = closing if lengths[1] == len(body) else slot.closing
            between = [*between[: max(len(between) - merged, 0)], *frame.between]
            kept = len(head) + lengths[0] - max(merged - len(asked.tail), 0)
            second_text = (
                0 if frame.second_type_from is None else kept + len(between) + frame.second_type_from
            )
            inputs.add(index, kept, [*between, *body[: lengths[1]], *closing, *frame.after], 1, second_text)
            shortest_query = min(shortest_query, lengths[0])
            if lengths[1] < len(body):
                cut[index] = lengths[1]

        *stages, score = pooler.stages
        if raw_scores and isinstance(score, Dense):
            pooler = replace(pooler, stages=(*stages, replace(score, activation="identity")))
        warnings = _truncation_warnings(cut, shortest_query, len(asked.body))
        values = np.zeros((len(listed), 1), np.float32)
        pooling = Pooling(self._architecture, pooler, values, False, inputs.longest, 0)
        return Pooled(self._request(inputs, pooling, params, warnings), values[:, 0])

    def _slot_for(self, input_type: InputType | None) -> Slot:
        """The model's prompt or template for that type of input."""
        if input_type not in (None, *get_args(InputType)):
            raise ParameterError('input_type must be "query", "document" or "passage".', "input_type")
        kind = "document" if input_type == "passage" else input_type
        prompts, template = self._pooler.prompts, self._pooler.template
        if kind and not any(prompts.values()) and not (template and len({*template.pieces.values()}) > 1):
            raise ParameterError(
                "This model's folder has no prompts, so input_type would add nothing. Leave it out. If the "
                'model wants a prefix, such as E5\'s "query: " and "passage: ", write that before each text.',
                "input_type",
            )
        if template:
            return Slot(self._tokenizer, *template.pieces[kind or ""])
        return Slot(self._tokenizer, self._marked(prompts.get(kind, ""), disarm=False))

    def _pair_slots(self, query: str, cancel: threading.Event | None) -> tuple[Framing, Slot, Filled, Slot]:
        """The special tokens of a pair, the query's slot and its ids, and a document's slot."""
        if not self._pooler.template:
            slot = Slot(self._tokenizer)
            marked = self._marked(self._pooler.prompts.get(None, ""), disarm=False) + self._marked(query)
            return self._tokenizer.frame(pair=True), slot, slot.fill(marked, None, cancel), slot
        opening, between, closing = self._pooler.template.pieces[""]
        slot, marked = Slot(self._tokenizer, opening, between), self._marked(query)
        lead = (opening + marked + between)[-_LEAD_LENGTH:]
        return _NO_FRAME, slot, slot.fill(marked, None, cancel), Slot(self._tokenizer, lead, closing)

    def _marked(self, text: str, disarm: bool = True) -> str:
        """A text as the model's library would hand it to the tokenizer."""
        if self._pooler.lower_case:
            text = text.lower()
        if self._pooler.template and self._pooler.template.strips:
            text = text.strip()
        return self._markers.disarm(text) if disarm else keep_breaks(text)

    def _limit(self, params: SamplingParams) -> int:
        wanted = params.truncate_prompt_tokens
        return self._max_length if wanted in (None, -1) else min(wanted or 0, self._max_length)

    def _request(
        self, inputs: PoolInputs, pooling: Pooling, params: SamplingParams, warnings: tuple[str, ...] = ()
    ) -> Request:
        tasks, private = inputs.tasks(pooling), pooling.architecture.is_encoder
        first: list[Task] = list(islice(tasks, MAX_CHOICES))
        request = Request([], params, first, private=private, warnings=warnings, later_tasks=tasks)
        request.usage.prompt_tokens = inputs.tokens
        return request


def _checked_list(items: Iterable[Prompt], name: str) -> list[Prompt]:
    if isinstance(items, str):
        raise PromptError(f"{name} must be a list of texts.", name)
    listed = list(items)
    if not 1 <= len(listed) <= MAX_POOLED_INPUTS:
        raise PromptError(f"{name} must have from 1 to {MAX_POOLED_INPUTS} entries, not {len(listed)}.", name)
    return listed


def _checked_texts(items: Iterable[Prompt]) -> list[Prompt]:
    """Checks the inputs to embed. Splitters make the odd empty text, so only a lone one is refused."""
    listed = _checked_list(items, "input")
    for index, item in enumerate(listed):
        if not isinstance(item, Sequence | np.ndarray):
            raise PromptError(f"input[{index}] must be a string or a list of token ids.", "input")
        if not len(item) and (not isinstance(item, str) or len(listed) == 1):
            raise PromptError(f"input[{index}] is empty.", "input")
    return listed


def _unframed(ids: list[int], frame: Framing) -> tuple[int, list[int], list[int]]:
    """How many opening tokens the ids have, the text's own ids, and the closing tokens."""
    start = len(frame.before) if ids[: len(frame.before)] == frame.before else 0
    end = len(ids) - len(frame.after)
    if end < start or ids[end:] != frame.after:
        end = len(ids)
    return start, ids[start:end], ids[end:]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts are cut to, as the `tokenizers` library cuts a pair."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _no_room(params: SamplingParams, limit: int, name: str) -> ParameterError | ContextLengthError:
    if params.truncate_prompt_tokens == limit:
        return ParameterError("truncate_prompt_tokens leaves no room for text.", "truncate_prompt_tokens")
    return ContextLengthError(f"The model's own prompt leaves no room for text in {limit} tokens.", name)


def _truncation_warnings(documents: dict[int, int], query_scored: int, query_length: int) -> tuple[str, ...]:
    sentences = []
    if query_scored < query_length:
        sentences.append(
            f"As few as the first {query_scored} of the query's {query_length} tokens were scored."
        )
    if documents:
        listed = ", ".join(map(str, islice(documents, 10)))
        listed += f" and {len(documents) - 10} more" if len(documents) > 10 else ""
        sentences.append(
            f"Only the first {max(documents.values())} tokens were scored of these documents: {listed}."
        )
    return tuple(RequestWarning(sentence, "input_truncated") for sentence in sentences)
