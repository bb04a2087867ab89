"""Array operations that take several ops to build."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from stridewise.index import Shape
from stridewise.ir import BOOL, I32, INDEX, Builder, Value, ops, replaced
from stridewise.ir.formula import Formula
from stridewise.limits import LONGEST_CHAIN, LONGEST_LOOP

Place: TypeAlias = int | Value  # A place along an axis is a constant, or is computed at run time.


def element(b: Builder, tile: Value, axis: int, place: Place) -> Value:
    """The tile at one place along an axis, without that axis."""
    return b.reshape(window(b, tile, axis, place, 1), replaced(tile.shape, axis))


def window(b: Builder, tile: Value, axis: int, start: Place, size: int) -> Value:
    if isinstance(start, int):
        return b.slice(tile, axis, start, start + size)
    starts = replaced([b.like(0, start)] * len(tile.shape), axis, start)
    return b(ops.dynamic_slice, tile, *starts, sizes=replaced(tile.shape, axis, size))


def with_window(b: Builder, tile: Value, start: Value, new: Value) -> Value:
    """The tile with places along its first axis replaced. `new` may lack that axis."""
    new = new if len(new.shape) == len(tile.shape) else b.reshape(new, (1, *new.shape))
    zeros = [b.like(0, start)] * (len(tile.shape) - 1)
    return b(ops.dynamic_update_slice, tile, new, start, *zeros)


def fitted(b: Builder, tile: Value, shape: Shape) -> Value:
    """The tile with the end of each axis cut off, or padded with zeros, to give it this shape."""
    for axis, extent in enumerate(shape):
        tile = b.pad(tile, axis, 0, extent - tile.shape[axis])
    return tile


def unstack(b: Builder, tile: Value, axis: int) -> list[Value]:
    return [element(b, tile, axis, place) for place in range(tile.shape[axis])]


def stack(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return b.concatenate([b.reshape(part, shape) for part in parts], axis)


def spread(b: Builder, tile: Value, shape: Shape, *added: int) -> Value:
    """The tile, repeated along the `added` axes of a shape."""
    return b.broadcast(tile, shape, (axis for axis in range(len(shape)) if axis not in added))


def move_axis(b: Builder, tile: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(len(tile.shape)) if axis != source]
    order.insert(destination, source)
    return b.transpose(tile, order)


def places(b: Builder, shape: Shape, axis: int) -> Formula:
    """Each element's place along an axis."""
    return Formula(b, b(ops.iota, shape=shape, dtype=I32, axis=axis))


def take(b: Builder, tile: Value, axis: int, positions: Value) -> Value:
    """The tile with one axis replaced by those of `positions`, which index it and are clamped."""
    rank, added = len(tile.shape), len(positions.shape)
    return b(
        ops.gather,
        tile,
        b.reshape(positions, (*positions.shape, 1)),
        sizes=replaced(tile.shape, axis, 1),
        window_axes=(*range(axis), *range(axis + added, rank + added - 1)),
        dropped_axes=(axis,),
        batch_axes=(),
        index_batch_axes=(),
        start_axes=(axis,),
        vector_axis=added,
    )


def take_along(b: Builder, tile: Value, axis: int, positions: Value) -> Value:
    """As NumPy's `take_along_axis`."""
    rank = len(tile.shape)
    others = replaced(range(rank), axis)
    return b(
        ops.gather,
        tile,
        b.reshape(positions, (*positions.shape, 1)),
        sizes=(1,) * rank,
        window_axes=(),
        dropped_axes=(axis,),
        batch_axes=others,
        index_batch_axes=others,
        start_axes=(axis,),
        vector_axis=rank,
    )


def overwritten(b: Builder, tile: Value, indices: Value, new: Value, **attributes: object) -> Value:
    """A scatter that ignores what was there."""
    with b.region(2 * [b.constant(0, tile.dtype).type]) as region:
        region.results = [region.arguments[1]]
    return b(ops.scatter, tile, indices, new, regions=[region], **attributes)


