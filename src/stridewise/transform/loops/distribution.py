"""Loop distribution: work that lies on no recurrence leaves its loop, to run as a batch of trips.

    for t in range(n):                    for t in range(n): hs[t] = h = a * h + x[t]
        h = a * h + x[t]                  zs = log(hs)
        y = b * y + log(h)                for t in range(n): y = b * y + zs[t]

1. Guess a set of carries that need no others: none at all, those that feed others, or those of
   them that nothing feeds in turn. The *head* loop computes them, and stacks what the rest needs.
2. Find the ops that need only those carries, but that the head does not need. The *middle* loop
   stacks the costly ones among their results, and adds up the totals that take such a result.
   Its trips are independent, so `batches/loop_batches.py` then makes it a batch.
3. The *tail* loop computes the remaining carries from the stacks.

So a scan draws its random numbers ahead, and computes its log-likelihoods afterwards, in vectors.
A recurrent network multiplies by its input weights, and sums their gradient, as whole matrices.
Each trip applies the same ops to the same values as before. Prices decide whether that pays.

A cheap op may be repeated in several loops, but only if its copies are sure to round alike.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from stridewise.analysis.independent_trips import may_reorder
from stridewise.analysis.induction import carries_needed, is_plain_for, steady_ops
from stridewise.analysis.rounding import may_round_otherwise
from stridewise.analysis.variation import Variation
from stridewise.ir import (
    Block,
    Builder,
    Op,
    Rules,
    Value,
    constant_of,
    ops,
    rewrite,
)
from stridewise.limits import FAR, FEWEST_BATCHED, LARGEST_STRIP
from stridewise.transform.batches.batch_axis import can_widen
from stridewise.transform.building import element, moved, repeat, with_window
from stridewise.transform.canonicalize import CANONICALIZE
from stridewise.transform.loops.primitives import declined

_SPREADS = ops.broadcast, ops.reshape  # It takes no more memory to stack the operand of these.


class Prices(Protocol):
    """Seconds for one trip."""

    def in_loop(self, op: Op) -> float: ...

    def saving(self, op: Op, shared: Sequence[Value]) -> float:
        """What an op saves in a batch, all of whose trips use the `shared` operands at once."""

    def stacking(self, value: Value) -> float: ...

    def repays(self, saving: float, loop: float, trips: int, code: int) -> bool:
        """Whether a saving matters beside the loop's time, and repays `code` ops in vectors."""


@dataclass(frozen=True)
class _Part:
    """One of the three loops. It has some of the carries, runs some ops and stacks some values."""

    carries: Sequence[int]
    ops: Collection[Op]
    stacked: Sequence[Value] = ()


def distribute_loops(function: Block, prices: Prices) -> Block:
    """The function itself if no loop gains. The new loops are distributed further."""
    rules, plan = Rules(CANONICALIZE), functools.partial(_distribution, prices)
    if not any(plan(op) for op in function.walk() if op.kind is ops.for_):
        return function

    @rules.on(ops.for_)
    def distribute(b: Builder, loop: Op) -> Sequence[Value] | None:
        return found(b) if (found := plan(loop)) else None

    return rewrite(function, rules)


def _distribution(prices: Prices, loop: Op) -> Callable[[Builder], Sequence[Value]] | None:
    trips = constant_of(loop.operands[1])
    if trips is None or trips < FEWEST_BATCHED or loop.attributes.get("is_kept"):
        return None
    if not (is_plain_for(loop) and loop.pure):
        return None
    body = _Body(loop, int(trips), prices)
    for first in body.guesses() if body.might_gain() else ():
        if parts := body.parts(first):
            stacked = (x.tile.nbytes for part in parts for x in part.stacked)
            if size := _strip_size(body.trips, sum(stacked)):
                return functools.partial(_emit, loop, parts, size)
            declined("distribution", loop, "its stacks would take too much memory")
    return None


