"""The rewrites of XLA's algebraic simplifier that change what a user sees.

None of them is an identity in IEEE arithmetic, but programs come to rely on them. For example,
`log(x) * (x > 0)` becomes `where(x > 0, log(x), 0)`, which has no NaN. So we make the same rewrites
in the same places, once, on the whole function, before it is divided into regions:

1. `rules_of_xla` picks the rules that this release of XLA applies to a dtype on this device.
2. `xla_view.py` runs them, and shows them only the patterns that XLA would see.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Container

import numpy as np

from stridewise.analysis.combiners import combiner_for
from stridewise.ir import (
    BF16,
    BOOL,
    COMPLEX,
    F16,
    FLOATS,
    Builder,
    DType,
    Op,
    OpKind,
    Rules,
    Value,
    constant_of,
    ops,
)
from stridewise.ir.formula import Formula
from stridewise.limits import LONGEST_SEARCH
from stridewise.transform.floats.xla_view import IDENTITIES, REARRANGING, XlaView

# On a CPU, XLA first widens each op on bfloat16 to float32, and the conversions that this puts
# between the ops break every pattern but these.
EVEN_FOR_BFLOAT16 = Rules()
# From this release on, XLA no longer widens the ops that only compare and choose.
NATIVE_BFLOAT16, NATIVE_BFLOAT16_SINCE = Rules(), (0, 11, 2)
ALWAYS = Rules()
# XLA has been dropping some rewrites. These are keyed by the first release of jaxlib without them.
UNTIL: defaultdict[tuple[int, ...], Rules] = defaultdict(Rules)


def _operands_of(b: Builder, kind: OpKind, value: Value, other: Value) -> tuple[Value, ...]:
    """The operands of the `kind` op that makes `value`, reshaped or broadcast as `value` is.

    The result is empty unless XLA sees that op directly beside one that takes `value` and `other`.
    """
    assert isinstance(b, XlaView)
    views, made = [], value
    while made.op and made.op.kind in REARRANGING:
        views.append(made.op)
        (made,) = made.op.operands
    if not made.op or made.op.kind is not kind:
        return ()
    # XLA looks for the pattern before it moves a reshape, but after it moves a broadcast.
    steps = b.arrangement(value)
    is_spread = steps is None or any(step.kind is ops.broadcast for step in steps)
    is_direct = (steps, value.shape) == (b.arrangement(made), made.shape) and not is_spread
    operands = made.op.operands if is_direct or b.meet(value, other) else ()
    for view in reversed(views):
        operands = tuple(b(view.kind, x, **view.attributes) for x in operands)
    return operands


def _mask_in(b: Builder, value: Value, other: Value) -> Value | None:
    """The booleans that `value` was converted from, if XLA sees that in an op with `other`."""
    return next((x for x in _operands_of(b, ops.convert, value, other) if x.dtype == BOOL), None)


def _operands_within(b: Builder, kind: OpKind, op: Op) -> tuple[Value, ...]:
    """For `f(g(x))` on real floats, the operands of `g`, if it is of that kind."""
    (inner,) = op.operands
    return _operands_of(b, kind, inner, inner) if _on_floats(op) else ()


def _on_floats(op: Op) -> bool:
    """Whether an op is on real floats. On complex numbers these rules would cross branch cuts."""
    return op.operands[0].dtype in FLOATS


@ALWAYS.on(ops.multiply)
def drop_complex_unit(b: Builder, op: Op) -> Value | None:
    """z * 1 = z. Multiplied out, an infinity in one part would put a NaN in the other."""
    for z, other in op.operands, op.operands[::-1]:
        if constant_of(other) == 1:
            return z
    return None


@ALWAYS.on(ops.multiply)
def select_by_mask(b: Builder, op: Op) -> Value | None:
    """x * mask = select(mask, x, 0), so a NaN or an infinity that is masked out gives 0."""
    for x, other in op.operands, op.operands[::-1]:
        if mask := _mask_in(b, other, x):
            return b(ops.select, mask, x, b.like(0, x))
    return None


@ALWAYS.on(ops.dot)
def select_before_dot(b: Builder, op: Op) -> Value | None:
    """Apply `select_by_mask` within a dot that has no free axes, or else sums over none.

    XLA writes those as a product and a sum. They are `einsum("ij,ij->i")` and its gradient,
    `einsum("ij,i->ij")`.
    """
    dtypes = {x.dtype for x in (*op.operands, op.result)}
    if len(dtypes) > 1 or F16 in dtypes:  # XLA first widens the operands of such dots.
        return None
    paired = [op["batch"][k] + op["contracted"][k] for k in range(2)]
    free = [[n for n in range(len(op.operands[k].shape)) if n not in paired[k]] for k in range(2)]
    if op["contracted"][0] and any(free):
        return _select_without_unit_axes(b, op)
    if not (op["contracted"][0] or any(free)) and _is_reshaped_apart(b, op):
        return None
    # The product has the axes of the larger operand, and then the free axes of the other.
    first, second = sorted(range(2), key=lambda k: -op.operands[k].tile.size)
    x, y = op.operands[first], op.operands[second]
    shape = (*x.shape, *(y.shape[axis] for axis in free[second]))
    places = {first: free[first], second: [*range(len(x.shape), len(shape))]}
    sources = dict(
        zip((*paired[first], *places[second]), (*paired[second], *free[second]), strict=True)
    )
    x = b.broadcast(x, shape, range(len(x.shape)))
    y = b.broadcast(
        b.transpose(y, map(sources.__getitem__, sorted(sources))), shape, sorted(sources)
    )
    if not (_mask_in(b, x, y) or _mask_in(b, y, x)):
        return None
    total = b(ops.multiply, x, y)
    if axes := tuple(sorted(op["contracted"][first])):
        add = combiner_for(b, ops.add, total.dtype)
        (total,) = b.emit(ops.reduce, total, b.constant(0, total.dtype), regions=[add], axes=axes)
    kept = (*op["batch"][first], *places[0], *places[1])
    return b.transpose(total, map(sorted(kept).index, kept))


def _is_reshaped_apart(b: Builder, dot: Op) -> bool:
    """Whether a reshape of one operand comes to hide the mask, before XLA sees a product here."""
    assert isinstance(b, XlaView)
    for x, other in dot.operands, dot.operands[::-1]:
        source = x.op.operands[0] if x.op and x.op.kind is ops.convert else x
        if source.op and source.op.kind in (ops.reshape, ops.transpose) and not b.meet(x, other):
            return True
    return False


def _select_without_unit_axes(b: Builder, op: Op) -> Value | None:
    """XLA drops a dot's axes of extent 1, so that a row times a column has no free axes."""
    if not any(1 in x.shape for x in op.operands):
        return None
    kept = [[k for k, extent in enumerate(x.shape) if extent != 1] for x in op.operands]
    axes = {
        name: tuple(tuple(kept[k].index(n) for n in op[name][k] if n in kept[k]) for k in range(2))
        for name in ("batch", "contracted")
    }
    operands = (b.reshape(x, (extent for extent in x.shape if extent != 1)) for x in op.operands)
    total = b(ops.dot, *operands, **op.attributes | axes)
    return None if total.op and total.op.kind is ops.dot else b.reshape(total, op.result.shape)


