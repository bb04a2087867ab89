"""Prefetching for tile kernels, whose addresses are known only at run time.

Each access remembers where its tile lay the last time, and expects the next to be as far again.
That follows the grid, a loop, or any order that a kernel computes for itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from stridewise import index as ix
from stridewise.index import Expr
from stridewise.ir import I64, DType, ops
from stridewise.loops import terms
from stridewise.loops.frame import Frame
from stridewise.loops.plan import Nest, Sweep
from stridewise.loops.terms import Array, Load, Outside

MOST_FORECASTS = 64  # in one kernel
LEAST_BYTES = 512  # of a tile that is worth one
WRAP = 1 << 31  # the shortest period that is only an integer type's


class Forecast(NamedTuple):
    dtype: DType
    address: Expr  # a function of the sweep's position


def forecasts(sweep: Sweep) -> dict[Nest, list[Forecast]]:
    """One for each array, given to the nests that have the most work to hide the wait behind."""
    hosts = [
        nest
        for nest in sweep.nests
        if tuple(map(len, nest.spans)) == sweep.extents and not nest.stages[0].is_fold
    ]
    lead, row = len(sweep.extents), ix.axis_name(len(sweep.extents) - 1)
    by_array: dict[object, Forecast] = {}
    for stage in (stage for nest in hosts for stage in nest.stages):
        found = [(t.detail, t.dtype, t.exprs[0]) for t in terms.walk(stage.body) if type(t) is Load]
        if stage.store and isinstance(outside := stage.store.array, Outside):
            found.append((outside.arrays, stage.dtype, stage.store.index[0]))
        own = ix.position(sweep.extents)[lead - len(stage.spans) :]
        for arrays, dtype, address in found:
            (address,) = ix.compose((ix.rewrite(address, _unwrapped),), own)
            lookups = [atom for atom in ix.atoms_in([address]) if isinstance(atom, ix.Lookup)]
            if (
                ix.slope(address, row) == 1
                and math.prod(sweep.extents) * dtype.itemsize >= LEAST_BYTES
                and all(isinstance(atom.detail, Array) for atom in lookups)
            ):
                by_array[arrays] = Forecast(dtype, address)
    shares: dict[Nest, list[Forecast]] = defaultdict(list)
    for forecast in by_array.values():
        nest = min(hosts, key=lambda n: (len(shares[n]) + 1) / sum(s.cost for s in n.stages))
        shares[nest].append(forecast)
    return shares


def _unwrapped(atom: ix.Atom) -> Expr | None:
    """A hint need not be right where an index overflows."""
    if isinstance(atom, ix.Mod) and atom.detail >= WRAP:
        return ix.rewrite(atom.operands[0], _unwrapped)
    return None


def next_distance(frame: Frame, origin: Expr) -> Expr:
    """How far the tile has moved since this code last ran. At first that is anything."""
    b, slot = frame.builder, next(frame.history_slots)
    if not frame.history or slot >= MOST_FORECASTS:
        return ix.ZERO
    now = b.convert(frame.scalars.integer(origin), I64)
    last = b(ops.load, frame.history, b.constant(slot), shape=())
    b.emit(ops.store, frame.history, b.constant(slot), now)
    return frame.bind(b(ops.subtract, now, last), -ix.ADDRESSES, ix.ADDRESSES)
