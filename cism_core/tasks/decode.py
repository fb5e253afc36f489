"""One choice of a request: what it asks of each step, and what it makes of the answer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import CismError, GenerationError
from cism_core.api.params import MAX_SPEC_K
from cism_core.request import FinishReason, Output, Request, TokenLogprob
from cism_core.scheduling.scheduler import Slot
from cism_core.scheduling.sequence import SequenceState
from cism_core.spec.chunks import Chunk, Pick, Picked, Sampler
from cism_core.speculation.lookup import PromptLookup
from cism_core.tasks.constraint import Constraint
from cism_core.tasks.transcript import Transcript


class Generation(SequenceState):
    """`chunk` and `accept` run on the engine thread, either side of the model. `report` runs at commit.

    Tokens that a grammar forces are known before they are computed, just as the prompt's are, and are
    fed and scored in the same way.
    """

    def __init__(
        self,
        request: Request,
        sampler: Sampler,
        transcript: Transcript,
        *,
        salt: bytes,
        limit: int,
        spec_k: int | None = 0,
        constraint: Constraint | None = None,
    ) -> None:
        params = request.params
        super().__init__(request.prompt, request.timeline, params.priority, salt)
        self.request = request
        self.limit = limit  # tokens, the prompt included
        self.error: CismError | None = None
        self._sampler = sampler
        self._transcript = transcript
        self._spec_k = spec_k
        self._constraint = constraint
        self._lookup = PromptLookup(self.tokens)
        self._prompt_length = len(request.prompt)
        self._logprobs = params.logprobs
        self._scores: list[TokenLogprob] = []  # of the output tokens not yet reported
        # Tokens up to here have their score, or need none. The first choice scores the prompt for all.
        scores_prompt = params.prompt_logprobs is not None and sampler.choice == 0
        self._settled = 1 if scores_prompt else self._prompt_length
        self._ending: FinishReason | None = None  # set once `tokens` holds all that there will be
        self._draft: list[int] = []
        self._guess: list[int] = []  # the grammar's own draft, which `spec_k` neither limits nor counts
        self._look_ahead()

    def offer(self, room: int) -> Sequence[float]:
        """The chances of a draft that is to be made only if it pays. See `paying_lengths`."""
        return self._lookup.chances(room) if room and self._spec_k is None and not self._guess else ()

    def chunk(self, slot: Slot["Generation"], paying: int) -> Chunk:
        """What to compute, with `paying` tokens of the offer. They stay on `tokens` until `accept`."""
        tokens, end = self.tokens, slot.end
        picks = [] if self._settled == len(tokens) else self._scoring_picks(end)
        if end == len(tokens) and not self._ending:
            length = paying if self._spec_k is None else slot.room
            draft = self._guess[: slot.room] or (self._lookup.draft(length) if length else [])
            masks = self._constraint.masks(draft) if self._constraint else [None] * (len(draft) + 1)
            self._draft = draft[: len(masks) - 1]
            picks += [
                Pick(position, None, self._logprobs, mask, self._banned(position))
                for position, mask in enumerate(masks, end - 1)
            ]
            tokens.extend(self._draft)
            end = len(tokens)
        return Chunk(tokens, slot.start, end, self.block_table, picks, self._sampler)

    def accept(self, chunk: Chunk, answers: Sequence[Picked]) -> int:
        """Takes the model's answers. Returns how many of `tokens` are now computed."""
        tokens, draft = self.tokens, self._draft
        self._draft = []
        del tokens[len(tokens) - len(draft) :]
        known = len(tokens)
        for pick, answer in zip(chunk.picks, answers, strict=True):
            if answer.token is None:
                self._give_up(pick)
                break
            self._settle(answer.token, answer)
            if pick.token is None:
                tokens.append(answer.token)
                guessed = len(tokens) - known
                if guessed > len(draft) or answer.token != draft[guessed - 1]:
                    break

        kept = max(len(tokens) - known - 1, 0)
        if not self._guess:
            self.request.usage.spec_proposed += len(draft)
            self.request.usage.spec_accepted += kept
        if self._constraint and len(tokens) > known and not self._ending:
            self._constraint.advance(tokens[known:])
        self._look_ahead()
        return chunk.end - len(draft) + kept

    def report(self) -> Output | None:
        """What is new since the last report, if anything."""
        transcript, token_ids, text = self._transcript, [], ""
        if self.computed >= self._prompt_length:
            for token in self.tokens[self._prompt_length + transcript.length : self._settled]:
                token_ids.append(token)
                text += transcript.add(token)
                if transcript.stopped:
                    return self._output(text, token_ids, "stop")
            if self._ending and self._settled == len(self.tokens):
                return self._output(text, token_ids, self._ending)
        if self.error:
            return self._output(text, token_ids, "error", self.error)
        return self._output(text, token_ids) if token_ids else None

    def cut(self, reason: FinishReason, error: CismError | None) -> Output:
        """The last output of a choice that is ended from outside."""
        return self._output("", [], reason, error)

    def _output(
        self,
        text: str,
        token_ids: list[int],
        reason: FinishReason | None = None,
        error: CismError | None = None,
    ) -> Output:
        transcript, scores = self._transcript, None
        if self._logprobs is not None:
            scores, self._scores = self._scores[: len(token_ids)], []
        if reason:
            text += transcript.finish()
        return Output(
            self.request,
            self._sampler.choice,
            text,
            token_ids,
            scores,
            self._prompt_length,
            transcript.length,
            reason,
            transcript.stop_reason,
            error,
        )

    def _scoring_picks(self, end: int) -> list[Pick]:
        """Picks for the known tokens that lack a score and that a chunk up to `end` predicts."""
        scored = self._prompt_length if self._logprobs is None else len(self.tokens)
        for_prompt = self.request.params.prompt_logprobs
        return [
            Pick(index - 1, self.tokens[index], for_prompt if index < self._prompt_length else self._logprobs)
            for index in range(self._settled, min(scored, end + 1))
        ]

    def _banned(self, position: int) -> Sequence[int]:
        params = self.request.params
        # A grammar cannot go on past an end token, so the way to ignore one is never to sample it.
        banned = self._constraint.eos_ids if self._constraint and params.ignore_eos else ()
        if position + 1 < self._prompt_length + params.min_tokens:
            return (*banned, *self._transcript.ending_ids)
        return banned

    def _settle(self, token: int, answer: Picked) -> None:
        if answer.logprob is not None:
            scores = self.request.prompt_logprobs if self._settled < self._prompt_length else self._scores
            scores.append(TokenLogprob(token, answer.logprob, answer.top))
        self._settled += 1

    def _give_up(self, pick: Pick) -> None:
        if pick.banned and self._constraint:  # the grammar has only endings left, and it outranks a ban
            self._ending = "stop"
        else:
            self.error = GenerationError(
                "No token could be chosen: all are ruled out, or the logits are not finite."
            )

    def _look_ahead(self) -> None:
        """Appends what the grammar forces, and tells the scheduler what the next step can use."""
        tokens = self.tokens
        if self._constraint and not self._ending and not self.error:
            tokens.extend(self._constraint.force(self.limit - len(tokens)))
            if self._constraint.finished:
                self._ending = "stop"
            else:
                self._guess = self._constraint.guess()
        if len(tokens) >= self.limit and not self._ending:
            self._ending = "length"
        if self._logprobs is None and self._settled >= self._prompt_length:
            self._settled = len(tokens)
        self.reusable = self._settled - 1
        most = len(self._guess) or (MAX_SPEC_K if self._spec_k is None else self._spec_k)
        self.lookahead = 0 if self._ending else min(most, self.limit - len(tokens) - 1)


class LogitsReader(Generation):
    """Generates nothing, and copies out the logits of the prompt's last `len(rows)` positions."""

    def __init__(
        self, request: Request, transcript: Transcript, salt: bytes, rows: NDArray[np.float32]
    ) -> None:
        super().__init__(request, Sampler(), transcript, salt=salt, limit=len(request.prompt))
        self._rows = rows
        self._first = self.reusable = len(request.prompt) - len(rows)

    def chunk(self, slot: Slot[Generation], paying: int) -> Chunk:
        positions = range(max(slot.start, self._first), slot.end)
        picks = [Pick(position, token=0, logits=self._rows[position - self._first]) for position in positions]
        return Chunk(self.tokens, slot.start, slot.end, self.block_table, picks)

    def accept(self, chunk: Chunk, answers: Sequence[Picked]) -> int:
        return chunk.end
