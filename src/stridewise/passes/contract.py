"""The liberties with floats that XLA takes too. Taken here, they are the same in every schedule."""

from __future__ import annotations

from collections import Counter

import numpy as np

from stridewise.ir import F32, F64, Block, Builder, Op, Rules, Value, constant_of, ops, remove_dead

RECIPROCALS = Rules()


@RECIPROCALS.on(ops.divide)
def multiply_by_reciprocal(b: Builder, op: Op) -> Value | None:
    """x / c = x * (1 / c), for a constant whose reciprocal is a normal number."""
    x, divisor = op.operands[0], constant_of(op.operands[1])
    if divisor is None or x.dtype not in (F32, F64):
        return None
    tiny = np.finfo(x.dtype).tiny
    return b(ops.multiply, x, b.like(1 / divisor, x)) if tiny <= abs(divisor) <= 1 / tiny else None


def contract(function: Block) -> Block:
    """Fuse, in place, each product that only one sum uses into that sum."""
    blocks = [function, *(region for op in function.walk() for region in op.regions)]
    uses = Counter(
        x
        for block in blocks
        for xs in (block.results, *(op.operands for op in block.ops))
        for x in xs
    )
    for block in blocks:
        products = {
            op.result: op for op in block.ops if op.kind is ops.multiply and uses[op.result] == 1
        }
        for op in block.ops:
            if op.kind in (ops.add, ops.subtract) and op.result.dtype in (F32, F64):
                a, b = op.operands
                if b in products:
                    kind = ops.multiply_add if op.kind is ops.add else ops.subtract_product
                    op.kind, op.operands = kind, (*products[b].operands, a)
                elif a in products:
                    kind = ops.multiply_add if op.kind is ops.add else ops.multiply_subtract
                    op.kind, op.operands = kind, (*products[a].operands, b)
    remove_dead(function)
    return function