def _strip_size(trips: int, nbytes: int) -> int | None:
    """How many trips are stacked at once. It divides the count, as a remainder would need code."""
    most = LARGEST_STRIP // max(nbytes, 1)
    if trips <= most:
        return trips
    small = (k for k in range(1, min(math.isqrt(trips), most) + 1) if trips % k == 0)
    size = max((x for k in small for x in (k, trips // k) if x <= most), default=0)
    return size if size >= max(most // FAR, FEWEST_BATCHED) else None


class _Body:
    """The facts about a loop's body. A set of carries is a mask, with bit k for carry k."""

    def __init__(self, loop: Op, trips: int, prices: Prices) -> None:
        (self.block,), self.trips, self.prices = loop.regions, trips, prices
        self.carries = self.block.arguments[1:]
        self.inputs = {op: op.inputs() for op in self.block.ops}
        self.varying = set(self.block.arguments)
        for op, inputs in self.inputs.items():
            self.varying.update(() if self.varying.isdisjoint(inputs) else op.results)
        self.savings = {op: self._saving(op) for op in self.block.ops}
        self.seconds = sum(map(prices.in_loop, self.block.ops))

    def _saving(self, op: Op) -> float:
        if self.varying.isdisjoint(op.results):
            return 0
        shared = [x for x in op.operands if op.kind is ops.dot and x not in self.varying]
        if op.kind is ops.add and op.result in self.block.results:
            total = self.carries[self.block.results.index(op.result)]
            shared = [total, op.result] if total in op.operands else []
        return self.prices.saving(op, shared)

    def might_gain(self) -> bool:
        return self.prices.repays(sum(self.savings.values()), self.seconds, self.trips, 1)

    @functools.cached_property
    def needs(self) -> Mapping[Value, int]:
        return carries_needed(self.block)

    def guesses(self) -> Iterable[int]:
        """The sets of carries to try for the head.

        A loop that only has totals and stacks is left alone. A middle loop is of that kind, so it
        is never distributed again.
        """
        needs = [self.needs[x] for x in self.carries]
        feeding = _union(mask & ~(1 << k) for k, mask in enumerate(needs))
        unfed = _union(
            1 << k for k in _members(feeding) if all(needs[j] >> k & 1 for j in _members(needs[k]))
        )
        others = (k for k in range(len(needs)) if k not in self.totals and not self._is_stack(k))
        return dict.fromkeys((0, feeding, unfed)) if feeding or any(True for _ in others) else ()

    @functools.cached_property
    def _uses(self) -> Counter[Value]:
        return Counter([*self.block.results, *(x for xs in self.inputs.values() for x in xs)])

    def _update(self, carry: int) -> Op | None:
        """The op that makes a carry's new value from its old one, if nothing else sees either."""
        old, new = self.carries[carry], self.block.results[carry]
        is_private = self._uses[old] == self._uses[new] == 1
        return new.op if is_private and new.op and old in new.op.operands else None

    def _is_stack(self, carry: int) -> bool:
        update = self._update(carry)
        return update is not None and update.kind is ops.dynamic_update_slice

    @functools.cached_property
    def totals(self) -> dict[int, tuple[Op, Value]]:
        """For each carry that is only added to: that addition, and its other operand."""
        found = {}
        for k, old in enumerate(self.carries):
            if (op := self._update(k)) and op.kind is ops.add and may_reorder(ops.add, old.dtype):
                found[k] = op, op.operands[op.operands[0] is old]
        return found

    def parts(self, first: int) -> list[_Part] | None:
        """The three loops, if they are faster. The head has at least the carries in `first`."""
        worth = self._movable(first)
        totals = [k for k, (op, x) in self.totals.items() if self._is_worth_a_sum(op, x, worth)]
        stacked = [*self._costly(worth, {self.totals[k][0] for k in totals})]
        if not (totals or stacked):
            return None
        # A carry that needs only the head's, and nothing of the middle, stays with the head.
        late = {*stacked}
        for op, inputs in self.inputs.items():
            late.update(() if late.isdisjoint(inputs) else op.results)
        rest = [k for k in range(len(self.carries)) if k not in totals]
        early = [k for k in rest if first and not self.needs[self.carries[k]] & ~(first | 1 << k)]
        early = [k for k in early if self.block.results[k] not in late]
        rest = [k for k in rest if k not in early]

        # The later loops get the head's values from stacks, unless those need no carry.
        head = self._ops_for(self._new(early))
        made = {x for op in head if op.kind not in _SPREADS for x in op.results if self.needs[x]}
        made.update(self.carries[k] for k in early)
        wanted = [*stacked, *self._new(totals)], self._new(rest)
        handed = self._handed(made, wanted, stacked)
        handed += self._unrepeatable(head, wanted[0], handed)
        middle = self._ops_for(wanted[0], handed)
        stacked += self._unrepeatable(middle, wanted[1], {*handed, *stacked})
        handed += self._unrepeatable(head, wanted[1], {*handed, *stacked})
        tail = self._ops_for(wanted[1], {*handed, *stacked})

        gone = middle - head - tail
        saving = sum(self.savings[op] for op in self.block.ops if op in gone)
        saving -= sum(map(self.prices.stacking, (*handed, *stacked)))
        code = sum(1 for op in gone for _ in Block(ops=[op]).walk())
        if not self.prices.repays(saving, self.seconds, self.trips, code):
            return None
        if not all(x.tile.size for x in (*handed, *stacked)):
            return None
        return [_Part(early, head, handed), _Part(totals, middle, stacked), _Part(rest, tail)]

    def _new(self, carries: Iterable[int]) -> list[Value]:
        return [self.block.results[k] for k in carries]

    def _ops_for(self, wanted: Iterable[Value], given: Collection[Value] = ()) -> set[Op]:
        """The ops that compute the wanted values from the given ones."""
        needed, found = {*wanted}.difference(given), set()
        for op in reversed(self.block.ops):
            if not needed.isdisjoint(op.results):
                found.add(op)
                needed.update(x for x in self.inputs[op] if x not in given)
        return found

    def _movable(self, first: int) -> dict[Value, float]:
        """The values that the middle could compute, each with roughly what that would save."""
        head, barred = self._ops_for(self._new(_members(first))), set[Value]()
        worth: dict[Value, float] = {}
        for op in (op for op in self.block.ops if op not in head):
            if any(self.needs.get(x, 0) & ~first for x in op.results):
                continue
            if barred.isdisjoint(self.inputs[op]) and self._can_widen(op):
                saving = self.savings[op] + sum(worth.get(x, 0) for x in {*self.inputs[op]})
                # Values that are used twice are counted twice, but no sum exceeds the whole.
                worth |= dict.fromkeys(op.results, min(saving, self.seconds))
            else:
                barred.update(op.results)
        return worth

    def _can_widen(self, op: Op) -> bool:
        """Whether a batch can run an op without waste. Any loop in it must have a fixed count."""
        block = Block(ops=[op])
        for inner in block.walk():
            is_uneven = inner.kind is ops.for_ and constant_of(inner.operands[1]) is None
            if is_uneven or inner.kind in (ops.while_, ops.case):
                return False
        variation = Variation(block, self.varying.intersection(self.inputs[op]))
        return not variation.divergent and all(can_widen(x, variation) for x in block.walk())

    def _is_worth_a_sum(self, addition: Op, term: Value, worth: Mapping[Value, float]) -> bool:
        """Whether the middle should add up a total. Its term is compared with a scalar's stack."""
        if term not in worth or term not in self.varying:
            return False
        return worth[term] + self.savings[addition] > self.prices.stacking(self.block.arguments[0])

    def _costly(self, worth: Mapping[Value, float], sums: Collection[Op]) -> Iterator[Value]:
        """The movable values that other ops use, if they save clearly more than their stack."""
        staying = (op for op in self.block.ops if op.results[0] not in worth and op not in sums)
        used = [*(x for op in staying for x in self.inputs[op]), *self.block.results]
        for value in dict.fromkeys(_unspread(x, worth) for x in used if x in worth):
            if worth[value] > 2 * self.prices.stacking(value) and value.tile.size:
                yield value

    def _handed(
        self, made: set[Value], wanted: Sequence[Sequence[Value]], stacked: Sequence[Value]
    ) -> list[Value]:
        """Those of the values `made` by the head that it stacks for the middle and the tail.

        `wanted` has the results of those two loops. A value is left out if they can compute it from
        the other stacks for less than its own stack would cost.
        """
        later = self._ops_for(wanted[0], made) | self._ops_for(wanted[1], {*made, *stacked})
        used = {*wanted[0], *wanted[1], *(x for op in later for x in self.inputs[op])} & made
        handed = [x for x in self.carries if x in used]
        known = set(handed)
        for op, inputs in self.inputs.items():
            is_at_hand = all(x in known or not self.needs.get(x) for x in inputs)
            for value in op.results:
                if is_at_hand and self.prices.in_loop(op) < self.prices.stacking(value):
                    known.add(value)
                elif value in used:
                    known.add(value)
                    handed.append(value)
        return handed

    def _unrepeatable(
        self, earlier: Collection[Op], wanted: Sequence[Value], given: Collection[Value]
    ) -> list[Value]:
        """The results of an `earlier` loop that a later one needs, but might round otherwise."""
        delicate = (op for op in self.block.ops if op in earlier and may_round_otherwise(op))
        values = [x for op in delicate for x in op.results if x in self.varying and x not in given]
        later = self._ops_for(wanted, {*given, *values})
        used = {*wanted, *(x for op in later for x in self.inputs[op])}
        return [x for x in values if x in used]


def _unspread(value: Value, among: Collection[Value]) -> Value:
    while value.op and value.op.kind in _SPREADS and value.op.operands[0] in among:
        value = value.op.operands[0]
    return value


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _members(mask: int) -> list[int]:
    return [k for k in range(mask.bit_length()) if mask >> k & 1]


def _emit(loop: Op, parts: Sequence[_Part], size: int, b: Builder) -> Sequence[Value]:
    """Emit the parts in turn, for one strip of `size` trips after another."""
    (body,), trips = loop.regions, int(constant_of(loop.operands[1]) or 0)
    steady = _shared_invariants(b, body, parts)

    def strip(number: Value | int, *initials: Value) -> list[Value]:
        carries, stacks = dict(enumerate(initials)), dict[Value, Value]()
        for part in (part for part in parts if part.carries or part.stacked):
            blanks = (b.constant(0, x.dtype, (size, *x.shape)) for x in part.stacked)
            first = moved(b, number, 0, size)
            trip = functools.partial(_trip, b, body, part, first, steady, dict(stacks))
            results = repeat(b, size, [*(carries[k] for k in part.carries), *blanks], trip)
            carries.update(zip(part.carries, results, strict=False))
            stacks.update(zip(part.stacked, results[len(part.carries) :], strict=True))
        return [*carries.values()]

    initials = loop.operands[2:]
    return strip(0, *initials) if size == trips else repeat(b, trips // size, initials, strip)


def _shared_invariants(b: Builder, body: Block, parts: Sequence[_Part]) -> dict[Value, Value]:
    """Emit once, ahead of the loops, the invariants whose copies in them might round otherwise."""
    values, shared = dict[Value, Value](), list[Value]()
    for op in steady_ops(body):
        b.clone(op, values)
        if sum(op in part.ops for part in parts) > 1 and may_round_otherwise(op):
            shared += op.results
    return {x: values[x] for x in shared}


def _trip(
    b: Builder,
    body: Block,
    part: _Part,
    first: Value | int,
    steady: Mapping[Value, Value],
    stacks: Mapping[Value, Value],
    row: Value,
    *carries: Value,
) -> list[Value]:
    """Trip `first + row` of one part. Its carries are followed by the stacks that it fills."""
    values = {**steady, **{x: element(b, stack, 0, row) for x, stack in stacks.items()}}
    values[body.arguments[0]] = row if isinstance(first, int) else b(ops.add, first, row)
    values.update(zip((body.arguments[1 + k] for k in part.carries), carries, strict=False))
    for op in body.ops:
        if op in part.ops and op.results[0] not in steady:
            b.clone(op, values)
    rows = zip(carries[len(part.carries) :], part.stacked, strict=True)
    new = [values.get(body.results[k], body.results[k]) for k in part.carries]
    return new + [with_window(b, stack, row, values[x]) for stack, x in rows]
