"""Measures a packed model against its source at fp32, and so chooses the precision of its KV cache."""

import itertools
import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cism_core.api.chunks import Readout
from cism_core.models.pooling import pool_rows
from cism_core.quant.measurement import Measurement
from cism_core.quant.passes import Packing, Report, run_samples
from cism_core.quant.reference import SCORED_EVERY
from cism_core.quant.samples import Sample
from cism_core.quant.weights import Weights

_Metric = Literal["kl", "cosine", "score"]

# 8-bit keys and values are harmless if they add at most this share of the weights' own error, or this much.
# That is judged by a typical error, since a few positions with near ties can sway a mean either way.
_HARMLESS_SHARE = 0.5
_HARMLESS: dict[_Metric, float] = {"kl": 5e-4, "cosine": 1e-4, "score": 2e-3}


def measure(
    packing: Packing,
    weights: Weights,
    samples: list[Sample],
    expected: list[NDArray[np.floating]],
    quantise_activations: bool,
    report: Report,
) -> Measurement | None:
    """Compares with `Reference.outputs`. Gives None if either model's outputs are not finite."""
    architecture, pooler = packing.checkpoint.architecture, packing.checkpoint.pooler
    metric: _Metric = "kl" if not pooler else "cosine" if pooler.purpose == "embedding" else "score"

    runs = itertools.count()

    def errors_with(kv_precision: str) -> list[float]:
        transformer = packing.transformer(weights.tensors, kv_precision, quantise_activations)
        errors: list[float] = []
        for sample, exact in zip(samples, expected, strict=True):
            report(next(runs) / (2 * len(samples)))
            found = np.empty(exact.shape, np.float32)
            readouts = [
                Readout(index, hidden=row) if pooler else Readout(index * SCORED_EVERY, logits=row)
                for index, row in enumerate(found)
            ]
            run_samples(transformer, architecture, kv_precision, [sample], [readouts])
            if not (np.isfinite(found).all() and np.isfinite(exact).all()):
                return [math.inf]
            if pooler:
                vectors = (
                    pool_rows(rows.astype(np.float32), range(len(rows)), pooler) for rows in (exact, found)
                )
                errors.append(_vector_error(metric, *(vector[: pooler.width] for vector in vectors)))
            else:
                errors += map(kl_divergence, exact, found)
        return errors

    chosen: Literal["int8", "fp16"] = "fp16"
    errors = errors_with("fp16")
    if math.inf in errors:
        return None
    if architecture.caches and not architecture.changes_scores:
        narrow, typical = errors_with("int8"), typical_error(errors)
        if typical_error(narrow) - typical <= max(_HARMLESS_SHARE * typical, _HARMLESS[metric]):
            chosen, errors = "int8", narrow
    return Measurement(
        metric, rounded_figure(max(errors) if pooler else math.fsum(errors) / len(errors)), chosen
    )


def typical_error(errors: list[float]) -> float:
    """A mean that a few large errors sway little."""
    return rounded_figure((math.fsum(map(math.sqrt, errors)) / len(errors)) ** 2)


def rounded_figure(figure: float) -> float:
    """To three digits, since exp and log may differ in their last bit from one machine to the next."""
    return float(f"{figure:.3g}")


def kl_divergence(exact: NDArray[np.floating], found: NDArray[np.floating]) -> float:
    """From the distribution with the logits `exact`, whose peak must be 0, to that with `found`."""
    first, second = exact.astype(np.float64), found.astype(np.float64) - found.max()
    weights = np.exp(first)
    total = weights.sum()
    return max(0.0, float((weights * (first - second)).sum() / total + np.log(np.exp(second).sum() / total)))


def _vector_error(metric: _Metric, exact: NDArray[np.float32], found: NDArray[np.float32]) -> float:
    first, second = exact.astype(np.float64), found.astype(np.float64)
    if metric == "score":
        return float(np.abs(first - second).max())
    lengths = math.sqrt((first * first).sum() * (second * second).sum())
    return max(0.0, 1 - float((first * second).sum()) / lengths) if lengths else 0.0
