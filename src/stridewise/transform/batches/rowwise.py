"""Values that are computed row by row, built again for other rows.

1. Walk back from some values for as long as the first axis is a batch axis of each op, and runs
   with the first axis of its operands. The walk ends at the leaves.
2. Given the leaves for other rows, emit those ops again with the new length.
3. If the new rows lie along several axes, add those axes by widening.

For `2 * x[i].max(1)`, the one leaf is i. Given `i.reshape(m, 3)`, the result has that shape too.
"""

from __future__ import annotations

from collections.abc import Callable

from stridewise.analysis.independence import operand_axes
from stridewise.analysis.rounding import has_free_order
from stridewise.analysis.variation import Variation
from stridewise.index import Shape
from stridewise.ir import Builder, Op, TileType, Value, ops
from stridewise.limits import DEEPEST_RECURSION
from stridewise.transform.batches.batch_axis import copied_regions, resized, widened


class Rowwise:
    """The `ops` that make some values row by row, and the `leaves` that they start from.

    A value for which `stop` holds is a leaf, however it is made. So is a sum of floats, since
    a copy might round otherwise. Rebuild floats only after `contract`; see `analysis/rounding.py`.
    """

    def __init__(self, *roots: Value, stop: Callable[[Value], bool] = lambda _: False) -> None:
        self.leaves: list[Value] = []
        self.ops: list[Op] = []
        self._roots, self._stop, self._seen = roots, stop, set[Value]()
        for root in roots:
            self._visit(root, DEEPEST_RECURSION)

    def _visit(self, value: Value, depth: int) -> None:
        if value in self._seen:
            return
        self._seen.add(value)
        op = value.op
        is_plain = op and depth and len(op.results) == 1 and op.kind is not ops.scatter
        axes = operand_axes(op, 0) if op and is_plain and not self._stop(value) else None
        if not op or axes is None or any(axes) or has_free_order(op):
            self.leaves.append(value)
            return
        for operand, axis in zip(op.operands, axes, strict=True):
            if axis == 0:
                self._visit(operand, depth - 1)
        self.ops.append(op)

    def rebuilt(self, b: Builder, lead: Shape, leaf: Callable[[Value], Value]) -> list[Value]:
        """The values with the axes `lead` in place of their first, given each leaf in that form."""
        *outer, length = lead
        inner = Builder(TileType((length, *x.shape[1:]), x.dtype) for x in self.leaves)
        new = dict(zip(self.leaves, inner.block.arguments, strict=True))
        for op in self.ops:
            pairs = zip(op.operands, operand_axes(op, 0) or (), strict=True)
            operands = [x if axis is None else new[x] for x, axis in pairs]
            regions = copied_regions(inner, op, {})
            new[op.result] = inner(op.kind, *operands, regions=regions, **resized(op, 0, length))
        block = inner.finish(new[root] for root in self._roots)
        for size in reversed(outer):
            block = widened(block, Variation(block, block.arguments), size)
        return b.inline(block, [*map(leaf, self.leaves)])
