"""Gathers whose lanes read near each other, which need not load each lane on its own.

1. A *table* that fits a few vectors is loaded whole, and permutes pick each lane's element.
2. In a larger array, a *window* of two vectors is placed round the middle lane's element. If one
   test finds all lanes inside it, one permute serves them. That is so for sorted queries, for a
   smooth displacement and on a regular mesh.
3. *Neighbours* are reads that differ only in their last index, as the corners of a cell do in an
   interpolation. If a test finds them side by side in each lane, one load takes them all.

The tests are made at run time, and where they fail each read is gathered. On a Zen 5, 16 floats
take 5.5 ns by a gather, 2.5 ns from a table of 256, and 1.5 ns from a window.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from stridewise import index as ix
from stridewise.index import Expr, Index
from stridewise.ir import I32, I64, Builder, Literal, Value, limits, ops, signed
from stridewise.ir.formula import Formula
from stridewise.limits import SHUFFLED_BYTES
from stridewise.lower import records, tables
from stridewise.lower.frame import Frame, View
from stridewise.lower.patterns import lanes_of
from stridewise.schedule.gathers import Table, permuted_lanes, table_of
from stridewise.schedule.prefetching import is_listed
from stridewise.stages.terms import REDUCTION_VARIABLE, Read, Term, is_data, walk

# One way to make the vectors of some neighbours: for each record in turn, each field.
Way: TypeAlias = Callable[[], Sequence[Value]]


class Vectors(Protocol):
    """The lanes that a gather is made for, as `vectors.Lanes` has them."""

    frame: Frame
    name: str
    first: Expr
    width: int

    def integer(self, x: Expr) -> Value: ...

    def at_lane(self, x: Expr, lane: int = 0) -> Expr: ...

    def scalar(self, x: Expr) -> Value: ...


def _record_of(view: View, index: Index) -> tuple[Index, int]:
    """The index of the first field of the record that holds an element, and how many it has."""
    fields = records.neighbours(view, index)
    return ((*index[:-1], ix.ZERO), view.shape[-1]) if fields else (index, 1)


@ix.remembered
def find_neighbours(*roots: Term) -> dict[tuple[View, Index], Sequence[Index]]:
    """For each read by data, the records that one load might take with its own, that included."""
    rows: dict[tuple[View, int, Index], dict[Index, Index]] = defaultdict(dict)
    for read in walk(*roots):
        if isinstance(read, Read) and any(map(is_data, read.exprs)):
            view = read.detail
            first, fields = _record_of(view, view.clamped(read.exprs))
            axis = len(first) - 1 - (fields > 1)
            if view.array and view.dtype.itemsize >= 4 and is_data(first[axis]):
                rows[view, fields, first[:axis]][read.exprs] = first
    found: dict[tuple[View, Index], Sequence[Index]] = {}
    for (view, fields, _), row in rows.items():
        firsts: Sequence[Index] = [*dict.fromkeys(row.values())]
        if fields * _padded(len(firsts)) * view.dtype.itemsize <= SHUFFLED_BYTES:
            found |= {(view, index): firsts for index in row}
    return found


def load(lanes: Vectors, view: View, index: Index, neighbours: Sequence[Index]) -> Value:
    """The elements at an index that lies within the view, by the quickest way that may work."""
    b, target, (first, fields) = lanes.frame.builder, lanes.frame.target, _record_of(view, index)
    count = permuted_lanes(lanes.width, view.dtype, target) if target else 0
    table = _table_of(lanes, view, index, count)
    # The test of a window takes as long as two permutes, and larger records seldom fit into one.
    if not target or (table and table.permutes <= 2) or fields > 2 or not any(map(is_data, index)):
        return _untested(lanes, view, index, count)
    # Only neighbours that are gathered in this same loop count. Those have the same variables.
    firsts = [x for x in neighbours if view.address(x).names == view.address(first).names]
    firsts = [x for x in firsts if is_listed(view.address(x), lanes.name)]
    firsts = firsts if first in firsts else [first]

    def untested() -> list[Value]:
        places = ((*x[:-1], x[-1] + field) for x in firsts for field in range(fields))
        return [_untested(lanes, view, x, count) for x in places]

    def tested() -> Sequence[Value]:
        starts = [b.splat(lanes.integer(view.address(x)), (lanes.width,)) for x in firsts]
        way: Way = untested
        if view.capacity > limits(I32)[1] // 2 or any(x.dtype != I32 for x in starts):
            return way()
        if len(starts) > 1 and not table:
            way = functools.partial(_side_by_side, b, view, starts, fields, way)
        if count and view.array and view.capacity >= 2 * count and not _is_from_rows(lanes, first):
            way = functools.partial(_through_window, b, view, starts, fields, count, way)
        return way()

    field = index[-1].constant if fields > 1 else 0
    return b.remember((lanes, view, fields, *firsts), tested)[firsts.index(first) * fields + field]


def _is_from_rows(lanes: Vectors, index: Index) -> bool:
    """Whether indices come from the rows of a stored list, as those of a sparse matrix do.

    Such entries are distinct and seldom close, so the test of a window would only cost time.
    """
    lists = [x.detail for x in ix.atoms_in(index) if isinstance(x, ix.Lookup)]
    is_reduced = lanes.name == REDUCTION_VARIABLE
    return all(view.array and (is_reduced or len(view.shape) > 1) for view in lists)


def _table_of(lanes: Vectors, view: View, index: Index, count: int) -> Table | None:
    fields = len(records.neighbours(view, index) or [0])
    table = table_of(view.address(index), lanes.name, count, fields)
    return table if table and table.start.within(0, view.capacity - table.size) else None


def _untested(lanes: Vectors, view: View, index: Index, count: int) -> Value:
    """A gather by a way that works for any indices. A permute would take `count` lanes."""
    b, shape, address = lanes.frame.builder, (lanes.width,), view.address(index)
    if table := _table_of(lanes, view, index, count):
        start, at = lanes.scalar(lanes.at_lane(table.start)), lanes.integer(table.offset)
        return _from_table(b, view, start, table.size, b.splat(at, shape), count)
    if fields := records.neighbours(view, index):
        starts = b.splat(lanes.integer(view.address((*index[:-1], ix.ZERO))), shape)
        return records.load(b, view, starts, fields, index[-1].constant)
    if loaded := tables.load(lanes.frame, view, address, lanes.name, lanes.first, lanes.width):
        return loaded
    return b(ops.load_each, view.buffer, b.splat(lanes.integer(address), shape))


def _from_table(b: Builder, view: View, start: Value, size: int, at: Value, lanes: int) -> Value:
    """The elements at the offsets `at`, in the table of `size` elements that begins at `start`.

    Each piece of two vectors is permuted by the low bits of the offsets. Each higher bit in turn
    then chooses within pairs of those results. A mask keeps the last load inside the table.
    """
    pieces = []
    for first in range(0, size, 2 * lanes):
        inside = np.arange(first, first + 2 * lanes) < size
        mask = [] if inside.all() else [b(ops.constant, value=Literal(inside))]
        offset = b(ops.add, start, b.constant(first))
        pieces.append(b(ops.load, view.buffer, offset, *mask, shape=(2 * lanes,)))

    def pick(offsets: Value) -> Value:
        found, bit = [_permuted(b, table, offsets) for table in pieces], 2 * lanes
        while len(found) > 1:
            is_even = (Formula(b, offsets) & bit).equals(0).value
            pairs = zip(found[::2], found[1::2], strict=False)
            found = [*(b(ops.select, is_even, *pair) for pair in pairs), *found[len(found) & ~1 :]]
            bit *= 2
        return found[0]

    return records.joined(b, [*map(pick, _registers(b, at, lanes))])


def _through_window(
    b: Builder, view: View, starts: Sequence[Value], fields: int, lanes: int, otherwise: Way
) -> Sequence[Value]:
    """The records at the offsets in `starts`. Each register of `lanes` has a window of its own.

    A window near an end of the array is moved inwards, so that its load stays in the buffer. It
    still holds every element that it held before. So the test, which may fail every time and has to
    be short, can ignore that move.
    """
    middles = [k // lanes * lanes + lanes // 2 for k in range(starts[0].tile.size)]
    corners = Formula(b, lanes_of(b, starts[0], middles)) - lanes
    beyond = [Formula(b, x) - corners + field for x in starts for field in range(fields)]

    def permuted() -> list[Value]:
        inside = _at_most(_at_least(corners, 0), view.capacity - 2 * lanes)
        places = (b.convert(b(ops.extract, inside.value, lane=k), I64) for k in middles[::lanes])
        windows = [b(ops.load, view.buffer, x, shape=(2 * lanes,)) for x in places]
        offsets = (Formula(b, x) - inside + field for x in starts for field in range(fields))
        picks = (zip(windows, _registers(b, x.value, lanes), strict=True) for x in offsets)
        return [records.joined(b, [_permuted(b, *pair) for pair in pairs]) for pairs in picks]

    return b.switch(_any_outside(b, beyond, 2 * lanes), permuted, otherwise)


def _side_by_side(
    b: Builder, view: View, starts: Sequence[Value], fields: int, otherwise: Way
) -> Sequence[Value]:
    """The records at the offsets in `starts`, by one load in each lane if they lie together."""
    offsets, length = [Formula(b, x) for x in starts], fields * _padded(len(starts))
    if view.capacity < length:
        return otherwise()
    lowest = functools.reduce(lambda x, y: x.apply(ops.minimum, x, y), offsets)
    lowest = _at_most(lowest, view.capacity - length)
    gaps = [x - lowest for x in offsets]

    def loaded() -> list[Value]:
        run = [records.load(b, view, lowest.value, range(length), k) for k in range(length)]
        found = []
        for gap in gaps:
            for field in range(fields):
                value = run[field]
                for place in range(fields, length, fields):
                    value = b(ops.select, gap.equals(place).value, run[place + field], value)
                found.append(value)
        return found

    return b.switch(_any_outside(b, gaps, length), loaded, otherwise)


def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _at_least(x: Formula, bound: int) -> Formula:
    return x.apply(ops.maximum, x, bound)


def _at_most(x: Formula, bound: int) -> Formula:
    return x.apply(ops.minimum, x, bound)


def _any_outside(b: Builder, offsets: Sequence[Formula], size: int) -> Value:
    """Whether any lane is negative or at least `size`, which is a power of two."""
    bits = functools.reduce(lambda x, y: x | y, offsets)
    return b(ops.any_lane, (~(bits & -size).equals(0)).value)


def _registers(b: Builder, vector: Value, lanes: int) -> list[Value]:
    (width,) = vector.shape
    if width == lanes:
        return [vector]
    return [lanes_of(b, vector, range(k, k + lanes)) for k in range(0, width, lanes)]


def _permuted(b: Builder, table: Value, offsets: Value) -> Value:
    return b(ops.permute, table, b.convert(offsets, signed(table.dtype)))
