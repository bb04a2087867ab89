"""Choosing one block's layout with few drafts, since each builds all the block's terms again.

1. Make the first draft of the plain layout. Stop there if the block's own loops dwarf it.
2. A rival plans a block again, often with nothing changed that matters to it. If the plain draft
   and the earlier winner both cost what they did before, that winner stands.
3. Put the block's FFTs in tiles, if that is cheaper. Then only the work outside those tiles is left
   for this block's layout to improve, as each tile is a block of its own.
4. Compare the first drafts of the alternatives in `layouts.py`, and then of its refinements.
   Skip those that could gain too little; see `stakes.py`.
5. Only for the best of those, also try its variants: values computed again, and sources copied.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from stridewise.analysis.regions import is_small_part
from stridewise.limits import LARGE, MOST_GROWTH, MOST_MADE_UP, WORTHWHILE
from stridewise.schedule import effort, layouts
from stridewise.schedule.budget import Budget, code_seconds
from stridewise.schedule.cost import CostModel
from stridewise.schedule.plan import Loop, Plan
from stridewise.schedule.stakes import Stakes
from stridewise.stages.blocks import BlockGraph, Site, Stager
from stridewise.stages.layout import Layout


class Outcome(NamedTuple):
    """How the search for one block's layout ended."""

    plain_seconds: float
    seconds: float
    layout: Layout
    is_first_draft: bool


# The outcomes for each block so far.
History: TypeAlias = defaultdict[Hashable, list[Outcome]]


class Drafter(Protocol):
    """What this needs of `search.Search`. `drafts` gives a first draft, and then its variants."""

    stager: Stager
    model: CostModel
    budget: Budget

    def drafts(self, source: BlockGraph) -> Iterator[Plan]: ...
    def in_line_tiles(self, draft: Plan) -> Iterator[Plan]: ...
    def pick(self, drafts: Sequence[Plan]) -> Plan: ...


class LayoutSearch:
    def __init__(self, site: Site, search: Drafter) -> None:
        self.site, self.search, self.pick = site, search, search.pick
        self.stager, self.model, self.budget = search.stager, search.model, search.budget
        # For each first draft, its variants, which are made only when they are asked for.
        self._variants: dict[Plan, Iterator[Plan]] = {}

    def best(self, layout: Layout, history: History) -> Plan:
        before, model = self.budget.spent, self.model
        (plain,) = self._first(layout) or self._first(dataclasses.replace(layout, unroll=1))
        planning = self.budget.spent - before
        if not model.target.gpu and effort.is_dwarfed(plain, model, self.stager.recovery):
            return plain
        outcomes = history[self.site.block, layout]
        for earlier in outcomes:
            if again := self._repeated(earlier, plain):
                return again
        tiled = self.pick([plain, *self.search.in_line_tiles(plain)])
        start = plain if tiled is plain else _with_empty_loops(tiled)
        best = self._explored(start, planning)
        prices = model.seconds(plain), model.seconds(best)
        outcomes.append(Outcome(*prices, layout_of(best), best is start or best in self._variants))
        return tiled if best is start else best

    def _first(self, layout: Layout) -> list[Plan]:
        """A layout's first draft, unless that would be too much code."""
        drafts = self.search.drafts(self.stager.graph(self.site, layout))
        self._variants |= (found := dict.fromkeys(itertools.islice(drafts, 1), drafts))
        return [*found]

    def _with_variants(self, best: Plan, first: Plan) -> Plan:
        return self.pick([best, *self._variants.get(first, ())])

    def _repeated(self, earlier: Outcome, plain: Plan) -> Plan | None:
        def costs(draft: Plan, seconds: float) -> bool:
            return math.isclose(self.model.seconds(draft), seconds, rel_tol=(1 - WORTHWHILE) / 2)

        if not costs(plain, earlier.plain_seconds):
            return None
        for best in [plain] if earlier.layout == layout_of(plain) else self._first(earlier.layout):
            best = best if earlier.is_first_draft else self._with_variants(best, best)
            return best if costs(best, earlier.seconds) else None
        return None

    def _explored(self, plain: Plan, planning: float) -> Plan:
        """The best of all drafts. `planning` is the seconds that the plain one took to make."""
        start, model, budget, target = plain, self.model, self.budget, self.stager.target
        if might_update_in_place(plain) and Stakes(plain, model).allow_updates_in_place():
            start = self.pick([plain, *self._first(layout_of(plain, in_place=True))])
        # In a tile kernel's block extents are powers of two, so longer axes fill vectors.
        if self.stager.in_a_block or layouts.is_bound_by_products(plain, model):
            return self._with_variants(start, start)
        drafts, stakes = [start], Stakes(start, model)
        for other in layouts.alternatives(plain, layout_of(start), target):
            growth = max(1, min(other.unroll, MOST_GROWTH) / 2)
            if budget.allows(planning * growth) and stakes.allow_layout(other):
                drafts += self._first(other)
        best = self.pick(drafts)
        for other in () if target.gpu else layouts.refinements(best, target):
            # Planning must not take the time that the best draft needs for its code.
            code = code_seconds(best.groups(), model)
            has_time = budget.allows(planning) and budget.has_room(planning + code)
            if has_time and Stakes(best, model).allow_layout(other):
                best = self.pick([best, *self._first(other)])
        best = self._with_variants(best, best)
        # Copies of strided sources may make up for much, where another layout needed none.
        is_near = model.seconds(start) < MOST_MADE_UP * model.seconds(best)
        if is_near and layouts.copies(start.block) and not layout_of(best).copies:
            best = self._with_variants(best, start)
        if self._is_fragmented(best) and budget.allows(planning):
            for first in self._first(layout_of(best, by_parts=True, in_place=True)):
                if model.seconds(first) < MOST_MADE_UP * model.seconds(best):
                    first = self._with_variants(first, first)
                best = self.pick([best, first])
        return best

    def _is_fragmented(self, draft: Plan) -> bool:
        """Whether a large stage has more formulas than get code of their own."""
        stages = (s for group in draft.groups() for s in group.stages if s.volume >= LARGE)
        is_found = any(self.model.work(stage).is_fragmented for stage in stages)
        return is_found and Stakes(draft, self.model).allow_parts()


def layout_of(plan: Plan, **changes: Any) -> Layout:
    return dataclasses.replace(plan.block.source.graph.layout, **changes)


def _with_empty_loops(draft: Plan) -> Plan:
    """A draft as it was before its loops were filled, so that it compares with new drafts."""
    steps = [Loop(step.control) if isinstance(step, Loop) else step for step in draft.steps]
    return dataclasses.replace(draft, steps=steps)


def might_update_in_place(draft: Plan) -> bool:
    """Whether a draft passes over a whole array to change a little, or copies one to update it."""
    source = draft.block.source
    if any(is_small_part(size, value.tile.size) for value, size in source.graph.pulled.items()):
        return True
    return bool(source.site.aliases) and any(map(draft.copies, draft.steps))
