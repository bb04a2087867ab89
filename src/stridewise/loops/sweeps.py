"""Sweeps: stages that read each other at short distances move down their arrays together.

For a consumer c of a producer p, at a distance d along the first axis:

    lag(c)   = max over p of  lag(p) + d.high
    ring(p)  = max over c of  lag(c) - d.low - lag(p) + 1
    reach(p) = hull over c of reach(c) + d, and of no reach at all if p is stored

Push, fusion, sliding windows and blocking in time all follow from these. A tile recomputes its
reach, so tiles never wait for each other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from stridewise import index as ix
from stridewise.index import Index
from stridewise.loops import tiling
from stridewise.loops.distances import distances, the_short_way
from stridewise.loops.intervals import NOWHERE_ELSE, Interval
from stridewise.loops.plan import Nest, Stage, Sweep, framed
from stridewise.loops.target import Target
from stridewise.loops.terms import Access, Array, Source

FEW_STREAMS = 8  # in each of the loops that an overfull one is split into


def arrange(stages: Sequence[Stage], per_row: set[Stage], target: Target) -> Sweep | None:
    """Lags, nests, rings and tiles for stages in dependence order; None if they are no sweep."""
    spans = {stage: framed(stage.spans, range(1), stage in per_row) for stage in stages}
    extents = tuple(
        max(span.stop for span in column) for column in zip(*spans.values(), strict=True)
    )
    sweep = Sweep([], extents, [False] * len(extents), extents, 1, {}, {}, per_row, 0.0)
    edges = {stage: [a for a in stage.accesses if a.source in spans] for stage in stages}
    lags: dict[Source, int] = {}
    levels: dict[Source, int] = {}
    groups: dict[Hashable, list[Stage]] = defaultdict(list)
    for stage in stages:
        earliest = []
        for access in edges[stage]:
            if (down := _measure(sweep, stage, access)[0]) is None:
                return None
            earliest.append(lags[access.source] + down.high)
        lags[stage] = lag = max(earliest, default=0)
        level = max(
            (levels[a.source] + (not _is_sibling(stage, a, lags)) for a in edges[stage]), default=0
        )
        levels[stage] = level
        groups[level, lag, spans[stage], stage in per_row, stage.is_update and stage].append(stage)
    for group in sorted(groups.values(), key=lambda group: levels[group[0]]):
        first = group[0]
        position = framed(first.position, ix.ZERO, first in per_row)
        sweep.nests += [
            Nest(part, spans[first], position, lags[first], []) for part in _capped(group, target)
        ]
    _find_reach_and_rings(sweep, edges)
    tiling.choose_tiles(sweep, target)
    return sweep


def _measure(sweep: Sweep, stage: Stage, access: Access) -> list[Interval | None]:
    """Record a read's distance along each axis. None leaves the axis uncut, for any map."""
    in_row = stage not in sweep.per_row and access.source not in sweep.per_row
    rank = len(stage.spans) - (stage not in sweep.per_row)
    lead = len(sweep.extents) - rank - 1
    found: list[Interval | None] = [NOWHERE_ELSE] * lead
    for axis in range(min(rank + in_row, len(stage.spans))):
        distance, wraps = the_short_way(distances(stage, access, axis), sweep.extents[lead + axis])
        sweep.wraps[lead + axis] |= wraps
        found.append(distance)
    found += [None] * (len(sweep.extents) - len(found))
    for axis, earlier in enumerate(sweep.distances.get((stage, access.source, access.index), ())):
        now = found[axis]
        found[axis] = earlier and now and now.hull(earlier)
    sweep.distances[stage, access.source, access.index] = found
    return found


def _is_sibling(stage: Stage, access: Access, lags: dict[Source, int]) -> bool:
    """Whether the value can be handed over in a register."""
    source = access.source
    same = isinstance(source, Stage) and (source.spans, access.index) == (
        stage.spans,
        stage.position,
    )
    return (
        same
        and lags[source] == lags[stage]
        and not (access.is_lookup or stage.is_update or stage.is_fold)
    )


def _streams(stage: Stage) -> set[tuple[Source, Index]]:
    """The rows of memory that it touches. Neighbours along a row are one stream."""
    if not stage.spans:
        return set()
    row = ix.axis_name(len(stage.spans) - 1)
    uses = [(a.source, a.index) for a in stage.accesses if isinstance(a.source, Array)]
    uses += [(stage.store.array, stage.store.index)] if stage.store else []
    return {
        (array, (*index[:-1], index[-1] - index[-1].constant % 64))
        for array, index in uses
        if any(row in x.names for x in index)
    }


def _capped(group: list[Stage], target: Target) -> list[list[Stage]]:
    """Many streams defeat the prefetchers. So compute what is shared, then results in groups."""
    streams = {stage: _streams(stage) for stage in group}
    if len(set().union(*streams.values())) <= target.most_streams:
        return [group]
    read = {access.source for stage in group for access in stage.accesses}
    shared, results = [s for s in group if s in read], [s for s in group if s not in read]
    if not all(stage.store for stage in results):
        return [group]
    parts = [shared] if shared else []
    while results:
        part = [results.pop(0)]
        used = set(streams[part[0]])
        while (
            results
            and len(used | streams[best := min(results, key=lambda s: len(streams[s] - used))])
            <= FEW_STREAMS
        ):
            results.remove(best)
            part.append(best)
            used |= streams[best]
        parts.append(part)
    return parts


def _find_reach_and_rings(sweep: Sweep, edges: dict[Stage, list[Access]]) -> None:
    home: dict[Source, Nest] = {stage: nest for nest in sweep.nests for stage in nest.stages}
    nowhere = [NOWHERE_ELSE] * len(sweep.extents)

    def widen(nest: Nest, reach: Collection[Interval]) -> None:
        nest.reach = [a.hull(b) for a, b in zip(reach, nest.reach or reach, strict=True)]

    for nest in reversed(sweep.nests):
        if not nest.reach or any(stage.store for stage in nest.stages):
            widen(nest, nowhere)
        for stage in nest.stages:
            for access in edges[stage]:
                source, gaps = access.source, sweep.distances[stage, access.source, access.index]
                if home[source] is not nest:
                    assert isinstance(source, Stage) and gaps[0]
                    widen(
                        home[source],
                        [
                            r.plus(gap or NOWHERE_ELSE)
                            for r, gap in zip(nest.reach, gaps, strict=True)
                        ],
                    )
                    rows = nest.lag - gaps[0].low - home[source].lag + 1
                    sweep.rings[source] = max(rows, sweep.rings.get(source, 1))
