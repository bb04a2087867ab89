"""Reductions over runs of a list, whose bounds are data. Each run has one thread and one store."""

from __future__ import annotations

import math

from stridewise import index as ix
from stridewise.ir import KINDS, Op
from stridewise.stages import terms
from stridewise.stages.graph import Graph
from stridewise.stages.layout import SHORT_ROW
from stridewise.stages.terms import REDUCTION_VARIABLE, Reduction, Slot

STEP = 32  # bytes of a run that are taken at once, where vectors lie along it


def define_runs(graph: Graph, op: Op) -> None:
    (values, bounds, neutral), (shape, dtype), kind = op.operands, op.result.tile, KINDS[op["op"]]
    (run, *rest), total = ix.position(shape), values.shape[0]
    stored = graph.array(graph.term(bounds), bounds.shape)
    start, stop = (ix.lookup(stored, [run + k], 0, total) for k in (0, 1))
    along_row = math.prod(shape[1:]) <= SHORT_ROW
    # A reduction has at least one step, and only whole ones. Elements beyond the run are masked.
    step = STEP // max(4, dtype.itemsize) if along_row else 1
    count = step * ix.floordiv(ix.maximum(stop - start, 1) + step - 1, step)
    k = ix.variable(REDUCTION_VARIABLE, 0, count.hi - 1)
    element = terms.at(graph.term(values), (start + k, *rest))
    element = terms.choice(ix.less(start + k, stop), element, graph.term(neutral))
    combined = terms.apply(kind, [Slot.make(dtype, 0), Slot.make(dtype, 1)], dtype)
    detail = 0, along_row, -(-total // shape[0])
    graph.values[op.result] = graph.define(
        Reduction.make(dtype, detail, (element, combined), (count,)), shape, range(len(shape))
    )
