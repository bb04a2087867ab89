"""What each op of a function reads, once its proved gathers and scatters are slices."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from stridewise.analysis.induction import has_loops
from stridewise.ir import (
    Block,
    Builder,
    Op,
    OpKind,
    Rules,
    Value,
    is_integral,
    ops,
    remove_dead,
    rewrite,
)
from stridewise.transform.canonicalize import CANONICALIZE
from stridewise.transform.loops.counted_loops import COUNT_LOOPS
from stridewise.transform.loops.invariants import STACKS
from stridewise.transform.loops.redundancy import drop_dead_carries
from stridewise.transform.slicing import decide

# A gather or a scatter whose region makes its results by slices. It stays one op, because only its
# own inputs and results have known layouts.
sliced = OpKind(
    "sliced", lambda regions, **_: regions[0].signature[1], lambda regions, **_: regions[0]()
)
WRITE_OUT = Rules()


@WRITE_OUT.on(sliced)
def write_out_slices(b: Builder, op: Op) -> Sequence[Value]:
    return b.inline(op.regions[0], [])


def read_as(op: Op) -> OpKind:
    """The kind that an op had in the program."""
    return op["was"] if op.kind is sliced else op.kind


def _see_through_stacks(block: Block) -> None:
    """Make without their loop the integers that it stacks, if they are the same at every trip.

    A gradient saves its indices so. Each result stays the same value, and only gets another maker.
    """
    for loop in [op for op in block.ops if op.regions]:
        for region in loop.regions:
            _see_through_stacks(region)
        stacks = [x for x in loop.results if x.shape and is_integral(x.dtype)]
        if loop.kind is not ops.while_ or not stacks:
            continue
        counted = rewrite(Block([], [loop], stacks), Rules(CANONICALIZE, COUNT_LOOPS, STACKS))
        for old, new in zip(stacks, counted.results, strict=True):
            remove_dead(part := Block([], [*counted.ops], [new]))
            if not has_loops(part):
                b = Builder(share=False)
                b.origin = loop.origin
                copy = b(ops.reshape, *b.inline(part, []), shape=old.shape).op
                assert copy
                loop.results = tuple(Value(x.type, loop) if x is old else x for x in loop.results)
                copy.results, old.op, place = (old,), copy, block.ops.index(loop)
                block.ops[place:place] = b.block.ops


class Dataflow:
    """It changes the function in place. Loops lose the carries that held only indices."""

    def __init__(self, function: Block) -> None:
        _see_through_stacks(function)
        for decision in decide(function):
            if block := decision.replacement:
                op = decision.op
                op.attributes = {"was": op.kind}
                op.kind, op.operands, op.regions = sliced, (), (block,)
        drop_dead_carries(function)
        self._order = {op: number for number, op in enumerate(function.walk())}
        self._inputs: dict[Op, list[Value]] = {}

    def inputs(self, op: Op) -> list[Value]:
        if op not in self._inputs:
            self._inputs[op] = op.inputs()
        return self._inputs[op]

    def cone(self, roots: Iterable[Value], known: Container[Value]) -> list[Op]:
        """In order, the ops that make these values from the known ones and from arguments."""
        found, pending = set[Op](), [*roots]
        while pending:
            if (value := pending.pop()) not in known and value.op and value.op not in found:
                found.add(value.op)
                pending += self.inputs(value.op)
        return sorted(found, key=self._order.__getitem__)
