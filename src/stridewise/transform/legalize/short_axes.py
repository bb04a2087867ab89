"""Gathers and scatters within short axes, as selects.

So `x[i]` on an axis of three is `where(i > 1, x[2], where(i > 0, x[1], x[0]))`. Applying the pivots
of a small matrix is such a gather. With selects, all of a solve stays in registers.
"""

from __future__ import annotations

import math

from stridewise.ir import Builder, Op, Rules, Value, ops, replaced
from stridewise.ir.formula import Formula
from stridewise.limits import MOST_CASES
from stridewise.transform.building import element, places

SHORT_AXES = Rules()


def short_axis(op: Op) -> int | None:
    """The one axis that is indexed, if it is short and each of a batch has indices of its own."""
    if len(op["start_axes"]) != 1 or not op["batch_axes"] or len(op.results) > 1:
        return None
    (axis,), shape = op["start_axes"], op.operands[0].shape
    window = op["sizes"] if op.kind is ops.gather else _window_sizes(op)
    others = (k for k in range(len(shape)) if k != axis and k not in op["batch_axes"])
    whole = window[axis] == 1 and all(window[k] == shape[k] for k in others)
    whole &= set(op["dropped_axes"]) <= {axis}
    filled = all(x.tile.size for x in op.operands)
    return axis if whole and filled and shape[axis] <= MOST_CASES else None


def _window_sizes(op: Op) -> tuple[int, ...]:
    return ops.window_sizes(op.attributes, len(op.operands[0].shape), op.operands[2].shape)


def _layout(op: Op, rank: int) -> tuple[dict[int, int], list[int]]:
    """Where the operand's axes, and the indices', are among those of what is read or written."""
    operand, indices = op.operands[:2]
    scattered = [k for k in range(rank) if k not in op["window_axes"]]
    index_axes = replaced(range(len(indices.shape)), op["vector_axis"])
    homes = dict(zip(index_axes, scattered, strict=True))
    absent = (*op["dropped_axes"], *op["batch_axes"])
    spanned = (k for k in range(len(operand.shape)) if k not in absent)
    batch = zip(op["batch_axes"], map(homes.__getitem__, op["index_batch_axes"]), strict=True)
    return dict(zip(spanned, op["window_axes"], strict=True)) | dict(batch), scattered


@SHORT_AXES.on(ops.gather)
def select_among_few(b: Builder, op: Op) -> Value | None:
    (operand, indices), shape = op.operands, op.result.shape
    if (axis := short_axis(op)) is None:
        return None
    homes, scattered = _layout(op, len(shape))
    axes = [homes[k] for k in range(len(operand.shape)) if k != axis]
    start = Formula(b, b.broadcast(element(b, indices, op["vector_axis"], 0), shape, scattered))
    result, *others = (
        Formula(b, b.broadcast(element(b, operand, axis, k), shape, axes))
        for k in range(operand.shape[axis])
    )
    for k, other in enumerate(others):
        result = result.where(start > k, other)
    return result.value


@SHORT_AXES.on(ops.scatter)
def update_one_of_few(b: Builder, op: Op) -> Value | None:
    """A scatter with one index for each member of a batch, as `where(iota == i, new, old)`."""
    if (axis := short_axis(op)) is None:
        return None
    (operand, indices, updates), shape = op.operands, op.result.shape
    if indices.tile.size != math.prod(shape[k] for k in op["batch_axes"]):
        return None
    homes, scattered = _layout(op, len(updates.shape))
    kept = sorted((k for k in homes if k != axis), key=homes.__getitem__)
    starts = b.broadcast(element(b, indices, op["vector_axis"], 0), updates.shape, scattered)
    starts, updates = (
        b.broadcast(b.reshape(x, (shape[k] for k in kept)), shape, kept) for x in (starts, updates)
    )
    hit = places(b, shape, axis).to(starts.dtype).equals(Formula(b, starts))
    return b(ops.select, hit.value, *b.apply(op.regions[0], [operand, updates]), operand)
