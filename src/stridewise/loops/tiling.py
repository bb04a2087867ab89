"""Tile sizes: small enough for the cache and for all threads, large enough that overlap is cheap."""

from __future__ import annotations

import math
from collections import defaultdict

from stridewise import index as ix
from stridewise.index import Expr
from stridewise.loops.plan import Sweep, framed
from stridewise.loops.target import Target
from stridewise.loops.terms import Array, Source

ROW_UNIT = 64  # elements; a row is cut at multiples of this
TASKS_A_THREAD = 8


def choose_tiles(sweep: Sweep, target: Target) -> None:
    rank, extents = len(sweep.extents), sweep.extents
    halos = [
        max(n.reach[k].high for n in sweep.nests) - min(n.reach[k].low for n in sweep.nests)
        for k in range(rank)
    ]
    cuttable = [all(gaps[k] for gaps in sweep.distances.values()) for k in range(rank)]
    cuttable[-1] &= not sweep.per_row
    tile, reused = list(extents), _reused_bytes(sweep)
    kept = sum(
        rows * stage.dtype.itemsize
        for stage, rows in sweep.rings.items()
        if stage not in sweep.per_row
    )

    def plane() -> int:
        return math.prod(n + (halos[k] if n < extents[k] else 0) for k, n in enumerate(tile) if k)

    def shrink(axis: int, least: int) -> bool:
        """Cut into about a third more tiles, if that leaves them this long."""
        count = -(-extents[axis] // tile[axis])
        size = min(tile[axis] - 1, -(-extents[axis] // (count + 1 + count // 3)))
        if axis == rank - 1 and target.shortest_row >= ROW_UNIT:
            size = min(-(-size // ROW_UNIT), (tile[axis] - 1) // ROW_UNIT) * ROW_UNIT
        if cuttable[axis] and size >= max(
            least, halos[axis] + 1, target.shortest_row if axis == rank - 1 else 1
        ):
            tile[axis] = size
            return True
        return False

    while tile[-1] > 4 * target.shortest_row and shrink(rank - 1, 16 * halos[-1]):
        pass
    for slack in 12, 6:
        for axis in range(1, rank):
            while (kept + reused) * plane() > target.cache * 3 // 4 and shrink(
                axis, slack * halos[axis]
            ):
                pass
    for axis in range(1, rank):
        while kept * plane() > target.ring_budget and shrink(axis, 2 * halos[axis]):
            pass

    ordered = _first_ordered_axis(sweep)
    work = sweep.work * 4 // target.vector_bytes
    threads = min(target.threads, work // target.task_work)

    def tasks() -> int:
        return math.prod(-(-extents[k] // tile[k]) for k in range(ordered))

    for wanted, slack in (TASKS_A_THREAD * threads, 48), (threads, 8), (threads, 2):
        for axis in range(ordered) if threads > 1 else ():
            while tasks() < wanted and shrink(axis, slack * halos[axis]):
                pass
    if ordered and threads > 1 and tasks() % threads and tasks() < TASKS_A_THREAD * threads:
        _balance(tile, extents, halos[0], threads, tasks())
    sweep.tile, sweep.ring_bytes = tuple(tile), kept * plane()
    in_order = math.prod(sweep.counts[ordered:])
    sweep.grain = in_order * (
        max(1, tasks() // (4 * TASKS_A_THREAD * threads)) if threads > 1 else tasks()
    )
    extra = (
        sum(s.cost * s.volume for s in nest.stages)
        * (
            math.prod(
                1 + nest.reach[k].width / tile[k] for k in range(rank) if tile[k] < extents[k]
            )
            - 1
        )
        for nest in sweep.nests
    )
    sweep.overlap = sum(extra) / sweep.work


def _balance(
    tile: list[int], extents: tuple[int, ...], halo: int, threads: int, tasks: int
) -> None:
    """With few tiles, a number that the threads divide matters more than a little overlap."""
    count = -(-extents[0] // tile[0])
    others = tasks // count
    count += -count % (threads // math.gcd(threads, others))
    if extents[0] // count > 4 * halo:
        tile[0] = -(-extents[0] // count)


def _reused_bytes(sweep: Sweep) -> int:
    """For each element of a plane: the bytes of memory that later fronts read again."""
    rows: dict[tuple[Source, tuple[Expr, ...]], set[Expr]] = defaultdict(set)
    for nest in sweep.nests:
        for stage in nest.stages if len(nest.stages[0].spans) > 1 else ():
            for access in stage.accesses:
                moving = [k for k, x in enumerate(access.index) if ix.axis_name(0) in x.names]
                if isinstance(access.source, Array) and len(moving) == 1 < len(access.index):
                    rows[access.source, access.index[: moving[0]]].add(
                        access.index[moving[0]] - nest.lag
                    )
    return sum(
        min(len(found), 8) * array.dtype.itemsize
        for (array, _), found in rows.items()
        if len(found) > 1
    )


def _first_ordered_axis(sweep: Sweep) -> int:
    """From this axis on, two tiles might update one element, so one thread takes them in order."""
    first = len(sweep.extents)
    for stage in sweep.stages:
        if stage.store and stage.is_update:
            own = {ix.axis_name(k) for k in range(len(stage.spans))}
            told_apart = {
                name
                for x in stage.store.index
                for name in own
                if x.names & own == {name} and ix.slope(x, name)
            }
            safe = framed(
                tuple(ix.axis_name(k) in told_apart for k in range(len(stage.spans))), True, False
            )
            first = min(first, (*safe, False).index(False))
    return first
