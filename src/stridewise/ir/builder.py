"""Appending ops to a block. Pure ops are shared, so equal ones are never built twice.

That includes reductions and scatters with equal combiners, but not loops or branches. So a sum that
a program spells twice is taken once, in one order, and all its users see the same bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from stridewise.index import Shape, remembered
from stridewise.ir import ops
from stridewise.ir.core import Block, Op, OpKind, Value
from stridewise.ir.types import I64, INDEX, U8, Buffer, DType, Literal, NDArray, Type, signed

T = TypeVar("T")


class Builder:
    """Builds `block`, or the region that is open within it. New ops are given `origin`."""

    def __init__(self, arguments: Iterable[Type] = (), *, share: bool = True) -> None:
        self.block = Block([Value(type) for type in arguments])
        self.origin: Any = None
        self.enclosing: list[Block] = []  # the open blocks around `block`, outermost first
        self._share = share
        self._known: dict[Hashable, Any] = {}

    def emit(
        self, kind: OpKind, *operands: Value, regions: Sequence[Block] = (), **attributes: Any
    ) -> Sequence[Value]:
        return self._emit(kind, operands, attributes, regions)

    def _emit(
        self,
        kind: OpKind,
        operands: tuple[Value, ...],
        attributes: dict[str, Any],
        regions: Sequence[Block] = (),
    ) -> Sequence[Value]:
        is_plain = not regions or (kind not in ops.CONTROL and all(map(is_elementwise, regions)))
        if not (self._share and kind.pure and is_plain):
            return self._append(Op(kind, operands, attributes, regions, self.origin))
        key = (kind, operands, *attributes.items()) if attributes else (kind, operands)
        if regions:
            # A branch may repeat a scatter on purpose, so that the other arms need not make it.
            key = (*key, *map(_formula, regions), kind is ops.scatter and self.block)
        results: Sequence[Value] | None = self._known.get(key)
        if results is None:
            results = self._append(Op(kind, operands, attributes, regions, self.origin))
            self._known[key] = results
        return results

    def _append(self, op: Op) -> Sequence[Value]:
        self.block.ops.append(op)
        return op.results

    def __call__(self, kind: OpKind, *operands: Value, **attributes: Any) -> Value:
        regions = attributes.pop("regions", ())
        (result,) = self._emit(kind, operands, attributes, regions)
        return result

    def remember(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build a value once for as long as it stays in scope."""
        if key not in self._known:
            self._known[key] = build()
        return self._known[key]  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def region(self, arguments: Iterable[Type] = ()) -> Iterator[Block]:
        """Build a nested block, to be handed to an op afterwards."""
        count = len(self._known)
        self.enclosing.append(self.block)
        self.block = Block([Value(type) for type in arguments])
        try:
            yield self.block
        finally:
            self.block = self.enclosing.pop()
            while len(self._known) > count:
                self._known.popitem()

    def task(self) -> contextlib.AbstractContextManager[Block]:
        """Open the region of a `parallel`. It takes the task's number and its thread's scratch."""
        return self.region([INDEX, Buffer(U8)])

    def finish(self, results: Iterable[Value] = ()) -> Block:
        self.block.results = list(results)
        return self.block

    def clone(self, op: Op, values: dict[Value, Value]) -> None:
        """Emit a copy of an op. `values` renames its inputs and gains its results."""
        regions = []
        for old in op.regions:
            with self.region(argument.type for argument in old.arguments) as new:
                new.results = self.inline(old, new.arguments, values)
            regions.append(new)
        outer, self.origin = self.origin, op.origin or self.origin
        operands = tuple([values.get(operand, operand) for operand in op.operands])
        results = self._emit(op.kind, operands, op.attributes.copy(), regions)
        if len(results) == len(op.results) == 1:  # A `zip` would take longer than all the rest.
            values[op.results[0]] = results[0]
        else:
            values.update(zip(op.results, results, strict=True))
        self.origin = outer

    def inline(
        self, block: Block, arguments: Sequence[Value], values: dict[Value, Value] | None = None
    ) -> list[Value]:
        values = {} if values is None else values
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            self.clone(op, values)
        return [values.get(result, result) for result in block.results]

    def apply(self, combiner: Block, arguments: Sequence[Value]) -> list[Value]:
        """Inline an elementwise region on whole tiles: its ops are the same at any shape."""
        shape = arguments[0].shape
        values = dict(zip(combiner.arguments, arguments, strict=True))

        def spread(value: Value) -> Value:
            return self.splat(values.get(value, value), shape)

        for op in combiner.ops:
            if op.kind is ops.constant:
                self.clone(op, values)
            elif op.kind.elementwise:
                values[op.result] = self(op.kind, *map(spread, op.operands), **op.attributes)
            else:
                values[op.result] = spread(op.operands[0])
        return [spread(result) for result in combiner.results]

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        """Open a `for` with no carries, and yield its counter."""
        with self.region([INDEX]) as body:
            yield body.arguments[0]
        self.emit(ops.for_, start, stop, step=step, regions=[body])

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if (known := constant_of(condition)) is not None and known:
            yield
            return
        with self.region() as body:
            yield
        if known is None:
            self.emit(ops.case, condition, regions=[Block(), body])

    def switch(self, choice: Value, *arms: Callable[[], Iterable[Value] | None]) -> Sequence[Value]:
        """Emit a `case`. Each function builds an arm and returns its results. False picks arm 0."""
        regions = []
        for arm in arms:
            with self.region() as region:
                region.results = [*(arm() or ())]
            regions.append(region)
        return self.emit(ops.case, choice, regions=regions)

    def constant(self, value: Any, dtype: DType = I64, shape: Shape = ()) -> Value:
        # Most constants are small integers. Floats are not remembered, since 0.0 equals -0.0.
        literal = (
            _integer(value, dtype) if type(value) is int else Literal(np.asarray(value, dtype))
        )
        (number,) = self._emit(ops.constant, (), {"value": literal})
        return self.broadcast(number, shape, ()) if shape else number

    def like(self, value: Any, model: Value) -> Value:
        return self.constant(value, model.dtype, model.shape)

    def splat(self, value: Value, shape: Shape) -> Value:
        """Broadcast a 0-d tile to a shape. Other tiles are left as they are."""
        return value if value.shape or not shape else self.broadcast(value, shape, ())

    def broadcast(self, value: Value, shape: Shape, axes: Iterable[int]) -> Value:
        axes = tuple(axes)
        if (value.shape, axes) == (shape, tuple(range(len(shape)))):
            return value
        return self(ops.broadcast, value, shape=shape, axes=axes)

    def convert(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self(ops.convert, value, dtype=dtype)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self(ops.bitcast, value, dtype=dtype)

    def ordered_bits(self, x: Value) -> Value:
        """Integers that order as the floats do, with -NaN first and -0.0 before 0.0."""
        bits = self.bitcast(x, signed(x.dtype))
        flipped = self(ops.xor, bits, self.like(np.iinfo(bits.dtype).max, bits))
        return self(ops.select, self(ops.less, bits, self.like(0, bits)), flipped, bits)

    def reshape(self, value: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return value if value.shape == shape else self(ops.reshape, value, shape=shape)

    def transpose(self, value: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        moved = [axis for axis in order if value.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(value, (value.shape[axis] for axis in order))
        return self(ops.transpose, value, order=order)

    def slice(self, value: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        if (start, stop, step) == (0, value.shape[axis], 1):
            return value
        rank = len(value.shape)
        starts, steps = replaced((0,) * rank, axis, start), replaced((1,) * rank, axis, step)
        stops = replaced(value.shape, axis, stop)
        return self(ops.slice_, value, starts=starts, stops=stops, steps=steps)

    def pad(self, value: Value, axis: int, low: int, high: int, fill: Value | None = None) -> Value:
        """Pad one axis with `fill`, or with zeros. A negative amount removes elements."""
        if low <= 0 and high <= 0:
            return self.slice(value, axis, -low, value.shape[axis] + high)
        none = (0,) * len(value.shape)
        lows, highs = replaced(none, axis, low), replaced(none, axis, high)
        fill = fill or self.constant(0, value.dtype)
        return self(ops.pad, value, fill, lows=lows, highs=highs, gaps=none)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self(ops.concatenate, *parts, axis=axis)


def _formula(region: Block) -> Hashable:
    """A key that equal elementwise regions share, whether their constants lie inside or outside."""
    own = [op for op in region.ops if op.kind is not ops.constant]
    numbers = {x: k for k, x in enumerate((*region.arguments, *(op.result for op in own)))}

    def name(x: Value) -> Hashable:
        return x.op["value"] if x.op and x.op.kind is ops.constant else numbers.get(x, x)

    steps = tuple((op.kind, *map(name, op.operands), *op.attributes.items()) for op in own)
    return steps, tuple(map(name, region.results)), *(x.type for x in region.arguments)


@remembered
def _integer(value: int, dtype: DType) -> Literal:
    return Literal(np.asarray(value, dtype))


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """The items, with the one at `axis` replaced by any number of others."""
    return (*items[:axis], *new, *items[axis + 1 :])


def constant_of(value: Value) -> NDArray | None:
    """The one element that a tile is known to hold everywhere."""
    while value.op and value.op.kind is ops.broadcast:
        value = value.op.operands[0]
    if not value.op or value.op.kind is not ops.constant:
        return None
    array: NDArray = value.op.attributes["value"].array
    return array.reshape(()) if array.size == 1 else None


def is_elementwise(region: Block) -> bool:
    """Whether `Builder.apply` can take this region."""
    return all(
        (op.kind.elementwise or op.kind in (ops.constant, ops.reshape, ops.broadcast))
        and not op.result.shape
        for op in region.ops
    )
