"""A segment: an exchange of halos, and then work for which no shard needs any other.

1. Each shard has a piece. Exchange the halos of whatever the pieces read.
2. Build each shard's piece. Most come out alike, apart from their parameters.
3. Emit each distinct program once, in a branch on the shard's number.

A periodic stencil has one program for all shards. With walls there are three: for the first shard,
for the last, and for those between. None of them tests in its loops where it lies.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from stridewise.ir import (
    I32,
    Block,
    DType,
    Literal,
    Rewriter,
    Value,
    ops,
    remove_dead,
    to_text,
)
from stridewise.ir.ops import collectives
from stridewise.limits import MOST_VARIANTS
from stridewise.transform.building import element
from stridewise.transform.sharding.boxes import Piece, Read
from stridewise.transform.sharding.builder import ShardBuilder
from stridewise.transform.sharding.dataflow import WRITE_OUT
from stridewise.transform.sharding.halos import Halos, Held, Sides
from stridewise.transform.sharding.layouts import Box, Layout, Mesh, NotLocalError


def halos_of(
    mesh: Mesh, reads: Sequence[Iterable[Read]], layouts: Mapping[Value, Layout]
) -> dict[Value, Halos]:
    """For each value that some shard reads."""
    wanted: dict[Value, dict[int, Box]] = defaultdict(dict)
    for shard, own in enumerate(reads):
        for value, box in own:
            wanted[value][shard] = box
    return {value: Halos(mesh, value, layouts[value], boxes) for value, boxes in wanted.items()}


class SegmentBuilder(Rewriter):
    """Builds the function that every shard runs."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(WRITE_OUT)
        self.mesh, self._shard = mesh, self(collectives.shard_number)

    def lookup(self, entries: Sequence[int], dtype: DType = I32) -> Value | int:
        """The running shard's entry of a list that has one for every shard."""
        if len({*entries}) == 1:
            return entries[0]
        table = self(ops.constant, value=Literal(np.array(entries, dtype)))
        return element(self, table, 0, self._shard)

    def segment(self, pieces: Sequence[Piece], held: Mapping[Value, Held]) -> Sequence[Value]:
        """Have each shard do its piece. All pieces must give results of the same types."""
        halos = halos_of(
            self.mesh, [x.reads for x in pieces], {x: each.layout for x, each in held.items()}
        )
        parts = {x: each.exchanged(self, held[x].tile, self.lookup) for x, each in halos.items()}
        given = [part for each in parts.values() for part in each.values()]
        programs: dict[str, Block] = {}
        members: dict[str, dict[int, list[int]]] = defaultdict(dict)
        for shard, piece in enumerate(pieces):
            program, parameters = _program(shard, piece, halos, parts)
            programs.setdefault(text := to_text(program), program)
            members[text][shard] = parameters
        if len(programs) > MOST_VARIANTS:
            raise NotLocalError(f"its shards would need {len(programs)} different programs")

        def arm(text: str) -> list[Value]:
            program, own = programs[text], members[text]
            rows = (own.get(shard, own[min(own)]) for shard in self.mesh.shards)
            columns = zip(program.arguments[len(given) :], *rows, strict=True)
            numbers = [(self.lookup(column, x.dtype), x.dtype) for x, *column in columns]
            values = (
                x if isinstance(x, Value) else self.constant(x, dtype) for x, dtype in numbers
            )
            return self.inline(program, [*given, *values])

        texts = {shard: text for text, own in members.items() for shard in own}
        choice = self.lookup([[*programs].index(texts[shard]) for shard in self.mesh.shards])
        if isinstance(choice, int):
            return arm(*programs)
        return self.switch(choice, *(functools.partial(arm, text) for text in programs))


def _program(
    shard: int,
    piece: Piece,
    halos: Mapping[Value, Halos],
    parts: Mapping[Value, Mapping[Sides, Value]],
) -> tuple[Block, list[int]]:
    """A function of all the parts and then of its parameters, and the values of those."""
    b = ShardBuilder()
    own = {x: {at: Value(part.type) for at, part in each.items()} for x, each in parts.items()}
    reads = [halos[value].assembled(b, shard, own[value]) for value, _ in piece.reads]
    program = b.finish(piece.build(b, *reads))
    remove_dead(program)
    used = {*program.captures()}
    parameters = {x: number for x, number in b.parameters.items() if x in used}
    program.arguments = [*(x for each in own.values() for x in each.values()), *parameters]
    return program, [*parameters.values()]
