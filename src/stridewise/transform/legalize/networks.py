"""Sorting networks, by Batcher's merge exchange: which pairs are compared depends on no data.

Three elements are sorted by ordering the pairs (0, 2), (0, 1) and (1, 2). A short sort is unrolled.
A longer one is a loop over rounds of disjoint pairs, with either the batch or the elements of one
sort in the vector lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.index.powers import floor_power_of_two
from stridewise.ir import I32, Builder, Value, ops, replaced
from stridewise.ir.formula import Formula
from stridewise.limits import LANES, LONGEST_UNROLLED, SORTED_CHUNK
from stridewise.transform.building import (
    element,
    move_axis,
    places,
    repeat,
    spread,
    stack,
    take,
    unstack,
    window,
)


def rounds(count: int) -> Iterator[tuple[int, int, int]]:
    """Each (bit, half, distance) orders k and k + distance, for all k with k & bit == half."""
    top = bit = floor_power_of_two(max(count - 1, 1))
    while bit:
        span, half, distance = top, 0, bit
        while distance:
            yield bit, half, distance
            span, half, distance = span // 2, bit, span - bit
        bit //= 2


def exchanges(count: int) -> Iterator[tuple[int, int]]:
    for bit, half, distance in rounds(count):
        yield from ((k, k + distance) for k in range(count - distance) if k & bit == half)


def precedes(firsts: Sequence[Formula], seconds: Sequence[Formula]) -> Formula:
    """Whether the first keys come before the second ones, in lexicographic order."""
    *others, (x, y) = zip(firsts, seconds, strict=True)
    result = x < y
    for x, y in reversed(others):
        result = (x < y) | x.equals(y) & result
    return result


def sort_keys(b: Builder, keys: Sequence[Formula], axis: int) -> Formula:
    """The last of the keys, once the elements are in the order of all of them."""
    shape = keys[0].value.shape
    if shape[axis] * len(keys) <= LONGEST_UNROLLED:
        return _unrolled(b, keys, axis)
    is_batch = math.prod(shape) >= 2 * LANES * shape[axis]
    return Formula(b, (_across_lanes if is_batch else _along_lanes)(b, keys, axis))


def _unrolled(b: Builder, keys: Sequence[Formula], axis: int) -> Formula:
    lines = zip(*(unstack(b, key.value, axis) for key in keys), strict=True)
    elements = [[Formula(b, x) for x in line] for line in lines]
    for i, j in exchanges(len(elements)):
        pairs = list(zip(elements[i], elements[j], strict=True))
        if len(keys) == 1:
            ((x, y),) = pairs
            elements[i], elements[j] = [x.apply(ops.minimum, x, y)], [x.apply(ops.maximum, x, y)]
        else:
            swaps = precedes(elements[j], elements[i])
            elements[i] = [x.where(swaps, y) for x, y in pairs]
            elements[j] = [y.where(swaps, x) for x, y in pairs]
    return Formula(b, stack(b, [line[-1].value for line in elements], axis))


def _across_lanes(b: Builder, keys: Sequence[Formula], axis: int) -> Value:
    """Sort with one row of the batch in each lane, exchanging whole vectors, chunk by chunk."""
    count, batch = keys[0].value.shape[axis], replaced(keys[0].value.shape, axis)
    size = math.prod(batch)
    chunks = -(-size // max(2 * LANES, SORTED_CHUNK // count))
    width = -(-size // (16 * chunks)) * 16
    chunks = -(-size // width)

    def chunked(key: Formula) -> Value:
        rows = b.reshape(move_axis(b, key.value, axis, 0), (count, size))
        rows = b.pad(rows, 1, 0, chunks * width - size)
        return move_axis(b, b.reshape(rows, (count, chunks, width)), 1, 0)

    def partners(tile: Value, step: _Round) -> Value:
        place = places(b, (count,), 0)
        place = place.where(step.is_low, place + step.distance).where(
            step.is_high, place - step.distance
        )
        return take(b, tile, 1, place.value)

    rows = move_axis(b, _looped(b, [*map(chunked, keys)], partners), 0, 1)
    rows = b.slice(b.reshape(rows, (count, chunks * width)), 1, 0, size)
    return move_axis(b, b.reshape(rows, (count, *batch)), 0, axis)


def _along_lanes(b: Builder, keys: Sequence[Formula], axis: int) -> Value:
    """Sort with a row's elements in the lanes. Partners are read by shifting the row both ways."""
    count, batch = keys[0].value.shape[axis], replaced(keys[0].value.shape, axis)
    shape = (math.prod(batch), count)

    def partners(tile: Value, step: _Round) -> Value:
        found, padded = Formula(b, tile), b.pad(tile, 1, count, count)
        distance = Formula(b, element(b, step.distance.value, 0, 0))
        for takes, start in (step.is_low, count + distance), (step.is_high, count - distance):
            mask, shifted = (
                spread(b, takes.value, shape, 0),
                window(b, padded, 1, start.value, count),
            )
            found = found.where(Formula(b, mask), Formula(b, shifted))
        return found.value

    rows = [b.reshape(move_axis(b, key.value, axis, len(batch)), shape) for key in keys]
    return move_axis(b, b.reshape(_looped(b, rows, partners), (*batch, count)), len(batch), axis)


class _Round(NamedTuple):
    """For each place: whether it is the lower or the higher of a pair. It may be neither."""

    is_low: Formula
    is_high: Formula
    distance: Formula


def _looped(b: Builder, keys: Sequence[Value], partners: Callable[[Value, _Round], Value]) -> Value:
    """Sort along axis 1, a round at each trip. A place that is in no pair is its own partner."""
    shape, count = keys[0].shape, keys[0].shape[1]
    table, place = b.constant(np.array([*rounds(count)]), I32), places(b, (count,), 0)

    def trip(number: Value, *carries: Value) -> list[Value]:
        row = unstack(b, element(b, table, 0, number), 0)
        bit, half, distance = (Formula(b, b.splat(x, (count,))) for x in row)
        is_low = (place & bit).equals(half) & (place + distance < count)
        is_high = (place - distance & bit).equals(half) & (place >= distance)
        own = [Formula(b, x) for x in carries]
        others = [Formula(b, partners(x, _Round(is_low, is_high, distance))) for x in carries]
        swaps = precedes(others, own).equals(Formula(b, b.broadcast(is_low.value, shape, [1])))
        return [x.where(swaps, y).value for x, y in zip(own, others, strict=True)]

    return repeat(b, table.shape[0], keys, trip)[-1]
