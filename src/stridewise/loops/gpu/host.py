"""A plan as a host program: launches, in loops and branches that XLA runs.

A launch writes into arrays that it is given, so every buffer is named and none is copied. A counted
loop makes two trips at a time, from its carries to spares and back.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stridewise.ir import I32, INDEX, Block, Builder, Tile, Value, ops
from stridewise.ir.ops import Kernel
from stridewise.loops.gpu.threads import make_kernel, operands_of
from stridewise.loops.plan import Branch, Loop, Pass, Plan, Sweep
from stridewise.loops.terms import Array

Scope = Mapping[Any, Value]  # the values of arrays, and of loops' counters by name


def host_program(plan: Plan, finish: Callable[[Kernel], Kernel]) -> Block:
    """`finish` sees each kernel once, however often it is launched."""
    host = _Host(Builder(Tile(array.shape, array.dtype) for array in plan.arguments), finish)
    return host.b.finish(host.plan(plan, {}, host.b.block.arguments))


class _Host:
    def __init__(self, builder: Builder, finish: Callable[[Kernel], Kernel]) -> None:
        self.b, self.finish = builder, finish
        self.kernels: dict[Sweep, Kernel] = {}

    def _value(self, array: Array, scope: Scope) -> Value:
        if array.data:
            return self.b(ops.constant, value=array.data)
        return scope.get(array) or self.b(ops.uninitialized, shape=array.shape, dtype=array.dtype)

    def plan(
        self, plan: Plan, outer: Scope, inputs: Sequence[Value], targets: Mapping[int, Value] = {}
    ) -> list[Value]:
        """`targets` are arrays to write some of the results into."""
        scope = {**outer, **dict(zip(plan.arguments, inputs, strict=True))}
        scope |= {plan.results[k]: target for k, target in targets.items()}
        for step in plan.steps:
            if isinstance(step, Sweep):
                scope |= self._launch(step, scope)
            else:
                assert isinstance(step, Loop | Branch)
                results = (
                    self._loop(step, scope) if isinstance(step, Loop) else self._branch(step, scope)
                )
                scope |= zip(step.writes, results, strict=True)
        return [self._value(array, scope) for array in plan.results]

    def _launch(self, sweep: Sweep, scope: Scope) -> dict[Array, Value]:
        if sweep not in self.kernels:
            self.kernels[sweep] = self.finish(make_kernel(sweep))
        counters, reads, writes = operands_of(sweep)
        bases = {s.store.array: s.store.base for s in sweep.stages if s.store}
        arrays = (self._value(x, scope) for x in (*reads, *(bases[x] or x for x in writes)))
        operands = (*(scope[name] for name in counters), *arrays)
        results = self.b.emit(
            ops.launch, *operands, kernel=self.kernels[sweep], written=len(writes)
        )
        return dict(zip(writes, results, strict=True))

    def _branch(self, branch: Branch, scope: Scope) -> Sequence[Value]:
        b, regions, choice = self.b, [], self._value(branch.choice, scope)
        for arm in branch.arms:
            with b.region() as region:
                region.results = self.plan(arm, scope, [])
            regions.append(region)
        return b.emit(ops.case, b.convert(choice, I32), regions=regions)

    def _prepared(
        self, trip: Pass, scope: Scope, carries: Sequence[Value], swapped: Sequence[int]
    ) -> dict[int, Value]:
        """New arrays for the carries that are not updated in place, with what no trip changes."""
        arrays = self.plan(trip.unchanged, scope, carries)
        return {k: arrays[k] for k in swapped}

    def _loop(self, loop: Loop, scope: Scope) -> Sequence[Value]:
        b, (trip,) = self.b, loop.passes
        carries = [
            self._value(a or w, scope) for a, w in zip(loop.initials, loop.writes, strict=True)
        ]
        swapped = [k for k in range(len(carries)) if k not in loop.in_place]

        def advance(
            number: Value, current: Sequence[Value], spares: Mapping[int, Value]
        ) -> list[Value]:
            return self.plan(trip.body, {**scope, trip.counter: number}, current, spares)

        if loop.test:
            with b.region(carry.type for carry in carries) as test:
                test.results = self.plan(loop.test, scope, test.arguments)
            with b.region(carry.type for carry in carries) as body:
                spares = self._prepared(trip, scope, body.arguments, swapped)
                body.results = advance(b.constant(0), body.arguments, spares)
            return b.emit(ops.while_, *carries, regions=[test, body])
        known = loop.count if isinstance(loop.count, int) else None
        if peeled := int(bool(known)):  # the initial arrays are the caller's, and so are only read
            carries = advance(b.constant(0), carries, self._prepared(trip, scope, carries, swapped))
        if known is not None and known <= 1:
            return carries
        count = (
            self._value(loop.count, scope) if isinstance(loop.count, Array) else b.constant(known)
        )
        one, spares = b.constant(1), self._prepared(trip, scope, carries, swapped)
        state: Sequence[Value] = [b.constant(peeled), *carries, *spares.values()]

        def parts(state: Sequence[Value]) -> tuple[Value, list[Value], dict[int, Value]]:
            number, *arrays = state
            return (
                number,
                arrays[: len(carries)],
                dict(zip(swapped, arrays[len(carries) :], strict=True)),
            )

        with b.region([INDEX, *(x.type for x in state[1:])]) as test:
            test.results = [b(ops.less, b(ops.add, test.arguments[0], one), count)]
        with b.region(x.type for x in state) as body:
            number, current, spares = parts(body.arguments)
            for _ in range(2):
                current, spares = advance(number, current, spares), {k: current[k] for k in swapped}
                number = b(ops.add, number, one)
            body.results = [number, *current, *spares.values()]
        number, current, spares = parts(b.emit(ops.while_, *state, regions=[test, body]))
        if known is not None:
            return advance(number, current, spares) if (known - peeled) % 2 else current
        with b.region() as last:
            last.results = advance(number, current, spares)
        is_odd = b.convert(b(ops.less, number, count), I32)
        return b.emit(ops.case, is_odd, regions=[Block(results=current), last])
