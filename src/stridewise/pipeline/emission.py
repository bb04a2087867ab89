"""From a plan to the text of LLVM, which LLVM's threads compile as it is being written.

1. Lowering reports each task, piece and subroutine as soon as it has made all of it.
2. Its functions such as `exp` are expanded. It is printed at once, unless it is a small piece.
3. Its text goes to LLVM (`runtime/parts.py`), and in the IR only the name of its function stays.
4. What is left at the end is expanded and printed in the same way.

So while Python lowers the second nest of a group, LLVM is already compiling the first.
"""

from __future__ import annotations

import dataclasses

from stridewise.backend import cpu as backend
from stridewise.backend.llvm.writer import Module
from stridewise.ir import BF16, F16, Block, Op, Rules, TileType, expand, ops, remove_dead, rewrite
from stridewise.lower.cpu.outlining import Task, outlined
from stridewise.lower.cpu.plans import Nests, lower
from stridewise.pipeline.tracing import Trace, untraced
from stridewise.runtime import parts
from stridewise.schedule.plan import Plan
from stridewise.target import Target
from stridewise.transform.canonicalize import SAME_BITS
from stridewise.transform.floats.elementary import BY_SCALING, ELEMENTARY, WITHOUT_FMA
from stridewise.transform.floats.halves import halves


def emit(plan: Plan, target: Target, trace: Trace = untraced) -> str:
    """The trace sees each function that is printed early, and then the kernel without those."""
    splitter = parts.Splitter()
    module = backend.new_module(target, lambda text: parts.start(splitter.add(text)))

    def define(op: Op, task: Task | None) -> None:
        (region,) = op.regions
        if op.kind is ops.subroutine and backend.definition_in(op):
            return
        remove_dead(region)
        op.regions = (region := _expanded(region, target),)
        if op.kind is not outlined or sum(1 for _ in region.walk()) >= target.least_outlined:
            if trace is not untraced:
                trace("function", Block([*region.arguments, *region.captures()], region.ops))
            op.regions = (Block(region.arguments, [backend.define(module, op, task)]),)

    made = lower(plan, target, finished=define)
    trace("loops", made.function)
    return finish(made, target, trace, module)


def finish(
    made: Nests, target: Target, trace: Trace = untraced, module: Module | None = None
) -> str:
    """The text for some loops. A `module` has the functions that were printed before."""
    body = _expanded(made.function, target, trace)
    return backend.to_llvm(dataclasses.replace(made, function=body), target, module)


def _expanded(body: Block, target: Target, trace: Trace = untraced) -> Block:
    """The code with formulas in place of elementary functions and of arithmetic on halves."""
    every = [*body.walk()]
    types = {x.type for op in every for x in op.results}
    has_halves = any(isinstance(x, TileType) and x.dtype in (F16, BF16) for x in types)
    if not has_halves and ELEMENTARY.by_kind.keys().isdisjoint([op.kind for op in every]):
        return body
    functions = ELEMENTARY if target.has_fma else Rules(WITHOUT_FMA, ELEMENTARY)
    if target.scales_floats and target.vector_bytes == ops.CACHE_LINE:
        functions = Rules(BY_SCALING, functions)
    rules = Rules(SAME_BITS, halves(F16) if target.converts_f16 else halves(), functions)
    if has_halves:
        body = rewrite(body, rules)
    else:
        expand(body, rules, functions.by_kind)
    return trace("expand", body)