def repeat(
    b: Builder,
    count: Place,
    carries: Sequence[Value],
    trip: Callable[..., Sequence[Value]],
    **attributes: bool,
) -> Sequence[Value]:
    """A loop whose `trip` takes its number and the carries, and gives the new carries."""
    if not count:
        return carries
    with b.region([INDEX, *(carry.type for carry in carries)]) as body:
        body.results = list(trip(*body.arguments))
    stop = b.constant(count) if isinstance(count, int) else b.convert(count, INDEX.dtype)
    return b.emit(ops.for_, b.constant(0), stop, *carries, step=1, regions=[body], **attributes)


def accumulate(
    b: Builder, extents: Shape, term: Callable[[list[Place]], Value], most: int
) -> Value:
    """Sum `term` over a box, in a loop if need be, with at most `most` terms written out.

    Unlike a `reduce`, this sum is vectorized along the result's rows, and its terms can share ops.
    """

    def add_block(total: Value, outer: Sequence[Place], first: Place, size: int) -> Value:
        block = np.ndindex(size, *inner)
        terms = [term([*outer, moved(b, first, offset), *rest]) for offset, *rest in block]
        chains = (terms[k : k + LONGEST_CHAIN] for k in range(0, len(terms), LONGEST_CHAIN))
        return add(total, functools.reduce(add, (functools.reduce(add, chain) for chain in chains)))

    def add(x: Value, y: Value) -> Value:
        return b(ops.or_ if x.dtype == BOOL else ops.add, x, y)

    axis = next(k for k in range(len(extents)) if math.prod(extents[k + 1 :]) <= most)
    inner = extents[axis + 1 :]
    size = _even_part(extents[axis], most // math.prod(inner))
    blocks, left = divmod(extents[axis], size)

    def add_blocks(total: Value, start: int, count: int, size: int) -> Value:
        counts = (*extents[:axis], count)
        if math.prod(counts) == 1:
            return add_block(total, [0] * axis, start, size)

        def add_one(total: Value, number: Value) -> Value:
            *outer, block = unravel(b, number, counts)
            return add_block(total, outer, moved(b, block, start, size), size)

        return _add_in_levels(b, total, b.constant(0), math.prod(counts), add_one)

    total = add_blocks(b.like(0, term([0] * len(extents))), 0, blocks, size)
    return add_blocks(total, blocks * size, 1, left) if left else total


def _even_part(count: int, most: int) -> int:
    """A part of at most `most`. It divides `count` if one of over half that size does.

    A remainder would need a second copy of the code.
    """
    most = min(count, most)
    return next((size for size in range(most, most // 2, -1) if count % size == 0), most)


def _add_in_levels(
    b: Builder, total: Value, first: Value, count: int, add_one: Callable[[Value, Value], Value]
) -> Value:
    """The total, after `add_one` for so many numbers from `first`.

    A float's rounding errors grow with the length of a running sum. So a long loop becomes a loop
    of short ones, each of which starts from zero.
    """
    size = 1
    while total.dtype.kind in "fc" and count > size * LONGEST_LOOP:
        size *= LONGEST_LOOP
    if (even := _even_part(count, size)) * LONGEST_LOOP >= count:
        size = even
    parts, left = divmod(count, size)

    def add_part(total: Value, start: Value, count: int) -> Value:
        return b(ops.add, total, _add_in_levels(b, b.like(0, total), start, count, add_one))

    def trip(number: Value, total: Value) -> list[Value]:
        start = (Formula(b, number) * size + Formula(b, first)).value
        return [add_one(total, start) if size == 1 else add_part(total, start, size)]

    (total,) = repeat(b, parts, [total], trip, is_kept=True)
    return add_part(total, (Formula(b, first) + parts * size).value, left) if left else total


def moved(b: Builder, place: Place, offset: int, scale: int = 1) -> Place:
    """place * scale + offset."""
    if isinstance(place, int):
        return place * scale + offset
    return (Formula(b, place) * scale + offset).value


def unravel(b: Builder, number: Value, extents: Shape) -> list[Value]:
    """The place in a box that has this number in row-major order."""
    digits = []
    for extent in map(b.constant, reversed(extents[1:])):
        digits.append(b(ops.remainder, number, extent))
        number = b(ops.divide, number, extent)
    return [number, *reversed(digits)]
