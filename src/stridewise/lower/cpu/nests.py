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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from stridewise import index as ix
from stridewise.index import Box, Expr, Index
from stridewise.ir import DType, Value, ops, replaced
from stridewise.lower.cpu import prefetches
from stridewise.lower.cpu.contractions import ContractionEmitter
from stridewise.lower.cpu.flushing import flush
from stridewise.lower.cpu.forecasts import Forecaster, Hints
from stridewise.lower.cpu.memory import Views, in_memory
from stridewise.lower.cpu.outlining import outlining
from stridewise.lower.cpu.rings import Ring
from stridewise.lower.cpu.row import ROW, Row
from stridewise.lower.cpu.row_loops import RowEmitter
from stridewise.lower.cpu.speculation import Assumptions
from stridewise.lower.cpu.tiles import GroupTile
from stridewise.lower.cpu.timers import Timers
from stridewise.lower.cpu.versions import row_versions
from stridewise.lower.frame import Frame, View
from stridewise.schedule.effort import repays_a_call
from stridewise.schedule.jamming import jammed_nests, may_repeat_rows
from stridewise.schedule.joining import in_registers, riders_by_host
from stridewise.schedule.owners import owner_of
from stridewise.schedule.plan import Group, Nest
from stridewise.schedule.prefetching import plan_prefetches, transposed_blocks
from stridewise.schedule.streams import is_flushed
from stridewise.schedule.unrolling import may_interleave, scatter_method
from stridewise.schedule.vectors import with_fixed_lanes
from stridewise.schedule.work import interior
from stridewise.stages import terms
from stridewise.stages.stage import Method, Stage, box_of
from stridewise.stages.terms import REDUCTION_VARIABLE, Array, Reduction, Source, Term
from stridewise.target import Target

Place: TypeAlias = tuple[Index, Index]  # a row's real coordinates, and its unwrapped ones


def _box_of(coordinates: Index) -> Box:
    return {name: range(x.lo, x.hi + 1) for x in coordinates for name in x.names}


