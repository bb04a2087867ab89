"""The cost model: how many seconds a plan takes on a target.

1. `work.py` summarizes each stage, and `load.py` adds those up for a group.
2. `Estimator` cuts that load into tiles, adds their halos, and sees which cache holds each stream.
   That gives the `Events` of the thread that finishes last; see `teams.py`.
3. The target gives the time of each event. A core's work and its traffic go on side by side, so
   they add as the sides of a right triangle: 3 ms of work and 4 ms of traffic take 5 ms.
4. Each group counts as often as the loops around it run.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.analysis.independence import is_masked
from stridewise.analysis.induction import expected_trips
from stridewise.index import Shape
from stridewise.ir import ops
from stridewise.limits import FROM_EARLIER_FRONTS, LARGEST_LOCAL, SHORTEST_LONE_ROW, UNKNOWN_TRIPS
from stridewise.schedule import load as loads
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.gpu.cost import kernel_events, resident_events
from stridewise.schedule.gpu.resident import Residence
from stridewise.schedule.jamming import jammed_nests
from stridewise.schedule.load import Load
from stridewise.schedule.matrices import arrangement_of
from stridewise.schedule.owners import load_of_an_owner
from stridewise.schedule.plan import Branch, Group, Loop, Plan, Step, tile_counts
from stridewise.schedule.sorts import Shares
from stridewise.schedule.streams import is_one_block
from stridewise.schedule.teams import even_team, team_for
from stridewise.schedule.work import Work, measure
from stridewise.stages.blocks import Site
from stridewise.stages.stage import Routine, Stage
from stridewise.stages.terms import Array
from stridewise.target import FIRST_LEVEL, NOMINAL_THREADS, OPERATIONS, Events, Target, miss_rate

TRAFFIC = Events._fields.index("shared_byte")
OVERHEAD = Events._fields.index("call")


class Time(NamedTuple):
    """The three parts of a group's time, in nanoseconds."""

    core: float
    traffic: float
    overhead: float

    @property
    def seconds(self) -> float:
        return (math.hypot(self.core, self.traffic) + self.overhead) * 1e-9


def time_of(events: Events, rates: Events) -> Time:
    each = [*map(operator.mul, events, rates)]
    return Time(sum(each[:TRAFFIC]), sum(each[TRAFFIC:OVERHEAD]), sum(each[OVERHEAD:]))


@dataclass(frozen=True)
class Surroundings:
    """What a group's cost depends on besides the group."""

    footprint: float  # The group's block touches this many bytes.
    is_repeated: bool  # Whether the group is in a loop, where other threads stay awake.
    in_task: bool  # Whether the group has one thread, as the others run their own tiles of a batch.


