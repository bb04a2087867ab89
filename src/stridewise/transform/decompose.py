"""Dots and windows as reads, arithmetic and `reduce`, which is all that loops are made of.

- A dot spreads both operands over all its axes, multiplies them and sums the contracted axes.
- A window is reduced along one axis at a time, so one of 3 x 3 takes four ops and not eight.
- A window over all earlier elements, as in `cumsum`, is a scan in blocks, which takes linear time.
- A few elements under a user's own function are folded one by one, exactly as XLA does it.

For example `a @ b` becomes `(a[:, None, :] * b.T[None, :, :]).sum(2)`, whose product is inlined and
never stored. Each of these reorders a sum of floats, for which XLA fixes no order either.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from stridewise.analysis.combiners import combiner_for, commutative_kind, identity, reduced_by
from stridewise.analysis.commutativity import commutes, commuting_argmax
from stridewise.ir import (
    BF16,
    BOOL,
    F16,
    F32,
    I64,
    PREDICATE,
    Block,
    Builder,
    DType,
    Op,
    OpKind,
    Rules,
    Value,
    constant_of,
    ops,
    replaced,
)
from stridewise.limits import LONGEST_UNROLLED, MOST_CASES, SHORT_ROW
from stridewise.transform.building import take

DECOMPOSE = Rules()

_WINDOW = "sizes", "steps", "dilations", "lows", "highs", "gaps"
SCAN_RADIX = MOST_CASES // 2  # Each element of a scan takes this many taps of its block.


def accumulator(dtype: DType) -> DType:
    return F32 if dtype in (F16, BF16) else dtype


@DECOMPOSE.on(ops.dot)
def sum_products(b: Builder, op: Op) -> Value:
    """A dot is the sum of the product of its operands, each spread over the other's axes."""
    left, right = op.operands
    pairs, dtype = (op["batch"], op["contracted"]), accumulator(op.result.dtype)
    domain = ops.dot_domain(left.shape, right.shape, *pairs)
    places = ops.dot_axes((len(left.shape), len(right.shape)), *pairs)
    factors = [
        b.broadcast(b.convert(x, dtype), domain, axes)
        for x, axes in zip(op.operands, places, strict=True)
    ]
    times, plus = (ops.and_, ops.or_) if dtype == BOOL else (ops.multiply, ops.add)
    summed = tuple(range(len(op.result.shape), len(domain)))
    if len(summed) == 1 and domain[-1] <= SHORT_ROW:
        total = b.constant(0, dtype, op.result.shape)
        for k in range(domain[-1]):
            taps = (b.reshape(b.slice(x, summed[0], k, k + 1), total.shape) for x in factors)
            total = b(plus, total, b(times, *taps))
    else:
        total = reduced_by(b, plus, b(times, *factors), b.constant(0, dtype), summed)
    return b.convert(total, op.result.dtype)


@DECOMPOSE.on(ops.reduce, ops.reduce_window)
def accumulate_wide(b: Builder, op: Op) -> Value | None:
    """Sums and products of 16-bit floats are taken in f32, and rounded once."""
    kind, dtype = commutative_kind(op.regions[0]), op.results[0].dtype
    if kind not in (ops.add, ops.multiply) or accumulator(dtype) == dtype:
        return None
    tile, initial = (b.convert(operand, F32) for operand in op.operands)
    wide = combiner_for(b, kind, F32)
    return b.convert(b(op.kind, tile, initial, regions=[wide], **op.attributes), dtype)


@DECOMPOSE.on(ops.reduce)
def fold_few(b: Builder, op: Op) -> Sequence[Value] | None:
    """A short reduction by a user's own function starts from its initial value.

    Its function may then be a step such as `a + b * b`, which is not associative.
    """
    (combiner,), count, shape = op.regions, len(op.results), op.results[0].shape
    extents = [op.operands[0].shape[axis] for axis in sorted(op["axes"])]
    is_known = op.attributes.get("any_order") or commutative_kind(combiner)
    if is_known or math.prod(extents) > LONGEST_UNROLLED or commuting_argmax(combiner):
        return None
    totals = [b.splat(initial, shape) for initial in op.operands[count:]]
    for places in itertools.product(*map(range, extents)):
        taps = op.operands[:count]
        for axis, k in zip(sorted(op["axes"]), places, strict=True):
            taps = tuple(b.slice(tile, axis, k, k + 1) for tile in taps)
        totals = b.apply(combiner, [*totals, *(b.reshape(tap, shape) for tap in taps)])
    return totals


