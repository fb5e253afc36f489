"""Finds the matrices for which 8 bits are not enough at a text's first position.

A first token carries massive activations, which the last layers cancel. What is left is so small that one
matrix's rounding can swamp it: in SmolLM2-1.7B, that of the last attention's output.
"""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from cism_core.api.chunks import Readout
from cism_core.native.packed import Packed
from cism_core.quant.measuring import kl_divergence, rounded_figure
from cism_core.quant.passes import CALIBRATION_KV, Packing, run_samples
from cism_core.quant.plan import Placement
from cism_core.quant.samples import Sample
from cism_core.quant.weights import Weights

_HARMFUL_KL = 0.002  # as much as all the matrices of a published model add at other positions
_LAST_LAYERS = 2
_PROBES = 16  # first tokens
_MOST_GROWTH = 0.02  # of the packed weights


def find_fragile(
    packing: Packing, weights: Weights, samples: list[Sample], expected: list[NDArray[np.floating]]
) -> set[str]:
    """The names of the matrices to keep in fp32. `expected` has the samples' logits at fp32."""
    firsts = [sample.tokens[0] for sample in samples]
    found = _first_logits(packing, weights.tensors, firsts)
    if not _divergence([rows[0] for rows in expected], found) > _HARMFUL_KL:
        return set()

    first_layer = len(packing.checkpoint.architecture.layers) - _LAST_LAYERS
    by_input = defaultdict(list)
    for spec in (place.source for place in weights.plan):
        # Not experts: those of a layer share their buffers, so they must all be quantised or all be fp32.
        if spec.role == "projection" and spec.expert is None and (spec.layer or 0) >= first_layer:
            by_input[spec.input].append(Placement(spec, "fp32"))

    probes = list(dict.fromkeys([*firsts, *samples[0].tokens]))[:_PROBES]
    kept: dict[str, Packed] = {}
    before, room = _first_logits(packing, weights.tensors, probes), _MOST_GROWTH * weights.memory.size
    # From the last, since a change to any matrix also changes how all the later ones round their inputs.
    for plan in reversed(by_input.values()):
        if (size := sum(place.size for place in plan)) > room:
            continue
        exact = Weights(plan)
        exact.fill(packing.checkpoint.tensors, packing.kernel, packing.threads, lambda _: None)
        after = _first_logits(packing, weights.tensors | kept | exact.tensors, probes)
        if _divergence(after, before) > _HARMFUL_KL:
            kept, before, room = kept | exact.tensors, after, room - size
    return set(kept)


def _first_logits(
    packing: Packing, tensors: Mapping[str, Packed], tokens: list[int]
) -> list[NDArray[np.floating]]:
    """The logits, less their peak, of texts of one token each."""
    architecture, transformer = packing.checkpoint.architecture, packing.transformer(tensors, CALIBRATION_KV)
    rows = np.empty((len(tokens), architecture.vocab_size), np.float32)
    samples = [Sample(array("i", [token])) for token in tokens]
    run_samples(transformer, architecture, CALIBRATION_KV, samples, [[Readout(0, logits=r)] for r in rows])
    with np.errstate(invalid="ignore"):
        return list(rows - rows.max(axis=1, keepdims=True))


def _divergence(exact: Sequence[NDArray[np.floating]], found: Sequence[NDArray[np.floating]]) -> float:
    return rounded_figure(fmean(map(kl_divergence, exact, found)))