class CostModel:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._work: dict[object, Work] = {}
        self._loads: dict[object, Load] = {}
        self._surroundings: dict[object, Surroundings] = {}

    def work(self, stage: Stage, *, per_row: bool = False, specialize: bool = True) -> Work:
        key = stage.body, stage.spans, stage.store, per_row, specialize
        if not (work := self._work.get(key)):
            work = measure(stage, per_row=per_row, specialize=specialize, target=self.target)
            self._work[key] = work
        return work

    def work_in(self, group: Group, *, specialize: bool = True) -> Callable[[Stage], Work]:
        return lambda stage: self.work(stage, per_row=stage in group.per_row, specialize=specialize)

    def load(
        self, group: Group, spilled: Collection[Stage] = (), *, specialize: bool = True
    ) -> Load:
        work_of = self.work_in(group, specialize=specialize)
        if spilled or not group.schedule.stages:  # The group is still growing.
            return loads.load_of(group, work_of, self.target, spilled)
        key = group, group.schedule, group.recycled, specialize, self.target.threads
        if key not in self._loads:
            load_of = loads.load_of if group.schedule.owners == 1 else load_of_an_owner
            self._loads[key] = load_of(group, work_of, self.target)
        return self._loads[key]

    def surroundings(self, stages: Iterable[Stage], site: Site) -> Surroundings:
        return Surroundings(loads.footprint(stages, self.work), site.is_repeated, site.in_task)

    def surroundings_of(self, plan: Plan) -> Surroundings:
        groups = tuple(step for step in plan.steps if isinstance(step, Group))
        if (key := (plan, groups)) not in self._surroundings:
            stages = (stage for group in groups for stage in group.stages)
            self._surroundings[key] = self.surroundings(stages, plan.block.source.site)
        around = self._surroundings[key]
        if not plan.overwritten:
            return around
        saved = sum(plan.results[k].nbytes for k in plan.overwritten)
        return dataclasses.replace(around, footprint=max(saved, around.footprint - saved))

    def seconds(self, plan: Plan) -> float:
        rates = self.target.rates
        return sum(times * time_of(events, rates).seconds for times, events in self.events(plan))

    def frequencies(self, plan: Plan, times: float = 1) -> Iterator[tuple[float, Plan]]:
        """A plan and its nested plans, each with how often it runs. Arms are equally likely."""
        yield times, plan
        for step in plan.steps:
            inner: list[tuple[float, Plan]] = []
            if isinstance(step, Branch):
                inner += ((1 / len(step.arms), arm) for arm in step.arms)
            elif isinstance(step, Loop) and step.control.is_parallel:
                assert isinstance(step.count, int)
                rounds = step.count * team_for(step.count, self.target).share
                inner += ((rounds, body) for body in step.plans)
            elif isinstance(step, Loop) and not step.team:
                trips = (
                    step.count if isinstance(step.count, int) else expected_trips(step.control.op)
                )
                if step.control.in_task and step.test and is_masked(step.control.op):
                    trips = UNKNOWN_TRIPS // 2  # A tile waits only for its own slowest element.
                inner += zip(step.passes(trips), step.plans, strict=False)
                inner += [(trips, step.test)] if step.test else []
                inner += ((2, each.unchanged) for each in step.time_blocks[:1])
            for each, part in inner:
                yield from self.frequencies(part, times * each)

    def events(self, function: Plan) -> Iterator[tuple[float, Events]]:
        """The events of each group and each copy, with how often it runs."""
        return ((times, events) for times, _, events in self.events_by_step(function))

    def events_by_step(self, function: Plan) -> Iterator[tuple[float, Step, Events]]:
        for times, plan in self.frequencies(function):
            around = self.surroundings_of(plan)
            for step in plan.steps:
                yield from ((times, step, self._copy(x.nbytes, around)) for x in plan.copies(step))
                if isinstance(step, Group):
                    yield times, step, self._group(step, around)
                elif isinstance(step, Routine):
                    yield times, step, self._routine(step, around)
                elif isinstance(step, Loop) and step.control.is_parallel:
                    yield times, step, self._tasks(step, around)
                elif isinstance(step, Loop) and step.team:
                    where = Residence(step, step.team, step.batch_axes)
                    yield times, step, resident_events(where, self.work, self.target)

    def code(self, group: Group, *, specialize: bool = True) -> int:
        """Roughly the operations in a group's code. A row with edges has several copies of it."""
        specialize &= group.schedule.specialize
        size, jammed = 0, jammed_nests(group) if specialize else ()
        for nest in group.nests:
            works = [*map(self.work_in(group), nest.stages)]
            copies = 3 if specialize and any(work.has_edges for work in works) else 0
            copies = max(copies, 1) * group.schedule.jam if nest in jammed else copies
            size += OPERATIONS.loop * (1 + copies) + sum(
                w.general_size + copies * w.size for w in works
            )
        size += OPERATIONS.register_tile * len(group.contractions)
        return size

    def group_seconds(self, group: Group, around: Surroundings) -> float:
        return time_of(self._group(group, around), self.target.rates).seconds

    def copy_seconds(self, nbytes: int, around: Surroundings) -> float:
        return time_of(self._copy(nbytes, around), self.target.rates).seconds

    def _group(self, group: Group, around: Surroundings) -> Events:
        if self.target.gpu:
            return kernel_events(group, self.work, self.target)
        load = self.load(group, specialize=group.schedule.specialize)
        return Estimator(group, load, around, self.target).events(group.schedule)

    def _tasks(self, loop: Loop, around: Surroundings) -> Events:
        """The traffic of a loop over tiles of a batch. Its groups find their data in the cache."""
        read, written = (sum(x.nbytes for x in {*arrays}) for arrays in (loop.reads, loop.writes))
        _, shared, memory = _levels(read + written, self.target)
        assert isinstance(loop.count, int)
        team = even_team(min(loop.count, self.target.threads), self.target)
        moved = (read + 2 * written) * team.share
        if loop.plans and loop.plans[0].block.source.site.in_windows:
            # FFTs prefetch the next tile, so the traffic overlaps their work. Both together take
            # about hypot(work, traffic), and only what that adds to the work is counted here.
            work = self.seconds(loop.plans[0]) * loop.count * team.share
            traffic = Events(shared_byte=shared * moved, memory_byte=memory * moved * team.crowding)
            seconds = time_of(traffic, self.target.rates).seconds
            moved *= seconds / (math.hypot(work, seconds) + work)
        own = Events(
            tile=loop.count * team.share,
            shared_byte=shared * moved,
            memory_byte=memory * moved,
            call=1,
        )
        return team.around(own, is_repeated=around.is_repeated)

    def _routine(self, routine: Routine, around: Surroundings) -> Events:
        match routine.kind:
            case ops.transpose:
                return self._transpose(routine.writes[0])
            case ops.radix_sort:
                return self._sort(routine, around)
            case ops.matrix_routine:
                return self._matrices(routine, around)
            case ops.fft:  # Its method was priced when it was chosen.
                return Events(*routine.attributes["method"].events)
        return Events()

    def _transpose(self, result: Array) -> Events:
        """The events of transposing an array in the core's cache, by a network of shuffles."""
        vectors = result.nbytes / self.target.vector_bytes
        levels = math.log2(self.target.vector_bytes / result.dtype.itemsize)
        return Events(access=2 * vectors, shuffle=levels * vectors, own_byte=2 * result.nbytes)

    def _sort(self, sort: Routine, around: Surroundings) -> Events:
        """A sort reads its operands, and writes its results and as many spares."""
        shares = Shares.of(sort, self.target, in_task=around.in_task)
        nbytes = sum(array.nbytes for array in sort.inputs)
        team = even_team(shares.threads, self.target)
        own = moving(nbytes * (1 + 4 * shares.sorted_part) * team.share, 3 * nbytes, self.target)
        own = own._replace(scalar=shares.operations * team.share, call=1)
        return team.around(own, is_repeated=around.is_repeated, forks=shares.forks)

    def _matrices(self, routine: Routine, around: Surroundings) -> Events:
        """A factorization copies its arrays in and out, and does no arithmetic meanwhile."""
        how = arrangement_of(routine, self.target, in_task=around.in_task)
        own, shared, memory = _levels(how.nbytes, self.target)
        work, moved = how.work, how.nbytes / how.threads
        work = work._replace(
            own_byte=work.own_byte + own * moved,
            spilled_byte=shared * moved,
            stalled_byte=memory * moved,
        )
        return even_team(how.threads, self.target).around(work, is_repeated=around.is_repeated)

    def _copy(self, nbytes: int, around: Surroundings) -> Events:
        target = self.target
        if target.gpu:
            return Events(memory_byte=2 * nbytes, call=1)
        if nbytes <= LARGEST_LOCAL:
            return Events()
        is_shared = nbytes > target.cache and not around.in_task
        team = even_team(target.threads if is_shared else 1, target)
        own, shared, memory = _levels(max(around.footprint, 2 * nbytes), target)
        moved = 2 * nbytes * team.share
        return Events(
            access=moved / target.vector_bytes,
            own_byte=own * moved,
            shared_byte=shared * moved,
            memory_byte=1.5 * memory * moved * team.crowding,
            fork=team.height,
        )


