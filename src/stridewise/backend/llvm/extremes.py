"""The minimum and maximum of floats, where no one instruction gives them.

x86 has only `a if a < b else b`, which gives `b` for a NaN and for two zeros. LLVM mends that with
two tests and three blends, each waiting for the last. It is quicker to take the instruction both
ways round. The two results differ only in those cases, in which they are the two operands:

1. Of two zeros, the minimum has the or of their bits, and the maximum has the and.
2. If either is a NaN, their sum passes it on with its sign, which `top_k` and `signbit` can see.
"""

from __future__ import annotations

from stridewise.backend.llvm import arithmetic
from stridewise.backend.llvm.writer import Emission, Function, lanes_type, type_of
from stridewise.ir import FLOATS, Op, OpKind, TileType, constant_of, ops, signed


def _extreme(f: Function, op: Op) -> str | list[str] | None:
    # LLVM has short code of its own for a constant operand.
    if op.result.dtype not in FLOATS or any(constant_of(x) is not None for x in op.operands):
        return arithmetic.EMISSIONS[op.kind](f, op)
    return _both_ways(f, op)


def _both_ways(f: Function, op: Op) -> str:
    tile, is_least = op.result.tile, op.kind is ops.minimum
    bits = TileType(tile.shape, signed(tile.dtype))
    floats, integers, picks = type_of(tile), type_of(bits), []
    for a, b in op.operands, op.operands[::-1]:
        test = f.let(f"fcmp {'olt' if is_least else 'ogt'} {f.typed(a)}, {f.names[b]}")
        pick = f.let(f"select {lanes_type('i1', tile)} {test}, {f.typed(a)}, {f.typed(b)}")
        picks.append(f.let(f"bitcast {floats} {pick} to {integers}"))
    both = f.let(f"{'or' if is_least else 'and'} {integers} {', '.join(picks)}")
    # The fence keeps LLVM from folding a later select into these bits; see `arithmetic.py`.
    ordered = f.let(f"bitcast {integers} {both} to {floats}")
    ordered = f.call(floats, "llvm.arithmetic.fence", f"{floats} {ordered}")
    pair = f"{f.typed(op.operands[0])}, {f.names[op.operands[1]]}"
    has_nan, total = f.let(f"fcmp uno {pair}"), f.let(f"fadd {pair}")
    return f.let(f"select {lanes_type('i1', tile)} {has_nan}, {floats} {total}, {floats} {ordered}")


EMISSIONS: dict[OpKind, Emission] = dict.fromkeys((ops.minimum, ops.maximum), _extreme)
