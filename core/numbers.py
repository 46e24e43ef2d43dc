"""Numbers as classifiers and views see them.

The server groups 1, 1.0 and Decimal128("1.00") as one, and also 0.5 and Decimal128("0.50"), and
returns whichever it met first. So a number's Python type must follow from its value alone.
"""

import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from bson import Decimal128, Int64
from bson.decimal128 import create_decimal128_context

_DECIMAL128 = create_decimal128_context()
# Python refuses to print an integer of thousands of digits.
_MAX_INTEGER_DIGITS = 400


def _arithmetic(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: Real, other: object) -> Any:
        own = self.as_decimal() if isinstance(other, Decimal) else float(self)
        other = float(other) if isinstance(other, Real) else other
        result = operation(other, own) if reflected else operation(own, other)
        return Real(result) if type(result) is float else result

    return method


class Real(float):
    """A float that may have been stored as a decimal, and so also calculates with Decimals."""

    __slots__ = ()

    def as_decimal(self) -> Decimal:
        exact = Decimal(self)
        return exact if len(exact.as_tuple().digits) <= _DECIMAL128.prec else Decimal(repr(self))

    def __neg__(self) -> Real:
        return Real(-float(self))

    def __abs__(self) -> Real:
        return Real(abs(float(self)))

    __add__ = _arithmetic(operator.add)
    __sub__ = _arithmetic(operator.sub)
    __mul__ = _arithmetic(operator.mul)
    __truediv__ = _arithmetic(operator.truediv)
    __floordiv__ = _arithmetic(operator.floordiv)
    __mod__ = _arithmetic(operator.mod)
    __radd__ = _arithmetic(operator.add, reflected=True)
    __rsub__ = _arithmetic(operator.sub, reflected=True)
    __rmul__ = _arithmetic(operator.mul, reflected=True)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)
    __rfloordiv__ = _arithmetic(operator.floordiv, reflected=True)
    __rmod__ = _arithmetic(operator.mod, reflected=True)


# Python finds a NaN in a dict only by its identity.
NAN = Real("nan")


def plain_number(value: Any) -> Any:
    """An int if it is whole, else a Real if a double holds it exactly, else a Decimal."""
    if isinstance(value, float):
        if value.is_integer():
            return int(value)
        return Real(value) if value == value else NAN
    if isinstance(value, Int64):
        return int(value)
    if isinstance(value, Decimal128):
        return _plain_decimal(value.to_decimal())
    return _plain_decimal(value) if isinstance(value, Decimal) else value


def _plain_decimal(exact: Decimal) -> Decimal | Real | int:
    if not exact.is_finite():
        return NAN if exact.is_nan() else Real(exact)
    if exact == exact.to_integral_value() and (not exact or exact.adjusted() < _MAX_INTEGER_DIGITS):
        return int(exact)
    return Real(exact) if float(exact) == exact else exact.normalize(_DECIMAL128)
