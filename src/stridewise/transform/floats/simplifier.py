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
import math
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
from stridewise.transform.floats.xla_view import (
    IDENTITIES,
    REARRANGING,
    XlaView,
    source_of,
    without_units,
)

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
    made = source_of(value).op
    is_seen = made and made.kind is kind and b.sees_source(value, other)
    return _source_operands(b, value) if is_seen else ()


def _source_operands(b: Builder, value: Value) -> tuple[Value, ...]:
    """The operands of the op that makes the source of `value`, each arranged as `value` is."""
    op = value.op
    assert op
    if op.kind not in REARRANGING:
        return op.operands
    return tuple(b(op.kind, x, **op.attributes) for x in _source_operands(b, op.operands[0]))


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
    """Apply `select_by_mask` within a dot that XLA writes as a product and a sum.

    Such are `einsum("ij,ij->i")` and its gradient, `einsum("ij,i->ij")`.
    """
    factors = _factors(b, op)
    found = [k for k, x in enumerate(factors) if _mask_in(b, x, factors[1 - k])]
    if not found:
        return None
    # We need none of XLA's reshapes. The product has the axes of the larger operand, then the rest.
    (x, y), pairs, rank = op.operands, (op["batch"], op["contracted"]), len(op.result.shape)
    domain = ops.dot_domain(x.shape, y.shape, *pairs)
    left, right = ops.dot_axes((len(x.shape), len(y.shape)), *pairs)
    order = [*dict.fromkeys(left + right if x.tile.size >= y.tile.size else right + left)]
    shape, spread = tuple(domain[axis] for axis in order), []
    for operand, axes in (x, left), (y, right):
        places = [order.index(axis) for axis in axes]
        turned = b.transpose(operand, map(places.index, sorted(places)))
        spread.append(b.broadcast(turned, shape, sorted(places)))
    total, kept = spread[found[0]], spread[1 - found[0]]
    if constant_of(kept) != 1:  # Times 1, as in a gradient, it is still a mask for later products.
        total = b(ops.select, *_source_operands(b, total), kept, b.like(0, kept))
    if summed := tuple(k for k, axis in enumerate(order) if axis >= rank):
        add = combiner_for(b, ops.add, total.dtype)
        (total,) = b.emit(ops.reduce, total, b.constant(0, total.dtype), regions=[add], axes=summed)
    return b.transpose(total, map([axis for axis in order if axis < rank].index, range(rank)))


def _factors(b: Builder, dot: Op) -> list[Value]:
    """The two values that XLA multiplies in place of a dot, or none if it keeps the dot.

    It makes the operands [*batch, rows, depth] and [*batch, depth, columns], without the batch
    axes, rows and columns of extent 1. If no rows or columns remain, it multiplies these two.
    Otherwise it needs a depth of 1, and drops every axis of extent 1 for an outer product.
    """
    (x, y), batch, summed = dot.operands, dot["batch"], dot["contracted"]
    if not x.dtype == y.dtype == dot.result.dtype != F16:  # XLA first widens such operands.
        return []
    free = [
        tuple(axis for axis in range(len(operand.shape)) if axis not in batch[k] + summed[k])
        for k, operand in enumerate(dot.operands)
    ]
    lead = without_units(dot.result.shape[: len(batch[0])])
    rows, depth = (math.prod(x.shape[axis] for axis in axes) for axes in (free[0], summed[0]))
    columns = math.prod(y.shape[axis] for axis in free[1])
    x = b.transpose(x, batch[0] + free[0] + summed[0])
    y = b.transpose(y, batch[1] + summed[1] + free[1])
    # A dot that has this form already keeps its rows and columns of extent 1.
    has_form = all(batch[k] == (*range(len(batch[k])),) and len(free[k]) < 2 for k in range(2))
    if rows == columns == 1 and not (has_form and any(free) and len(summed[0]) == depth == 1):
        return [b.reshape(x, (*lead, depth)), b.reshape(y, (*lead, depth))]
    if depth != 1:
        return []
    x, y = b.reshape(x, without_units((*lead, rows))), b.reshape(y, without_units((*lead, columns)))
    shape = without_units((*lead, rows, columns))
    axes = (*range(len(lead)), *range(len(x.shape), len(shape)))
    return [b.broadcast(x, shape, range(len(x.shape))), b.broadcast(y, shape, axes)]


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
