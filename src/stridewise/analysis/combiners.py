"""Facts about a combiner: the region with which a scatter or a reduction combines elements."""

from __future__ import annotations

from typing import Any

from stridewise.index import Shape
from stridewise.ir import (
    BOOL,
    F16,
    FLOATS,
    Block,
    Builder,
    DType,
    Op,
    OpKind,
    TileType,
    Value,
    constant_of,
    is_integral,
    limits,
    ops,
)

COMMUTATIVE = (ops.add, ops.multiply, ops.minimum, ops.maximum, ops.and_, ops.or_, ops.xor)


def commutative_kind(combiner: Block) -> OpKind | None:
    """The region's op, if it is a single one that commutes. `commutativity.py` takes any region."""
    match combiner.ops, combiner.results:
        case [op], [result] if op.kind in COMMUTATIVE and result is op.result:
            return op.kind if set(op.operands) == set(combiner.arguments) else None
    return None


def regrouping_kind(scatter: Op) -> OpKind | None:
    """A scatter's combining op, if updates may be combined with each other before the target.

    XLA takes them one by one. A product of floats or a sum of f16 easily overflows without the
    target's element, so these are regrouped only if the target starts as the identity.
    """
    kind, start = commutative_kind(scatter.regions[0]), scatter.operands[0]
    if not (kind and overflows_easily(kind, start.dtype)):
        return kind
    while (op := start.op) and op.kind is ops.scatter and commutative_kind(op.regions[0]) is kind:
        start = op.operands[0]
    return kind if constant_of(start) == identity(kind, start.dtype) else None


def overflows_easily(kind: OpKind, dtype: DType) -> bool:
    return dtype in FLOATS if kind is ops.multiply else kind is ops.add and dtype == F16


def ignores_old(combiner: Block) -> bool:
    """Whether, of all the updates to one element, only the last one counts."""
    old = combiner.arguments[: len(combiner.results)]
    used = [*combiner.results, *(operand for op in combiner.walk() for operand in op.operands)]
    return set(old).isdisjoint(used)


def identity(kind: OpKind, dtype: DType) -> Any:
    """The identity of an op: the element that changes nothing, not even the sign of a zero."""
    lo, hi = limits(dtype) if is_integral(dtype) else (float("-inf"), float("inf"))
    if kind in (ops.minimum, ops.maximum):
        return hi if kind is ops.minimum else lo
    if kind is ops.and_:
        return True if dtype == BOOL else lo + hi
    return 1 if kind is ops.multiply else -0.0


def combiner_for(b: Builder, kind: OpKind, dtype: DType) -> Block:
    """The region that applies one op to two scalars."""
    with b.region(2 * [TileType((), dtype)]) as region:
        region.results = [b(kind, *region.arguments)]
    return region


def reduced_by(b: Builder, kind: OpKind, tile: Value, initial: Value, axes: Shape) -> Value:
    return b(ops.reduce, tile, initial, axes=axes, regions=[combiner_for(b, kind, initial.dtype)])