@DECOMPOSE.on(ops.reduce_window)
def fold_window(b: Builder, op: Op) -> Sequence[Value] | None:
    """A small window of a user's own function starts from its initial value, and skips padding."""
    (combiner,), count, shape = op.regions, len(op.results), op.results[0].shape
    most = SCAN_RADIX if _is_cumulative(op) else LONGEST_UNROLLED
    if commutative_kind(combiner) or math.prod(op["sizes"]) > most or not math.prod(shape):
        return None
    tiles, initials = _with_flags(b, op)
    edges = {name: op[name] for name in ("lows", "highs", "gaps")}
    padded = [b(ops.pad, *pair, **edges) for pair in zip(tiles, initials, strict=True)]
    totals = [b.splat(initial, shape) for initial in initials[:count]]
    for offsets in itertools.product(*map(range, op["sizes"])):
        taps = padded
        for axis, (k, step, n) in enumerate(zip(offsets, op["steps"], shape, strict=True)):
            start = k * op["dilations"][axis]
            taps = [b.slice(tile, axis, start, start + (n - 1) * step + 1, step) for tile in taps]
        *elements, is_data = taps
        longer = b.apply(combiner, [*totals, *elements])
        totals = [b(ops.select, is_data, *pair) for pair in zip(longer, totals, strict=True)]
    return totals


def _is_cumulative(window: Op) -> bool:
    """Whether a window takes all the earlier elements of one axis, or all the later ones."""
    long = [axis for axis, size in enumerate(window["sizes"]) if size > 1]
    return len(long) == 1 and _takes_all_before(window, long[0])


def _takes_all_before(window: Op, axis: int) -> bool:
    size, step, dilation, low, high, gap = (window[name][axis] for name in _WINDOW)
    extent = window.operands[0].shape[axis]
    return (size, step, dilation, gap) == (extent, 1, 1, 0) and {low, high} == {0, extent - 1}


def _with_flags(b: Builder, window: Op) -> tuple[list[Value], list[Value]]:
    """A window's tiles and initial values, each with a last one that tells data from padding."""
    tiles, initials = window.operands[: len(window.results)], window.operands[len(window.results) :]
    return [*tiles, b.constant(True, BOOL, tiles[0].shape)], [*initials, b.constant(False, BOOL)]


def _skipping_padding(b: Builder, combiner: Block) -> Block:
    """A combiner for values with such flags. Whatever is flagged as padding changes nothing."""
    with b.region(2 * [*(x.type for x in combiner.results), PREDICATE]) as region:
        half = len(region.arguments) // 2
        (*old, has_old), (*new, has_new) = region.arguments[:half], region.arguments[half:]
        both = b.inline(combiner, [*old, *new])
        region.results = [
            b(ops.select, has_old, b(ops.select, has_new, z, x), y)
            for x, y, z in zip(old, new, both, strict=True)
        ] + [b(ops.or_, has_old, has_new)]
    return region


@DECOMPOSE.on(ops.reduce_window)
def separate_window(b: Builder, op: Op) -> Sequence[Value]:
    """A window is reduced one axis at a time. One that covers all earlier elements is a scan."""
    (combiner,), count = op.regions, len(op.results)
    tiles, initials = op.operands[:count], op.operands[count:]
    if not op.results[0].tile.size:
        return [b.splat(initial, op.results[0].shape) for initial in initials]
    fills = [_padding(b, combiner, initial) for initial in initials]
    # XLA's long scans also pad with the initial value, which JAX chooses to be neutral.
    if not (commutative_kind(combiner) or _is_cumulative(op)):
        (flagged, fills), combiner = _with_flags(b, op), _skipping_padding(b, combiner)
        tiles, initials = tuple(flagged), (*initials, b.constant(True, BOOL))
    axes = [*enumerate(zip(*(op[name] for name in _WINDOW), strict=True))]
    # Row-major order is kept by reducing each row first, and then the rows' results.
    for axis, (size, step, dilation, low, high, gap) in axes if commutes(combiner) else axes[::-1]:
        if _takes_all_before(op, axis):
            flip = (lambda x, axis=axis: b(ops.reverse, x, axes=(axis,))) if high else (lambda x: x)
            window = _Window(b, _swapped(combiner) if high else combiner, fills)
            tiles = tuple(map(flip, window.scan([*map(flip, tiles)], axis)))
        else:
            none, length = (0,) * len(tiles[0].shape), op.results[0].shape[axis]
            edges = {"lows": low, "highs": high, "gaps": gap}
            amounts = {name: replaced(none, axis, amount) for name, amount in edges.items()}
            padded = [b(ops.pad, *pair, **amounts) for pair in zip(tiles, fills, strict=True)]
            window = _Window(b, combiner, fills)
            tiles = tuple(window.slide(padded, axis, size, step, dilation, length))
    starts = (b.splat(initial, tiles[0].shape) for initial in initials)
    return b.apply(combiner, [*starts, *tiles])[:count]


