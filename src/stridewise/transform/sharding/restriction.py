"""The part of a computation that one shard needs, found by going back from what it must make.

1. Take the ops in reverse order. The box of each is the hull of all that is read of its results.
2. The op's rule turns that into boxes of its operands, until only values at hand are read.
3. To build, go forwards, and cut each read from the box that was made.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from stridewise.ir import Op, Value
from stridewise.transform.sharding.boxes import Piece, Read, making, passed_on
from stridewise.transform.sharding.builder import ShardBuilder
from stridewise.transform.sharding.dataflow import sliced
from stridewise.transform.sharding.layouts import Box, hull, shape_of, whole


def restricted(cone: Sequence[Op], goals: Sequence[Piece]) -> tuple[Piece, list[Op]]:
    """One piece that makes all the goals from values outside the cone, each of them read once.

    The ops that come with it had to make more than was asked of them, the last one first.
    """
    wanted: dict[Value, set[Box]] = defaultdict(set)
    steps, excessive = list[tuple[Op, Sequence[Box], Piece]](), []

    def note(piece: Piece) -> None:
        for value, box in piece.reads:
            if value.tile.size:
                wanted[value].add(box)

    for goal in goals:
        note(goal)
    for op in reversed(cone):
        asked = {x: wanted.pop(x) for x in op.results if x in wanted}
        if not asked:
            continue
        if len({x.shape for x in op.results}) > 1:  # as in a loop, which is made whole
            box, made = whole(op.results[0].shape), [whole(x.shape) for x in op.results]
            _, piece = making(op, box)
        else:
            box = hull(set().union(*asked.values()))
            if op.kind is sliced:
                (block,) = op.regions
                own = [passed_on(x, box) for x in block.results]
                (piece, inner), larger = restricted(block.ops, own), box
                excessive += [op] * bool(inner)
            else:
                larger, piece = making(op, box)
            made = [larger] * len(op.results)
        excessive += [op] * (made[0] != box)
        steps.append((op, made, piece))
        note(piece)
    reads = [(value, hull(boxes)) for value, boxes in wanted.items()]

    def build(b: ShardBuilder, *given: Value) -> list[Value]:
        held = {value: (tile, box) for (value, box), tile in zip(reads, given, strict=True)}

        def run(piece: Piece) -> Sequence[Value]:
            return piece.build(b, *(_taken(b, held, read) for read in piece.reads))

        for op, made, piece in reversed(steps):
            b.origin = op.origin or b.origin
            held.update(zip(op.results, zip(run(piece), made, strict=True), strict=True))
        return [value for goal in goals for value in run(goal)]

    return Piece(reads, build), excessive


def _taken(b: ShardBuilder, held: Mapping[Value, tuple[Value, Box]], read: Read) -> Value:
    value, box = read
    if not value.tile.size:
        return b.constant(0, value.dtype, shape_of(box))
    return b.cut(*held[value], box)


def values_of(pieces: Collection[Piece]) -> list[Value]:
    return [*dict.fromkeys(value for piece in pieces for value, _ in piece.reads)]
