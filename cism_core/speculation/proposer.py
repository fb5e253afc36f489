"""Gives each step its drafts: a task's own guess, or else the better of prompt lookup and a draft model."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from cism_core.api.chunks import Sampler
from cism_core.api.params import MAX_SPEC_K
from cism_core.scheduling.dealing import Slot
from cism_core.scheduling.sequence import SequenceState
from cism_core.speculation.costs import StepCosts
from cism_core.speculation.drafter import Drafter, DraftState
from cism_core.speculation.lookup import PromptLookup
from cism_core.speculation.worth import choose_draft_lengths

logger = logging.getLogger("cism")

CATCH_UP_TOKENS = 64  # that a drafter which is behind may read in a step, beyond those that the step has
DRAFTER_GAIN = 0.25  # the least share of a reply's time that a drafter is hoped to save
# A drafter that is not run is not timed. Its time fades, so that one slow period cannot shut it out for good.
FADING = 0.998


class DraftRequest(NamedTuple):
    """A slot of a step, with what decides its draft."""

    slot: Slot
    guess: Sequence[int]  # its task's own draft, which `spec_k` neither limits nor counts
    spec_k: int | None  # None drafts only what pays
    tokens_left: int  # that drafts could still save steps for
    sampler: Sampler


def lookahead(guess: Sequence[int], spec_k: int | None) -> int:
    """The most draft tokens that a sequence could be given."""
    return len(guess) or (MAX_SPEC_K if spec_k is None else spec_k)


class Proposer:
    """Chooses the drafts for a whole batch at once, since each draft's rows slow every sequence in it."""

    def __init__(self, costs: StepCosts, drafter: Drafter | None = None) -> None:
        self.costs = costs  # of the served model
        self._drafter = drafter
        self._lookups: dict[SequenceState, PromptLookup] = {}

    def propose(self, requests: Sequence[DraftRequest]) -> list[Sequence[int]]:
        """A draft for each request, within its slot's room."""
        if not self._drafter and not any(request.slot.room for request in requests):
            return [()] * len(requests)
        rows = sum(request.slot.end - request.slot.start for request in requests)
        chances = [
            self._lookup(request).chances(request.slot.room)
            if request.slot.room and not request.guess
            else []
            for request in requests
        ]
        drafted: dict[int, DraftState] = {}
        spent = 0.0
        if self._drafter and requests:
            try:
                ready = self._ready_states(self._drafter, requests, chances, rows)
                spent = self._run_drafter(self._drafter, requests, ready, chances, rows)
            except Exception:  # no reply needs a draft, so none should fail for one
                logger.exception("The draft model failed, and is no longer used")
                self._drafter = None
            else:
                drafted = {index: state for index, state in ready.items() if state.draft}
        for index, state in drafted.items():
            chances[index] = state.chances

        worth_checking = choose_draft_lengths(_optional(requests, chances), rows, self.costs, spent).lengths
        drafts: list[Sequence[int]] = []
        for index, request in enumerate(requests):
            length = worth_checking[index] if request.spec_k is None else request.slot.room
            if request.guess:
                drafts.append(request.guess[: request.slot.room])
            elif index in drafted:
                drafts.append(drafted[index].draft[:length])
            else:
                drafts.append(self._lookup(request).draft(length) if length else ())
        return drafts

    def forget(self, sequence: SequenceState, *, keep: bool = True) -> None:
        """Drops a sequence that has left the batch. With `keep`, the drafter may match its tokens again."""
        self._lookups.pop(sequence, None)
        if self._drafter:
            self._drafter.forget(sequence, keep)

    def _lookup(self, request: DraftRequest) -> PromptLookup:
        sequence = request.slot.sequence
        if sequence not in self._lookups:
            self._lookups[sequence] = PromptLookup(sequence.tokens, sequence.spans)
        return self._lookups[sequence]

    def _ready_states(
        self,
        drafter: Drafter,
        requests: Sequence[DraftRequest],
        looked_up: Sequence[Sequence[float]],
        rows: int,
    ) -> dict[int, DraftState]:
        """The draft states that can draft now, by request index. The others prefill, if that pays."""
        drafter.costs.seconds *= FADING
        ready, allowance = {}, rows + CATCH_UP_TOKENS
        for index, request in enumerate(requests):
            if request.guess or not request.slot.sequence.lookahead:
                continue
            state = drafter.state_of(request.slot.sequence, request.sampler)
            if looked_up[index] and looked_up[index][0] > state.hit_rate:
                continue
            if state.behind > MAX_SPEC_K and self._repays_reading(drafter, request, state, len(requests)):
                allowance -= drafter.catch_up(state, allowance)
            if request.slot.room and state.behind <= MAX_SPEC_K:
                ready[index] = state
        return ready

    def _repays_reading(
        self, drafter: Drafter, request: DraftRequest, state: DraftState, streams: int
    ) -> bool:
        """Whether drafts would pay once all the sequences are streams, and for long enough."""
        if request.spec_k is not None:
            return True
        projected = [[state.hit_rate]] * streams
        with_drafts = choose_draft_lengths(
            projected, streams, self.costs, self._drafting_cost(drafter, streams)
        )
        reading = self._drafting_cost(drafter, state.behind)
        return (
            with_drafts.wait < streams * self.costs(streams) and reading <= DRAFTER_GAIN * request.tokens_left
        )

    def _run_drafter(
        self,
        drafter: Drafter,
        requests: Sequence[DraftRequest],
        ready: dict[int, DraftState],
        looked_up: Sequence[Sequence[float]],
        rows: int,
    ) -> float:
        """Lengthens drafts by a token at a time, for as long as that is likely to pay. Returns its cost."""
        chances = [ready[index].chances if index in ready else own for index, own in enumerate(looked_up)]
        growing, spent = ready, 0.0
        while growing:
            cost = self._drafting_cost(drafter, len(growing))
            projected = list(chances)
            for index, state in growing.items():
                projected[index] = [*state.chances, state.next_chance]
            now = choose_draft_lengths(_optional(requests, chances), rows, self.costs, spent)
            longer = choose_draft_lengths(_optional(requests, projected), rows, self.costs, spent + cost)
            wanted = [
                state
                for index, state in growing.items()
                if requests[index].spec_k is not None
                or (longer.wait < now.wait and longer.lengths[index] == len(projected[index]))
            ]
            extended = drafter.extend(wanted)
            spent += cost if extended else 0
            growing = {
                index: state
                for index, state in growing.items()
                if state in extended and len(state.draft) < requests[index].slot.room
            }
        return spent

    def _drafting_cost(self, drafter: Drafter, rows: int) -> float:
        """The cost of a drafter's step, in one-row steps of the served model. 0 until both are timed."""
        return drafter.costs(rows) * drafter.costs.seconds / self.costs.seconds if self.costs.seconds else 0.0


def _optional(requests: Sequence[DraftRequest], chances: Sequence[Sequence[float]]) -> list[Sequence[float]]:
    """The chances of the drafts that are checked only if they pay."""
    return [own if request.spec_k is None else () for request, own in zip(requests, chances, strict=True)]
