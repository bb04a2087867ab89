"""Putting stages, loops and branches in order, with as few sweeps as possible."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from stridewise import index as ix
from stridewise.index import Index
from stridewise.loops import terms
from stridewise.loops.gpu.grouping import OpenKernel
from stridewise.loops.plan import Branch, Loop, Node, Routine, Stage, Step, Store, Sweep
from stridewise.loops.sweeps import arrange
from stridewise.loops.target import Target
from stridewise.loops.terms import Array, Source, Term

MOST_OVERLAP = 0.6  # beyond this share of repeated work, a trip through memory is cheaper


class _OpenSweep:
    def __init__(
        self,
        first: Stage,
        target: Target,
        readers: dict[Source, list[Node]],
        results: Sequence[Array],
    ) -> None:
        self.target, self.readers, self.results = target, readers, results
        self.stages = [first]
        self.per_row = {first} if first.folds_row else set()
        self.rank = len(first.spans) + first.folds_row
        self.largest = first
        self.writers = dict.fromkeys(first.writes, first)

    def admit(self, stage: Stage) -> bool:
        if stage.turn is not None and any(other.turn is not None for other in self.stages):
            return False
        inner = [access for access in stage.accesses if access.source in self.stages]
        per_row = stage.folds_row or (len(stage.spans) < self.rank and bool(inner))
        if len(stage.spans) + per_row != self.rank or (per_row and stage.is_update):
            return False
        if per_row and not stage.folds_row and not self._feeds_rows(stage):
            return False  # one element at a time here, and in vectors in a later sweep
        if any(access.source in self.writers for access in stage.accesses) or not self._may_write(
            stage
        ):
            return False
        pairs = zip(stage.shape, self.largest.shape, strict=False)
        if not inner and any(abs(a - b) > 8 + max(a, b) // 8 for a, b in pairs):
            return False
        marked = self.per_row | {stage} if per_row else self.per_row
        in_step = all(access.index == stage.position for access in inner) and not per_row
        if not (in_step and any(stage.spans == other.spans for other in self.stages)):
            sweep = arrange([*self.stages, stage], marked, self.target)
            if not sweep or (
                inner
                and (sweep.ring_bytes > self.target.ring_budget or sweep.overlap > MOST_OVERLAP)
            ):
                return False
        self.stages.append(stage)
        self.per_row, self.largest = marked, max(self.largest, stage, key=lambda s: s.volume)
        self.writers.update(dict.fromkeys(stage.writes, stage))
        return True

    def finish(self) -> Sweep:
        sweep = arrange(self.stages, self.per_row, self.target)
        assert sweep
        return sweep

    def _feeds_rows(self, stage: Stage) -> bool:
        """Whether a stage with whole rows reads this one, which has one element for each."""
        seen, pending = {stage}, [stage]
        while pending:
            for reader in self.readers[pending.pop()]:
                if isinstance(reader, Stage) and reader not in seen:
                    if len(reader.spans) + reader.folds_row == self.rank:
                        return True
                    seen.add(reader)
                    pending += [reader] if len(reader.spans) == len(stage.spans) else []
        return False

    def _may_write(self, stage: Stage) -> bool:
        """An update comes after all that reads its base, unless the two commute."""
        if not stage.store or not (base := stage.store.base):
            return True
        if any(reader in self.stages for reader in self.readers[base]):
            return False
        while base and (earlier := self.writers.get(base)):
            assert earlier.store
            if (
                not earlier.is_update
                or len(self.readers[base]) + (base in self.results) > 1
                or not (stage.store.run or _disjoint(earlier, stage))
            ):
                return False
            base = earlier.store.base
        return True


_Group = _OpenSweep | OpenKernel


def _disjoint(a: Stage, b: Stage) -> bool:
    """Whether, along some axis, two updates are each at one place, and the places differ."""
    assert a.store and b.store
    own = {ix.axis_name(axis) for axis in range(max(len(a.spans), len(b.spans)))}
    pairs = zip(a.store.index, b.store.index, strict=True)
    return any(own.isdisjoint(x.names | y.names) and ix.equal(x, y) is ix.FALSE for x, y in pairs)


def schedule(
    nodes: Sequence[Node], results: Sequence[Array], target: Target
) -> tuple[list[Step], list[Stage]]:
    """The steps, and the stages that had to be stored whole because a later sweep reads them."""
    groups = _grouped(nodes, results, target)
    spilled = _route_through_memory([group for group in groups if isinstance(group, _Group)])
    return [group.finish() if isinstance(group, _Group) else group for group in groups], spilled


def _grouped(
    nodes: Sequence[Node], results: Sequence[Array], target: Target
) -> list[_Group | Loop | Branch | Routine]:
    makers: dict[Source, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in (*node.writes, node) if isinstance(node, Stage) else node.writes:
            makers[source].append(node)
    waits: dict[Node, set[Node]] = {}
    ordered = sorted((node for node in nodes if node.turn is not None), key=lambda n: n.turn or 0)
    pending = [*ordered, *(node for array in results for node in makers[array])]
    while pending:
        if (node := pending.pop()) not in waits:
            waits[node] = {maker for source in node.reads for maker in makers[source]}
            pending += waits[node]
    for earlier, later in itertools.pairwise(ordered):
        waits[later].add(earlier)
    nodes = [node for node in nodes if node in waits]
    readers: dict[Source, list[Node]] = defaultdict(list)
    followers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in node.reads:
            readers[source].append(node)
        for maker in waits[node]:
            followers[maker].append(node)
    ready = [node for node in nodes if not waits[node]]
    done: set[Node] = set()

    def take(node: Node) -> None:
        ready.remove(node)
        done.add(node)
        for follower in followers[node]:
            waits[follower].remove(node)
            if not waits[follower]:
                ready.append(follower)

    def is_early(node: Node) -> bool:
        """An update that goes before other readers of its base costs a copy of it."""
        bases: Iterable[Source] = ()
        if isinstance(node, Loop):
            bases = filter(None, node.initials)
        elif isinstance(node, Stage) and node.is_update:
            bases = node.reads[-1:]
        return any(
            reader not in done and reader is not node for base in bases for reader in readers[base]
        )

    groups: list[_Group | Loop | Branch | Routine] = []
    while ready:
        first = min(ready, key=lambda node: (is_early(node), *_urgency(node)))
        take(first)
        if not isinstance(first, Stage):
            groups.append(first)
            continue
        sweep = (
            OpenKernel(first, results)
            if target.gpu
            else _OpenSweep(first, target, readers, results)
        )
        groups.append(sweep)
        refused: set[Node] = set()
        while stage := next(
            (n for n in ready if isinstance(n, Stage) and n not in refused and not is_early(n)),
            None,
        ):
            if sweep.admit(stage):
                take(stage)
            else:
                refused.add(stage)
    return groups


def _urgency(node: Node) -> tuple[bool, int]:
    """Fills and small stages go first: a large one that waits for them could not join its sweep."""
    if not isinstance(node, Stage):
        return True, 0
    return False, node.visits if node.reads else 0


def _route_through_memory(sweeps: list[_Group]) -> list[Stage]:
    """Store what other sweeps read of each stage, and send their reads there."""
    home: dict[Source, _Group] = {stage: sweep for sweep in sweeps for stage in sweep.stages}
    wanted: dict[Stage, list[Index]] = defaultdict(list)
    for sweep in sweeps:
        for access in (access for stage in sweep.stages for access in stage.accesses):
            if isinstance(access.source, Stage) and home[access.source] is not sweep:
                wanted[access.source].append(access.index)
    places: dict[Source, Store] = {}
    spilled = []
    for stage, indices in wanted.items():
        if not stage.store:
            keeper = _keeper(stage, indices)
            if keeper is stage:
                spilled.append(stage)
            else:
                home[stage].stages.append(keeper)
                home[stage].per_row |= {keeper} if stage in home[stage].per_row else set()
            index = tuple(
                i - span.start
                for i, span in zip(ix.position(stage.shape), keeper.spans, strict=True)
            )
            places[stage] = Store(Array(tuple(map(len, keeper.spans)), stage.dtype), index)
            keeper.redefine(
                keeper.body, Store(places[stage].array, ix.compose(index, keeper.position))
            )
        else:
            places[stage] = stage.store
    for sweep in sweeps:

        def fetch(source: Source, index: Index, sweep: _Group = sweep) -> Term:
            if home.get(source, sweep) is sweep:
                return terms.read(source, index)
            return terms.read(places[source].array, ix.compose(places[source].index, index))

        redirect = terms.Redirection(fetch)
        for stage in sweep.stages:
            if any(home.get(access.source, sweep) is not sweep for access in stage.accesses):
                stage.transform(redirect)
    return spilled


def _keeper(stage: Stage, indices: list[Index]) -> Stage:
    """The stage itself, or if little of it is wanted, a new one that copies that part."""
    spans = []
    for extent, column in zip(stage.shape, zip(*indices, strict=True), strict=True):
        first = min(max(0, min(x.lo for x in column)), extent - 1)
        spans.append(range(first, max(first + 1, min(extent, max(x.hi for x in column) + 1))))
    part = Stage(tuple(spans), stage.body)
    if 8 * part.volume > stage.volume:
        return stage
    part.redefine(terms.read(stage, part.position), None)
    return part
