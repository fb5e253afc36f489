"""The `calc` server tool: exact arithmetic, bounded in size and so in time."""

import math
import operator
import re
from collections.abc import Callable
from decimal import Context
from fractions import Fraction

MAX_LENGTH = 500  # characters, which also bounds the count of operations
MAX_DEPTH = 50
MAX_DIGITS = 1000

_LARGEST = 10**MAX_DIGITS
_TOKEN = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?|\*\*|//|\S")


class CalcError(Exception):
    """The expression has no exact value within the bounds."""


def calculate(expression: str) -> str:
    """The value as an integer, a decimal or a fraction; or a line that starts with `error:`."""
    try:
        if len(expression) > MAX_LENGTH:
            raise CalcError(f"the expression is longer than {MAX_LENGTH} characters")
        return _format(_Parser(expression).parse())
    except ZeroDivisionError:
        return "error: division by zero"
    except CalcError as error:
        return f"error: {error}"


def _bounded(value: Fraction | int) -> Fraction:
    if max(abs(value.numerator), value.denominator) >= _LARGEST:
        raise CalcError(f"a number has more than {MAX_DIGITS} digits")
    return Fraction(value)


def _root(number: int, degree: int) -> int:
    low, high = 0, 1 << (number.bit_length() // degree + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if middle**degree <= number else (low, middle)
    if low**degree != number:
        raise CalcError("the power has no exact value")
    return low


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if (degree := exponent.denominator) > 1:
        if base < 0 or degree > MAX_DIGITS:
            raise CalcError("the power has no exact value")
        base = Fraction(_root(base.numerator, degree), _root(base.denominator, degree))
    digits = math.log10(max(abs(base.numerator), base.denominator))
    if digits and abs(exponent.numerator) > MAX_DIGITS / digits:
        raise CalcError(f"a number has more than {MAX_DIGITS} digits")
    return base**exponent.numerator


# Each operator's precedence, the least precedence in its right operand, and its function. As in Python,
# a sign binds at 3: more tightly than a product, and less than a power.
_SIGN = 3
_OPERATORS: dict[str, tuple[int, int, Callable[[Fraction, Fraction], Fraction | int]]] = {
    "+": (1, 2, operator.add),
    "-": (1, 2, operator.sub),
    "*": (2, 3, operator.mul),
    "/": (2, 3, operator.truediv),
    "//": (2, 3, operator.floordiv),
    "%": (2, 3, operator.mod),
    "**": (4, 3, _power),
}


class _Parser:
    def __init__(self, expression: str) -> None:
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(expression))]  # the next is last

    def parse(self) -> Fraction:
        value = self._expression(0, 0)
        self._expect("")
        return value

    def _expression(self, least: int, depth: int) -> Fraction:
        if depth > MAX_DEPTH:
            raise CalcError(f"the expression is nested more than {MAX_DEPTH} deep")
        value = self._operand(depth + 1)
        while self._tokens[-1] in _OPERATORS and _OPERATORS[self._tokens[-1]][0] >= least:
            _, right, apply = _OPERATORS[self._tokens.pop()]
            value = _bounded(apply(value, self._expression(right, depth + 1)))
        return value

    def _operand(self, depth: int) -> Fraction:
        token = self._tokens.pop()
        if token in ("+", "-"):
            return self._expression(_SIGN, depth) * (1 if token == "+" else -1)
        if token == "(":
            value = self._expression(0, depth)
            self._expect(")")
            return value
        if not re.match(r"\.?[0-9]", token):
            raise _unexpected(token)
        return _bounded(Fraction(token))

    def _expect(self, wanted: str) -> None:
        if (token := self._tokens.pop()) != wanted:
            raise _unexpected(token)


def _unexpected(token: str) -> CalcError:
    found = repr(token) if token else "end"
    return CalcError(f"unexpected {found}; use only numbers, + - * / // % ** and parentheses")


def _format(value: Fraction) -> str:
    if value.denominator == 1:
        return str(value)
    decimal = Context(prec=MAX_DIGITS).divide(value.numerator, value.denominator)
    if decimal == value:
        return f"{decimal:f}"
    return f"{value} (about {Context(prec=15).plus(decimal)})"
