"""Traffic to memory: which stores bypass the cache, and which reads are fetched ahead."""

from __future__ import annotations

from stridewise import index as ix
from stridewise.index import Expr
from stridewise.loops.plan import Nest, Stage, Sweep
from stridewise.loops.target import Target
from stridewise.loops.terms import Array

SHORTEST_SERIES_ROW = 128  # bytes of a row that continues the one before it
SHORTEST_LONE_ROW = 2048  # bytes of one that does not, and so begins and ends in partial lines
HARDWARE_STREAMS = 12  # up to this many, the processor's own prefetcher keeps up
AHEAD = 512  # bytes


def is_streamed(sweep: Sweep, stage: Stage, target: Target) -> bool:
    """A result too large to stay in the cache need not be read into it first."""
    if not stage.store or stage.is_update or not stage.spans or stage in sweep.per_row:
        return False
    address = ix.flatten(stage.store.index, stage.store.array.shape)
    rank, length = len(stage.spans), len(stage.spans[-1])
    if ix.slope(address, ix.axis_name(rank - 1)) != 1:
        return False
    continues = ix.slope(address, ix.axis_name(rank - 2)) == length and stage not in sweep.rings
    shortest = SHORTEST_SERIES_ROW if continues else SHORTEST_LONE_ROW
    written = sum(other.volume * other.dtype.itemsize for other in sweep.stages if other.store)
    return written >= target.streaming_from and length * stage.dtype.itemsize >= shortest


def prefetches(sweep: Sweep, target: Target) -> dict[Nest, list[tuple[Array, Expr]]]:
    """With many streams, each is fetched ahead by the last nest that reads it at the front."""
    streams: dict[tuple[Array, Expr], tuple[Nest, Expr]] = {}
    for nest in sweep.nests:
        for stage in nest.stages:
            for access in stage.accesses:
                array = access.source
                if (
                    isinstance(array, Array)
                    and array.nbytes >= target.cache
                    and stage.spans
                    and not stage.is_fold
                ):
                    address = ix.flatten(access.index, array.shape)
                    if (
                        address.is_affine
                        and ix.slope(address, ix.axis_name(len(stage.spans) - 1)) == 1
                    ):
                        stream = array, address - address.constant % (1 << 16)
                        if stream not in streams or streams[stream][0].lag >= nest.lag:
                            streams[stream] = nest, address + AHEAD // array.dtype.itemsize
    found: dict[Nest, list[tuple[Array, Expr]]] = {}
    if (
        len(streams) > HARDWARE_STREAMS
        and sum(a.nbytes for a in {a for a, _ in streams}) >= target.streaming_from
    ):
        for (array, _), (nest, address) in streams.items():
            found.setdefault(nest, []).append((array, address))
    return found
