"""What the step loop needs of every kind of task."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence

import msgspec

from cism_core.api.chunks import Reading, Readout, Sampler, Tap
from cism_core.api.errors import CismError
from cism_core.api.outputs import FinishReason, TokenLogprob


class Ask(msgspec.Struct):
    """What a task wants of a step, beyond computing its tokens."""

    readouts: Sequence[Readout]
    draft: Sequence[int] = ()  # tokens to check after the known ones
    second_text: int | None = None  # as in `Chunk`, as is the next
    tap: Tap | None = None


class Report(msgspec.Struct):
    """What is new since a task's last report."""

    text: str = ""
    token_ids: list[int] = []
    logprobs: list[TokenLogprob] | None = None  # one for each of `token_ids`, if asked for
    prompt_logprobs: Sequence[TokenLogprob] = ()
    completion_tokens: int = 0  # in all its reports
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: CismError | None = None


class Task(ABC):
    """The purpose of one sequence. It knows nothing of its request, the scheduler or the cache.

    Each step calls `ask` and `accept` on the engine thread, either side of the model, and then `report`.
    The defaults suit a task that generates nothing.
    """

    index: int  # which of its request's choices, or inputs, it is
    tokens: "array[int]"  # those that are certain; it only ever appends
    sampler = Sampler()
    atomic = False  # whether all its tokens must be computed in one step
    constrained = False  # whether `ask` computes a grammar's masks, which can take long
    guess: Sequence[int] = ()  # a draft of its own, which is surer than any that a proposer has

    @property
    @abstractmethod
    def reusable(self) -> int:
        """How many of its first tokens need no more readouts, so that the cache may supply them."""

    @property
    def draft_room(self) -> int:
        """The most draft tokens that it could check after `tokens`."""
        return 0

    def within(self, context_length: int) -> "Task":
        """Fits a task that has not begun to a context length, which holds its prompt."""
        return self

    @abstractmethod
    def ask(self, end: int, draft: Sequence[int]) -> Ask:
        """What to read out of a chunk that computes `tokens` up to `end`, and may then check `draft`."""

    @abstractmethod
    def accept(self, ask: Ask, readings: Sequence[Reading]) -> int:
        """Takes the model's answers. Returns how many tokens of the draft were right."""

    @abstractmethod
    def report(self, computed: int) -> Report:
        """What is new, now that `tokens[:computed]` have been computed."""

    def cut(self, reason: FinishReason, error: CismError | None) -> Report:
        """The last report of a task that is ended from outside."""
        return Report(finish_reason=reason, error=error)
