"""From ops on tiles to terms: for each value, a formula for its element at any position.

1. An elementwise op applies itself to its operands' terms, and a view composes its index map.
2. A term that only moves elements stays as it is, so views cost nothing.
3. Any other term becomes a `Func`, which later terms read. The schedule keeps or inlines it.
4. What a result, a loop or a branch needs in memory becomes an `Array` in `stored`.

For `y = exp(x)` and `z = y[1:].T`, `y` is the func `f[i, j] = exp(x[i, j])`, and the term of `z` is
the read `f[j + 1, i]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence

from stridewise import index as ix
from stridewise.analysis.demands import Demand
from stridewise.analysis.recovery import Recovery
from stridewise.analysis.regions import Versions, is_small_part
from stridewise.index import Expr, Index, Shape
from stridewise.ir import I32, I64, SIGNED, Block, Op, Value, constant_of, is_integral, limits, ops
from stridewise.limits import (
    DEEPEST_RECURSION,
    FAR,
    LARGEST_VIEW,
    LONGEST_UNROLLED,
    MOST_FREE_OPS,
    SAFE_RANGE,
)
from stridewise.stages import terms
from stridewise.stages.changes import Changes
from stridewise.stages.coefficients import shared_formulas
from stridewise.stages.fragments import fragmented_axes
from stridewise.stages.layout import Layout, Storage
from stridewise.stages.stage import Node
from stridewise.stages.storage import digits_of, gathered_along, indices_in, memory_order
from stridewise.stages.terms import Apply, Array, Choice, Const, Func, Indexed, Read, Source, Term
from stridewise.target import FIRST_LEVEL, Target

_FREE_OPS = (ops.convert, ops.bitcast, ops.shift_right_logical, ops.negate)


def only_moves(term: Term) -> bool:
    """Whether the term is reads and choices, and at most a few ops that cost next to nothing."""
    applied = [
        part.detail for part in terms.walk(term) if isinstance(part, Apply | terms.Reduction)
    ]
    return len(applied) <= MOST_FREE_OPS and all(kind in _FREE_OPS for kind in applied)


def is_view(term: Term, rank: float = math.inf) -> bool:
    """Whether repeating the term in each of its readers is better than keeping it."""
    parts = terms.walk(term)
    if len(parts) > LARGEST_VIEW or term.depth > DEEPEST_RECURSION or not only_moves(term):
        return False
    if terms.has_huge_index(parts):
        return False
    # A choice among computed values is worth keeping, edges and all, unless it has lost their
    # axes, as a flat buffer has.
    ranks = [len(part.detail.shape) for part in parts if isinstance(part.detail, Func)]
    return not ranks or max(ranks) > rank or not any(isinstance(part, Choice) for part in parts)


def _cheap_formula(
    func: Func, at_hand: Container[Source], target: Target, *, is_arm: bool
) -> Term | None:
    """A func's formula, if that is a few cheap ops on far smaller values, as `a[i] * b[j]` is.

    A loop computes such a value for less than it would take to load it. The formula may also make
    one read of a large array that is `at_hand`, which costs what a load of the func would. A loop's
    trips share one store of the func. An arm bears all of it, and so can afford twice the ops.
    """

    def is_large(source: Source) -> bool:
        return FAR * source.size > func.size

    def expanded(source: Source, index: Index) -> Term:
        if isinstance(source, Func) and is_large(source):
            return terms.at(source.body, index)
        return terms.read(source, index)

    # A load from beyond the core's cache takes as long as a dot product of three coordinates.
    term, depth = func.body, (1 + is_arm) * MOST_FREE_OPS
    most = (2 + (func.nbytes > target.cache and not target.gpu)) * depth
    for _ in range(depth if func.nbytes > FIRST_LEVEL else 0):
        if terms.operations(term) > most or not all(map(_is_plain, terms.walk(term))):
            return None
        large = [access.source for access in terms.accesses(term) if is_large(access.source)]
        if len(large) <= 1 and all(x in at_hand and x.nbytes <= func.nbytes for x in large):
            return term
        term = terms.Redirection(expanded)(term)
    return None


def _is_plain(term: Term) -> bool:
    return isinstance(term, Apply | Const | Read) and all(x.is_affine for x in term.exprs)


def whole_array(term: Term, shape: Shape) -> Array | None:
    """The array, if the term is all of one that is in memory, and nothing else."""
    array = term.detail
    is_whole = isinstance(array, Array) and (array.shape, term.exprs) == (shape, ix.position(shape))
    return array if is_whole else None


def counted_from_the_end(value: Value) -> tuple[Value, int] | None:
    """The `(i, n)` of indices `where(i < 0, i + n, i)`, which JAX puts before each access.

    That select takes only a few ops as part of an address, so it needs no stage of its own.
    """
    match value.op:
        case Op(ops.select, (test, moved, index)) if test.op and moved.op and value.tile.size > 1:
            is_test = test.op.kind is ops.less and constant_of(test.op.operands[1]) == 0
            if is_test and moved.op.kind is ops.add and index.dtype in SIGNED:
                extent = constant_of(moved.op.operands[1])
                is_same = test.op.operands[0] is moved.op.operands[0] is index
                if is_same and extent is not None and 0 < extent < SAFE_RANGE:
                    return index, int(extent)
    return None


def storage_of(shape: Shape, storage: Sequence[Storage]) -> Storage | None:
    return next((way for way in storage if way.shape == shape), None)


def _reshaped(term: Term, old: Shape, new: Shape) -> Term:
    return term if old == new else terms.at(term, ix.reshaped(ix.position(new), new, old))


class Graph:
    """The terms of one block's values, and what that block must write to memory."""

    def __init__(
        self, recovery: Recovery, target: Target, layout: Layout, scope: Mapping[Value, Term]
    ) -> None:
        self.recovery, self.target, self.layout = recovery, target, layout
        self.values: dict[Value, Term] = dict(scope)
        self._scope = scope
        # For the last of each chain of updates that could be made in place but is not, this has the
        # number of elements that the chain writes.
        self.pulled: dict[Value, int] = {}
        self.stored: dict[Array, Term] = {}
        # For a stored array of which only a window is written: where that starts, and its shape.
        self.windows: dict[Array, tuple[Index, Shape]] = {}
        self.effects: list[Node] = []
        # For the result of a scatter into private copies: what it started from, and the copies.
        self.private: dict[tuple[Value, Hashable], tuple[Term, Term]] = {}
        self.funcs: dict[tuple[Shape, Term], Func] = {}
        self.changes, self.versions = Changes(self.funcs), Versions(Block())
        # The first op that uses each value.
        self.first_users: dict[Value, Op] = {}
        self.has_register_tiles = False
        # Each level of each reduction of floats, as far as it decides their rounding.
        self.trees: list[Hashable] = []
        self.op: Op | None = None  # This is the op whose results are being defined.
        self._arrays: dict[tuple[Shape, Term], Array] = {}
        self._read_in_part: set[Func] = set()

    def bind(self, values: Sequence[Value], storage: Sequence[Storage] = ()) -> list[Array]:
        """Give arrays to values that something else puts in memory."""
        arrays = []
        for value in values:
            way, here = storage_of(value.shape, storage), ix.position(value.shape)
            arrays.append(Array(way.stored_shape if way else value.shape, value.dtype))
            self.values[value] = terms.read(arrays[-1], way.place(here) if way else here)
        return arrays

    def in_memory(self, value: Value, storage: Sequence[Storage] = ()) -> tuple[Term, Shape]:
        """The term and the shape of an array that would hold a value."""
        if way := storage_of(value.shape, storage):
            return terms.at(self.term(value), way.element), way.stored_shape
        return self.term(value), value.shape

    def term(self, value: Value) -> Term:
        return self.values[value]

    def scope_of(
        self,
        values: Sequence[Value],
        demands: Mapping[Value, Demand],
        *,
        is_arm: bool = False,
        is_solver: bool = False,
    ) -> dict[Value, Term]:
        """What a region needs of these values: terms that read only memory.

        An index is also known by its expression, so what that looks up is needed as well.

        A branch's arm runs at most once, so it computes a cheap value such as `-2 * a` itself. That
        needs an `a` from outside this block, where no update in place has to wait for the arm. A
        solver's loop computes its coefficients; see `coefficients.py`.
        """
        scope, pending = {}, list(values)
        at_hand = {
            x.source for term in self._scope.values() if is_arm for x in terms.accesses(term)
        }
        used = (self.values[value] for value in values if is_solver and value in self.values)
        shared = shared_formulas(used, self.target)

        def formula_of(func: Func) -> Term | None:
            return shared.get(func) or _cheap_formula(func, at_hand, self.target, is_arm=is_arm)

        from_memory = self._only_from_memory(formula_of)
        while pending:
            if (value := pending.pop()) in scope:
                continue
            if value in self.values:
                scope[value] = from_memory(self._for_a_region(value, demands.get(value)))
                pending += self.looked_up(value)
            elif value.op and value.op.kind is ops.tensor_view:
                pending += value.op.operands
        return scope

    def _only_from_memory(self, formula_of: Callable[[Func], Term | None]) -> terms.Redirection:
        """Replaces each read of a func by its formula, or if it is given none, stores the func."""

        def fetch(source: Source, index: Index) -> Term:
            if isinstance(source, Func) and (formula := formula_of(source)):
                return self._only_from_memory(formula_of)(terms.at(formula, index))
            return self.from_memory(source, index)

        return terms.Redirection(fetch, self.from_memory)

    def converted(self, scope: Mapping[Value, Term]) -> dict[Value, Term]:
        """A loop's scope, with copies in place of the arrays that the layout stores otherwise."""

        def fetch(source: Source, index: Index) -> Term:
            if way := storage_of(source.shape, self.layout.invariants):
                copy = self.array(terms.read(source, way.element), way.stored_shape)
                return terms.read(copy, way.place(index))
            return terms.read(source, index)

        return dict(zip(scope, map(terms.Redirection(fetch), scope.values()), strict=True))

    def _for_a_region(self, value: Value, box: Demand | None) -> Term:
        """A value's term for a region, which uses nothing of it outside a box.

        A value with many parts along a long axis is stored first.
        """
        if box and (part := self._only_within(value, box)):
            return part
        term, shape = self.values[value], value.shape
        is_long = any(shape[axis] > LONGEST_UNROLLED for axis in fragmented_axes(term, shape))
        return self.define(term, shape) if is_long else term

    def _only_within(self, value: Value, box: Demand) -> Term | None:
        """A term that equals a computed value only within a box, if that spares storing much more.

        Integers are left whole, as indices may look them up anywhere.
        """
        term, shape, extents = self.values[value], value.shape, tuple(map(len, box))
        if is_integral(value.dtype) or extents == shape:
            return None
        funcs = (x.source for x in terms.accesses(term) if isinstance(x.source, Func))
        if not any(is_small_part(math.prod(extents), x.size) for x in funcs):
            return None
        inside = (x + span.start for x, span in zip(ix.position(extents), box, strict=True))
        part, here = self.define(terms.at(term, inside), extents), ix.position(shape)
        return terms.at(part, (x - span.start for x, span in zip(here, box, strict=True)))

    def looked_up(self, value: Value) -> list[Value]:
        """The values that the expression of an integer tile reads."""
        if not is_integral(value.dtype) or not value.tile.size:
            return []
        atoms = ix.atoms_in([self.recovery.expr(value)])
        values = [atom.detail for atom in atoms if isinstance(atom, ix.Lookup)]
        return [*values, *(found[0] for x in values if (found := counted_from_the_end(x)))]

    def from_memory(self, source: Source, index: Index) -> Term:
        """A read of a source. If that is a func, it is stored first."""
        if isinstance(source, Func):
            source = self.array(terms.read(source, ix.position(source.shape)), source.shape)
        return terms.read(source, index)

    def array(self, term: Term, shape: Shape) -> Array:
        """An array that holds a term."""
        if whole := whole_array(term, shape):
            return whole
        if (shape, term) not in self._arrays:
            self._arrays[shape, term] = self.copy(term, shape)
        return self._arrays[shape, term]

    def copy(self, term: Term, shape: Shape) -> Array:
        array = Array(shape, term.dtype)
        array.op = term.detail.op if isinstance(term.detail, Func) else self.op
        self.stored[array] = term
        return array

    def prune(self, results: Sequence[Array]) -> None:
        """Forget the stores and effects that no result depends on."""
        makers = {array: effect for effect in self.effects for array in effect.writes}
        needed: set[Source] = set()
        ordered = [effect for effect in self.effects if effect.sequence is not None]
        pending = [*results, *(source for effect in ordered for source in effect.reads)]
        while pending:
            if (source := pending.pop()) in needed:
                continue
            needed.add(source)
            if isinstance(source, Array) and source in makers:
                pending += makers[source].reads
            elif isinstance(source, Func):
                pending += (access.source for access in terms.accesses(source.body))
            elif isinstance(source, Array) and (term := self.stored.get(source)):
                pending += (access.source for access in terms.accesses(term))
        self.stored = {array: term for array, term in self.stored.items() if array in needed}
        self.effects = [
            effect
            for effect in self.effects
            if effect in ordered or not needed.isdisjoint(effect.writes)
        ]

    def define(self, term: Term, shape: Shape, order: Sequence[int] | None = None) -> Term:
        """A read of a func that computes the term, over only the axes that it depends on."""
        if isinstance(term, Const):
            return term
        if order is None:
            way = storage_of(shape, self.layout.values)
            axes = way.axes if way else sum(digits_of(indices_in(term), shape), ())
            term = _reshaped(term, shape, axes)
            order = way.order if way else memory_order([term], axes)
            used = [axis for axis in order if ix.axis_name(axis) in term.names]
            return _reshaped(self.define(term, axes, used), axes, shape)
        extents = tuple(shape[axis] for axis in order)
        renamed = dict(zip(map(ix.axis_name, order), ix.position(extents), strict=True))
        body = terms.substitution(renamed)(term) if list(order) != list(range(len(shape))) else term
        if (extents, body) not in self.funcs:
            func = self.funcs[extents, body] = Func(extents, body)
            func.op = self.op
        return terms.read(self.funcs[extents, body], (ix.position(shape)[axis] for axis in order))

    def settle(self, term: Term, shape: Shape) -> Term:
        return term if is_view(term, len(shape)) else self.define(term, shape)

    def integer(self, value: Value, at: Index) -> Expr:
        """An element of an integer tile, with lookups in sources of this graph."""
        return self._resolved(self.recovery(value, at))

    def _resolved(self, x: Expr) -> Expr:
        def resolve(atom: ix.Atom) -> Expr | None:
            if not (isinstance(atom, ix.Lookup) and isinstance(value := atom.detail, Value)):
                return None
            if wrapped := counted_from_the_end(value):
                x = self.integer(wrapped[0], atom.operands)
                x = ix.select(ix.nonnegative(x), x, ix.minimum(x, -1) + wrapped[1])
                return ix.clamp(x, atom.lo, atom.hi)
            term, lo, hi = self.term(value), max(atom.lo, -SAFE_RANGE), min(atom.hi, SAFE_RANGE)
            if not isinstance(term, Const | Indexed):
                # An index too large for the algebra lies outside every array all the same.
                if hi < atom.hi:
                    term = terms.apply(
                        ops.minimum, [term, terms.constant(hi, term.dtype)], term.dtype
                    )
                if not isinstance(term, Read):
                    term = self.define(term, value.shape)
            term = terms.at(term, map(self._resolved, atom.operands))
            if isinstance(term.detail, Func) and term.detail.size > 1 and not term.names:
                term = self.define(term, ())  # Then only this element has to be kept.
            return terms.as_index(term, min(lo, hi), max(lo, hi))

        return x if x.is_affine else ix.rewrite(x, resolve)

    def define_pointwise(self, op: Op) -> None:
        """Give its term to the result of an op that needs no loop of its own."""
        result = op.result
        term = self.settle(self._recovered(result) or self._computed(op), result.shape)
        source = term.detail
        is_part = isinstance(source, Array) and is_small_part(result.tile.size, source.size)
        if self.layout.in_place and is_part:
            # As a func, the part can be read before its array is updated. See `inlining.py`.
            term = self.define(term, result.shape)
        self.values[result] = term

    def define_broadcast(self, op: Op) -> None:
        """A gather that many rows would each make again, as in `a * b[i]`, becomes a func."""
        (tile,), shape = op.operands, op.result.shape
        listed = gathered_along(self.term(tile), tile.tile.size)
        axes = [axis for k, axis in enumerate(op["axes"]) if ix.axis_name(k) in listed]
        own = {axis for axis, extent in zip(op["axes"], tile.shape, strict=True) if extent > 1}
        rows = math.prod(shape[k] for k in range(max(axes, default=0)) if k not in own)
        if rows > FAR and not self.target.gpu:
            whole = self.define(self.term(tile), tile.shape)
            assert op.kind.sources
            ((_, _, at),) = op.kind.sources(op, ix.position(shape), self.integer)
            self.values[op.result] = terms.at(whole, at)
        else:
            self.define_pointwise(op)

    def define_concatenation(self, op: Op) -> None:
        self.define_pointwise(op)
        if self.layout.by_parts and fragmented_axes(term := self._computed(op), op.result.shape):
            whole = self.array(term, op.result.shape)
            self.values[op.result] = terms.read(whole, ix.position(whole.shape))

    def define_window(self, update: Op) -> None:
        """Define a slice update whose other elements do not matter, unless an FFT has made it."""
        if update.result not in self.values:
            new, shape = update.operands[1], update.result.shape
            array = self.copy(self.term(new), shape)
            self.windows[array] = ops.window_starts(update, self.integer), new.shape
            self.values[update.result] = terms.read(array, ix.position(shape))

    def define_in_order(self, op: Op) -> None:
        """Define a barrier. A transposed tile is stored with its axes in order."""
        self.define_pointwise(op)
        term, shape = self.term(op.result), op.result.shape
        if (order := memory_order([term], shape)) and order[-1] != max(order):
            copy = self.define(term, shape, sorted(order))
            self.values[op.result] = terms.Redirection(self.from_memory)(copy)

    def define_whole(self, op: Op) -> None:
        """Define a barrier before the windows of a convolution. Padding becomes a func."""
        self.define_pointwise(op)
        term = self.term(op.result)
        if not (isinstance(term, Read) and all(x.is_affine for x in term.exprs)):
            self.values[op.result] = self.define(term, op.result.shape)

    def _recovered(self, value: Value) -> Term | None:
        if not is_integral(value.dtype):
            return None
        x = self.recovery.expr(value)
        lookups = [atom for atom in ix.atoms_in([x]) if isinstance(atom, ix.Lookup)]
        if x.is_constant:
            return terms.constant(x.constant, value.dtype)
        # The value is cheaper to compute in the program's own type.
        if x.names and lookups and self.recovery.wraps:
            return None
        if any(atom.names or atom.detail is value for atom in lookups) or not x.within(
            -SAFE_RANGE, SAFE_RANGE
        ):
            return None
        return terms.indexed(self._resolved(x), value.dtype)

    def _computed(self, op: Op) -> Term:
        shape, dtype = op.result.tile
        here = ix.position(shape)
        if op.kind is ops.constant:
            return terms.read(Array(shape, dtype, op["value"]), here)
        if op.kind is ops.iota:
            return terms.apply(
                ops.convert,
                [terms.indexed(here[op["axis"]], I32 if max(shape) <= limits(I32)[1] else I64)],
                dtype,
            )
        if op.kind.elementwise:
            return terms.apply(op.kind, map(self.term, op.operands), dtype)
        assert op.kind.sources
        *guarded, last = op.kind.sources(op, here, self.integer)
        term = terms.at(self.term(last.value), last.at)
        if not guarded and op.result.tile.size < last.value.tile.size:
            term = self._past_updates(term)
        for guard, value, at in reversed(guarded):
            if term.depth > DEEPEST_RECURSION:
                term = self.define(term, shape)
            term = terms.choice(guard, terms.at(self.term(value), at), term)
        return term

    def _past_updates(self, read: Term) -> Term:
        """Redirect a read past the updates that miss its places, to an older version that is kept.

        Updates that do not depend on each other, such as those of one colour in a red-black sweep,
        can then share a stage.
        """
        older = read
        while isinstance(older.detail, Func) and isinstance(body := older.detail.body, Choice):
            (guard,) = ix.compose(body.exprs, older.exprs)
            if older.detail in self._read_in_part or guard is not ix.FALSE:
                break
            older = terms.at(body.children[1], older.exprs)
        if isinstance(older.detail, Array) or older.detail in self._read_in_part:
            return older
        self._read_in_part.update([read.detail] if isinstance(read.detail, Func) else [])
        return read

    def combine(self, combiner: Block, arguments: Sequence[Term]) -> list[Term]:
        """The results of an elementwise region."""
        known = dict(zip(combiner.arguments, arguments, strict=True))

        def term(value: Value) -> Term:
            return known.get(value) or self.term(value)

        for op in combiner.ops:
            if op.kind is ops.constant:
                known[op.result] = terms.constant(op["value"].array, op.result.dtype)
            elif op.kind.elementwise:
                known[op.result] = terms.apply(op.kind, map(term, op.operands), op.result.dtype)
            else:
                known[op.result] = term(op.operands[0])
        return [*map(term, combiner.results)]
