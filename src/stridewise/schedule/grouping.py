"""Putting a block's nodes in order, and gathering its stages into fusion groups on the way.

1. Take the most urgent node of those whose operands are ready. If it is a stage, open a group.
2. Offer that group each stage that is ready, or becomes so, until it has refused them all.

For `a = f(x); s = sum(a); b = a / s`, the group of `a` takes `s`. It refuses `b`, which needs all
of the sum, so `b` opens the next group.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from stridewise.limits import FAR
from stridewise.schedule.fusion import AnyOpenGroup
from stridewise.stages.stage import Control, Node, Routine, Stage
from stridewise.stages.terms import Array, Source


class Dependences:
    """The nodes that a block's results and effects need, and which of them may run next."""

    def __init__(self, nodes: Sequence[Node], results: Sequence[Array]) -> None:
        makers: dict[Source, list[Node]] = defaultdict(list)
        for node in nodes:
            for source in (*node.writes, node) if isinstance(node, Stage) else node.writes:
                makers[source].append(node)
        ordered = [node for node in nodes if node.sequence is not None]
        ordered.sort(key=lambda node: node.sequence or 0)
        self._waits: dict[Node, set[Node]] = {}
        pending = [*ordered, *(node for array in results for node in makers[array])]
        while pending:
            if (node := pending.pop()) not in self._waits:
                self._waits[node] = {maker for source in node.reads for maker in makers[source]}
                pending += self._waits[node]
        for earlier, later in itertools.pairwise(ordered):
            self._waits[later].add(earlier)
        self.nodes = [node for node in nodes if node in self._waits]
        for stage in (node for node in self.nodes if isinstance(node, Stage)):
            earlier_ones = (maker for source in stage.after for maker in makers[source])
            self._waits[stage].update(maker for maker in earlier_ones if maker in self._waits)
        self.readers: dict[Source, list[Node]] = defaultdict(list)
        self._followers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for source in node.reads:
                self.readers[source].append(node)
            for maker in self._waits[node]:
                self._followers[maker].append(node)
        self.ready = [node for node in self.nodes if not self._waits[node]]
        self.order: dict[Node, int] = {}  # each taken node's place in the order

    def take(self, node: Node) -> None:
        self.ready.remove(node)
        self.order[node] = len(self.order)
        for follower in self._followers[node]:
            self._waits[follower].remove(node)
            if not self._waits[follower]:
                self.ready.append(follower)

    def is_early(self, node: Node) -> bool:
        """Whether a node would update an array that others have yet to read, forcing a copy."""
        bases: Iterable[Source] = ()
        if isinstance(node, Control):
            bases = filter(None, node.initials)
        elif isinstance(node, Stage) and node.is_update:
            bases = node.reads[-1:]
        others = (reader for base in bases for reader in self.readers[base] if reader is not node)
        return any(reader not in self.order for reader in others)


def in_order(
    dependences: Dependences, open_group: Callable[[Stage], AnyOpenGroup]
) -> list[AnyOpenGroup | Control | Routine]:
    """The steps of a block, by list scheduling."""
    steps: list[AnyOpenGroup | Control | Routine] = []
    ready, is_early = dependences.ready, dependences.is_early
    while ready:
        first = min(ready, key=lambda node: (is_early(node), *_urgency(node)))
        dependences.take(first)
        if not isinstance(first, Stage):
            steps.append(first)
            continue
        steps.append(group := open_group(first))
        refused, largest = set[Node](), first.volume
        while stage := next(
            (n for n in ready if isinstance(n, Stage) and n not in refused and not is_early(n)),
            None,
        ):
            if group.admit(stage):
                dependences.take(stage)
                if stage.volume > FAR * largest:  # What did not suit a slab may suit its grid.
                    refused.clear()
                largest = max(largest, stage.volume)
            else:
                refused.add(stage)
    assert len(dependences.order) == len(dependences.nodes), "some nodes wait for each other"
    return steps


def _urgency(node: Node) -> tuple[bool, int]:
    """A sort key. Fills and small stages go first, so a large one is ready to join its group."""
    if not isinstance(node, Stage):
        return True, 0
    return False, node.visits if node.reads else 0
