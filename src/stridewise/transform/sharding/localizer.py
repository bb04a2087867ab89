"""A block of sharded arrays as segments, cut wherever shards must wait for each other.

1. The *cuts* are the collections, and the loops and branches that touch sharded arrays.
2. Take the cuts that wait for no other. One segment makes all that they need, and no more.
3. That segment also stores what later work would have to compute again. Views are never stored,
   but made again where they are read, so they cost no pass.
4. A last segment makes the block's results.

Values that are the same on all shards, and made from such values alone, are in no segment. One copy
of their code runs everywhere, so that all shards agree on them to the bit.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from stridewise.analysis.combiners import combiner_for
from stridewise.ir import Block, Op, TileType, Value, is_integral, ops, remove_dead
from stridewise.ir.ops import collectives
from stridewise.limits import LARGEST_GATHER
from stridewise.transform.sharding.boxes import Piece
from stridewise.transform.sharding.collections import Collection, Collector, own_part
from stridewise.transform.sharding.dataflow import Dataflow, read_as
from stridewise.transform.sharding.halos import Held
from stridewise.transform.sharding.layouts import Layout, Mesh, NotLocalError, axes_of
from stridewise.transform.sharding.restriction import restricted, values_of
from stridewise.transform.sharding.segments import SegmentBuilder, halos_of

SCALAR: Layout = ()
Scope: TypeAlias = dict[Value, Held]


class Localizer:
    """`layouts` has every value of the function, at any depth."""

    def __init__(self, function: Block, mesh: Mesh, layouts: Mapping[Value, Layout]) -> None:
        self.function, self.mesh, self.layouts = function, mesh, {**layouts}
        self._destinations = [layouts[x] for x in function.results]
        self.b, self.flow = SegmentBuilder(mesh), Dataflow(function)
        for value in (x for op in function.walk() for x in op.results):  # Some may be new.
            self.layouts.setdefault(value, ((),) * len(value.shape))
        collector = Collector(mesh, self.flow, self.layouts)
        collector.search(function, self._destinations)
        self.collections = collector.found

    def localized(self) -> Block:
        """The function that takes each shard's tiles of the arguments to those of the results."""
        arguments = self.function.arguments
        self.b.block.arguments = [Value(self.local_type(x)) for x in arguments]
        scope = self.holding(arguments, self.b.block.arguments, arguments)
        local = self.b.finish(self.made(self.function.results, self._destinations, scope))
        remove_dead(local)
        return local

    def local_type(self, value: Value) -> TileType:
        return TileType(self.mesh.local_shape(value.shape, self.layouts[value]), value.dtype)

    def is_cut(self, op: Op) -> bool:
        if op.kind not in (ops.while_, ops.case):
            return op in self.collections
        return any(any(self.layouts[x]) for x in (*op.inputs(), *op.results))

    def made(self, values: Sequence[Value], layouts: Sequence[Layout], scope: Scope) -> list[Value]:
        """Each shard's tiles of these values, in these layouts. `scope` gains what gets stored."""
        while cuts := [*filter(self.is_cut, self.flow.cone(values, scope))]:
            ready = [op for op in cuts if not self.waits(op, scope)]
            self._pass(ready, values, scope)
        return self._tiles(values, layouts, [], scope)

    def waits(self, cut: Op, scope: Scope) -> bool:
        return any(map(self.is_cut, self.flow.cone(self.flow.inputs(cut), scope)))

    def _pass(self, cuts: Sequence[Op], later: Sequence[Value], scope: Scope) -> None:
        """Make the results of cuts that wait for no others."""
        collections = {op: self.collections[op] for op in cuts if op in self.collections}
        controls = [op for op in cuts if op not in collections]
        taken = self._stored_for((x for op in controls for x in op.inputs()), scope)
        now = self.flow.cone([*taken, *(x for op in collections for x in op.results)], scope)
        done = {*scope, *(x for op in now for x in op.results)}
        after = {*done, *(x for op in controls for x in op.results)}
        reads = (x for op in self.flow.cone(later, after) for x in self.flow.inputs(op))
        fresh = done.difference(x for op in collections for x in op.results)
        kept = self._stored_for([*taken, *(x for x in (*later, *reads) if x in fresh)], scope)
        layouts = [self.layouts[x] for x in kept]
        tiles = self._tiles(kept, layouts, [*collections.values()], scope)
        scope.update(zip(kept, map(Held, tiles, layouts), strict=False))
        parts = iter(tiles[len(kept) :])
        for op in collections:
            self.b.origin = op.origin
            self.combine(op, [self.gathered(op, next(parts)) for _ in op.results], scope)
        for op in controls:
            results = (self.loop if op.kind is ops.while_ else self._branch)(op, scope)
            scope.update(self.holding(op.results, results, op.results))

    def gathered(self, op: Op, part: Value) -> Value:
        """The parts of a collection from all shards, or their total, along a new first axis."""
        b, collection = self.b, self.collections[op]
        groups, part = self.mesh.groups(collection.axes), b.reshape(part, (1, *part.shape))
        if not collection.is_sum or len(groups[0]) * part.tile.nbytes <= LARGEST_GATHER:
            return b(collectives.all_gather, part, groups=groups)
        adds = combiner_for(b, ops.add, part.dtype)
        return b(collectives.all_reduce, part, regions=[adds], groups=groups)

    def combine(self, op: Op, parts: Sequence[Value], scope: Scope) -> None:
        collection = self.collections[op]
        needs = self._tiles(collection.needs, [()] * len(collection.needs), [], scope)
        scope.update(self.holding(op.results, collection.combine(self.b, parts, needs), op.results))

    def holding(
        self, values: Iterable[Value], tiles: Iterable[Value], like: Iterable[Value]
    ) -> Scope:
        triples = zip(values, tiles, like, strict=True)
        return {value: Held(tile, self.layouts[model]) for value, tile, model in triples}

    def _stored_for(self, values: Iterable[Value], scope: Scope) -> list[Value]:
        """The values to store, from which these can be had for next to nothing.

        A value that is made from sharded ones, but is not sharded itself, is never stored. Only
        some shards may be able to make it.
        """
        pending, seen, found = [*values], set[Value](), []
        spread = {x: axes_of(held.layout) for x, held in scope.items()}
        for op in self.flow.cone(pending, scope):
            axes = frozenset[int]().union(*(spread[x] for x in self.flow.inputs(op)))
            spread.update(dict.fromkeys(op.results, axes))
        while pending:
            if (value := pending.pop()) in seen or value in scope or not (maker := value.op):
                continue
            seen.add(value)
            copies = (ops.gather, ops.dynamic_update_slice, ops.concatenate)
            is_view = read_as(maker).sources and maker.kind not in copies
            is_index = not spread[value] and is_integral(value.dtype) and maker.kind.elementwise
            is_partial = not spread[value] <= axes_of(self.layouts[value])
            if is_view or is_index or is_partial or not self.flow.inputs(maker):
                pending += self.flow.inputs(maker)
            else:
                found.append(value)
        return found

    def _tiles(
        self,
        values: Sequence[Value],
        layouts: Sequence[Layout],
        collections: Sequence[Collection],
        scope: Scope,
    ) -> list[Value]:
        """Tiles of values that wait for no cut, and after them the parts of the collections."""
        pairs = [*zip(values, layouts, strict=True)]
        tiles = {pair: self._at_hand(*pair, scope) for pair in pairs}
        missing, parts = [pair for pair, tile in tiles.items() if not tile], iter(list[Value]())
        if missing or collections:
            goals = [
                [
                    *(own_part(self.mesh, *x, shard) for x in missing),
                    *(x.part(shard) for x in collections),
                ]
                for shard in self.mesh.shards
            ]
            parts = iter(self.segment(goals, scope))
            tiles.update(zip(missing, parts, strict=False))
        return [*filter(None, map(tiles.get, pairs)), *parts]

    def _at_hand(self, value: Value, layout: Layout, scope: Scope) -> Value | None:
        """A value's tile, if that takes no segment."""
        if value in scope and scope[value].layout == layout:
            return scope[value].tile
        if any(layout):
            return None
        cone = self.flow.cone([value], scope)
        leaves = Block([], cone, [value]).captures()
        if any(x not in scope or any(scope[x].layout) for x in leaves):
            return None
        return self.b.inline(Block(leaves, cone, [value]), [scope[x].tile for x in leaves])[0]

    def segment(self, goals: Sequence[Sequence[Piece]], scope: Scope) -> Sequence[Value]:
        """Have each shard make its goals."""
        cone = self.flow.cone(values_of([goal for own in goals for goal in own]), scope)
        pieces, excessive = zip(*(restricted(cone, own) for own in goals), strict=True)
        try:
            return self.b.segment(pieces, scope)
        except NotLocalError as error:
            mixing = (op for own in excessive for op in own)
            sharded = (op for op in mixing if any(any(self.layouts[x]) for x in op.inputs()))
            error.op = next(sharded, None) or next(filter(self._reads_far, cone), None)
            raise

    def _reads_far(self, op: Op) -> bool:
        """Whether an op is not local even if its inputs are stored, as the `T` in `u + u.T`."""
        reads = []
        for shard in self.mesh.shards:
            goals = [own_part(self.mesh, x, self.layouts[x], shard) for x in op.results]
            reads.append(restricted([op], goals)[0].reads)
        if not any(any(self.layouts[x]) for x in op.results):
            # Perhaps only its owner needs such a result, as with `u[0]`. So blame only an op that
            # no shard can run, because it takes all of a sharded axis.
            axes = (pair for x, box in reads[0] for pair in zip(box, self.layouts[x], strict=True))
            return any(window.is_whole and cuts for window, cuts in axes)
        try:
            halos_of(self.mesh, reads, self.layouts)
        except NotLocalError:
            return True
        return False

    def _branch(self, op: Op, scope: Scope) -> Sequence[Value]:
        (choice,), layouts = self._tiles(op.operands, [()], [], scope), self._layouts(op.results)
        arms = (functools.partial(self.made, arm.results, layouts, {**scope}) for arm in op.regions)
        return self.b.switch(choice, *arms)

    def _layouts(self, values: Iterable[Value]) -> list[Layout]:
        return [self.layouts[x] for x in values]

    def loop(self, loop: Op, scope: Scope) -> Sequence[Value]:
        layouts, regions = self._layouts(loop.results), []
        initials = self._tiles(loop.operands, layouts, [], scope)
        for old, wanted in zip(loop.regions, ([SCALAR], layouts), strict=True):
            with self.b.region(x.type for x in initials) as new:
                inner = scope | self.holding(old.arguments, new.arguments, loop.results)
                new.results = self.made(old.results, wanted, inner)
            regions.append(new)
        self.b.origin = loop.origin
        return self.b.emit(ops.while_, *initials, regions=regions)
