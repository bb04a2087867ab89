"""Loop-invariant code motion, for what costs more to compute than to load.

Plain arithmetic and views stay in their loop. Hoisted, each would be one more array to read.
"""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.ir import Block, Builder, Op, Rules, Value, ops
from stridewise.passes.elementary import ELEMENTARY

INVARIANTS = Rules()

_COSTLY = {*ELEMENTARY.by_kind, ops.gather, ops.reduce, ops.reduce_window, ops.dot, ops.for_}
_COSTLY -= {ops.sign, ops.is_finite}


def steady_ops(body: Block) -> list[Op]:
    """Those that give the same results at every trip."""
    varying, steady = set(body.arguments), []
    for op in body.ops:
        if op.pure and varying.isdisjoint(op.inputs()):
            steady.append(op)
        else:
            varying.update(op.results)
    return steady


def _hoisted(body: Block) -> list[Op]:
    """The costly ones among the steady ops, and all that those need."""
    needed, found = set[Value](), []
    for op in steady_ops(body)[::-1]:
        if op.kind in _COSTLY or not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(op.inputs())
    # A `while` might not end, in a loop that would have made no trip.
    may_hang = any(x.kind is ops.while_ for x in Block(ops=found).walk())
    return [] if may_hang else found[::-1]


@INVARIANTS.on(ops.for_, ops.while_)
def hoist(b: Builder, loop: Op) -> Sequence[Value] | None:
    *tests, body = loop.regions
    if not (hoisted := _hoisted(body)):
        return None
    values: dict[Value, Value] = {}
    for op in hoisted:
        b.clone(op, values)
    costly = {op for op in hoisted if op.kind in _COSTLY}
    rest = Block(body.arguments, [op for op in body.ops if op not in costly], body.results)
    values = {x: values[x] for op in costly for x in op.results}
    regions = []
    for old in *tests, rest:
        with b.region(argument.type for argument in old.arguments) as new:
            new.results = b.inline(old, new.arguments, dict(values))
        regions.append(new)
    b.origin = loop.origin
    return b.emit(loop.kind, *loop.operands, regions=regions, **loop.attributes)
