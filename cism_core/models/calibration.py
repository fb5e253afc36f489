"""Measures how much each input of each matrix matters, on text that the model writes itself.

The int8 model samples from a fixed seed, so this needs no data set, and gives the same bits with any kernel
and thread count.
"""

from array import array

import numpy as np

from cism_core import machine
from cism_core.errors import ModelError
from cism_core.models.checkpoint import Checkpoint
from cism_core.models.hub import Progress
from cism_core.models.precisions import Slot, plan_slots
from cism_core.models.weights import Importance, Weights
from cism_core.native.attention import block_bytes
from cism_core.native.transformer import Transformer
from cism_core.step import BLOCK_SIZE, Chunk, Pick, Sampler

_SEED = 0
_TEXTS = 32
_LENGTH = 128
_SITES = {"query": 0, "key": 0, "value": 0, "output": 1, "gate": 2, "up": 2, "down": 3}
_FLOOR = 1e-3  # of a matrix's median: an input that these texts never used may still matter a little


def calibrate(
    checkpoint: Checkpoint, slots: list[Slot], kernel: str, threads: int, progress: Progress
) -> Importance:
    """The mean square of each input of the 4-bit slots, relative to the slot's largest."""
    architecture = checkpoint.architecture
    weights = Weights(plan_slots(checkpoint, "int8"))
    weights.fill(checkpoint.tensors, {}, kernel, threads, lambda _, done: progress("calibrating", done / 5))
    transformer = Transformer(
        architecture,
        weights.tensors,
        token_count=checkpoint.token_count,
        kernel=kernel,
        threads=threads,
        quantise_activations=True,
        half_kv=True,
    )
    blocks = _LENGTH // BLOCK_SIZE
    transformer.set_pool(machine.allocate(_TEXTS * blocks * block_bytes(architecture, True)))
    squares = transformer.record_squares()

    texts = _openings(checkpoint)
    tables = [array("i", range(n * blocks, (n + 1) * blocks)) for n in range(_TEXTS)]
    length = min(_LENGTH, architecture.max_context)
    start = 0
    for end in range(len(texts[0]), length + 1):
        chunks = [
            Chunk(text, start, end, table, [Pick(end - 1)], Sampler(1.0, seed=_SEED, choice=n))
            for n, (text, table) in enumerate(zip(texts, tables, strict=True))
        ]
        for text, (picked,) in zip(texts, transformer.run(chunks), strict=True):
            if picked.token is None:
                raise ModelError(f"Cannot calibrate {checkpoint.model_id!r}: its logits are not finite.")
            text.append(picked.token)
        start = end
        progress("calibrating", 0.2 + 0.8 * end / length)

    importance = {}
    for slot in slots:
        if slot.four_bit:
            layer, _, part = slot.name.partition(".")
            sums = (squares[int(layer), _SITES[part]] if slot.in_body else squares[-1, 0])[: slot.shape[1]]
            sums = sums + (_FLOOR * np.median(sums) + 1e-12 * sums.max() + 1e-30)
            importance[slot.name] = (sums / sums.max()).astype(np.float32)
    return importance


def _openings(checkpoint: Checkpoint) -> list["array[int]"]:
    """Each text opens with another common token. From BOS alone, some models write only noise."""
    bos = checkpoint.tokenizer.encode("")  # empty unless the model expects one
    spacing = checkpoint.token_count // 4 // _TEXTS  # low ids are the common ones
    return [array("i", [*bos, (n + 1) * spacing]) for n in range(_TEXTS)]
