"""Matrix products: on the tensor cores where they take the types and shapes, or else by FMAs."""

from __future__ import annotations

import math

from stridewise.ir import BF16, F16, FLOATS, Op, ops
from stridewise.loops.gpu.tiles.layouts import (
    LANE_BITS,
    BitMap,
    Held,
    Layout,
    bits,
    log2,
    subsets,
)
from stridewise.loops.gpu.tiles.thread import Thread

ROWS, COLUMNS, DEPTH = 16, 8, 32  # of one instruction; the depth is in bytes
COLUMN_RUN = 4  # of an FMA product's totals, so that a thread reads and writes vectors


def uses_tensor_cores(product: Op) -> bool:
    left, _, total = product.operands
    taken = left.dtype in (F16, BF16) or product.attributes.get("tf32", False)
    rows, columns = total.shape[-2:]
    return bool(
        taken
        and rows >= ROWS
        and columns >= COLUMNS
        and left.shape[-1] * left.dtype.itemsize >= DEPTH
    )


class Product:
    """The layouts of one `mma`. With `whole_rows`, a warp keeps each of its rows to itself."""

    def __init__(self, op: Op, thread_bits: int, whole_rows: bool) -> None:
        left, right, total = op.operands
        (rows, columns), self.depth = total.shape[-2:], left.shape[-1]
        self.tensor_cores, self.dtype = uses_tensor_cores(op), total.dtype
        every = bits(total.tile.size - 1)
        n, m, batch = (
            every[: log2(columns)],
            every[log2(columns) : log2(rows * columns)],
            every[log2(rows * columns) :],
        )
        self.to_left = BitMap((*[0] * len(n), *(x // columns * self.depth for x in m + batch)))
        self.to_right = BitMap((*n, *[0] * len(m), *(x // rows * self.depth for x in batch)))
        self.row = columns  # the distance between two, in the totals and in the right factor
        k = bits(self.depth - 1)

        if self.tensor_cores:
            warps = _share(batch, m[4:], n[3:], thread_bits - LANE_BITS, whole_rows)
            self.total = Layout.covering(total.tile.size, (*n[1:3], *m[:3], *warps), ())
            self.fragment = n[0], m[3]
            packed = k[:1] * (left.dtype.itemsize == 2)
            *members, far = k[len(packed) : len(packed) + 3]
            self.step = 2 * far
            of_left = (*members, *map(self.to_left, (*m[:3], *warps)))
            of_right = (*(x * columns for x in members), *n[:3], *map(self.to_right, warps))
            orders = (*packed, self.to_left(m[3]), far), tuple(x * columns for x in (*packed, far))
        else:
            run = n[: max(0, min(log2(COLUMN_RUN), len(every) - thread_bits))]
            # Lanes go along the rows first, and take the lowest bits, so that stores coalesce.
            shared = _share(batch, m, n[len(run) :], thread_bits, False, len(run))
            counts = [sum(x in axis for x in shared) for axis in (n, m, batch)]
            threads = [
                x
                for axis, count in zip((n[len(run) :], m, batch), counts, strict=True)
                for x in axis[:count]
            ]
            self.total = Layout.covering(
                total.tile.size, (*threads, *[0] * thread_bits)[:thread_bits]
            )
            of_left, of_right = (
                tuple(map(to, self.total.threads)) for to in (self.to_left, self.to_right)
            )
            orders = tuple(k[:2]), (*run, *(x * columns for x in k[:1]))
        self.left = Layout.covering(left.tile.size, of_left, orders[0])
        self.right = Layout.covering(right.tile.size, of_right, orders[1])

    def emit(self, b: Thread, left: Held, right: Held, total: Held) -> Held:
        totals = {key: total(key) for key in self.total.all_keys()}
        if self.tensor_cores:
            for k in range(0, self.depth, self.step):
                for first in self.total.all_keys(self.fragment):
                    keys = [first | x for x in subsets(self.fragment)]
                    sums = b.emit(
                        ops.warp_mma,
                        *(left(self.to_left(first) | k | x) for x in subsets(self.left.order)),
                        *(
                            right(self.to_right(first) | k * self.row | x)
                            for x in subsets(self.right.order)
                        ),
                        *(totals[key] for key in keys),
                    )
                    totals.update(zip(keys, sums, strict=True))
            return totals.__getitem__
        starts = {key: (self.to_left(key), self.to_right(key)) for key in totals}
        for k in range(self.depth):
            for key, (i, j) in starts.items():
                x, y = (
                    b.convert(factor, self.dtype)
                    for factor in (left(i | k), right(j | k * self.row))
                )
                if self.dtype in FLOATS:
                    totals[key] = b(ops.multiply_add, x, y, totals[key])
                else:
                    totals[key] = b(ops.add, b(ops.multiply, x, y), totals[key])
        return totals.__getitem__


def _share(
    batch: list[int],
    rows: list[int],
    columns: list[int],
    count: int,
    whole_rows: bool,
    bias: int = -1,
) -> list[int]:
    """So many of these bits, highest first, such that what is left is about square.

    Then the fewest factors are read. A part has `bias` more bits of columns than are listed.
    """
    batch, rows, columns, taken = list(batch), list(rows), list(columns), []
    for _ in range(count):
        is_tall = whole_rows or len(rows) >= len(columns) + bias
        axis = batch or (rows if is_tall else columns) or rows or columns
        taken.append(axis.pop() if axis else 0)
    return taken


def multiplications(product: Op) -> int:
    return math.prod(product.result.shape) * product.operands[0].shape[-1]
