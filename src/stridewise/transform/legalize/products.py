"""Dots and convolutions as products of matrices, where a CPU makes those in register tiles.

1. `product_sizes` sees either op as a batch of products, and `is_tiled` says whether tiles suit it.
2. A dense convolution becomes a dot of its taps and all its windows, which are only a view. A
   transposed one is first split into phases, which skip the zeros between its elements.
3. A complex dot becomes four real ones.
4. A short dot whose result is transposed takes its operands in the other order.

`stages/contractions.py` takes the dots from there, once they are sums of products.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stridewise.index import Shape
from stridewise.ir import (
    COMPLEX,
    F32,
    F64,
    Builder,
    Op,
    Rules,
    Value,
    constant_of,
    ops,
    part_type,
    replaced,
)
from stridewise.limits import LARGE, LARGEST_UNROLLED, MOST_CASES, SHORT_ROW
from stridewise.transform.building import places, stack, take
from stridewise.transform.decompose import accumulator
from stridewise.transform.legalize.convolutions import is_one_stencil

PRODUCTS = Rules()
SHORT_DOTS = Rules()


class ProductSizes(NamedTuple):
    """A batch of products of a `rows` x `depth` matrix and a `depth` x `columns` one."""

    batch: int
    rows: int
    depth: int
    columns: int


def product_sizes(op: Op) -> ProductSizes:
    left, right = op.operands
    if op.kind is ops.convolution:
        groups, inputs, outputs, *window = right.shape
        rows = op.result.tile.size // (groups * outputs)
        return ProductSizes(groups, rows, inputs * math.prod(window), outputs)
    batch, depth = (math.prod(left.shape[k] for k in op[x][0]) for x in ("batch", "contracted"))
    rows, columns = (x.tile.size // max(1, batch * depth) for x in (left, right))
    return ProductSizes(batch, rows, depth, columns)


def is_tiled(op: Op) -> bool:
    """Whether an op is a product of floats that uses each element enough to fill register tiles.

    A thinner one is a plain sum of products, and a convolution of fewer channels is a stencil.
    """
    if op.kind not in (ops.dot, ops.convolution):
        return False
    (_, rows, depth, columns), dtype = product_sizes(op), accumulator(op.result.dtype)
    if op.kind is ops.dot:
        shortest = LARGEST_UNROLLED if dtype in COMPLEX else SHORT_ROW
        return dtype in (F32, F64, *COMPLEX) and min(rows, columns) > SHORT_ROW and depth > shortest
    # A stencil that is too long to write out keeps its sums in memory, so even thin tiles beat it.
    least = SHORT_ROW if is_one_stencil(op) or depth == op.operands[1].shape[1] else 1
    return dtype in (F32, F64) and min(rows, columns) > least and depth > LARGEST_UNROLLED


@PRODUCTS.on(ops.convolution)
def split_phases(b: Builder, op: Op) -> Value | None:
    """A transposed convolution is a plain one for each phase of its result, interleaved.

    With a zero after each element, the taps `a b c` make even places with `a c` and odd ones with
    `b`. As in XLA, those zeros are never multiplied, so an infinite tap makes no NaN of them. The
    zeros that pad the ends still are.
    """
    if not (periods := phase_periods(op)):
        return None
    (padded, taps), shape = op.operands, op.result.shape
    assert padded.op
    (x, zero), edges = padded.op.operands, padded.op.attributes
    # All phases read one copy of the operand, padded at its ends alone.
    counts = [-(-n // period) for n, period in zip(shape, periods, strict=True)]
    lows, highs, gaps = ([*edges[name]] for name in ("lows", "highs", "gaps"))
    split = [axis for axis, period in enumerate(periods) if period > 1]
    for k in split:
        lows[k], gaps[k] = lows[k] // periods[k], 0
        highs[k] = counts[k] + -(-taps.shape[k] // periods[k]) - lows[k] - x.shape[k]
    x = b(ops.pad, x, zero, lows=tuple(lows), highs=tuple(highs), gaps=tuple(gaps))
    x = b(ops.optimization_barrier, b.convert(x, accumulator(op.result.dtype)), whole=True)

    def interleaved(x: Value, taps: Value, axes: Sequence[int]) -> Value:
        if not axes:
            return b(ops.convolution, x, b.convert(taps, x.dtype), **op.attributes)
        (k, *rest), phases = axes, dict[int, Value]()
        # The padded copy lacks `skipped` of the leading zeros. The phase whose first tap to meet an
        # element is `first` takes each `period`th tap from there on.
        period, skipped = periods[k], edges["lows"][k] % periods[k]
        for first in range(min(period, taps.shape[k])):
            part, start = b.slice(taps, k, first, taps.shape[k], period), int(first > skipped)
            window = b.slice(x, k, start, start + counts[k] + part.shape[k] - 1)
            phases[(skipped - first) % period] = interleaved(window, part, rest)
        zeros = b.like(0, phases[skipped])
        whole = stack(b, [phases.get(phase, zeros) for phase in range(period)], k + 1)
        return b.slice(
            b.reshape(whole, replaced(zeros.shape, k, counts[k] * period)), k, 0, shape[k]
        )

    return interleaved(x, taps, split)


def phase_periods(op: Op) -> Shape:
    """Along each axis, the phases into which a dense convolution is split, if it is."""
    maker = op.operands[0].op
    if op.kind is not ops.convolution or not (maker and maker.kind is ops.pad and is_tiled(op)):
        return ()
    axes = zip(maker["gaps"][3:], op["steps"], op["dilations"], strict=True)
    periods = 1, 1, 1, *(gap + 1 if step == dilation == 1 else 1 for gap, step, dilation in axes)
    is_zero = constant_of(maker.operands[1]) == 0
    return periods if is_zero and 1 < math.prod(periods) <= MOST_CASES else ()


@PRODUCTS.on(ops.convolution)
def sum_windows(b: Builder, op: Op) -> Value | None:
    """A dense convolution is a dot of the taps and the windows."""
    if not is_tiled(op):
        return None
    x, taps = (b.convert(operand, accumulator(op.result.dtype)) for operand in op.operands)
    # The barrier makes staging pad the operand once, and not each of its windows.
    x, sizes = b(ops.optimization_barrier, x, whole=True), taps.shape[3:]
    for k, shape in enumerate(zip(op.result.shape[3:], sizes, strict=True)):
        start, offset = (places(b, shape, axis) for axis in (0, 1))
        x = take(b, x, 3 + 2 * k, (start * op["steps"][k] + offset * op["dilations"][k]).value)
    summed = (1, *range(3, len(taps.shape))), (2, *range(4, len(x.shape), 2))
    total = b(ops.dot, taps, x, dtype=x.dtype, batch=((0,), (1,)), contracted=summed)
    total = b.transpose(total, (2, 0, 1, *range(3, len(total.shape))))
    return b.convert(total, op.result.dtype)


@PRODUCTS.on(ops.dot)
def split_complex_dot(b: Builder, op: Op) -> Value | None:
    """A product of complex matrices is four real ones. A thin or tiny one keeps its two sums."""
    if (dtype := op.result.dtype) not in COMPLEX or not is_tiled(op):
        return None
    left, right = ([b(k, b.convert(x, dtype)) for k in (ops.real, ops.imag)] for x in op.operands)
    attributes = op.attributes | {"dtype": part_type(dtype)}
    rr, ri, ir, ii = (b(ops.dot, x, y, **attributes) for x in left for y in right)
    return b(ops.complex_, b(ops.subtract, rr, ii), b(ops.add, ri, ir))


@SHORT_DOTS.on(ops.transpose)
def swap_operands(b: Builder, op: Op) -> Value | None:
    """(x @ y).T = y.T @ x.T, if the sum is written out and y is far smaller than the result.

    Everything that is computed from such a dot keeps the order of its axes. `vmap` over a batch of
    small matrices would otherwise leave that batch last, where the program wants it first.
    """
    dot = op.operands[0].op
    if not dot or dot.kind is not ops.dot or product_sizes(dot).depth > SHORT_ROW:
        return None
    (x, y), batch, rank = dot.operands, len(dot["batch"][0]), len(op.result.shape)
    middle = len(x.shape) - len(dot["contracted"][0])
    is_swap = op["order"] == (*range(batch), *range(middle, rank), *range(batch, middle))
    if not is_swap or dot.result.dtype in COMPLEX or y.tile.size * LARGE > op.result.tile.size:
        return None
    swapped = {name: dot[name][::-1] for name in ("batch", "contracted")}
    return b(ops.dot, y, x, **dot.attributes | swapped)
