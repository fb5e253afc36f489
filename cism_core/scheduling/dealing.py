"""Divides a step's token and time budget among the running sequences."""

from collections.abc import Sequence

import msgspec

from cism_core.api.options import EngineOptions
from cism_core.api.spans import Span
from cism_core.scheduling.pacing import ALONE, LEAST_TOKENS, SHARED, Budget, Pacer
from cism_core.scheduling.sequence import SequenceState

SHORT = 16  # a sequence with no more tokens than this to compute is a stream, and any other is a prompt


class Slot(msgspec.Struct):
    """A sequence's share of a step: `tokens[start:end]`, then up to `room` draft tokens.

    One that is to reach a picture first has no tokens, but spans for the tower to work on for some seconds.
    """

    sequence: SequenceState
    start: int
    end: int
    room: int = 0
    cost: float = 1.0  # of each of its tokens, against one of a plain prompt
    spans: Sequence[Span] = ()
    seconds: float = 0.0


def deal(running: Sequence[SequenceState], options: EngineOptions, pacer: Pacer, shared: bool) -> list[Slot]:
    """The slots of a step. There must be no more running sequences than `max_batch_tokens`."""
    slots = []
    for sequence in running:
        start = sequence.lease.computed
        if len(sequence.tokens) != start + 1:
            return _deal_budget(running, options, pacer, shared)
        slots.append(Slot(sequence, start, start + 1))  # one token each fits any budget
    return slots


def _deal_budget(
    running: Sequence[SequenceState], options: EngineOptions, pacer: Pacer, shared: bool
) -> list[Slot]:
    """Serves streams first, and then prompts in their order.

    Prompts that are shorter than the first overtake it, with half of what is left. So a short one is not
    stuck behind a long one, and a long one is not starved by a run of short ones.
    """
    unencoded = {
        s: spans for s in running if s.spans and (spans := s.unencoded(options.prefill_chunk_tokens))
    }
    streams = [s for s in running if s.remaining <= SHORT and s not in unencoded]
    prompts = [s for s in running if s.remaining > SHORT or s in unencoded]
    overtakers = _overtakers(prompts)
    answer_is_near = bool(overtakers) and _ends_in_a_lone_step(overtakers[0], pacer)
    atomic = bool(prompts) and prompts[0].atomic  # a longer step would not read such inputs any faster
    pace = SHARED if streams or shared or answer_is_near or atomic else ALONE
    budget = Budget(pacer, options.max_batch_tokens, pacer.work_within(pace))
    slots: dict[SequenceState, Slot] = {}

    def serve(sequence: SequenceState, budget: Budget, regardless: bool = False) -> None:
        start = sequence.lease.computed
        slot = slots.setdefault(sequence, Slot(sequence, start, start))
        if sequence in unencoded:
            slot.seconds += budget.spend_rest()
            slot.spans = unencoded[sequence] if slot.seconds or sequence is prompts[0] else ()
            return
        if sequence.atomic:
            if slot.end == start and budget.spend_all(sequence.remaining, regardless):
                slot.end = len(sequence.tokens)
            return
        furthest = min(len(sequence.tokens), start + options.prefill_chunk_tokens)
        if sequence.reusable < len(sequence.tokens) - 1:
            slot.cost = pacer.readout_cost
        slot.end += budget.spend(slot.end, max(furthest - slot.end, 0), slot.cost)
        if sequence.spans:
            slot.end = sequence.chunk_end(slot.end)

    for sequence in streams:
        budget.assured = LEAST_TOKENS
        serve(sequence, budget, regardless=sequence is streams[0])
    # The more prompts wait, the more they get: on a slow machine, a burst would never fill the batch.
    budget.assured = LEAST_TOKENS * len(prompts)
    # An atomic input may be too large for any step, so one goes regardless. The first in line sits out one
    # step for shorter ones, whose answers would otherwise wait until all of it had been read.
    if atomic and prompts[0].passed_over:
        serve(prompts[0], budget, regardless=True)
    elif atomic and not streams:
        serve((overtakers or prompts)[0], budget, regardless=True)
    if overtakers:
        half = budget.halve()
        for sequence in overtakers:
            serve(sequence, half)
        budget.take_back(half)
    for sequence in prompts:
        serve(sequence, budget)
    if atomic:
        prompts[0].passed_over = slots[prompts[0]].end == slots[prompts[0]].start
    return [slot for slot in slots.values() if slot.end > slot.start or slot.spans]


def _overtakers(prompts: Sequence[SequenceState]) -> list[SequenceState]:
    """The prompts of the first's rank that have less to compute than it has, shortest first."""
    shorter = [p for p in prompts if p.rank == prompts[0].rank and p.remaining < prompts[0].remaining]
    return sorted(shorter, key=lambda prompt: prompt.remaining)


def _ends_in_a_lone_step(prompt: SequenceState, pacer: Pacer) -> bool:
    return pacer.work(prompt.lease.computed, len(prompt.tokens)) <= pacer.work_within(ALONE) / 2
