"""A rough upper bound on the work of a function, from its shapes and the limits of its loops.

The unit is one operation on one element. The bound is infinite if a loop has no known limit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from stridewise.analysis.induction import LOOPS, has_loops, most_trips
from stridewise.analysis.recovery import Recovery
from stridewise.ir import Block, Op, TileType, Value, ops
from stridewise.limits import MOST_SWEEPS, SHORT_ROW

_FREE = (ops.constant, ops.broadcast, ops.reshape)
_CUBIC = (ops.mma, *ops.FACTORIZATIONS)


def work_bound(function: Block, ranges: Mapping[Value, range] = {}) -> float:
    """The bound for a region or for one block of a tile kernel. `ranges` bounds its arguments."""
    recovery = Recovery(function if has_loops(function) else Block(), exact_bits=0, ranges=ranges)
    return _of_block(function, recovery)


def _of_block(block: Block, recovery: Recovery) -> float:
    return sum(_of_op(op, recovery) for op in block.ops)


def _of_op(op: Op, recovery: Recovery) -> float:
    inner = (_of_block(region, recovery) for region in op.regions)
    if op.kind in LOOPS:
        return (1 + float(most_trips(op, recovery))) * (1 + sum(inner))
    if op.kind is ops.case:
        return max(inner)
    # An op on one number counts as several, since it may have to wait for the op before it.
    return 0 if op.kind in _FREE else max(SHORT_ROW, visited_elements(op))


def visited_elements(op: Op) -> int:
    """How many elements an op visits. An update is taken to be made in place."""
    if not all(isinstance(x.type, TileType) for x in (*op.operands, *op.results)) or not op.results:
        tiles = (x.type for x in (*op.operands, *op.results) if isinstance(x.type, TileType))
        return max((tile.size for tile in tiles), default=0)  # Such an op accesses memory.
    result, first = op.results[0].tile, (op.operands or op.results)[0].tile
    match op.kind:
        case ops.dynamic_update_slice:
            return op.operands[1].tile.size
        case ops.scatter:
            return op.operands[-1].tile.size
        case ops.dot:
            shapes = first.shape, op.operands[1].shape
            return math.prod(ops.dot_domain(*shapes, op["batch"], op["contracted"]))
        case ops.convolution:
            _, channels, _, *window = op.operands[1].shape
            return result.size * channels * math.prod(window)
        case ops.reduce_window | ops.select_and_scatter:
            return result.size * math.prod(op["sizes"])
        case ops.sort | ops.top_k:
            return first.size * max(first.shape).bit_length() ** 2  # as in a sorting network
        case ops.eigh | ops.svd | ops.matrix_routine:
            largest = max(x.tile.size for x in (*op.operands, *op.results))
            return MOST_SWEEPS * largest * max(first.shape[-2:])
        case ops.fft:  # Bluestein's method takes two transforms of up to four times the length.
            return 16 * first.size * first.size.bit_length()
        case ops.reduce:
            return first.size
    return result.size * (first.shape[-1] if op.kind in _CUBIC else 1)
