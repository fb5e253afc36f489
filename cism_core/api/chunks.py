"""What one step asks of the model, and what it gets back. Integers and arrays only."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:  # the process that tries grammars imports this module, and must stay small
    import numpy as np
    from numpy.typing import NDArray

BLOCK_SIZE = 16  # tokens in a KV block
NO_BLOCK = -1  # in a block table, where a block has left the window
MAX_TOP_LOGPROBS = 20
MAX_UNSAVED_TOKENS = 255  # in a chunk, after its last `StateSave`
MAX_TWO_WAY_TOKENS = 1120  # of a picture whose tokens see each other


class Sampler(msgspec.Struct, frozen=True):
    """How one sequence turns logits into a token.

    The order is mask, bias, penalties, temperature, `min_p`, `top_k`, `top_p`, draw. The draw is a
    function of `seed`, `choice` and the position alone.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 0 to 2**64 - 1
    choice: int = 0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    presence_penalty: float = 0.0  # on tokens of the output, as is the next
    frequency_penalty: float = 0.0
    prompt_length: int = 0  # where the output starts in `Chunk.tokens`
    logit_bias: Sequence[tuple[int, float]] = ()


class Readout(msgspec.Struct):
    """A position whose logits are wanted, which predict the token at `position + 1`; or its hidden state."""

    position: int
    token: int | None = None  # a known token to score, in place of sampling one
    top_logprobs: int | None = None  # how many of the likeliest to report; None asks for no logprobs at all
    allowed: NDArray[np.int32] | None = None  # token t is bit t % 32 of word t // 32
    banned: Sequence[int] = ()
    logits: NDArray[np.float32] | None = None  # if given, filled with the raw logits: (vocab,)
    hidden: NDArray[np.float32] | None = None  # if given, filled with the last norm's output: no logits then


class StateSave(msgspec.Struct, frozen=True):
    """Asks for the recurrent layers' state after `position` tokens to be written to `blocks`."""

    position: int
    blocks: array[int]  # typecode "i": `Model.state_blocks` of them, in any order


class Embedded(msgspec.Struct):
    """Positions `start` to `end` of a sequence, whose embeddings come from a tower and not from tokens."""

    start: int
    end: int
    # (end - start, `Architecture.row_size`). It may be None while no chunk reaches those positions.
    rows: NDArray[np.float32] | None
    columns: int = 1  # of the grid that they fill, row by row


class Tap(msgspec.Struct):
    """Asks for what some heads of cross-attention compare: the keys of the memory, and then the queries."""

    heads: array[int]  # typecode "i": a layer and a head, for each
    out: NDArray[np.float32]  # (positions of the sequence, heads, head size)


class Chunk(msgspec.Struct):
    """One sequence's share of a step: compute `tokens[start:end]`, and cache their keys and values.

    Every layer stores the whole step's keys and values before it attends, so a chunk may read
    blocks that another chunk of the same step fills. Two chunks must not fill the same block.
    An encoder's chunk is its whole sequence. No chunk may end inside a picture whose tokens see each other.

    A model with recurrent layers reads `state`, and writes `saves`: at least one, in order of position, each
    after `start` and no later than `end`. Only the last may have the blocks of `state`, and no other chunk of
    the step may use those of a save. The tokens after the last are drafts, for `Model.keep_drafts`.
    """

    tokens: array[int]  # typecode "i": the sequence from its first token, drafts included
    start: int
    end: int
    block_tables: Sequence[array[int]]  # typecode "i", one for each cache group: positions 0 to end - 1
    readouts: Sequence[Readout] = ()
    sampler: Sampler = Sampler()
    second_text: int | None = None  # in a pair, the position from which tokens are of the second type
    state: array[int] | None = None  # the blocks of the state after `start` tokens; None if that is 0
    saves: Sequence[StateSave] = ()
    embedded: Sequence[Embedded] = ()  # all of the sequence's, in order
    tap: Tap | None = None


class Reading(msgspec.Struct):
    """The answer to one `Readout`. Logprobs are raw: before masks, bias, penalties and temperature."""

    token: int | None  # None if no token could be chosen: all were ruled out, or the logits are not finite
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()  # (token, logprob), likeliest first
    rank: int | None = None  # of `token` among all, from 1