def moving(nbytes: float, footprint: float, target: Target) -> Events:
    """The traffic of moving so many bytes, within arrays that have `footprint` bytes in all."""
    own, shared, memory = _levels(footprint, target)
    return Events(own_byte=own * nbytes, shared_byte=shared * nbytes, memory_byte=memory * nbytes)


def _levels(footprint: float, target: Target) -> tuple[float, float, float]:
    """The shares of accesses that pass each level: the core's cache, the shared one, and memory."""
    memory = miss_rate(footprint, target.shared_caches)
    beyond_own = max(memory, miss_rate(footprint, target.busy_cores * target.cache))
    return max(beyond_own, miss_rate(footprint, FIRST_LEVEL)), beyond_own - memory, memory


def _narrowed(target: Target, threads: int) -> Target:
    """The target with the caches of only so many threads, or of those that the rates assume."""
    threads = max(threads, NOMINAL_THREADS)
    return dataclasses.replace(target, threads=threads) if threads < target.threads else target


def _parts(group: Group) -> int:
    """Into how many parts the group's scatters can be cut, which go to different places."""
    shared = (x for x in group.stored if x.spans and not x.is_serial)
    return max((-(-x.shape[0] // (x.parts.run if x.parts else 1)) for x in shared), default=1)


def _growth(halo: list[float], tile: Shape, counts: Shape) -> list[float]:
    """For each axis, how much longer the tiles are with their halos than without."""
    return [1 + halo[k] / tile[k] * (count - 1) / count for k, count in enumerate(counts)]


class Estimator:
    """The events of one group under any schedule. It is quick, as the search asks about many.

    `own`, `shared` and `memory` are the bytes that pass each level before tiling. `runs` counts the
    contiguous rows that come from beyond the core's cache, and `jumps` the accesses that no
    prefetcher foresees. `crossed` is the bytes that are read across rows. Nontemporal stores could
    write `bypassable` bytes, and save `spared` and `spared_shared` bytes of traffic. A group may
    fit the cache though its block does not. Then `staying` bytes would be there for their reader.
    """

    def __init__(self, group: Group, load: Load, around: Surroundings, target: Target) -> None:
        if around.in_task:
            target = target.alone
        self.group, self.load, self.around, self.target = group, load, around, target
        self.own = self.shared = self.memory = self.jumps = self.runs = 0.0
        self.crossed = self.bypassable = self.spared = self.spared_shared = self.staying = 0.0
        self.itemsize, self.core = group.stages[-1].dtype.itemsize, Events(**load.events)
        moved = sum(x.nbytes for x in load.streams if not x.is_recycled)
        footprint = max(around.footprint, moved)
        self.batched = [x for x in load.streams if x.is_one_of_a_batch]
        tables = [x.footprint for x in load.streams if x.jumps and not x.is_store]
        for stream in load.streams:
            size = stream.footprint if stream.jumps else max(footprint, stream.footprint)
            caches = target
            if stream.jumps and not stream.is_store:
                # Tables share the cache. A larger one takes only as much of it as this one does.
                size = sum(min(table, size) for table in tables)
                # Every thread reads all of a table, so the caches of more cores do not help.
                caches = _narrowed(target, 1)
            elif stream.jumps:
                caches = _narrowed(target, _parts(group) * group.schedule.owners)
            own, shared, memory = _levels(size, caches)
            # A line that is written is read first.
            nbytes = stream.nbytes * (1 + (stream.is_store and not stream.is_recycled))
            # Random accesses overlap in time, so the shared cache is charged only for the bytes
            # that they use. The other levels are charged for whole lines.
            lines = max(nbytes, stream.jumps * ops.CACHE_LINE)
            self.own += own * lines
            self.shared += shared * nbytes
            self.memory += memory * lines
            self.jumps += stream.jumps * (memory + shared / 4)
            if not stream.jumps:
                rows = (memory + shared / 2) * stream.nbytes / max(stream.run, 1)
                self.runs += rows
                self.jumps += 0 if stream.is_continued else rows
            self.crossed += stream.is_transposed * (memory + shared / 2) * stream.nbytes
            if stream.can_bypass:
                self.bypassable += stream.nbytes
                self.spared += memory * nbytes
                self.spared_shared += shared * nbytes
                evicted = _levels(max(moved, stream.array_bytes), target)[2]
                self.staying += max(0, memory - evicted) * stream.nbytes

    def _missed(self, tables: int) -> float:
        """The jumps that go to a batch of tables, if so many of those are in use at once."""
        if not self.batched:
            return 0
        _, shared, memory = _levels(tables * sum(x.footprint for x in self.batched), self.target)
        return sum(x.jumps for x in self.batched) * (memory + shared / 4)

    def round_trip(self, nbytes: float) -> float:
        """The seconds that it takes to store `nbytes`, and to load them in another group."""
        own, shared, memory = _levels(max(self.around.footprint, nbytes), self.target)
        team = even_team(self.target.threads, self.target)
        moved, memory = 2 * nbytes * team.share, memory * team.crowding
        events = Events(
            own_byte=own * moved, shared_byte=shared * moved, memory_byte=memory * moved
        )
        return time_of(events, self.target.rates).seconds

    def seconds(self, schedule: GroupSchedule) -> float:
        return time_of(self.events(schedule), self.target.rates).seconds

    def events(self, schedule: GroupSchedule) -> Events:
        return self.tiled(schedule, schedule.tile or self.group.extents, schedule.grain)

    def tiled(self, schedule: GroupSchedule, tile: Shape, grain: int) -> Events:
        """The events under a schedule, but with this tile and grain in place of its own."""
        group, load, target = self.group, self.load, self.target
        counts = tile_counts(group.extents, tile)
        tiles = math.prod(counts)
        growth, core = _growth(load.halo, tile, counts), self.core
        if counts[-1] > 1 and load.halo[-1]:  # Even a narrow halo takes a whole vector.
            growth[-1] += target.vector_bytes / self.itemsize / tile[-1]
        if schedule.jam > 1 and (load.halo[axis := schedule.jam_axis] or tile[axis] % schedule.jam):
            growth[axis] += (schedule.jam - 1) / tile[axis]  # Leftover rows are not jammed.
        redone = math.prod(growth)  # Each tile computes its halo too.
        fetched = math.prod(_growth(load.read_halo, tile, counts))
        rows = core.row * redone / growth[-1] * counts[-1]
        # A tile that takes a little of several tables of a batch has to keep them all in the cache.
        cycling = self._missed(tile[0]) - self._missed(1) if tiles > counts[0] else 0

        # Rings and reread rows come from whichever cache holds the tile's working set.
        working_set, reread = load.depth * group.plane(tile), load.reread * redone
        from_memory = miss_rate(working_set * target.threads, target.shared_caches)
        own = self.own * fetched + reread * miss_rate(working_set, FIRST_LEVEL)
        shared = self.shared * fetched
        spilled = FROM_EARLIER_FRONTS * reread * miss_rate(working_set, target.thread_cache)
        memory = self.memory * fetched + reread * from_memory
        breaks, stalled = self.runs * counts[-1] if counts[-1] > 1 else 0.0, 0.0
        for axis in range(1, len(tile) - 1):
            breaks += self.runs / math.prod(tile[axis:-1]) if counts[axis] > 1 else 0
        if (across := load.across) is not None:
            # In a transposed read, each lane is in a cache line of its own. If the pitch is a power
            # of two, those lines share one set of the cache, so the next row finds them there only
            # if rows are short.
            together = schedule.jam if schedule.jam_axis == across else 1
            lines = load.transposed * max(0, ops.CACHE_LINE / (4 * together) - 1)
            shared += lines * miss_rate(tile[-1], target.vector_bytes)
            between = math.prod(tile[across + 1 :]) * ops.CACHE_LINE
            memory += lines * miss_rate(between, target.thread_cache)
            if not (schedule.prefetch and is_one_block(group, tile, across, target)):
                breaks += self.crossed / (tile[across] * self.itemsize)
        memory += breaks * target.overshoot * ops.CACHE_LINE

        accesses = core.access * redone
        if counts[-1] > 1:  # The ends of a cut row are tested, and results go through rings.
            rows *= target.cut_row if any(load.halo) else 2
            accesses += 2 * self.bypassable / target.vector_bytes * bool(group.rings)
        row_bytes = tile[-1] * self.itemsize
        is_long = counts[-1] == 1 or row_bytes >= SHORTEST_LONE_ROW
        if bypasses := schedule.nontemporal and self.bypassable > 0 and is_long:
            # Each row is made in the cache, and then copied out.
            memory += self.bypassable + self.staying - self.spared
            shared -= self.spared_shared
            accesses += 2 * self.bypassable / target.vector_bytes
            rows += 2 * self.bypassable / row_bytes
        if group.overwrites:  # All its results are made in rings, and then copied to memory.
            copied = sum(x.nbytes for x in load.streams if x.is_store) - bypasses * self.bypassable
            accesses += 2 * copied / target.vector_bytes
            rows += 2 * copied / row_bytes
        if schedule.prefetch:
            accesses += (self.shared + self.memory) / ops.CACHE_LINE
        elif load.nests > 1 or bypasses:
            stalled = memory
        excess = max(0.0, 1 - target.prefetched_streams / max(load.most_streams, 1))
        if load.only_reduces:
            excess = max(excess, 1 - max(load.most_streams, 1) / target.busy_streams)

        # The last thread to finish does this share of the whole.
        tasks = (-(-tiles // grain) if grain else 1) * schedule.owners
        share, crowding, height = team_for(tasks, target)
        share *= schedule.owners  # The load is that of one owner.
        events = Events(
            share * redone * core.arithmetic,
            share * accesses,
            share * redone * core.shuffle,
            share * redone * core.lane,
            share * redone * core.scalar,
            share * rows,
            share * (tiles - 1) * len(group.nests),
            share * (own + redone * core.own_byte),
            share * spilled,
            share * stalled,
            share * shared,
            share * crowding * memory,
            share * excess * (memory + shared / 2),
            share * (self.jumps + breaks + cycling),
            math.prod(group.extents) > LARGEST_LOCAL // 4,
            height,
            0 if self.around.is_repeated else height,
        )
        if load.products:
            more = zip(*(x.events(tile, group.stride) for x in load.products), strict=True)
            events = Events(
                *(x + share * redone * sum(y) for x, y in zip(events, more, strict=True))
            )
        return events
