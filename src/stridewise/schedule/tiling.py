"""The ways to cut a fusion group into tiles and share them among threads, and the cheapest one.

1. `Tilings` says what is legal: which axes may be cut, and which tiles must run in order.
2. Each axis gets a ladder of sizes. For 1,000 rows that is 1,000, 500, 334, 250, 167 and so on.
3. Starting from one tile, or from the tiles of a similar group, move along one ladder at a time for
   as long as the price falls.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator

from stridewise.index import Shape
from stridewise.ir import replaced
from stridewise.limits import ROW_UNIT, RUN_UNIT, TASKS_A_THREAD, TILE_ROWS
from stridewise.schedule.cost import Estimator, time_of
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.owners import most_owners
from stridewise.schedule.plan import Group, tile_counts
from stridewise.schedule.products import product_of
from stridewise.stages.stage import Method, Parts, framed


class Tilings:
    """The tilings that are legal for one group."""

    def __init__(self, group: Group) -> None:
        self.group, self.extents = group, group.extents
        gaps = group.distances.values()
        self.cuttable = [all(gap[axis] for gap in gaps) for axis in range(len(self.extents))]
        self.cuttable[-1] &= not group.per_row
        # A register tile may overrun a short row, and rings hold nothing there for it to read.
        self.cuttable[-1] &= not any(reader.is_contraction for reader, _, _ in group.distances)
        # From this axis on, two tiles might update one element, so one thread takes them in order.
        self.ordered_from = len(self.extents)
        updates = [stage for stage in group.stages if stage.is_update]
        self._colliding: set[int] = set()  # the axes along which two tiles might update one element
        for stage in updates:
            safe = framed(stage.told_apart, True, False)
            self.ordered_from = min(self.ordered_from, (*safe, False).index(False))
            self._colliding |= {axis for axis, is_safe in enumerate(safe) if not is_safe}
        self.by_runs = self._by_runs({(s.parts, len(s.spans)) for s in updates})

    def _by_runs(self, runs: set[tuple[Parts | None, int]]) -> tuple[Shape, int] | None:
        """If all updates are cut into the same parts, the tile and grain that keep each part whole.

        Shape alone fixes these, because the order of the sums follows the tiles.
        """
        parts, rank = next(iter(runs), (None, 0))
        if len(runs) != 1 or not parts:
            return None
        axis, run = len(self.extents) - rank, parts.run
        unit = math.gcd(run, RUN_UNIT)  # A tile is a multiple of this, to keep its vectors whole.
        size = max(n for n in range(unit, RUN_UNIT + 1, unit) if run % n == 0) if axis else run
        if not self.cuttable[axis] or size <= self.group.halos[axis]:
            return None
        tile = replaced(self.extents, axis, size)
        if parts.method is Method.RANGES and self._may_cut_list(axis + 1):
            # A range looks through the whole list, and its rings should not have to hold all that.
            tile = replaced(tile, axis + 1, min(RUN_UNIT, self.extents[axis + 1]))
            return tile, tile_counts(self.extents, tile)[axis + 1]
        return tile, run // size

    def _may_cut_list(self, axis: int) -> bool:
        """Whether tiles along an axis keep the updates in order, as one loop makes them all."""
        nests = [nest for nest in self.group.nests if nest.stages[0].is_update]
        return len(nests) == 1 and self.cuttable[axis] and not self.group.halos[axis]

    @property
    def is_fixed(self) -> bool:
        """Whether two scatters share private copies, so that tiles would reorder their sums."""
        return sum(bool(stage.parts) for stage in self.group.stages) > 1

    @property
    def may_jam(self) -> bool:
        """Whether jamming is legal. It would reorder two nests' updates of one private copy."""
        return not (self.by_runs or self.is_fixed)

    def keeps_order(self, tile: Shape) -> bool:
        """Whether running the tiles in order keeps the program's order of updates to an element."""
        if len(self._colliding) < 2:
            return True
        pairs = itertools.combinations(sorted(self._colliding), 2)
        return all(tile[a] == 1 or tile[b] == self.extents[b] for a, b in pairs)

    def sizes(self, axis: int) -> list[int]:
        """The sizes that are worth trying along an axis, from the largest down."""
        extent, sizes, count = self.extents[axis], [self.extents[axis]], 2
        unit = self.group.schedule.jam if axis == self.group.schedule.jam_axis else 1
        if any(axis == product_of(stage).rows for stage in self.group.contractions):
            unit = 2 * TILE_ROWS  # Most register tiles have a height that divides this.
        unit = ROW_UNIT if axis == len(self.extents) - 1 else unit
        while self.cuttable[axis] and sizes[-1] > unit:
            size = -(-extent // (count * unit)) * unit
            if size <= self.group.halos[axis]:
                break
            sizes += [size] if size < sizes[-1] else []
            count += 1 << max(0, count.bit_length() - 2)  # 2, 3, 4, 6, 8, 12...
        return sizes

    def grain(self, tile: Shape, threads: int) -> int:
        counts = tile_counts(self.extents, tile)
        free, in_order = map(math.prod, _cut_at(counts, self.ordered_from))
        return in_order * max(1, free // (TASKS_A_THREAD * threads)) if free > 1 else 0

    def objection(self, schedule: GroupSchedule) -> str:
        """Why a schedule's tiles are not legal, if they are not."""
        tile = schedule.tile or self.extents
        if schedule.jam < 1 or not 0 <= schedule.jam_axis < len(self.extents) - 1:
            return "it should jam at least one row, along one of its axes but the last"
        if schedule.band < 1:
            return "its band should have at least one row"
        if schedule.jam > 1 and not self.may_jam:
            return "jamming would change the order of its sums"
        if not 1 <= schedule.owners <= (most := most_owners(self.group)):
            return f"it should have 1 to {most} owners"
        if (tile, schedule.grain) == self.by_runs:
            return ""
        if len(tile) != len(self.extents):
            return f"its tile should have {len(self.extents)} axes"
        for axis, (size, extent) in enumerate(zip(tile, self.extents, strict=True)):
            least = min(self.group.halos[axis] + 1, extent) if self.cuttable[axis] else extent
            if not least <= size <= extent:
                return f"its tile should have {least} to {extent} elements along axis {axis}"
        if not self.keeps_order(tile):
            return "its tiles would change the order of the updates to one element"
        in_order = math.prod(_cut_at(tile_counts(self.extents, tile), self.ordered_from)[1])
        if schedule.grain < 0 or schedule.grain % in_order:
            return f"its grain should be a multiple of {in_order}, for tiles that must go in order"
        return ""


def _cut_at(counts: Shape, axis: int) -> tuple[Shape, Shape]:
    return counts[:axis], counts[axis:]


def cheapest_schedule(
    estimator: Estimator, *, is_cached: bool = False
) -> tuple[float, GroupSchedule]:
    """The seconds, and the group's schedule with the tiles and use of the cache that give them."""
    is_far = estimator.memory + estimator.crossed > 0 and not is_cached
    bypasses = is_far and estimator.bypassable > 0
    base = dataclasses.replace(
        estimator.group.schedule, tile=(), nontemporal=bypasses, prefetch=is_far
    )
    seconds, tiled = cheapest_tiling(estimator, base)
    if not is_far:
        return seconds, tiled
    candidates = (
        dataclasses.replace(tiled, nontemporal=nontemporal, prefetch=prefetch)
        for nontemporal, prefetch in itertools.product({False, bypasses}, (False, True))
    )
    return min(((estimator.seconds(x), x) for x in candidates), key=lambda pair: pair[0])


def cheapest_tiling(estimator: Estimator, base: GroupSchedule) -> tuple[float, GroupSchedule]:
    """The seconds, and `base` with the tile and grain that give them. Its own tile is a guess."""
    seconds, tile, grain = _cheapest_tile(estimator, base)
    tile = () if tile == estimator.group.extents else tile
    return seconds, dataclasses.replace(base, tile=tile, grain=grain)


def _cheapest_tile(estimator: Estimator, base: GroupSchedule) -> tuple[float, Shape, int]:
    tilings, threads, rates = (
        Tilings(estimator.group),
        estimator.target.threads,
        estimator.target.rates,
    )

    def priced(tile: Shape, grain: int) -> tuple[float, Shape, int]:
        if (tile, grain) != tilings.by_runs and not tilings.keeps_order(tile):
            return math.inf, tile, grain
        return time_of(estimator.tiled(base, tile, grain), rates).seconds, tile, grain

    if tilings.by_runs:
        return priced(*tilings.by_runs)
    best = priced(tilings.extents, 0)
    if tilings.is_fixed or best[0] < rates.fork * 1e-9:
        return best
    ladders = [tilings.sizes(axis) for axis in range(len(tilings.extents))]
    for is_parallel in [True, False] if threads > 1 and tilings.ordered_from else [False]:

        def at(place: Shape, is_parallel: bool = is_parallel) -> tuple[float, Shape, int]:
            tile = tuple(map(operator.getitem, ladders, place))
            return priced(tile, tilings.grain(tile, threads) if is_parallel else 0)

        # Walk down the slope from the guess, and for a transpose also from the shortest rows.
        starts = [tuple(map(_nearest, ladders, base.tile or tilings.extents))]
        if estimator.load.transposed:
            starts.append((*starts[0][:-1], len(ladders[-1]) - 1))
        for place in starts:
            seen, lowest = {place: at(place)}, place
            while True:
                for near in _neighbours(place, ladders):
                    if near not in seen and seen.setdefault(near, at(near))[0] < seen[lowest][0]:
                        lowest = near
                if lowest == place:
                    break
                place = lowest
            best = min(best, seen[place], key=lambda each: each[0])
        if best[2]:
            break
    return best


def _nearest(ladder: list[int], size: int) -> int:
    return min(range(len(ladder)), key=lambda step: abs(ladder[step] - size))


def _neighbours(place: Shape, ladders: list[list[int]]) -> Iterator[Shape]:
    """The tiles to try next. Long steps jump over a plateau on which all sizes miss the cache."""
    for axis, ladder in enumerate(ladders):
        for step in -2, -1, 1, 2, 4, 8, 16:
            if 0 <= place[axis] + step < len(ladder):
                yield replaced(place, axis, place[axis] + step)
