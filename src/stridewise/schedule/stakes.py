"""The most that another draft of a block could gain, priced on the summaries of the one at hand.

A draft builds all of a block's terms again, and most drafts lose. But each alternative speeds up
only certain stages, and cannot gain more than those take now.

1. Share out each group's seconds among its stages, by the events in their summaries.
2. Add up the seconds of the stages that an alternative would change. That is its *stake*.
3. Skip the alternative if it would not be clearly better even without those stages.

Merging short rows is at stake for the 27 cells around a particle. If those take 1% of the time and
the long list of pairs takes the rest, no draft with merged rows is made.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator

from stridewise.index import Shape
from stridewise.limits import LONGEST_UNROLLED, WORTHWHILE
from stridewise.schedule.cost import CostModel, moving, time_of
from stridewise.schedule.plan import Group, Plan
from stridewise.schedule.work import Work
from stridewise.stages.layout import Layout, Storage
from stridewise.stages.stage import Stage
from stridewise.stages.storage import repeated_reads
from stridewise.stages.terms import Reduction
from stridewise.target import Events, Target


class Stakes:
    """Each method says whether some alternative to a draft is worth drafting too."""

    def __init__(self, draft: Plan, model: CostModel) -> None:
        self._draft, self._model, self._target = draft, model, model.target
        self._layout = draft.block.source.graph.layout

    def allow_layout(self, other: Layout) -> bool:
        if other.lines_last != self._layout.lines_last:  # This changes routines, and not stages.
            return True
        return self._repay(self._of_stages(functools.partial(self._is_changed, other)))

    def allow_updates_in_place(self) -> bool:
        """They spare the passes over the arrays that are updated, and all copies of arrays."""
        shapes = {value.shape for value in self._draft.block.source.graph.pulled}
        spared = self._of_stages(lambda stage: not shapes.isdisjoint(_own_shapes(stage)))
        return self._repay(spared + self._total - sum(self._seconds.values()))

    def allow_parts(self) -> bool:
        return self._repay(self._of_stages(lambda stage: self._model.work(stage).is_fragmented))

    def allow_recomputing(self, spilled: Collection[Stage]) -> bool:
        """That spares the work of these stages, their stores, and a load in each reading group."""
        arrays = {array for stage in spilled for array in stage.writes}
        loaded = (x for group in self._draft.groups() for x in arrays.intersection(group.reads))
        nbytes: float = sum(x.nbytes for x in loaded) + 2 * sum(x.nbytes for x in arrays)
        around = self._model.surroundings_of(self._draft)
        nbytes /= 1 if around.in_task else self._target.threads
        traffic = self._time(moving(nbytes, around.footprint, self._target))
        return self._repay(max(traffic, self._of_stages(spilled.__contains__)))

    def allow_copies(self) -> bool:
        """A contraction packs its strided factor in any case, so only that and its misses count."""
        seconds = self._of_stages(lambda x: not x.is_contraction and bool(repeated_reads(x)))
        for group in self._draft.groups():
            for product in self._model.load(group).products if group.contractions else ():
                if repeated_reads(product.stage):
                    events = product.events(group.tile, group.stride)
                    spared = Events(shuffle=events.shuffle, lane=events.lane, jump=events.jump)
                    seconds += self._time(spared)
        return self._repay(seconds)

    def allow_conversions(self, ways: Collection[Storage]) -> bool:
        """Storing a loop's arrays in other ways can help the stages that read or write those."""
        shapes = {way.shape for way in ways}
        return self._repay(self._of_stages(lambda x: not shapes.isdisjoint(_all_shapes(x))))

    def _is_changed(self, other: Layout, stage: Stage) -> bool:
        """Whether a stage might be faster under another layout."""
        now, body = self._layout, stage.body
        extents = [n for shape in _own_shapes(stage) for n in shape]
        extents += [body.count.hi] if isinstance(body, Reduction) else []
        if any(now.unroll < n <= other.unroll for n in extents):
            return True
        if other.merge != now.merge or other.values != now.values:
            longest = LONGEST_UNROLLED if other.values else max(other.merge, now.merge)
            shapes = _all_shapes(stage) if stage.is_reduction else _own_shapes(stage)
            if any(len(shape) > 1 and shape[-1] <= longest for shape in shapes):
                return True
        for_reductions = "values", "reduced_rows", "shares_passes", "running_totals"
        if any(getattr(now, name) != getattr(other, name) for name in for_reductions):
            return stage.is_reduction or stage in self._reduced
        return False

    @functools.cached_property
    def _reduced(self) -> set[Stage]:
        """The stages whose values go into reductions, at once or through other stages."""
        found: set[Stage] = set()
        wanted: set[object] = set()
        for stage in reversed(self._seconds):
            if stage.is_reduction or not wanted.isdisjoint((stage, *stage.writes)):
                found.add(stage)
                wanted.update(stage.reads)
        return found

    def _repay(self, seconds: float) -> bool:
        return self._target.gpu or seconds >= (1 - WORTHWHILE) * self._total

    def _of_stages(self, is_changed: Callable[[Stage], bool]) -> float:
        return sum(seconds for stage, seconds in self._seconds.items() if is_changed(stage))

    def _time(self, events: Events) -> float:
        return time_of(events, self._target.rates).seconds

    @functools.cached_property
    def _total(self) -> float:
        return self._model.seconds(self._draft)

    @functools.cached_property
    def _seconds(self) -> dict[Stage, float]:
        """The seconds of each stage, in all its runs. Those of one block are in their order."""
        model, found = self._model, dict[Stage, float]()
        for times, plan in model.frequencies(self._draft):
            for group in (step for step in plan.steps if isinstance(step, Group)):
                seconds = times * model.group_seconds(group, model.surroundings_of(plan))
                weights = [
                    _weight(x, self._target) for x in map(model.work_in(group), group.stages)
                ]
                seconds /= sum(weights)
                found.update(zip(group.stages, (seconds * x for x in weights), strict=True))
        return found


def _weight(work: Work, target: Target) -> float:
    """Roughly the nanoseconds of a core's work for one stage."""
    lanes = 1 if work.is_scalar else target.vector_bytes // work.itemsize
    each = target.rates.access
    for events in work.per_vector, *work.gathers.values():
        for name, count in events.items():
            each += getattr(target.rates, name) * count * (lanes if name == "lane" else 1)
    row = target.rates.row + work.per_row * target.rates.scalar
    return work.rows * (row + -(-work.length // lanes) * each)


def _own_shapes(stage: Stage) -> Iterator[Shape]:
    yield tuple(map(len, stage.spans))
    yield from (array.shape for array in stage.writes)


def _all_shapes(stage: Stage) -> Iterator[Shape]:
    yield from _own_shapes(stage)
    yield from (source.shape for source in stage.reads)
