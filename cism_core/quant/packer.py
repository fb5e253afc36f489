"""Packs a checkpoint: balances its inputs, chooses its formats, rounds its weights, and measures the cost."""

from functools import partial
from typing import NamedTuple

from cism_core.api.options import NARROW_PRECISIONS, Precision, Progress
from cism_core.native.packed import Transform
from cism_core.quant.feedback import Covariances, feed_back_errors, input_batches
from cism_core.quant.fragile import find_fragile
from cism_core.quant.harm import measure_harms
from cism_core.quant.measuring import measure
from cism_core.quant.passes import CALIBRATION_KV, Packing, Report, part_of
from cism_core.quant.plan import Harms, Placement, plan_packing, plan_writer
from cism_core.quant.reference import run_reference
from cism_core.quant.samples import Sample, samples_of
from cism_core.quant.weights import Weights
from cism_core.quant.writing import write_texts
from cism_core.sources.checkpoint import Checkpoint


class _Calibration(NamedTuple):
    texts: list[Sample]
    covariances: Covariances  # of the last batch of inputs
    harms: Harms


def pack_model(
    checkpoint: Checkpoint,
    precision: Precision,
    quantise_activations: bool,
    kernel: str,
    threads: int,
    progress: Progress,
) -> Weights:
    """The weights, whose bytes do not depend on the kernel or the threads.

    `quantise_activations` is the model's default, which its measurement is taken with.
    """
    packing, architecture = Packing(checkpoint, kernel, threads), checkpoint.architecture
    # The sample texts say nothing of a model that needs sound, so that is only rotated, as a tower is.
    if precision == "fp32" or checkpoint.random_weights or architecture.memory_length:
        weights = _filled(packing, plan_packing(architecture, precision), {}, partial(progress, "packing"))
    else:
        weights = _pack_measured(packing, precision, quantise_activations, progress)
    weights.seal(threads)
    progress("packing", 1.0)
    return weights


def _pack_measured(
    packing: Packing, precision: Precision, quantise_activations: bool, progress: Progress
) -> Weights:
    checkpoint, is_narrow = packing.checkpoint, precision in NARROW_PRECISIONS
    # Each step's rough share of its stage's time.
    balancing, calibrating = part_of(partial(progress, "calibrating"), [1, 8 * is_narrow])
    filling, feeding_back, measuring = part_of(partial(progress, "packing"), [2, 25 * is_narrow, 1])

    to_balance, to_measure = samples_of(checkpoint)
    reference = run_reference(checkpoint, to_balance, to_measure, packing.kernel, packing.threads, balancing)
    apart = {name: len(transform.channels) for name, transform in reference.transforms.items()}
    calibration = _calibrate(packing, reference.transforms, apart, calibrating) if is_narrow else None
    harms = calibration.harms if calibration else None
    plan = plan_packing(checkpoint.architecture, precision, apart, harms, rounded=checkpoint.rounded)
    weights = _filled(packing, plan, reference.transforms, filling)
    if calibration:
        feed_back_errors(packing, weights, calibration.texts, calibration.covariances, feeding_back)
    elif not checkpoint.pooler and (fragile := find_fragile(packing, weights, to_measure, reference.outputs)):
        del weights  # before the next take their memory
        plan = [Placement(place.source, "fp32") if place.name in fragile else place for place in plan]
        weights = _filled(packing, plan, reference.transforms, lambda _: filling(1))
    weights.measurement = measure(
        packing, weights, to_measure, reference.outputs, quantise_activations, measuring
    )
    return weights


def _calibrate(
    packing: Packing, transforms: dict[str, Transform], apart: dict[str, int], report: Report
) -> _Calibration:
    """What a quickly rounded copy of the model shows. It is freed before the packed weights take memory."""
    architecture = packing.checkpoint.architecture
    filling, writing, probing = part_of(report, [1, 14, 9])
    writer = _filled(packing, plan_writer(architecture, apart), transforms, filling)
    covariances = Covariances(packing, writer.copy_transforms(), input_batches(architecture)[-1])
    transformer = packing.transformer(writer.tensors, CALIBRATION_KV)
    texts = write_texts(packing, transformer, covariances.watch(transformer), writing)
    del transformer  # and its KV cache
    return _Calibration(texts, covariances, measure_harms(packing, writer, texts, probing))


def _filled(
    packing: Packing, plan: list[Placement], transforms: dict[str, Transform], report: Report
) -> Weights:
    weights = Weights(plan)
    weights.set_transforms(transforms)
    weights.fill(packing.checkpoint.tensors, packing.kernel, packing.threads, report)
    return weights
