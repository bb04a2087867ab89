"""Whether a stage that may join a fusion group should do so.

A group grows greedily, so a price for the next stage alone cannot see all that matters.

1. `Foresight` turns a stage away if it would gain nothing here, or more in a later group.
2. `FusionJudge` then prices the group with the stage, against the two apart.

The values that a scatter adds to an array of zeros could join the group that fills in the zeros, at
no cost. But they would then go through memory, so they wait for the scatter's group.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from stridewise import index as ix
from stridewise.limits import FAR
from stridewise.schedule.cost import CostModel, Estimator, Surroundings
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.fusion import Judge, OpenGroup
from stridewise.schedule.grouping import Dependences
from stridewise.schedule.groups import arrange
from stridewise.schedule.plan import Group
from stridewise.schedule.tiling import cheapest_tiling
from stridewise.stages.lists import is_gather
from stridewise.stages.stage import Stage
from stridewise.stages.terms import REDUCTION_VARIABLE, is_data


class Foresight(Judge):
    """Takes every stage except those that plainly belong elsewhere, without asking for a price."""

    def __init__(self, most_nests: int) -> None:
        self.most_nests = most_nests

    def suits(self, group: OpenGroup, stage: Stage, *, per_row: bool) -> bool:
        if per_row and len(group.per_row) >= self.most_nests:
            return False  # Each such stage has its own loop, like a nest.
        if per_row and not stage.reduces_row and not _feeds_rows(group, stage):
            return False  # It would take one element at a time here, and vectors in a later group.
        if stage.is_update and any(x.is_update and x.parts != stage.parts for x in group.stages):
            return False  # Updates that are cut into different parts would share one thread.
        if any(access.source in group.members for access in stage.accesses):
            return True
        is_alike = _are_alike(stage, group.largest) or _is_layer_of(group, stage)
        return is_alike and not (_is_better_later(group, stage) or _feeds_gathers(group, stage))


class FusionJudge(Foresight):
    """Judges one group: a stage joins it unless the two would take less time apart.

    A value stays out of memory only once its last reader has joined, so the first readers of many
    values may each lose a little. The group may accumulate such losses, its `debt`, up to what
    those values' trips through memory cost. Likewise a boundary layer may lose a little, since the
    grid that waits for it could not join either.
    """

    def __init__(
        self, model: CostModel, needs: Dependences, around: Surroundings, *, in_a_block: bool
    ) -> None:
        super().__init__(model.target.most_nests)
        self.model, self.needs, self.around, self.in_a_block = model, needs, around, in_a_block
        self.debt = 0.0
        self._latest = GroupSchedule((), prefetch=True)  # Its tiles are a guess at the next ones.
        self._seconds: dict[int, float] = {}  # of the group so far, by its number of stages

    def pays(self, group: Group, stage: Stage) -> bool:
        if len(group.nests) > self.most_nests:
            return False
        is_uncut = _is_one_tile(group)
        if is_uncut and self.in_a_block:
            return True  # It has one thread anyway, and its nests hide each other's fetching.
        # A contraction that reads a ring keeps the rows from being cut, which may cost the threads.
        may_lose_threads = stage.is_serial or is_uncut or (stage.is_contraction and group.rings)
        if not (any(group.halos) or len(group.rings) > 1 or may_lose_threads):
            return True  # Nothing is computed twice, and nothing can overflow the cache.
        others = sorted(
            (s for s in group.stages if s is not stage), key=self.needs.order.__getitem__
        )
        if len(others) not in self._seconds:
            self._seconds[len(others)] = self._estimate(arrange(others, group.per_row - {stage}))[0]
        alone, _ = self._estimate(arrange([stage], {stage} if stage.reduces_row else set()))
        joint, spilling = self._estimate(group, self._held_up(stage))
        debt = max(0.0, self.debt + joint - self._seconds[len(others)] - alone)
        if stays := debt <= (0 if is_uncut else spilling):
            self.debt, self._seconds[len(group.stages)] = debt, joint
        return stays

    def _held_up(self, stage: Stage) -> int:
        """The bytes of a far larger stage that waits for this one, if any."""
        seen, pending = {stage}, [stage]
        while pending:
            for reader in self.needs.readers[pending.pop()]:
                if isinstance(reader, Stage) and reader not in seen:
                    if reader.volume >= FAR * stage.volume and not reader.is_update:
                        return reader.nbytes
                    seen.add(reader)
                    pending += [reader] if reader.volume <= 2 * stage.volume else []
        return 0

    def _estimate(self, group: Group | None, waiting: int = 0) -> tuple[float, float]:
        """A group's seconds, and the seconds saved if all readers of its stages were to join it.

        Those save at least the trip through memory of the bytes that are `waiting`.
        """
        assert group
        members, target = set(group.stages), self.model.target
        spilled = [
            stage
            for stage in group.stages
            if not stage.store and not members.issuperset(self.needs.readers[stage])
        ]
        load = self.model.load(group, spilled)
        load.most_streams = 0  # Fission will split a loop that has too many streams.
        estimator = Estimator(group, load, self.around, target)
        is_grown = len(members) > 1
        guess = self._latest if is_grown else GroupSchedule((), prefetch=True)
        seconds, tiled = cheapest_tiling(estimator, guess)
        self._latest = tiled if is_grown else self._latest
        sizes = sorted(stage.nbytes for stage in spilled)[:-1]  # The largest is likely to stay.
        return seconds, estimator.round_trip(sum(sizes) + waiting)


def _are_alike(a: Stage, b: Stage) -> bool:
    pairs = zip(a.shape, b.shape, strict=False)
    return all(abs(x - y) <= 8 + max(x, y) // 8 for x, y in pairs)


def _is_layer_of(group: OpenGroup, stage: Stage) -> bool:
    """Whether a stage is a thin part of a grid like the group's, which reads it where it lies."""
    return FAR * stage.volume <= group.largest.volume and any(
        isinstance(reader, Stage)
        and len(reader.spans) == len(stage.spans) > 1
        and _are_alike(reader, group.largest)
        and all(x.index == reader.position for x in reader.accesses if x.source is stage)
        for reader in group.readers[stage]
    )


