"""The numbers that a schema allows."""

import bisect
import math
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from cism_core.text.schemas.nodes import Conjunction, Node
from cism_core.text.schemas.probes import embedded, problem_with
from cism_core.text.schemas.rules import Scalar
from cism_core.text.schemas.spelling import numerals

_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_LARGEST_BOUND = 10**18  # llguidance counts in 64 bits
_LARGEST_EXPONENT = 307  # of a double

_TESTS: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: Fraction(str(value)) % Fraction(str(step)) == 0,
}

_Limit = tuple[Node, str, float]


def number_forms(parts: Conjunction, whole: bool) -> list[Scalar]:
    """The numbers that fit all the parts, or only the `whole` ones among them."""
    limits: list[_Limit] = []
    for node, keyword, bound in _limits(parts):
        if abs(bound) >= _LARGEST_BOUND and not node.findings.strict:
            node.relax(keyword, "is too large")
        else:
            limits.append((node, keyword, bound))
    if _is_empty(limits, whole):
        return []
    if limits and problem_with(_expression(limits, whole)):
        stated, limits = limits, []
        for limit in stated:
            if problem_with(_expression([*limits, limit], whole)):
                limit[0].relax(limit[1], "is too large or too fine, or leaves no number")
            else:
                limits.append(limit)
    if not limits:
        return [Scalar(f"/{_INTEGER if whole else _NUMBER}/")]
    forms = [Scalar(_expression(limits, whole), is_terminal=False)]
    if not whole and all(keyword != "multipleOf" for _, keyword, _ in limits):
        forms += _with_exponents(limits, 1) + _with_exponents(limits, -1)
    return forms


def number_fits(parts: Conjunction, value: float) -> bool:
    """Whether one number, from an "enum" or a "const", fits the other keywords."""
    return _within(_limits(parts), value)


def number_terminal(value: float) -> str:
    """A Lark terminal for one number."""
    if isinstance(value, int):
        return f'"{value}"'
    plain = format(Decimal(int(value) if value.is_integer() else repr(value)), "f")
    zeros = r"(?:\.0+)?" if value.is_integer() else "0*"
    return f"/{re.escape(plain)}{zeros}|{re.escape(repr(value))}/"


def _limits(parts: Conjunction) -> list[_Limit]:
    limits: list[_Limit] = []
    for node in parts:
        stated = {keyword: node.get(keyword) for keyword in _TESTS}
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(stated[exclusive], bool):  # as in draft 4
                stated[exclusive] = stated[inclusive] if stated[exclusive] else None
        own = [(node, keyword, bound) for keyword, bound in stated.items() if bound is not None]
        if _is_empty(own, whole=False) and not node.findings.strict:
            node.relax("minimum", 'is above "maximum"', "neither is enforced")
            own = [limit for limit in own if limit[1] == "multipleOf"]
        limits += own
    return limits


def _within(limits: list[_Limit], value: float) -> bool:
    return all(_TESTS[keyword](value, bound) for _, keyword, bound in limits)


def _side(limits: list[_Limit], ending: str) -> list[_Limit]:
    return [limit for limit in limits if limit[1].lower().endswith(ending)]


def _is_empty(limits: list[_Limit], whole: bool) -> bool:
    lows, highs = _side(limits, "minimum"), _side(limits, "maximum")
    if not lows or not highs:
        return False
    low, high = max(limit[2] for limit in lows), min(limit[2] for limit in highs)
    if whole:
        return not any(_within(lows + highs, math.floor(low) + step) for step in (0, 1))
    return low >= high and not _within(lows + highs, low)


def _expression(limits: list[_Limit], whole: bool) -> str:
    schemas = [{keyword: bound} for _, keyword, bound in limits]
    return embedded({"type": "integer" if whole else "number", "allOf": schemas})


def _with_exponents(limits: list[_Limit], sign: int) -> list[Scalar]:
    """Numbers such as 1e-05, which llguidance would end after the 1.

    The part before the exponent must be within the limits too. Otherwise a model that began a number
    which is too large would be made to shrink it by an exponent.
    """
    digits = [digit for digit in range(1, 10) if _within(limits, sign * digit)]
    mantissas = [
        rf"{d}(?:\.[0-9]+)?" if _within(limits, sign * (d + 1)) else rf"{d}(?:\.0+)?" for d in digits
    ]
    if not digits:
        return []

    def fits(exponent: int) -> bool:
        return _within(limits, sign * float(f"1e{exponent}")) and _within(
            limits, sign * float(f"1e{exponent + 1}")
        )

    # The limits are an interval, so if the first exponent of a run fits, those that do come first.
    exponents = []
    for prefix, run in (("-", range(-1, -_LARGEST_EXPONENT, -1)), (r"\+?", range(_LARGEST_EXPONENT))):
        if fits(run[0]):
            count = bisect.bisect(run, False, key=lambda exponent: not fits(exponent))
            low, high = abs(run[0]), abs(run[count - 1])
            widths = (numerals(low, min(high, 10**width - 1), width, 10) for width in (1, 2, 3))
            exponents.append(f"{prefix}(?:{'|'.join(widths)})")
    minus = "-" if sign < 0 else ""
    return [Scalar(f"/{minus}(?:{'|'.join(mantissas)})[eE](?:{'|'.join(exponents)})/")] if exponents else []
