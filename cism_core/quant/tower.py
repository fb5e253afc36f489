"""Packs a tower. Nothing is known of its inputs, so they are rotated and not balanced."""

from cism_core.models.tensors import Tensors
from cism_core.models.tower import Tower
from cism_core.quant.plan import Placement, plan_packing
from cism_core.quant.weights import Weights


def plan_tower(tower: Tower, precision: str) -> list[Placement]:
    """A tower reads hundreds of rows at once, so fewer than 8 bits would only add error."""
    return plan_packing(tower, "fp32" if precision == "fp32" else "int8")


def pack_tower(tower: Tower, tensors: Tensors, precision: str, kernel: str, threads: int) -> Weights:
    """The weights, whose bytes do not depend on the kernel or the threads."""
    weights = Weights(plan_tower(tower, precision))
    weights.set_transforms({})
    weights.fill(tensors, kernel, threads, lambda done: None)
    weights.seal(threads)
    return weights
