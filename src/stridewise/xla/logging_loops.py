"""A loop that calls back every so many trips stays with XLA, but the trips between need not.

    while test:                        while test:
        u = step(u)                        u = step(u); log(u) if t % 20 == 0
        log(u) if t % 20 == 0              while test and t < the next multiple of 20:
                                               u = step(u)

The inner loop has no effect, so it becomes our code, and is blocked in time.
"""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir

from stridewise.backend import stablehlo
from stridewise.ir import I64, Block, Builder, Op, Tile, ops
from stridewise.passes.formula import Formula
from stridewise.passes.partition import obstacle
from stridewise.passes.periodic_branches import Rhythm, rhythms, trips_between
from stridewise.xla.loops import BODY, TEST, set_operands, terminator


def split_logging_loops(function: Block) -> bool:
    """Edit the source of a function, and say whether there was anything to edit."""
    found = [
        (loop, *first)
        for loop in function.walk()
        if loop.kind is ops.while_ and obstacle(loop) and not loop.origin.calls
        for first in [*rhythms(loop)][:1]
        if _has_plain_trips(loop, first[1])
    ]
    for loop, counter, rhythm in reversed(found):
        with loop.origin.op.location:
            _add_inner_loop(loop, counter, rhythm)
    return bool(found)


def _has_plain_trips(loop: Op, rhythm: Rhythm) -> bool:
    """Whether all of the test and of a usual trip could be our code."""
    test, body = loop.regions
    usual = (op for branch, arm in rhythm.arms.items() for op in branch.regions[arm].ops)
    others = (op for op in (*test.ops, *body.ops) if op not in rhythm.arms)
    are_cases = all(op.origin.name == "stablehlo.case" for op in rhythm.arms)
    return are_cases and not any(map(obstacle, (*usual, *others)))


def _add_inner_loop(loop: Op, counter: int, rhythm: Rhythm) -> None:
    source = loop.origin.op
    end, places = terminator(source, BODY), [op.operation for op in source.regions[BODY].blocks[0]]
    carries = list(end.operands)
    inner = source.clone(ip=ir.InsertionPoint(end)).operation
    set_operands(inner, carries)
    set_operands(end, list(inner.results))

    copies = [op.operation for op in inner.regions[BODY].blocks[0]]
    for branch, arm in rhythm.arms.items():
        _take_arm(copies[places.index(branch.origin.op)], arm)

    dtype = loop.operands[counter].dtype
    b = Builder([Tile((), dtype)])
    now = Formula(b, b.convert(b.block.arguments[0], I64))
    following = b.finish([(now + trips_between(now, rhythm)).to(dtype).value])
    with ir.InsertionPoint(inner):
        (limit,) = stablehlo.write(following, {following.arguments[0]: carries[counter]})

    b, verdict = Builder([Tile((), dtype)] * 2), terminator(inner, TEST)
    is_before = b.finish([b(ops.less, *b.block.arguments)])
    handles = inner.regions[TEST].blocks[0].arguments[counter], limit
    with ir.InsertionPoint(verdict):
        both = [
            *verdict.operands,
            *stablehlo.write(is_before, dict(zip(is_before.arguments, handles, strict=True))),
        ]
        set_operands(verdict, ir.Operation.create("stablehlo.and", [both[0].type], both).results)


def _take_arm(branch: Any, arm: int) -> None:
    *body, last = (op.operation for op in branch.regions[arm].blocks[0])
    for op in body:
        op.move_before(branch)
    for old, new in zip(branch.results, last.operands, strict=True):
        old.replace_all_uses_with(new)
    branch.erase()
