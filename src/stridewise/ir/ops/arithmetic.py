"""Elementwise ops. Where StableHLO leaves a result open, the meaning is XLA's."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from stridewise.ir.core import OpKind, require
from stridewise.ir.types import (
    BF16,
    BOOL,
    COMPLEX,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    SUPPORTED,
    DType,
    NDArray,
    TileType,
    is_integral,
    limits,
    part_type,
    signed,
    unsigned,
)

REALS = frozenset((*INTEGERS, *FLOATS))
NUMBERS = REALS.union(COMPLEX)
INEXACT = frozenset((*FLOATS, *COMPLEX))
BITS = frozenset((BOOL, *INTEGERS))


def elementwise(
    name: str,
    meaning: Callable[..., Any],
    arity: int,
    dtypes: Collection[DType] = SUPPORTED,
    result: Callable[[DType], DType] | None = None,
) -> OpKind:
    def infer(first: TileType, *others: TileType) -> TileType:
        if others != (first,) * (arity - 1) or first.dtype not in dtypes:
            require(False, f"{name} cannot take {', '.join(map(str, (first, *others)))}")
        return first if result is None else TileType(first.shape, result(first.dtype))

    return OpKind(name, infer, meaning, elementwise=True)


def _truth(_: DType) -> DType:
    return BOOL


def _remainder(a: NDArray, b: NDArray) -> Any:
    if not is_integral(a.dtype):
        return np.fmod(a, b)
    return np.where(b == 0, a, np.fmod(a, np.where(b == 0, 1, b).astype(b.dtype)))


def _divide(a: NDArray, b: NDArray) -> Any:
    if not is_integral(a.dtype):
        return a / b
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


def _power(a: NDArray, b: NDArray) -> Any:
    if not is_integral(a.dtype):
        return np.power(a, b)
    wrapped = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (np.abs(a) != 1), np.zeros_like(a), wrapped)


def _extreme(pick: Callable[..., Any], negative_wins: bool) -> Callable[..., Any]:
    def meaning(a: NDArray, b: NDArray) -> Any:
        return np.where(a == b, np.where(np.signbit(a.real) == negative_wins, a, b), pick(a, b))

    return meaning


def _shift(shift: Callable[..., Any], view: Callable[[DType], DType]) -> Callable[..., Any]:
    def meaning(a: NDArray, b: NDArray) -> Any:
        width, amount = 8 * a.dtype.itemsize, b.view(unsigned(b.dtype))
        moved = shift(a.view(view(a.dtype)), np.minimum(amount, width - 1).view(view(a.dtype)))
        return np.where(amount < width, moved, shift(moved, 1)).astype(a.dtype)

    return meaning


def _count_leading_zeros(a: NDArray) -> Any:
    bits, width = a.view(unsigned(a.dtype)), 8 * a.dtype.itemsize
    return sum((bits >> k == 0).astype(a.dtype) for k in range(width))


def _fused(a: NDArray, b: NDArray, c: NDArray) -> Any:
    """a * b + c. A double holds the exact product of narrower floats; doubles need C's `fma`."""
    if a.dtype != np.float64:
        return a.astype(np.float64) * b + c
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    fma = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", library))
    return np.vectorize(fma, otypes=[np.float64])(a, b, c)


def _round_away(a: NDArray) -> Any:
    whole = np.trunc(a)
    return np.where(np.abs(a - whole) >= 0.5, whole + np.sign(a), whole)


def _convert(a: NDArray, dtype: DType) -> Any:
    """Floats become integers by truncating and saturating, and NaN becomes 0.

    A complex number becomes any other type by way of its real part.
    """
    a = a if dtype in COMPLEX else a.real
    if is_integral(a.dtype) and dtype == BF16:  # As XLA does, round to f32 first.
        a = a.astype(np.float32)
    if is_integral(a.dtype) or dtype not in INTEGERS:
        return a.astype(dtype)
    (lo, hi), wide = limits(dtype), np.nan_to_num(a.astype(np.float64))
    fitting = np.where((lo < wide) & (wide < float(hi)), wide, 0).astype(dtype)
    return np.where(
        wide <= lo, dtype.type(lo), np.where(wide >= float(hi), dtype.type(hi), fitting)
    )


def _complex(real: NDArray, imaginary: NDArray) -> Any:
    result = real.astype(_complex_type(real.dtype))
    result.imag = imaginary
    return result


def _complex_type(part: DType) -> DType:
    return COMPLEX[part == F64]


def _atan2(y: NDArray, x: NDArray) -> Any:
    if x.dtype not in COMPLEX:
        return np.arctan2(y, x)
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))


def _special(name: str, a: NDArray) -> Any:
    import scipy.special  # slow to load, and seldom needed

    return getattr(scipy.special, name)(a.astype(F64))


def _lgamma(a: NDArray) -> Any:
    return np.where(np.isinf(a), np.inf, _special("gammaln", a))  # SciPy keeps the sign of -inf.


def _infer_select(condition: TileType, a: TileType, b: TileType) -> TileType:
    require(a == b and condition == (a.shape, BOOL), "select takes a mask and two tiles alike")
    return a


def _infer_bitcast(a: TileType, dtype: DType) -> TileType:
    require(a.dtype.itemsize == dtype.itemsize, "bitcast keeps the width")
    return TileType(a.shape, dtype)


