"""Rounding modes: as hints to arithmetic, which rounds to nearest, and as orders to casts."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from stridewise.frontend.tile import dtypes
from stridewise.frontend.tile.conversions import apply, bits_of, convert, like, to_tfloat32
from stridewise.frontend.tile.declarations import RoundingMode
from stridewise.frontend.tile.dtypes import DType
from stridewise.frontend.tile.errors import TileTypeError, TileUnsupportedFeatureError
from stridewise.frontend.tile.values import Tile, expect
from stridewise.ir import ops

_DIRECTED = (RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP)
EXACT = (RoundingMode.RN, *_DIRECTED)
INEXACT = (RoundingMode.FULL, RoundingMode.APPROX)


def check_hints(
    dtype: DType, flush_to_zero: Any, mode: Any = None, allowed: Collection[RoundingMode] = EXACT
) -> None:
    """Refuse what a GPU would. Results are rounded to nearest, and subnormal ones are kept."""
    if mode is not None:
        if (mode := expect(mode, RoundingMode, "rounding_mode")) not in allowed:
            raise TileTypeError(f"Rounding mode {mode.value} is not supported by this function")
        if not dtype.is_float or (mode in INEXACT and dtype is not dtypes.float32):
            wanted = "float32" if mode in INEXACT else "floats"
            raise TileTypeError(f"Rounding mode {mode.value} is for {wanted}, not for {dtype}")
        if mode in _DIRECTED:
            raise TileUnsupportedFeatureError(f"{mode} is supported only by astype()")
    if expect(flush_to_zero, bool, "flush_to_zero") and dtype is not dtypes.float32:
        raise TileTypeError(f"flush_to_zero is for float32, not for {dtype}")


def _modes_of_cast(source: DType, target: DType) -> list[RoundingMode]:
    modes = [RoundingMode.RN]
    if target not in dtypes.FLOAT8:
        modes += [RoundingMode.RZ]
    if target in (dtypes.float32, dtypes.float64):
        modes += [RoundingMode.RM, RoundingMode.RP]
    if target.bitwidth >= max(32, source.bitwidth):
        modes += [RoundingMode.RA]
    return modes


def cast(tile: Tile, dtype: DType, mode: Any) -> Tile:
    """From one float to another."""
    mode = expect(mode, RoundingMode, "rounding_mode")
    if not (tile.dtype.is_float and dtype.is_float):
        raise TileTypeError(f"A rounding_mode is for casts between floats: {tile.dtype} to {dtype}")
    if tile.dtype is not dtype and mode not in _modes_of_cast(tile.dtype, dtype):
        raise TileTypeError(f"{mode} is not supported for a cast from {tile.dtype} to {dtype}")
    if tile.dtype is dtype or mode is RoundingMode.RN:
        return convert(tile, dtype)
    if dtype is dtypes.tfloat32:
        return to_tfloat32(cast(tile, dtypes.float32, mode), mode)
    # The nearest value is right, or else it is next to the right one.
    wide = dtypes.float64 if tile.dtype is dtypes.float64 else dtypes.float32
    nearest = convert(tile, dtype)
    exact, rounded = convert(tile, wide), convert(nearest, wide)
    outside = abs(rounded) > abs(exact)
    wrong = {RoundingMode.RM: rounded > exact, RoundingMode.RP: rounded < exact}.get(mode, outside)
    bits = bits_of(nearest)
    step = apply(ops.select, outside, like(-1, bits), like(1, bits))
    neighbour = apply(ops.bitcast, apply(ops.add, bits, step), dtype=dtype.storage)
    return apply(ops.select, wrong, neighbour, nearest)
