"""One tile of a fusion group: which rows each nest computes in it, and where their reads go."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from stridewise import index as ix
from stridewise.index import Expr, Index
from stridewise.lower.cpu.memory import Views, in_memory
from stridewise.lower.cpu.rings import Ring
from stridewise.lower.frame import Frame
from stridewise.schedule.plan import Group, Nest
from stridewise.stages import terms
from stridewise.stages.bounds import hull, narrowed, positions_in
from stridewise.stages.intervals import Interval
from stridewise.stages.stage import Stage, framed
from stridewise.stages.terms import Array, Source, Term


class GroupTile:
    """Where a halo wraps round an axis, a row has a real coordinate and an unwrapped one."""

    def __init__(self, group: Group, frame: Frame, views: Views, number: Expr) -> None:
        self.group, self.frame, self.views = group, frame, views
        place = ix.unflatten(number, group.counts)
        self.corner = tuple(frame.fix(k) * n for k, n in zip(place, group.tile, strict=True))
        self.last = len(group.extents) - 1
        self.rings: dict[Source, Ring] = {}

    def end(self, axis: int) -> Expr:
        return ix.minimum(self.corner[axis] + self.group.tile[axis], self.group.extents[axis])

    def owned(self, nest: Nest, axis: int) -> tuple[Expr, Expr]:
        """What the tile stores of a nest along an axis."""
        span = nest.spans[axis]
        return ix.maximum(self.corner[axis], span.start), ix.minimum(self.end(axis), span.stop)

    def range_of(self, nest: Nest, axis: int) -> tuple[Expr, Expr]:
        """What the tile computes of a nest along an axis, not yet wrapped round."""
        span, halo = nest.spans[axis], nest.halo[axis]
        start, stop = ix.const(span.start), ix.const(span.stop)
        if self.group.is_cut(axis):
            first, end = self.corner[axis] + halo.low, self.end(axis) + halo.high
            if self.group.wraps[axis]:
                return first, end
            start, stop = ix.maximum(first, start), ix.minimum(end, stop)
        if self.group.wraps[axis] or not (common := hull([s.bounds for s in nest.stages])):
            return start, stop
        located = [in_memory(x, self.views) for x in common]
        for name in nest.position[axis].names:
            start, stop = narrowed(located, name, start, stop)
        is_wanted = ix.all_of(ix.nonnegative(x) for x in located if not positions_in(x))
        return ix.minimum(start, span.stop), ix.select(
            is_wanted, ix.maximum(stop, span.start), ix.const(span.start)
        )

    @contextlib.contextmanager
    def located(self, nest: Nest, axis: int, unwrapped: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The real coordinate and the unwrapped one, if the nest has such a row."""
        frame, span = self.frame, nest.spans[axis]
        if not (self.group.wraps[axis] and self.group.is_cut(axis)):
            real = frame.fix(unwrapped, span.start, span.stop - 1)
            yield real, real
            return
        real = ix.mod(unwrapped, self.group.extents[axis])
        with frame.when(ix.inside(real, span.start, span.stop)):
            real = real if len(span) > 1 else ix.const(span.start)
            yield frame.fix(real, span.start, span.stop - 1), unwrapped

    def fronts(self, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
        """Those of the tile's fronts at which some nest's bounds leave it a row."""
        if not all(any(stage.bounds for stage in nest.stages) for nest in self.group.nests):
            return start, stop
        firsts, ends = zip(
            *([x + nest.lag for x in self.range_of(nest, 0)] for nest in self.group.nests),
            strict=True,
        )
        first, end = functools.reduce(ix.minimum, firsts), functools.reduce(ix.maximum, ends)
        return self.frame.fix(ix.maximum(start, first)), self.frame.fix(ix.minimum(stop, end))

    def variables(self, stage: Stage, real: Index) -> dict[str, Expr]:
        """The stage's variables, from the group's."""
        stop = len(real) - (stage in self.group.per_row)
        return ix.binding(real[stop - len(stage.spans) : stop])

    def addressing(
        self, stage: Stage, siblings: dict[Source, Term], real: Index, unwrapped: Index
    ) -> terms.Redirection:
        """Sends the stage's reads to memory, to rings, or to its siblings' registers."""
        values = self.variables(stage, real)
        known: dict[Source, list[tuple[Index, Sequence[Interval | None]]]] = defaultdict(list)
        for access in stage.accesses:
            if isinstance(access.source, Stage):
                index = tuple(ix.substitute(x, values) for x in access.index)
                known[access.source].append(
                    (index, self.group.distances[stage, access.source, access.index])
                )

        def fetch(source: Source, index: Index) -> Term:
            if isinstance(source, Array):
                return terms.read(self.views(source), index)
            if source in siblings:
                return siblings[source]
            # A read that placing has changed is still within the hull of all of them.
            options = [gaps for at, gaps in known[source] if at == index] or [
                gaps for _, gaps in known[source]
            ]
            gaps = [
                None if None in column else functools.reduce(Interval.hull, column)
                for column in zip(*options, strict=True)
            ]
            at = framed(index, ix.ZERO, source in self.group.per_row)
            return self.rings[source].read(at, real, unwrapped, self.corner, gaps)

        return terms.Redirection(fetch)
