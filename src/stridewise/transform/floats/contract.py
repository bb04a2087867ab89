"""Contraction: a product that only one sum uses is fused into it, so `a*b + c` is `fma(a, b, c)`.

The liberty taken is to skip the product's rounding, as XLA does. This runs before scheduling, so
every schedule gives the same bits.
"""

from __future__ import annotations

from collections import Counter

from stridewise.ir import F32, F64, Block, ops, remove_dead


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
