"""A sum of masked values that are all alike outside the mask needs to visit only the inside.

    sum(where(m, a, 0) * x[where(m, i, 0)])  =  sum(where(m, a * x[i], 0)) + count(~m) * (0 * x[0])

1. Find a select under the sum whose mask is a formula of positions and run-time scalars.
2. Check that, outside the mask, every element is computed from the same scalars.
3. Sum the inside, and add that one outside element as often as it occurs. It may be an infinity.

Staging then bounds both the sum and the count. This takes the liberty of reordering a sum.
It copies the ops under the sum, and so has to follow `contract`; see `analysis/rounding.py`.
"""

from __future__ import annotations

from collections.abc import Iterator

from stridewise import index as ix
from stridewise.analysis.combiners import commutative_kind, reduced_by
from stridewise.analysis.recovery import Recovery
from stridewise.analysis.regions import area_of, is_small_part, recipe_of, typical_size
from stridewise.ir import I64, Block, Builder, Op, Rules, Value, constant_of, limits, ops
from stridewise.limits import DEEPEST_RECURSION
from stridewise.transform.decompose import accumulator

MASKED_SUMS = Rules()


def _followed(value: Value) -> range:
    """Which operands of its op give a value its elements, one for one and in the same order."""
    op = value.op
    if not op or op.kind.elementwise:
        return range(len(op.operands) if op else 0)
    keeps_order = (
        op.kind is ops.reshape
        or (op.kind is ops.broadcast and [*op["axes"]] == sorted(op["axes"]))
        or (op.kind is ops.gather and not op["batch_axes"] and set(op["sizes"]) == {1})
    )
    if keeps_order and op.operands[-1].tile.size == value.tile.size:
        return range(len(op.operands) - 1, len(op.operands))
    return range(0)


def _moving_masks(value: Value) -> Iterator[Value]:
    """The masks of the selects under a value that depend on position and on run-time scalars."""
    level, seen = [value], {value}
    for _ in range(DEEPEST_RECURSION):
        for mask in (x.op.operands[0] for x in level if x.op and x.op.kind is ops.select):
            recipe = recipe_of(mask) if mask.shape == value.shape else None
            if recipe and recipe.scalars and any(op.kind is ops.iota for op in recipe.steps):
                yield mask
        operands = dict.fromkeys(x.op.operands[k] for x in level if x.op for k in _followed(x))
        seen.update(level := [x for x in operands if x not in seen])


def _covers_little(mask: Value) -> bool:
    """Whether a mask typically covers so little that two passes within it beat one over all.

    This is only an estimate, so it may suppose that the scalars are no larger than the mask.
    """
    recipe, size = recipe_of(mask), mask.tile.size
    assert recipe
    ends = {x: limits(x.dtype) for x in recipe.scalars}
    ranges = {x: range(max(lo, -size), min(hi, size) + 1) for x, (lo, hi) in ends.items()}
    holds = Recovery(Block(ops=recipe.steps), exact_bits=0, ranges=ranges).expr(mask)
    return is_small_part(2 * typical_size(area_of(holds), ix.whole(mask.shape)), size)


def _is_splat(value: Value) -> bool:
    op = value.op
    return not value.shape or bool(op and op.kind is ops.broadcast and not op.operands[0].shape)


class _Sides:
    """A value as it is where a mask holds, and as it is elsewhere."""

    def __init__(self, b: Builder, mask: Value) -> None:
        self.b, self.mask = b, mask
        self._known: dict[tuple[Value, bool], Value] = {}
        self._alike: dict[Value, bool] = {}

    def is_choice(self, value: Value) -> bool:
        op = value.op
        return bool(op and op.kind is ops.select and op.operands[0] is self.mask)

    def is_alike_outside(self, value: Value, depth: int = DEEPEST_RECURSION) -> bool:
        if value not in self._alike:
            op = value.op
            if op and self.is_choice(value):
                self._alike[value] = _is_splat(op.operands[2])
            else:
                operands = [op.operands[k] for k in _followed(value)] if op and depth else []
                are_alike = (self.is_alike_outside(x, depth - 1) for x in operands)
                self._alike[value] = _is_splat(value) or (bool(operands) and all(are_alike))
        return self._alike[value]

    def side(self, value: Value, *, inside: bool) -> Value:
        if (op := value.op) is None or _is_splat(value):
            return value
        if self.is_choice(value):
            return op.operands[1 if inside else 2]
        if (value, inside) not in self._known:
            operands = [*op.operands]
            for k in _followed(value):
                operands[k] = self.side(operands[k], inside=inside)
            self._known[value, inside] = self.b(op.kind, *operands, **op.attributes)
        return self._known[value, inside]


@MASKED_SUMS.on(ops.reduce)
def mask_the_whole(b: Builder, op: Op) -> Value | None:
    if commutative_kind(op.regions[0]) is not ops.add:
        return None
    (elements, initial), axes = op.operands, op["axes"]
    if not (axes and elements.tile.size and (mask := next(_moving_masks(elements), None))):
        return None
    sides = _Sides(b, mask)
    if sides.is_choice(elements) or not sides.is_alike_outside(elements):
        return None
    # A masked list is usually a short row that was padded. A matrix may well be mostly inside.
    if len(mask.shape) > 1 and not _covers_little(mask):
        return None
    # Half precision cannot hold the count, and each part may overflow where their sum does not.
    dtype = accumulator(elements.dtype)
    own = b.convert(sides.side(elements, inside=True), dtype)
    inside = b(ops.select, mask, own, b.like(0, own))
    total = reduced_by(b, ops.add, inside, b.convert(initial, dtype), axes)
    outside = sides.side(elements, inside=False)
    if constant_of(outside) == 0:
        return b.convert(total, elements.dtype)
    first = b.slice(b.reshape(outside, [outside.tile.size]), 0, 0, 1)
    other = b.splat(b.convert(b.reshape(first, ()), dtype), total.shape)
    ones = b(ops.select, mask, *(b.constant(n, I64, mask.shape) for n in (1, 0)))
    count = reduced_by(b, ops.add, ones, b.constant(0), axes)
    rest = b(ops.subtract, b.like(mask.tile.size // total.tile.size, count), count)
    with_rest = b(ops.add, total, b(ops.multiply, b.convert(rest, dtype), other))
    has_rest = b(ops.less, b.like(0, rest), rest)
    return b.convert(b(ops.select, has_rest, with_rest, total), elements.dtype)
