"""The budget for compile time. It counts work and not the clock, so every run chooses alike.

A region may take a fixed allowance, plus about what XLA takes to compile it and run it once.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from stridewise.ir import Block
from stridewise.limits import OVERRUN, WORTHWHILE
from stridewise.schedule.cost import CostModel, Estimator
from stridewise.schedule.plan import Group, Plan
from stridewise.stages import terms
from stridewise.stages.stage import Stage
from stridewise.target import Target


class Budget:
    def __init__(self, function: Block, target: Target, xla_seconds: float = 0) -> None:
        size = sum(1 for _ in function.walk())
        self.rates = target.compile_rates
        self.allowed = target.compile_seconds + self.rates.xla_op * size + xla_seconds
        self.spent = 0.0
        self._sunk = 0.0  # the seconds by which planning has passed its half of the budget
        self.has_cut_code = False  # whether some group has lost its specialized version for it
        self.explores = True  # whether a block may get more drafts than its first

    def allows(self, planning: float = 0) -> bool:
        """Whether one more candidate may be planned. Half the time is kept for making the code."""
        return self.explores and 2 * (self.spent + planning) <= self.allowed

    def has_room(self, code: float) -> bool:
        return self.spent + code <= self.allowed

    @property
    def is_overrun(self) -> bool:
        """Whether even the plainest code would take far too long. The estimate is rough.

        Slow planning is no reason to drop a finished plan, since that would win no time back.
        """
        return self.spent - self._sunk > OVERRUN * self.allowed

    def spend_on_planning(self, stages: Sequence[Stage]) -> None:
        self.spent += self.planning_seconds(stages)

    def planning_seconds(self, stages: Sequence[Stage]) -> float:
        return self.rates.term * len(terms.walk(*(stage.body for stage in stages)))

    def copies_of(self, plan: Plan, model: CostModel) -> int:
        """How many copies of a plan's code would fit in the allowance."""
        return int(self.allowed / max(code_seconds(plan.groups(), model), self.rates.operation))

    def spend_on_code(self, function: Plan, model: CostModel) -> None:
        """Charge for a plan's code. While it is over budget, drop one group's specialized version.

        The group that loses least time goes first. The version of a hot group, or one that the
        expected calls would repay, is dropped only to prevent an overrun.
        """
        self._sunk = max(0.0, self.spent - self.allowed / 2)
        self.spent += code_seconds(function.groups(), model)
        if self.spent <= self.allowed or model.target.gpu:
            return
        savings, hot = [], (1 - WORTHWHILE) * model.seconds(function)
        for times, plan in model.frequencies(function):
            around = model.surroundings_of(plan)
            for group in (step for step in plan.steps if isinstance(step, Group)):
                fast, plain = (model.load(group, specialize=flag) for flag in (True, False))
                before, after = (
                    Estimator(group, load, around, model.target).seconds(group.schedule)
                    for load in (fast, plain)
                )
                if (saved := model.code(group) - model.code(group, specialize=False)) > 0:
                    gain = times * (after - before) / saved
                    is_repaid = model.target.calls * gain > self.rates.operation
                    savings.append((is_repaid or times * before > hot, gain, group))
        self.spent -= code_seconds(function.groups(), model)
        for is_wanted, _, group in sorted(savings, key=lambda each: each[:2]):
            most = OVERRUN * self.allowed + self._sunk if is_wanted else self.allowed
            if self.spent + code_seconds(function.groups(), model) <= most:
                break
            group.schedule = dataclasses.replace(group.schedule, specialize=False)
            self.has_cut_code = True
        self.spent += code_seconds(function.groups(), model)


def code_seconds(groups: Iterable[Group], model: CostModel) -> float:
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for group in groups:
        code = model.code(group)
        alike[group.extents, group.tile, len(group.nests), code].append(code)
    rates = model.target.compile_rates
    shares = (codes[0] * (1 + rates.lowering_share * (len(codes) - 1)) for codes in alike.values())
    return rates.operation * sum(shares)