add = elementwise("add", np.add, 2, NUMBERS)
subtract = elementwise("subtract", np.subtract, 2, NUMBERS)
multiply = elementwise("multiply", np.multiply, 2, NUMBERS)
divide = elementwise("divide", _divide, 2, NUMBERS)
remainder = elementwise("remainder", _remainder, 2, REALS)
power = elementwise("power", _power, 2, NUMBERS)
maximum = elementwise("maximum", _extreme(np.maximum, False), 2, NUMBERS)
minimum = elementwise("minimum", _extreme(np.minimum, True), 2, NUMBERS)
negate = elementwise("negate", np.negative, 1, NUMBERS)
abs_ = elementwise("abs", np.abs, 1, NUMBERS, part_type)
sign = elementwise("sign", lambda a: np.where(a == 0, a, np.sign(a)), 1, NUMBERS)

and_ = elementwise("and", np.bitwise_and, 2, BITS)
or_ = elementwise("or", np.bitwise_or, 2, BITS)
xor = elementwise("xor", np.bitwise_xor, 2, BITS)
not_ = elementwise("not", np.invert, 1, BITS)
shift_left = elementwise("shift_left", _shift(np.left_shift, unsigned), 2, INTEGERS)
shift_right_logical = elementwise(
    "shift_right_logical", _shift(np.right_shift, unsigned), 2, INTEGERS
)
shift_right_arithmetic = elementwise(
    "shift_right_arithmetic", _shift(np.right_shift, signed), 2, INTEGERS
)
popcnt = elementwise("popcnt", lambda a: np.bitwise_count(a.view(unsigned(a.dtype))), 1, INTEGERS)
count_leading_zeros = elementwise("count_leading_zeros", _count_leading_zeros, 1, INTEGERS)

equal = elementwise("equal", np.equal, 2, result=_truth)
not_equal = elementwise("not_equal", np.not_equal, 2, result=_truth)
less = elementwise("less", np.less, 2, result=_truth)
less_equal = elementwise("less_equal", np.less_equal, 2, result=_truth)
is_finite = elementwise("is_finite", np.isfinite, 1, FLOATS, _truth)

floor = elementwise("floor", np.floor, 1, FLOATS)
ceil = elementwise("ceil", np.ceil, 1, FLOATS)
round_nearest_even = elementwise("round_nearest_even", np.rint, 1, FLOATS)
round_nearest_afz = elementwise("round_nearest_afz", _round_away, 1, FLOATS)
sqrt = elementwise("sqrt", np.sqrt, 1, INEXACT)
rsqrt = elementwise("rsqrt", lambda a: 1 / np.sqrt(a), 1, INEXACT)
cbrt = elementwise("cbrt", np.cbrt, 1, FLOATS)
exponential = elementwise("exponential", np.exp, 1, INEXACT)
exponential_minus_one = elementwise("exponential_minus_one", np.expm1, 1, INEXACT)
exp2 = elementwise("exp2", np.exp2, 1, FLOATS)
log2 = elementwise("log2", np.log2, 1, FLOATS)
log = elementwise("log", np.log, 1, INEXACT)
log_plus_one = elementwise("log_plus_one", np.log1p, 1, INEXACT)
logistic = elementwise("logistic", lambda a: 1 / (1 + np.exp(-a)), 1, INEXACT)
tanh = elementwise("tanh", np.tanh, 1, INEXACT)
sine = elementwise("sine", np.sin, 1, INEXACT)
cosine = elementwise("cosine", np.cos, 1, INEXACT)
tan = elementwise("tan", np.tan, 1, INEXACT)
atan2 = elementwise("atan2", _atan2, 2, INEXACT)
lgamma = elementwise("lgamma", _lgamma, 1, FLOATS)
digamma = elementwise("digamma", lambda a: _special("digamma", a), 1, FLOATS)

complex_ = elementwise("complex", _complex, 2, (F32, F64), _complex_type)
real = elementwise("real", np.real, 1, INEXACT, part_type)
imag = elementwise("imag", np.imag, 1, INEXACT, part_type)

# Our code only approximates these, so its last bit may differ from that of their meanings.
APPROXIMATED = (
    *(exponential, exponential_minus_one, exp2, log2, log, log_plus_one, logistic, tanh),
    *(sine, cosine, tan, atan2, power, cbrt),
)

# These round once if the machine has fused multiply-adds. We form them before scheduling, and LLVM
# forms none, so no schedule changes a result's bits.
multiply_add = elementwise("multiply_add", _fused, 3, FLOATS)
multiply_subtract = elementwise("multiply_subtract", lambda a, b, c: _fused(a, b, -c), 3, FLOATS)
subtract_product = elementwise("subtract_product", lambda a, b, c: _fused(-a, b, c), 3, FLOATS)
CONTRACTIONS = (multiply_add, multiply_subtract, subtract_product)

select = OpKind("select", _infer_select, np.where, elementwise=True)
convert = OpKind("convert", lambda a, dtype: TileType(a.shape, dtype), _convert, elementwise=True)
bitcast = OpKind("bitcast", _infer_bitcast, lambda a, dtype: a.view(dtype), elementwise=True)
