"""A sum or an `exp` that the source spells twice is computed once, as XLA would compute it.

A region shares its own equal ops. But in `dist(x) <= sort(dist(x))[k]` the sort may stay with XLA.
Then the two copies lie in different regions, or one is XLA's, and they may round differently.

1. Copy the function with a builder, which gives equal ops the same results.
2. In the source, let the users of a later op take the results of the first one in its block.

Plain arithmetic is left alone, as it costs less to repeat than to store.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from stridewise import frontend
from stridewise.analysis.rounding import has_free_order
from stridewise.ir import Block, Builder, Op, Value, ops
from stridewise.transform.legalize.limits import is_contested
from stridewise.transform.partition import obstacle
from stridewise.xla.preparation import ARGUMENT


def share_repeats(program: frontend.Program) -> bool:
    """Edit the source of a function that may be divided, and say whether there was any repeat."""
    function, handles = program.function, program.handles
    if not (any(map(obstacle, function.ops)) or any(map(is_contested, function.walk()))):
        return False
    for later, first in (found := [*_repeats(function, handles)]):
        handles[later].replace_all_uses_with(handles[first])
    return bool(found)


class _Numbering(Builder):
    def clone(self, op: Op, values: dict[Value, Value]) -> None:
        """Arrays that become arguments again may change, so their equality proves nothing."""
        if op.kind is not ops.constant or ARGUMENT not in op.origin.op.attributes:
            super().clone(op, values)


def _repeats(function: Block, named: Container[Value]) -> Iterator[tuple[Value, Value]]:
    """Pairs of `named` values of one block, of which the first repeats the second."""
    copies: dict[Value, Value] = {}
    _Numbering().inline(function, function.arguments, copies)
    for block in function, *(region for op in function.walk() for region in op.regions):
        delicate = (op for op in block.ops if op.kind in ops.APPROXIMATED or has_free_order(op))
        sources, firsts = {op.origin.outermost for op in delicate}, dict[Value, Value]()
        for x in (x for op in block.ops if op.origin.outermost in sources for x in op.results):
            if x in named and (first := firsts.setdefault(copies[x], x)) is not x:
                yield x, first
