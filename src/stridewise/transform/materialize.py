"""Materialization: index expressions as ordinary integer ops.

1. Each variable and lookup is a value that the caller supplies.
2. Each other atom becomes a few ops, chosen by the range of its operands. Each is emitted once.
3. A sum adds its 0-d terms first, so that they stay scalar.

So `4*(i // 8) + 1` becomes `(i >> 3) * 4 + 1`, with the same `add` that sums two arrays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from stridewise import index as ix
from stridewise.analysis.transfer import wrap
from stridewise.index import Atom, Expr
from stridewise.ir import BOOL, I32, I64, Builder, DType, OpKind, Value, limits, ops, unsigned


class TooWideError(ArithmeticError):
    """An expression must be compared or divided, and does not fit in 64 bits."""


class Materializer:
    """Emits expressions, given a signed integer tile for each variable and lookup.

    Leaves may differ in shape, being 0-d or of one other shape. What depends only on 0-d leaves
    is computed once, in i64; the rest, or with `narrow` all of it, in i32 where its range allows.
    """

    def __init__(
        self,
        builder: Builder,
        leaf: Callable[[Atom], Value],
        *,
        narrow: bool = False,
        tabulated: Callable[[Atom], Expr | None] = lambda _: None,
    ) -> None:
        """`tabulated` may give a lookup that stands for a select."""
        self._tabulated = tabulated
        self._builder, self._leaf, self._narrow = builder, leaf, narrow

    def address(self, x: Expr) -> Value:
        """Like `integer`, for a sum that fits in 64 bits wherever it is used."""
        return self._builder.remember((self, "integer", x), lambda: self._sum(x))

    def integer(self, x: Expr) -> Value:
        if not x.within(*limits(I64)):
            raise TooWideError(x)
        return self.address(x)

    def condition(self, x: Expr) -> Value:
        return self._builder.remember((self, "condition", x), lambda: self._condition(x))

    def _apply(self, kind: OpKind, dtype: DType, *operands: Value | int) -> Value:
        b, (lo, hi) = self._builder, limits(dtype)
        shape = max(x.shape for x in operands if isinstance(x, Value))
        values = (
            b.constant((x - lo) % (hi - lo + 1) + lo, dtype)
            if isinstance(x, int)
            else b.convert(x, dtype)
            for x in operands
        )
        return b(kind, *(b.splat(value, shape) for value in values))

    def _sum(self, x: Expr) -> Value:
        """Emit a sum of atoms. Intermediate results may wrap, as only the total has to fit."""
        if x.is_constant:
            return self._builder.constant(wrap(x, I64).constant)
        remember = self._builder.remember
        terms = [(remember((self, a), functools.partial(self._atom, a)), s) for a, s in x.terms]
        terms.sort(key=lambda term: (term[0].shape, term[1] < 0))
        result = None
        for value, scale in terms:
            dtype = self._width([value], x)
            if abs(scale) != 1:
                value, scale = self._apply(ops.multiply, dtype, value, scale), 1
            if result is None:
                result = value if scale > 0 else self._apply(ops.negate, dtype, value)
            else:
                result = self._apply(ops.add if scale > 0 else ops.subtract, dtype, result, value)
        assert result is not None
        dtype = self._width([result], x)
        return (
            self._apply(ops.add, dtype, result, x.constant)
            if x.constant
            else self._builder.convert(result, dtype)
        )

    def _atom(self, atom: Atom) -> Value:
        b = self._builder
        match atom:
            case ix.Condition():
                mask = self.condition(atom.expr)
                return b.convert(mask, I32 if mask.shape else I64)
            case ix.Product(factors):
                return self._apply(ops.multiply, I64, *map(self.integer, factors))
            case ix.Min(arms) | ix.Max(arms):
                values = [self.integer(arm) for arm in arms]
                kind = ops.minimum if isinstance(atom, ix.Min) else ops.maximum
                return self._apply(kind, self._width(values, *arms), *values)
            case ix.Select() if lookup := self._tabulated(atom):
                return self.integer(lookup)
            case ix.Select((condition, *both)):
                values = [self.condition(condition), *map(self.integer, both)]
                dtype, shape = self._width(values, *both), max(value.shape for value in values)
                values[1:] = [b.convert(value, dtype) for value in values[1:]]
                return b(ops.select, *(b.splat(value, shape) for value in values))
            case ix.Mod(x, divisor):
                return self._mod(x, divisor)
            case ix.FloorDiv(x, divisor):
                if x.lo < 0 and divisor.bit_count() > 1:
                    x -= ix.mod(x, divisor)
                return self._divided(ops.divide, x, divisor)
        return self._leaf(atom)

    def _mod(self, x: Expr, divisor: int) -> Value:
        if x.hi // divisor - x.lo // divisor == 1:
            x -= x.hi // divisor * divisor
            return self._lifted(self.integer(x), divisor)
        if not x.within(*limits(I64)):
            parts = [
                (self._divided(ops.remainder, a.expr, divisor), s % divisor) for a, s in x.terms
            ]
            if sum(scale + 1 for _, scale in parts) * divisor > limits(I64)[1]:
                raise TooWideError(x)
            value = self._builder.constant(x.constant % divisor)
            for part, scale in parts:
                value = self._apply(
                    ops.add, I64, value, self._apply(ops.multiply, I64, part, scale)
                )
            return self._lifted(self._apply(ops.remainder, I64, value, divisor), divisor)
        rest = self._divided(ops.remainder, x, divisor)
        return rest if x.lo >= 0 or divisor.bit_count() == 1 else self._lifted(rest, divisor)

    def _lifted(self, value: Value, divisor: int) -> Value:
        """A value above -divisor, made non-negative by adding the divisor."""
        dtype = value.dtype if divisor <= limits(I32)[1] else I64
        negative, lifted = (
            self._apply(ops.less, dtype, value, 0),
            self._apply(ops.add, dtype, value, divisor),
        )
        return self._builder(ops.select, negative, lifted, self._builder.convert(value, dtype))

    def _divided(self, kind: OpKind, x: Expr, divisor: int) -> Value:
        """Divide, rounding down for a power of two and otherwise towards zero."""
        value = self.integer(x)
        dtype = self._width([value], x, ix.const(divisor))
        if divisor > limits(I64)[1]:
            raise TooWideError(x)
        if divisor.bit_count() == 1:
            if kind is ops.divide:
                return self._apply(
                    ops.shift_right_arithmetic, dtype, value, divisor.bit_length() - 1
                )
            return self._apply(ops.and_, dtype, value, divisor - 1)
        return self._builder.convert(
            self._apply(kind, dtype if x.lo < 0 else unsigned(dtype), value, divisor), dtype
        )

    def _condition(self, x: Expr) -> Value:
        if x.is_constant:
            return self._builder.constant(x.constant, BOOL)
        ((atom, sign),) = x.terms
        if isinstance(atom, ix.NonNegative):
            (y,) = atom.operands
            value, bound = self.integer(y - y.constant), -y.constant
            dtype = self._width([value], y - y.constant)
            if sign > 0:
                return self._apply(ops.less_equal, dtype, bound, value)
            return self._apply(ops.less, dtype, value, bound)
        if sign < 0:
            return self._builder(ops.not_, self.condition(atom.expr))
        result, *others = sorted(map(self.condition, atom.operands), key=lambda mask: mask.shape)
        for other in others:
            result = self._apply(ops.and_, BOOL, result, other)
        return result

    def _width(self, values: Sequence[Value], *exprs: Expr) -> DType:
        wanted = self._narrow or any(value.shape for value in values)
        return I32 if wanted and all(x.within(*limits(I32)) for x in exprs) else I64
