"""Scatters and slice updates: pulled where their index inverts, and otherwise done in place."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from stridewise import index as ix
from stridewise.index import Expr, Index, Shape
from stridewise.ir import I32, I64, U32, Block, Op, OpKind, Value, limits, ops
from stridewise.passes.combiners import commutative_kind, identity
from stridewise.stages import reductions, terms
from stridewise.stages.bounds import moving_bounds, support, typical_extents
from stridewise.stages.graph import Graph, is_small_part, whole_array
from stridewise.stages.layout import TINY, digits_of
from stridewise.stages.stage import LARGEST_LOCAL, Stage, Store, spans_of
from stridewise.stages.terms import Array, Func, Term

MOST_LAYERS = 16
MOST_COPIES = 8  # private targets of one scatter
SPARE_BYTES = 256  # after each private copy
TURNS = 4  # spare rows that take updates in turn; a longer period would widen the vectors
MOST_FIELDS = 32  # updates that one scatter is unrolled into
FEWEST_RECORDS = 16
RUN_UNIT = 1024  # updates; a run is a multiple of this, so that tiles of a row can divide it


def define_slice_update(graph: Graph, op: Op) -> None:
    operand, update, *_ = op.operands
    starts = ops.window_starts(op, graph.integer)
    if not update.tile.size:
        graph.values[op.result] = graph.term(operand)
    elif all(start.is_constant for start in starts) and not _is_in_place(
        graph, operand, op.result, update.tile.size
    ):
        graph.define_pointwise(op)
    else:
        index = tuple(start + i for start, i in zip(starts, ix.position(update.shape), strict=True))
        base = graph.array(graph.term(operand), operand.shape)
        graph.values[op.result] = _push(
            graph, base, graph.term(update), update.shape, index, ix.TRUE, None
        )


def define_scatter(graph: Graph, op: Op) -> None:
    (operand, _, updates), (combiner,) = op.operands, op.regions
    old, shape, domain = graph.term(operand), operand.shape, updates.shape
    if not updates.tile.size:
        graph.values[op.result] = old
        return
    index, fits = ops.scatter_targets(op, graph.integer)
    new, kind = graph.term(updates), commutative_kind(combiner)
    # Updates that were flattened get their rows back, so that a source is known row by row.
    rows = sum(digits_of(index, domain), ())
    unflattened = ix.reshaped(ix.position(rows), rows, domain)
    layers = ix.invert(ix.compose(index, unflattened), rows, shape, MOST_LAYERS if kind else 1)
    if layers is not None and not _is_in_place(graph, operand, op.result, updates.tile.size):
        whole_windows = ix.all_of((ix.in_bounds(index, shape), 1 - fits)) is ix.FALSE
        new, (fits,) = terms.at(new, unflattened), ix.compose([fits], unflattened)
        for layer in layers:
            guard = (
                layer.written
                if whole_windows
                else ix.all_of((layer.written, *ix.compose([fits], layer.source)))
            )
            (combined,) = graph.combine(combiner, [old, terms.at(new, layer.source)])
            old = graph.settle(terms.choice(guard, combined, old), shape)
        graph.values[op.result] = old
    elif kind and (run := _run_length(graph, index, domain, shape)):
        graph.values[op.result] = _push_privately(graph, op, kind, index, fits, run)
    else:
        graph.values[op.result] = _push_records(
            graph, graph.array(old, shape), new, domain, index, fits, combiner
        )
        if "sorted" in op.attributes and isinstance(last := graph.effects[-1], Stage):
            last.store = last.store and dataclasses.replace(last.store, is_sorted=True)


def define_masked(graph: Graph, op: Op) -> None:
    """`where(mask, new, old)` and `old + where(mask, new, 0)` update what the mask bounds."""
    shape = op.result.shape
    for k, old in enumerate(op.operands):
        facts = [x for x in _changes(graph, op, k) if moving_bounds([x])]
        size = math.prod(typical_extents(ix.whole(shape), moving_bounds(facts)).values())
        if facts and _is_in_place(graph, old, op.result, size):
            new = terms.apply(op.kind, map(graph.term, op.operands), old.dtype)
            guard, base = ix.all_of(facts), graph.array(graph.term(old), shape)
            new = terms.Transform(functools.partial(ix.assume, condition=guard))(new)
            graph.values[op.result] = _push(
                graph, base, new, shape, ix.position(shape), guard, None
            )
            return
    graph.define_pointwise(op)


def _changes(graph: Graph, op: Op, k: int) -> Sequence[Expr]:
    """Conditions that hold wherever the result may differ from an operand that is in memory."""
    old = op.operands[k]
    if not (whole_array(graph.term(old), old.shape) or old in graph.pulled):
        return ()
    if op.kind is ops.select:
        mask = terms.as_guard(graph.term(op.operands[0])) if k else None
        return ix.conjuncts(1 - mask if k == 1 else mask) if mask else ()
    if k and op.kind is ops.subtract:
        return ()
    return support(graph.term(op.operands[1 - k]), terms.constant(0, old.dtype))


def _is_in_place(graph: Graph, operand: Value, result: Value, size: int) -> bool:
    """Whether an update that could be part of a formula is to be made in place instead."""
    is_in_memory = whole_array(graph.term(operand), operand.shape) is not None
    if operand.tile.nbytes <= LARGEST_LOCAL or not (is_in_memory or operand in graph.pulled):
        return False
    if graph.layout.in_place:
        return is_small_part(size, operand.tile.size)
    graph.pulled[result] = graph.pulled.pop(operand, 0) + size
    return False


def _run_length(graph: Graph, index: Index, domain: Shape, shape: Shape) -> int:
    """Updates for each private copy, or 0 for none. Shapes fix it, and so the order of the sum."""
    shortest = graph.layout.shortest_run
    if not shortest or math.prod(domain) < 2 * shortest:
        return 0
    if any(x.names == {ix.axis_name(0)} and x.is_affine for x in index):
        return 0
    count = math.prod(domain)
    # Each copy is filled and summed. A second thread is worth more of that than a further one.
    share = count / math.prod(shape)
    worthwhile = min(MOST_COPIES, domain[0], count // shortest, int(1.5 * share))
    worthwhile = min(worthwhile, max(2, int(share / 8)))
    run = -(-domain[0] // (1 << max(worthwhile, 1).bit_length() - 1))
    run += -run % math.gcd(shortest, RUN_UNIT) if _is_a_list(graph, domain) else 0
    return run if run < domain[0] else 0


def _is_a_list(graph: Graph, domain: Shape) -> bool:
    """Whether all axes but the first may be unrolled, so that it becomes the row."""
    return all(extent <= graph.layout.unroll for extent in domain[1:])


def _push_privately(graph: Graph, op: Op, kind: OpKind, index: Index, fits: Expr, run: int) -> Term:
    """Each run of updates goes into a copy of its own, so that runs may go to different threads.

    A scatter that continues another of its kind adds to the same copies.
    """
    (operand, _, updates), (combiner,) = op.operands, op.regions
    (shape, dtype), domain = operand.tile, updates.shape
    here = ix.position(shape)
    if count := len([*itertools.takewhile(terms.is_data, index)]):
        # The axes that data chooses along become one. It ends in spare rows, which keep the copies
        # on different cache lines and take the updates that do not fit, so that none is tested.
        leading, rest = shape[:count], shape[count:]
        rows, spare = math.prod(leading), -(-SPARE_BYTES // (math.prod(rest) * dtype.itemsize))
        place = ix.flatten(index[:count], leading)
        if ix.in_bounds(index[count:], rest) is ix.TRUE:
            turn = ix.mod(ix.position(domain)[0], min(TURNS, 1 << spare.bit_length() - 1))
            place, fits = ix.select(fits, place, rows + turn), ix.TRUE
        index, shape = (place, *index[count:]), (rows + spare, *rest)
        here = (ix.flatten(here[:count], leading), *here[count:])
    first = _short_axes(graph, domain, index, fits, run)
    has_fields = first < len(domain) and index[-1] is ix.position(domain)[-1]
    if is_padded := has_fields and shape[-1] == domain[-1] == 3:
        shape = (*shape[:-1], 4)  # so that a record is one vector
    wide = (-(-domain[0] // run), *shape)
    key = (kind, domain[0], run, wide)
    old, parts = graph.private.get((operand, key)) or (graph.term(operand), None)
    base = (
        graph.array(parts, wide)
        if parts
        else graph.copy(terms.constant(identity(kind, dtype), dtype), wide)
    )
    index = (ix.floordiv(ix.position(domain)[0], run), *index)
    new = graph.term(updates)
    parts = _push_records(graph, base, new, domain, index, fits, combiner, run, is_padded=is_padded)
    graph.private[op.result, key] = old, parts
    (total,) = reductions.reduce(graph, combiner, [parts], wide, (0,))
    (result,) = graph.combine(combiner, [old, terms.at(total, (ix.ZERO, *here))])
    return graph.settle(result, operand.shape)


def _short_axes(graph: Graph, domain: Shape, index: Index, fits: Expr, run: int) -> int:
    """The first of the last axes of a scatter's updates that are unrolled.

    Unless the updates commute, that is only an axis whose places are fields of the target.
    """
    first = len(domain)
    if graph.target.gpu or not any(map(terms.is_data, index)):
        return first
    while first > 1 and domain[first - 1] <= graph.layout.unroll:
        is_field = index[-1] is ix.position(domain)[first - 1] and index[-1].names - fits.names
        if not (run or is_field or domain[first - 1] == 1):
            break
        first -= 1
    is_worthwhile = domain and domain[first - 1] >= FEWEST_RECORDS
    return first if is_worthwhile and math.prod(domain[first:]) <= MOST_FIELDS else len(domain)


def _push_records(
    graph: Graph,
    base: Array,
    new: Term,
    domain: Shape,
    index: Index,
    fits: Expr,
    combiner: Block,
    run: int = 0,
    *,
    is_padded: bool = False,
) -> Term:
    """One update for each place along short last axes, so that vectors run along the long one."""
    first = _short_axes(graph, domain, index, fits, run)
    records: dict[tuple[Expr, ...], Array] = {}
    taken: set[Index] = set()
    for place in itertools.product(*map(range, domain[first:])):
        at = (*ix.position(domain[:first]), *map(ix.const, place))
        guard, *to = ix.compose((fits, *index), at)
        is_field = bool(place) and to[-1].is_constant and tuple(to) not in taken
        taken.add(tuple(to))
        record = records.setdefault((guard, *to[:-1]), base) if is_field else None
        fields = [(terms.at(new, at), tuple(to))]
        if is_padded and place[-1] == domain[-1] - 1:
            fields.append((terms.constant(0, base.dtype), (*to[:-1], to[-1] + 1)))
        for value, field in fields:
            result = _push(graph, base, value, domain[:first], field, guard, combiner, run, record)
            base = graph.array(result, base.shape)
    return result


def _push(
    graph: Graph,
    base: Array,
    new: Term,
    domain: Shape,
    index: Index,
    fits: Expr,
    combiner: Block | None,
    run: int = 0,
    record: Array | None = None,
) -> Term:
    """Store element by element. Values and targets are computed beforehand, in vectors."""
    axes = [axis for axis, extent in enumerate(domain) if extent > 1]
    extents = tuple(domain[axis] for axis in axes)
    renamed = dict(zip(map(ix.axis_name, axes), ix.position(extents), strict=True))
    new = terms.substitution(renamed)(new)
    fits, *targets = (ix.substitute(x, renamed) for x in (fits, *index))
    if run and isinstance(new.detail, Array) and all(x.is_affine for x in new.exprs):
        pass  # it is in memory, and not in the private copies
    elif 1 < math.prod(extents) <= TINY:  # as a stored value it is unrolled, and so is its source
        new = terms.read(graph.array(new, extents), ix.position(extents))
    elif not isinstance(new.detail, Func) or new.exprs != ix.position(extents):
        new = graph.define(new, extents, range(len(extents)))
    for axis, x in enumerate(targets):
        if terms.is_data(x):
            last = base.shape[axis] - 1
            marked = ix.select(fits, ix.clamp(x, 0, last), ix.const(-1))
            least = 0 if fits is ix.TRUE else -1
            dtype = I64 if last > limits(I32)[1] else I32 if least else U32
            targets[axis] = terms.as_index(
                graph.define(terms.indexed(marked, dtype), extents), least, last
            )
            fits = ix.nonnegative(targets[axis])
    result = Array(base.shape, base.dtype)
    if combiner:
        (new,) = graph.combine(combiner, [terms.read(result, targets), new])
    graph.effects.append(
        Stage(spans_of(extents), new, Store(result, tuple(targets), base, fits, run, record))
    )
    return terms.read(result, ix.position(base.shape))