def _padding(b: Builder, combiner: Block, initial: Value) -> Value:
    """The value to pad with. As in XLA, a sum or a product counts its initial value only once."""
    if (kind := commutative_kind(combiner)) not in (ops.add, ops.multiply, ops.xor):
        return initial
    neutral = identity(kind, initial.dtype)
    return initial if constant_of(initial) == neutral else b.constant(neutral, initial.dtype)


def _swapped(combiner: Block) -> Block:
    """The combiner for elements that come in reverse, which takes the later one first."""
    count, arguments = len(combiner.results), combiner.arguments
    return Block([*arguments[count:], *arguments[:count]], combiner.ops, combiner.results)


class _Window:
    def __init__(self, b: Builder, combiner: Block, initials: Sequence[Value]) -> None:
        self.b, self.combiner, self.initials = b, combiner, initials

    def _line(self, kind: OpKind, positions: Value, amount: int) -> Value:
        return self.b(kind, positions, self.b.like(amount, positions))

    def slide(
        self, tiles: Sequence[Value], axis: int, size: int, step: int, dilation: int, count: int
    ) -> Sequence[Value]:
        b = self.b
        if size > MOST_CASES:
            starts, taps = (b(ops.iota, shape=(count, size), dtype=I64, axis=k) for k in (0, 1))
            positions = b(
                ops.add,
                self._line(ops.multiply, starts, step),
                self._line(ops.multiply, taps, dilation),
            )
            with b.region(argument.type for argument in self.combiner.arguments) as region:
                region.results = b.inline(self.combiner, region.arguments)
            windows = (take(b, tile, axis, positions) for tile in tiles)
            return b.emit(ops.reduce, *windows, *self.initials, axes=(axis + 1,), regions=[region])
        totals: list[Value] = []
        for start in range(0, size * dilation, dilation):
            tap = [
                b.slice(tile, axis, start, start + (count - 1) * step + 1, step) for tile in tiles
            ]
            totals = b.apply(self.combiner, [*totals, *tap]) if totals else tap
        return totals

    def scan(self, tiles: Sequence[Value], axis: int) -> Sequence[Value]:
        """Scan the totals of the blocks. Each element then adds its own block, up to itself."""
        b, shape = self.b, tiles[0].shape
        here = b(ops.iota, shape=(shape[axis],), dtype=I64, axis=0)
        block, place = (self._line(kind, here, SCAN_RADIX) for kind in (ops.divide, ops.remainder))

        def only(where: Value, values: Sequence[Value]) -> list[Value]:
            mask = b.broadcast(where, shape, [axis])
            return [
                b(ops.select, mask, x, b.splat(i, shape))
                for x, i in zip(values, self.initials, strict=True)
            ]

        totals: list[Value] = []
        if earlier_blocks := (shape[axis] - 1) // SCAN_RADIX:
            sums = self.scan(
                self.slide(tiles, axis, SCAN_RADIX, SCAN_RADIX, 1, earlier_blocks), axis
            )
            before = [take(b, tile, axis, self._line(ops.subtract, block, 1)) for tile in sums]
            totals = only(b(ops.less, b.like(0, block), block), before)
        for k in range(min(SCAN_RADIX, shape[axis])):
            positions = self._line(ops.add, self._line(ops.multiply, block, SCAN_RADIX), k)
            tap = only(
                b(ops.less_equal, b.like(k, place), place),
                [take(b, t, axis, positions) for t in tiles],
            )
            totals = b.apply(self.combiner, [*totals, *tap]) if totals else tap
        return totals
