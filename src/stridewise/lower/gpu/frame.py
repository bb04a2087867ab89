"""What all of `sw.jit`'s kernels start from: arguments, memory, and terms as one thread's code."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from stridewise import index as ix
from stridewise.index import Expr, Index, Shape
from stridewise.ir import I64, Block, Buffer, DType, Value, ops
from stridewise.lower.frame import Frame, View
from stridewise.lower.gpu.block.shared import SharedArray
from stridewise.lower.gpu.block.thread import Thread
from stridewise.lower.vectors import Lanes
from stridewise.schedule.gpu.points import needed
from stridewise.stages import terms
from stridewise.stages.stage import Stage
from stridewise.stages.terms import REDUCTION_VARIABLE, Array, Choice, Reduction, Source, Term
from stridewise.transform.materialize import Materializer

LANE = "x"  # the variable that runs along a thread's vector


class Operands(NamedTuple):
    """A kernel's arguments, in order, and which arrays share memory with its outputs."""

    counters: list[str]
    reads: list[Array]
    writes: list[Array]
    homes: Mapping[Array, Array]  # from an array that is overwritten in place to the output there
    starts: list[Array]  # each output's initial contents; the output itself if it has none


def counters_in(stages: Iterable[Stage]) -> list[str]:
    names = set[str]()
    for stage in stages:
        exprs = (*stage.bounds, *((*stage.store.index, stage.store.guard) if stage.store else ()))
        names = names.union(stage.body.names, *(x.names for x in exprs))
    return sorted(name for name in names if isinstance(name, terms.LoopCounter))


class Memory(Protocol):
    """Holds the elements of a source somewhere other than in a plain global array."""

    def load(self, index: Index) -> Value: ...
    def store(self, index: Index, value: Value) -> None: ...


class KernelFrame(Frame):
    """Indices are 32-bit where they fit, and a stage is computed as it is read."""

    builder: Thread
    evaluator: Evaluator

    def __init__(self, operands: Operands, threads: int) -> None:
        counters, reads, writes, homes, _ = operands
        arrays = [*(Array((), I64) for _ in counters), *reads, *writes]
        super().__init__(b := Thread((Buffer(array.dtype) for array in arrays), threads))
        self.scalars, self._entry = Materializer(b, self.leaf, narrow=True), b.block
        self.buffers = dict(zip(arrays, b.block.arguments, strict=True))
        self.buffers |= {old: self.buffers[new] for old, new in homes.items()}
        for name, buffer in zip(counters, b.block.arguments, strict=False):
            self.variables[name] = b(ops.load, buffer, b.constant(0), shape=())
        self.thread = self.bind(b.number, 0, threads - 1)
        self.memories: dict[Source, Memory] = {}
        self.order: dict[Source, int] = {}  # of the stages that a thread computes by itself
        self.reduced: dict[Source, Value] = {}  # the results of the team's reductions
        self.uses = Counter[Term]()

    def block(self, count: int) -> Expr:
        return self.bind(self.builder(ops.block_id, axis=0), 0, count - 1)

    def unflattened(self, number: Expr, shape: Shape) -> Index:
        """The place that has this number in row-major order, as new variables."""
        pairs = zip(ix.unflatten(number, shape), shape, strict=True)
        return tuple(self.fix(x, 0, extent - 1) for x, extent in pairs)

    @contextlib.contextmanager
    def strided(self, first: Expr, stop: int, step: int) -> Iterator[Expr]:
        """`first`, `first + step` and so on below `stop`. Each thread has its own `first`."""
        if stop - first.lo > step:
            with self.builder.loop(self.offset(first), self.builder.constant(stop), step) as k:
                yield self.bind(k, first.lo, stop - 1)
        else:
            with self.when(ix.less(first, stop)):
                yield self.fix(first, hi=stop - 1)

    def offset(self, x: Expr) -> Value:
        """Add the constant last, so that addresses share a base and differ by an immediate."""
        base = self.builder.convert(self.scalars.integer(x - x.constant), I64)
        return self.builder(ops.add, base, self.builder.constant(x.constant))

    def view(self, source: Source) -> View:
        if isinstance(source, View):
            return source
        assert isinstance(source, Array)
        if source.data and source not in self.buffers:
            with self.builder.at(self._entry):  # so that the kernel has one copy of it
                self.buffers[source] = self.builder(ops.table, value=source.data)
        return View.of(source, self.buffers[source])

    def address(self, source: Source, index: Index) -> tuple[Value, Value]:
        """The index is clamped only if it could leave the buffer: such a value is never used."""
        view = self.view(source)
        if not (address := view.address(index)).within(0, view.size - 1):
            address = view.address(view.clamped(index))
        return view.buffer, self.offset(address)

    def load(self, source: Source, index: Index) -> Value:
        if source in self.memories:
            return self.memories[source].load(index)
        if not isinstance(source, Stage):
            return self.builder(ops.load, *self.address(source, index), shape=())
        key = self.evaluator, source, index
        return self.reduced.get(source) or self.builder.remember(key, lambda: self._made(*key[1:]))

    def _made(self, stage: Stage, index: Index) -> Value:
        """Compute an element. Its inputs are emitted first, in order, to avoid deep recursion."""
        bodies, evaluator = needed([(stage, index)], self.order), self.evaluator
        for source, at in sorted(bodies, key=lambda element: self.order[element[0]]):
            if not any(REDUCTION_VARIABLE in x.names for x in at):
                build = functools.partial(evaluator.value, bodies[source, at])
                self.builder.remember((evaluator, source, at), build)
        return evaluator.value(bodies[stage, index])

    def afresh(self, roots: Sequence[Term] = (), first: Expr = ix.ZERO, width: int = 1) -> None:
        """Start on other terms, and forget the values that were loaded so far."""
        self.evaluator = Evaluator(self, LANE, first, width, ops.WIDEST_ACCESS)
        self.uses = Counter(child for term in terms.walk(*roots) for child in term.children)


