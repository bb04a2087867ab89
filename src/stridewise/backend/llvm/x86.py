"""Ops that only some x86 processors have. They are emitted only if the target says so."""

from __future__ import annotations

from stridewise.backend.llvm.writer import Emission, Function, lane_mask, lanes_type, type_of
from stridewise.ir import F32, Op, OpKind, TileType, ops


def _permute(f: Function, op: Op) -> str:
    """AVX-512 chooses from two vectors at once. AVX2 permutes each, and blends the results."""
    (table, at), tile = op.operands, op.result.tile
    type, lanes = type_of(at.type), tile.size
    wide = type_of(TileType(table.shape, at.dtype))
    bits = f.let(f"bitcast {f.typed(table)} to {wide}")
    low, high = (
        f.let(f"shufflevector {wide} {bits}, {wide} poison, {lane_mask(half)}")
        for half in (range(lanes), range(lanes, 2 * lanes))
    )
    if tile.nbytes == ops.CACHE_LINE:
        name = f"llvm.x86.avx512.vpermi2var.{'d' if tile.dtype.itemsize == 4 else 'q'}.512"
        picked = f.call(type, name, f"{type} {low}", f.typed(at), f"{type} {high}")
    else:
        name = "llvm.x86.avx2.permd"
        low, high = (f.call(type, name, f"{type} {x}", f.typed(at)) for x in (low, high))
        half = f.let(f"and {f.typed(at)}, splat (i32 {lanes})")
        is_low = f.let(f"icmp eq {type} {half}, zeroinitializer")
        picked = f.let(f"select {lanes_type('i1', tile)} {is_low}, {type} {low}, {type} {high}")
    return f.let(f"bitcast {type} {picked} to {type_of(tile)}")


def _scale(f: Function, op: Op) -> str:
    tile, rounding = op.result.tile, "i32 4"  # This is the thread's current rounding mode.
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if tile.dtype == F32 else 'pd'}.512"
    every_lane = f"{type_of(tile)} poison", f"i{tile.size} -1"
    return f.call(type_of(tile), name, *map(f.typed, op.operands), *every_lane, rounding)


EMISSIONS: dict[OpKind, Emission] = {ops.permute: _permute, ops.scale: _scale}