def _mask_over_broadcast(b: Builder, op: Op, *, of_scalar: bool) -> Value | None:
    mask, divisor = op.operands
    match divisor.op:
        case Op(ops.broadcast, (count,)) as spread if count.tile.size == 1 or not of_scalar:
            if _mask_in(b, mask, divisor):
                share = b(ops.divide, b.like(1, count), count)
                return b(ops.multiply, mask, b(ops.broadcast, share, **spread.attributes))
    return None


@ALWAYS.on(ops.divide)
def divide_mask_by_scalar(b: Builder, op: Op) -> Value | None:
    """mask / s = mask * (1 / s), so that `mask / mask.sum()` is 0 for an empty mask."""
    return _mask_over_broadcast(b, op, of_scalar=True)


@UNTIL[0, 12, 1].on(ops.divide)
def divide_mask_by_broadcast(b: Builder, op: Op) -> Value | None:
    """mask / y = mask * (1 / y), for a divisor that is broadcast along only some axes."""
    return _mask_over_broadcast(b, op, of_scalar=False) if _on_floats(op) else None


@ALWAYS.on(ops.divide)
def multiply_by_reciprocal(b: Builder, op: Op) -> Value | None:
    """x / c = x * (1 / c), for a constant whose reciprocal is a normal number.

    XLA does it for 16-bit floats too, where we keep the more accurate division.
    """
    x, divisor = op.operands[0], constant_of(op.operands[1])
    if divisor is None or x.dtype in (F16, BF16):
        return None
    tiny = np.finfo(x.dtype).tiny
    return b(ops.multiply, x, b.like(1 / divisor, x)) if tiny <= abs(divisor) <= 1 / tiny else None


@EVEN_FOR_BFLOAT16.on(ops.add, ops.subtract)
def drop_zero(b: Builder, op: Op) -> Value | None:
    """x + 0 = x - 0 = x, whatever the signs of the zeros."""
    x, y = op.operands
    if constant_of(y) == 0:
        return x
    return y if op.kind is ops.add and constant_of(x) == 0 else None


@ALWAYS.on(ops.less_equal)
def assume_not_negative(b: Builder, op: Op) -> Value | None:
    """abs(x) >= 0 is true, even for a NaN, and so for squares, exponentials and the like."""
    return _true_if_not_negative(b, op, unseen=())


