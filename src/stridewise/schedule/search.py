"""Finding a schedule: few candidates, built in order and compared by the cost model.

1. For each block, draft a few layouts. A draft has fusion groups and tiles, and empty loops.
2. Fill in the loops and branches of the cheapest draft, in the same way, with one trip a pass.
3. Do the same for its rivals, which tile a batch or store the carries otherwise.
4. Block the loops in time, first in the rival that promises most. Skip those that then cannot win.
5. Spend what is left of the budget on code.
6. All that was for the nominal threads. Fit the plan to the real machine (`fitting.py`).
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from stridewise.ir import Block, ops
from stridewise.limits import (
    BANDS,
    BATCH_VECTORS,
    FAR,
    SHORT_ROW,
    UNKNOWN_TRIPS,
    WORTHWHILE,
)
from stridewise.schedule import effort, layouts
from stridewise.schedule.budget import Budget, code_seconds
from stridewise.schedule.buffers.reuse import overwrite_carries
from stridewise.schedule.cost import CostModel, Estimator, Surroundings
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.depths import Depths
from stridewise.schedule.fitting import Fitting
from stridewise.schedule.fusion import AnyOpenGroup, Judge
from stridewise.schedule.fusion_cost import FusionJudge
from stridewise.schedule.grouping import Dependences, in_order
from stridewise.schedule.inlining import proposal, recomputable
from stridewise.schedule.jamming import jammed_nests
from stridewise.schedule.joining import riders_by_host
from stridewise.schedule.layout_search import History, LayoutSearch, layout_of
from stridewise.schedule.list_passes import cheaper_again, is_worth_packing
from stridewise.schedule.plan import Branch, Group, Loop, Plan, TimeBlock
from stridewise.schedule.planner import Planner
from stridewise.schedule.prefetching import lookahead_for
from stridewise.schedule.scatters import sharings
from stridewise.schedule.spilling import spill
from stridewise.schedule.stakes import Stakes
from stridewise.schedule.tiling import Tilings, cheapest_schedule
from stridewise.schedule.unrolling import interleaving_for, unrolling_for
from stridewise.stages.blocks import Aliases, BlockGraph, Site, StagedBlock, Stager
from stridewise.stages.inlining import Keeps
from stridewise.stages.layout import Layout, Sharing, Storage
from stridewise.stages.packing import Packing
from stridewise.stages.rematerialization import LaterPass
from stridewise.stages.stage import Routine, Stage
from stridewise.stages.terms import Func
from stridewise.target import Target
from stridewise.transform.batches.batch_tiles import has_batch_in_lanes


def _factorizations(plan: Plan) -> list[Routine]:
    return [x for x in plan.steps if isinstance(x, Routine) and x.kind is ops.matrix_routine]


class Search:
    """A subclass may force a choice, or draw it at random, by overriding a public method."""

    # Whether loops are blocked in time only once their plan is known to be wanted.
    blocks_last = True

    def __init__(self, stager: Stager, xla_seconds: float = 0) -> None:
        self.target = stager.target if stager.in_a_block else stager.target.nominal
        self.stager, self.planner = stager, Planner(stager, self.target)
        self.xla_seconds, self.budget = (
            xla_seconds,
            Budget(stager.function, self.target, xla_seconds),
        )
        self.model = CostModel(self.target)
        self.seconds = math.inf  # of the result, for the nominal threads
        self.singles: dict[Loop, TimeBlock] = {}  # one trip of each loop, however it is blocked
        self._in_rival = False
        self._unblocked: dict[Plan, Loop] = {}  # the loops not yet blocked, by their bodies
        self._history: History = defaultdict(list)

    def run(self, aliases: Aliases) -> Plan:
        plan = self._blocked_in_time(self._block(self.stager.top(aliases)))
        if not (self.target.gpu or self.stager.in_a_block):
            effort.spare_effort(plan, self.model)
        self.budget.spend_on_code(plan, self.model)
        if not self.target.gpu:
            self.jam_fronts(plan)
        self.seconds = self.model.seconds(plan)
        if not (self.stager.in_a_block or self.stager.target.is_nominal):
            plan = self._fitted(plan)
        for group in () if self.target.gpu else plan.groups():
            if group.schedule.stages:
                self.refine(group)
        # A tile of FFTs has short pieces of many arrays, whose starts hardware does not foresee.
        for body in (x for x in plan.nested() if x.block.source.site.in_windows):
            for group in body.groups():
                group.schedule = dataclasses.replace(group.schedule, prefetch=True)
        return plan

    def _fitted(self, plan: Plan) -> Plan:
        """Fitting has a budget of its own, as the first one says whether XLA runs the region."""
        self.target = self.model.target = self.planner.target = self.stager.target
        first, self.budget = (
            self.budget,
            Budget(self.stager.function, self.target, self.xla_seconds),
        )
        plan = Fitting(self, room=max(0.0, first.allowed - first.spent)).fitted(plan)
        self.budget = first
        return plan

    def planned(self, site: Site, layout: Layout) -> Plan:
        return self._blocked_in_time(self._block(site, layout))

    def first_draft_seconds(self, aliases: Aliases) -> float:
        """A quick upper bound on the seconds that `run` will find, which leaves `run` unaffected.

        It prices the first draft of each block, with no other layouts, rivals or blocking in time.
        """
        search = type(self)(self.stager, self.xla_seconds)
        search.budget.explores = False
        with search._as_rival():
            plan = search._block(self.stager.top(aliases))
        search.budget.spend_on_code(plan, search.model)
        return math.inf if search.budget.is_overrun else search.model.seconds(plan)

    def refine(self, group: Group) -> None:
        """Choose what the cost model does not price. Only the plan that has won needs that."""
        group.schedule = dataclasses.replace(
            group.schedule,
            # An owner would fetch the lines of the others too.
            lookahead=lookahead_for(group, self.target) if group.schedule.owners == 1 else 0,
            unroll=unrolling_for(group, self.target),
            interleave=interleaving_for(group),
        )

    def _block(self, site: Site, layout: Layout | None = None) -> Plan:
        tiled = [] if layout else self._around_routines(site)
        if tiled and not self._may_have_rivals(*tiled):
            return tiled[0]
        drafts = self.drafts(self.stager.graph(site, layout)) if layout else ()
        draft = self.pick([*drafts] or [*self.layouts(site)])
        if layout or self._in_rival or self.stager.in_a_block or self.target.gpu:
            return self._pick_rival([self._filled(draft), *tiled])
        return self._pick_rival([self._with_rivals(draft), *tiled])

    def _around_routines(self, site: Site) -> list[Plan]:
        """The block in tiles with the batch last, if its factorizations have chosen that order."""
        if not any(map(has_batch_in_lanes, site.block.ops)):
            return []
        layout = Layout(
            SHORT_ROW, scatters=self.scatters(site), batch=self.batch(), batch_last=True
        )
        if self.stager.tiled(site, layout) is site.block:
            return []
        with self._as_rival():
            return [self._filled(self.pick(self._variations(site, layout)))]

    def _may_have_rivals(self, plan: Plan) -> bool:
        """Whether another layout might beat a plan in such tiles, and so is worth planning.

        Any layout must transpose the matrices, but the tiles transpose all that surrounds them too.
        That may lose if those arrays overflow the cache, or are far larger than the matrices. And
        the plan has no tiles for FFTs, and no rivals for other loops, which may take much time.
        """
        if any(op.kind is ops.fft for op in plan.block.source.site.block.ops):
            return True
        tiles = [each for each in plan.nested() if each.block.source.site.in_task]
        matrices = (x for each in tiles for step in _factorizations(each) for x in step.inputs)
        largest = min(self.target.cache, FAR * max((x.nbytes for x in matrices), default=0))
        made = {x for each in tiles for step in each.steps for x in step.writes}
        whole = {x for each in plan.nested() for x in each.results}
        if any(x.nbytes > largest for x in made - whole):
            return True
        controls = (x for x in plan.steps if isinstance(x, Loop | Branch))
        parts = (dataclasses.replace(plan, steps=[x]) for x in controls)
        others = (x for x in parts if not any(map(_factorizations, x.nested())))
        seconds = 1e-9 * self.target.rates.fork + sum(map(self.model.seconds, others))
        return seconds > (1 - WORTHWHILE) * self.model.seconds(plan)

    def in_line_tiles(self, draft: Plan) -> Iterator[Plan]:
        """Drafts that run a block's FFTs tile by tile. Only their loops over tiles are filled."""
        site, layout = draft.block.source.site, draft.block.source.graph.layout
        known = [[op.kind for op in site.block.walk()]]
        for nbytes in self.line_tiles() if ops.fft in known[0] else ():
            tiled = dataclasses.replace(layout, lines=nbytes)
            if (kinds := [op.kind for op in self.stager.tiled(site, tiled).walk()]) in known:
                continue
            known.append(kinds)
            for plan in itertools.islice(self.drafts(self.stager.graph(site, tiled)), 1):
                for step in plan.steps:
                    if isinstance(step, Loop) and step.control.is_parallel:
                        step.time_blocks = [self.time_block(step, 1)]
                yield plan

    def _with_rivals(self, draft: Plan) -> Plan:
        """Plan a draft in full, and its rivals that tile a batch or store carries otherwise.

        Those choices show their worth only in a full plan.

        Blocks within a rival get no rivals of their own, or nested loops would multiply the work.
        """
        source, plans = draft.block.source, list[Plan]()
        for batch_last in True, False:
            choices: dict[str, Any] = {"batch": self.batch(), "batch_last": batch_last}
            layout, before = dataclasses.replace(source.graph.layout, **choices), self.budget.spent
            if self.stager.tiled(source.site, layout) is not source.site.block:
                plans += self._changed(draft, **choices)
                plans_left = 2 if batch_last else 1
                is_last = not self.budget.allows(plans_left * (self.budget.spent - before))
                prices = (self.model.seconds(self._blocked_in_time(x)) for x in plans)
                if is_last and any(seconds < self.xla_seconds / 2 for seconds in prices):
                    return self._pick_rival(plans)
        with self._as_rival() if plans else contextlib.nullcontext():
            plans.insert(0, plain := self._filled(draft))
        if any(conversions := self.conversions(plain)):
            with self._as_rival():
                plans += self._changed(plain, carries=conversions[0], invariants=conversions[1])
        return self._pick_rival(plans)

    def _pick_rival(self, plans: list[Plan]) -> Plan:
        """The best plan. Each is blocked in time, most promising first, if it might still win."""
        if len(plans) == 1:
            return plans[0]
        promises, lowest = {plan: self._promise(plan) for plan in plans}, math.inf
        for plan in sorted(plans, key=promises.__getitem__):
            if WORTHWHILE * promises[plan] < lowest:
                lowest = min(lowest, self.model.seconds(self._blocked_in_time(plan)))
        return self._blocked_in_time(self.pick(plans))

    @contextlib.contextmanager
    def _as_rival(self) -> Iterator[None]:
        before, self._in_rival = self._in_rival, True
        yield
        self._in_rival = before

    def _changed(self, draft: Plan, **choices: Any) -> list[Plan]:
        """The block planned in full with another layout, unless that is too much code."""
        source = draft.block.source
        layout = dataclasses.replace(source.graph.layout, **choices)
        drafts = [*self.drafts(self.stager.graph(source.site, layout))]
        return [self._filled(self.pick(drafts))] if drafts else []

    def _filled(self, plan: Plan) -> Plan:
        """A draft with its loops and branches planned."""
        site = plan.block.source.site
        for step in plan.steps:
            if isinstance(step, Branch):
                step.arms = [self._block(arm) for arm in self.stager.arms(step.control, site)]
            elif isinstance(step, Loop) and not step.time_blocks:
                single = self.singles[step] = self.time_block(step, 1)
                if step.count is None:
                    step.test = self._block(self.stager.test(step.control))
                if self.blocks_last:
                    step.time_blocks, self._unblocked[single.body] = [single], step
                else:
                    step.time_blocks = self.time_blocks(step, single)
        return self.planner.complete(plan)

    def pick(self, drafts: Sequence[Plan]) -> Plan:
        """The cheapest draft whose code fits the budget, or else the one with least code.

        Of drafts with close prices, the one with less code wins, but not by reordering its values.
        The program's own order tends to keep its gathers local, which the cost model cannot see.
        """
        if len(drafts) == 1:
            return drafts[0]
        drafts = sorted(drafts, key=lambda draft: code_seconds(draft.groups(), self.model))
        fitting = [drafts[0], *(x for x in drafts[1:] if self.budget.copies_of(x, self.model))]
        fitting.sort(key=lambda draft: bool(draft.block.source.graph.layout.values))
        costs, best = [self.model.seconds(draft) for draft in fitting], 0
        for number, seconds in enumerate(costs):
            best = number if seconds < WORTHWHILE * costs[best] else best
        return fitting[best]

    # Layouts ---------------------------------------------------------------------------------

    def layouts(self, site: Site) -> Iterable[Plan]:
        """A draft for each layout that might make a difference, as far as the budget goes."""
        return self._variations(site, Layout(SHORT_ROW, scatters=self.scatters(site)))

    def _variations(self, site: Site, layout: Layout) -> list[Plan]:
        return [LayoutSearch(site, self).best(layout, self._history)]

    def scatters(self, site: Site) -> tuple[Sharing, ...]:
        is_alone = self.target.gpu or site.in_task or self.stager.in_a_block
        return () if is_alone else sharings(site, self.stager.recovery, self.target.nominal)

    def batch(self) -> int:
        """The elements in a tile of a batch: enough to amortize starting a row, yet within L1."""
        return BATCH_VECTORS * self.target.vector_bytes // 4

    def line_tiles(self) -> Sequence[int]:
        """The bytes of a value in a tile of FFTs: a few fit a core's cache, or the shared one."""
        return self.target.cache // 2, self.target.shared_cache // (4 * self.target.nominal.threads)

    def conversions(self, plan: Plan) -> tuple[tuple[Storage, ...], tuple[Storage, ...]]:
        """Other ways to store the carries of a plan's loops, and the arrays that they only read."""
        if not self.budget.allows():
            return (), ()
        carries = layouts.carries(plan)
        invariants = layouts.invariants(plan, carries, self.model)
        ways = *carries, *invariants
        is_wanted = ways and Stakes(plan, self.model).allow_conversions(ways)
        return (carries, invariants) if is_wanted else ((), ())

    def drafts(self, source: BlockGraph) -> Iterator[Plan]:
        """One plan, and others in which kept values are computed again, or sources are copied."""
        if not (block := self._staged(source)):
            return
        is_free = not (self.target.gpu or self.stager.in_a_block) and self.budget.allows()
        layout, cheap = source.graph.layout, recomputable(block)
        copies = layouts.copies(block) if is_free and not layout.copies else ()
        plan, spilled = self._draft(block)
        yield plan
        funcs = {cheap[stage] for stage in spilled if stage in cheap}
        stakes = Stakes(plan, self.model)
        is_wanted = funcs and self.budget.allows()
        is_wanted = is_wanted and stakes.allow_recomputing([x for x in spilled if x in cheap])
        is_wanted = is_wanted and not layouts.is_bound_by_products(plan, self.model)
        if is_wanted and (block := self._staged(source, funcs)):
            yield self._draft(block)[0]
        if copies and stakes.allow_copies():
            layout = dataclasses.replace(layout, copies=copies)
            yield from self.drafts(self.stager.graph(source.site, layout))

    def _staged(self, source: BlockGraph, recomputed: Collection[Func] = ()) -> StagedBlock | None:
        return self.stager.stages(source, self.keeps(source, recomputed), self.repeats, self.packs)

    def repeats(self, later: LaterPass) -> Collection[Stage]:
        return cheaper_again(self.model, later)

    def packs(self, packing: Packing) -> bool:
        return is_worth_packing(self.model, packing)

    def keeps(self, source: BlockGraph, recomputed: Collection[Func] = ()) -> Keeps:
        return proposal(source.graph, recomputed)

    # Fusion groups and tiles -----------------------------------------------------------------

    def _draft(self, block: StagedBlock) -> tuple[Plan, list[Stage]]:
        results, site = block.source.results, block.source.site
        needs = Dependences(block.nodes, results)
        stages = [node for node in needs.nodes if isinstance(node, Stage)]
        self.budget.spend_on_planning(stages)
        around = self.model.surroundings(stages, site)
        steps = in_order(
            needs,
            lambda first: self.planner.open_group(first, needs, results, self.judge(needs, around)),
        )
        numbers = {node: number for number, node in enumerate(block.nodes)}
        schedules = {
            step: GroupSchedule(tuple(numbers[stage] for stage in step.stages))
            for step in steps
            if isinstance(step, AnyOpenGroup)
        }
        spilled = spill([*schedules])
        stages = [stage for group in schedules for stage in group.stages]
        around = self.model.surroundings(stages, site)
        plan = self.planner.assemble(block, steps, lambda x: self.finish(x, schedules[x], around))
        return plan, spilled

    def judge(self, needs: Dependences, around: Surroundings) -> Judge:
        return FusionJudge(self.model, needs, around, in_a_block=self.stager.in_a_block)

    def finish(self, group: AnyOpenGroup, schedule: GroupSchedule, around: Surroundings) -> Group:
        """The group with the cheapest of its schedules."""
        whole = group.finish()
        whole.schedule = dataclasses.replace(schedule, join=not self.stager.in_a_block)
        if not riders_by_host(whole):
            whole.schedule = schedule
        seconds, streams = self.tile(whole, around), self.target.prefetched_streams
        seconds = self._widen_band(whole, around, seconds) if whole.is_banded else seconds
        if (load := self.model.load(whole)).across is not None:
            itemsize = max(4, whole.stages[-1].dtype.itemsize)
            for nbytes in sorted({self.target.vector_bytes, ops.CACHE_LINE}):
                seconds = self._jam(whole, around, load.across, nbytes // itemsize, seconds)
        if load.most_streams > streams:
            split = group.finish(fission := 2 * streams // 3)
            split.schedule = dataclasses.replace(schedule, fission=fission)
            if self.tile(split, around) < WORTHWHILE * seconds:
                return split
        return whole

    def _widen_band(self, group: Group, around: Surroundings, best: float) -> float:
        """Widen a group's band while that beats the best seconds clearly, and return those."""
        for band in BANDS[1:]:
            narrow, is_whole = group.schedule, group.stride == group.extents[0]
            group.schedule = dataclasses.replace(narrow, band=band)
            if is_whole or (seconds := self.tile(group, around)) >= WORTHWHILE * best:
                group.schedule = narrow
                break
            best = seconds
        return best

    def _jam(self, group: Group, around: Surroundings, axis: int, count: int, best: float) -> float:
        """Jam a group's rows if that beats the best seconds so far, and return the new best."""
        before, code = group.schedule, code_seconds([group], self.model)
        group.schedule = dataclasses.replace(before, jam=count, jam_axis=axis)
        is_possible = Tilings(group).may_jam and jammed_nests(group) and not self.stager.in_a_block
        fits = is_possible and self.budget.has_room(code_seconds([group], self.model) - code)
        if fits and (seconds := self.tile(group, around)) < WORTHWHILE * best:
            return seconds
        group.schedule = before
        return best

    def jam_fronts(self, function: Plan) -> None:
        """Jam rows in the costliest groups. That gains little for its code, so it comes last."""
        found = [
            (times * self.model.group_seconds(step, around), step, around)
            for times, plan in self.model.frequencies(function)
            for around in [self.model.surroundings_of(plan)]
            for step in plan.steps
            if isinstance(step, Group) and step.schedule.stages and step.schedule.jam == 1
        ]
        total = sum(seconds for seconds, _, _ in found)
        for seconds, group, around in sorted(found, key=lambda each: -each[0]):
            if seconds > (1 - WORTHWHILE) * total:
                code = code_seconds([group], self.model)
                count = self.target.busy_streams if self.model.load(group).only_reduces else 2
                self._jam(group, around, 0, count, self.model.group_seconds(group, around))
                self.budget.spent += code_seconds([group], self.model) - code

    def tile(self, group: Group, around: Surroundings) -> float:
        """Give a group its tiles and its use of the cache, and return its seconds."""
        group.schedule = dataclasses.replace(group.schedule, tile=(), owners=1)
        estimator = Estimator(group, self.model.load(group), around, self.model.target)
        seconds, group.schedule = cheapest_schedule(estimator, is_cached=self.stager.in_a_block)
        return seconds

    # Blocking in time ------------------------------------------------------------------------

    def time_block(self, loop: Loop, depth: int, layout: Layout | None = None) -> TimeBlock:
        body = self._block(self.stager.body(loop.control, depth), layout)
        if self.planner.may_overwrite_carries(loop):
            self.overwrite(body)
        return self.planner.time_block(depth, body)

    def overwrite(self, body: Plan) -> None:
        """Write a loop's carries over their old values, if that is cheaper than two buffers."""
        if self.model.surroundings_of(body).footprint <= self.target.cache:
            return
        before = self.model.seconds(body)
        schedules = {step: step.schedule for step in body.steps if isinstance(step, Group)}
        overwrite_carries(body, is_wanted=True)
        for group in schedules if body.overwritten else ():
            self.tile(group, self.model.surroundings_of(body))
        if body.overwritten and self.model.seconds(body) >= WORTHWHILE * before:
            overwrite_carries(body, is_wanted=False)
            for group, schedule in schedules.items():
                group.schedule = schedule

    def with_depth(
        self, loop: Loop, single: TimeBlock, depth: int, *, pulls: bool = False
    ) -> list[TimeBlock] | None:
        """The loop's time blocks at this depth, if it can have them.

        Updates in place may suit a single trip, but would keep several from fusing. With `pulls`
        they become formulas, unless the carries' buffers depend on them.
        """
        layout = layout_of(single.body)
        pulls = pulls and not layout.by_parts
        deep = self.time_block(
            loop, depth, dataclasses.replace(layout, in_place=False) if pulls else layout
        )
        if deep.body.in_place != single.body.in_place:
            return self.with_depth(loop, single, depth) if pulls else None
        return [deep] if self.planner.may_block(loop, [depth]) else [deep, single]

    def depths(self, loop: Loop, single: TimeBlock) -> list[int]:
        """The depths above 1 that are legal, and whose code the budget allows."""
        steps = single.body.steps
        if self.stager.in_a_block or not all(isinstance(step, Group) for step in steps):
            return []
        if loop.control.op.attributes.get("blocked"):
            return []
        deepest = min(self.target.deepest_blocking, self.budget.copies_of(single.body, self.model))
        # The trips of a pass have to fit one group.
        nests = max((len(group.nests) for group in single.body.groups()), default=1)
        deepest = (
            deepest if self.target.gpu else min(deepest, max(2, self.target.most_nests // nests))
        )
        return [d for d in range(2, deepest + 1) if self.planner.may_block(loop, [d, 1])]

    def time_blocks(self, loop: Loop, single: TimeBlock) -> list[TimeBlock]:
        if not (depths := self.priced_depths(loop, single)):
            return [single]
        pulls = layout_of(single.body).in_place and depths.is_stencil
        plan = functools.partial(self.with_depth, loop, single, pulls=pulls)
        return depths.choose(plan, self.budget) or [single]

    def priced_depths(self, loop: Loop, single: TimeBlock) -> Depths | None:
        if not (legal := self.depths(loop, single)):
            return None
        trips = self.stager.most_trips(loop.control)
        trips = trips if isinstance(loop.count, int) else min(trips, UNKNOWN_TRIPS)
        # Passes that start in their results' memory must be even in number to end there.
        body, is_bound = single.body, loop.overwrites and isinstance(loop.count, int)
        moving = (x for k, x in enumerate(loop.writes) if k not in body.in_place | body.overwritten)
        nbytes = sum(x.nbytes for x in moving) if is_bound and not self.target.gpu else 0
        odd = self.model.copy_seconds(nbytes, self.model.surroundings_of(body)) if nbytes else 0
        return Depths(body, legal, trips, self.model, odd)

    def _promise(self, plan: Plan) -> float:
        """A lower bound on a plan's seconds, once its loops are blocked in time."""
        seconds = self.model.seconds(plan)
        for times, body in self.model.frequencies(plan):
            loop = self._unblocked.get(body)
            if loop and (depths := self.priced_depths(loop, loop.time_blocks[0])):
                seconds -= times * depths.most_saved
        return seconds

    def _blocked_in_time(self, plan: Plan) -> Plan:
        for body in [*plan.nested()]:
            if loop := self._unblocked.pop(body, None):
                loop.time_blocks = self.time_blocks(loop, loop.time_blocks[0])
        return plan


def plan_block(function: Block, target: Target) -> Plan:
    """Plan one block of a tile kernel, which has one thread and stays in its cache."""
    stager = Stager(function, dataclasses.replace(target, threads=1), in_a_block=True)
    return Search(stager).run({})
