"""Traffic to memory: which stores bypass the cache, and which reads are fetched ahead."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from stridewise import index as ix
from stridewise.index import Expr, Index, Shape
from stridewise.schedule.plan import Group, Nest
from stridewise.stages.fields import LONGEST_RECORD
from stridewise.stages.layout import SHORT_ROW
from stridewise.stages.stage import Stage, box_of
from stridewise.stages.terms import REDUCTION_VARIABLE, Array
from stridewise.target import Target

SHORTEST_SERIES_ROW = 128  # bytes of a row that continues the one before it
SHORTEST_LONE_ROW = 2048  # bytes of one that does not, and so begins and ends in partial lines
FOLLOWING = 8  # fronts for which a row that was read is sure to be in the cache still
MOST_SHARES = 4  # nests that fetch parts of one row


def can_bypass_cache(group: Group, stage: Stage) -> bool:
    """Whether a stage's rows are long enough to be written without reading their lines first."""
    if not stage.store or stage.is_update or not stage.spans or stage in group.per_row:
        return False
    if stage.bounds:  # a row that is skipped would hold back the end of the one before
        return False
    address = ix.flatten(stage.store.index, stage.store.array.shape)
    rank, length = len(stage.spans), min(len(stage.spans[-1]), group.tile[-1])
    if ix.slope(address, ix.axis_name(rank - 1)) != 1:
        return False
    continues = ix.slope(address, ix.axis_name(rank - 2)) == length and stage not in group.rings
    continues &= group.schedule.jam == 1 or group.schedule.jam_axis < rank - 2
    shortest = SHORTEST_SERIES_ROW if continues else SHORTEST_LONE_ROW
    return length * stage.dtype.itemsize >= shortest


def is_streamed(group: Group, stage: Stage) -> bool:
    return group.schedule.nontemporal and can_bypass_cache(group, stage)


class Prefetch(NamedTuple):
    """One `share`th of a row, fetched in step with a nest's own row, which starts at `address`."""

    array: Array
    address: Expr  # a function of the group's position, but for the row's own axis
    share: int


class _Stream(NamedTuple):
    """The row that the front touches, as `start + offset + slopes . position`."""

    array: Array
    start: Expr
    slopes: Shape
    offset: int


def prefetches(group: Group, target: Target) -> dict[Nest, list[Prefetch]]:
    """Spread the fetching of the next front's rows evenly over this front's work.

    Otherwise memory rests while the inner nests compute, and they rest while the first one waits.
    """
    if not group.schedule.prefetch or group.extents[0] == 1:
        return {}
    streams = _leading(group, target)
    loads = {
        nest: 0.0
        for nest in group.nests
        if group.is_covered_by(nest) and not nest.stages[0].is_reduction
    }
    if not streams or not loads:
        return {}
    share = min(MOST_SHARES, 1 << (len(loads) // len(streams)).bit_length() >> 1) or 1
    found: dict[Nest, list[Prefetch]] = defaultdict(list)
    for stream, part in itertools.product(streams, range(share)):
        nest = min(loads, key=lambda n: (len(found[n]) + 0.5) / sum(s.cost for s in n.stages))
        row = ix.total(zip(nest.position[:-1], stream.slopes, strict=False), stream.offset)
        ahead = (nest.lag + group.stride) * stream.slopes[0] + part * group.tile[-1] // share
        found[nest].append(Prefetch(stream.array, stream.start + row + ahead, share))
    return found


def _leading(group: Group, target: Target) -> list[_Stream]:
    """Of rows that follow each other down an array, only the first comes from memory."""
    ordered = [s for s in _streams(group, target) if s.slopes[-1] == 1 and s.slopes[0] > 0]
    return [
        stream
        for stream, later in itertools.zip_longest(ordered, ordered[1:])
        if not later
        or later[:3] != stream[:3]
        or later.offset - stream.offset > FOLLOWING * stream.slopes[0]
    ]


class Crossing(NamedTuple):
    """A read at `start + slopes . position`, whose rows cut across its array."""

    array: Array
    start: Expr
    slopes: Shape


def is_one_block(group: Group, tile: Shape, across: int, target: Target) -> bool:
    """Whether a tile has whole rows of an array that it reads across, and they fit the cache."""
    nbytes = math.prod(tile) * group.stages[-1].dtype.itemsize
    return tile[across] == group.extents[across] and nbytes <= target.cache // 2


def transposed_blocks(group: Group, target: Target) -> list[Crossing]:
    """What each tile fetches before it starts. Hardware foresees no read that cuts across rows."""
    found = {
        stream[:3]: Crossing(stream.array, stream.start + stream.offset, stream.slopes)
        for stream in (_streams(group, target) if group.schedule.prefetch else ())
        for across, slope in enumerate(stream.slopes)
        if 0 < abs(slope) <= SHORT_ROW and abs(stream.slopes[-1]) > LONGEST_RECORD
        if is_one_block(group, group.tile, across, target)
    }
    return [*found.values()]


def _streams(group: Group, target: Target) -> list[_Stream]:
    """Those of the arrays that are too large for a core's own cache, in order."""
    found = set()
    for nest in group.nests:
        for stage in nest.stages:
            uses = [(a.source, a.index, a.guards) for a in stage.accesses]
            if stage.store and not is_streamed(group, stage):
                uses.append((stage.store.array, stage.store.index, frozenset()))
            for array, index, guards in uses:
                if isinstance(array, Array) and array.nbytes >= target.cache:
                    found.add(_stream(group, nest, stage, array, index, guards))
    return sorted(filter(None, found), key=lambda s: (s.array.serial, s.slopes, s.offset))


def _stream(
    group: Group, nest: Nest, stage: Stage, array: Array, index: Index, guards: Iterable[Expr]
) -> _Stream | None:
    """Edges do not matter to a hint, so an access is taken to be as it is in the middle."""
    names = [*box_of(stage.spans), *([REDUCTION_VARIABLE] if stage.reduces_row else [])]
    if len(names) != len(group.extents):
        return None
    middle = [(span.start + span.stop) // 2 for span in nest.spans]

    def at_middle(x: Expr, moved: int = -1) -> Expr:
        places = (ix.const(i + 2 * (axis == moved)) for axis, i in enumerate(middle))
        return ix.substitute(x, dict(zip(names, places, strict=True)))

    address = ix.flatten(index, array.shape)
    here = at_middle(address)
    steps = [at_middle(address, axis) - here for axis in range(len(names))]
    if not here.is_affine or any(at_middle(guard) is ix.FALSE for guard in guards):
        return None
    slopes = tuple(step.constant // 2 for step in steps)
    if REDUCTION_VARIABLE in here.names:
        return None
    offset = here.constant - sum(map(operator.mul, slopes, middle)) - nest.lag * slopes[0]
    return _Stream(array, here - here.constant, slopes, offset)
