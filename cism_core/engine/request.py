"""A request's state, and what it gives back."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from cism_core.api.errors import CismError
from cism_core.api.outputs import FinishReason, Timeline, Timings, TokenLogprob, Usage
from cism_core.api.params import SamplingParams
from cism_core.api.spans import Span
from cism_core.tasks.task import Task
from cism_core.text.chat import ChatPrompt


@dataclass(eq=False, repr=False)
class Request:
    """One prompt and its `params.n` choices. `Engine.prepare` makes it; it can be submitted once.

    A request that pools has no prompt. It has a sequence for each input, or for each window of a long one.
    Once a request is made, only the engine's `Core` writes to it.
    """

    prompt: list[int]
    params: SamplingParams
    unfinished: list[Task]  # one for each choice that has not ended
    chat: ChatPrompt | None = None
    private: bool = False  # shares no blocks with other requests, and leaves none in the cache
    warnings: tuple[str, ...] = ()  # what was relaxed or skipped to serve it
    truncated_tokens: int = 0  # those that `truncate_prompt_tokens` took from the prompt
    spans: Sequence[Span] = ()  # of its pictures or its sound, until it ends
    # Each is made only when another ends, since a request that pools may have thousands.
    later_tasks: Iterator[Task] = field(default_factory=lambda: iter(()))
    timeline: Timeline = field(default_factory=Timeline)
    finish_reason: FinishReason | None = None  # that of the choice that ended last
    tokens_read: int = 0  # of `usage.prompt_tokens`, computed or found in the cache so far
    first_step_tokens: int = 0  # those that came at `timeline.first_token`

    def __post_init__(self) -> None:
        self.usage = Usage(len(self.prompt))
        # One for each token of the prompt, if asked for. Nothing predicts the first, so it has None.
        self.prompt_logprobs: list[TokenLogprob | None] = (
            [] if self.params.prompt_logprobs is None else [None]
        )

    @property
    def timings(self) -> Timings:
        """How long each stage took, or has taken so far."""
        timeline = self.timeline
        end = timeline.finished or time.monotonic()
        queued, scheduled, first = (
            t or end for t in (timeline.queued, timeline.scheduled, timeline.first_token)
        )
        tokens, seconds = self.usage.completion_tokens - self.first_step_tokens, end - first
        if not tokens:  # all came at once, so the only rate to give includes the prompt
            tokens, seconds = self.usage.completion_tokens, end - scheduled
        return Timings(
            queue_ms=(scheduled - queued) * 1000,
            prefill_ms=(first - scheduled) * 1000,
            decode_ms=(end - first) * 1000,
            tokens_per_second=tokens / seconds if seconds else 0.0,
            preemptions=len(timeline.preempted),
        )


class Output(msgspec.Struct):
    """What one choice added in one step or, from `Engine.generate`, in all of them."""

    request: Request
    index: int  # which choice
    text: str
    token_ids: list[int]  # the token that stopped it is here too, though not in `text`
    logprobs: list[TokenLogprob] | None  # one for each of `token_ids`, if asked for
    prompt_tokens: int
    completion_tokens: int  # of this choice, so far
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # which of `stop` or `stop_token_ids` ended it
    error: CismError | None = None  # with the reason "error"
    last: bool = False  # the request has nothing more to give


def take_all(inbox: deque[Output]) -> list[Output]:
    """Empties an inbox, to which another thread may be adding."""
    outputs = []
    while inbox:
        outputs.append(inbox.popleft())
    return outputs


def join_outputs(outputs: Sequence[Output]) -> Output:
    """The outputs of one choice as a single one."""
    logprobs = list(chain.from_iterable(output.logprobs or () for output in outputs))
    return msgspec.structs.replace(
        outputs[-1],
        text="".join(output.text for output in outputs),
        token_ids=list(chain.from_iterable(output.token_ids for output in outputs)),
        logprobs=None if outputs[-1].logprobs is None else logprobs,
    )


def mean_nll(requests: Sequence[Request]) -> tuple[float, int]:
    """The mean negative log-likelihood of the prompts' scored tokens, and how many there are."""
    scores = [score.logprob for request in requests for score in request.prompt_logprobs if score]
    return -sum(scores) / len(scores), len(scores)
