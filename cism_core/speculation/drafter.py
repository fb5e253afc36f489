"""Drafts with a small model, which follows the served model's sequences in a cache of its own."""

import math
import time
from array import array
from collections.abc import Sequence

import msgspec

from cism_core.api.chunks import Chunk, Reading, Readout, Sampler
from cism_core.cache.lease import Lease
from cism_core.cache.manager import CacheManager
from cism_core.runtime.model import Model
from cism_core.scheduling.sequence import SequenceState
from cism_core.speculation.confidence import Confidence
from cism_core.speculation.costs import MAX_ROWS, StepCosts
from cism_core.speculation.draft_model import DraftModel

FIRST_HIT_RATE = 0.8  # hopeful, so that every sequence gives the drafter a try
HIT_RATE_MEMORY = 24  # outcomes
STEP_TOKENS = 512  # a drafter with a window reads about this many at once, at most


class DraftState:
    """The drafter's side of one sequence.

    `lease.tokens` are certain, and lack the placeholders of any pictures. `draft` continues them, and the
    drafter's cache holds all of it but its last token, beyond what `lease.computed` counts. A recurrent
    drafter reads its draft into a scratch state, so it reads the tokens that prove right a second time,
    together with the one after them.
    """

    def __init__(self, sequence: SequenceState, sampler: Sampler, confidence: Confidence) -> None:
        self.sequence = sequence
        self.sampler = sampler
        self.confidence = confidence
        self.lease = Lease(array("i"), sequence.salt)
        self.read = 0  # how many of the sequence's tokens those stand for
        self.draft: list[int] = []
        self.probabilities: list[float] = []  # the drafter's own, for each token of `draft`
        self.chances: list[float] = []  # that each token is kept, along with all before it
        self.hit_rate = FIRST_HIT_RATE  # how often its tokens have been right lately

    @property
    def behind(self) -> int:
        """How many tokens the drafter must read before it can draft."""
        return len(self.lease.tokens) - self.lease.computed

    @property
    def next_chance(self) -> float:
        """The chance that one more token would be kept, as far as is known before it is drafted."""
        return (self.chances[-1] if self.chances else 1) * self.hit_rate


class Drafter:
    """Runs the draft model. Nothing that it does can change an output: its tokens are only ever checked."""

    def __init__(self, draft_model: DraftModel, served: Model, cache: CacheManager) -> None:
        self.costs = StepCosts(draft_model.model.architecture.weights_read(MAX_ROWS))
        self._model = draft_model.model
        self._token_count = draft_model.token_count
        self._model.allocate_kv(cache.num_blocks)
        self._cache = cache
        self._served = served
        self._states: dict[SequenceState, DraftState] = {}
        self._confidence = {True: Confidence(), False: Confidence()}  # by whether the request is greedy

    def state_of(self, sequence: SequenceState, sampler: Sampler) -> DraftState:
        """Updates and returns a sequence's draft state: it learns from the last draft, and clears it."""
        if sequence not in self._states:
            biases = [(token, bias) for token, bias in sampler.logit_bias if token < self._token_count]
            prompt = sampler.prompt_length - sum(span.end - span.start for span in sequence.spans)
            greedy = msgspec.structs.replace(
                sampler, temperature=0.0, logit_bias=biases, prompt_length=prompt
            )
            self._states[sequence] = DraftState(sequence, greedy, self._confidence[not sampler.temperature])
        state = self._states[sequence]
        lease = state.lease
        new = sequence.tokens[state.read :]
        for span in () if state.read else reversed(sequence.spans):
            del new[span.start : span.end]
        state.read = len(sequence.tokens)
        lease.tokens.extend(token if token < self._token_count else 0 for token in new)
        right = self._learn(state, new)
        # The last token is always left to read, since reading it is what gives the next.
        cached = min(right, len(state.draft) - 1, state.behind - 1)
        if lease.torn or not state.behind:  # it was interrupted, or the step after it gave no token
            self._cache.release(lease)
        elif cached > 0 and not lease.states:
            self._cache.commit(lease, lease.computed + cached)
        state.draft, state.probabilities, state.chances = [], [], []
        return state

    def forget(self, sequence: SequenceState, keep: bool) -> None:
        """Frees a sequence's share of the drafter's cache."""
        if state := self._states.pop(sequence, None):
            self._cache.release(state.lease, keep=keep)

    def catch_up(self, state: DraftState, most: int) -> int:
        """Prefills up to `most` tokens past the cached prefix, but not the last. Returns how many."""
        lease, last = state.lease, len(state.lease.tokens) - 1
        match = self._cache.match(lease, last)
        if match.length > lease.computed or not lease.computed:
            self._cache.release(lease)
            self._cache.resume(lease, self._cache.match(lease, last))
        start, end = lease.computed, self._reserve(lease, min(last, lease.computed + most))
        if start >= end:
            return 0
        self._cache.plan_snapshots(lease, end)
        self._run([lease.chunk(start, end)])
        self._cache.commit(lease, end)
        return end - start

    def extend(self, states: Sequence[DraftState]) -> list[DraftState]:
        """Adds a token to each draft, in one step of the draft model. Returns those that got one."""
        chunks = {}
        for state in states:
            lease = state.lease
            end = len(lease.tokens) + len(state.draft)
            start = end - 1 if state.draft else lease.computed
            if self._reserve(lease, end) == end and (not state.draft or self._cache.reserve_scratch(lease)):
                self._cache.plan_snapshots(lease, len(lease.tokens))
                readouts = [Readout(end - 1, top_logprobs=0)]
                chunks[state] = lease.chunk(start, end, readouts, state.sampler, state.draft)
        if not chunks:
            return []

        began = time.perf_counter()
        results = self._run(list(chunks.values()))
        rows = sum(chunk.end - chunk.start for chunk in chunks.values())
        self.costs.observe(len(chunks), rows, time.perf_counter() - began)

        extended = []
        for state, (reading,) in zip(chunks, results, strict=True):
            self._cache.commit(state.lease, len(state.lease.tokens))
            if (
                reading.token is not None
                and reading.logprob is not None
                and reading.token < self._token_count
            ):
                probability = math.exp(reading.logprob)
                reached = state.chances[-1] if state.chances else 1
                state.draft.append(reading.token)
                state.probabilities.append(probability)
                state.chances.append(reached * state.confidence.chance(probability))
                extended.append(state)
        return extended

    def _reserve(self, lease: Lease, length: int) -> int:
        return self._cache.reserve(lease, min(length, self._model.architecture.max_context))

    def _run(self, chunks: list[Chunk]) -> list[list[Reading]]:
        if self._model.threads != self._served.threads:
            self._model.threads = self._served.threads
        return self._model.run(chunks)

    def _learn(self, state: DraftState, actual: Sequence[int]) -> int:
        """Compares a draft, checked or not, with the tokens that came. Returns how many were right."""
        outcomes = zip(state.draft, state.probabilities, actual, strict=False)
        for count, (drafted, probability, token) in enumerate(outcomes):
            state.confidence.learn(probability, drafted == token)
            state.hit_rate += ((drafted == token) - state.hit_rate) / HIT_RATE_MEMORY
            if drafted != token:
                return count
        return min(len(state.draft), len(actual))
