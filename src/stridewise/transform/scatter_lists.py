"""Scatters whose list of updates hides its structure: transposed, flattened, joined or in runs.

`segment_sum` takes one flat list, so programs ravel and concatenate what they have computed. With
the structure back, the scatter shares the loop that computes its updates.

1. Follow the indices and the updates back, row by row, to the op that hid the structure.
2. Compute both again in the shape that they had before that op, and scatter in that shape.

`x.at[concat(i, j)].add(concat(f, -f))` becomes `x.at[i].add(f).at[j].add(-f)`, so `f` need not be
stored. Only the rule for runs takes a liberty: it adds up each run before that meets the target.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from stridewise.analysis.combiners import commutative_kind, identity, reduced_by, regrouping_kind
from stridewise.index import Shape
from stridewise.ir import (
    F32,
    F64,
    I32,
    INTEGERS,
    Block,
    Builder,
    Op,
    Rules,
    Value,
    constant_of,
    limits,
    ops,
)
from stridewise.ir.formula import Formula
from stridewise.limits import FEW_FIELDS, LONGEST_UNROLLED
from stridewise.transform.batches.batch_axis import with_added_axes
from stridewise.transform.batches.rowwise import Rowwise
from stridewise.transform.building import element, move_axis, repeat, with_window

SCATTER_LISTS = Rules()
RESHAPED_LISTS = Rules()  # These copy the ops that make the updates; see `analysis/rounding.py`.


def _is_list(op: Op) -> bool:
    """Whether a scatter takes a list: row r of the indices says where row r of the updates goes."""
    if len(op.results) > 1 or op["batch_axes"] or not op["vector_axis"] or 0 in op["window_axes"]:
        return False
    return op.operands[1].shape[0] > 1 and all(x.tile.size for x in op.operands)


def _scatter(b: Builder, op: Op, *operands: Value, **attributes: object) -> Value:
    (old,) = op.regions
    with b.region(argument.type for argument in old.arguments) as combiner:
        combiner.results = b.inline(old, combiner.arguments)
    return b(ops.scatter, *operands, regions=[combiner], **{**op.attributes, **attributes})


def _is_data(value: Value) -> bool:
    """Whether a value depends on an array that is given at run time, and so has no formula."""
    seen, pending = {value}, [value]
    while pending:
        if (last := pending.pop()).op is None:
            return True
        fresh = {x for x in last.op.inputs() if x.tile.size > 1} - seen
        seen |= fresh
        pending += fresh
    return False


@SCATTER_LISTS.on(ops.scatter)
def put_fields_last(b: Builder, op: Op) -> Value | None:
    """x.at[:, i].add(v) = x.T.at[i].add(v.T).T, where v is no smaller than x and has few fields."""
    if len(op.results) > 1 or op["batch_axes"] or op["window_axes"] != (0,):
        return None
    operand, indices, updates = op.operands
    (fields, *others), rank = updates.shape, len(operand.shape)
    if op["dropped_axes"] != tuple(range(1, rank)) or 0 in op["start_axes"] or not others:
        return None
    is_long = 0 < fields <= FEW_FIELDS < others[0] and updates.tile.size >= operand.tile.size
    if not (is_long and _is_data(indices)):
        return None
    result = _scatter(
        b,
        op,
        move_axis(b, operand, 0, rank - 1),
        indices,
        move_axis(b, updates, 0, len(others)),
        window_axes=(len(others),),
        dropped_axes=tuple(range(rank - 1)),
        start_axes=tuple(axis - 1 for axis in op["start_axes"]),
    )
    return move_axis(b, result, rank - 1, 0)


@SCATTER_LISTS.on(ops.scatter)
def reduce_compressed_rows(b: Builder, op: Op) -> Value | None:
    """x.at[f(numbers)].add(v) = x.at[f(arange)].add(the sum of v over each run of one number).

    The numbers are `cumsum(zeros.at[starts].add(1))`, as in a CSR matrix or `jnp.repeat`.
    """
    if not _is_list(op) or not (kind := regrouping_kind(op)):
        return None
    operand, indices, updates = op.operands
    index = Rowwise(indices)
    if len(index.leaves) != 1 or not (marks := _marks_of(numbers := index.leaves[0])):
        return None
    runs = marks.operands[1].shape[0] + 1
    fits = runs <= limits(numbers.dtype)[1] and numbers.tile.size < limits(I32)[1]
    if not fits or updates.dtype not in (F32, F64, *INTEGERS):
        return None
    neutral = b.constant(identity(kind, updates.dtype), updates.dtype)
    totals = b(ops.reduce_runs, updates, _run_bounds(b, marks), neutral, op=kind.name)
    each = b(ops.iota, shape=(runs,), dtype=numbers.dtype, axis=0)
    (indices,) = index.rebuilt(b, (runs,), lambda _: each)
    return _scatter(b, op, operand, indices, totals, unique=False)


def _marks_of(numbers: Value) -> Op | None:
    """The scatter in `cumsum(zeros.at[starts].add(1))`."""
    match numbers.op:
        case Op(ops.reduce_window, (Value(op=Op(ops.scatter, (zeros, _, ones)) as marks), zero)):
            window, count = numbers.op, numbers.tile.size
            names = "sizes", "lows", "highs", "steps", "dilations", "gaps"
            is_scan = [window[name] for name in names] == [
                (n,) for n in (count, count - 1, 0, 1, 1, 0)
            ]
            are_sums = all(commutative_kind(x.regions[0]) is ops.add for x in (window, marks))
            counts = constant_of(zeros) == constant_of(zero) == 0 and constant_of(ones) == 1
            is_flat = _is_list(marks) and marks.operands[1].shape == (*ones.shape, 1) == (
                ones.tile.size,
                1,
            )
            if is_scan and are_sums and counts and is_flat and numbers.dtype in INTEGERS:
                return marks
    return None


def _run_bounds(b: Builder, marks: Op) -> Value:
    """The bounds of the runs: 0, then the sorted places of the marks, then the list's length.

    A mark that the scatter drops counts as lying at the end of the list, and so ends an empty run.
    """
    count, places = marks.result.tile.size, marks.operands[1]
    place = Formula(b, b.reshape(places, places.shape[:1]))
    is_inside = (place >= 0) & (place <= min(count - 1, limits(place.dtype)[1]))
    ends = b.pad(place.to(I32).where(~is_inside, count).value, 0, 0, 1, b.constant(count, I32))
    rises = b(ops.less_equal, b.pad(ends, 0, 0, -1), b.pad(ends, 0, -1, 0))
    in_order = reduced_by(b, ops.and_, rises, b.constant(True, rises.dtype), (0,))
    with b.region() as counting:
        counting.results = [_ends_by_counting(b, marks)]
    return b.pad(b(ops.case, in_order, regions=[counting, Block(results=[ends])]), 0, 1, 0)


def _ends_by_counting(b: Builder, marks: Op) -> Value:
    """Where each run ends, for marks in any order. That is rare, so these loops are scalar."""
    counts, runs = _scatter(b, marks, *marks.operands), marks.operands[1].shape[0] + 1

    def note_end(k: Value, number: Value, ends: Value) -> list[Value]:
        number = b(ops.add, number, b.convert(element(b, counts, 0, k), I32))
        return [number, with_window(b, ends, number, (Formula(b, k).to(I32) + 1).value)]

    def close_gap(run: Value, last: Value, ends: Value) -> list[Value]:
        last = b(ops.maximum, last, element(b, ends, 0, run))
        return [last, with_window(b, ends, run, last)]

    zero = b.constant(0, I32)
    _, ends = repeat(b, counts.tile.size, [zero, b.splat(zero, (runs,))], note_end)
    return repeat(b, runs, [zero, ends], close_gap)[1]


@RESHAPED_LISTS.on(ops.scatter)
def split_joined_list(b: Builder, op: Op) -> Value | None:
    """x.at[concat(i, j)].add(concat(u, v)) = x.at[i].add(u).at[j].add(v), for equal lengths."""
    if not _is_list(op):
        return None
    result, indices, updates = op.operands
    joins = (x.op for x in Rowwise(updates).leaves if x.op and x.op.kind is ops.concatenate)
    parts = next((join.operands for join in joins if not join["axis"]), ())
    if len({x.shape for x in parts}) != 1 or not 1 < len(parts) <= LONGEST_UNROLLED:
        return None
    if not _is_data(indices):
        return None
    both, length = Rowwise(indices, updates), parts[0].shape[0]
    for start in range(0, updates.shape[0], length):
        part = functools.partial(_rows, b, start, length)
        result = _scatter(b, op, result, *both.rebuilt(b, (length,), part))
    return result


def _rows(b: Builder, start: int, length: int, tile: Value) -> Value:
    match tile.op:
        case Op(ops.concatenate, parts) if all(x.shape[0] == length for x in parts):
            return parts[start // length]
    return b.slice(tile, 0, start, start + length)


@RESHAPED_LISTS.on(ops.scatter)
def unflatten_list(b: Builder, op: Op) -> Value | None:
    """x.at[i.ravel()].add(v.ravel()) = x.at[i].add(v), where v is computed and has short rows."""
    if not _is_list(op):
        return None
    operand, indices, updates = op.operands
    lead = next((x for leaf in Rowwise(updates).leaves for x in _flattened_axes(leaf)), None)
    if not lead or not _is_data(indices):
        return None
    new = Rowwise(indices, updates).rebuilt(b, lead, lambda x: b.reshape(x, (*lead, *x.shape[1:])))
    return _scatter(b, op, operand, *new, **with_added_axes(op, len(lead) - 1))


def _flattened_axes(tile: Value) -> Iterator[Shape]:
    """If a reshape has merged a long axis and some short ones into the first, their extents."""
    match tile.op:
        case Op(ops.reshape, (source,)) if source.op:
            axes = tuple(extent for extent in source.shape if extent > 1)
            for count in range(2, len(axes) + 1):
                if math.prod(axes[:count]) == tile.shape[0] <= LONGEST_UNROLLED * axes[0]:
                    yield axes[:count]