def _is_one_tile(group: Group) -> bool:
    """Whether a group is one row that cannot be cut, as when a stage gathers from another.

    Such a group has one thread, and its rings are whole arrays, however many readers join it.
    """
    is_far = any(gaps[-1] is None for gaps in group.distances.values())
    return is_far and math.prod(group.extents[:-1]) == 1


def _is_better_later(group: OpenGroup, stage: Stage) -> bool:
    """Whether the group only fills arrays for scatters by data, which the stage might join.

    A serial scatter that is about as large as the stage would leave the stage one thread.
    """
    if not stage.reads or any(member.reads for member in group.stages):
        return False
    scatters = [
        reader
        for array in group.writers
        for reader in group.readers[array]
        if isinstance(reader, Stage) and reader.store and reader.store.base is array
        if any(map(is_data, reader.store.index))
    ]
    is_large = (x.is_serial and 4 * x.volume > stage.volume for x in scatters)
    return bool(scatters) and not any(is_large)


def _feeds_gathers(group: OpenGroup, stage: Stage) -> bool:
    """Whether all uses of the stage wait for a gather from an array that the group writes.

    In this group the stage would go through memory, and in that gather's group it need not.
    """
    gathers = {
        reader
        for array in group.writers
        for reader in group.readers[array]
        if isinstance(reader, Stage) and reader.shape == stage.shape
        if any(a.source is array and is_gather(a) for a in reader.accesses)
    }
    seen, pending = {stage}, [stage] if gathers else []
    while pending:
        if (last := pending.pop()).store:
            return False
        for reader in {*group.readers[last]} - gathers - seen:
            if not isinstance(reader, Stage):
                return False
            seen.add(reader)
            pending.append(reader)
    return bool(gathers)


def _reads_by_row(reader: Stage, sources: Collection[Stage]) -> bool:
    """Whether a stage takes one element of any of these sources for a whole row of its own."""
    row = REDUCTION_VARIABLE if reader.reduces_row else ix.axis_name(len(reader.spans) - 1)
    read = {x for stage in sources for x in (stage, *stage.writes)}
    return any(
        access.source in read and not any(row in x.names for x in access.index)
        for access in reader.accesses
    )


def _feeds_rows(group: OpenGroup, stage: Stage) -> bool:
    """Whether a stage with the group's rows reads this one, which has one element for each."""
    seen, pending = {stage}, [stage]
    while pending:
        for reader in group.readers[pending.pop()]:
            if isinstance(reader, Stage) and reader not in seen:
                has_rows = len(reader.spans) + reader.reduces_row == group.rank
                if has_rows and _are_alike(reader, stage) and _reads_by_row(reader, seen):
                    return True
                seen.add(reader)
                pending += [reader] if len(reader.spans) == len(stage.spans) else []
    return False
