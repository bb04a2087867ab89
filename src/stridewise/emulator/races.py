"""Finding data races: two agents access one address, one of them writes, and nothing orders them.

Where there are none, every order in which the agents might run gives the same result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stridewise.ir.types import NDArray


class Access(NamedTuple):
    """One instruction's. Two with the same nonzero `exemption` do not race."""

    agents: NDArray  # threads or blocks, by number
    offsets: NDArray
    size: int
    writes: bool
    exemption: int


def find_race(accesses: Sequence[Access], width: int | None = None) -> tuple[int, int] | None:
    """Two agents that race. With a `width`, only those in one group of so many are compared."""
    if not any(access.writes for access in accesses):
        return None
    unit = min(access.size for access in accesses)
    sizes, writes, exemptions = np.repeat(
        np.array([access[2:] for access in accesses]).T, [len(x.agents) for x in accesses], 1
    )
    # Each access is cut into cells of one size, so that two overlap only if they share a cell.
    counts = sizes // unit
    which = np.repeat(np.arange(len(counts)), counts)
    firsts = np.concatenate([x.offsets for x in accesses]) // unit - (counts.cumsum() - counts)
    cells = firsts[which] + np.arange(len(which))
    agents = np.concatenate([x.agents for x in accesses])
    if width:
        cells += agents[which] // width * (cells.max() + 1)
    order = np.argsort(cells)
    starts, which = np.flatnonzero(np.diff(cells[order], prepend=-1)), which[order]

    def extremes(column: NDArray) -> tuple[NDArray, NDArray]:
        ordered = column[which]
        return np.minimum.reduceat(ordered, starts), np.maximum.reduceat(ordered, starts)

    first, last = extremes(agents)
    if (first == last).all():
        return None
    (_, written), (least, most) = extremes(writes), extremes(exemptions)
    races = np.flatnonzero((first != last) & (written > 0) & ((least != most) | (least == 0)))
    return (int(first[races[0]]), int(last[races[0]])) if races.size else None
