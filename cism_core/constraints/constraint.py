"""Holds one choice to a grammar: which tokens are allowed, and which are forced."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from cism_core.api.errors import GenerationError, SchemaError
from cism_core.constraints.masks import MAX_DIGITS, Mask, allows, limit_digits, read_mask
from cism_core.text.schemas import one_line

T = TypeVar("T")

# A grammar works on the engine thread, where every stream waits for it, and an ambiguous one gets slower
# with each token. These bound its CPU time, at about ten times what the costliest sound grammars take.
SECONDS_PER_MASK = 0.025
SPARE_SECONDS = 0.5
SECONDS_PER_DRAFT = 0.01
_TOO_SLOW = "The grammar takes too long for a token. Make it simpler, or less ambiguous."


class CompiledGrammar:
    """Its matchers share one lexer, which grows as they use it: each request is faster for those before."""

    def __init__(self, tokenizer: LLTokenizer, source: str, param: str, *, is_json: bool) -> None:
        self.tokenizer = tokenizer
        self.is_json = is_json
        self._source = source
        self._start: LLMatcher | None = None
        # Some faults show only in a mask. Look as far as the first choice, while it can still be a refusal.
        began, probe = time.thread_time(), self.matcher()
        self.compile_seconds = time.thread_time() - began
        probe.consume_tokens(probe.compute_ff_tokens())
        probe.compute_bitmask()
        if probe.is_error():
            raise SchemaError(f"The grammar cannot be enforced: {one_line(probe.get_error())}", param)
        if time.thread_time() - began - self.compile_seconds > SPARE_SECONDS:
            raise SchemaError(_TOO_SLOW, param)

    def matcher(self) -> LLMatcher:
        if (start := self._start) is None:
            limits = LLParserLimits(verbose_errors=False)  # the verbose ones quote the output
            start = self._start = LLMatcher(self.tokenizer, self._source, log_level=0, limits=limits)
        return start.deep_copy()

    def forget_lexer(self) -> None:
        self._start = None


class Constraint:
    """Raises `GenerationError` if the grammar proves too complex part of the way through."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.eos_ids = tuple(grammar.tokenizer.eos_tokens)
        self._grammar = grammar
        self._matcher = grammar.matcher()
        self._consumed: list[int] = []
        self._spare_seconds = SPARE_SECONDS

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def advance(self, tokens: Sequence[int]) -> None:
        self._ask(lambda matcher: matcher.consume_tokens(list(tokens)))
        self._consumed += tokens

    def force(self, room: int) -> list[int]:
        """Advances over the tokens that must come next, up to `room` of them, and returns them."""
        forced: list[int] = []
        while not self.finished and (run := self._ask(LLMatcher.compute_ff_tokens)[: room - len(forced)]):
            self.advance(run)
            forced += run
        return forced

    def guess(self) -> list[int]:
        """A draft: the usual tokens for bytes that are forced, but might share a token with what follows."""
        data = self._ask(LLMatcher.compute_ff_bytes)
        return self._grammar.tokenizer.tokenize_bytes(data) if data else []

    def masks(self, draft: Sequence[int]) -> list[Mask]:
        """The mask for the next token, then one for after each draft token that can be checked.

        A draft is cut at a token that is not allowed, and at one after which nothing is sampled.
        """
        deadline = time.thread_time() + SECONDS_PER_DRAFT
        self._spare_seconds = min(self._spare_seconds + SECONDS_PER_MASK, SPARE_SECONDS)
        masks = [self._narrow(self._ask(read_mask), ())]
        if draft:
            # A copy rolls back by being dropped, in any grammar, and even from an error.
            trial = self._matcher.deep_copy()
            for token in draft:
                if not allows(masks[-1], token) or time.thread_time() > deadline:
                    break
                if not trial.consume_token(token) or trial.is_stopped() or trial.compute_ff_tokens():
                    break
                mask = read_mask(trial)
                if trial.is_error():
                    break
                masks.append(self._narrow(mask, draft[: len(masks)]))
        return masks

    def _narrow(self, mask: Mask, drafted: Sequence[int]) -> Mask:
        if not self._grammar.is_json:
            return mask
        return limit_digits(mask, [*self._consumed[-MAX_DIGITS:], *drafted], self._grammar.tokenizer)

    def _ask(self, question: Callable[[LLMatcher], T]) -> T:
        if self._spare_seconds < 0:
            raise GenerationError(_TOO_SLOW)
        began, grammar = time.thread_time(), self._grammar
        answer = question(self._matcher)
        if self._matcher.is_error():
            # Other requests may have filled the shared lexer. Only a failure on a new one is this one's own.
            grammar.forget_lexer()
            if grammar.compile_seconds < self._spare_seconds:
                self._matcher = grammar.matcher()
                self._matcher.consume_tokens(self._consumed)
                answer = question(self._matcher)
            if self._matcher.is_error():
                raise GenerationError(f"The grammar failed: {one_line(self._matcher.get_error())}")
        self._spare_seconds -= time.thread_time() - began
        return answer
