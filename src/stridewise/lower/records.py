"""Gathers from arrays of records: each lane loads several fields at once, and shuffles sort them.

That takes one load a lane for `points[i]`, where a gather for each coordinate would take three.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from stridewise.index import Index
from stridewise.ir import I64, Builder, Literal, Value, ops
from stridewise.limits import LONGEST_RECORD, SHUFFLED_BYTES
from stridewise.lower.frame import View


def neighbours(view: View, index: Index) -> range | None:
    """The fields that are loaded with this element, if it is a field of a short record."""
    length, most = view.shape[-1], SHUFFLED_BYTES // view.dtype.itemsize
    if view.trusted or view.strides[-1] != 1 or view.dtype.itemsize < 4:
        return None
    if not index[-1].is_constant or length > LONGEST_RECORD:
        return None
    first = index[-1].constant // most * most
    if length - first == 1:
        return None
    return range(first, first + most) if first + most <= length else range(length)[-most:]


def each_offset(b: Builder, offsets: Value) -> Iterator[Value]:
    return (b.convert(b(ops.extract, offsets, lane=k), I64) for k in range(offsets.tile.size))


def load(b: Builder, view: View, starts: Value, fields: range, field: int) -> Value:
    """One of the `fields` of the records that lie at the offsets in `starts`.

    Records are dealt out so that each is already in the block where its lane will be. Each round
    of shuffles then keeps the even or the odd elements of two vectors, block by block.
    """
    count, field = len(fields), field - fields.start
    (width,), padded = starts.shape, 1 << (count - 1).bit_length()
    block = SHUFFLED_BYTES // view.dtype.itemsize
    # The mask keeps the load of the last record inside the array.
    mask = [b(ops.constant, value=Literal(np.arange(padded) < count))] if padded > count else []
    loaded = [
        b.remember(
            (view, offset, count), partial(b, ops.load, view.buffer, offset, *mask, shape=(padded,))
        )
        for offset in (b(ops.add, x, b.constant(fields.start)) for x in each_offset(b, starts))
    ]
    if width % block:
        return b(ops.shuffle, *loaded, lanes=tuple(range(field, width * padded, padded)))
    vectors = [
        joined(b, [x for lane, x in enumerate(loaded) if lane % block * padded // block == k])
        for k in range(padded)
    ]
    while len(vectors) > 1:
        field, parity = divmod(field, 2)
        halves = (start + side for start in range(0, width, block) for side in (0, width))
        lanes = tuple(start + k for start in halves for k in range(parity, block, 2))
        vectors = [
            b(ops.shuffle, *vectors[k : k + 2], lanes=lanes) for k in range(0, len(vectors), 2)
        ]
    return vectors[0]


def joined(b: Builder, parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    halves = joined(b, parts[: len(parts) // 2]), joined(b, parts[len(parts) // 2 :])
    return b(ops.shuffle, *halves, lanes=tuple(range(sum(half.tile.size for half in halves))))
