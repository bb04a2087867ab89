"""A group as loop-level IR:

parallel over tiles:
  for each front:
    for each nest that has row `front - lag` in this tile's halo:
      for each row of its band: compute it, and send out what the tile owns
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from stridewise import index as ix
from stridewise.index import Box, Expr, Index
from stridewise.ir import INDEX, U8, Buffer, DType, Value, ops, replaced
from stridewise.lower.cpu.forecasts import Forecaster, Hints
from stridewise.lower.cpu.lookahead import next_tile, prefetch_rows
from stridewise.lower.cpu.rings import Ring
from stridewise.lower.cpu.row import ROW, Row
from stridewise.lower.cpu.row_loops import RowEmitter
from stridewise.lower.cpu.speculation import Assumptions
from stridewise.lower.cpu.versions import row_versions
from stridewise.lower.frame import Frame, View
from stridewise.schedule.jamming import jammed_nests, may_repeat_rows
from stridewise.schedule.plan import Group, Nest
from stridewise.schedule.streams import Crossing, is_streamed, prefetches, transposed_blocks
from stridewise.schedule.tiling import Tilings
from stridewise.stages import terms
from stridewise.stages.bounds import hull, narrowed, positions_in
from stridewise.stages.intervals import NOWHERE_ELSE, Interval
from stridewise.stages.stage import Method, Stage, framed
from stridewise.stages.terms import Array, Source, Term
from stridewise.target import Target

LARGEST_INLINE = 64  # elements of a group that is not worth a call

Place: TypeAlias = tuple[Index, Index]  # of a row: its real coordinates, and the unwrapped ones


def _box_of(coordinates: Index) -> Box:
    return {name: range(x.lo, x.hi + 1) for x in coordinates for name in x.names}


class GroupEmitter:
    def __init__(
        self,
        group: Group,
        frame: Frame,
        views: Callable[[Array], View],
        target: Target,
        forecaster: Forecaster | None,
    ) -> None:
        """Only a block of a tile kernel has a forecaster."""
        self.group, self.frame, self.views, self.target = group, frame, views, target
        self.rows = RowEmitter(frame, target)
        self.rings: dict[Source, Ring] = {}
        self.corner: Index = (ix.ZERO,) * len(group.extents)
        self.last = len(group.extents) - 1
        self.streamed = {stage for stage in group.stages if is_streamed(group, stage)}
        self.jammed = jammed_nests(group)
        self.prefetches = prefetches(group, target)
        self.forecaster = forecaster
        self.hints: Hints = {}
        self.assumed: Mapping[Stage, Assumptions] = {}
        self.at_edge = False
        # Where threads share a scatter, shape alone fixes the tiles, so its order may follow those.
        has_whole_runs = (group.tile, group.schedule.grain) == Tilings(group).by_runs
        self.method = next(
            (s.parts.method for s in group.stages if s.parts and has_whole_runs), None
        )
        self.next_tile = next_tile(group, target) if has_whole_runs else {}

    def emit(self, allocate: Callable[[int, DType], Value]) -> None:
        """`allocate` gives memory for the rings of a group that stays on this thread."""
        b, group, frame = self.frame.builder, self.group, self.frame
        for array in (*group.reads, *group.writes):
            if isinstance(array, Array):
                self.views(array)
        count = math.prod(group.counts)
        if count == 1 and max(math.prod(group.extents), len(group.rings)) <= LARGEST_INLINE:
            self._tile(ix.ZERO, lambda size, dtype: b(ops.local, size=size, dtype=dtype))
            return
        if self.forecaster:
            self._in_a_block(self.forecaster, allocate)
            return
        if frame.in_task:
            with frame.loop(ix.ZERO, ix.const(count)) as number:
                self._tile(number, allocate)
            return
        used = 0

        def carve(size: int, dtype: DType) -> Value:
            nonlocal used
            offset, nbytes = used, size * dtype.itemsize
            used += nbytes + -nbytes % ops.CACHE_LINE
            return b(ops.carve, task.arguments[1], offset=offset, dtype=dtype, size=size)

        grain = group.schedule.grain or count
        if self.method is not Method.RUNS:
            with b.region([INDEX, Buffer(U8)]) as task:
                self._tile(frame.bind(task.arguments[0], 0, count - 1), carve)
            b.emit(ops.parallel, count=count, grain=grain, scratch=used, regions=[task])
            return
        apart = self._in_memory(ix.all_of(s.store.apart for s in group.stages if s.store))
        half = -(-count // (2 * grain)) * grain
        with frame.loop(ix.ZERO, ix.const(2)) as parity:
            with b.region([INDEX, Buffer(U8)]) as task:
                number = frame.bind(task.arguments[0], 0, half - 1)
                number += (ix.floordiv(number, grain) + parity) * grain
                with frame.when(ix.less(number, count)):
                    self._tile(frame.fix(number, hi=count - 1), carve)
            is_shared = frame.scalars.condition(apart)
            b.emit(ops.parallel, is_shared, count=half, grain=grain, scratch=used, regions=[task])

    def _in_a_block(self, forecaster: Forecaster, allocate: Callable[[int, DType], Value]) -> None:
        """A tile with several rows has a version for when all of it is inside its arrays."""
        group = self.group
        self.hints = forecaster.hints(group, self._in_memory)
        whole = {
            stage: Assumptions.of_stage(stage).straighten().satisfy()
            for stage in group.stages
            if math.prod(group.extents[:-1]) > 1 or stage.is_reduction
        }
        test = self._in_memory(ix.all_of(each.test for each in whole.values()))

        def tiles(assumed: Mapping[Stage, Assumptions], *, at_edge: bool) -> None:
            self.assumed, self.at_edge = assumed, at_edge
            with self.frame.loop(ix.ZERO, ix.const(math.prod(group.counts))) as number:
                self._tile(number, allocate)

        arms = [functools.partial(tiles, whole, at_edge=False)]
        arms += [functools.partial(tiles, {}, at_edge=True)] if test is not ix.TRUE else []
        self.rows.cases([test], arms)

    def _in_memory(self, x: Expr) -> Expr:
        """An expression that looks up only arrays, with each lookup sent to its buffer."""

        def fetch(array: Source, index: Index) -> Term:
            assert isinstance(array, Array)
            return terms.read(self.views(array), index)

        return terms.Redirection(fetch).expr(x)

    def _is_flushed(self, nest: Nest, stage: Stage) -> bool:
        """Whether a stored stage goes by way of its ring, because it computes more than it owns."""
        if not stage.store or stage.is_update:
            return False
        beyond = any(
            self.group.is_cut(k) and halo != NOWHERE_ELSE for k, halo in enumerate(nest.halo)
        )
        return (
            stage in self.streamed
            or self.group.overwrites
            or beyond
            or (self.group.is_cut(self.last) and bool(self.group.rings))
        )

    def _tile(self, number: Expr, allocate: Callable[[int, DType], Value]) -> None:
        group, frame = self.group, self.frame
        place = ix.unflatten(number, group.counts)
        self.corner = tuple(frame.fix(k) * n for k, n in zip(place, group.tile, strict=True))
        for nest in group.nests:
            for stage in nest.stages:
                if stage in group.rings or self._is_flushed(nest, stage):
                    self.rings[stage] = Ring(group, nest, stage, allocate, nest in self.jammed)
        for block in transposed_blocks(group, self.target):
            self._fetch(block)
        start = self.corner[0] + min(nest.halo[0].low + nest.lag for nest in group.nests)
        stop = self._end(0) + max(nest.halo[0].high + nest.lag for nest in group.nests)
        with frame.loop(*self._fronts(start, stop), group.stride) as front:
            if group.stride > 1 and may_repeat_rows(group):
                front = frame.fix(ix.maximum(ix.minimum(front, stop - group.stride), start))
            for nest in group.nests:
                self._at_front(nest, front - nest.lag, start - nest.lag, stop - nest.lag)

    def _fetch(self, block: Crossing) -> None:
        """The part of an array that this tile will read across, in the order of its memory."""
        address, line = block.start, ops.CACHE_LINE // block.array.dtype.itemsize
        with contextlib.ExitStack() as loops:
            for axis in sorted(range(self.last + 1), key=lambda k: -abs(block.slopes[k])):
                if slope := block.slopes[axis]:
                    ends, step = (self.corner[axis], self._end(axis)), max(1, line // abs(slope))
                    address += slope * loops.enter_context(self.frame.loop(*ends, step))
            offset = self.frame.scalars.integer(ix.clamp(address, 0, block.array.size - 1))
            self.frame.builder.emit(ops.touch, self.views(block.array).buffer, offset)

    def _at_front(self, nest: Nest, row: Expr, lowest: Expr, highest: Expr) -> None:
        """The nest's rows for one step of the front, which goes from `lowest` to `highest`."""
        first, end = self._range(nest, 0)
        stride = self.group.stride
        if stride > 1 and nest not in self.jammed:
            first, end = ix.maximum(row, first), ix.minimum(row + stride, end)
            with self.frame.loop(first, end) as row, self._located(nest, 0, row) as (real, row):
                self._band(nest, (real,), (row,))
            return
        tests = [ix.less(first, row + stride)] if (first - lowest).hi > 0 else []
        tests += [ix.less(row, end)] if (highest - end).hi > 0 else []
        with self.frame.when(ix.all_of(tests)), self._entered(nest, 0, row) as (real, row):
            self._band(nest, (real,), (row,))

    def _fronts(self, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
        """Those of the tile's fronts at which some nest's bounds leave it a row."""
        if not all(any(stage.bounds for stage in nest.stages) for nest in self.group.nests):
            return start, stop
        firsts, ends = zip(
            *((x + nest.lag for x in self._range(nest, 0)) for nest in self.group.nests),
            strict=True,
        )
        first, end = functools.reduce(ix.minimum, firsts), functools.reduce(ix.maximum, ends)
        return self.frame.fix(ix.maximum(start, first)), self.frame.fix(ix.minimum(stop, end))

    def _end(self, axis: int) -> Expr:
        return ix.minimum(self.corner[axis] + self.group.tile[axis], self.group.extents[axis])

    def _range(self, nest: Nest, axis: int) -> tuple[Expr, Expr]:
        """What the tile computes of a nest along an axis, not yet wrapped round."""
        span, halo = nest.spans[axis], nest.halo[axis]
        start, stop = ix.const(span.start), ix.const(span.stop)
        if self.group.is_cut(axis):
            first, end = self.corner[axis] + halo.low, self._end(axis) + halo.high
            if self.group.wraps[axis]:
                return first, end
            start, stop = ix.maximum(first, start), ix.minimum(end, stop)
        if self.group.wraps[axis] or not (common := hull([s.bounds for s in nest.stages])):
            return start, stop
        located = [*map(self._in_memory, common)]
        for name in nest.position[axis].names:
            start, stop = narrowed(located, name, start, stop)
        is_wanted = ix.all_of(ix.nonnegative(x) for x in located if not positions_in(x))
        return ix.minimum(start, span.stop), ix.select(
            is_wanted, ix.maximum(stop, span.start), ix.const(span.start)
        )

    @contextlib.contextmanager
    def _located(self, nest: Nest, axis: int, unwrapped: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The real coordinate and the unwrapped one, if the nest has such a row."""
        frame, span = self.frame, nest.spans[axis]
        if not (self.group.wraps[axis] and self.group.is_cut(axis)):
            real = frame.fix(unwrapped, span.start, span.stop - 1)
            yield real, real
            return
        real = ix.mod(unwrapped, self.group.extents[axis])
        with frame.when(ix.inside(real, span.start, span.stop)):
            yield (
                ix.const(span.start)
                if len(span) == 1
                else frame.fix(real, span.start, span.stop - 1),
                unwrapped,
            )

    def _jam_along(self, nest: Nest, axis: int) -> int:
        schedule = self.group.schedule
        return schedule.jam if nest in self.jammed and axis == schedule.jam_axis else 1

    def _entered(
        self, nest: Nest, axis: int, unwrapped: Expr
    ) -> contextlib.AbstractContextManager[tuple[Expr, Expr]]:
        """As `_located`, but rows that may be jammed are located last, by `_jam`."""
        if self._jam_along(nest, axis) > 1:
            return contextlib.nullcontext((unwrapped, unwrapped))
        return self._located(nest, axis, unwrapped)

    def _band(self, nest: Nest, real: Index, unwrapped: Index) -> None:
        if (axis := len(real)) < self.last:
            (start, stop), step = self._range(nest, axis), self._jam_along(nest, axis)
            with self.frame.loop(start, stop, step) as row:
                if step > 1 and may_repeat_rows(self.group):
                    row = self.frame.fix(ix.maximum(ix.minimum(row, stop - step), start))
                with self._entered(nest, axis, row) as (here, row):
                    self._band(nest, (*real, here), (*unwrapped, row))
        elif nest in self.jammed:
            self._jam(nest, real, unwrapped)
        else:
            self._rows(nest, [(real, unwrapped)], general=not self.group.schedule.specialize)

    def _jam(self, nest: Nest, real: Index, unwrapped: Index) -> None:
        """Several rows in one loop, if all are in the tile's interior, or else one by one."""
        frame, axis, count = self.frame, self.group.schedule.jam_axis, self.group.schedule.jam
        base, span, (first, end) = unwrapped[axis], nest.spans[axis], self._range(nest, axis)
        wraps = self.group.wraps[axis] and self.group.is_cut(axis)
        places = replaced(real, axis, ix.mod(base, self.group.extents[axis]) if wraps else base)
        top = frame.bind(frame.scalars.integer(places[axis]), span.start, span.stop - count)
        corner = replaced(real, axis, top), replaced(unwrapped, axis, base if wraps else top)

        def block(box: Box) -> list[Place]:
            here, there = ([ix.substitute(x, ix.narrowing(box)) for x in at] for at in corner)
            return [
                (replaced(here, axis, here[axis] + k), replaced(there, axis, there[axis] + k))
                for k in range(count)
            ]

        def one_by_one() -> None:
            with (
                frame.loop(ix.maximum(base, first), ix.minimum(base + count, end)) as row,
                self._located(nest, axis, row) as (here, row),
            ):
                place = replaced(real, axis, here), replaced(unwrapped, axis, row)
                self._rows(nest, [place], general=True)

        def is_within(box: Box) -> Expr:
            pairs = zip(places, corner[0], strict=True)
            inside = (ix.inside(x, box[n].start, box[n].stop) for x, y in pairs for n in y.names)
            return ix.all_of((*inside, ix.inside(base, first, end - count + 1)))

        x = ix.variable(ROW, nest.spans[-1].start, nest.spans[-1].stop - 1)
        rows = (self._row(nest, (*here, x), (*there, x), x, x) for here, there in block({}))
        boxes, _ = row_versions(Row.joined([*rows]).roots, _box_of(corner[0]))
        arms = [functools.partial(self._rows, nest, block(box), general=False) for box in boxes]
        self.rows.cases([*map(is_within, boxes)], [*arms, one_by_one])

    def _rows(self, nest: Nest, places: Sequence[Place], *, general: bool) -> None:
        frame, axis = self.frame, self.last
        start, stop = self._range(nest, axis)
        span, circle = nest.spans[axis], self.group.extents[axis]
        laps = (
            (start.lo // circle, (stop.hi - 1) // circle + 1) if self.group.wraps[axis] else (0, 1)
        )
        with frame.loop(ix.const(laps[0]), ix.const(laps[1])) as lap:
            start, stop = (
                ix.maximum(start - lap * circle, span.start),
                ix.minimum(stop - lap * circle, span.stop),
            )
            with frame.when(ix.less(start, stop)):
                x = ix.variable(ROW, span.start, span.stop - 1)
                start, stop = frame.fix(start, hi=span.stop - 1), frame.fix(stop, span.start + 1)
                rows = [
                    self._row(nest, (*real, x), (*unwrapped, x + lap * circle), start, stop)
                    for real, unwrapped in places
                ]
                for row, (real, _) in zip(rows, places, strict=True):
                    prefetch_rows(frame, row, real[-1], self.target)
                self._emit_row(nest, Row.joined(rows), _box_of(places[0][0]), general=general)
        if any(self._is_flushed(nest, stage) for stage in nest.stages):
            for place in places:
                self._flush(nest, *place)

    def _own(self, stage: Stage, real: Index) -> dict[str, Expr]:
        """The stage's variables, from the group's."""
        stop = len(real) - (stage in self.group.per_row)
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
                    (index, self.group.distances[stage, access.source, access.index])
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
            at = framed(index, ix.ZERO, source in self.group.per_row)
            return self.rings[source].read(at, real, unwrapped, self.corner, gaps)

        return terms.Redirection(fetch)

    def _row(self, nest: Nest, real: Index, unwrapped: Index, start: Expr, stop: Expr) -> Row:
        values = self._own(nest.stages[0], real)
        siblings: dict[Source, Term] = {}
        stores: list[tuple[View, Index, Term]] = []
        guard = ix.TRUE
        for stage in nest.stages:
            addressed = self._addressing(stage, siblings, real, unwrapped)
            body, store = stage.body, stage.store
            places = (store.guard, *store.index) if store else ()
            if stage.parts and self.method is Method.COPIES:
                body, places = self._in_one_copy(stage, places)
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
        for array, address in self.next_tile.get(nest, ()):
            ahead.append((self.views(array), ix.substitute(address, values), 1))
        down = min(real[-2].names, default="") if self.prefetches else ""
        in_turn = not (nest.stages[0].is_update or self.forecaster)
        return Row(stores, nest.spans[-1], start, stop, ahead, guard, in_turn=in_turn, down=down)

    def _emit_row(self, nest: Nest, row: Row, rows: Box, *, general: bool) -> None:
        emit: Callable[[Row], None]
        if nest.stages[0].is_update:
            if self.forecaster:
                row = dataclasses.replace(
                    row, streams=self.forecaster.streams(self.group, nest.stages[0])
                )
            row = dataclasses.replace(
                row,
                is_scatter=nest.stages[0].is_scatter,
                is_interleaved=self.method in (Method.COPIES, Method.RUNS),
            )
            emit = self.rows.exact
        else:
            emit = functools.partial(self.rows.versioned, rows=rows, general=general)
        self.rows.speculating(row, emit, at_edge=self.at_edge)

    def _in_one_copy(self, stage: Stage, places: Index) -> tuple[Term, Index]:
        """An update's body and places, with the number of its private copy computed once a tile."""
        assert stage.store and stage.parts
        copy = ix.floordiv(self.corner[-len(stage.spans)], stage.parts.run)
        array = stage.store.array

        def pinned(source: Source, index: Index) -> Term:
            return terms.read(source, (copy, *index[1:]) if source is array else index)

        return terms.Transform(on_read=pinned)(stage.body), (places[0], copy, *places[2:])

    def _flush(self, nest: Nest, real: Index, unwrapped: Index) -> None:
        """Copy to memory the part of a finished row that this tile owns."""
        frame, b, span = self.frame, self.frame.builder, nest.spans[-1]
        owned = ix.all_of(
            ix.inside(unwrapped[axis], self.corner[axis], self._end(axis))
            for axis in range(self.last)
            if self.group.is_cut(axis) and nest.halo[axis] != NOWHERE_ELSE
        )
        start, stop = (
            ix.maximum(self.corner[-1], span.start),
            ix.minimum(self._end(self.last), span.stop),
        )
        x, fields = ix.variable(ROW, span.start, span.stop - 1), []
        with frame.when(ix.all_of((owned, ix.less(start, stop)))):
            for stage in (stage for stage in nest.stages if self._is_flushed(nest, stage)):
                assert stage.store
                ring, view = self.rings[stage], self.views(stage.store.array)
                source = ring.index((*real, x), (*unwrapped, x), self.corner)
                own = self._own(stage, (*real, x))
                index = tuple(ix.substitute(i, own) for i in stage.store.index)
                if ix.slope(view.address(index), ROW) != 1:
                    fields.append((view, index, terms.read(ring.view, source)))
                    continue
                ends = view.address(index), ring.view.address(source)
                to, from_ = (frame.scalars.integer(ix.substitute(i, {ROW: start})) for i in ends)
                run = (
                    view.buffer,
                    to,
                    ring.view.buffer,
                    from_,
                    frame.scalars.integer(stop - start),
                )
                if stage in self.streamed:
                    series = self._series_ends(nest, stage, view, real)
                    b.emit(ops.stream, *run, *map(frame.scalars.condition, series))
                else:
                    b.emit(ops.copy, *run)
            # Together, the fields of records fill whole vectors.
            for view in dict.fromkeys(view for view, _, _ in fields):
                stores = [store for store in fields if store[0] is view]
                has_steps = all(ix.slope(view.address(index), ROW) for _, index, _ in stores)
                for part in [stores] if has_steps else [[store] for store in stores]:
                    self.rows.exact(Row(part, span, start, stop))

    def _series_ends(self, nest: Nest, stage: Stage, view: View, real: Index) -> tuple[Expr, Expr]:
        """Whether this row is the first, and the last, of a series that lies end to end."""
        assert stage.store
        axis, span = self.last - 1, nest.spans[self.last - 1]
        pitch = ix.slope(view.address(stage.store.index), ix.axis_name(len(stage.spans) - 2))
        if (
            pitch != len(nest.spans[-1])
            or self.group.is_cut(self.last)
            or self.rings[stage].is_shared
            or self._jam_along(nest, axis) > 1
        ):
            return ix.TRUE, ix.TRUE
        first, last = (
            ix.maximum(self.corner[axis], span.start),
            ix.minimum(self._end(axis), span.stop) - 1,
        )
        return 1 - ix.less(first, real[axis]), 1 - ix.less(real[axis], last)
