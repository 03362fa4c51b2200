"""The mathematics in which activations.py is written, for each language of kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from faltung.runtime.cpu.simd import Mask, Vector

_EXP_SERIES = [1 / math.factorial(power) for power in range(8)]
# Minimax: within 1e-7 up to ±ln(2)/2.
_EXP_FIT = (1.0, 0.99999971, 0.4999915, 0.16667636, 0.041897929, 0.0082903145)
_UNDERFLOW, _OVERFLOW = -88.0, 89.0  # for which 2^n has the bits of 0 and of infinity
_SHIFTER = 1.5 * 2**23 + 127  # A sum with it is rounded, and has a biased exponent in its low bits.
# Abramowitz and Stegun, 7.1.26: erf within 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


class _Language:
    """From `where` and `exp`: functions that keep their digits near 0."""

    where: Callable[..., Any]
    exp: Callable[..., Any]

    def expm1(self, x: Any) -> Any:
        return self.where(x * x < 0.125, x * _polynomial(_EXP_SERIES[1:], x), self.exp(x) - 1.0)

    def tanh(self, x: Any) -> Any:
        rise = self.expm1(2.0 * self.where(x > 10.0, 10.0, x))
        return rise / (rise + 2.0)


class _Vectors(_Language):
    """For traced CPU kernels."""

    def where(self, condition: Mask, if_true: Any, if_false: Any) -> Vector:
        return condition.choose(Vector.lift(if_true), Vector.lift(if_false))

    def exp(self, x: Vector) -> Vector:
        """e^x is 2^n e^r, for a whole n and an r so small that a short polynomial will do."""
        x = Vector.full(_OVERFLOW).minimum(Vector.full(_UNDERFLOW).maximum(x))  # NaN stays.
        shifted = Vector.full(_SHIFTER).plus(1 / math.log(2), x)
        rest = x.plus(-math.log(2), shifted - _SHIFTER)
        return _polynomial(_EXP_FIT, rest) * shifted.low_bits_as_exponent()

    def erf(self, x: Vector) -> Vector:
        tail = _polynomial(_ERF_SERIES, 1.0 / (1.0 + _ERF_SCALE * abs(x))) * self.exp(-x * x)
        return self.where(x < 0.0, tail - 1.0, 1.0 - tail)


class _Source(_Language):
    """For kernels that are compiled from text. Compilers find the terms that it repeats."""

    def __init__(self, number: str, **patterns: str) -> None:
        self._number, self._patterns = number, patterns
        self.where, self.exp, self.erf = (
            functools.partial(self.write, name) for name in ("where", "exp", "erf")
        )

    def write(self, name: str, *terms: Any) -> "_Term":
        texts = [t.text if isinstance(t, _Term) else self._number.format(float(t)) for t in terms]
        return _Term(self, self._patterns.get(name, f"({{}} {name} {{}})").format(*texts))

    def of_x(self, formula: Callable[[Any, Any], Any]) -> str:
        """The text of an activation's `value` or `slope`, as an expression in x."""
        return self.write("same", formula(self, _Term(self, "x"))).text


def _operator(sign: str, is_reflected: bool = False) -> Callable[["_Term", Any], "_Term"]:
    return lambda a, b: a.language.write(sign, *((b, a) if is_reflected else (a, b)))


class _Term:
    def __init__(self, language: _Source, text: str) -> None:
        self.language, self.text = language, text

    __add__, __sub__, __mul__, __truediv__, __lt__, __gt__ = map(_operator, "+-*/<>")
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(sign, True) for sign in "+-*/")

    def __neg__(self) -> "_Term":
        return self.language.write("*", -1.0, self)


def _polynomial(coefficients: Sequence[float], x: Any) -> Any:
    return functools.reduce(lambda value, c: _multiply_add(value, x, c), reversed(coefficients))


def _multiply_add(left: Any, right: Any, addend: float) -> Any:
    is_vector = isinstance(right, Vector)
    return Vector.full(addend).plus(left, right) if is_vector else left * right + addend


CPU = _Vectors()
_PLAIN = {"same": "{}", "/": "__fdividef({}, {})"}
CUDA = _Source("{!r}f", where="({} ? {} : {})", exp="expf({})", erf="erff({})", **_PLAIN)
# For values that are rounded to TF32 or to 16 bits next.
_QUICK = {"same": "{}", "/": "quick_quotient({}, {})", "exp": "quick_exp({})"}
QUICK_CUDA = _Source("{!r}f", where="({} ? {} : {})", erf="erff({})", **_QUICK)
TRITON = _Source(
    "{!r}", same="{}", where="tl.where({}, {}, {})", exp="tl.exp({})", erf="tl.erf({})"
)
