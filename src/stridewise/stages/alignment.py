"""Moving each stage to where its neighbours are, so that reads between stages are short.

A value that is computed from a slice starts at 0, wherever the slice began. Its reads are then long
even if each element needs only the one at its own place in the grid:

    p[0:10] = a * d[90 + i]                    becomes    p[90:100] = a * d[i]
    e[0:100] = d[i] + (p[i - 90] if i >= 90)              e[0:100] = d[i] + (p[i] if i >= 90)

So a boundary layer joins the group of its grid with no halo. Each axis is aligned on its own:

1. Stages of one length that read each other at distance 0 form a *unit*, which moves as a whole.
2. Place the units from the longest to the shortest. Each moves until one of its reads from or by a
   placed unit has distance 0, but never past the end of the longest stage that it is linked with.

Moving changes no value, since a stage's formula, its store and all its readers follow it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stridewise import index as ix
from stridewise.index import Index
from stridewise.stages import terms
from stridewise.stages.stage import Stage
from stridewise.stages.terms import Source, Term


class _Link(NamedTuple):
    """A stage would meet another if it started `ahead` places after that one."""

    other: Stage
    ahead: int


def align(stages: Sequence[Stage]) -> None:
    """Move the stages of a block, all of which start at 0, and redirect their reads."""
    rank = max((len(stage.spans) for stage in stages), default=0)
    by_axis = [_starts(stages, axis) for axis in range(rank)]
    moves: dict[Source, tuple[int, ...]] = {
        stage: tuple(starts.get(stage, 0) for starts in by_axis[: len(stage.spans)])
        for stage in stages
        if any(stage in starts for starts in by_axis)
    }

    def fetch(source: Source, index: Index) -> Term:
        if source in moves:
            index = tuple(x + start for x, start in zip(index, moves[source], strict=True))
        return terms.read(source, index)

    redirect = terms.Redirection(fetch)
    for stage in stages if moves else ():
        if any(source in moves for source in stage.reads):
            stage.transform(redirect)
        if stage in moves:
            stage.move(moves[stage])


def _starts(stages: Sequence[Stage], axis: int) -> dict[Stage, int]:
    """Where each stage should start along an axis, for those that should not start at 0."""
    links, pinned = _links(stages, axis)
    if not any(link.ahead for each in links.values() for link in each):
        return {}
    starts: dict[Stage, int] = {}
    ends: dict[Stage, int] = {}  # the end of the longest stage that each is aligned with
    for first in sorted(links, key=lambda stage: -stage.shape[axis]):
        if first in starts:
            continue
        unit, length = _unit(first, links, axis), first.shape[axis]
        placed = [link for stage in unit for link in links[stage] if link.other in starts]
        end = max((ends[link.other] for link in placed), default=length)
        nearest = min((starts[link.other] + link.ahead for link in placed), default=0)
        start = max(0, min(nearest, end - length)) if pinned.isdisjoint(unit) else 0
        starts |= dict.fromkeys(unit, start)
        ends |= dict.fromkeys(unit, end)
    return {stage: start for stage, start in starts.items() if start}


def _links(stages: Sequence[Stage], axis: int) -> tuple[dict[Stage, list[_Link]], set[Stage]]:
    """The reads at a constant distance along an axis, and the stages that have to stay.

    Updates and register tiles stay, as their loops count from 0. So do both ends of a read that
    wraps round or is clamped, which is short only as long as their edges coincide.
    """
    links: dict[Stage, list[_Link]] = defaultdict(list)
    pinned, name = set[Stage](), ix.axis_name(axis)
    for stage in (stage for stage in stages if axis < len(stage.spans)):
        if stage.is_update or stage.is_contraction or stage.sequence is not None:
            pinned.add(stage)
        for access in stage.accesses:
            if not (isinstance(source := access.source, Stage) and axis < len(source.spans)):
                continue
            if name not in (x := access.index[axis]).names:
                continue
            if (gap := x - stage.position[axis]).is_constant and not stage.is_contraction:
                links[stage].append(_Link(source, gap.constant))
                links[source].append(_Link(stage, -gap.constant))
            else:
                pinned.update((stage, source))
    return links, pinned


def _unit(first: Stage, links: dict[Stage, list[_Link]], axis: int) -> list[Stage]:
    """The stages of this one's length that it reaches by reads at distance 0."""
    unit, seen = [first], {first}
    for stage in unit:
        for other, ahead in links[stage]:
            if not ahead and other.shape[axis] == first.shape[axis] and other not in seen:
                seen.add(other)
                unit.append(other)
    return unit
