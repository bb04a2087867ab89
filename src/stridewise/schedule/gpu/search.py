"""The choices that only a GPU has, made by the same cost model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from stridewise.schedule.cost import Surroundings, time_of
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.fusion import AnyOpenGroup
from stridewise.schedule.gpu.cost import kernel_events, march_events
from stridewise.schedule.gpu.grouping import OpenKernel
from stridewise.schedule.gpu.kernels import marches, variants
from stridewise.schedule.gpu.mapping import with_points
from stridewise.schedule.gpu.points import recomputes
from stridewise.schedule.gpu.resident import residences
from stridewise.schedule.plan import Group, Loop, Plan, TimeBlock
from stridewise.schedule.search import WORTHWHILE, Search
from stridewise.stages.blocks import BlockGraph
from stridewise.target import Events

DEPTHS = (2, 3, 4, 6, 8)  # in time


class GpuSearch(Search):
    _has_marched = False  # whether the latest draft fused stages that only marching can

    def drafts(self, source: BlockGraph) -> Iterator[Plan]:
        """Kernels that march fuse more stages, at some cost. So the same is tried without them."""
        self._has_marched = False
        yield from [*super().drafts(source)]
        if self._has_marched and self.budget.allows():
            self.planner.may_march = False
            plain = [*super().drafts(source)]
            self.planner.may_march = True
            yield from plain

    def finish(self, group: AnyOpenGroup, schedule: GroupSchedule, around: Surroundings) -> Group:
        assert isinstance(group, OpenKernel)
        self._has_marched |= group.must_march
        whole = group.finish()
        whole.schedule = schedule
        whole.schedule = self.pick_kernel(whole, must_march=group.must_march)
        return whole

    def pick_kernel(self, group: Group, *, must_march: bool) -> GroupSchedule:
        """Any group can do without marching, as a thread can compute whatever it reads."""
        ways: list[tuple[Events, GroupSchedule]] = []
        if must_march or recomputes(group):
            ways += ((march_events(group, x, self.target), way) for way, x in marches(group))
        if not (must_march and ways):
            for way in with_points(group, self.target), *variants(group):
                scheduled = dataclasses.replace(group, schedule=way)
                ways.append((kernel_events(scheduled, self.model.work, self.target), way))
        return min(ways, key=lambda way: time_of(way[0], self.target.rates).seconds)[1]

    def time_blocks(self, loop: Loop, single: TimeBlock) -> list[TimeBlock]:
        """The host launches its trips, one or several a pass, or else one kernel makes them all."""
        best = self.pick_loop([*self.loops(dataclasses.replace(loop, time_blocks=[single]))])
        loop.team, loop.batch_axes = best.team, best.batch_axes
        return best.time_blocks

    def loops(self, plain: Loop) -> Iterator[Loop]:
        """Planning a depth is slow, so depths are tried only for as long as each one gains."""
        yield plain
        yield from (ways := self.resident(plain))
        (single,) = plain.time_blocks
        if any(self._seconds(way) < self._seconds(plain) / DEPTHS[-1] for way in ways):
            return
        # The first depth pays for marching at all, so the next may gain even if that one does not.
        legal, lowest = self.depths(plain, single), 1.5 * self.model.seconds(single.body)
        for depth in (depth for depth in DEPTHS if depth in legal):
            if not (self.budget.allows() and (blocks := self.with_depth(plain, single, depth))):
                return
            if (each := self.model.seconds(blocks[0].body) / depth) > WORTHWHILE * lowest:
                return
            yield dataclasses.replace(plain, time_blocks=blocks)
            lowest = each

    def resident(self, plain: Loop) -> list[Loop]:
        ways = residences(plain)
        return [dataclasses.replace(plain, team=x.team, batch_axes=x.axes) for x in ways]

    def pick_loop(self, ways: Sequence[Loop]) -> Loop:
        return min(ways, key=self._seconds)

    def _seconds(self, loop: Loop) -> float:
        return self.model.seconds(Plan(loop.time_blocks[0].body.block, [], [loop], []))
