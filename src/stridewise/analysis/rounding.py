"""Which ops may give other bits if a rewrite makes a copy of them.

All users of one value must see the same bits. Otherwise `sqrt(maximum(m, u) - u)` could see two
values of `u` and give NaN, and `(u == u.max()).sum()` could be 0.

1. The order of a sum of floats follows its shape and its layout, so it is never safe to copy.
2. Until `transform/floats/contract.py` has run, only one copy of a product may get fused into a
   sum. Only one copy of `exp` may get constant operands, and be folded by NumPy.

So a pass that copies arithmetic should follow `contract`, and use the rules `SAME_BITS`.
"""

from __future__ import annotations

from stridewise.analysis.combiners import commutative_kind
from stridewise.ir import F32, F64, FLOATS, Op, Value, ops

_PRODUCTS = ops.multiply, ops.power, ops.dot  # These are multiplications, or may become them.
_VIEWS = ops.broadcast, ops.reshape, ops.transpose, ops.slice_, ops.negate
_SUMS = {ops.reduce, ops.reduce_window, ops.dot, ops.convolution, ops.scan, ops.scatter, ops.for_}
_SUMS |= {ops.fft, ops.matrix_routine}


def has_free_order(op: Op) -> bool:
    """Whether an op combines floats in an order that is yet to be chosen, and that matters."""
    if op.kind is ops.reduce:
        only_chooses = commutative_kind(op.regions[0]) in (ops.minimum, ops.maximum)
        if only_chooses or op.operands[0].tile.size == op.results[0].tile.size:
            return False
    return op.kind in _SUMS and any(x.dtype in FLOATS for x in op.results)


def may_round_otherwise(op: Op) -> bool:
    """Whether two copies of an op that are made before `contract` may end with different bits."""
    if op.kind in (ops.add, ops.subtract):
        return op.result.dtype in (F32, F64) and any(map(_may_be_product, op.operands))
    if op.kind is ops.multiply:
        return op.result.dtype in (F32, F64)
    if op.kind in ops.APPROXIMATED or has_free_order(op):
        return True
    return any(may_round_otherwise(x) for region in op.regions for x in region.ops)


def _may_be_product(value: Value) -> bool:
    while value.op and value.op.kind in _VIEWS:
        value = value.op.operands[0]
    return bool(value.op and value.op.kind in _PRODUCTS)
