"""Contraction: a product that only one sum uses is fused into it, so `a*b + c` is `fma(a, b, c)`.

The liberty taken is to skip the product's rounding, as XLA does. This runs before scheduling, so
every schedule gives the same bits.

Earlier passes may give each user of a product its own copy. In `sqrt(maximum(m, p) - p)`, only the
copy in the difference would then be fused, and the root could be NaN. So `mark_shared_products`
comes before those passes, and each copy keeps the mark.
"""

from __future__ import annotations

from collections import Counter

from stridewise.ir import F32, F64, Block, Value, ops, remove_dead


def mark_shared_products(function: Block) -> Block:
    """Mark, in place, each product with several users, which may also see it through views."""
    shared = {value for value, count in _uses(function).items() if count > 1}
    for op in reversed([*function.walk()]):
        if shared.isdisjoint(op.results):
            continue
        if op.kind.sources:
            shared.update(op.operands)
        elif op.kind is ops.multiply and op.result.dtype in (F32, F64):
            op.attributes = {"is_shared": True}
    return function


def contract(function: Block) -> Block:
    """Fuse, in place, each product that only one sum uses into that sum."""
    uses = _uses(function)
    for block in _blocks(function):
        products = {}
        for op in block.ops:
            if op.kind is ops.multiply:
                if not op.attributes.pop("is_shared", False) and uses[op.result] == 1:
                    products[op.result] = op
            elif op.kind in (ops.add, ops.subtract) and op.result.dtype in (F32, F64):
                a, b = op.operands
                if b in products:
                    kind = ops.multiply_add if op.kind is ops.add else ops.subtract_product
                    op.kind, op.operands = kind, (*products[b].operands, a)
                elif a in products:
                    kind = ops.multiply_add if op.kind is ops.add else ops.multiply_subtract
                    op.kind, op.operands = kind, (*products[a].operands, b)
    remove_dead(function)
    return function


def _blocks(function: Block) -> list[Block]:
    return [function, *(region for op in function.walk() for region in op.regions)]


def _uses(function: Block) -> Counter[Value]:
    uses = Counter[Value]()
    for block in _blocks(function):
        uses.update([*block.results, *(x for op in block.ops for x in op.operands)])
    return uses
