"""A later pass over a list computes again what costs less than its trip through memory.

Which values to keep is a minimum cut. Cell numbers and weights that follow from a particle's
position, say, are cheaper to compute again than to store for each particle.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from stridewise.index import Index
from stridewise.stages import terms
from stridewise.stages.lists import is_gather, is_in_step, lists_in, passes_over
from stridewise.stages.stage import Node, Stage
from stridewise.stages.terms import Source, Term
from stridewise.target import Target

ROUND_TRIP = 3  # times that a stored byte moves: its line is fetched, written back, and read
LIVE_BYTES = 32  # that a pass typically touches for each element
NEVER = 1 << 24  # picoseconds an element
_EARLIER, _LATER = "earlier", "later"


def rematerialize(stages: list[Stage], others: Sequence[Node], target: Target) -> list[Stage]:
    for shape in lists_in(stages):
        if (nbytes := LIVE_BYTES * math.prod(shape)) <= target.cache:
            continue
        rates = target.rates
        byte = rates.memory_byte if nbytes > target.shared_cache else rates.shared_byte
        passes = passes_over(shape, [*stages, *others])
        while len(passes) > 1:
            later = passes.pop()
            movable = [s for each in passes for s in each if not (s.store or s.is_reduction)]
            chosen = _cheaper_again(later, movable, stages, byte, target)
            stages = _with_copies(stages, chosen, later)
    return stages


def _cheaper_again(
    later: Sequence[Stage],
    movable: Sequence[Stage],
    stages: Sequence[Stage],
    byte: float,
    target: Target,
) -> list[Stage]:
    """Those of the `movable` stages that a later pass should compute for itself."""
    readers: dict[Source, set[Stage]] = defaultdict(set)
    for stage in stages:
        for source in stage.reads:
            readers[source].add(stage)
    overwritten = {stage.store.base for stage in stages if stage.store}
    edges: dict[tuple[Hashable, Hashable], float] = {}  # nanoseconds for each element
    wanted: set[Source] = set()

    def feed(reader: Stage, node: Hashable) -> None:
        for access in reader.accesses:
            source, value = access.source, (access.source, access.index)
            if is_in_step(reader, access) and source in movable:
                wanted.add(source)
                edges[(source, _LATER), node] = math.inf
            elif source in overwritten and node is not _LATER:
                edges[_EARLIER, node] = math.inf
            elif not is_gather(access) and source.size >= reader.volume:
                edges[_EARLIER, value] = byte * source.dtype.itemsize
                edges[value, node] = math.inf

    for stage in later:
        feed(stage, _LATER)
    only_later, cone = set(later), []
    for stage in (stage for stage in reversed(movable) if stage in wanted):
        cone.append(stage)
        feed(stage, stage)
        edges[stage, (stage, _LATER)] = ROUND_TRIP * byte * stage.dtype.itemsize
        if readers[stage] <= only_later:
            only_later.add(stage)
        else:
            lanes = target.vector_bytes / max(4, stage.dtype.itemsize)
            work = stage.cost * target.rates.arithmetic / lanes
            edges[_EARLIER, stage] = edges.get((_EARLIER, stage), 0) + work
    kept = _side_of(_EARLIER, edges) if cone else set()
    return [stage for stage in reversed(cone) if stage not in kept]


def _side_of(source: Hashable, edges: Mapping[tuple[Hashable, Hashable], float]) -> set[Hashable]:
    """The nodes that the cheapest cut leaves with the source."""
    from scipy.sparse import csgraph, csr_array

    nodes = [*dict.fromkeys([source, _LATER, *(node for edge in edges for node in edge)])]
    numbers = {node: number for number, node in enumerate(nodes)}
    ends = np.array([[numbers[node] for node in edge] for edge in edges], np.int32).T
    costs = np.minimum(1000 * np.array([*edges.values()]), NEVER).astype(np.int32)
    capacity = csr_array((costs, tuple(ends)), shape=(len(nodes), len(nodes)))
    left = capacity - csgraph.maximum_flow(capacity, 0, 1).flow
    return {nodes[k] for k in csgraph.breadth_first_order(left > 0, 0, return_predecessors=False)}


def _with_copies(stages: list[Stage], chosen: list[Stage], later: Sequence[Stage]) -> list[Stage]:
    """Each copy waits for all that its pass does, or it would be scheduled with the original."""
    if not chosen:
        return stages
    after = [a.source for stage in later for a in stage.accesses if not is_in_step(stage, a)]
    copies: dict[Source, Stage] = {}

    def redirect(reader: Stage) -> None:
        near = {(a.source, a.index) for a in reader.accesses if is_in_step(reader, a)}

        def fetch(source: Source, index: Index) -> Term:
            is_copied = source in copies and (source, index) in near
            return terms.read(copies[source] if is_copied else source, index)

        reader.transform(terms.Redirection(fetch))

    for stage in chosen:
        copy = Stage(stage.spans, stage.body)
        redirect(copy)
        copies[stage], copy.op, copy.after = copy, stage.op, tuple(dict.fromkeys(after))
    for stage in later:
        redirect(stage)
    needed: list[Stage] = []
    read: set[Source] = set()
    for original in reversed(stages):
        for stage in filter(None, (copies.get(original), original)):
            if stage.store or stage in read:
                needed.append(stage)
                read.update(stage.reads)
    return needed[::-1]