@NATIVE_BFLOAT16.on(ops.less_equal)
def assume_bfloat16_not_negative(b: Builder, op: Op) -> Value | None:
    """Like `assume_not_negative`, but not through arithmetic, which XLA has widened by then."""
    return _true_if_not_negative(b, op, unseen=(ops.exponential, ops.multiply, ops.power))


def _true_if_not_negative(b: Builder, op: Op, unseen: Container[OpKind]) -> Value | None:
    steps = itertools.count(1)

    def looks_not_negative(value: Value) -> bool:
        is_within_reach = next(steps) < LONGEST_SEARCH
        if (constant := constant_of(value)) is not None:
            return bool(constant >= 0)
        match value.op if is_within_reach else None:
            case Op(kind) if kind in unseen:
                return False
            case Op(ops.abs_ | ops.exponential, (x,)):
                return x.dtype in FLOATS
            case Op(ops.multiply, (x, y)):
                return x is y
            case Op(ops.broadcast | ops.power, (x, *_)):
                return looks_not_negative(x)
            case Op(ops.maximum, operands):
                return any(map(looks_not_negative, operands))
            case Op(ops.minimum | ops.select, (*_, x, y)):
                return looks_not_negative(x) and looks_not_negative(y)
        return False

    zero, tested = op.operands
    if _on_floats(op) and constant_of(zero) == 0 and looks_not_negative(tested):
        return b.like(True, op.result)
    return None


@ALWAYS.on(ops.log)
def log_of_rsqrt(b: Builder, op: Op) -> Value | None:
    """log(rsqrt(x)) = -log(x) / 2."""
    match _operands_within(b, ops.rsqrt, op):
        case (x,):
            return b(ops.multiply, b(ops.log, x), b.like(-0.5, x))
    return None


@UNTIL[0, 11, 1].on(ops.log)
def log_of_exponential(b: Builder, op: Op) -> Value | None:
    """log(exp(x)) = x."""
    return next(iter(_operands_within(b, ops.exponential, op)), None)


@UNTIL[0, 12, 1].on(ops.log)
def log_of_power(b: Builder, op: Op) -> Value | None:
    """log(x ** y) = y * log(abs(x)), which is 0 where y is. XLA multiplies out small powers."""
    match _operands_within(b, ops.power, op):
        case (x, y) if constant_of(y) not in (-1, 1, 2, 3):
            power = Formula(b, y)
            return (power * Formula(b, b(ops.log, b(ops.abs_, x)))).where(power.equals(0), 0).value
    return None


@UNTIL[0, 11, 2].on(ops.multiply, ops.divide, ops.power)
def merge_exponentials(b: Builder, op: Op) -> Value | None:
    """exp(x) * exp(y) = exp(x + y), exp(x) / exp(y) = exp(x - y), and exp(x) ** y = exp(x * y).

    Also z / exp(y) = z * exp(-y), which leads to those, as in the gradient of log(exp(y)).
    """
    if not _on_floats(op):
        return None
    left, right = op.operands
    first = _operands_of(b, ops.exponential, left, right)
    second = _operands_of(b, ops.exponential, right, left)
    match op.kind, first, second:
        case ops.power, (x,), _:
            return b(ops.exponential, b(ops.multiply, x, right))
        case kind, (x,), (y,):
            return b(ops.exponential, b(ops.add if kind is ops.multiply else ops.subtract, x, y))
        case ops.divide, _, (y,):
            return b(ops.multiply, left, b(ops.exponential, b(ops.negate, y)))
    return None


@UNTIL[0, 11, 1].on(ops.sqrt)
def root_of_square(b: Builder, op: Op) -> Value | None:
    """sqrt(x * x) = abs(x)."""
    match _operands_within(b, ops.multiply, op), _operands_within(b, ops.power, op):
        case (x, y), _ if x is y:
            return b(ops.abs_, x)
        case _, (x, y) if constant_of(y) == 2:
            return b(ops.abs_, x)
    return None


@functools.cache
def rules_of_xla(jaxlib_version: str, on_gpu: bool, dtype: DType) -> Rules:
    """What the XLA in that release does to ops on a dtype."""
    if dtype not in FLOATS and dtype not in COMPLEX:
        return Rules()
    release = tuple(map(int, re.findall(r"\d+", jaxlib_version)[:3]))
    if dtype == BF16 and not on_gpu:
        newer = [NATIVE_BFLOAT16] if release >= NATIVE_BFLOAT16_SINCE else []
        return Rules(IDENTITIES, EVEN_FOR_BFLOAT16, *newer)
    older = (rules for end, rules in UNTIL.items() if release < end)
    return Rules(IDENTITIES, EVEN_FOR_BFLOAT16, ALWAYS, *older)
