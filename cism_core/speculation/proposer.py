"""Gives each step its drafts."""

from collections.abc import Sequence
from typing import NamedTuple

from cism_core.api.params import MAX_SPEC_K
from cism_core.scheduling.dealing import Slot
from cism_core.scheduling.sequence import SequenceState
from cism_core.speculation.lookup import PromptLookup
from cism_core.speculation.worth import lengths_worth_checking


class Opening(NamedTuple):
    """A slot of a step, with what decides its draft."""

    slot: Slot
    guess: Sequence[int]  # its task's own draft, which `spec_k` neither limits nor counts
    spec_k: int | None  # None drafts only what pays


def lookahead(guess: Sequence[int], spec_k: int | None) -> int:
    """The most draft tokens that a sequence could be given."""
    return len(guess) or (MAX_SPEC_K if spec_k is None else spec_k)


class Proposer:
    """Sees the whole batch, since each draft's rows slow every sequence in it."""

    def __init__(self) -> None:
        self._lookups: dict[SequenceState, PromptLookup] = {}

    def propose(self, openings: Sequence[Opening]) -> list[Sequence[int]]:
        """A draft for each opening, within its slot's room."""
        chances = [
            self._lookup(slot).chances(slot.room) if slot.room and spec_k is None and not guess else ()
            for slot, guess, spec_k in openings
        ]
        rows = sum(slot.end - slot.start for slot, _, _ in openings)
        return list(map(self._draft, openings, lengths_worth_checking(chances, rows)))

    def forget(self, sequence: SequenceState) -> None:
        """Drops what it has learnt about a sequence that has ended."""
        self._lookups.pop(sequence, None)

    def _draft(self, opening: Opening, worth_checking: int) -> Sequence[int]:
        slot, guess, spec_k = opening
        if guess:
            return guess[: slot.room]
        length = worth_checking if spec_k is None else slot.room
        return self._lookup(slot).draft(length) if length else ()

    def _lookup(self, slot: Slot) -> PromptLookup:
        if slot.sequence not in self._lookups:
            self._lookups[slot.sequence] = PromptLookup(slot.sequence.tokens)
        return self._lookups[slot.sequence]
