"""The choices that only a GPU has, made by the same cost model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from stridewise.limits import GPU_DEPTHS, WORTHWHILE
from stridewise.schedule.cost import Surroundings, time_of
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.fusion import AnyOpenGroup
from stridewise.schedule.gpu.cost import kernel_events, march_events
from stridewise.schedule.gpu.grouping import OpenKernel
from stridewise.schedule.gpu.kernels import marches, variants
from stridewise.schedule.gpu.mapping import with_points
from stridewise.schedule.gpu.points import recomputes
from stridewise.schedule.gpu.resident import residences
from stridewise.schedule.layout_search import might_update_in_place
from stridewise.schedule.plan import Group, Loop, Plan, TimeBlock
from stridewise.schedule.search import Search
from stridewise.stages.blocks import BlockGraph
from stridewise.target import Events


class GpuSearch(Search):
    blocks_last = False  # A loop can be one kernel only if the loops within it are settled.
    _has_marched = False  # whether the latest draft fused stages that only marching can

    def drafts(self, source: BlockGraph) -> Iterator[Plan]:
        """Drafts with marching kernels, which fuse more stages at some cost, and then without."""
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
        """The cheapest kind of kernel. Marching is optional, as threads can recompute reads."""
        ways: list[tuple[Events, GroupSchedule]] = []
        if must_march or recomputes(group):
            traffic = group.traffic
            ways += ((march_events(x, traffic, self.target), way) for way, x in marches(group))
        if not (must_march and ways):
            for way in with_points(group, self.target), *variants(group):
                scheduled = dataclasses.replace(group, schedule=way)
                ways.append((kernel_events(scheduled, self.model.work, self.target), way))
        return min(ways, key=lambda way: time_of(way[0], self.target.rates).seconds)[1]

    def time_blocks(self, loop: Loop, single: TimeBlock) -> list[TimeBlock]:
        """Choose between a launch for each pass of one or more trips, and one resident kernel."""
        best = self.pick_loop([*self.loops(dataclasses.replace(loop, time_blocks=[single]))])
        loop.team, loop.batch_axes = best.team, best.batch_axes
        return best.time_blocks

    def loops(self, plain: Loop) -> Iterator[Loop]:
        yield plain
        ways = self.resident(plain)
        # With launches gone, updating in place takes more steps but moves less, and so may win.
        if updating := ways and self._updating_in_place(plain):
            ways += self.resident(updating)
        yield from ways
        if all(self._seconds(way) > self._seconds(plain) / GPU_DEPTHS[-1] for way in ways):
            yield from self._blocked(plain)

    def _updating_in_place(self, plain: Loop) -> Loop | None:
        body = plain.time_blocks[0].body
        layout = body.block.source.graph.layout
        if layout.in_place or not (might_update_in_place(body) and self.budget.allows()):
            return None
        single = self.time_block(plain, 1, dataclasses.replace(layout, in_place=True))
        return dataclasses.replace(plain, time_blocks=[single])

    def _blocked(self, plain: Loop) -> Iterator[Loop]:
        """The loop blocked in time. Planning is slow, so this stops at the first depth to lose."""
        (single,) = plain.time_blocks
        effort = self.budget.planning_seconds(
            [s for group in single.body.groups() for s in group.stages]
        )
        legal, lowest = self.depths(plain, single), self.model.seconds(single.body)
        for depth in (depth for depth in GPU_DEPTHS if depth in legal):
            if not (
                blocks := self.budget.allows(depth * effort)
                and self.with_depth(plain, single, depth)
            ):
                return
            yield dataclasses.replace(plain, time_blocks=blocks)
            each = self.model.seconds(blocks[0].body) / depth
            # The first depth pays for marching at all, so the next may gain even if it does not.
            starts_marching = depth == 2 and any(x.schedule.tile for x in blocks[0].body.groups())
            if each > WORTHWHILE * lowest and not starts_marching:
                return
            lowest = each

    def resident(self, plain: Loop) -> list[Loop]:
        ways = residences(plain)
        return [dataclasses.replace(plain, team=x.team, batch_axes=x.axes) for x in ways]

    def pick_loop(self, ways: Sequence[Loop]) -> Loop:
        """The best way to run a loop. Later ways have more code, so they must clearly win."""
        costs, best = [*map(self._seconds, ways)], 0
        for number, seconds in enumerate(costs):
            best = number if seconds < WORTHWHILE * costs[best] else best
        return ways[best]

    def _seconds(self, loop: Loop) -> float:
        return self.model.seconds(Plan(loop.time_blocks[0].body.block, [], [loop], []))
