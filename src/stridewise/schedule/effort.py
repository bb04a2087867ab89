"""Spending the time for compiling where the time for running is.

1. A block gets only its first draft if the loops within it take far longer than that does.
2. The groups that together take a small share of the time get only a few of LLVM's passes.
3. Those that take next to none also get no code of their own for their interior.

The set-up before a loop of a thousand steps is such a block, and its groups are such groups. A loop
whose trips are not known may turn out short, so each rule must hold for few trips too.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from stridewise.analysis.induction import expected_trips
from stridewise.analysis.recovery import Recovery
from stridewise.ir import FLOATS, Block, Op, ops
from stridewise.limits import DWARFED_SHARE, FEWEST_UNKNOWN_TRIPS, LIGHT_SHARE, PLAIN_SHARE
from stridewise.schedule.cost import CostModel, time_of
from stridewise.schedule.plan import Branch, Group, Loop, Plan, Step
from stridewise.stages.stage import Stage
from stridewise.stages.terms import weight
from stridewise.target import Target
from stridewise.transform.legalize.limits import product_count

_UNCOUNTED = (ops.select, ops.convert, ops.bitcast)  # These often cost nothing once inlined.


def is_dwarfed(draft: Plan, model: CostModel, recovery: Recovery) -> bool:
    """Whether no other draft could gain much, beside the time of the draft's own loops."""
    loops = (x.control.op for x in draft.steps if isinstance(x, Loop) and not x.time_blocks)
    vectors = sum(_vector_operations(op, model.target, recovery) for op in loops)
    least = 1e-9 * vectors * model.target.rates.arithmetic
    return least > 0 and model.seconds(draft) < DWARFED_SHARE * least


def _vector_operations(op: Op, target: Target, recovery: Recovery) -> float:
    """Roughly the fewest operations that each thread needs for an op's arithmetic on floats."""

    def of_block(block: Block) -> float:
        return sum(_vector_operations(inner, target, recovery) for inner in block.ops)

    if op.kind is ops.case:
        return min(map(of_block, op.regions))
    if op.kind in (ops.for_, ops.while_):
        count = recovery.expr(op.operands[1]) if op.kind is ops.for_ else None
        trips = count.constant if count and count.is_constant else _fewest_trips(op)
        return trips * of_block(op.regions[-1])
    if op.kind is ops.dot:
        elements = product_count(op)
    elif op.kind.elementwise and op.kind not in _UNCOUNTED and op.result.dtype in FLOATS:
        elements = op.result.tile.size * weight(op.kind)
    else:
        return 0
    return elements * op.result.dtype.itemsize / target.vector_bytes / target.threads


def _fewest_trips(loop: Op) -> int:
    return min(expected_trips(loop), FEWEST_UNKNOWN_TRIPS)


def repays_a_call(stages: Iterable[Stage], share: float, target: Target) -> bool:
    """Whether making this share of some stages takes so long that a call would add nothing."""
    work = sum(x.visits * x.dtype.itemsize * (1 if x.is_reduction else x.cost) for x in stages)
    return share * work / target.vector_bytes >= target.least_called


def spare_effort(function: Plan, model: CostModel) -> None:
    """Give less of the compiler's time to the groups that take little of the program's."""
    groups = dict(_shares(function, model))
    for group in _within(LIGHT_SHARE, groups, model):
        group.schedule = dataclasses.replace(group.schedule, is_light=True)
    for group in _within(PLAIN_SHARE, groups, model):
        if model.code(group, specialize=False) < model.code(group):
            group.schedule = dataclasses.replace(group.schedule, specialize=False)


def _within(most: float, shares: Mapping[Group, float], model: CostModel) -> Iterator[Group]:
    """Groups with as much code as can be, whose shares of the time add up to no more than this."""
    for group in sorted(shares, key=lambda group: shares[group] / model.code(group)):
        if shares[group] <= most:
            most -= shares[group]
            yield group


def _shares(function: Plan, model: CostModel) -> Iterator[tuple[Group, float]]:
    """The largest share of the time that each group may have, however the loops and branches go."""
    seconds: dict[Step, float] = defaultdict(float)
    for times, step, events in model.events_by_step(function):
        seconds[step] += times * time_of(events, model.target.rates).seconds
    runs = dict(_runs(function, _Runs(1, 1)))
    sure = [step for step, each in runs.items() if each.most == 1]
    usual = sum(seconds[step] for step in sure)
    least = sum(seconds[step] * runs[step].least for step in sure)
    for step, each in runs.items():
        if isinstance(step, Group) and step.schedule.stages and least:
            yield step, seconds[step] * each.most * max(1 / usual, each.least / least)


class _Runs(NamedTuple):
    """Multiples of the number of times that the cost model expects a step to run."""

    least: float  # if the loops around it are short
    most: float  # if the branches around it always take its arm


def _runs(plan: Plan, runs: _Runs) -> Iterator[tuple[Step, _Runs]]:
    for step in plan.steps:
        yield step, (inner := runs)
        if isinstance(step, Branch):
            inner = runs._replace(most=runs.most * len(step.arms))
        elif isinstance(step, Loop) and not isinstance(step.count, int):
            op = step.control.op
            inner = runs._replace(least=runs.least * _fewest_trips(op) / max(1, expected_trips(op)))
        for each in step.plans if isinstance(step, Loop | Branch) else ():
            yield from _runs(each, inner)
