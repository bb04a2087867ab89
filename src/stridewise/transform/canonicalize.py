"""Canonicalization: exact identities, applied to each op as it is built.

1. Views that change nothing are dropped, and two views of one kind merge into one.
2. Arithmetic on constants is folded, and so are selects and branches on a constant.

So `reshape(reshape(x)) * 1` becomes `reshape(x)`. No rule asks whether its tile is a scalar, so
each serves arrays and indices alike.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stridewise.ir import (
    KINDS,
    Builder,
    Literal,
    Op,
    Rules,
    Value,
    constant_of,
    evaluate,
    is_integral,
    ops,
)

VIEWS = Rules()
ARITHMETIC = Rules()
APPROXIMATIONS = Rules()


@VIEWS.on(ops.reshape, ops.convert, ops.bitcast, ops.slice_)
def drop_idle(b: Builder, op: Op) -> Value | None:
    """These ops change nothing if they keep the type."""
    return op.operands[0] if op.operands[0].type == op.result.type else None


@VIEWS.on(ops.reshape)
def merge_reshapes(b: Builder, op: Op) -> Value | None:
    """reshape(reshape(x)) = reshape(x)."""
    match op.operands[0].op:
        case Op(ops.reshape, (x,)):
            return b.reshape(x, op.result.shape)
    return None


@VIEWS.on(ops.transpose)
def merge_transposes(b: Builder, op: Op) -> Value | None:
    """Two permutations are one."""
    match op.operands[0].op:
        case Op(ops.transpose, (x,)) as inner:
            return b.transpose(x, (inner["order"][axis] for axis in op["order"]))
    return None


@VIEWS.on(ops.slice_)
def merge_slices(b: Builder, op: Op) -> Value | None:
    """A slice of a slice is a slice."""
    match op.operands[0].op:
        case Op(ops.slice_, (x,)) as inner if op.result.tile.size:
            starts = np.add(inner["starts"], np.multiply(op["starts"], inner["steps"]))
            steps = np.multiply(op["steps"], inner["steps"])
            stops = starts + steps * np.subtract(op.result.shape, 1) + 1
            bounds = {"starts": starts, "stops": stops, "steps": steps}
            return b(
                ops.slice_, x, **{name: tuple(array.tolist()) for name, array in bounds.items()}
            )
    return None


@APPROXIMATIONS.on(*ops.APPROXIMATED)
@ARITHMETIC.on(*(x for x in KINDS.values() if x.elementwise and x not in ops.APPROXIMATED))
def fold(b: Builder, op: Op) -> Value | None:
    """An op on tiles that each hold one constant gives such a tile."""
    constants = []
    for operand in op.operands:
        if (constant := constant_of(operand)) is None:
            return None
        constants.append(constant)
    return b.splat(b(ops.constant, value=Literal(evaluate(op, constants, {})[0])), op.result.shape)


@ARITHMETIC.on(ops.multiply)
def drop_unit_factor(b: Builder, op: Op) -> Value | None:
    """x * 1 = x, and x * -1 = -x."""
    for x, other in op.operands, op.operands[::-1]:
        if (factor := constant_of(other)) is not None and x.dtype.kind != "c" and abs(factor) == 1:
            return x if factor == 1 else b(ops.negate, x)
    return None


@ARITHMETIC.on(ops.add)
def drop_zero_term(b: Builder, op: Op) -> Value | None:
    """x + 0 = x for integers. For floats it would turn -0.0 into 0.0."""
    for x, other in op.operands, op.operands[::-1]:
        if is_integral(x.dtype) and constant_of(other) == 0:
            return x
    return None


@ARITHMETIC.on(ops.select)
def choose_known(b: Builder, op: Op) -> Value | None:
    """select(true, x, y) = select(c, x, x) = x."""
    condition, x, y = op.operands
    known = constant_of(condition)
    return None if known is None and x is not y else x if known else y


@ARITHMETIC.on(ops.case)
def take_known_arm(b: Builder, op: Op) -> Sequence[Value] | None:
    """A case on a constant is its arm."""
    if (known := constant_of(op.operands[0])) is None:
        return None
    return b.inline(op.regions[int(known) if 0 <= known < len(op.regions) else -1], [])


CANONICALIZE = Rules(VIEWS, ARITHMETIC, APPROXIMATIONS)
# Once ops may have copies, a folded op must have the bits that our code would compute.
SAME_BITS = Rules(VIEWS, ARITHMETIC)
