"""What is the same in every trip leaves the loop, if it costs more to compute than to load.

    for t in range(n):                        e = exp(a)
        u = u * exp(a) + 2 * a                for t in range(n): u = u * e + 2 * a
        saved[t] = indices                    saved = broadcast(indices)

1. `analysis/induction.py` finds the steady ops, which depend on no carry.
2. The costly ones move before the loop, with all that they need. Plain arithmetic and views stay
   in the loop, since each would be one more array to read.
3. A stack that is filled with a steady row becomes a broadcast of that row.
"""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.analysis.induction import (
    LOOPS,
    has_loops,
    is_filled,
    row_update,
    steady_ops,
    varying_values,
)
from stridewise.analysis.periods import recovered
from stridewise.analysis.rounding import may_round_otherwise
from stridewise.ir import Block, Builder, Op, Rules, Value, ops
from stridewise.transform.floats.elementary import ELEMENTARY
from stridewise.transform.loops.primitives import declined, emitted, is_large, narrowed, replacing

INVARIANTS = Rules()
STACKS = Rules()

_COSTLY = {*ELEMENTARY.by_kind, ops.gather, ops.reduce, ops.reduce_runs, ops.reduce_window, ops.dot}
_COSTLY |= {ops.fft, ops.radix_sort, ops.matrix_routine}
_COSTLY -= {ops.sign, ops.is_finite}


def _holds_a_loop(op: Op) -> bool:
    return has_loops(Block(ops=[op]))


def _is_costly(op: Op) -> bool:
    """A scatter by a few indices becomes a formula, but one by a long list makes a pass over it."""
    is_list = op.kind is ops.scatter and is_large(op.operands[len(op.results)])
    is_copy = op.kind is ops.optimization_barrier and "in_order" in op.attributes
    return op.kind in _COSTLY or is_list or is_copy or _holds_a_loop(op)


def _hoisted(body: Block) -> list[Op]:
    """The costly ones among the steady ops, and all that those need."""
    needed, found = set[Value](), []
    for op in steady_ops(body)[::-1]:
        if _is_costly(op) or not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(op.inputs())
    return found[::-1]


def _only_if_entered(b: Builder, loop: Op, op: Op, values: dict[Value, Value]) -> None:
    """Clone an op of a loop's body before the loop, to run only if the loop makes a trip."""
    if loop.kind is ops.for_:
        is_entered = b(ops.less, *loop.operands[:2])
    else:
        (is_entered,) = b.inline(loop.regions[0], loop.operands)
    with b.region() as skipped:
        skipped.results = [b.like(0, result) for result in op.results]
    with b.region() as taken:
        taken.results = b.inline(Block([], [op], [*op.results]), [], dict(values))
    results = b.emit(ops.case, is_entered, regions=[skipped, taken])
    values.update(zip(op.results, results, strict=True))


@INVARIANTS.on(*LOOPS)
def hoist(b: Builder, loop: Op) -> Sequence[Value] | None:
    if not (hoisted := _hoisted(body := loop.regions[-1])):
        return None
    tests = (op for test in loop.regions[:-1] for op in test.ops)
    if any(map(_holds_a_loop, hoisted)) and any(map(may_round_otherwise, tests)):
        declined("hoisting", loop, "a copy of its test might not agree that it makes a trip")
        return None
    values: dict[Value, Value] = {}
    for op in hoisted:
        # An inner loop might never end on values that it was not meant to get.
        if _holds_a_loop(op):
            _only_if_entered(b, loop, op, values)
        else:
            b.clone(op, values)
    moved = {
        op: Block(results=[values[x] for x in op.results]) for op in filter(_is_costly, hoisted)
    }
    return emitted(b, loop, replacing(body, moved))


@STACKS.on(ops.for_)
def hoist_repeats(b: Builder, loop: Op) -> Sequence[Value] | None:
    """A stack whose rows are all the same becomes a broadcast.

    A gradient stacks the same indices at every trip, and index recovery cannot see into a stack.
    """
    (body,), carries = loop.regions, range(len(loop.results))
    steady = steady_ops(body)
    varying = varying_values(body, steady)
    rows = {k: op.operands[1] for k in carries if (op := row_update(body, k))}
    if rows := {k: row for k, row in rows.items() if row not in varying}:
        recovery = recovered(loop.inputs(), Block(ops=[loop]))
        rows = {k: row for k, row in rows.items() if is_filled(loop, k, recovery)}
    if not rows:
        return None
    once = b.inline(Block([], steady, [*rows.values()]), [])
    results = narrowed(b, loop, [k for k in carries if k not in rows])
    for k, row in zip(rows, once, strict=True):
        results[k] = b.broadcast(row, results[k].shape, range(len(row.shape)))
    return results
