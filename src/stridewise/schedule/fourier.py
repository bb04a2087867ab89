"""How an FFT runs along one axis: its sweeps, their tiles and radices, and its threads.

1. A *sweep* takes a tile of neighbouring lines at a time, with one line in each lane. So
   butterflies need no shuffles, and a twiddle is a scalar.
2. Lines that lie along rows of memory are *turned* into the lanes on the way in or out.
3. Or each such line is *folded* into a matrix, as in Bailey's four steps. One sweep transforms the
   columns, *twists* them by roots of unity and turns them out. A second transforms the new columns.
4. A real line is a complex one of half the length, and a pass that *mirrors* its spectrum.
5. Threads take tiles, or whole folded lines.

So 1,000 rows of 32 points are turned, and one row of 4,096 is folded into 64 x 64. Every choice is
the cheapest by the cost model.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from stridewise.index import Shape
from stridewise.index.powers import floor_power_of_two
from stridewise.ir import F32, Builder, TileType, ops
from stridewise.ir.formula import Formula
from stridewise.limits import (
    BATCH_VECTORS,
    LARGE,
    LARGEST_RADIX,
    MOST_FOLDS,
    MOST_TILE_VECTORS,
    TASKS_A_THREAD,
)
from stridewise.schedule.cost import moving, time_of
from stridewise.schedule.teams import team_for
from stridewise.stages.blocks import Site
from stridewise.stages.fourier import Form, Side, Transform
from stridewise.stages.stage import Routine
from stridewise.target import BUSY_REGISTERS, FIRST_LEVEL, Events, Target, miss_rate
from stridewise.transform.floats.contract import contract
from stridewise.transform.legalize.butterflies import butterfly, largest_prime
from stridewise.transform.legalize.complex_functions import Complex


@dataclass(frozen=True)
class Sweep:
    """Transforms `lines` lines, each of `length` complex points.

    A sweep without `radices` only mirrors. It has one line and its lanes run along that, so `lines`
    counts the pairs of points.
    """

    length: int
    lines: int
    radices: Shape
    source: Side
    sink: Side
    twists: bool = False
    mirrors: bool = False
    width: int = 1  # the lanes of a vector
    size: int = 1  # the lines of a tile
    grain: int = 0  # the tiles that a thread takes at once; 0 leaves all to one thread

    @property
    def tasks(self) -> int:
        """The last task also takes any lines that are left over."""
        return self.lines // self.size

    @property
    def rows(self) -> int:
        """The rows of a tile. One that only mirrors has a piece from each end of its line."""
        return self.length if self.radices else 2

    def turns(self, side: Side) -> bool:
        return side.line != side.form.step

    def ahead(self, side: Side) -> int:
        """The distance to the tile that is prefetched during this one, or 0 if there is none."""
        is_next_item = side.outer and (self.tasks == 1 or self.length * self.lines <= LARGE)
        return side.is_cold * (side.outer[-1] if is_next_item else self.size * side.line)


@dataclass(frozen=True)
class Method:
    """The sweeps that each item of a batch goes through."""

    items: Shape
    sweeps: tuple[Sweep, ...]
    grain: int  # as in a sweep, for the items; a lone sweep shares all the tiles of all its items
    events: Events

    @property
    def turns_back(self) -> bool:
        """Whether lines are turned on their way to arrays that could have another order."""
        return any(x.turns(x.sink) for x in self.sweeps) and not self.sweeps[-1].sink.is_cold

    @property
    def factoring(self) -> Hashable:
        """All that decides how the results are rounded."""
        return tuple((x.length, x.radices, x.twists, x.mirrors) for x in self.sweeps)

    def __str__(self) -> str:
        count = math.prod(self.items) * (1 if self.sweeps[1:] else self.sweeps[0].lines)
        lengths = " x ".join(str(x.length) for x in self.sweeps if x.radices)
        return f"{count} line{'s' * (count > 1)} of {lengths} complex points"


def plan_transform(routine: Routine, target: Target, site: Site) -> None:
    """Give the routine of an `fft` its method. The nominal threads choose its factoring."""
    transform, nominal = routine.attributes["transform"], target.nominal
    if site.in_task:
        target = nominal = dataclasses.replace(nominal, threads=1)
    method = _cheapest(transform, nominal, site.is_repeated)
    if target != nominal:
        method = _cheapest(transform, target, site.is_repeated, method.factoring)
    routine.attributes["method"] = method


@functools.lru_cache(maxsize=256)
def _cheapest(
    transform: Transform, target: Target, is_repeated: bool, factoring: Hashable = None
) -> Method:
    methods = _Chooser(transform, target, is_repeated).methods()
    methods = (x for x in methods if factoring in (None, x.factoring))
    return min(methods, key=lambda method: time_of(method.events, target.rates).seconds)


def _total(events: Iterable[Events], scale: float = 1) -> Events:
    return Events(*(scale * sum(column) for column in zip(*events, strict=True)))


@functools.cache
def _level(radix: int, registers: int, *, is_last: bool) -> Events:
    """The events of one level of butterflies, for each point. What no register holds is spilled.

    All results but the first are multiplied by twiddles. The last level only scales its results.
    """
    if radix > LARGEST_RADIX:
        return Events(arithmetic=radix + 10, access=radix + 10, scalar=radix / 4)
    b = Builder(2 * radix * [TileType((), F32)])
    parts = [Formula(b, x) for x in b.block.arguments]
    results = butterfly(radix, lambda k: Complex(parts[k], parts[radix + k]))
    code = contract(b.finish([part.value for _, z in results for part in z]))
    arithmetic = sum(op.kind.elementwise and op.kind is not ops.negate for op in code.ops)
    spilled = max(0, 2 * radix + BUSY_REGISTERS - registers)
    return Events(
        arithmetic=(arithmetic + (2 * radix if is_last else 4 * (radix - 1))) / radix,
        access=(6 * radix + 10 * spilled) / radix,
        scalar=8 / radix,
    )


def _all_levels(radices: Shape, registers: int) -> list[Events]:
    return [_level(x, registers, is_last=k == len(radices)) for k, x in enumerate(radices, 1)]


@functools.lru_cache(maxsize=4096)
def _radices(length: int, registers: int, rates: Events) -> Shape:
    """The cheapest radices for a length. Of equally cheap orders, the largest comes first."""
    if (prime := largest_prime(length)) > LARGEST_RADIX:
        return prime, *_radices(length // prime, registers, rates)
    options = (
        (radix, *_radices(length // radix, registers, rates))
        for radix in range(LARGEST_RADIX, 1, -1)
        if length % radix == 0
    )

    def price(radices: Shape) -> float:
        return math.fsum(time_of(level, rates).core for level in _all_levels(radices, registers))

    return min(options, key=price, default=())


def _folds(length: int) -> list[int]:
    """The numbers of rows that fold a line into the squarest matrices."""
    small = [k for k in range(2, math.isqrt(length) + 1) if length % k == 0][-MOST_FOLDS:]
    return sorted({*small, *(length // k for k in small)})


class _Chooser:
    def __init__(self, transform: Transform, target: Target, is_repeated: bool) -> None:
        self.transform, self.target, self.is_repeated = transform, target, is_repeated
        self.itemsize = transform.dtype.itemsize
        self.line_bytes = 2 * transform.length * self.itemsize
        self.nbytes = transform.nbytes

    def methods(self) -> Iterator[Method]:
        outer, lines, length, _, is_real, _, source, sink = self.transform
        whole = Sweep(length, lines, self._radices(length), source, sink, mirrors=is_real)
        for sweep in self._tilings(whole):
            events = _total([self._events(sweep, self.nbytes, self.nbytes)], math.prod(outer))
            for grain, shared in self._sharings(math.prod(outer) * sweep.tasks, events):
                yield Method(outer, (sweep,), grain, shared)
        if all(side.point == side.form.step for side in (source, sink)):
            for rows in _folds(length):
                yield from self._line_by_line(self._folded(rows))

    def _radices(self, length: int) -> Shape:
        return _radices(length, self.target.registers, self.target.rates)

    def _folded(self, rows: int) -> list[Sweep]:
        """The sweeps for a line as a matrix with so many rows. They have no tiles yet."""
        _, lines, length, inverse, is_real, _, source, sink = self.transform
        source, sink = (
            x._replace(line=x.form.step, outer=x.outer + (x.line,) * (lines > 1))
            for x in (source, sink)
        )
        spare = Side(Form.APART, 1, 1, is_cold=self.line_bytes > self.target.cache)
        before, after = list[Sweep](), list[Sweep]()
        if is_real and inverse:
            before, source = [Sweep(length, length // 2, (), source, spare, mirrors=True)], spare
        elif is_real:
            after, sink = [Sweep(length, length // 2, (), spare, sink, mirrors=True)], spare
        # A pitch of many cache lines gets one more, so that a column lies in different sets.
        columns, line = length // rows, ops.CACHE_LINE // self.itemsize
        pitch = rows + line * (rows % (4 * line) == 0)
        ends = source._replace(point=columns * source.point), spare._replace(line=pitch)
        first = Sweep(rows, columns, self._radices(rows), *ends, twists=True)
        ends = spare._replace(point=pitch), sink._replace(point=rows * sink.point)
        return [*before, first, Sweep(columns, rows, self._radices(columns), *ends), *after]

    def _line_by_line(self, sweeps: list[Sweep]) -> Iterator[Method]:
        """Methods in which threads take whole lines, or else share each sweep of each line."""
        items = self.transform.outer + (self.transform.lines,) * (self.transform.lines > 1)
        count, last, rates = math.prod(items), len(sweeps) - 1, self.target.rates

        @functools.cache
        def tilings(number: int) -> list[tuple[Sweep, Events]]:
            ends = [self.nbytes if number == end else self.line_bytes for end in (0, last)]
            return [(x, self._events(x, *ends)) for x in self._tilings(sweeps[number])]

        def cheapest(number: int, is_shared: bool) -> tuple[Sweep, Events]:
            options = (
                (sweep, *sharing)
                for sweep, alone in tilings(number)
                for sharing in self._sharings(is_shared * sweep.tasks, alone)
            )
            sweep, grain, events = min(options, key=lambda x: time_of(x[2], rates).seconds)
            return dataclasses.replace(sweep, grain=grain), events

        for shares_sweeps in False, True:
            chosen, each = zip(*(cheapest(k, shares_sweeps) for k in range(last + 1)), strict=True)
            for grain, events in self._sharings(0 if shares_sweeps else count, _total(each, count)):
                yield Method(items, chosen, grain, events)

    def _tilings(self, sweep: Sweep) -> Iterator[Sweep]:
        width = min(self.target.vector_bytes // self.itemsize, floor_power_of_two(sweep.lines))
        most = MOST_TILE_VECTORS if sweep.radices else BATCH_VECTORS
        most = 1 if sweep.turns(sweep.source) else min(most, sweep.lines // width)
        for vectors in range(1, most + 1):
            yield dataclasses.replace(sweep, width=width, size=vectors * width)

    def _sharings(self, tasks: int, events: Events) -> Iterator[tuple[int, Events]]:
        """The grain and the events of some tasks on one thread, and on all of them."""
        yield 0, events
        if (threads := self.target.threads) > 1 and tasks > 1:
            events = team_for(tasks, self.target).events(events, is_repeated=self.is_repeated)
            yield -(-tasks // (threads * TASKS_A_THREAD)), events

    def _events(self, sweep: Sweep, *sizes: int) -> Events:
        """The events of a sweep over one item. Its source and its sink have these bytes in all."""
        target, turns = self.target, sweep.turns(sweep.source) + sweep.turns(sweep.sink)
        each = _all_levels(sweep.radices, target.registers)
        each += turns * [Events(access=8, shuffle=4 * math.log2(sweep.width), scalar=4)]
        each += (sweep.twists + sweep.mirrors) * [Events(arithmetic=8, access=6, scalar=4)]
        work = _total(each, sweep.rows * sweep.size / sweep.width / target.butterfly_speed)
        # A tile goes through one buffer between its levels, and through a second if it is turned.
        tile, passes = 2 * self.itemsize * sweep.size * sweep.rows, 1 + turns + sweep.mirrors
        held = tile * min(passes, 2)
        buffers = Events(
            row=1 + turns + max(sweep.radices[:-1], default=0) / 2,
            own_byte=3 * passes * tile * miss_rate(held, FIRST_LEVEL),
            spilled_byte=4 * held * miss_rate(2 * held, target.cache),
        )
        # A line of the cache that is written is read first.
        read = self._traffic(sweep, sweep.source, tile, sizes[0])
        written = self._traffic(sweep, sweep.sink, 2 * tile, sizes[1])
        return _total([work, buffers, read, written], -(-sweep.lines // sweep.size))

    def _traffic(self, sweep: Sweep, side: Side, moved: float, nbytes: int) -> Events:
        """The events of one side of a tile. Its rows may be runs that end within cache lines."""
        run, pitch = (n * self.itemsize for n in (sweep.size * side.form.step, side.point))
        is_long = 2 * self.itemsize * sweep.rows * sweep.lines > FIRST_LEVEL
        runs = 2 * sweep.rows / side.form.step * (pitch > run and is_long and not sweep.turns(side))
        moved += runs * (ops.CACHE_LINE - math.gcd(run, pitch, ops.CACHE_LINE))
        each = moving(1, 2 * nbytes, self.target)
        return _total([each], moved)._replace(jump=runs * (each.memory_byte + each.shared_byte / 4))
