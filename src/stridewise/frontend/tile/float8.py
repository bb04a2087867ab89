"""8-bit floats, which the IR holds as their bits. Finite values beyond the range saturate."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stridewise import ir
from stridewise.frontend.tile import dtypes
from stridewise.frontend.tile.dtypes import DType
from stridewise.ir import Builder, Value, ops

_NAN = 0x7F
_INFINITY = 0x7C  # of float8_e5m2; the other format has none


class _Format(NamedTuple):
    mantissa_bits: int
    bias: int
    greatest: float


_FORMATS = {dtypes.float8_e4m3fn: _Format(3, 7, 448.0), dtypes.float8_e5m2: _Format(2, 15, 57344.0)}


def literal(value: ir.NDArray, dtype: DType) -> ir.NDArray:
    if np.isfinite(value) or dtype is dtypes.float8_e4m3fn:
        value = np.clip(value, -_FORMATS[dtype].greatest, _FORMATS[dtype].greatest)
    return np.asarray(value).astype(dtypes.FLOAT8[dtype]).view(ir.U8)


def _with(b: Builder, kind: ir.OpKind, value: Value, constant: float) -> Value:
    return b(kind, value, b.like(constant, value))


def decode(b: Builder, bits: Value, dtype: DType) -> Value:
    """To f32, by way of f16, whose fields are at least as wide."""
    wide = b.convert(bits, ir.U16)
    if dtype is dtypes.float8_e5m2:
        return b.convert(b.bitcast(_with(b, ops.shift_left, wide, 8), ir.F16), ir.F32)
    magnitude = _with(b, ops.and_, wide, 0x7F)
    sign = _with(b, ops.shift_left, _with(b, ops.and_, wide, 0x80), 8)
    half = b.bitcast(b(ops.or_, sign, _with(b, ops.shift_left, magnitude, 7)), ir.F16)
    value = _with(b, ops.multiply, b.convert(half, ir.F32), 2.0 ** (15 - _FORMATS[dtype].bias))
    return b(ops.select, _with(b, ops.equal, magnitude, _NAN), b.like(np.nan, value), value)


def encode(b: Builder, value: Value, dtype: DType) -> Value:
    """From f32, to nearest with ties to even."""
    mantissa_bits, bias, greatest = _FORMATS[dtype]
    dropped, size = 23 - mantissa_bits, b(ops.abs_, value)
    clamped = _with(b, ops.minimum, size, greatest)
    bits = b.bitcast(clamped, ir.U32)

    odd = _with(b, ops.and_, _with(b, ops.shift_right_logical, bits, dropped), 1)
    rounded = _with(b, ops.add, b(ops.add, bits, odd), (1 << (dropped - 1)) - 1)
    rebiased = _with(b, ops.subtract, rounded, (127 - bias) << 23)
    normal = _with(b, ops.shift_right_logical, rebiased, dropped)

    steps = _with(b, ops.multiply, clamped, 2.0 ** (bias - 1 + mantissa_bits))
    subnormal = b.convert(b.convert(b(ops.round_nearest_even, steps), ir.I32), ir.U32)

    result = b(ops.select, _with(b, ops.less, size, 2.0 ** (1 - bias)), subnormal, normal)
    if dtype is dtypes.float8_e5m2:
        result = b(ops.select, _with(b, ops.equal, size, np.inf), b.like(_INFINITY, bits), result)
    result = b(ops.select, b(ops.not_equal, value, value), b.like(_NAN, bits), result)
    sign = _with(b, ops.and_, _with(b, ops.shift_right_logical, b.bitcast(value, ir.U32), 24), 0x80)
    return b.convert(b(ops.or_, result, sign), ir.U8)
