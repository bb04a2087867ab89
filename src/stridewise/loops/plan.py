"""The data that scheduling makes: stages, and a tree of sweeps, loops and branches."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from stridewise import index as ix
from stridewise.index import Expr, Index, Shape
from stridewise.ir import OpKind
from stridewise.loops.intervals import Interval
from stridewise.loops.terms import (
    Access,
    Array,
    Fold,
    Outside,
    Redirection,
    Source,
    Term,
    accesses,
    operations,
)

Spans: TypeAlias = tuple[range, ...]
# A place in the order that a tile kernel's effects must keep. None lets the data flow decide.
Turn: TypeAlias = int | None
T = TypeVar("T")

LARGEST_LOCAL = 256  # bytes of an array that lives on the stack, and so mostly in registers


def box_of(spans: Spans) -> dict[str, range]:
    return {ix.axis_name(axis): span for axis, span in enumerate(spans)}


def spans_of(shape: Shape) -> Spans:
    return tuple(map(range, shape))


def framed(items: tuple[T, ...], unit: T, per_row: bool) -> tuple[T, ...]:
    """A stage's axes as a sweep's, which are at least two and end with the row."""
    items = (*items, unit) if per_row else items
    return (unit,) * (2 - len(items)) + items


@dataclass(frozen=True)
class Store:
    """Where a stage's element goes. With a `base`, the array is that one with these changes."""

    array: Array
    index: Index
    base: Array | None = None
    guard: Expr = ix.TRUE
    run: int = 0  # if given: updates commute, and only those in one run of the first axis collide


class Stage(Source):
    """A value that is kept: in registers, in a ring of rows, or in memory."""

    def __init__(
        self, spans: Spans, body: Term, store: Store | None = None, turn: Turn = None
    ) -> None:
        super().__init__(tuple(span.stop for span in spans), body.dtype)
        self.spans, self.store, self.turn = spans, store, turn
        self.position = tuple(ix.narrowing(box_of(spans)).values())
        self.volume = math.prod(map(len, spans))
        self.body = body

    def redefine(self, body: Term, store: Store | None) -> None:
        self.body, self.store = body, store
        vars(self).pop("accesses", None)
        vars(self).pop("cost", None)

    def transform(self, change: Redirection) -> None:
        store = self.store
        if store and self.is_update:
            index = tuple(map(change.expr, store.index))
            store = dataclasses.replace(store, index=index, guard=change.expr(store.guard))
        self.redefine(change(self.body), store)

    @functools.cached_property
    def accesses(self) -> list[Access]:
        store = self.store
        found = accesses(self.body, (*store.index, store.guard) if store else ())
        return [access for access in found if not (store and access.source is store.array)]

    @functools.cached_property
    def cost(self) -> int:
        return 1 + operations(self.body)

    @property
    def visits(self) -> int:
        """How often each of its reads is made."""
        return self.volume * (self.body.count.hi if isinstance(self.body, Fold) else 1)

    @property
    def is_update(self) -> bool:
        return bool(self.store and (self.store.base or isinstance(self.store.array, Outside)))

    @property
    def told_apart(self) -> tuple[bool, ...]:
        """For each axis: whether elements that differ along it are stored in different places."""
        own, index = box_of(self.spans), self.store.index if self.store else ()
        return tuple(
            any(x.names & own.keys() == {n} and ix.slope(x, n) for x in index) for n in own
        )

    @property
    def is_fold(self) -> bool:
        return isinstance(self.body, Fold)

    @property
    def folds_row(self) -> bool:
        return isinstance(self.body, Fold) and self.body.along_row

    @property
    def reads(self) -> list[Source]:
        base = [self.store.base] if self.store and self.store.base else []
        return [*dict.fromkeys(access.source for access in self.accesses), *base]

    @property
    def writes(self) -> list[Array]:
        return (
            [self.store.array] if self.store and not isinstance(self.store.array, Outside) else []
        )


@dataclass(eq=False)
class Nest:
    """Sibling stages that share one loop over a row. Everything is in the sweep's axes."""

    stages: list[Stage]
    spans: Spans
    position: Index
    lag: int  # rows by which it trails the front
    reach: list[Interval]  # how far beyond each end of a tile it is computed, axis by axis


