"""How many trips of a loop to make in one pass over memory.

Planning a body of several trips builds all its terms again, which is slow. So depths are priced
from the plan of a single trip, and as a rule only the winner is planned.

1. A lower bound on the time proposes a depth, then one of at most half that depth, and so on.
2. A summary of the single trip prices those. It has the trip's work, its traffic, and its reach:
   how far the elements that it reads lie from those that it stores.
3. The cheapest is planned. If its real price is not what the summary said, as when its trips do not
   fuse, the proposals are planned and compared after all.

A five-point stencil reaches one element each way. Four trips of it do four times the work for the
traffic of one. They keep three more rings, and the first of them computes a halo of three each way.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence

from stridewise.limits import GROWTH_A_TRIP, WORTHWHILE
from stridewise.schedule.budget import Budget
from stridewise.schedule.cost import CostModel, Estimator, Surroundings, time_of
from stridewise.schedule.load import Load, reach_of
from stridewise.schedule.plan import Group, Plan, TimeBlock
from stridewise.schedule.teams import even_team
from stridewise.schedule.tiling import cheapest_schedule
from stridewise.stages.graph import only_moves
from stridewise.stages.intervals import Interval


class Depths:
    """The choice among the `legal` depths of a loop, whose single trip is planned as `body`."""

    def __init__(
        self, body: Plan, legal: Sequence[int], trips: int, model: CostModel, odd: float = 0
    ) -> None:
        """If the loop's passes are an `odd` number, they take so many seconds more, for a copy."""
        self._odd = odd
        self.body, self.legal, self.trips, self.model = body, legal, trips, model
        times = [time_of(events, model.target.rates) for _, events in model.events(body)]
        self._core = sum(time.core for time in times)
        self._traffic = sum(time.traffic for time in times)
        self._overhead = sum(time.overhead for time in times)
        self._single = sum(time.seconds for time in times)

    @property
    def most_saved(self) -> float:
        """The most seconds that any depth is expected to save, for each trip."""
        lowest = self._bound(depth := min(self.legal, key=self._bound))
        if self.is_stencil:  # The summary also knows that copies of carries drop out.
            lowest = min(lowest, self._a_trip(depth, self._estimated(depth)))
        return max(0.0, self._single - lowest)

    @property
    def is_stencil(self) -> bool:
        """Whether the body reads neighbours. Other loops gain in ways that no summary shows."""
        return any(self.body.groups()) and any(far.width for far in self._summary.reach)

    def choose(
        self, plan: Callable[[int], list[TimeBlock] | None], budget: Budget
    ) -> list[TimeBlock] | None:
        """The best time blocks, or None if single trips are. `plan` makes those of a depth."""
        planned, estimated = functools.cache(plan), functools.cache(self._estimated)
        may_fuse = True

        @functools.cache
        def real(depth: int) -> float:
            nonlocal may_fuse
            if not (blocks := may_fuse and planned(depth)):
                return math.inf
            # If none of these trips share a group, then neither would fewer or more of them.
            may_fuse = len(blocks[0].body.steps) < depth * len(self.body.steps)
            return self.model.seconds(blocks[0].body)

        depth = self._cheapest(estimated, budget) if self.is_stencil else 1
        if depth == 1 or not self._is_near(real(depth), estimated(depth), depth):
            depth = self._cheapest(real, budget)
        return planned(depth) if depth > 1 else None

    def proposal(self, budget: Budget) -> int:
        """The depth that the summary says is best, or else the bound, with nothing planned."""
        if self.is_stencil:
            return self._cheapest(self._estimated, budget)
        depth = min(self.legal, key=self._bound)
        return depth if self._bound(depth) < WORTHWHILE * self._single else 1

    def _is_near(self, real: float, estimated: float, depth: int) -> bool:
        """Whether a pass costs about what was estimated, and is still worth its code."""
        pays = self._a_trip(depth, real) < WORTHWHILE * self._single
        return pays and math.isclose(real, estimated, rel_tol=2 * (1 - WORTHWHILE))

    def _cheapest(self, a_pass: Callable[[int], float], budget: Budget) -> int:
        """The best depth. Each proposal has less code than the last, so wins if a little slower."""
        left, best, lowest = self.legal, 1, self._single
        while left and self._bound(depth := min(left, key=self._bound)) < WORTHWHILE * lowest:
            seconds = self._a_trip(depth, a_pass(depth))
            if seconds < min(WORTHWHILE * self._single, lowest / WORTHWHILE):
                best, lowest = depth, seconds
            left = [d for d in left if d <= (depth + 1) // 2 and budget.allows()]
        return best

    def _a_trip(self, depth: int, a_pass: float) -> float:
        """The mean seconds of a trip. Those that are left over are made one by one."""
        passes, left = divmod(self.trips, depth)
        return (
            passes * a_pass + left * self._single + (passes + left) % 2 * self._odd
        ) / self.trips

    def _bound(self, depth: int) -> float:
        """The mean seconds of a trip if all trips fuse, and so share one trip's traffic."""
        target = self.model.target
        work = math.hypot(depth * self._core * (1 + GROWTH_A_TRIP * depth), self._traffic)
        a_pass = self._overhead + work
        if not any(group.schedule.grain for group in self.body.groups()):
            team = even_team(target.threads, target)
            a_pass = min(a_pass, work * team.share + team.height * target.rates.fork)
        return self._a_trip(depth, a_pass * 1e-9)

    @functools.cached_property
    def _summary(self) -> _Summary:
        model, around = self.model, self.model.surroundings_of(self.body)
        times = {group: model.group_seconds(group, around) for group in self.body.groups()}
        group = max(times, key=times.__getitem__)
        reach = reach_of(group, model.work_in(group))
        # A group that only copies a carry becomes a ring between the trips of a pass.
        others = (x for x in times if not (x is group or all(only_moves(s.body) for s in x.stages)))
        return _Summary(group, model.load(group), reach, around, sum(times[x] for x in others))

    def _estimated(self, depth: int) -> float:
        """The seconds of a pass in which the costliest group of each trip fuses with the next."""
        summary = self._summary
        estimator = Estimator(*summary.repeated(depth), summary.around, self.model.target)
        return cheapest_schedule(estimator)[0] + depth * summary.rest


@dataclasses.dataclass(frozen=True)
class _Summary:
    """The costliest group of a trip, and the seconds of the `rest` that each trip repeats."""

    group: Group
    load: Load
    reach: list[Interval]
    around: Surroundings
    rest: float

    def repeated(self, depth: int) -> tuple[Group, Load]:
        """This group repeated `depth` times, as a stand-in that only serves for pricing."""
        group, load, reach, more = self.group, self.load, self.reach, depth - 1
        nests = [*group.nests]
        for _ in range(more):
            latest = nests[-len(group.nests) :]
            nests += (
                dataclasses.replace(x, halo=[*map(Interval.plus, x.halo, reach)]) for x in latest
            )
        # Results now go to the next trip through rings. A field is read at most as far back as the
        # trip reaches, and on average half as far.
        rows = reach[0].width // 2 + 1
        rings = group.rings | dict.fromkeys(group.stored, rows)
        carried = sum(stage.volume * stage.dtype.itemsize for stage in group.stored)
        widening = [more * far.width / 2 for far in reach]  # of the halo, as a mean over the trips
        return dataclasses.replace(group, nests=nests, rings=rings), dataclasses.replace(
            load,
            events=Counter({name: depth * count for name, count in load.events.items()}),
            halo=[*map(operator.add, load.halo, widening)],
            read_halo=[*map(operator.add, load.read_halo, widening)],
            # Each trip has its own slice of what a scan reads or stacks.
            streams=load.streams + more * [stream for stream in load.streams if stream.footprint],
            reread=depth * load.reread + more * 2 * carried,
            depth=load.depth + more * max(load.depth, rows * carried / math.prod(group.extents)),
            nests=depth * load.nests,
            products=depth * load.products,
        )
