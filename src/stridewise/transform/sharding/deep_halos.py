"""Deep halos: a loop exchanges once for a *round* of many trips, which can then be blocked in time.

1. Split the carries. The *arrays* are sharded, and wait for no collection. The *observers* are all
   the others: counters, and records of sums or probes. They may read arrays only by collections.
2. Go back through one trip after another. The box of each array that a shard needs keeps growing.
3. Price each depth: fewer messages and rounds, against rows that two shards both compute.
4. In a round, a shard steps its arrays in the largest box. It takes what lies beyond as zeros, and
   the error creeps inwards only as fast as the box grew, so it never reaches the shard's own rows.
   Between rounds the arrays stay in those boxes (`margins.py`).
5. The parts of collections pile up meanwhile. They are gathered once, and a second loop then makes
   the same trips for the observers.

    for 100 trips:                         for 4 rounds:
        exchange 1 row; step                   exchange 25 rows; step 25 times, noting local peaks
        peaks[t] = gather(max(u))              gather those; for 25 trips: peaks[t] = max(...)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from stridewise.analysis.induction import constant_trips
from stridewise.ir import I32, Block, Builder, Op, TileType, Value, ops
from stridewise.limits import LARGEST_GATHER, LONGEST_ROUND, MOST_VISITS, WORTHWHILE
from stridewise.transform.building import element, fitted, with_window
from stridewise.transform.sharding.boxes import Piece, passed_on
from stridewise.transform.sharding.builder import ShardBuilder
from stridewise.transform.sharding.halos import Held
from stridewise.transform.sharding.layouts import (
    Box,
    Layout,
    Mesh,
    NotLocalError,
    hull,
    shape_of,
    whole,
)
from stridewise.transform.sharding.localizer import Localizer, Scope
from stridewise.transform.sharding.margins import Margins
from stridewise.transform.sharding.restriction import restricted
from stridewise.transform.sharding.segments import halos_of

Boxes: TypeAlias = dict[int, Box]  # of one shard, by the number of the carry


class HaloPrices(NamedTuple):
    message: float  # seconds, however short it is
    byte: float  # seconds to read one from memory and to write one

    def of_trip(self, depth: int, messages: int, owned: float, held: float) -> float:
        """A trip's seconds, if a shard owns and holds so many bytes of the arrays.

        Blocking in time saves about half of each pass. A round loses about half a pass, as trips
        that fill no block are made alone, and an odd number of passes ends in a copy.
        """
        if depth == 1:
            return messages * self.message + self.byte * owned
        return (messages * self.message + self.byte * owned / 2) / depth + self.byte * held / 2


@dataclass
class _Split:
    """A loop's carries, by their numbers. Its `clock` is among both `stepped` and `observers`."""

    loop: Op
    cuts: list[Op]
    cone: list[Op]  # makes the stepped carries and the cuts
    stepped: list[int]  # the arrays, and all that they read
    observers: list[int]
    clock: list[int]  # those that the test needs

    @property
    def body(self) -> Block:
        return self.loop.regions[1]


class _Frame(NamedTuple):
    """A carry with its margins. Each shard reads all of its own `tile`, and none of another's."""

    tile: Value
    margins: Margins


