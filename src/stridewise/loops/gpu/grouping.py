"""Which stages share a kernel. A GPU has no rings, but takes lags along every axis.

The thread at point p computes each stage at p - lag. A stage that is then read at that one place
only is a register, so a push to nineteen neighbours is one kernel.
"""

from __future__ import annotations

from stridewise.index import Shape
from stridewise.loops.plan import Nest, Stage, Sweep, spans_of
from stridewise.loops.terms import Source

MOST_OPERATIONS = 1200  # of one thread, for the sake of its registers


class OpenKernel:
    def __init__(self, first: Stage) -> None:
        self.first, self.stages = first, [first]
        self.per_row: set[Stage] = set()
        self.lags: dict[Source, Shape] = {first: (0,) * len(first.spans)}

    def admit(self, stage: Stage) -> bool:
        first, stages = self.first, self.stages
        touched = {source for other in stages for source in (*other.reads, *other.writes)}
        written = {array for other in stages for array in other.writes}
        base = stage.store and stage.store.base
        if base in touched or not written.isdisjoint(stage.reads):
            return False
        bases = {other.store.base for other in stages if other.store}
        cost = sum(min(other.cost, 200) for other in (*stages, stage))
        if (
            not bases.isdisjoint(stage.reads)
            or cost > MOST_OPERATIONS
            or (lag := self._lag(stage)) is None
        ):
            return False
        if first.folds_row or stage.folds_row:  # a warp, and not a thread, has each element
            follows = any(access.source in self.lags for access in stage.accesses)
            same = first.folds_row and stage.spans == first.spans and not any(lag)
            if not same or stage.is_update or not (stage.folds_row or follows):
                return False
        stages.append(stage)
        self.lags[stage] = lag
        return True

    def _lag(self, stage: Stage) -> Shape | None:
        if len(stage.spans) != len(self.first.spans):
            return None
        lags = set()
        for access in stage.accesses:
            if access.source in self.lags:
                gaps = [x - own for x, own in zip(access.index, stage.position, strict=True)]
                if not all(gap.is_constant for gap in gaps):
                    return None
                pairs = zip(self.lags[access.source], gaps, strict=True)
                lags.add(tuple(lag + gap.constant for lag, gap in pairs))
        lag = min(lags, default=self.lags[self.first])
        ends = zip(stage.shape, lag, self.first.shape, strict=True)
        far = any(max(abs(n + k - m), abs(k)) > 8 + max(n, m) // 8 for n, k, m in ends)
        is_part = lags and all(
            k >= 0 and n + k <= m
            for n, k, m in zip(stage.shape, lag, self.first.shape, strict=True)
        )
        return None if len(lags) > 1 or (far and not is_part) else lag

    def finish(self) -> Sweep:
        for stage in self.stages:
            self.lags.setdefault(stage, self._lag(stage) or ())
        stored = [stage for stage in self.stages if stage.store]
        starts, stops = (
            [
                [getattr(span, end) + k for span, k in zip(s.spans, self.lags[s], strict=True)]
                for s in stored
            ]
            for end in ("start", "stop")
        )
        origin = [min(column) for column in zip(*starts, strict=True)]
        extents = tuple(max(column) - low for low, *column in zip(origin, *stops, strict=True))
        lags = {
            stage: tuple(k - low for k, low in zip(self.lags[stage], origin, strict=True))
            for stage in self.stages
        }
        nest = Nest(self.stages, spans_of(extents), (), 0, [])
        return Sweep([nest], extents, [], extents, 1, {}, {}, set(), 0.0, lags=lags)
