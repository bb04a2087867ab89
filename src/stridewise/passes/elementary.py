"""Elementary functions as arithmetic on whole vectors, within a few units in the last place.

Each reduces its argument to a short interval and sums a Taylor series there. What is rare, or
would need more than 64-bit floats, goes to the C library.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from stridewise.ir import (
    F32,
    F64,
    I32,
    INTEGERS,
    SIGNED,
    Block,
    Builder,
    Op,
    OpKind,
    Rules,
    Value,
    ops,
    signed,
)
from stridewise.passes.formula import Formula

ELEMENTARY = Rules()
BY_LIBRARY = Rules()  # a GPU's library is written for its special units, and goes first there


@BY_LIBRARY.on(
    *(ops.exponential, ops.exponential_minus_one, ops.exp2, ops.log, ops.log_plus_one, ops.log2),
    *(ops.sine, ops.cosine, ops.tan, ops.atan2, ops.tanh),
    *(ops.power, ops.rsqrt, ops.cbrt, ops.remainder),
)
def call_library(b: Builder, op: Op) -> Value | None:
    return b(ops.library, *op.operands, op=op.kind.name) if op.result.dtype in (F32, F64) else None


# Constants in parts short enough that their products with the multiples in use are exact.
LN2 = {
    F32: (0.693359375, -2.1219444005469057e-4),
    F64: (0.6931471803691238, 1.9082149292705877e-10),
}
HALF_PI = {
    F32: (1.5707963267341256, 6.077100506506192e-11),
    F64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21),
}
LARGEST_ANGLE = 2.0**20


def expansion(kind: OpKind) -> Callable[[Callable[..., Formula]], Callable[..., Formula]]:
    def register(formula: Callable[..., Formula]) -> Callable[..., Formula]:
        @ELEMENTARY.on(kind)
        def expand(b: Builder, op: Op) -> Value:
            return formula(*(Formula(b, operand) for operand in op.operands)).value

        return formula

    return register


def _terms(x: Formula, single: int, double: int) -> range:
    return range(single if x.dtype == F32 else double)


def _from_library(kind: OpKind, x: Formula, *others: Formula) -> Formula:
    return Formula(
        x.builder, x.builder(ops.library, x.value, *(y.value for y in others), op=kind.name)
    )


def _is_negative(x: Formula) -> Formula:
    return x.bits_as(signed(x.dtype)) < 0


def _with_sign(size: Formula, of: Formula) -> Formula:
    return size.where(_is_negative(of), -size)


def _nearest(x: Formula, factor: float) -> tuple[Formula, Formula]:
    """x * factor, rounded, as a float and as an integer. A large addend pushes the fraction out."""
    large = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted, integer = x.fma(factor, large), signed(x.dtype)
    return shifted - large, shifted.bits_as(integer) - int(np.array(large, x.dtype).view(integer))


def _two_to(n: Formula, like: Formula) -> Formula:
    format = np.finfo(like.dtype)
    return (n + (format.maxexp - 1) << format.nmant).bits_as(like.dtype)


def _split_exponential(x: Formula, lowest: float) -> tuple[Formula, Formula]:
    """n and q with exp(x) = 2^n * (1 + q), once x is held to where the result still changes."""
    highest = np.finfo(x.dtype).maxexp * math.log(2) + 0.25
    x = x.where(x < lowest, lowest).where(x > highest, highest)
    multiple, n = _nearest(x, 1 / math.log(2))
    for part in LN2[x.dtype]:
        x = multiple.fma(-part, x)
    return n, (x * x).fma(x.polynomial([1 / math.factorial(k + 2) for k in _terms(x, 6, 12)]), x)


@expansion(ops.exponential)
def exp(x: Formula) -> Formula:
    format = np.finfo(x.dtype)
    n, q = _split_exponential(x, (format.minexp - format.nmant - 2) * math.log(2))
    return (q + 1) * _two_to(n >> 1, x) * _two_to(n - (n >> 1), x)


@expansion(ops.exp2)
def exp2(x: Formula) -> Formula:
    format = np.finfo(x.dtype)
    lowest, highest = format.minexp - format.nmant - 2, format.maxexp + 1
    x = x.where(x < lowest, lowest).where(x > highest, highest)
    multiple, n = _nearest(x, 1)
    series = [math.log(2) ** k / math.factorial(k) for k in _terms(x, 8, 14)]
    power = (x - multiple).polynomial(series[1:]).fma(x - multiple, 1)
    return power * _two_to(n >> 1, x) * _two_to(n - (n >> 1), x)


@expansion(ops.exponential_minus_one)
def expm1(x: Formula) -> Formula:
    n, q = _split_exponential(x, -40.0)
    half = _two_to(n - 1, x)
    return (half.fma(q, half - 0.5) * 2).where(abs(x) < 2.0**-60, x)


@expansion(ops.tanh)
def tanh(x: Formula) -> Formula:
    size = abs(x)
    growth = expm1(size.where(size > 20, 20) * 2)
    return _with_sign(growth / (growth + 2), x)


@expansion(ops.logistic)
def logistic(x: Formula) -> Formula:
    return 1 / (exp(-x) + 1)


@expansion(ops.rsqrt)
def rsqrt(x: Formula) -> Formula:
    return 1 / x.apply(ops.sqrt, x)


def _logarithm(x: Formula, scale: Callable[[Formula, Formula, Formula], Formula]) -> Formula:
    """log(2^n * (1 + f)) = n * log(2) + 2 * atanh(f / (2 + f)), with 1 + f between √½ and √2.

    `scale` takes n, f, and what log(1 + f) falls short of f.
    """
    integer, format = signed(x.dtype), np.finfo(x.dtype)
    subnormal, places = x < float(format.tiny), format.nmant
    bits = x.where(subnormal, x * 2.0**places).bits_as(integer)
    n = bits - int(np.array(math.sqrt(0.5), x.dtype).view(integer)) >> places
    f = (bits - (n << places)).bits_as(x.dtype) - 1
    s, half_square, multiple = f / (f + 2), f * f * 0.5, n.to(I32).to(x.dtype)
    series = (s * s).polynomial([2 / (2 * k + 3) for k in _terms(x, 4, 10)])
    shortfall = half_square - s * (s * s).fma(series, half_square)
    result = scale(multiple.where(subnormal, multiple - places), f, shortfall)
    return result.where(~(x < math.inf), x).where(x < 0, math.nan).where(x.equals(0), -math.inf)


@expansion(ops.log)
def log(x: Formula) -> Formula:
    high, low = LN2[x.dtype]
    return _logarithm(x, lambda n, f, shortfall: n.fma(high, f - n.fma(-low, shortfall)))


@expansion(ops.log2)
def log2(x: Formula) -> Formula:
    return _logarithm(x, lambda n, f, shortfall: (f - shortfall).fma(1 / math.log(2), n))


@expansion(ops.log_plus_one)
def log1p(x: Formula) -> Formula:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    total = x + 1
    rough = log(total)
    corrected = rough + (x - (total - 1)) / total
    return rough.where(abs(rough) < math.inf, corrected).where(x.equals(0), x)


def _circular(
    kind: OpKind, x: Formula, pick: Callable[[Formula, Formula, Formula], Formula]
) -> Formula:
    """`pick` takes the quadrant, and the sine and cosine of the angle within it."""
    b, angle = x.builder, x.to(F64)
    multiple, quadrant = _nearest(angle, 2 / math.pi)
    for part in HALF_PI[x.dtype]:
        angle = multiple.fma(-part, angle)
    r = angle.to(x.dtype)
    z = r * r
    sine = (r * z).fma(
        z.polynomial([-((-1) ** k) / math.factorial(2 * k + 3) for k in _terms(x, 4, 8)]), r
    )
    cosine = z.polynomial([(-1) ** k / math.factorial(2 * k) for k in _terms(x, 6, 9)])
    result, huge = (
        pick(quadrant.to(signed(x.dtype)), sine.where(x.equals(0), x), cosine),
        abs(x) > LARGEST_ANGLE,
    )
    with b.region() as slow:
        slow.results = [result.where(huge, _from_library(kind, x)).value]
    any_huge = b(ops.any_lane, huge.value) if x.value.shape else huge.value
    return Formula(b, b(ops.case, any_huge, regions=[Block(results=[result.value]), slow]))


def _sine_in(quadrant: Formula, sine: Formula, cosine: Formula) -> Formula:
    size = sine.where((quadrant & 1).differs(0), cosine)
    return size.where((quadrant & 2).differs(0), -size)


@expansion(ops.sine)
def sin(x: Formula) -> Formula:
    return _circular(ops.sine, x, _sine_in)


@expansion(ops.cosine)
def cos(x: Formula) -> Formula:
    return _circular(ops.cosine, x, lambda quadrant, s, c: _sine_in(quadrant + 1, s, c))


@expansion(ops.tan)
def tan(x: Formula) -> Formula:
    return _circular(ops.tan, x, lambda n, s, c: _sine_in(n, s, c) / _sine_in(n + 1, s, c))


@expansion(ops.atan2)
def atan2(y: Formula, x: Formula) -> Formula:
    steep = abs(y) > abs(x)
    small, large = abs(y).where(steep, abs(x)), abs(x).where(steep, abs(y))
    t = (small / large).where(small.equals(large), 1).where(large.equals(0) & small.equals(0), 0)
    upper = t > math.tan(math.pi / 8)
    t = t.where(upper, (t - 1) / (t + 1))
    angle = (t * t * t).fma(
        (t * t).polynomial([-((-1) ** k) / (2 * k + 3) for k in _terms(x, 9, 20)]), t
    )
    angle = angle.where(upper, angle + math.pi / 4)
    angle = angle.where(steep, math.pi / 2 - angle)
    return _with_sign(angle.where(_is_negative(x), math.pi - angle), y)


@expansion(ops.cbrt)
def cbrt(x: Formula) -> Formula:
    if x.dtype == F64:
        return _from_library(ops.cbrt, x)
    return _with_sign(exp(log(abs(x).to(F64)) * (1 / 3)).to(F32), x)


@expansion(ops.power)
def power(x: Formula, y: Formula) -> Formula:
    if x.dtype in INTEGERS:
        return _integer_power(x, y)
    if x.dtype == F64:
        return _from_library(ops.power, x, y)
    size = exp(log(abs(x).to(F64)) * y.to(F64)).to(F32).where(y.equals(0) | abs(x).equals(1), 1)
    whole = y.apply(ops.floor, y).equals(y)
    odd = whole & (y * 0.5).differs(y.apply(ops.floor, y * 0.5))
    return size.where(odd & _is_negative(x), -size).where(
        ~whole & (x < 0) & (x > -math.inf), math.nan
    )


def _integer_power(x: Formula, y: Formula) -> Formula:
    result, square = x * 0 + 1, x
    for bit in range(8 * x.dtype.itemsize):
        result, square = result.where((y >> bit & 1).differs(0), result * square), square * square
    return result.where((y < 0) & abs(x).differs(1), 0) if x.dtype in SIGNED else result


@expansion(ops.sign)
def sign(x: Formula) -> Formula:
    return x.where(x > 0, 1).where(x < 0, -1) if x.dtype.kind != "u" else x.where(x > 0, 1)


@expansion(ops.is_finite)
def is_finite(x: Formula) -> Formula:
    return abs(x) < math.inf
