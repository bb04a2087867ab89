"""Loops over a batch of independent elements, turned inside out: each tile runs all the trips.

    for t: x[:] = f(x[:])      becomes      for each tile: for t: x[tile] = f(x[tile])

1. Guess a batch axis for a loop's carries, and have the independence analysis prove it. A
   factorization with its batch in the lanes counts as a loop, whose batch axis is known.
2. Follow that axis into the ops after the loop, further loops included. They form one run.
3. Size a tile so that its rows fill vectors and its arrays stay in the core's cache.
4. Emit the run for one tile, in a loop over tiles whose trips go to different threads. Ops that
   only feed the run are made again on the tile.

So the two sweeps of a tridiagonal solve meet in the cache, and a tile of a vmapped `while` stops
when its own elements have. A `lax.map` that has not become a batch keeps its trips, which go to
different threads too. The search prices the result against the block as it was.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from stridewise.analysis.independence import (
    Axes,
    carries_of,
    follow,
    follow_loop,
    guess_axes,
    operand_axes,
)
from stridewise.analysis.induction import LOOPS, is_filled, row_update
from stridewise.analysis.recovery import Recovery
from stridewise.analysis.rounding import has_free_order
from stridewise.ir import INDEX, Block, Builder, Op, Value, ops, remove_dead, replaced
from stridewise.limits import DEEPEST_RECURSION, LANES, LARGE, LEAST_TILES, LONG_ROW, MOST_GUESSES
from stridewise.transform.batches.batch_axis import copied_regions, resized
from stridewise.transform.batches.batch_lanes import Turner


@dataclass(eq=False)
class _Run:
    """Ops that share a tile: `size` of the `extent` places along their batch axes."""

    ops: list[Op]
    axes: Axes
    extent: int
    size: int
    is_turned: bool  # Whether its loops have the batch axis last, as `batch_lanes.py` describes.

    def inputs(self) -> list[Value]:
        return [value for op in self.ops for value in op.inputs()]

    @property
    def results(self) -> list[Value]:
        return [value for op in self.ops for value in op.results]


@dataclass(frozen=True)
class BatchTiling:
    """A tile has about `elements` of the batch, or fewer if they would take more than `nbytes`."""

    elements: int
    nbytes: int
    turns: bool  # Whether loops get the batch axis last, where the program has it elsewhere.


def tile_batches(block: Block, tiling: BatchTiling) -> tuple[Block, list[Op]]:
    """The block with its batches in tiles, and the loops over tiles, which are parallel."""
    items: list[Op | _Run] = [*block.ops]
    for loop in block.ops if all(op.pure for op in block.ops) else ():
        if (loop.kind in LOOPS or (tiling.turns and has_batch_in_lanes(loop))) and loop in items:
            start = items.index(loop)
            items[start:] = _with_run(loop, items[start + 1 :], block.results, tiling)
    maps = [] if tiling.turns else _maps(block, items, tiling.nbytes)
    if not (maps or any(isinstance(x, _Run) and x.is_turned == tiling.turns for x in items)):
        return block, []
    tiled, loops = _tiled(block, items, maps, barred=set())
    if _sums(tiled) - _sums(block):
        # Something still needs all of a sum that the tiles make again, and might see other bits.
        return _tiled(block, items, maps, barred={*filter(has_free_order, block.ops)})
    return tiled, loops


def _sums(block: Block) -> Counter[Hashable]:
    """How many ops with a free order each place in the source has, apart from loops."""
    sums = (op for op in block.walk() if has_free_order(op) and op.kind not in LOOPS)
    return Counter((op.kind, op.origin) for op in sums)


def _tiled(
    block: Block, items: Sequence[Op | _Run], maps: Sequence[Op], barred: set[Op]
) -> tuple[Block, list[Op]]:
    """Emit the items of a block. No tile makes the `barred` ops again."""
    b, values, loops = Builder(), dict[Value, Value](), list[Op]()
    b.block.arguments = block.arguments
    for number, item in enumerate(items):
        if isinstance(item, Op):
            b.clone(item, values)
            loops += b.block.ops[-1:] if item in maps else ()
            continue
        used = _used(items[number + 1 :], block.results)
        outputs = [x for x in item.results if x in used]
        loops.append(_emit(b, item, _feeders(items[:number], used) - barred, outputs, values))
    tiled = b.finish(values.get(result, result) for result in block.results)
    remove_dead(tiled)
    return tiled, loops


def _maps(block: Block, items: Sequence[Op | _Run], nbytes: int) -> list[Op]:
    """The loops whose trips only fill their own rows, as in `lax.map`. Each trip is a tile.

    Every thread would have its own copy of what a trip computes, so no value may exceed `nbytes`.
    """
    recovery = functools.cache(lambda: Recovery(block, exact_bits=0))

    def fills(loop: Op, carry: int) -> bool:
        update = row_update(loop.regions[0], carry)
        is_part = update and 0 < update.operands[1].tile.size < update.result.tile.size
        return bool(is_part) and is_filled(loop, carry, recovery())

    def is_map(loop: Op) -> bool:
        (body,) = loop.regions
        made = (x for op in body.walk() for x in op.results if x not in body.results)
        are_filled = all(fills(loop, carry) for carry in range(len(loop.results)))
        return are_filled and all(x.tile.nbytes <= nbytes for x in made)

    loops = (x for x in items if isinstance(x, Op) and x.kind is ops.for_ and x.pure and x.results)
    return [*filter(is_map, loops)]


def _with_run(
    loop: Op, rest: Sequence[Op | _Run], results: Sequence[Value], tiling: BatchTiling
) -> list[Op | _Run]:
    """The loop and the items after it, reordered so that the loop's run, if any, is one item."""
    for own in _batch_axes(loop, tiling.elements):
        # A result with no batch axis belongs to no tile, so nothing outside the run may need it.
        for is_strict in False, True:
            axes = dict(own)
            members, before, after = _grown(loop, rest, results, axes, is_strict=is_strict)
            if not any(_leaves_out(op, axes, after, results) for op in members):
                break
        else:
            continue
        # A trip may work on just one row of a carry, and that must still fill vectors.
        smallest = min(own, key=lambda x: x.tile.size)
        extent = smallest.shape[axes[smallest]]
        each = (smallest if loop.kind in LOOPS else loop.operands[-1]).tile.size // extent
        is_inner = any(math.prod(x.shape[k + 1 :]) > 1 for x, k in own.items())
        is_turned = tiling.turns and (is_inner or any(map(has_batch_in_lanes, members)))
        size = _size(members, extent, each, tiling, is_turned=is_turned)
        if 2 * size <= extent and not _repeats_much(members, axes, size / extent):
            return [*before, _Run(members, axes, extent, size, is_turned), *after]
    return [loop, *rest]