class Shared:
    """Shared memory, indexed by an expression that stays inside it."""

    def __init__(self, frame: KernelFrame, size: int, dtype: DType) -> None:
        self._scalars, self._array = frame.scalars, SharedArray(frame.builder, size, dtype)

    def load(self, x: Expr) -> Value:
        return self._array.load(self._scalars.integer(x - x.constant), x.constant)

    def store(self, x: Expr, value: Value) -> None:
        self._array.store(self._scalars.integer(x - x.constant), x.constant, value)


class Evaluator(Lanes):
    """Emits terms for one point, or for a vector of them whose accesses are all aligned."""

    frame: KernelFrame

    def scalar(self, x: Expr) -> Value:
        return self.frame.offset(x)

    def value(self, term: Term) -> Value:
        """A term is emitted once, and reused for as long as its value is in scope."""
        assumed = self._values.get(term)
        return assumed or self.builder.remember((self, term), lambda: self._emit(term))

    def _load(self, source: Source, index: Index, neighbours: Sequence[Index] = ()) -> Value:
        if isinstance(source, Stage) or self.width == 1:
            return self.frame.load(source, index)
        return super()._load(self.frame.view(source), index, neighbours)

    def _reduce_row(self, reduction: Reduction) -> Value:
        return self._reduce_across(reduction)

    def _emit(self, term: Term) -> Value:
        """A load that only one arm of a choice uses is emitted under that arm's condition."""
        frame = self.frame
        for k, arm in enumerate(term.children) if isinstance(term, Choice) else ():
            is_global = isinstance(arm.detail, Array) and arm.detail not in frame.memories
            if is_global and frame.uses[arm] == 1 and arm not in self._values:
                arms = [Block(results=[self.value(term.children[1 - k])])]
                guard = self._condition(term.exprs[0])
                address = frame.address(arm.detail, arm.exprs)  # others may share its parts
                with self.builder.region() as lazy:
                    lazy.results = [self.builder(ops.load, *address, shape=())]
                arms.insert(1 - k, lazy)
                return self.builder(ops.case, guard, regions=arms)
        return super()._emit(term)
