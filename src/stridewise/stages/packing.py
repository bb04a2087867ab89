"""Arrays that a pass gathers from at the same indices are first packed into one array of records.

`rho[j]`, `p[j]` and `v[j]` then take one load and one cache line for each edge, where they took
three. That pays if the list is long beside the arrays.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from stridewise import index as ix
from stridewise.index import Index, Shape
from stridewise.ir import DType, ops
from stridewise.stages import terms
from stridewise.stages.lists import is_gather, lists_in, passes_over, place_of
from stridewise.stages.stage import Node, Stage, Store, spans_of
from stridewise.stages.terms import Array, Source, Term
from stridewise.target import Target

BLOCK = 16  # bytes within which a shuffle is cheap; a lane loads at most so many at once
LONGEST_RECORD = 16  # fields

_Field: TypeAlias = tuple[
    Source, Index, Index
]  # an array, and constants along its first and last axes
_Gather: TypeAlias = tuple[Shape, DType, Index]  # the other axes, and the index along them


def pack_gathers(stages: list[Stage], others: Sequence[Node], target: Target) -> list[Stage]:
    for shape in lists_in(stages):
        for readers in passes_over(shape, [*stages, *others]):
            uses: dict[tuple[Shape, frozenset[_Field]], list[_Gather]] = defaultdict(list)
            gathers = _gathers(readers)
            for gather, read in gathers.items():
                uses[gather[0], frozenset(read)].append(gather)
            for (rows, _), alike in uses.items():
                fields = [*gathers[alike[0]]]
                if _pays(fields, math.prod(rows), len(alike) * math.prod(shape), target):
                    stages = _packed(stages, readers, fields, alike)
    return stages


def _split(source: Source, index: Index) -> tuple[_Gather, _Field]:
    moving = [k for k, x in enumerate(index) if not x.is_constant] or [0]
    first, stop = moving[0], moving[-1] + 1
    gather = source.shape[first:stop], source.dtype, index[first:stop]
    return gather, (source, index[:first], index[stop:])


def _gathers(readers: Iterable[Stage]) -> dict[_Gather, dict[_Field, None]]:
    """The fields that are read at each index that data decides lane by lane."""
    found: dict[_Gather, dict[_Field, None]] = defaultdict(dict)
    for stage in readers:
        lanes = frozenset().union(*(x.names for x in place_of(stage)[-1:]))
        for access in stage.accesses:
            varies = any(terms.is_data(x) and lanes & x.names for x in access.index)
            if is_gather(access) and varies and not (access.is_lookup or stage.is_update):
                gather, field = _split(access.source, access.index)
                found[gather][field] = None
    return found


def _pays(fields: Sequence[_Field], rows: int, visits: int, target: Target) -> bool:
    itemsize, rates = fields[0][0].dtype.itemsize, target.rates
    if itemsize < 4 or not 1 < len(fields) <= LONGEST_RECORD:
        return False
    at_once, nbytes = BLOCK // itemsize, rows * _length(fields) * itemsize
    loads = {(x, plane, at[:-1], at and at[-1].constant // at_once) for x, plane, at in fields}
    saved = (len(loads) - -(-len(fields) // at_once)) * rates.lane
    if nbytes > target.cache:
        lines = len({field[:2] for field in fields}) - -(-len(fields) * itemsize // ops.CACHE_LINE)
        saved += lines * rates.jump / 4
    byte = rates.memory_byte if nbytes > target.shared_cache else rates.shared_byte
    return visits * saved > 3 * nbytes * byte + rows * len(fields) * rates.lane + rates.call


def _length(fields: Sequence[_Field]) -> int:
    """Of a record, so that each load takes a whole block, or two fields."""
    at_once = BLOCK // fields[0][0].dtype.itemsize
    return len(fields) + -len(fields) % at_once if len(fields) > 2 else 2


def _packed(
    stages: list[Stage], readers: Sequence[Stage], fields: list[_Field], gathers: list[_Gather]
) -> list[Stage]:
    rows, dtype, _ = gathers[0]
    records, sources = Array((*rows, _length(fields)), dtype), [field[0] for field in fields]
    records.op, here, fillers = readers[0].op, ix.position(rows), []
    for number in range(records.shape[-1]):
        source, plane, at = fields[min(number, len(fields) - 1)]
        store = Store(records, (*here, ix.const(number)))
        fillers.append(Stage(spans_of(rows), terms.read(source, (*plane, *here, *at)), store))
        fillers[-1].after = tuple(sources)  # so that all fields are stored together

    def fetch(source: Source, index: Index) -> Term:
        gather, field = _split(source, index)
        if gather in gathers and field in fields:
            return terms.read(records, (*gather[2], ix.const(fields.index(field))))
        return terms.read(source, index)

    for stage in (stage for stage in readers if not stage.is_update):
        stage.redefine(terms.Transform(on_read=fetch)(stage.body), stage.store)
    first = max((k + 1 for k, stage in enumerate(stages) if stage in sources), default=0)
    return [*stages[:first], *fillers, *stages[first:]]
