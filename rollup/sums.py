"""Sums that are exact, so that whatever was added can be taken out again."""

import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from bson import Decimal128, Int64
from bson.decimal128 import create_decimal128_context

# What a row says of its integers, so that the answer can be given MongoDB's type.
ONLY_INTS, HAS_LONGS, LONGS_AS_DOUBLES = range(3)

_SCALE = 1074  # every double is a whole multiple of 2**-1074
_LARGEST_LONG = 2**63 - 1
_MAX_LONGS = 64
_DECIMAL_DIGITS = 34
_DECIMALS = create_decimal128_context()


class Sum:
    """For each kind of number: how many there are, and their total as an integer.

    The kinds are int, long, double, each non-finite value, and decimals of each exponent. A kind
    goes when its last number does, which restores the sum's type and a decimal's trailing zeros.
    """

    __slots__ = ("kinds",)

    def __init__(self, stored: list[list[Any]] | None = None) -> None:
        self.kinds: dict[str, tuple[int, int]] = {
            kind: (count, int(digits, 16) << shift) for kind, count, digits, shift in stored or ()
        }

    def __bool__(self) -> bool:
        return bool(self.kinds)

    def stored(self) -> list[list[Any]]:
        stored = []
        for kind, (count, total) in sorted(self.kinds.items()):
            shift = (total & -total).bit_length() - 1 if total else 0
            stored.append([kind, count, f"{total >> shift:x}", shift])
        return stored

    @property
    def count(self) -> int:
        return sum(count for count, _ in self.kinds.values())

    @property
    def is_possible(self) -> bool:
        return all(count > 0 for count, _ in self.kinds.values())

    def add_values(self, values: list[Any], sign: int) -> None:
        """Whatever is no number is passed over, as MongoDB does."""
        types = set(map(type, values))
        for number_type in types:
            alike: list[Any] = (
                values if len(types) == 1 else [it for it in values if type(it) is number_type]
            )
            if number_type is int or number_type is Int64:
                kind = "int" if number_type is int else "long"
                self._add(kind, sign * len(alike), sign * sum(alike))
            elif number_type is float:
                self._add_doubles(alike, sign)
            elif number_type is Decimal128:
                for value in alike:
                    self._add_decimal(value.to_decimal(), sign)

    def update(self, other: Sum) -> None:
        for kind, (count, total) in other.kinds.items():
            self._add(kind, count, total)

    def stand_ins(self) -> tuple[list[Any], int]:
        """A few numbers with the same total and widest type, and what they say of integers."""
        numbers: list[Any] = []
        integers = ONLY_INTS
        for kind, (_, total) in sorted(self.kinds.items()):
            if kind == "double":
                numbers += _doubles(total)
            elif kind == "int":
                numbers.append(total)  # it is stored as a long if it must be
            elif kind == "long" and abs(total) <= _MAX_LONGS * _LARGEST_LONG:
                numbers += _longs(total)
                integers = HAS_LONGS
            elif kind == "long":
                numbers += _doubles(total << _SCALE)
                integers = LONGS_AS_DOUBLES
            elif kind.startswith("E"):
                numbers += _decimals(total, int(kind[1:]))
            else:
                number_type, value = kind.split()
                numbers.append(float(value) if number_type == "double" else Decimal128(value))
        return numbers, integers

    def approximately(self) -> float | None:
        """None unless it is finite."""
        scaled: Fraction | int = 0
        for kind, (_, total) in self.kinds.items():
            if " " in kind:
                return None
            if kind.startswith("E"):
                scaled += (total << _SCALE) * Fraction(10) ** int(kind[1:])
            else:
                scaled += total if kind == "double" else total << _SCALE
        try:
            return float(scaled / (1 << _SCALE))
        except OverflowError:
            return None

    def _add(self, kind: str, count: int, total: int) -> None:
        had = self.kinds.pop(kind, None)
        if had:
            count, total = count + had[0], total + had[1]
        if count or total:
            self.kinds[kind] = count, total

    def _add_doubles(self, values: list[float], sign: int) -> None:
        count, total = len(values), 0
        for value in _shortened(values) if count > 4 else values:
            if math.isfinite(value):
                numerator, denominator = value.as_integer_ratio()
                total += numerator << (_SCALE + 1 - denominator.bit_length())
            else:
                count -= 1
                self._add(f"double {value}", sign, 0)
        self._add("double", sign * count, sign * total)

    def _add_decimal(self, value: Decimal, sign: int) -> None:
        exponent = value.as_tuple().exponent
        if isinstance(exponent, int):
            self._add(f"E{exponent}", sign, sign * int(_shifted(value)))
        else:
            self._add(f"decimal {'NaN' if value.is_nan() else value}", sign, 0)


def _shortened(values: list[float]) -> list[float]:
    """Usually two doubles with exactly the same total. It is much quicker than converting all."""
    parts: list[float] = []
    try:
        while rest := math.fsum([*values, *(-part for part in parts)]):
            if not math.isfinite(rest):
                return values
            parts.append(rest)
    except OverflowError, ValueError:
        return values
    return parts


def _shifted(value: Decimal) -> Decimal:
    sign, digits, _ = value.as_tuple()
    return Decimal((sign, digits, 0))


def _doubles(total: int) -> list[float]:
    parts: list[float] = []
    while total or not parts:
        try:
            part = total / (1 << _SCALE)
        except OverflowError:
            return [math.inf if total > 0 else -math.inf]
        numerator, denominator = part.as_integer_ratio()
        total -= numerator << (_SCALE + 1 - denominator.bit_length())
        parts.append(part)
    return parts


def _longs(total: int) -> list[Int64]:
    sign = -1 if total < 0 else 1
    whole, rest = divmod(abs(total), _LARGEST_LONG)
    return [Int64(sign * it) for it in (rest, *[_LARGEST_LONG] * whole)]


def _decimals(total: int, exponent: int) -> Iterator[Decimal128]:
    sign, (high, low) = "-" if total < 0 else "", divmod(abs(total), 10**_DECIMAL_DIGITS)
    yield Decimal128(f"{sign}{low}E{exponent}")
    if high:
        context = _DECIMALS.copy()
        context.clear_traps()  # too large a total becomes infinite
        yield Decimal128(context.create_decimal(f"{sign}{high}E{exponent + _DECIMAL_DIGITS}"))
