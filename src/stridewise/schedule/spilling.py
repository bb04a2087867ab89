"""Spilling: a stage that another fusion group reads is stored, and goes through memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from stridewise import index as ix
from stridewise.index import Index
from stridewise.schedule.fusion import AnyOpenGroup
from stridewise.stages import terms
from stridewise.stages.stage import Stage, Store
from stridewise.stages.terms import Array, Source, Term


def spill(groups: Sequence[AnyOpenGroup]) -> list[Stage]:
    """Store what other groups read of each stage, and send their reads there.

    Returns the stages that are now stored whole for no other reason.
    """
    home: dict[Source, AnyOpenGroup] = {stage: group for group in groups for stage in group.stages}
    wanted: dict[Stage, list[Index]] = defaultdict(list)
    for group in groups:
        for access in (access for stage in group.stages for access in stage.accesses):
            if isinstance(access.source, Stage) and home[access.source] is not group:
                wanted[access.source].append(access.index)
    places: dict[Source, Store] = {}
    spilled = []
    for stage, indices in wanted.items():
        if not stage.store:
            keeper = _keeper(stage, indices)
            if keeper is stage:
                spilled.append(stage)
            else:
                home[stage].stages.append(keeper)
                home[stage].per_row |= {keeper} if stage in home[stage].per_row else set()
            index = tuple(
                i - span.start
                for i, span in zip(ix.position(stage.shape), keeper.spans, strict=True)
            )
            places[stage] = Store(Array(tuple(map(len, keeper.spans)), stage.dtype), index)
            keeper.redefine(
                keeper.body, Store(places[stage].array, ix.compose(index, keeper.position))
            )
        else:
            places[stage] = stage.store
    for group in groups:

        def fetch(source: Source, index: Index, group: AnyOpenGroup = group) -> Term:
            if home.get(source, group) is group:
                return terms.read(source, index)
            return terms.read(places[source].array, ix.compose(places[source].index, index))

        redirect = terms.Redirection(fetch)
        for stage in group.stages:
            if any(home.get(access.source, group) is not group for access in stage.accesses):
                stage.transform(redirect)
    return spilled


def _keeper(stage: Stage, indices: list[Index]) -> Stage:
    """The stage to store: this one, or a copy of the part that is read, if that is small."""
    spans = []
    for span, column in zip(stage.spans, zip(*indices, strict=True), strict=True):
        first = min(max(span.start, min(x.lo for x in column)), span.stop - 1)
        spans.append(range(first, max(first + 1, min(span.stop, max(x.hi for x in column) + 1))))
    part = Stage(tuple(spans), stage.body)
    if 8 * part.volume > stage.volume:
        return stage
    part.redefine(terms.read(stage, part.position), None)
    return part