@dataclass(eq=False)
class Sweep:
    """Nests that move down the first axis together. The last axis is the row; it fills vectors."""

    nests: list[Nest]
    extents: Shape  # of the circle that each axis is taken to be
    wraps: list[bool]  # whether some read goes round that circle
    tile: Shape
    grain: int  # consecutive tiles that one thread takes, in order
    rings: dict[Stage, int]  # rows kept
    distances: dict[tuple[Stage, Source, Index], list[Interval | None]]
    per_row: set[Stage]  # stages with one element for each row
    overlap: float  # the share of work that is done twice
    ring_bytes: int = 0  # for one thread
    lags: dict[Stage, Shape] = field(default_factory=dict)  # on a GPU, along every axis
    overwrites: bool = False  # whether a result is in the memory of something that it reads

    @property
    def stages(self) -> list[Stage]:
        return [stage for nest in self.nests for stage in nest.stages]

    @functools.cached_property
    def looked_up(self) -> set[Source]:
        """The sources that are read as indices."""
        return {a.source for stage in self.stages for a in stage.accesses if a.is_lookup}

    def is_cut(self, axis: int) -> bool:
        """Along an axis that is not, rings hold all elements, and nothing reaches beyond."""
        return axis == 0 or self.tile[axis] < self.extents[axis]

    @property
    def work(self) -> int:
        return sum(stage.volume * stage.cost for stage in self.stages)

    @property
    def traffic(self) -> int:
        """Roughly the bytes that it moves to and from memory."""
        touched: Counter[Source] = Counter()
        for stage in self.stages:
            for access in stage.accesses:
                if isinstance(access.source, Array):
                    touched[access.source] += stage.visits
        read = sum(min(array.size, n) * array.dtype.itemsize for array, n in touched.items())
        return read + sum(s.volume * s.dtype.itemsize for s in self.stages if s.store)

    @property
    def counts(self) -> Shape:
        return tuple(
            -(-extent // size) for extent, size in zip(self.extents, self.tile, strict=True)
        )

    @property
    def reads(self) -> list[Source]:
        return [
            source for stage in self.stages for source in stage.reads if isinstance(source, Array)
        ]

    @property
    def writes(self) -> list[Array]:
        return [array for stage in self.stages for array in stage.writes]


@dataclass(eq=False)
class Plan:
    arguments: list[Array]
    steps: list[Step]
    results: list[Array]
    reuses: dict[Array, Array] = field(default_factory=dict)  # an array, and whose memory it takes

    @property
    def reads(self) -> list[Source]:
        """What it needs from outside."""
        own = {*self.arguments, *(array for step in self.steps for array in step.writes)}
        return [source for step in self.steps for source in step.reads if source not in own]


@dataclass(eq=False)
class Pass:
    """`depth` trips of a loop, made at once."""

    depth: int
    counter: str  # the variable that holds the number of the first trip
    body: Plan
    unchanged: Plan  # copies what the body never writes; needed once for each buffer


@dataclass(eq=False)
class Loop:
    """Runs `count` trips, by as many of each pass as fit, or else for as long as `test` says."""

    initials: list[Array | None]  # none for a carry of which the trips write every element
    writes: list[Array]
    passes: list[Pass]
    count: int | Array | None
    test: Plan | None
    in_place: set[int]  # carries that are updated where they lie
    overwrites: bool = False  # whether a result is in the memory of its initial value
    turn: Turn = None

    @property
    def reads(self) -> list[Source]:
        plans = [each.body for each in self.passes] + ([self.test] if self.test else [])
        count = [self.count] if isinstance(self.count, Array) else []
        inner = (source for plan in plans for source in plan.reads)
        return [*filter(None, self.initials), *count, *inner]


@dataclass(eq=False)
class Branch:
    choice: Array
    arms: list[Plan]
    writes: list[Array]
    turn: Turn = None

    @property
    def reads(self) -> list[Source]:
        return [self.choice, *(source for arm in self.arms for source in arm.reads)]


@dataclass(eq=False)
class Routine:
    """An op that has loops of its own, on whole arrays: `mma`, `scan`, an atomic, a `print`."""

    kind: OpKind
    attributes: dict[str, Any]
    inputs: list[Array]
    writes: list[Array]
    turn: Turn = None

    @property
    def reads(self) -> list[Source]:
        return [*self.inputs]


Step: TypeAlias = Sweep | Loop | Branch | Routine
Node: TypeAlias = Stage | Loop | Branch | Routine
