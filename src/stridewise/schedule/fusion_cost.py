"""Whether one more stage should join a fusion group, by the cost model."""

from __future__ import annotations

import math

from stridewise.schedule.cost import CostModel, Estimator, Surroundings
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.grouping import Dependences
from stridewise.schedule.groups import arrange
from stridewise.schedule.plan import Group
from stridewise.schedule.tiling import cheapest_tiling
from stridewise.stages.stage import Stage


class FusionJudge:
    """For one group. A stage joins it unless the two would take less time apart.

    A value stays out of memory only once its last reader has joined, so the first readers of many
    values may each lose a little. The group may run up a debt, of at most what those values cost.
    """

    def __init__(
        self, model: CostModel, needs: Dependences, around: Surroundings, *, in_a_block: bool
    ) -> None:
        self.model, self.needs, self.around, self.in_a_block = model, needs, around, in_a_block
        self.debt = 0.0
        self._seconds: dict[int, float] = {}  # of the group so far, by its number of stages

    def __call__(self, group: Group, stage: Stage) -> bool:
        if len(group.nests) > self.model.target.most_nests:
            return False
        is_uncut = _is_one_tile(group)
        if is_uncut and self.in_a_block:
            return True  # it has one thread anyway, and its nests hide each other's fetching
        if not (any(group.halos) or len(group.rings) > 1 or stage.is_serial or is_uncut):
            return True  # nothing is computed twice, and nothing can overflow the cache
        others = sorted(
            (s for s in group.stages if s is not stage), key=self.needs.order.__getitem__
        )
        if len(others) not in self._seconds:
            self._seconds[len(others)] = self._estimate(arrange(others, group.per_row - {stage}))[0]
        alone, _ = self._estimate(arrange([stage], {stage} if stage.reduces_row else set()))
        joint, spilling = self._estimate(group)
        debt = max(0.0, self.debt + joint - self._seconds[len(others)] - alone)
        if stays := debt <= (0 if is_uncut else spilling):
            self.debt, self._seconds[len(group.stages)] = debt, joint
        return stays

    def _estimate(self, group: Group | None) -> tuple[float, float]:
        """Its seconds, and those that could be spared if all readers of its stages joined it."""
        assert group
        members, target = set(group.stages), self.model.target
        spilled = [
            stage
            for stage in group.stages
            if not stage.store and not members.issuperset(self.needs.readers[stage])
        ]
        load = self.model.load(group, spilled)
        load.most_streams = 0  # fission can see to those later
        estimator = Estimator(group, load, self.around, target)
        seconds, _ = cheapest_tiling(estimator, GroupSchedule((), prefetch=True))
        sizes = sorted(stage.nbytes for stage in spilled)[:-1]  # one is likely to be a result
        return seconds, estimator.round_trip(sum(sizes))


def _is_one_tile(group: Group) -> bool:
    """Whether it is one row that cannot be cut, as when a stage gathers from another.

    Then it has one thread, and its rings are whole arrays, which no later reader will spare.
    """
    is_far = any(gaps[-1] is None for gaps in group.distances.values())
    return is_far and math.prod(group.extents[:-1]) == 1
