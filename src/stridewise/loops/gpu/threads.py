"""A sweep as a kernel. Consecutive threads take consecutive points, so accesses coalesce."""

from __future__ import annotations

import math
import types
from collections import Counter
from collections.abc import Mapping, Sequence

from stridewise import index as ix
from stridewise.index import Expr, Index
from stridewise.ir import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    INDEX,
    U64,
    Block,
    Buffer,
    Builder,
    Rewriter,
    Value,
    ops,
    remove_dead,
    unsigned,
)
from stridewise.ir.ops import WARP, Kernel
from stridewise.loops import terms
from stridewise.loops.atomics import combine_atomically
from stridewise.loops.frame import Frame, View
from stridewise.loops.lanes import Lanes
from stridewise.loops.plan import Stage, Sweep
from stridewise.loops.terms import (
    FOLD_VARIABLE,
    Apply,
    Array,
    Choice,
    Const,
    Fold,
    Read,
    Source,
    Term,
)
from stridewise.passes.canonicalize import CANONICALIZE
from stridewise.passes.materialize import Materializer

BLOCK = 128  # threads
VECTOR_BYTES = 16
LIGHT = 48  # operations, up to which a thread takes a vector of points
FEW_FOLDS = 1024  # with fewer, a long fold gets a block and not a warp

_LANE = "x"


