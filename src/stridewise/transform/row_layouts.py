"""A list's entries laid out so that each lane of a vector has a row of its own, as in sliced ELL.

The *rows* are the places that a scatter updates, or the runs of a `reduce_runs`. All of this is
computed at run time, by the ops that are built here:

1. Count the entries of each row, and test whether the list is sorted by row.
2. Take the rows in blocks of one vector. A block has a *step* for each entry of its longest row.
3. At step k, each lane holds entry k of its row, if there is one. In a sorted list that is entry
   `start + k`. Any other list is first put in order by a counting sort, which is stable.

With two lanes, the rows [0, 0, 1, 2, 3, 3, 3] give the entries

    block 0: [0, 2] [1, -]      block 1: [3, 4] [-, 5] [-, 6]

A row's entries keep their order, so a total does not depend on the lanes or on the threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stridewise.analysis.combiners import combiner_for, reduced_by
from stridewise.ir import BOOL, I32, Builder, Op, Value, limits, ops
from stridewise.ir.formula import Formula
from stridewise.transform.batches.rowwise import Rowwise
from stridewise.transform.building import element, places, repeat, spread, take, with_window


def branch(b: Builder, test: Value, *arms: Callable[[], Sequence[Value]]) -> Sequence[Value]:
    """The results of the first arm if the test fails, and of the second if it holds."""
    regions = []
    for arm in arms:
        with b.region() as region:
            region.results = [*arm()]
        regions.append(region)
    return b.emit(ops.case, test, regions=regions)


class Rows(NamedTuple):
    lengths: Value  # Entries that belong to no row are not counted.
    starts: Value | None = None  # The program may give the first entry of each row.
    is_usable: Value | None = None  # If this is false, the lengths have not been counted.
    unsorted: Value | None = None  # The indices of a scatter that may have to be sorted.


def rows_of_runs(b: Builder, bounds: Value) -> Rows:
    starts = b.pad(bounds, 0, 0, -1)
    return Rows(b(ops.subtract, b.pad(bounds, 0, -1, 0), starts), starts)


def rows_of_scatter(b: Builder, scatter: Op, *, may_sort: bool) -> Rows:
    operand, indices, updates = scatter.operands
    zeros = b.constant(0, I32, operand.shape)

    def counted() -> list[Value]:
        adder = combiner_for(b, ops.add, I32)
        # The program's promises may be false, and the counts must be right even so.
        attributes = {**scatter.attributes, "unique": False}
        attributes.pop("sorted", None)
        operands = zeros, _afresh(b, indices), b.constant(1, I32, updates.shape)
        return [b(ops.scatter, *operands, regions=[adder], **attributes)]

    if may_sort:
        return Rows(counted()[0], unsorted=indices)
    is_sorted = _is_sorted(b, indices, *operand.shape)
    return Rows(branch(b, is_sorted, lambda: [zeros], counted)[0], is_usable=is_sorted)


class Steps(NamedTuple):
    """For each step: its block, the lanes that hold an entry, and the numbers of those entries."""

    blocks: Value
    mask: Value
    entries: Value


class Blocks:
    """The rows in blocks of `lanes`. The last block may overlap the one before, so all are full."""

    def __init__(self, b: Builder, rows: Rows, lanes: int, capacity: int) -> None:
        """There is room for `capacity` steps. `fits` says whether that is enough."""
        self.b, self.rows, self.lanes, self.capacity = b, rows, lanes, capacity
        (self.count,) = rows.lengths.shape
        lengths = self.in_lanes(b, rows.lengths, places(b, (-(-self.count // lanes),), 0).value)
        steps = reduced_by(b, ops.maximum, lengths, b.constant(1, I32), (1,))
        self.bounds = _running_totals(b, steps)  # Each block begins at one of these steps.
        needed = Formula(b, element(b, self.bounds, 0, steps.tile.size))
        fits = needed <= capacity
        fits = fits & Formula(b, rows.is_usable) if rows.is_usable else fits
        # Blocks that do not fit use no steps, so laying them out is safe and takes little time.
        self.fits, self.used = fits.value, needed.where(~fits, 0).value

    def in_lanes(self, b: Builder, by_row: Value, blocks: Value) -> Value:
        """For each of these blocks, the values of its rows. A gather clamps the last window."""
        firsts = b.reshape((Formula(b, blocks) * self.lanes).value, (*blocks.shape, 1))
        axes = {"dropped_axes": (), "batch_axes": (), "index_batch_axes": (), "start_axes": (0,)}
        return b(
            ops.gather, by_row, firsts, sizes=(self.lanes,), window_axes=(1,), **axes, vector_axis=1
        )

    def by_row(self, b: Builder, totals: Value) -> Value:
        """The inverse of `in_lanes`, for all blocks."""
        flat, left = b.reshape(totals, (totals.tile.size,)), self.count % self.lanes
        last = [b.pad(flat, 0, left - totals.tile.size, 0)] if left else []
        return b.concatenate([b.slice(flat, 0, 0, self.count - left), *last], 0)

    def lay_out(self) -> Steps:
        """Only the first `used` steps mean anything."""
        b, rows, bounds, shape = self.b, self.rows, self.bounds, (self.capacity, self.lanes)
        totals = rows.starts or _running_totals(b, rows.lengths)

        def note_block(step: Value, block: Value, blocks: Value) -> list[Value]:
            following = Formula(b, block) + 1
            end = Formula(b, element(b, bounds, 0, following.value))
            after = following.where(Formula(b, step).to(I32) + 1 < end, Formula(b, block))
            return [after.value, with_window(b, blocks, step, block)]

        zero = b.constant(0, I32)
        _, blocks = repeat(b, self.used, [zero, b.splat(zero, shape[:1])], note_block)

        starts, lengths = (
            Formula(b, self.in_lanes(b, b.slice(x, 0, 0, self.count), blocks))
            for x in (totals, rows.lengths)
        )
        rank = places(b, shape, 0) - Formula(b, spread(b, take(b, bounds, 0, blocks), shape, 1))
        entries = (starts + rank).value
        if rows.unsorted:
            entries = take(b, _sorting_order(b, rows.unsorted, totals, self.fits), 0, entries)
        return Steps(blocks, (rank < lengths).value, entries)


def _afresh(b: Builder, indices: Value) -> Value:
    """The indices computed again in the open region, which would otherwise get them from memory."""
    return Rowwise(indices).rebuilt(b, indices.shape[:1], lambda leaf: leaf)[0]


def _keys(b: Builder, indices: Value, count: int) -> Value:
    """The row of each entry. Those that a scatter drops get `count`, and so come last."""
    row = Formula(b, b.reshape(_afresh(b, indices), indices.shape[:1]))
    is_inside = (row >= 0) & (row <= min(count - 1, limits(row.dtype)[1]))
    return row.to(I32).where(~is_inside, count).value


def _is_sorted(b: Builder, indices: Value, count: int) -> Value:
    keys = _keys(b, indices, count)
    rises = b(ops.less_equal, b.pad(keys, 0, 0, -1), b.pad(keys, 0, -1, 0))
    return reduced_by(b, ops.and_, rises, b.constant(True, BOOL), (0,))


def _running_totals(b: Builder, counts: Value) -> Value:
    """0, then the sum of the first count, of the first two, and so on. One loop is little code."""

    def add(k: Value, total: Value, totals: Value) -> list[Value]:
        total = b(ops.add, total, element(b, counts, 0, k))
        return [total, with_window(b, totals, (Formula(b, k) + 1).value, total)]

    zero, count = b.constant(0, I32), counts.tile.size
    return repeat(b, count, [zero, b.splat(zero, (count + 1,))], add)[1]


def _sorting_order(b: Builder, indices: Value, starts: Value, is_wanted: Value) -> Value:
    """The numbers of the entries, row after row if that is wanted."""
    count, in_order = starts.tile.size - 1, places(b, indices.shape[:1], 0).value

    def counting_sort() -> Sequence[Value]:
        keys = _keys(b, indices, count)

        def place(entry: Value, cursors: Value, order: Value) -> list[Value]:
            row = element(b, keys, 0, entry)
            cursor = element(b, cursors, 0, row)
            cursors = with_window(b, cursors, row, (Formula(b, cursor) + 1).value)
            return [cursors, with_window(b, order, cursor, b.convert(entry, I32))]

        return repeat(b, keys.tile.size, [starts, b.like(0, keys)], place)[1:]

    is_done = Formula(b, _is_sorted(b, indices, count)) | ~Formula(b, is_wanted)
    return branch(b, is_done.value, counting_sort, lambda: [in_order])[0]
