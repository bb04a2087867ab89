"""The choices that only a GPU has, made by the same cost model."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from stridewise.schedule.cost import Surroundings
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.fusion import AnyOpenGroup
from stridewise.schedule.gpu.mapping import with_points
from stridewise.schedule.gpu.resident import residences
from stridewise.schedule.plan import Group, Loop, Plan, TimeBlock
from stridewise.schedule.search import Search


class GpuSearch(Search):
    def finish(self, group: AnyOpenGroup, schedule: GroupSchedule, around: Surroundings) -> Group:
        whole = group.finish()
        whole.schedule = schedule
        whole.schedule = with_points(whole, self.target)
        return whole

    def time_blocks(self, loop: Loop, single: TimeBlock) -> list[TimeBlock]:
        """Its trips are launched from the host, or else one kernel makes them all."""
        launched = dataclasses.replace(loop, time_blocks=[single])
        ways = [launched]
        ways += (
            dataclasses.replace(launched, team=where.team, batch_axes=where.axes)
            for where in residences(launched)
        )
        best = self.pick_loop(ways)
        loop.team, loop.batch_axes = best.team, best.batch_axes
        return best.time_blocks

    def pick_loop(self, ways: Sequence[Loop]) -> Loop:
        return min(ways, key=self._seconds)

    def _seconds(self, loop: Loop) -> float:
        return self.model.seconds(Plan(loop.time_blocks[0].body.block, [], [loop], []))