class DeepLocalizer(Localizer):
    def __init__(
        self, function: Block, mesh: Mesh, layouts: Mapping[Value, Layout], prices: HaloPrices
    ) -> None:
        super().__init__(function, mesh, layouts)
        self._prices = prices

    def loop(self, loop: Op, scope: Scope) -> Sequence[Value]:
        split, trips = self._split(loop, scope), constant_trips(loop)
        if not split or not (chosen := self._cheapest(split, trips, scope)):
            return super().loop(loop, scope)
        depth, boxes = chosen
        if depth == trips:
            return self._round(split, depth, boxes, loop.operands, scope, {})
        (test, body), margins = loop.regions, self._margins(split, boxes, scope)

        def own_tiles(carries: Sequence[Value]) -> list[Value]:
            return [
                margins[k].own_tile(self.b, x, self.local_type(like).shape) if k in margins else x
                for k, (x, like) in enumerate(zip(carries, loop.results, strict=True))
            ]

        initials = self._framed(split, margins, scope)
        with self.b.region(x.type for x in initials) as goes_on:
            inner = scope | self.holding(test.arguments, own_tiles(goes_on.arguments), loop.results)
            goes_on.results = self.made(test.results, [()], inner)
        with self.b.region(x.type for x in initials) as one_round:
            tiles = one_round.arguments
            inner = scope | self.holding(body.arguments, own_tiles(tiles), loop.results)
            frames = {k: _Frame(tiles[k], each) for k, each in margins.items()}
            inner |= {x.tile: Held(x.tile, ((),) * len(x.tile.shape)) for x in frames.values()}
            one_round.results = self._round(split, depth, boxes, body.arguments, inner, frames)
        self.b.origin = loop.origin
        return own_tiles(self.b.emit(ops.while_, *initials, regions=[goes_on, one_round]))

    def _margins(self, split: _Split, boxes: Sequence[Boxes], scope: Scope) -> dict[int, Margins]:
        """Those of the carries with halos. There are none if frames would read too far."""
        owned, found = [self._owned(split, shard) for shard in self.mesh.shards], {}
        for k in split.stepped:
            if (needed := [x[k] for x in boxes]) != (own := [x[k] for x in owned]):
                found[k] = Margins.of(own, needed)
        trips = (
            self._trip(split, shard, own | {k: x.frames[shard] for k, x in found.items()})
            for shard, own in enumerate(boxes)
        )
        outer = [[read for read in trip.reads if read[0] in scope] for trip in trips]
        try:
            halos_of(self.mesh, outer, {x: held.layout for x, held in scope.items()})
        except NotLocalError:
            return {}
        return found

    def _framed(self, split: _Split, margins: Mapping[int, Margins], scope: Scope) -> list[Value]:
        """The loop's initial tiles. Those with margins are in their frames, among zeros."""

        def framing(k: int, shard: int) -> Piece:
            own, frame = margins[k].owned[shard], margins[k].frames[shard]
            return Piece([(starts[k], own)], lambda b, x: [_with_zeros(b, x, own, frame)])

        starts = split.loop.operands
        plain = [k for k in range(len(starts)) if k not in margins]
        tiles = dict(zip(plain, self._carries(split, starts, plain, scope), strict=True))
        if margins:
            goals = [[framing(k, shard) for k in margins] for shard in self.mesh.shards]
            tiles.update(zip(margins, self.segment(goals, scope), strict=True))
        return [tiles[k] for k in range(len(starts))]

    def _split(self, loop: Op, scope: Scope) -> _Split | None:
        test, body = loop.regions
        cuts = [*filter(self.is_cut, self.flow.cone([*test.results, *body.results], scope))]
        if any(
            op not in self.collections or op in test.ops or self.waits(op, scope) for op in cuts
        ):
            return None
        collected = {x for op in cuts for x in op.results}
        known = {*scope, *collected}
        numbers = {x: k for region in loop.regions for k, x in enumerate(region.arguments)}

        def leaves(values: Sequence[Value]) -> set[Value]:
            return {*values, *(x for op in self.flow.cone(values, known) for x in op.inputs())}

        def carries(values: Iterable[Value]) -> set[int]:
            """Those that these values read in this trip or before. A collection counts as -1."""
            found, pending = set[int](), [*values]
            while pending:
                read = leaves(pending)
                new = {numbers[x] for x in read if x in numbers} - found
                found |= new | ({-1} if read & collected else set())
                pending = [body.results[k] for k in new]
            return found

        free = [k for k, x in enumerate(body.arguments) if -1 not in carries([x])]
        arrays = {k for k in free if any(self.layouts[loop.results[k]])}
        observers = [k for k in range(len(loop.results)) if k not in arrays]
        needs = [x for op in cuts for x in self.collections[op].needs]
        watched = carries([*test.results, *needs, *(body.results[k] for k in observers)])
        inputs = [x for op in cuts for x in self.flow.inputs(op)]
        stepped = carries([*inputs, *(body.arguments[k] for k in arrays)])
        clock = carries(test.results)
        if not arrays or watched & arrays or -1 in stepped | clock:
            return None
        cone = self.flow.cone([*collected, *(body.results[k] for k in stepped)], scope)
        return _Split(loop, cuts, cone, sorted(stepped), observers, sorted(clock))

    def _trip(self, split: _Split, shard: int, boxes: Boxes) -> Piece:
        """These boxes of the stepped carries after one trip, and then the parts of the cuts."""
        goals = [passed_on(split.body.results[k], x) for k, x in boxes.items()]
        goals += (self.collections[op].part(shard) for op in split.cuts)
        return restricted(split.cone, goals)[0]

    def _owned(self, split: _Split, shard: int) -> Boxes:
        carries = {k: split.loop.results[k] for k in split.stepped}
        return {k: self.mesh.owned(shard, x.shape, self.layouts[x]) for k, x in carries.items()}

    def _growing(self, split: _Split, scope: Scope) -> Iterator[tuple[list[Boxes], int]]:
        """For each depth from 0, each shard's boxes and the messages, while the halos are legal."""
        arguments, shards = split.body.arguments, self.mesh.shards
        layouts = {x: held.layout for x, held in scope.items()}
        layouts |= {x: self.layouts[y] for x, y in zip(arguments, split.loop.results, strict=True)}
        boxes = [self._owned(split, shard) for shard in shards]
        while True:
            trips = [self._trip(split, shard, boxes[shard]) for shard in shards]
            reads, grown = [dict(trip.reads) for trip in trips], list[Boxes]()
            for own, read in zip(boxes, reads, strict=True):
                grown.append({k: hull({x, read.get(arguments[k], x)}) for k, x in own.items()})
                read.update((arguments[k], box) for k, box in grown[-1].items())
            try:
                halos = halos_of(self.mesh, [read.items() for read in reads], layouts)
            except NotLocalError:
                return
            messages = sum(each.messages for each in halos.values()) + len(split.cuts)
            yield boxes, messages
            while grown == boxes:
                yield boxes, messages
            boxes = grown

    def _cheapest(
        self, split: _Split, trips: int | None, scope: Scope
    ) -> tuple[int, list[Boxes]] | None:
        """The best depth and each shard's boxes for it, unless each trip should exchange."""
        visits = len(self.mesh.shards) * max(len(split.cone), 1)
        deepest = min(
            LONGEST_ROUND, MOST_VISITS // visits, LONGEST_ROUND if trips is None else trips
        )
        sizes = [x.dtype.itemsize for x in split.loop.results]
        piled = sum(self.collections[op].gathered_bytes(self.mesh) for op in split.cuts)
        best, lowest, owned = None, math.inf, 0.0
        for depth, (boxes, messages) in zip(
            range(deepest + 1), self._growing(split, scope), strict=False
        ):
            held = max(
                sum(sizes[k] * math.prod(shape_of(x)) for k, x in own.items()) for own in boxes
            )
            owned = owned or held
            seconds = self._prices.of_trip(max(depth, 1), messages, owned, held)
            if not messages or (best and WORTHWHILE * seconds > lowest):
                break
            if depth * piled > max(owned, LARGEST_GATHER):
                break  # The piles of a round would take more memory than the arrays.
            # Only a count that is known lets the inner loop have one body.
            seconds /= WORTHWHILE**2 if trips and depth and trips % depth else 1
            if seconds <= lowest:
                best, lowest = (depth, boxes) if depth > 1 else None, seconds
        return best

    def _round(
        self,
        split: _Split,
        depth: int,
        boxes: Sequence[Boxes],
        starts: Sequence[Value],
        scope: Scope,
        frames: Mapping[int, _Frame],
    ) -> list[Value]:
        """Tiles of all carries after `depth` trips from these values, or after the loop's last.

        Those that come in `frames` also end in them.
        """
        loop, b, trips = split.loop, self.b, constant_trips(split.loop)
        count, is_full = Value(TileType((), I32)), trips and not trips % depth
        tile = b.constant(depth, I32) if is_full else self._trips_left(split, depth, starts, scope)
        scope[count] = Held(tile, ())
        goals = [
            [self._stepping(split, shard, own, starts, depth, None if is_full else count, frames)]
            for shard, own in enumerate(boxes)
        ]
        made = iter(self.segment(goals, scope))
        results = {k: next(made) for k in split.stepped}
        piles = {op: [self.gathered(op, next(made)) for _ in op.results] for op in split.cuts}

        def observe(trip: Value, tiles: Sequence[Value]) -> list[Value]:
            inner = scope | self._holding(split, split.body, split.observers, tiles)
            for op, own in piles.items():
                self.combine(op, [element(b, pile, 1, trip) for pile in own], inner)
            return self._carries(split, split.body.results, split.observers, inner)

        initials = self._carries(split, starts, split.observers, scope)
        b.origin = loop.origin
        results.update(zip(split.observers, _repeated(b, tile, initials, observe), strict=True))
        return [results[k] for k in range(len(starts))]

    def _holding(
        self, split: _Split, region: Block, carries: Sequence[int], tiles: Sequence[Value]
    ) -> Scope:
        arguments, like = (
            [values[k] for k in carries] for values in (region.arguments, split.loop.results)
        )
        return self.holding(arguments, tiles, like)

    def _carries(
        self, split: _Split, values: Sequence[Value], carries: Sequence[int], scope: Scope
    ) -> list[Value]:
        layouts = [self.layouts[split.loop.results[k]] for k in carries]
        return self.made([values[k] for k in carries], layouts, scope)

    def _trips_left(self, split: _Split, most: int, starts: Sequence[Value], scope: Scope) -> Value:
        """Run the loop's clock ahead, to count the trips of this round."""
        b, (test, body), clock = self.b, split.loop.regions, split.clock
        initials = [b.constant(0, I32), *self._carries(split, starts, clock, scope)]
        with b.region(x.type for x in initials) as goes_on:
            trip, *tiles = goes_on.arguments
            (holds,) = self.made(
                test.results, [()], scope | self._holding(split, test, clock, tiles)
            )
            goes_on.results = [b(ops.and_, b(ops.less, trip, b.like(most, trip)), holds)]
        with b.region(x.type for x in initials) as tick:
            trip, *tiles = tick.arguments
            inner = scope | self._holding(split, body, clock, tiles)
            tick.results = [b(ops.add, trip, b.like(1, trip))]
            tick.results += self._carries(split, body.results, clock, inner)
        return b.emit(ops.while_, *initials, regions=[goes_on, tick])[0]

    def _stepping(
        self,
        split: _Split,
        shard: int,
        boxes: Boxes,
        starts: Sequence[Value],
        depth: int,
        count: Value | None,
        frames: Mapping[int, _Frame],
    ) -> Piece:
        """A shard's tiles of the stepped carries after a round, and then its piles of parts."""
        needed, boxes = boxes, boxes | {k: x.margins.frames[shard] for k, x in frames.items()}
        trip, arguments = self._trip(split, shard, boxes), split.body.arguments
        outer = [read for read in trip.reads if read[0] not in arguments]
        parts = [x for op in split.cuts for x in self.collections[op].types]
        reads = [*((starts[k], box) for k, box in needed.items()), *outer]
        reads += ((x.tile, whole(x.tile.shape)) for x in frames.values())

        def build(b: ShardBuilder, *given: Value) -> list[Value]:
            captured = {x: tile for (x, _), tile in zip(outer, given[len(boxes) :], strict=False)}

            def step(number: Value, tiles: Sequence[Value]) -> list[Value]:
                pairs = zip(boxes.items(), tiles, strict=False)
                held = {arguments[k]: (tile, box) for (k, box), tile in pairs}
                read = (captured.get(x) or _with_zeros(b, *held[x], box) for x, box in trip.reads)
                made = trip.build(b, *read)
                piles = zip(tiles[len(boxes) :], made[len(boxes) :], strict=True)
                return [*made[: len(boxes)], *(with_window(b, x, number, new) for x, new in piles)]

            empty = [b.constant(0, dtype, (depth, *shape)) for shape, dtype in parts]
            trips = given[-1] if count else b.constant(depth, I32)
            b.origin = split.loop.origin
            initials = dict(zip(boxes, given, strict=False))
            for (k, frame), old in zip(
                frames.items(), given[len(boxes) + len(outer) :], strict=False
            ):
                initials[k] = frame.margins.refreshed(b, shard, old, initials[k])
            finals = [*_repeated(b, trips, [*initials.values(), *empty], step)]
            for place, (k, own) in enumerate(self._owned(split, shard).items()):
                if k not in frames:
                    shape = self.local_type(split.loop.results[k]).shape
                    finals[place] = fitted(b, b.cut(finals[place], boxes[k], own), shape)
            return finals

        return Piece([*reads, (count, ())] if count else reads, build)


