"""Values that many shards need, and that none can make from its own part and its halos.

Each shard makes a small part. All shards gather all parts, and combine them in the same order, so
they agree to the bit, and take the same way through any loop that tests the result.

- A reduction or a product that sums over a sharded axis has a partial result from each shard.
  Large sums, such as the gradient of a matrix of weights, are added up on the way instead.
- A *probe*, such as `u[100, 7]`, comes from the shard that owns it. The others send zeros.

`u[1]` in `u.at[0].set(u[1])` is no probe, because only the shard that has it needs it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from stridewise.analysis.combiners import commutative_kind, reduced_by
from stridewise.analysis.commutativity import may_reorder
from stridewise.index import Shape
from stridewise.ir import BF16, BOOL, F16, F32, Block, Builder, Op, TileType, Value, ops
from stridewise.limits import FAR
from stridewise.transform.batches.batch_axis import copied_regions
from stridewise.transform.building import element, fitted
from stridewise.transform.sharding import boxes
from stridewise.transform.sharding.boxes import Piece, passed_on
from stridewise.transform.sharding.dataflow import Dataflow, read_as
from stridewise.transform.sharding.layouts import Layout, Mesh, NotLocalError, axes_of
from stridewise.transform.sharding.restriction import restricted


class Collection(NamedTuple):
    """How an op's results are made from parts, which differ along the mesh's `axes`."""

    axes: tuple[int, ...]
    layout: Layout  # of the results, and of each part
    types: Sequence[TileType]  # of a shard's parts, one for each result
    part: Callable[[int], Piece]  # by shard
    # Takes a builder, the parts stacked along a first axis, and the values that it `needs`.
    combine: Callable[[Builder, Sequence[Value], Sequence[Value]], Sequence[Value]]
    needs: Sequence[Value] = ()
    is_sum: bool = False  # If so, `combine` also takes a stack of just the parts' total.

    def gathered_bytes(self, mesh: Mesh) -> int:
        return mesh.count(self.axes) * sum(x.nbytes for x in self.types)


def _padded(piece: Piece, shape: Shape) -> Piece:
    """The piece with results of this shape, as the last shard of an uneven axis has less."""
    return Piece(piece.reads, lambda b, *xs: [fitted(b, x, shape) for x in piece.build(b, *xs)])


def own_part(mesh: Mesh, value: Value, layout: Layout, shard: int) -> Piece:
    piece = passed_on(value, mesh.owned(shard, value.shape, layout))
    return _padded(piece, mesh.local_shape(value.shape, layout))


class Collector:
    """Finds the collections of a function. Their results' `layouts` are set to what they give."""

    def __init__(self, mesh: Mesh, flow: Dataflow, layouts: dict[Value, Layout]) -> None:
        self.mesh, self.flow, self.layouts = mesh, flow, layouts
        self.found: dict[Op, Collection] = {}
        # For each value, the axes of the mesh along which all shards need the same elements of it.
        self._shared: dict[Value, set[int]] = defaultdict(set)

    def search(self, block: Block, destinations: Sequence[Layout]) -> None:
        self._keep(block.results, destinations)
        for op in reversed(block.ops):
            if op.kind in (ops.while_, ops.case):
                self._search_within(op)
                continue
            if found := self._summed(op) or self._probe(op):
                self.found[op] = found
                self.layouts.update(dict.fromkeys(op.results, found.layout))
                self._keep(found.needs, [()] * len(found.needs))
                continue
            shared = set().union(*(self._shared[x] for x in op.results), self._stretched(op))
            for value in self.flow.inputs(op):
                # A scalar steers all of its op: it is a start, a fill or an initial value.
                is_general = not value.shape and op.kind is not ops.broadcast
                own = self._axes(op.results[0]) if is_general else shared
                self._shared[value] |= (own | shared) - self._axes(value)

    def _search_within(self, op: Op) -> None:
        carried = [self.layouts[x] for x in op.results]
        for region in op.regions:
            is_test = op.kind is ops.while_ and region is op.regions[0]
            self.search(region, [()] if is_test else carried)
        self._keep(op.operands, carried if op.kind is ops.while_ else [()])

    def _keep(self, values: Iterable[Value], layouts: Iterable[Layout]) -> None:
        for value, layout in zip(values, layouts, strict=True):
            self._shared[value] |= set(range(len(self.mesh.shape))) - axes_of(layout)

    def _axes(self, value: Value) -> frozenset[int]:
        return axes_of(self.layouts[value])

    def _stretched(self, op: Op) -> set[int]:
        """The axes of the mesh along which a broadcast repeats its operand, over many places."""
        if op.kind is not ops.broadcast:
            return set()
        pairs = zip(op["axes"], op.operands[0].shape, strict=True)
        kept = {axis for axis, extent in pairs if extent > 1}
        cuts = enumerate(zip(self.layouts[op.result], op.result.shape, strict=True))
        return {k for axis, (axes, n) in cuts if axis not in kept and n >= FAR for k in axes}

    def _summed(self, op: Op) -> Collection | None:
        dtypes = [x.dtype for x in op.results]
        if op.kind is ops.reduce:
            shape, layout = op.operands[0].shape, self.layouts[op.operands[0]]
            summed, partial = op["axes"], boxes.reduction
        elif op.kind is ops.dot:
            shape = boxes.domain_of(op)
            layout = self._layout_of_product(op, len(shape))
            summed = range(len(op.result.shape), len(shape))
            # A product of 16-bit floats is rounded only once, as it is on one device.
            dtypes = [F32 if x in (F16, BF16) else x for x in dtypes]
            partial = functools.partial(boxes.product, dtype=dtypes[0])
        else:
            return None
        if not (axes := tuple(k for axis in sorted(summed) for k in layout[axis])):
            return None
        if op.kind is ops.reduce and any(layout[k] for k in summed[1:]) and not may_reorder(op):
            raise NotLocalError("its combiner may not commute, so shards cannot take turns", op=op)
        kept = tuple(cuts for axis, cuts in enumerate(layout) if axis not in summed)
        local = self.mesh.local_shape(op.results[0].shape, kept)

        def part(shard: int) -> Piece:
            return _padded(partial(op, self.mesh.owned(shard, shape, layout)), local)

        needs = op.inputs()[len(op.results) :] if op.kind is ops.reduce else ()
        adds = op.kind is ops.dot or commutative_kind(op.regions[0]) is ops.add
        types, combine = [TileType(local, x) for x in dtypes], functools.partial(_combined, op)
        return Collection(axes, kept, types, part, combine, needs, adds and dtypes[0] != BOOL)

    def _layout_of_product(self, dot: Op, rank: int) -> Layout:
        """The larger factor's cuts, and those of the other that go with them."""
        layout: list[tuple[int, ...]] = [()] * rank
        factors = zip(dot.operands, boxes.factor_axes(dot), strict=True)
        for factor, axes in sorted(factors, key=lambda pair: -pair[0].tile.size):
            for axis, cuts in zip(axes, self.layouts[factor], strict=True):
                if not layout[axis] and axes_of((*layout,)).isdisjoint(cuts):
                    layout[axis] = cuts
        return (*layout,)

    def _probe(self, op: Op) -> Collection | None:
        if not (read_as(op).sources and (inputs := self.flow.inputs(op))):
            return None
        result, source = op.result, max(inputs, key=lambda x: len(self._axes(x)))
        axes = tuple(sorted((self._shared[result] & self._axes(source)) - self._axes(result)))
        if not axes or not result.tile.size:
            return None
        mesh, layout = self.mesh, self.layouts[result]
        count = mesh.count(axes)  # Each shard receives a part from so many.
        if max(FAR, 2 * count) * result.tile.size > source.tile.size > FAR * count:
            return None  # To send so much would be to gather the array.
        owner, local = self._owner(op, source, axes), mesh.local_shape(result.shape, layout)

        def part(shard: int) -> Piece:
            if mesh.place(shard, axes) == owner:
                return own_part(mesh, result, layout, shard)
            return Piece([], lambda b: [b.constant(0, result.dtype, local)])

        types = [TileType(local, result.dtype)]
        return Collection(axes, layout, types, part, lambda b, xs, _: [element(b, xs[0], 0, owner)])

    def _owner(self, op: Op, source: Value, axes: tuple[int, ...]) -> int:
        """The place along these axes of the shard that has the middle of what a probe reads."""
        goal = own_part(self.mesh, op.result, self.layouts[op.result], 0)
        read = dict(restricted([op], [goal])[0].reads).get(source, ())
        layout = self.layouts[source]
        sizes, place = self.mesh.local_shape(source.shape, layout), {}
        for window, size, cuts in zip(read, sizes, layout, strict=False):
            place[cuts] = (window.start + window.size // 2) % window.extent // size
        shards = self.mesh.shards
        owner = next(x for x in shards if all(self.mesh.place(x, k) == n for k, n in place.items()))
        return self.mesh.place(owner, axes)


def _combined(
    op: Op, b: Builder, parts: Sequence[Value], needs: Sequence[Value]
) -> Sequence[Value]:
    if op.kind is ops.dot:
        kind = ops.or_ if op.result.dtype == BOOL else ops.add
        total = reduced_by(b, kind, parts[0], b.constant(0, parts[0].dtype), (0,))
        return [b.convert(total, op.result.dtype)]
    count = len(parts)
    captured: Mapping[Value, Value] = dict(zip(op.inputs()[count:], needs, strict=True))
    regions = copied_regions(b, op, {**captured})
    return b.emit(ops.reduce, *parts, *needs[:count], regions=regions, axes=(0,))