class GroupEmitter:
    def __init__(
        self,
        group: Group,
        frame: Frame,
        views: Views,
        target: Target,
        forecaster: Forecaster | None,
        timers: Timers,
    ) -> None:
        """Only a block of a tile kernel has a forecaster."""
        self.group, self.frame, self.views, self.target = group, frame, views, target
        self.rows, self.timers = RowEmitter(frame, target), timers
        self.tile: GroupTile  # the one that is being emitted
        self.products: dict[Nest, ContractionEmitter]  # of that tile
        self.owner: Expr | None = None  # of that tile's updates, if there are several
        self.last = len(group.extents) - 1
        self.jammed = jammed_nests(group)
        self.riders = riders_by_host(group)
        self.prefetches = plan_prefetches(group, target)
        self.unroll = dict(zip(group.nests, group.schedule.unroll, strict=False))
        self.method = scatter_method(group)
        self.interleave = group.schedule.interleave if may_interleave(group) else 1
        self.marks = self._marks(group.stages)
        # The rest is for tile kernels; see `_in_a_block`.
        self.forecaster = forecaster
        self.hints: Hints = {}
        self.assumed: Mapping[Stage, Assumptions] = {}
        self.at_edge = False

    def emit(self, allocate: Callable[[int, DType], Value], reach: int | None = None) -> None:
        """`allocate` gives memory for the rings of a group that stays on this thread.

        With a `reach`, the group is a pass of a wavefront; see `schedule/wavefronts.py`.
        """
        b, group, frame = self.frame.builder, self.group, self.frame
        for array in (*group.reads, *group.writes):
            if isinstance(array, Array):
                self.views(array)
        count = math.prod(group.counts)
        if group.is_tiny:
            self._tile(ix.ZERO, lambda size, dtype: b(ops.local, size=size, dtype=dtype))
            return
        if self.forecaster:
            self._in_a_block(self.forecaster, allocate)
            return
        if frame.in_task:
            with (
                outlining(
                    b, self.target, repays_a_call(group.stages, 1, self.target), **self.marks
                ),
                frame.loop(ix.ZERO, ix.const(count)) as number,
            ):
                self._tile(number, allocate)
            return
        used = 0

        def carve(size: int, dtype: DType) -> Value:
            nonlocal used
            offset, nbytes = used, size * dtype.itemsize
            used += nbytes + -nbytes % ops.CACHE_LINE
            return b(ops.carve, task.arguments[1], offset=offset, dtype=dtype, size=size)

        grain = group.schedule.grain or count
        tasks = functools.partial(b.emit, ops.parallel, **self.marks)
        if (owners := group.schedule.owners) > 1:
            each = count + -count % grain  # Each owner takes whole grains of its own.
            with b.task() as task, self.timers.task(task.arguments[0]):
                number = frame.bind(task.arguments[0], 0, owners * each - 1)
                self.owner, number = frame.fix(ix.floordiv(number, each)), ix.mod(number, each)
                with frame.when(ix.less(number, count)):
                    self._tile(frame.fix(number, hi=count - 1), carve)
            tasks(count=owners * each, grain=grain, scratch=used, regions=[task])
            return
        if self.method is not Method.RUNS:
            with b.task() as task, self.timers.task(task.arguments[0]):
                self._tile(frame.bind(task.arguments[0], 0, count - 1), carve)
            waits = {} if reach is None else {"reach": reach}
            tasks(count=count, grain=grain, scratch=used, regions=[task], **waits)
            return
        # Only neighbouring runs can collide, so the even ones go first, and then the odd ones.
        apart = in_memory(ix.all_of(s.store.apart for s in group.stages if s.store), self.views)
        half = -(-count // (2 * grain)) * grain
        with frame.loop(ix.ZERO, ix.const(2)) as parity:
            with b.task() as task, self.timers.task(task.arguments[0]):
                number = frame.bind(task.arguments[0], 0, half - 1)
                number += (ix.floordiv(number, grain) + parity) * grain
                with frame.when(ix.less(number, count)):
                    self._tile(frame.fix(number, hi=count - 1), carve)
            is_shared = frame.scalars.condition(apart)
            tasks(is_shared, count=half, grain=grain, scratch=used, regions=[task])

    def _in_a_block(self, forecaster: Forecaster, allocate: Callable[[int, DType], Value]) -> None:
        """A tile with several rows has a version for when all of it is inside its arrays."""
        group = self.group
        self.hints = forecaster.hints(group, self.views)
        whole = {
            stage: Assumptions.of_stage(stage).straighten().satisfy()
            for stage in group.stages
            if math.prod(group.extents[:-1]) > 1 or stage.is_reduction
        }
        test = in_memory(ix.all_of(each.test for each in whole.values()), self.views)

        def tiles(assumed: Mapping[Stage, Assumptions], *, at_edge: bool) -> None:
            self.assumed, self.at_edge = assumed, at_edge
            with self.frame.loop(ix.ZERO, ix.const(math.prod(group.counts))) as number:
                self._tile(number, allocate)

        arms = [functools.partial(tiles, whole, at_edge=False)]
        arms += [functools.partial(tiles, {}, at_edge=True)] if test is not ix.TRUE else []
        self.frame.cases([test], arms)

    def _tile(self, number: Expr, allocate: Callable[[int, DType], Value]) -> None:
        group, frame = self.group, self.frame
        self.tile = GroupTile(group, frame, self.views, number)
        for nest in group.nests:
            for stage in nest.stages:
                if stage in group.rings or is_flushed(self.group, nest, stage):
                    self.tile.rings[stage] = Ring(group, nest, stage, allocate, nest in self.jammed)
        self.products = {
            nest: ContractionEmitter(self.tile, nest, self.target, allocate)
            for nest in group.nests
            if nest.stages[0].is_contraction
        }
        for block in transposed_blocks(group, self.target):
            prefetches.block(self.tile, block)
        start = self.tile.corner[0] + min(nest.halo[0].low + nest.lag for nest in group.nests)
        stop = self.tile.end(0) + max(nest.halo[0].high + nest.lag for nest in group.nests)
        with frame.loop(*self.tile.fronts(start, stop), group.stride) as front:
            if group.stride > 1 and may_repeat_rows(group):
                front = frame.fix(ix.maximum(ix.minimum(front, stop - group.stride), start))
            for nest in group.nests:
                if not any(nest in riders for riders in self.riders.values()):
                    self.timers.enter(nest)
                    marks = self._marks(nest.stages)
                    with outlining(frame.builder, self.target, self._is_outlined(nest), **marks):
                        self._at_front(nest, front - nest.lag, start - nest.lag, stop - nest.lag)

    def _marks(self, stages: Sequence[Stage]) -> dict[str, Any]:
        """Register tiles are written out in full, so they too need only a few of LLVM's passes."""
        is_light = self.group.schedule.is_light or all(stage.is_contraction for stage in stages)
        return {"is_light": True} if is_light else {}

    def _is_outlined(self, nest: Nest) -> bool:
        """Whether a nest is one of several, and has enough to do at each step of the front."""
        group = self.group
        steps = math.prod(group.counts[1:]) * -(-group.extents[0] // group.stride)
        is_cut = len(group.nests) > 1 and not (self.forecaster or group.is_tiny)
        return is_cut and repays_a_call(nest.stages, 1 / steps, self.target)

    def _at_front(self, nest: Nest, row: Expr, lowest: Expr, highest: Expr) -> None:
        """The nest's rows for one step of the front, which goes from `lowest` to `highest`."""
        first, end = self.tile.range_of(nest, 0)
        stride = self.group.stride
        if product := self.products.get(nest):
            product.emit(ix.maximum(row, first), ix.minimum(row + stride, end))
            return
        if stride > 1 and nest not in self.jammed:
            first, end = ix.maximum(row, first), ix.minimum(row + stride, end)
            with self.frame.loop(first, end) as row, self.tile.located(nest, 0, row) as (real, row):
                self._band(nest, (real,), (row,))
            return
        tests = [ix.less(first, row + stride)] if (first - lowest).hi > 0 else []
        tests += [ix.less(row, end)] if (highest - end).hi > 0 else []
        with self.frame.when(ix.all_of(tests)), self._entered(nest, 0, row) as (real, row):
            self._band(nest, (real,), (row,))

    def _jam_along(self, nest: Nest, axis: int) -> int:
        schedule = self.group.schedule
        return schedule.jam if nest in self.jammed and axis == schedule.jam_axis else 1

    def _entered(
        self, nest: Nest, axis: int, unwrapped: Expr
    ) -> contextlib.AbstractContextManager[tuple[Expr, Expr]]:
        """Like `GroupTile.located`, except that `_jam` locates jammed rows itself, later."""
        if self._jam_along(nest, axis) > 1:
            return contextlib.nullcontext((unwrapped, unwrapped))
        return self.tile.located(nest, axis, unwrapped)

    def _band(self, nest: Nest, real: Index, unwrapped: Index) -> None:
        """Emit a nest's rows that have these leading coordinates, with loops for the others."""
        if (axis := len(real)) < self.last:
            (start, stop), step = self.tile.range_of(nest, axis), self._jam_along(nest, axis)
            with self.frame.loop(start, stop, step) as row:
                if step > 1 and may_repeat_rows(self.group):
                    row = self.frame.fix(ix.maximum(ix.minimum(row, stop - step), start))
                with self._entered(nest, axis, row) as (here, row):
                    self._band(nest, (*real, here), (*unwrapped, row))
        elif nest in self.jammed:
            self._jam(nest, real, unwrapped)
        elif nest in self.riders:
            self._joined(nest, real, unwrapped)
        else:
            self._rows(nest, [(real, unwrapped)], general=not self.group.schedule.specialize)

    def _joined(self, host: Nest, real: Index, unwrapped: Index) -> None:
        """Make one row of a host and of its riders, which hand their values over in registers."""
        riders, siblings = self.riders[host], dict[Source, Term]()
        length, ringless = len(riders[0].spans[-1]), in_registers(self.group, [*riders, host])

        def row_of(nest: Nest, siblings: dict[Source, Term]) -> Row:
            stop = ix.const(nest.spans[-1].stop)
            x = ix.variable(ROW, 0, stop.hi - 1)
            return self._row(nest, (*real, x), (*unwrapped, x), ix.ZERO, stop, siblings, ringless)

        rows = [row_of(nest, siblings) for nest in riders]
        stores = [store for row in rows for store in row.stores]
        hints = [hint for row in rows for hint in row.prefetches]
        along = terms.substitution({ROW: ix.variable(REDUCTION_VARIABLE, 0, length - 1)})
        self.rows.joined(
            row_of(host, {stage: along(term) for stage, term in siblings.items()}),
            row_of(host, {}),
            dataclasses.replace(rows[0], stores=stores, prefetches=hints),
        )
        for nest in (*riders, host):
            self._flush(nest, [(real, unwrapped)])

    def _jam(self, nest: Nest, real: Index, unwrapped: Index) -> None:
        """Make several rows in one loop if all are in the interior, or else one by one."""
        frame, axis, count = self.frame, self.group.schedule.jam_axis, self.group.schedule.jam
        base, span, (first, end) = unwrapped[axis], nest.spans[axis], self.tile.range_of(nest, axis)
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
                self.tile.located(nest, axis, row) as (here, row),
            ):
                place = replaced(real, axis, here), replaced(unwrapped, axis, row)
                self._rows(nest, [place], general=True)

        def is_within(box: Box) -> Expr:
            pairs = zip(places, corner[0], strict=True)
            inside = (ix.inside(x, box[n].start, box[n].stop) for x, y in pairs for n in y.names)
            # If the rows are the whole axis, `top` is a constant, and the box has no range for it.
            is_top = ix.TRUE if top.names else ix.inside(places[axis], span.start, span.start + 1)
            return ix.all_of((*inside, is_top, ix.inside(base, first, end - count + 1)))

        x = ix.variable(ROW, nest.spans[-1].start, nest.spans[-1].stop - 1)
        rows = (self._row(nest, (*here, x), (*there, x), x, x, {}) for here, there in block({}))
        boxes, _ = row_versions(Row.joined([*rows]).roots, _box_of(corner[0]))
        arms = [functools.partial(self._rows, nest, block(box), general=False) for box in boxes]
        self.frame.cases([*map(is_within, boxes)], [*arms, one_by_one])

    def _rows(self, nest: Nest, places: Sequence[Place], *, general: bool) -> None:
        """Make rows in one loop. A halo that wraps round the row makes it run for several laps."""
        frame, axis = self.frame, self.last
        for real, unwrapped in places if (margins := self.prefetches[nest].margins) else ():
            prefetches.margins(self.tile, nest, margins, real, unwrapped[1])
        start, stop = self.tile.range_of(nest, axis)
        span, circle = nest.spans[axis], self.group.extents[axis]
        laps = start.lo // circle, (stop.hi - 1) // circle + 1
        first, end = map(ix.const, laps if self.group.wraps[axis] else (0, 1))
        with frame.loop(first, end) as lap:
            start = ix.maximum(start - lap * circle, span.start)
            stop = ix.minimum(stop - lap * circle, span.stop)
            with frame.when(ix.less(start, stop)):
                x = ix.variable(ROW, span.start, span.stop - 1)
                start, stop = frame.fix(start, hi=span.stop - 1), frame.fix(stop, span.start + 1)
                rows = [
                    self._row(nest, (*real, x), (*unwrapped, x + lap * circle), start, stop, {})
                    for real, unwrapped in places
                ]
                for row, (real, _) in zip(rows, places, strict=True):
                    prefetches.listed_rows(frame, row, real[-1], self.target)
                self._emit_row(nest, Row.joined(rows), _box_of(places[0][0]), general=general)
        self._flush(nest, places)

    def _flush(self, nest: Nest, places: Sequence[Place]) -> None:
        if any(is_flushed(self.group, nest, stage) for stage in nest.stages):
            for place in places:
                flush(self.tile, self.rows, nest, *place)

    def _row(
        self,
        nest: Nest,
        real: Index,
        unwrapped: Index,
        start: Expr,
        stop: Expr,
        siblings: dict[Source, Term],
        ringless: Collection[Stage] = (),
    ) -> Row:
        """`siblings` has the stages whose values are in registers, and gains the nest's own."""
        values = self.tile.variables(nest.stages[0], real)
        stores: list[tuple[View, Index, Term]] = []
        guard = ix.TRUE
        for stage in nest.stages:
            addressed = self.tile.addressing(stage, siblings, real, unwrapped)
            body, store = stage.body, stage.store
            places = (store.guard, *store.index) if store else ()
            if isinstance(body, Reduction) and body.along_row and not self.forecaster:
                typical = interior(box_of(stage.spans))
                body = with_fixed_lanes(body, typical, self.target.vector_bytes)
            if stage.parts and self.method is Method.COPIES:
                body, places = self._in_one_copy(stage, places)
            if assumed := self.assumed.get(stage):
                body, places = assumed.simplified(body), tuple(map(assumed, places))
            term = siblings[stage] = addressed(terms.substitution(values)(body))
            if stage not in ringless and (ring := self.tile.rings.get(stage)):
                stores.append(
                    (ring.view, ring.index(real, unwrapped, self.tile.corner), ring.stored(term))
                )
            if store and not is_flushed(self.group, nest, stage):
                guard, *index_ = (addressed.expr(ix.substitute(x, values)) for x in places)
                stores.append((self.views(store.array), tuple(index_), term))
                if self.owner is not None:
                    owner = owner_of(stage, tuple(index_), self.group.schedule.owners)
                    # As one test this seldom holds, and so its branch is well predicted.
                    guard = ix.equal(ix.select(guard, owner, ix.const(-1)), self.owner)
        first = nest.stages[0]
        return Row(
            stores,
            nest.spans[-1],
            start,
            stop,
            guard,
            is_scatter=first.is_scatter,
            tapers=first.is_scatter or bool(first.parts),
            in_turn=not (first.is_update or self.forecaster),
            streams=self.forecaster.streams(self.group, first) if self.forecaster else ix.FALSE,
            unroll=self.unroll.get(nest, 1),
            interleave=self.interleave,
            prefetches=[*self._prefetched(nest, real)],
            ahead=self.prefetches[nest],
            down=min(real[-2].names, default=""),
        )

    def _prefetched(self, nest: Nest, real: Index) -> Iterator[tuple[View, Expr, int]]:
        """What is fetched in step with the row at this place."""
        *outer, x = real
        for view, address in self.hints.get(nest, ()):
            step = ix.variable(REDUCTION_VARIABLE, 0, self.group.extents[-1] - 1)
            along = step if nest.stages[0] in self.group.per_row else x
            yield view, ix.substitute(address, ix.binding((*outer, along))), 1
        for array, address, share in self.prefetches[nest].streams:
            slowed = self.tile.corner[-1] + ix.floordiv(x - self.tile.corner[-1], share)
            yield self.views(array), ix.substitute(address, ix.binding((*outer, slowed))), share

    def _emit_row(self, nest: Nest, row: Row, rows: Box, *, general: bool) -> None:
        versioned = functools.partial(self.rows.versioned, rows=rows, general=general)
        emit = self.rows.exact if nest.stages[0].is_update else versioned
        self.rows.speculating(row, emit, at_edge=self.at_edge)

    def _in_one_copy(self, stage: Stage, places: Index) -> tuple[Term, Index]:
        """An update's body and places, with the number of its private copy computed once a tile."""
        assert stage.store and stage.parts
        copy = ix.floordiv(self.tile.corner[-len(stage.spans)], stage.parts.run)
        array = stage.store.array

        def pinned(source: Source, index: Index) -> Term:
            return terms.read(source, (copy, *index[1:]) if source is array else index)

        return terms.Transform(on_read=pinned)(stage.body), (places[0], copy, *places[2:])
