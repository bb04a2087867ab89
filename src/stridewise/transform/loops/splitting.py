"""A loop whose branches depend only on scalars is split into runs of trips that branch alike.

    for t in range(n):                 while t < n:
        u = step(u)                        u = step(u); save(u) if t % 20 == 0; t += 1
        save(u) if t % 20 == 0             while t < n and t % 20 != 0:
                                               u = step(u); t += 1

    for t in range(n):                 while t < n:
        u = step(u) if on[t] else u        while t < n and on[t]: u = step(u); t += 1
                                           while t < n and not on[t]: t += 1

1. Find the choices: the scalars that pick an arm, or that guard all of a trip through selects.
2. Guess a usual value for each choice that is periodic. One other boolean may have both values.
3. For each such set of values, make a run: an inner loop with those constants in its body, whose
   test also asks that the choices have those values. So a wrong guess cannot change a result.
4. Unless the runs cover every case, each lap of the outer loop starts with one trip as it was.
   If they do, they test one boolean by the same exact ops, so one of them makes a trip.

A run has no branch and a test on scalars, so `counted_loops.py` counts it, and it is blocked.
A `for` whose period is proved needs no tests: it becomes a `for` over laps, with a `for` in each.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.analysis.induction import (
    LOOPS,
    expected_trips,
    is_plain_for,
    is_scalar_work,
    is_straight,
    most_trips,
    needed,
    steady_ops,
    tested_carries,
)
from stridewise.analysis.periods import Rhythm, guessed_rhythm, keeps_rhythm, recovered
from stridewise.ir import (
    BOOL,
    Block,
    Builder,
    Op,
    Rewriter,
    Rules,
    Value,
    constant_of,
    ops,
    remove_dead,
)
from stridewise.ir.formula import Formula
from stridewise.limits import FEW_TRIPS, SAFE_RANGE
from stridewise.transform.canonicalize import SAME_BITS
from stridewise.transform.loops.primitives import (
    carries_of,
    declined,
    emitted,
    gains_by_blocking,
    is_heavy,
    is_large,
    narrowed,
    peeled,
    replacing,
    with_counter,
)

SPLIT_LOOPS = Rules()

_GRADUAL = ops.add, ops.subtract, ops.multiply, ops.multiply_add, ops.multiply_subtract, ops.convert


class Split(NamedTuple):
    runs: Sequence[Mapping[Value, int]]  # the value of each choice in each run
    period: float  # The most frequent event, which ends a run, comes once in this many trips.
    rhythms: Mapping[Value, Rhythm]  # These are guesses, for the choices that look periodic.
    is_complete: bool  # whether every trip belongs to some run


@SPLIT_LOOPS.on(*LOOPS)
def select_scalars(b: Builder, loop: Op) -> Sequence[Value] | None:
    """A branch between a few scalar ops needs no runs: all arms are computed, and one selected."""
    body, selects = loop.regions[-1], {}
    for op in body.ops:
        if op.kind is ops.case and is_scalar_work(op):
            c, (choice,) = Builder(), op.operands
            *arms, results = (c.inline(arm, []) for arm in op.regions)
            for number, arm in enumerate(arms[: 2 if choice.dtype == BOOL else None]):
                is_taken = c(ops.equal, choice, c.like(number, choice))
                pairs = zip(arm, results, strict=True)
                results = [c(ops.select, c.splat(is_taken, x.shape), x, y) for x, y in pairs]
            selects[op] = c.finish(results)
    return emitted(b, loop, replacing(body, selects)) if selects and is_heavy(body) else None


@SPLIT_LOOPS.on(*LOOPS)
def split_into_runs(b: Builder, loop: Op) -> Sequence[Value] | None:
    if not (loop.kind is ops.while_ or is_plain_for(loop)) or not gains_by_blocking(
        loop.regions[-1]
    ):
        return None
    if not (split := split_of(open_loop := _as_while(loop))):
        return None
    most = most_trips(loop, recovered(loop.inputs(), loop.regions[0]))
    if most < FEW_TRIPS:
        return None
    is_known = loop.kind is ops.for_ and constant_of(loop.operands[1]) is not None
    trips = most if is_known else expected_trips(loop)
    laps, longest = max(1, math.ceil(trips / split.period)), min(most, split.period - 1)
    each = round(trips / laps) - (not split.is_complete)
    if loop.kind is ops.for_ and _has_even_laps(loop, split):
        return _in_even_laps(b, loop, split, laps)
    with b.region(x.type for x in open_loop.operands) as lap:
        carries = [*lap.arguments]
        if loop.kind is ops.for_ and most <= SAFE_RANGE:  # The counter keeps its range.
            carries[0] = _clamped(Formula(b, carries[0]), int(most) - 1).value
        if not split.is_complete:
            carries = b.inline(open_loop.regions[1], carries)
        for choices in split.runs:
            run = _run(open_loop, choices, carries)
            run.attributes = {"expected": max(1, each // len(split.runs))}
            # The limit tells the scheduler that a deeper time block would never be used.
            run = with_counter(b, run, int(longest) if longest <= trips else None)
            carries = emitted(b, run)[:-1]
        lap.results = carries
    open_loop.attributes = {"expected": laps}
    return emitted(b, open_loop, lap)[-len(loop.results) :]


def _has_even_laps(loop: Op, split: Split) -> bool:
    """Whether every choice is proved to be unusual only in trips of the most frequent event."""
    if split.runs[0].keys() != split.rhythms.keys():
        return False
    period, phase, _ = min(split.rhythms.values())
    return all(
        own.period % period == 0 and own.phase % period == phase and keeps_rhythm(loop, choice, own)
        for choice, own in split.rhythms.items()
    )


def _in_even_laps(b: Builder, loop: Op, split: Split, expected: int) -> Sequence[Value]:
    """Split a `for` with a proved period. Formulas count laps and runs, so indices are known."""
    (body,), (zero, stop, *initials) = loop.regions, loop.operands
    period, phase, _ = min(split.rhythms.values())
    trips, early = Formula(b, stop), -phase % period  # The first lap lacks `early` trips.
    with b.region(x.type for x in body.arguments) as lap:
        event = Formula(b, lap.arguments[0]) * period - early
        first = event.apply(ops.maximum, event, 0)
        carries = b.inline(body, [first.value, *lap.arguments[1:]])
        with b.region(x.type for x in body.arguments) as plain:
            trip = first + 1 + Formula(b, plain.arguments[0])
            plain.results, _ = peeled(b, body, [trip.value, *plain.arguments[1:]], split.runs[0])
        count = _clamped(trips.apply(ops.minimum, event + period, trips) - first - 1, period - 1)
        hints = {"step": 1, "expected": period - 1}
        run = Op(ops.for_, [zero, count.value, *carries], hints, [plain], loop.origin)
        changed = (k for k, x in enumerate(plain.results) if x is not plain.arguments[1 + k])
        lap.results = narrowed(b, run, [*changed])
    laps = b(ops.select, (trips < 1).value, zero, ((trips + (early + period - 1)) / period).value)
    return b.emit(ops.for_, zero, laps, *initials, step=1, expected=expected, regions=[lap])


def _clamped(x: Formula, most: int) -> Formula:
    return x.apply(ops.minimum, x.apply(ops.maximum, x, 0), most)


def split_of(loop: Op) -> Split | None:
    """The runs that a `while` is worth splitting into."""
    test, body = loop.regions
    choices = [
        *dict.fromkeys(source_of(op.operands[0], body) for op in body.ops if op.kind is ops.case)
    ]
    if not (choices := choices or _guards(body)) or not is_heavy(body):
        return None
    if not all(op.pure for op in test.ops):
        declined("splitting", loop, "its test has an effect")
        return None
    guesses = {x: guess for x in choices if (guess := guessed_rhythm(loop, x))}
    usual = {x: guess.usual for x, guess in guesses.items()}
    period = min((guess.period for guess in guesses.values()), default=math.inf)
    if period < FEW_TRIPS:
        declined("splitting", loop, f"it takes another arm every {period} trips")
        return None
    match [x for x in choices if x not in usual]:
        case [x] if recovered(body.captures(), body).expr(x).within(0, 1):
            candidates = [usual | {x: 1}, usual | {x: 0}]
        case []:
            candidates = [usual]
        case _:
            declined("splitting", loop, "its arms are taken in too many combinations")
            return None
    runs = [(x, _run(loop, x, [Value(y.type) for y in loop.operands])) for x in candidates]
    bodies = [(x, run.regions[1]) for x, run in runs if tested_carries(run) is not None]
    light = [x for x, trip in bodies if is_straight(trip) and not is_heavy(trip)]
    heavy = [x for x, trip in bodies if is_heavy(trip) and _may_be_blocked(trip, bool(light))]
    if not heavy:
        declined("splitting", loop, "no run of heavy trips could be counted ahead")
        return None
    if len(heavy) > 1 and not all(_is_threshold(x, body) for x in choices if x not in usual):
        declined(
            "splitting", loop, "its heavy arms may take turns, and each turn would cost a pass"
        )
        return None
    return Split([*heavy, *light], period, guesses, not usual and len(heavy + light) == 2)


def _is_threshold(choice: Value, body: Block) -> bool:
    """Whether a choice looks like `t * dt < start`, which changes seldom. This is only a guess."""
    sources = needed(body, [choice])
    varying = set(body.ops).difference(steady_ops(body))
    return all(
        op.kind in _GRADUAL or (op.kind.elementwise and op.result.dtype == BOOL)
        for op in varying
        if not sources.isdisjoint(op.results)
    )


def _may_be_blocked(trip: Block, is_guarded: bool) -> bool:
    """Whether a run with this body could be blocked in time.

    That takes straight code. If the split removed a guard, the body may also have branches and
    short loops, since later rules can split or unroll those.
    """
    counts = (
        op.kind is ops.for_ and constant_of(op.operands[1])
        for op in trip.walk()
        if op.kind in LOOPS
    )
    return is_straight(trip) or (is_guarded and all(n and n <= FEW_TRIPS for n in counts))


def source_of(choice: Value, body: Block) -> Value:
    """The scalar behind a mask that is the same everywhere, or behind a boolean as a number."""
    match choice.op if choice.op in body.ops else None:
        case Op(ops.broadcast | ops.reshape, (x,)) if choice.shape or not x.shape:
            return source_of(x, body)
        case Op(ops.convert, (x,)) if x.dtype in (BOOL, choice.dtype):
            return source_of(x, body)
    return choice


def _guards(body: Block) -> list[Value]:
    """The boolean, if there is one, by which a trip keeps all of its large carries as they were."""
    guards = set()
    for old, new in zip(carries_of(body), body.results, strict=True):
        if is_large(new) and new is not old:
            if not (new.op and new.op.kind is ops.select and old in new.op.operands[1:]):
                return []
            guards.add(source_of(new.op.operands[0], body))
    return [x for x in guards if len(guards) == 1 and not x.shape]


def _as_while(loop: Op) -> Op:
    """A `for` as a `while` whose first carry is the counter. Its body keeps the same values."""
    if loop.kind is ops.while_:
        return Op(loop.kind, loop.operands, {}, loop.regions, loop.origin)
    (body,), (start, stop, *initials) = loop.regions, loop.operands
    test, step = Builder(x.type for x in body.arguments), Builder()
    following = step(ops.add, body.arguments[0], step.constant(1))
    regions = (
        test.finish([test(ops.less, test.block.arguments[0], stop)]),
        Block(body.arguments, [*body.ops, *step.block.ops], [following, *body.results]),
    )
    return Op(ops.while_, [start, *initials], {}, regions, loop.origin)


def _run(loop: Op, choices: Mapping[Value, int], carries: Sequence[Value]) -> Op:
    """The loop from `carries` on, for as long as the choices have these values."""
    (old_test, old_body), b = loop.regions, Rewriter(SAME_BITS)
    with b.region(x.type for x in carries) as body:
        body.results, _ = peeled(b, old_body, body.arguments, choices)
    with b.region(x.type for x in carries) as test:
        conditions = b.inline(old_test, test.arguments)
        for choice, value in peeled(b, old_body, test.arguments, choices)[1].items():
            conditions.append(b.reshape(b(ops.equal, value, b.like(choices[choice], value)), ()))
        test.results = [functools.reduce(functools.partial(b, ops.and_), conditions)]
    remove_dead(test)
    remove_dead(body)
    return Op(ops.while_, carries, {}, [test, body], loop.origin)
