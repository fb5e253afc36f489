"""One step: drafts, then the tasks' readouts, the model, and the tasks again.

A step's weights push the interpreter out of the CPU's caches, so whatever runs once a step runs cold, and
costs many times what it would in a loop. That is why this path prefers plain loops, and skips idle features.
"""

import logging
import threading
import time
from collections.abc import Sequence

import msgspec

from cism_core.api.chunks import Chunk
from cism_core.api.errors import GenerationError
from cism_core.runtime.model import Model
from cism_core.runtime.tower import TowerModel
from cism_core.scheduling.dealing import Slot
from cism_core.speculation.proposer import DraftRequest, Proposer
from cism_core.tasks.task import Ask, Task

logger = logging.getLogger("cism")

SECONDS_TO_ASK = 0.05  # of CPU time in a step, for all its grammars: once it is spent, the costliest wait


class Turn(msgspec.Struct):
    """A slot of a step, its task, and what comes of them.

    Once the step has run, a turn has `computed` or a `failure`; or neither, if the step was interrupted
    before anything came of it, had no time left to ask it, or only ran the tower for it.
    """

    slot: Slot
    task: Task
    spec_k: int | None
    draft: Sequence[int] = ()
    proposed: int = 0  # of the draft tokens that are checked, those from the proposer
    computed: int | None = None  # how many of its sequence's tokens now are
    failure: GenerationError | None = None


class Step(msgspec.Struct):
    """What `Engine.plan` gives, to pass to `run` and then to `commit`. Its fields are the engine's own."""

    slots: list[Slot]
    turns: list[Turn]  # one for each slot
    running: threading.Lock
    seconds: float | None = None  # None until it has run


_Asked = tuple[Turn, Ask]


def run_step(step: Step, model: Model, proposer: Proposer) -> None:
    """Runs a step, unless it has run. A second thread waits for the first."""
    with step.running:
        if step.seconds is None:
            began = time.perf_counter()
            try:
                turns = step.turns
                if model.tower:
                    turns = _encode(turns, model.tower, model.threads)
                    began = time.perf_counter()  # the pacer learns only what tokens cost
                _compute(turns, model, proposer)
            finally:  # even after an interrupt, the step must be able to end
                step.seconds = time.perf_counter() - began


def as_failure(error: Exception) -> GenerationError:
    """Converts an exception to the error of the one request that it ends. The others go on."""
    if isinstance(error, GenerationError):
        return error
    logger.error("A request failed", exc_info=error)
    return GenerationError("The request failed inside the engine. The log has the cause.")


def _encode(turns: list[Turn], tower: TowerModel, threads: int) -> list[Turn]:
    """Runs the tower for the turns that wait for it, and returns the others."""
    for turn in turns:
        if turn.slot.spans:
            sequence = turn.slot.sequence
            try:
                salt = None if sequence.lease.private else sequence.salt
                tower.encode(turn.slot.spans, salt, turn.slot.seconds, threads)
            except Exception as error:  # noqa: BLE001
                turn.failure = as_failure(error)
    return [turn for turn in turns if not turn.slot.spans]


def _compute(turns: list[Turn], model: Model, proposer: Proposer) -> None:
    may_draft = False
    for turn in turns:
        may_draft = may_draft or turn.slot.sequence.lookahead > 0
    if may_draft:
        _propose(turns, proposer)
    began = time.perf_counter()
    asked: list[_Asked] = []
    constrained = []
    for turn in turns:
        if turn.task.constrained:
            constrained.append(turn)
        else:
            _ask(turn, asked)
    if constrained:
        _ask_in_time(constrained, asked)
    if not asked:
        return

    chunks, rows, readouts = [], 0, 0
    for turn, ask in asked:
        slot = turn.slot
        end = slot.end + len(ask.draft)
        chunks.append(
            slot.sequence.lease.chunk(
                slot.start, end, ask.readouts, turn.task.sampler, ask.draft, ask.second_text
            )
        )
        chunks[-1].tap = ask.tap
        rows += end - slot.start
        readouts += len(ask.readouts)
    _run_model(model, asked, chunks)
    if may_draft and rows == readouts:  # a prompt's rows cost less
        proposer.costs.observe(len(chunks), rows, time.perf_counter() - began)


def _propose(turns: list[Turn], proposer: Proposer) -> None:
    requests = []
    for turn in turns:
        task = turn.task
        requests.append(DraftRequest(turn.slot, task.guess, turn.spec_k, task.draft_room, task.sampler))
    for index, draft in enumerate(proposer.propose(requests)):
        turns[index].draft = draft


def _ask(turn: Turn, asked: list[_Asked]) -> None:
    """Adds a turn to `asked`, with what its task wants of the step, unless the task fails."""
    try:
        ask = turn.task.ask(turn.slot.end, turn.draft)
    except Exception as error:  # noqa: BLE001
        turn.failure = as_failure(error)
    else:
        asked.append((turn, ask))
        if ask.draft and not turn.task.guess:
            turn.proposed = len(ask.draft)


def _ask_in_time(turns: list[Turn], asked: list[_Asked]) -> None:
    """Asks turns, cheapest first, until `SECONDS_TO_ASK` is spent. A skipped one rises in the order."""
    now = time.thread_time()
    deadline = now + SECONDS_TO_ASK
    for turn in sorted(turns, key=lambda turn: turn.slot.sequence.ask_seconds):
        sequence = turn.slot.sequence
        sequence.ask_seconds /= 2
        if now <= deadline:
            _ask(turn, asked)
            began, now = now, time.thread_time()
            sequence.ask_seconds += now - began


def _run_model(model: Model, asked: list[_Asked], chunks: list[Chunk]) -> None:
    """Runs the chunks, and hands the answers to their tasks. A chunk that the model refuses fails alone."""
    try:
        results = model.run(chunks)
    except ValueError:
        if len(chunks) == 1:
            logger.exception("The model refused a sequence")
            asked[0][0].failure = GenerationError("The model could not run the request.")
            return
        # Nothing has been written, and no chunk reads what another writes, so each gives the same bits alone.
        for one, chunk in zip(asked, chunks, strict=True):
            _run_model(model, [one], [chunk])
        return

    computed, kept = [], []
    for index, (turn, ask) in enumerate(asked):
        slot = turn.slot
        try:
            end = slot.end + turn.task.accept(ask, results[index])
        except Exception as error:  # noqa: BLE001
            turn.failure = as_failure(error)
        else:
            computed.append((turn, end))
            if ask.draft and (saves := slot.sequence.lease.kept_drafts(slot.end, end)):
                kept.append((chunks[index], saves))
    if kept:
        model.keep_drafts(kept)
    for turn, end in computed:  # only now do the states agree with it
        turn.computed = end