def _size(
    members: Sequence[Op], extent: int, each: int, tiling: BatchTiling, *, is_turned: bool
) -> int:
    """A tile's length along the batch axis. The smallest carry has `each` elements per place.

    If `each` is only a few, they are taken to be the fields of a record, which lengthen no row.
    """
    each = 1 if each * each <= LANES else each
    loops = (op for op in members if op.kind in LOOPS or has_batch_in_lanes(op))
    touched = {x for op in loops for x in (*op.inputs(), *op.results)}
    total = sum(x.tile.nbytes for x in touched if extent in x.shape and not _is_spread(x))
    row = 1 if is_turned else each  # the elements that each place adds to a row
    size = min(tiling.elements // row, tiling.nbytes * extent // total, extent // LEAST_TILES)
    # A short row costs less than a tile that overflows the cache several times.
    overflows = LONG_ROW // each * total > 4 * tiling.nbytes * extent
    size = max(size, min(tiling.elements, LONG_ROW // 2 if overflows else LONG_ROW) // each, 1)
    if is_turned:  # A batch that is too short for long rows still gains tiles of two vectors.
        size = max(size if 2 * size <= extent else 0, min(tiling.elements, 2 * LANES))
    return size - size % LANES if size > LANES else size


def _repeats_much(members: Sequence[Op], axes: Axes, share: float) -> bool:
    """Whether a carry with no batch axis, which every tile repeats, outweighs a tile's own work."""
    inner = Block(ops=[*members]).walk()
    carries = [x for op in inner if op.kind in LOOPS for x in op.results]
    own = share * sum(x.tile.size for x in carries if x in axes)
    return any(x.tile.size > own for x in carries if x not in axes and x.tile.size > LONG_ROW)


def _feeders(earlier: Sequence[Op | _Run], used_later: set[Value]) -> set[Op]:
    """The ops before a run that nothing else needs. Each tile can compute its own part of them."""
    needed, feeders = set(used_later), set()
    for item in earlier[::-1]:
        if isinstance(item, Op) and needed.isdisjoint(item.results):
            feeders.add(item)
        else:
            needed.update(item.inputs())
    return feeders


def has_batch_in_lanes(op: Op) -> bool:
    """Whether an op is a routine whose vectors run along a batch axis, which is last in memory."""
    return op.kind is ops.matrix_routine and _lane_axis(op) is not None


def _lane_axis(routine: Op) -> int | None:
    """The batch axis along which a routine's vectors run, if it is long enough to fill them.

    If they run along rows, only the right-hand sides of a solve can be such a batch.
    """
    batch, shape = routine.operands[0].shape[:-2], routine.results[0].shape
    if "along_rows" in routine.attributes:
        axis = len(shape) - 1 if shape[-1] >= max(LARGE, math.prod(batch)) else None
    else:
        axis = batch.index(max(batch)) if math.prod(batch) >= LANES else None
    return axis if axis is not None and operand_axes(routine, axis) else None


def _batch_axes(loop: Op, elements: int) -> Iterator[Axes]:
    """The ways in which a loop or a routine is a batch."""
    if loop.kind not in LOOPS:
        if (axis := _lane_axis(loop)) is not None:
            yield dict.fromkeys(loop.results, axis)
        return
    for seeds in _seeds(loop, elements):
        own: Axes = {}
        if follow_loop(loop, own, seeds):
            yield own


def _seeds(loop: Op, elements: int) -> Iterator[dict[int, int]]:
    """Guesses at the carries' batch axes, modelled on the smallest carry that could fill tiles.

    A guess about all carries fails if one merely has an axis of the same length. So guesses about
    single carries follow it.
    """
    large = [x for x in loop.results if x.tile.size >= 2 * min(elements, LONG_ROW)]
    if model := min(large, key=lambda x: x.tile.size, default=None):
        for axis, extent in enumerate(model.shape):
            if extent > 1 and (extent >= 4 * LANES or model.tile.size <= 4 * elements * extent):
                yield (every := guess_axes(loop, model, axis))
                alike = [k for k in every if loop.results[k].shape == model.shape]
                yield from ({k: axis} for k in alike[:MOST_GUESSES] if len(every) > 1)


def _leaves_out(op: Op, axes: Axes, rest: Sequence[Op | _Run], results: Sequence[Value]) -> bool:
    """Whether an op has a result that is needed but has no batch axis, so that no tile owns it."""
    return any(x not in axes and x in _used(rest, results) for x in op.results)


def _is_spread(value: Value) -> bool:
    return bool(value.op and value.op.kind is ops.broadcast)


def _used(items: Sequence[Op | _Run], results: Sequence[Value]) -> set[Value]:
    return {*results, *(value for item in items for value in item.inputs())}


def _grown(
    loop: Op, rest: Sequence[Op | _Run], results: Sequence[Value], axes: Axes, *, is_strict: bool
) -> tuple[list[Op], list[Op | _Run], list[Op | _Run]]:
    """The ops of a run, the other items that do not depend on it, and those that do.

    With `is_strict`, an op joins the run only if each result that is used has a batch axis.
    """
    members, before = [loop], []
    inside, late = set(loop.results), set[Value]()
    for item in rest:
        inputs = item.inputs()
        if inside.isdisjoint(inputs) and late.isdisjoint(inputs):
            before.append(item)
        elif (
            isinstance(item, Op)
            and late.isdisjoint(inputs)
            and follow(item, axes)
            and not (is_strict and _leaves_out(item, axes, rest, results))
        ):
            members.append(item)
            inside.update(item.results)
        else:
            late.update(item.results)
    # A view at the end costs nothing outside the run, and would have to be stored inside it.
    needed: set[Value] = set()
    for op in members[::-1]:
        moves_data = op.kind in (ops.transpose, ops.gather, ops.dynamic_update_slice)
        if op.kind.sources and not moves_data and needed.isdisjoint(op.results):
            members.remove(op)
        else:
            needed.update(op.inputs())
    placed = {*members, *before}
    return members, before, [item for item in rest if item not in placed]


def _emit(
    b: Builder, run: _Run, feeders: set[Op], outputs: Sequence[Value], values: dict[Value, Value]
) -> Op:
    """Emit the loop over tiles. The last tile may overlap another, but stores the same bits."""
    with b.region([INDEX, *(x.type for x in outputs)]) as body:
        start = b(ops.multiply, body.arguments[0], b.constant(run.size))
        tiler = _Tiler(b, run, start, dict(values), feeders)
        for value, axis in _read_in_loops(run, feeders):
            tiler.fetch(value, axis)
        for op in run.ops:
            tiler.emit(op)
        for x, whole in zip(outputs, body.arguments[1:], strict=True):
            starts = tiler.starts(x, run.axes[x])
            body.results.append(b(ops.dynamic_update_slice, whole, tiler.values[x], *starts))
    count, blanks = -(-run.extent // run.size), [b.like(0, x) for x in outputs]
    loop = Op(ops.for_, [b.constant(0), b.constant(count), *blanks], {"step": 1}, [body])
    b.block.ops.append(loop)
    values.update(zip(outputs, loop.results, strict=True))
    return loop


def _read_in_loops(run: _Run, feeders: set[Op]) -> list[tuple[Value, int]]:
    """The outer values of which a run's loops read a tile. A trial emission finds them.

    Around a routine that has the batch last, all values should lie so. They follow what they read,
    so then every outer value counts.
    """
    trial, takes_all = Builder(), run.is_turned and any(map(has_batch_in_lanes, run.ops))
    tiler = _Tiler(trial, run, trial.constant(0), {}, feeders if takes_all else set())
    for op in run.ops:
        tiler.emit(op)
    if takes_all:
        return [*tiler.sliced]
    outside = {x for op in run.ops for region in op.regions for x in region.captures()}
    outside.difference_update(run.results)
    return [(value, axis) for value, axis in tiler.sliced if value in outside]


class _Tiler:
    """Emits ops for one tile. `values` has a tile of each batched value, and all of any other."""

    def __init__(
        self, b: Builder, run: _Run, start: Value, values: dict[Value, Value], feeders: set[Op]
    ) -> None:
        self.b, self.start, self.values = b, start, values
        self.axes, self.size = run.axes, run.size
        self._turner = Turner(b) if run.is_turned else None
        # Ops that depend on no batched value, and are made again on a tile where one needs them.
        self._shared = set(feeders)
        self._fetched: dict[tuple[Value, int], Value] = {}
        self.sliced: dict[tuple[Value, int], None] = {}

    def fetch(self, value: Value, axis: int) -> None:
        """Take the tile of an outer value ahead of the loops that read it.

        Their trips might otherwise read the array a column at a time. The barrier makes staging
        copy the tile into this order of axes, unless it lies in that order already.
        """
        tile = self._turned(self._tile(value, axis), axis)
        self._fetched[value, axis] = self._restored(self.b(ops.optimization_barrier, tile), axis)

    def _turned(self, value: Value, axis: int | None) -> Value:
        return self._turner.turned(value, axis) if self._turner and axis is not None else value

    def _restored(self, value: Value, axis: int | None) -> Value:
        return self._turner.restored(value, axis) if self._turner and axis is not None else value

    def starts(self, value: Value, axis: int) -> Sequence[Value]:
        return replaced([self.b.constant(0)] * len(value.shape), axis, self.start)

    def emit(self, op: Op) -> None:
        if self.axes.keys().isdisjoint((*op.results, *op.inputs())):
            self.b.clone(op, self.values)
            if not has_free_order(op):
                self._shared.add(op)
        elif op.kind in LOOPS:
            self.values.update(zip(op.results, self._loop(op), strict=True))
        elif op.results[0] in self.axes:
            self.values.update(
                zip(op.results, self._on_tile(op, self.axes[op.results[0]]), strict=True)
            )
        else:  # This is the `any` in the test of a masked loop.
            self.b.clone(op, self.values)

    def _tile(self, value: Value, axis: int | None, depth: int = 0) -> Value:
        """This tile's part of a value. One from outside the run is made again, or else sliced."""
        if axis is None or value in self.axes:
            return self.values.get(value, value)

        def cut() -> Value:
            op = value.op
            is_own = op in self._shared and op and op.kind not in (*LOOPS, ops.case)
            if op and is_own and depth < DEEPEST_RECURSION and operand_axes(op, axis):
                return self._on_tile(op, axis, depth + 1)[op.results.index(value)]
            self.sliced[value, axis] = None
            whole, sizes = self.values.get(value, value), replaced(value.shape, axis, self.size)
            return self.b(ops.dynamic_slice, whole, *self.starts(value, axis), sizes=sizes)

        return self._fetched.get((value, axis)) or self.b.remember((self, value, axis), cut)

    def _on_tile(self, op: Op, axis: int, depth: int = 0) -> Sequence[Value]:
        wanted = operand_axes(op, axis)
        assert wanted
        operands = [self._tile(x, k, depth) for x, k in zip(op.operands, wanted, strict=True)]
        regions, self.b.origin = copied_regions(self.b, op, self.values), op.origin
        if self._turner and op.kind in ops.UPDATES:
            return [self._turner.update(op, operands, wanted, regions)]
        return self.b.emit(op.kind, *operands, regions=regions, **resized(op, axis, self.size))

    def _loop(self, loop: Op) -> Sequence[Value]:
        axes = [self.axes.get(result) for result in loop.results]

        def tiles(values: Sequence[Value]) -> list[Value]:
            return [self._turned(self._tile(x, k), k) for x, k in zip(values, axes, strict=True)]

        initials, regions = tiles(carries_of(loop, loop.operands)), []
        bounds = [self._tile(x, None) for x in loop.operands[: len(loop.operands) - len(initials)]]
        for old in loop.regions:
            with self.b.region(x.type for x in (*bounds[:1], *initials)) as new:
                carries = map(self._restored, carries_of(loop, new.arguments), axes)
                arguments = *new.arguments[: len(bounds[:1])], *carries
                self.values.update(zip(old.arguments, arguments, strict=True))
                for op in old.ops:
                    self.emit(op)
                is_body = old is loop.regions[-1]
                new.results = tiles(old.results) if is_body else [self._tile(old.results[0], None)]
            regions.append(new)
        self.b.origin = loop.origin
        results = self.b.emit(loop.kind, *bounds, *initials, regions=regions, **loop.attributes)
        return [*map(self._restored, results, axes)]
