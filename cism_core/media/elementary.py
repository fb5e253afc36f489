"""The logarithm and the exponential, from IEEE's basic operations. numpy's own differ from CPU to CPU."""

import math

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

_LN2 = 0.6931471805599453


def log(values: Doubles) -> Doubles:
    """Of positive numbers, to about 1e-9."""
    fraction, exponent = np.frexp(values)
    ratio = (fraction - 1) / (fraction + 1)  # the logarithm is twice the inverse tanh of this
    square, series = ratio * ratio, np.zeros_like(ratio)
    for power in range(15, 0, -2):
        series *= square
        series += 2 / power
    return np.asarray(series * ratio + exponent * _LN2)


def exp(values: Doubles) -> Doubles:
    """To about 1e-7 of the result."""
    exponent = np.rint(np.maximum(values, -700) / _LN2)
    rest, series = np.maximum(values, -700) - exponent * _LN2, np.zeros_like(values)
    for power in range(6, -1, -1):
        series *= rest
        series += 1 / math.factorial(power)
    return np.asarray(np.ldexp(series, exponent.astype(np.int32)))
