"""Which stages may share a fusion group on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from stridewise import index as ix
from stridewise.schedule.gpu.grouping import OpenKernel
from stridewise.schedule.groups import arrange
from stridewise.schedule.plan import Group
from stridewise.stages.lists import is_gather
from stridewise.stages.stage import Method, Node, Stage
from stridewise.stages.terms import Array, Source, is_data

# Stages with one element a row. Each arranges its group anew, so their number must have a bound.
MOST_PER_ROW = 48

# Given a legal group and its newest stage, says whether that stage should stay in it.
Judge: TypeAlias = Callable[[Group, Stage], bool]


class OpenGroup:
    """A group that grows, one stage at a time. With no `judge`, it takes all that is legal."""

    def __init__(
        self,
        first: Stage,
        readers: Mapping[Source, list[Node]],
        results: Sequence[Array],
        judge: Judge | None = None,
    ) -> None:
        self.readers, self.results, self.judge = readers, results, judge
        self.stages = [first]
        self.members: set[Source | Node] = {first}
        self.per_row = {first} if first.reduces_row else set()
        self.rank = len(first.spans) + first.reduces_row
        self.largest = first
        self.writers = dict.fromkeys(first.writes, first)

    def admit(self, stage: Stage) -> bool:
        inner = [access for access in stage.accesses if access.source in self.members]
        per_row = stage.reduces_row or (len(stage.spans) < self.rank and bool(inner))
        if not self._is_compatible(stage, per_row=per_row, reads_members=bool(inner)):
            return False
        marked = self.per_row | {stage} if per_row else self.per_row
        # A stage that only takes values from its siblings' registers adds no ring and no halo.
        # The first serial one is still a choice, because it takes the group's threads away.
        in_step = all(access.index == stage.position for access in inner) and not per_row
        in_step &= not stage.is_serial or any(other.is_serial for other in self.stages)
        if not (in_step and any(stage.spans == other.spans for other in self.stages)):
            group = arrange([*self.stages, stage], marked)
            if not group or (self.judge and not self.judge(group, stage)):
                return False
        self.stages.append(stage)
        self.members.add(stage)
        self.per_row, self.largest = marked, max(self.largest, stage, key=lambda s: s.volume)
        self.writers.update(dict.fromkeys(stage.writes, stage))
        return True

    def _is_compatible(self, stage: Stage, *, per_row: bool, reads_members: bool) -> bool:
        if stage.sequence is not None and any(other.sequence is not None for other in self.stages):
            return False
        if per_row and len(self.per_row) >= MOST_PER_ROW:
            return False
        if len(stage.spans) + per_row != self.rank or (per_row and stage.is_update):
            return False
        if per_row and not stage.reduces_row and not self._feeds_rows(stage):
            return False  # one element at a time here, and in vectors in a later group
        if any(access.source in self.writers for access in stage.accesses):
            return False
        shared = (
            [other.parts for other in self.stages if other.is_update] if stage.is_update else []
        )
        if any(parts != stage.parts for parts in shared):
            return False  # together they would have one thread
        if not reads_members and (self._is_better_later(stage) or self._feeds_gathers(stage)):
            return False
        pairs = zip(stage.shape, self.largest.shape, strict=False)
        is_alike = all(abs(a - b) <= 8 + max(a, b) // 8 for a, b in pairs)
        return (reads_members or is_alike) and self._may_write(stage)

    def finish(self, fission: int = 0) -> Group:
        group = arrange(self.stages, self.per_row, fission)
        assert group
        return group

    def _is_better_later(self, stage: Stage) -> bool:
        """Whether the group only fills arrays for scatters by data, which the stage might join.

        One that is serial and as large as the stage would take its threads away.
        """
        if not stage.reads or any(member.reads for member in self.stages):
            return False
        scatters = [
            reader
            for array in self.writers
            for reader in self.readers[array]
            if isinstance(reader, Stage) and reader.store and reader.store.base is array
            if any(map(is_data, reader.store.index))
        ]
        is_large = (x.is_serial and 4 * x.volume > stage.volume for x in scatters)
        return bool(scatters) and not any(is_large)

    def _feeds_gathers(self, stage: Stage) -> bool:
        """Whether all that it leads to waits for a gather from what the group writes.

        Here it would go through memory, and in that gather's group it need not.
        """
        gathers = {
            reader
            for array in self.writers
            for reader in self.readers[array]
            if isinstance(reader, Stage) and reader.shape == stage.shape
            if any(a.source is array and is_gather(a) for a in reader.accesses)
        }
        seen, pending = {stage}, [stage] if gathers else []
        while pending:
            if (last := pending.pop()).store:
                return False
            for reader in {*self.readers[last]} - gathers - seen:
                if not isinstance(reader, Stage):
                    return False
                seen.add(reader)
                pending.append(reader)
        return bool(gathers)

    def _feeds_rows(self, stage: Stage) -> bool:
        """Whether a stage with whole rows reads this one, which has one element for each."""
        seen, pending = {stage}, [stage]
        while pending:
            for reader in self.readers[pending.pop()]:
                if isinstance(reader, Stage) and reader not in seen:
                    if len(reader.spans) + reader.reduces_row == self.rank:
                        return True
                    seen.add(reader)
                    pending += [reader] if len(reader.spans) == len(stage.spans) else []
        return False

    def _may_write(self, stage: Stage) -> bool:
        """An update comes after all that reads its base, unless the two commute."""
        if not stage.store or not (base := stage.store.base):
            return True
        if any(reader in self.members for reader in self.readers[base]):
            return False
        is_private = stage.parts is not None and stage.parts.method is Method.COPIES
        while base and (earlier := self.writers.get(base)):
            assert earlier.store
            if (
                not earlier.is_update
                or len(self.readers[base]) + (base in self.results) > 1
                or not (is_private or _disjoint(earlier, stage))
            ):
                return False
            base = earlier.store.base
        return True


AnyOpenGroup: TypeAlias = OpenGroup | OpenKernel


def _disjoint(a: Stage, b: Stage) -> bool:
    """Whether, along some axis, two updates are each at one place, and the places differ."""
    assert a.store and b.store
    own = {ix.axis_name(axis) for axis in range(max(len(a.spans), len(b.spans)))}
    pairs = zip(a.store.index, b.store.index, strict=True)
    return any(own.isdisjoint(x.names | y.names) and ix.equal(x, y) is ix.FALSE for x, y in pairs)
