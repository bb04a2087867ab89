"""Combining an array with one that is constant but for small updates is an update of those places.

    x + zeros.at[i].set(u)          becomes      x.at[i].set(x[i] + u)

The gradient of `x[i]` is such an array, so adding all of it at each trip of a loop is quadratic.

1. Follow one operand back, through arithmetic with constants and then small updates, to a constant.
2. Ask the regions analysis whether that constant leaves the other operand as it is.
3. Make the updates in the other operand. A plain sum adds them to it directly. Anything else, such
   as `w - 0.1 * zeros.at[i].add(u)`, first needs each place's total.

Like XLA, this takes x + 0 to be x, and adds the updates of a scatter to x one by one. XLA does not
do the latter in bfloat16, nor always in float16, where small updates would round away.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.analysis.combiners import commutative_kind, ignores_old
from stridewise.analysis.regions import (
    background_of,
    history,
    is_small_part,
    new_elements,
    recipe_of,
)
from stridewise.ir import BF16, F16, Builder, Literal, Op, Rules, Value, constant_of, ops
from stridewise.limits import DEEPEST_RECURSION, RARE
from stridewise.transform.building import overwritten

SPARSE_SUMS = Rules()

PASSES = 5  # `_totals_first` goes through each list so often, in two gathers and three scatters.


class _Sparse(NamedTuple):
    """The constant `fill`, after `updates` and then elementwise `steps` with constants."""

    fill: Literal
    updates: list[Op]
    steps: list[Op]


@SPARSE_SUMS.on(ops.add, ops.subtract, ops.multiply)
def add_in_place(b: Builder, op: Op) -> Value | None:
    for other, dense in op.operands[::-1], op.operands:
        if not (sparse := _sparse(other)) or _background(op, other, sparse) is not dense:
            continue
        updates, size = sparse.updates, sum(new_elements(x).tile.size for x in sparse.updates)
        if not is_small_part(size, dense.tile.size):
            continue
        if op.kind is ops.add and not sparse.steps and all(map(_sets_or_adds, updates)):
            if dense.dtype in (F16, BF16) and _may_meet(updates):
                return _totals_first(b, op, dense, sparse)
            total = dense
            for update in updates:
                new = new_elements(update)
                if not _accumulates(update):
                    new = b(ops.add, _read(b, update, dense), new)
                total = _repeated(b, update, total, new)
            return total
        # Staging handles indices that have a formula, so this rule takes only those that are data.
        lists = [x.operands[1] for x in updates if x.kind is ops.scatter]
        visits = size + PASSES * sum(x.tile.size for x in lists)
        if RARE * visits <= dense.tile.size and not all(map(recipe_of, lists)):
            return _totals_first(b, op, dense, sparse)
    return None


def _sparse(value: Value) -> _Sparse | None:
    steps: list[Op] = []
    while (op := value.op) and op.kind.elementwise and len(steps) < DEEPEST_RECURSION:
        varying = [x for x in op.operands if constant_of(x) is None]
        if len(varying) != 1 or any(x.type != value.type for x in op.operands):
            return None
        steps.append(op)
        value = varying[0]
    value, updates = history(value)
    if (op := value.op) and op.kind is ops.pad and _only_surrounds(op):
        value, updates = op.operands[1], [op, *updates]
    fill = constant_of(value)
    return None if fill is None else _Sparse(Literal(fill), updates, steps[::-1])


def _only_surrounds(pad: Op) -> bool:
    return not any(pad["gaps"]) and min((*pad["lows"], *pad["highs"]), default=0) >= 0


def _background(op: Op, operand: Value, sparse: _Sparse) -> object:
    """What the op gives at the places that the updates of its sparse operand leave alone."""
    found: object = sparse.fill
    for step in sparse.steps:
        operands = [found if (c := constant_of(x)) is None else Literal(c) for x in step.operands]
        found = background_of(step.kind, operands, operand.dtype, step.attributes)
    operands = [found if x is operand else x for x in op.operands]
    return background_of(op.kind, operands, operand.dtype, {})


def _accumulates(update: Op) -> bool:
    return update.kind is ops.scatter and not ignores_old(update.regions[0])


def _sets_or_adds(update: Op) -> bool:
    return all(
        combiner.results == combiner.arguments[1:] or commutative_kind(combiner) is ops.add
        for combiner in update.regions
    )


def _may_meet(updates: Sequence[Op]) -> bool:
    """Whether an update may be added to an element that another has already changed."""
    return any(
        _accumulates(op) and (place > 0 or op.operands[1].tile.size > len(op["start_axes"]))
        for place, op in enumerate(updates)
    )


def _totals_first(b: Builder, op: Op, dense: Value, sparse: _Sparse) -> Value:
    """The op's result, rounded as the program rounds it.

    The elements of `dense` that the updates touch are saved. The sparse array is then built at
    those places, read back, and combined with the saved elements.
    """
    updates, total = sparse.updates, dense
    olds = [_read(b, update, dense) for update in updates]
    for update, old in zip(updates, olds, strict=True):
        total = _overwritten(b, update, total, b.like(sparse.fill.array, old))
    for update in updates:
        total = _repeated(b, update, total, new_elements(update))
    news = [_read(b, update, total) for update in updates]
    for update, old, new in zip(updates, olds, news, strict=True):
        for step in sparse.steps:
            operands = (
                new if (c := constant_of(x)) is None else b.like(c, new) for x in step.operands
            )
            new = b(step.kind, *operands, **step.attributes)
        # Other users may keep the whole sparse array, so its copy here must not be fused.
        new = b(ops.optimization_barrier, new) if sparse.steps else new
        new = b(op.kind, *(old if x is dense else new for x in op.operands))
        total = _overwritten(b, update, total, new)
    return total


def _starts(b: Builder, update: Op) -> Sequence[Value]:
    return [*map(b.constant, update["lows"])] if update.kind is ops.pad else update.operands[2:]


def _read(b: Builder, update: Op, array: Value) -> Value:
    """The elements of an array at the places that an update changes."""
    shape = new_elements(update).shape
    if update.kind is not ops.scatter:
        return b(ops.dynamic_slice, array, *_starts(b, update), sizes=shape)
    axes = {name: x for name, x in update.attributes.items() if name.endswith(("axes", "axis"))}
    sizes = ops.window_sizes(axes, len(array.shape), shape)
    return b(ops.gather, array, update.operands[1], sizes=sizes, **axes)


def _overwritten(b: Builder, update: Op, array: Value, new: Value) -> Value:
    """An array with `new` at the places that an update changes."""
    if update.kind is not ops.scatter:
        return b(ops.dynamic_update_slice, array, new, *_starts(b, update))
    return overwritten(b, array, update.operands[1], new, **update.attributes)


def _repeated(b: Builder, update: Op, array: Value, new: Value) -> Value:
    """The same update, of another array and with other elements."""
    if update.kind is not ops.scatter:
        return _overwritten(b, update, array, new)
    (combiner,) = update.regions
    with b.region(argument.type for argument in combiner.arguments) as copy:
        copy.results = b.inline(combiner, copy.arguments)
    return b(ops.scatter, array, update.operands[1], new, regions=[copy], **update.attributes)