class _ThreadFrame(Frame):
    """Indices are 32-bit where they fit, and a stage of this kernel is a register."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.scalars = Materializer(builder, self.leaf, narrow=True)
        self.registers: dict[Source, Value] = {}

    def offset(self, x: Expr) -> Value:
        """Its constant is added last, so that it becomes an immediate beside a shared base."""
        base = self.builder.convert(self.scalars.integer(x - x.constant), I64)
        return self.builder(ops.add, base, self.builder.constant(x.constant))

    def load(self, view: View, index: Index) -> Value:
        if view in self.registers:
            return self.registers[view]
        offset = self.offset(view.address(view.clamped(index)))
        return self.builder(ops.load, view.buffer, offset, shape=())


class _Thread(Lanes):
    """Emits terms for one point, or for a vector of them whose accesses are all aligned."""

    frame: _ThreadFrame
    uses: Mapping[Term, int] = types.MappingProxyType({})

    def scalar(self, x: Expr) -> Value:
        return self.frame.offset(x)

    def _load(self, view: View, index: Index) -> Value:
        return self.frame.registers.get(view) or super()._load(view, index)

    def _emit(self, term: Term) -> Value:
        """What only an edge reads is loaded only there."""
        if isinstance(term, Choice) and self.width == 1:
            for k, arm in enumerate(term.children):
                if (
                    isinstance(arm, Read)
                    and isinstance(arm.detail, View)
                    and self.uses.get(arm) == 1
                ):
                    arms = [Block(results=[self.value(term.children[1 - k])])]
                    guard = self._condition(term.exprs[0])
                    with self.builder.region() as lazy:
                        lazy.results = [self._emit(arm)]
                    arms.insert(1 - k, lazy)
                    return self.builder(ops.case, guard, regions=arms)
        return super()._emit(term)


def operands_of(sweep: Sweep) -> tuple[list[str], list[Array], list[Array]]:
    """What its kernel takes, in order: the counters of loops, arrays to read, arrays to write."""
    names = frozenset[str]().union(*(stage.body.names for stage in sweep.stages))
    for store in (stage.store for stage in sweep.stages if stage.store):
        names = names.union(*(x.names for x in (*store.index, store.guard)))
    sources = dict.fromkeys(a.source for stage in sweep.stages for a in stage.accesses)
    reads = [array for array in sources if isinstance(array, Array) and not array.data]
    return sorted(n for n in names if n.startswith("t")), reads, [*dict.fromkeys(sweep.writes)]


def make_kernel(sweep: Sweep) -> Kernel:
    return _KernelEmitter(sweep).kernel()


class _KernelEmitter:
    def __init__(self, sweep: Sweep) -> None:
        b = self.b = Rewriter(CANONICALIZE)
        self.sweep, self.frame = sweep, _ThreadFrame(b)
        counters, reads, writes = operands_of(sweep)
        arrays = [*(Array((), I64) for _ in counters), *reads, *writes]
        b.block.arguments = [Value(Buffer(array.dtype)) for array in arrays]
        buffers = dict(zip(arrays, b.block.arguments, strict=True))
        for array in sweep.reads:
            if isinstance(array, Array) and array.data:
                buffers[array] = b(ops.table, value=array.data)
        self.views: dict[Source, Source] = {
            array: View(buffer, array.shape, ix.row_major(array.shape), capacity=array.size)
            for array, buffer in buffers.items()
        }
        for name, buffer in zip(counters, b.block.arguments, strict=False):
            self.frame.variables[name] = b(ops.load, buffer, b.constant(0), shape=())
        self.addressed = terms.Redirection(lambda x, at: terms.read(self.views.get(x, x), at))
        self.thread = self.frame.bind(b(ops.thread_id, axis=0), 0, BLOCK - 1)
        self.team, self.width = self._team(), self._width()

    def _team(self) -> int:
        """Threads for each point."""
        counts = [
            s.body.count.lo for s in self.sweep.stages if isinstance(s.body, Fold) and s.folds_row
        ]
        if min(counts, default=0) < WARP:
            return 1
        return (
            BLOCK
            if min(counts) >= 8 * BLOCK and math.prod(self.sweep.extents) < FEW_FOLDS
            else WARP
        )

    def _width(self) -> int:
        """Points for each thread: several only where every access is proved aligned."""
        sweep, stages = self.sweep, self.sweep.stages
        parts = terms.walk(*(stage.body for stage in stages))
        width = VECTOR_BYTES // max(4, *(term.dtype.itemsize for term in parts))
        plain = all(isinstance(term, Read | Apply | Const) for term in parts)
        in_step = all(
            s.shape == sweep.extents and not (any(sweep.lags[s]) or s.is_update) for s in stages
        )
        if (
            not (plain and in_step and sweep.extents)
            or sweep.extents[-1] % width
            or len(parts) > LIGHT
        ):
            return 1
        name = ix.axis_name(len(sweep.extents) - 1)
        places = [(t.detail, t.exprs) for t in parts if isinstance(t.detail, Array)]
        for array, index in [*places, *((s.store.array, s.store.index) for s in stages if s.store)]:
            address = ix.flatten(index, array.shape)
            aligned = ix.substitute(address, {name: ix.ZERO}).divisor % width == 0
            inside = all(x.is_affine for x in index) and ix.in_bounds(index, array.shape) is ix.TRUE
            if not inside or (
                name in address.names and (ix.slope(address, name) != 1 or not aligned)
            ):
                return 1
        return width

    def kernel(self) -> Kernel:
        b, frame, extents = self.b, self.frame, self.sweep.extents
        shape = (*extents[:-1], *(extent // self.width for extent in extents[-1:]))
        blocks = -(-math.prod(shape) * self.team // BLOCK)
        block = frame.bind(b(ops.block_id, axis=0), 0, blocks - 1)
        number = ix.floordiv(BLOCK * block + self.thread, self.team)
        with frame.when(ix.less(number, math.prod(shape))):
            place = ix.unflatten(number, shape)
            point = [frame.fix(x, 0, n - 1) for x, n in zip(place, shape, strict=True)]
            first = point[-1] * self.width if self.width > 1 else ix.ZERO
            if self.width > 1:
                point[-1] = ix.variable(_LANE, 0, extents[-1] - 1)
            self._point(_Thread(frame, _LANE, first, self.width, VECTOR_BYTES), point)
        remove_dead(b.finish())
        return Kernel(b.block, (blocks, 1, 1), (BLOCK, 1, 1))

    def _point(self, thread: _Thread, point: Sequence[Expr]) -> None:
        stages, frame = self.sweep.stages, self.frame
        places = {
            s: [x - k for x, k in zip(point, self.sweep.lags[s], strict=True)] for s in stages
        }
        bodies = {stage: self.addressed(terms.at(stage.body, places[stage])) for stage in stages}
        thread.uses = Counter(x for term in terms.walk(*bodies.values()) for x in term.children)
        for stage, body in bodies.items():
            if stage.is_update:
                value = None
            elif isinstance(body, Fold) and body.along_row:
                value = frame.registers[stage] = self._fold(thread, body)
            else:
                value = frame.registers[stage] = thread.vector(body)
            if store := stage.store:
                exprs = ix.compose((store.guard, *store.index), places[stage])
                guard, *index = (thread.at_lane(self.addressed.expr(x)) for x in exprs)
                pairs = zip(map(thread.at_lane, places[stage]), stage.spans, strict=True)
                own = (ix.inside(x, span.start, span.stop) for x, span in pairs)
                leads = ix.less(ix.mod(self.thread, self.team), 1)
                view = self.views[store.array]
                assert isinstance(view, View)
                with frame.when(ix.all_of((*own, guard, leads))):
                    offset = frame.offset(view.address(tuple(index)))
                    if value:
                        self.b.emit(ops.store, view.buffer, offset, value)
                    else:
                        self._update(stage, body, view, offset)

    def _update(self, stage: Stage, body: Term, view: View, offset: Value) -> None:
        """One that reads an element which another thread may write too is atomic."""
        b, olds = self.b, [term for term in terms.walk(body) if term.detail is view]

        def computed(term: Term, old: Value | None = None) -> Value:
            thread = _Thread(self.frame, _LANE, ix.ZERO, 1, VECTOR_BYTES)
            thread.assume(dict.fromkeys(olds, old) if old else {})
            return thread.value(term)

        native = view.dtype in (F32, F64) or (view.dtype.kind in "iu" and view.dtype.itemsize >= 4)
        if not olds or all(stage.told_apart):
            b.emit(ops.store, view.buffer, offset, computed(body))
        elif (
            native
            and body.detail is ops.add
            and olds == [body.children[0]]
            and olds[0] not in terms.walk(body.children[1])
        ):
            b(
                ops.exchange,
                view.buffer,
                offset,
                computed(body.children[1]),
                op="add",
                order="relaxed",
            )
        else:
            combine_atomically(b, view.buffer, offset, "relaxed", lambda old: computed(body, old))

    def _fold(self, thread: _Thread, fold: Fold) -> Value:
        """Threads stride along the row. Shuffles join a warp's totals, shared memory a block's."""
        b, frame, team = self.b, self.frame, self.team

        def elements(k: Expr) -> list[Value]:
            inner = _Thread(frame, _LANE, ix.ZERO, 1, VECTOR_BYTES)
            return [inner.value(terms.substitution({FOLD_VARIABLE: k})(x)) for x in fold.elements]

        lane = ix.mod(self.thread, team)
        totals: Sequence[Value] = elements(lane)
        with b.region([INDEX, *(total.type for total in totals)]) as body:
            k = frame.bind(body.arguments[0], 0, fold.count.hi - 1)
            body.results = thread.combine(fold.combined, *body.arguments[1:], *elements(k))
        bounds = frame.offset(lane + team), frame.offset(fold.count)
        totals = b.emit(ops.for_, *bounds, *totals, step=team, regions=[body])
        for distance in (16, 8, 4, 2, 1) if team > 1 else ():
            others = [butterfly(b, total, distance) for total in totals]
            totals = thread.combine(fold.combined, *totals, *others)
        if team > WARP:
            warps = [b(ops.shared, size=team // WARP, dtype=total.dtype) for total in totals]
            with frame.when(ix.less(ix.mod(self.thread, WARP), 1)):
                for memory, total in zip(warps, totals, strict=True):
                    b.emit(ops.store, memory, frame.offset(ix.floordiv(self.thread, WARP)), total)
            b.emit(ops.barrier)
            totals, *rest = (
                [b(ops.load, memory, b.constant(warp), shape=()) for memory in warps]
                for warp in range(team // WARP)
            )
            for others in rest:
                totals = thread.combine(fold.combined, *totals, *others)
        return totals[fold.which]


def butterfly(b: Builder, value: Value, distance: int) -> Value:
    """The value of any type that the lane at `own ^ distance` has."""
    bits = value if value.dtype == BOOL else b.bitcast(value, unsigned(value.dtype))
    result = b.convert(b(ops.butterfly, b.convert(bits, I32), distance=distance), bits.dtype)
    if bits.dtype == U64:
        shift = b.constant(32, U64)
        high = b(
            ops.butterfly,
            b.convert(b(ops.shift_right_logical, bits, shift), I32),
            distance=distance,
        )
        low = b(ops.and_, result, b.constant(2**32 - 1, U64))
        result = b(ops.or_, low, b(ops.shift_left, b.convert(high, U64), shift))
    return b.bitcast(result, value.dtype)
