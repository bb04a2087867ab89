"""How a stage reaches memory: directly, by way of its ring, or bypassing the cache."""

from __future__ import annotations

import math

from stridewise import index as ix
from stridewise.index import Shape
from stridewise.limits import SHORTEST_LONE_ROW, SHORTEST_SERIES_ROW
from stridewise.schedule.plan import Group, Nest
from stridewise.stages.intervals import NOWHERE_ELSE
from stridewise.stages.stage import Stage
from stridewise.stages.terms import Outside
from stridewise.target import OPERATIONS, Target


def can_bypass_cache(group: Group, stage: Stage) -> bool:
    """Whether a stage's rows are long enough to be written without reading their lines first."""
    if not stage.store or stage.is_update or not stage.spans or stage in group.per_row:
        return False
    if stage.store.array in group.recycled:  # Its lines have just been read.
        return False
    if stage.is_contraction:  # it makes pieces of several rows at a time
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


def may_stream_outside(group: Group, stage: Stage) -> bool:
    """Whether a tile kernel's store should bypass the cache, if its argument turns out to be large.

    The store should not if each row would leave partial lines, or if other stages can hide the
    fetching.
    """
    if not (stage.store and isinstance(stage.store.array, Outside)):
        return False
    is_short = len(stage.spans) > 1 and stage.shape[-1] * stage.dtype.itemsize < SHORTEST_LONE_ROW
    return (
        not is_short and group.work - stage.volume * stage.cost <= OPERATIONS.fetch * stage.volume
    )


def is_flushed(group: Group, nest: Nest, stage: Stage) -> bool:
    """Whether a stored stage is made in its ring, and copied to memory when a row is finished.

    That is needed where a tile computes more than it owns, or still reads what it overwrites.
    """
    if not stage.store or stage.is_update or stage.is_contraction:
        return False
    beyond = any(group.is_cut(k) and halo != NOWHERE_ELSE for k, halo in enumerate(nest.halo))
    return (
        is_streamed(group, stage)
        or group.overwrites
        or beyond
        or (group.is_cut(len(group.extents) - 1) and bool(group.rings))
    )


def is_one_block(group: Group, tile: Shape, across: int, target: Target) -> bool:
    """Whether a tile has whole rows of an array that it reads across, and they fit the cache."""
    nbytes = math.prod(tile) * group.stages[-1].dtype.itemsize
    return tile[across] == group.extents[across] and nbytes <= target.cache // 2