def _with_zeros(b: ShardBuilder, tile: Value, held: Box, wanted: Box) -> Value:
    """A box of an array, from a tile that may hold only part of it."""
    for axis, (own, wide) in enumerate(zip(held, both := hull({held, wanted}), strict=True)):
        before = (own.start - wide.start) % wide.extent if not own.is_whole else 0
        over = before + own.size - wide.size
        if over > 0:  # The tile wraps round, but a hull that covers the whole axis starts at 0.
            head = b.slice(tile, axis, own.size - over, own.size)
            tail = b.slice(tile, axis, 0, own.size - over)
            tile = b.concatenate([b.pad(head, axis, 0, before - over), tail], axis)
        else:
            tile = b.pad(tile, axis, before, -over)
    return b.cut(tile, both, wanted)


def _repeated(
    b: Builder,
    count: Value,
    initials: Sequence[Value],
    step: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    """The carries after so many trips. `step` takes the trip's number and the carries."""
    carries, origin = [b.like(0, count), *initials], b.origin
    with b.region(x.type for x in carries) as test:
        test.results = [b(ops.less, test.arguments[0], count)]
    with b.region(x.type for x in carries) as body:
        trip, *tiles = body.arguments
        body.results = [b(ops.add, trip, b.like(1, trip)), *step(trip, tiles)]
    b.origin = origin
    return b.emit(ops.while_, *carries, regions=[test, body])[1:]
