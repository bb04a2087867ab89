"""A sweep as loop-level IR:

parallel over tiles:
  for each front:
    for each nest that has row `front - lag` in this tile's reach:
      for each row of its band: compute it, and send out what the tile owns
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from stridewise import index as ix
from stridewise.index import Expr, Index
from stridewise.ir import INDEX, U8, Buffer, DType, Value, ops
from stridewise.loops import terms
from stridewise.loops.forecasts import Forecaster, Hints
from stridewise.loops.frame import Frame, View
from stridewise.loops.intervals import NOWHERE_ELSE, Interval
from stridewise.loops.plan import Nest, Stage, Sweep, framed
from stridewise.loops.rings import Ring
from stridewise.loops.row import ROW, Row
from stridewise.loops.rows import RowEmitter
from stridewise.loops.speculation import Assumptions
from stridewise.loops.streams import is_streamed, prefetches
from stridewise.loops.target import Target
from stridewise.loops.terms import Array, Source, Term

LARGEST_INLINE = 64  # elements of a sweep that is not worth a call


class SweepEmitter:
    def __init__(
        self,
        sweep: Sweep,
        frame: Frame,
        views: Callable[[Array], View],
        target: Target,
        forecaster: Forecaster | None,
    ) -> None:
        """Only a block of a tile kernel has a forecaster."""
        self.sweep, self.frame, self.views, self.target = sweep, frame, views, target
        self.rows = RowEmitter(frame, target)
        self.rings: dict[Source, Ring] = {}
        self.corner: Index = (ix.ZERO,) * len(sweep.extents)
        self.last = len(sweep.extents) - 1
        self.streamed = {stage for stage in sweep.stages if is_streamed(sweep, stage, target)}
        self.prefetches = prefetches(sweep, target)
        self.forecaster = forecaster
        self.hints: Hints = {}
        self.assumed: Mapping[Stage, Assumptions] = {}
        self.at_edge = False

    def emit(self, allocate: Callable[[int, DType], Value]) -> None:
        """`allocate` gives memory for the rings of a sweep that stays on this thread."""
        b, sweep, frame = self.frame.builder, self.sweep, self.frame
        for array in (*sweep.reads, *sweep.writes):
            if isinstance(array, Array):
                self.views(array)
        count = math.prod(sweep.counts)
        if count == 1 and max(math.prod(sweep.extents), len(sweep.rings)) <= LARGEST_INLINE:
            self._tile(ix.ZERO, lambda size, dtype: b(ops.local, size=size, dtype=dtype))
            return
        if self.forecaster:
            self._in_a_block(self.forecaster, allocate)
            return
        used = 0

        def carve(size: int, dtype: DType) -> Value:
            nonlocal used
            offset, nbytes = used, size * dtype.itemsize
            used += nbytes + -nbytes % ops.CACHE_LINE
            return b(ops.carve, task.arguments[1], offset=offset, dtype=dtype, size=size)

        with b.region([INDEX, Buffer(U8)]) as task:
            self._tile(frame.bind(task.arguments[0], 0, count - 1), carve)
        b.emit(ops.parallel, count=count, grain=sweep.grain, scratch=used, regions=[task])

    def _in_a_block(self, forecaster: Forecaster, allocate: Callable[[int, DType], Value]) -> None:
        """A tile with several rows has a version for when all of it is inside its arrays."""
        sweep = self.sweep
        views: dict[Source, View] = {x: self.views(x) for x in sweep.reads if isinstance(x, Array)}
        located = terms.Redirection(lambda array, at: terms.read(views[array], at)).expr
        self.hints = forecaster.hints(sweep, located)
        whole = {
            stage: Assumptions.of_stage(stage).straighten().satisfy()
            for stage in sweep.stages
            if math.prod(sweep.extents[:-1]) > 1 or stage.is_fold
        }
        test = located(ix.all_of(each.test for each in whole.values()))

        def tiles(assumed: Mapping[Stage, Assumptions], *, at_edge: bool) -> None:
            self.assumed, self.at_edge = assumed, at_edge
            with self.frame.loop(ix.ZERO, ix.const(math.prod(sweep.counts))) as number:
                self._tile(number, allocate)

        arms = [functools.partial(tiles, whole, at_edge=False)]
        arms += [functools.partial(tiles, {}, at_edge=True)] if test is not ix.TRUE else []
        self.rows.cases([test], arms)

    def _is_flushed(self, nest: Nest, stage: Stage) -> bool:
        """Whether a stored stage goes by way of its ring, because it computes more than it owns."""
        if not stage.store or stage.is_update:
            return False
        beyond = any(
            self.sweep.is_cut(k) and reach != NOWHERE_ELSE for k, reach in enumerate(nest.reach)
        )
        return (
            stage in self.streamed
            or self.sweep.overwrites
            or beyond
            or (self.sweep.is_cut(self.last) and bool(self.sweep.rings))
        )

    def _tile(self, number: Expr, allocate: Callable[[int, DType], Value]) -> None:
        sweep, frame = self.sweep, self.frame
        place = ix.unflatten(number, sweep.counts)
        self.corner = tuple(frame.fix(k) * n for k, n in zip(place, sweep.tile, strict=True))
        for nest in sweep.nests:
            for stage in nest.stages:
                if stage in sweep.rings or self._is_flushed(nest, stage):
                    rows = sweep.rings.get(stage)
                    self.rings[stage] = Ring(
                        sweep, nest, stage, rows or 1, allocate, staging=not rows
                    )
        start = self.corner[0] + min(nest.reach[0].low + nest.lag for nest in sweep.nests)
        stop = self._end(0) + max(nest.reach[0].high + nest.lag for nest in sweep.nests)
        with frame.loop(start, stop) as front:
            for nest in sweep.nests:
                row = front - nest.lag
                lowest, highest = start - nest.lag, stop - nest.lag
                first, end = self._range(nest, 0)
                tests = [ix.nonnegative(row - first)] if (first - lowest).hi > 0 else []
                tests += [ix.less(row, end)] if (highest - end).hi > 0 else []
                with frame.when(ix.all_of(tests)), self._located(nest, 0, row) as (real, row):
                    self._band(nest, (real,), (row,))

    def _end(self, axis: int) -> Expr:
        return ix.minimum(self.corner[axis] + self.sweep.tile[axis], self.sweep.extents[axis])

    def _range(self, nest: Nest, axis: int) -> tuple[Expr, Expr]:
        """What the tile computes of a nest along an axis, not yet wrapped round."""
        span, reach = nest.spans[axis], nest.reach[axis]
        if not self.sweep.is_cut(axis):
            return ix.const(span.start), ix.const(span.stop)
        start, stop = self.corner[axis] + reach.low, self._end(axis) + reach.high
        if self.sweep.wraps[axis]:
            return start, stop
        return ix.maximum(start, span.start), ix.minimum(stop, span.stop)

    @contextlib.contextmanager
    def _located(self, nest: Nest, axis: int, unwrapped: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The real coordinate and the unwrapped one, if the nest has such a row."""
        frame, span = self.frame, nest.spans[axis]
        if not (self.sweep.wraps[axis] and self.sweep.is_cut(axis)):
            real = frame.fix(unwrapped, span.start, span.stop - 1)
            yield real, real
            return
        real = ix.mod(unwrapped, self.sweep.extents[axis])
        with frame.when(ix.inside(real, span.start, span.stop)):
            yield (
                ix.const(span.start)
                if len(span) == 1
                else frame.fix(real, span.start, span.stop - 1),
                unwrapped,
            )

    def _band(self, nest: Nest, real: Index, unwrapped: Index) -> None:
        frame, axis = self.frame, len(real)
        start, stop = self._range(nest, axis)
        if axis < self.last:
            with frame.loop(start, stop) as row, self._located(nest, axis, row) as (here, row):
                self._band(nest, (*real, here), (*unwrapped, row))
            return
        span, circle = nest.spans[axis], self.sweep.extents[axis]
        turns = (
            (start.lo // circle, (stop.hi - 1) // circle + 1) if self.sweep.wraps[axis] else (0, 1)
        )
        with frame.loop(ix.const(turns[0]), ix.const(turns[1])) as turn:
            start, stop = (
                ix.maximum(start - turn * circle, span.start),
                ix.minimum(stop - turn * circle, span.stop),
            )
            with frame.when(ix.less(start, stop)):
                x = ix.variable(ROW, span.start, span.stop - 1)
                start, stop = frame.fix(start, hi=span.stop - 1), frame.fix(stop, span.start + 1)
                self._row(nest, (*real, x), (*unwrapped, x + turn * circle), start, stop)
        for stage in nest.stages:
            if self._is_flushed(nest, stage):
                self._flush(nest, stage, real, unwrapped)

    def _own(self, stage: Stage, real: Index) -> dict[str, Expr]:
        """The stage's variables, from the sweep's."""
        stop = len(real) - (stage in self.sweep.per_row)
        return ix.binding(real[stop - len(stage.spans) : stop])

    def _addressing(
        self, stage: Stage, siblings: dict[Source, Term], real: Index, unwrapped: Index
    ) -> terms.Redirection:
        """Sends the stage's reads to memory, to rings, or to its siblings' registers."""
        values = self._own(stage, real)
        known: dict[Source, list[tuple[Index, Sequence[Interval | None]]]] = defaultdict(list)
        for access in stage.accesses:
            if isinstance(access.source, Stage):
                index = tuple(ix.substitute(x, values) for x in access.index)
                known[access.source].append(
                    (index, self.sweep.distances[stage, access.source, access.index])
                )

        def fetch(source: Source, index: Index) -> Term:
            if isinstance(source, Array):
                return terms.read(self.views(source), index)
            if source in siblings:
                return siblings[source]
            # A read that placing has changed is still within the hull of all of them.
            options = [gaps for at, gaps in known[source] if at == index] or [
                gaps for _, gaps in known[source]
            ]
            gaps = [
                None if None in column else functools.reduce(Interval.hull, column)
                for column in zip(*options, strict=True)
            ]
            at = framed(index, ix.ZERO, source in self.sweep.per_row)
            return self.rings[source].read(at, real, unwrapped, self.corner, gaps)

        return terms.Redirection(fetch)

    def _row(self, nest: Nest, real: Index, unwrapped: Index, start: Expr, stop: Expr) -> None:
        values = self._own(nest.stages[0], real)
        siblings: dict[Source, Term] = {}
        stores: list[tuple[View, Index, Term]] = []
        guard = ix.TRUE
        for stage in nest.stages:
            addressed = self._addressing(stage, siblings, real, unwrapped)
            body, store = stage.body, stage.store
            places = (store.guard, *store.index) if store else ()
            if assumed := self.assumed.get(stage):
                body, places = assumed.simplified(body), tuple(map(assumed, places))
            term = siblings[stage] = addressed(terms.substitution(values)(body))
            if ring := self.rings.get(stage):
                stores.append(
                    (ring.view, ring.index(real, unwrapped, self.corner), ring.stored(term))
                )
            if store and not self._is_flushed(nest, stage):
                guard, *index_ = (addressed.expr(ix.substitute(x, values)) for x in places)
                stores.append((self.views(store.array), tuple(index_), term))
        ahead = [
            (view, ix.substitute(x, ix.binding(real)), 1) for view, x in self.hints.get(nest, ())
        ]
        for array, address, share in self.prefetches.get(nest, ()):
            first = ix.substitute(address, ix.binding(real)) + self.corner[-1]
            along = ix.floordiv(real[-1] - self.corner[-1], share)
            ahead.append((self.views(array), first + along, share))
        down = min(real[-2].names, default="") if self.prefetches else ""
        row = Row(stores, nest.spans[-1], start, stop, ahead, guard, down=down)
        emit: Callable[[Row], None]
        if nest.stages[0].is_update:
            if self.forecaster:
                row = dataclasses.replace(
                    row, streams=self.forecaster.streams(self.sweep, nest.stages[0])
                )
            emit = self.rows.exact
        else:
            rows = {name: range(x.lo, x.hi + 1) for x in real[:-1] for name in x.names}
            small = math.prod(map(len, nest.spans)) <= self.target.small_sweep
            emit = functools.partial(self.rows.versioned, rows=rows, general=small)
        self.rows.speculating(row, emit, at_edge=self.at_edge)

    def _flush(self, nest: Nest, stage: Stage, real: Index, unwrapped: Index) -> None:
        """Copy to memory the part of a finished row that this tile owns."""
        frame, b, ring, span = self.frame, self.frame.builder, self.rings[stage], nest.spans[-1]
        assert stage.store
        owned = ix.all_of(
            ix.inside(unwrapped[axis], self.corner[axis], self._end(axis))
            for axis in range(self.last)
            if self.sweep.is_cut(axis) and nest.reach[axis] != NOWHERE_ELSE
        )
        start, stop = (
            ix.maximum(self.corner[-1], span.start),
            ix.minimum(self._end(self.last), span.stop),
        )
        view, x = self.views(stage.store.array), ix.variable(ROW, span.start, span.stop - 1)
        source = ring.index((*real, x), (*unwrapped, x), self.corner)
        index = tuple(ix.substitute(i, self._own(stage, (*real, x))) for i in stage.store.index)
        with frame.when(ix.all_of((owned, ix.less(start, stop)))):
            if ix.slope(view.address(index), ROW) != 1:
                self.rows.exact(
                    Row([(view, index, terms.read(ring.view, source))], span, start, stop)
                )
                return
            to, start_in_ring = (
                ix.substitute(address, {ROW: start})
                for address in (view.address(index), ring.view.address(source))
            )
            to_, from_, count = map(frame.scalars.integer, (to, start_in_ring, stop - start))
            run = (view.buffer, to_, ring.view.buffer, from_, count)
            if stage in self.streamed:
                b.emit(
                    ops.stream,
                    *run,
                    *map(frame.scalars.condition, self._series_ends(nest, stage, view, real)),
                )
            else:
                b.emit(ops.copy, *run)

    def _series_ends(self, nest: Nest, stage: Stage, view: View, real: Index) -> tuple[Expr, Expr]:
        """Whether this row is the first, and the last, of a series that lies end to end."""
        assert stage.store
        axis, span = self.last - 1, nest.spans[self.last - 1]
        pitch = ix.slope(view.address(stage.store.index), ix.axis_name(len(stage.spans) - 2))
        if (
            pitch != len(nest.spans[-1])
            or self.sweep.is_cut(self.last)
            or self.rings[stage].is_shared
        ):
            return ix.TRUE, ix.TRUE
        first, last = (
            ix.maximum(self.corner[axis], span.start),
            ix.minimum(self._end(axis), span.stop) - 1,
        )
        return 1 - ix.less(first, real[axis]), 1 - ix.less(real[axis], last)
