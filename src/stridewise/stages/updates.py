"""Updates and masked reductions, whose work should follow the part that matters.

An update is either *pulled* into the formula for each element of its result, or *pushed* into the
memory of the old array. The layout says which, for the small ones that could be either.

1. A scatter whose index inverts, or a slice update, can be pulled. Any other is pushed.
   One whose place is known only at run time is pulled only to save a copy or a pass.
2. Any formula can be pushed if it differs from an array in memory in only a small area. It is
   computed in a window round each part of that area, and written there.
3. Likewise a reduction visits only the window outside which its elements are neutral.

    where(i == t, y[j], x[i, j])      is pushed as      x[t, j] = y[j]
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from stridewise import index as ix
from stridewise.analysis.combiners import commutative_kind, identity
from stridewise.analysis.regions import (
    Window,
    is_small_part,
    new_elements,
    patches,
    relaxed,
    typical_size,
)
from stridewise.index import Expr, Index, Layer, Shape
from stridewise.ir import BOOL, Op, TileType, Value, ops
from stridewise.limits import LANES, LARGE, LARGEST_LOCAL, MOST_CASES, RARE
from stridewise.stages import terms
from stridewise.stages.bounds import hull, is_moving, positions_in
from stridewise.stages.graph import Graph, whole_array
from stridewise.stages.levels import in_one_level
from stridewise.stages.list_updates import by_target
from stridewise.stages.running_totals import define_reduction
from stridewise.stages.scatters import Updates, push, push_scatter
from stridewise.stages.storage import digits_of, indices_in
from stridewise.stages.terms import Func, Term


def define_slice_update(graph: Graph, op: Op) -> None:
    operand, update, *_ = op.operands
    starts, size = ops.window_starts(op, graph.integer), update.tile.size
    if not size:
        graph.values[op.result] = graph.term(operand)
    elif _is_pulled_if_moving(graph, op) or (
        all(start.is_constant for start in starts) and not _is_in_place(graph, op, size)
    ):
        graph.define_pointwise(op)
    else:
        index = tuple(start + i for start, i in zip(starts, ix.position(update.shape), strict=True))
        base = graph.array(graph.term(operand), operand.shape)
        graph.values[op.result] = push(
            graph, base, Updates(graph.term(update), update.shape, index)
        )


def define_scatter(graph: Graph, op: Op) -> None:
    (operand, _, updates), (combiner,) = op.operands, op.regions
    old, shape, domain = graph.term(operand), operand.shape, updates.shape
    if not updates.tile.size:
        graph.values[op.result] = old
        return
    index, fits = ops.scatter_targets(op, graph.integer)
    new, kind = graph.term(updates), commutative_kind(combiner)
    # Flattened updates get their axes back, so that the index can be inverted row by row.
    rows = sum(digits_of(index, domain), ())
    unflattened = ix.reshaped(ix.position(rows), rows, domain)
    in_rows, new = ix.compose(index, unflattened), terms.at(new, unflattened)
    is_list = len(domain) == 1 and not any(map(terms.is_data, index))
    is_list &= any(positions_in(x) and not x.is_affine for x in index)
    placed = by_target(graph, new, in_rows, domain[0], shape) if is_list else None
    # Updates that land on one place may come in any order if they commute, or are equal.
    are_equal = placed and combiner.results == combiner.arguments[1:]
    layers = ix.invert(in_rows, rows, shape, most := MOST_CASES if kind or are_equal else 1)
    if layers is not None:
        layers = None if _is_in_place(graph, op, updates.tile.size) else layers
    elif any(map(terms.is_data, index)):
        layers = _invert_by_batch(in_rows, rows, shape)
        layers = layers if layers and _would_split_a_pass(graph, op) else None
    elif _is_pulled_if_moving(graph, op):
        layers = _invert_moving(in_rows, rows, shape, most)
    if layers is not None:
        whole_windows = ix.all_of((ix.in_bounds(index, shape), 1 - fits)) is ix.FALSE
        (fits,) = ix.compose([fits], unflattened)
        for layer in layers:
            guard = (
                layer.written
                if whole_windows
                else ix.all_of((layer.written, *ix.compose([fits], layer.source)))
            )
            (combined,) = graph.combine(combiner, [old, placed or terms.at(new, layer.source)])
            old = graph.settle(terms.choice(guard, combined, old), shape)
        graph.values[op.result] = old
    else:
        level = in_one_level(
            graph, operand, Updates(graph.term(updates), domain, index, fits, combiner)
        )
        graph.values[op.result] = level or push_scatter(graph, op, index, fits)


def _invert_moving(index: Index, domain: Shape, target: Shape, most: int) -> list[Layer] | None:
    """`ix.invert`, for a fixed pattern of places whose corner may be known only at run time."""
    corner = [-relaxed(-x, ix.whole(domain)) for x in index]
    pattern = tuple(x - start for x, start in zip(index, corner, strict=True))
    extents = tuple(x.hi + 1 for x in pattern)
    inner = [x - start for x, start in zip(ix.position(target), corner, strict=True)]
    inside, layers = ix.in_bounds(inner, extents), ix.invert(pattern, domain, extents, most)
    return layers and [
        Layer(ix.all_of((inside, *ix.compose([x.written], inner))), ix.compose(x.source, inner))
        for x in layers
    ]


def _invert_by_batch(index: Index, domain: Shape, target: Shape) -> list[Layer] | None:
    """Invert a scatter that has one update for each member of a batch, at a place given by data.

    For `u.at[b, x[b], y[b]]`, the update at `(b, i, j)` is number `b`, if `i == x[b], j == y[b]`.
    The batch must not run along the rows, where each lane would have to look up its own place.
    """
    here, source = ix.position(target), list[Expr]()
    for member in ix.position(domain):
        if member.names and member not in index[:-2]:
            return None
        source.append(here[index.index(member)] if member.names else member)
    lands = map(ix.equal, ix.compose(index, source), here)
    return [Layer(ix.all_of((ix.in_bounds(source, domain), *lands)), tuple(source))]


def _is_pulled_if_moving(graph: Graph, update: Op) -> bool:
    """Whether to pull an update even if its place is known only at run time."""
    if _would_need_a_copy(graph, update):
        return True
    starts = () if update.kind is ops.scatter else ops.window_starts(update, graph.integer)
    is_fixed = bool(starts) and all(start.is_constant for start in starts)
    return not is_fixed and _would_split_a_pass(graph, update)


def _would_split_a_pass(graph: Graph, update: Op) -> bool:
    """Whether pushing a few elements would part the formula that makes a grid from its readers.

    A point source between two steps of a stencil does that. The update is then pulled, unless the
    layout says otherwise.
    """
    old, size = update.operands[0], new_elements(update).tile.size
    is_computed = isinstance(graph.term(old).detail, Func) and len(old.shape) > 1
    is_few = old.tile.size >= LARGE and size * RARE <= math.prod(old.shape[:-1]) * LANES
    if graph.layout.in_place or graph.target.gpu or not (is_computed and is_few):
        return False
    if is_swept := update.results[0] in graph.versions.swept:
        graph.pulled[update.results[0]] = graph.pulled.pop(old, 0) + size
    return is_swept


def _would_need_a_copy(graph: Graph, update: Op) -> bool:
    """Whether pushing a small update would fill a new array, only for formulas to read it."""
    old, reader = update.operands[0], graph.versions.passing.get(update.result)
    if not is_small_part(new_elements(update).tile.size, old.tile.size):
        return False
    if isinstance(term := graph.term(old), terms.Const):
        return bool(reader) or old.dtype == BOOL  # A mask is cheap, however many read it.
    is_view = isinstance(term.detail, terms.Array) and not whole_array(term, old.shape)
    return reader is not None and (is_view or old in reader.operands)


def _is_in_place(graph: Graph, update: Op, size: int) -> bool:
    """Whether an update that could be pulled is to be pushed."""
    old = update.operands[0]
    if old.tile.nbytes <= LARGEST_LOCAL:
        return False
    if not (whole_array(graph.term(old), old.shape) or old in graph.pulled):
        return graph.layout.by_parts and is_small_part(size, old.tile.size)
    if graph.layout.in_place:
        return is_small_part(size, old.tile.size) and not _would_need_a_copy(graph, update)
    graph.pulled[update.result] = graph.pulled.pop(old, 0) + size
    return False


def push_changes(graph: Graph, value: Value) -> None:
    """Make a value by updating an array in memory, if it differs from one in a small area."""
    term, shape = graph.term(value), value.shape
    if value.tile.nbytes <= LARGEST_LOCAL or whole_array(term, shape) or value in graph.pulled:
        return
    box = ix.whole(shape)
    for old, area in graph.changes.of(term, box).items():
        if not (isinstance(old, Term) and whole_array(old, shape)):
            continue
        if is_small_part(size := typical_size(area, box), value.tile.size):
            if not graph.layout.in_place:
                graph.pulled[value] = size
                return
            # Each patch stores the value's full formula, so patches that overlap write the same.
            for windows, bounds in patches(area, box):
                bounds = tuple(map(terms.Redirection(graph.from_memory).expr, bounds))
                guard = ix.all_of(map(ix.nonnegative, filter(is_moving, bounds)))
                old = push(graph, graph.array(old, shape), _within(term, shape, windows, guard))
            graph.values[value] = old
            return


def _within(term: Term, shape: Shape, windows: Sequence[Window], guard: Expr | None) -> Updates:
    """The elements of a value in some windows, wherever a guard holds.

    A window that leaves the array is moved back into it. But with a guard, a window of one place is
    skipped instead, since only the unmoved place settles a mask such as `i == t`.
    """
    if isinstance(term.detail, Func) and not isinstance(term.detail.body, terms.Reduction):
        term = terms.at(term.detail.body, term.exprs)
    term = terms.Transform(functools.partial(ix.assume, condition=guard or ix.TRUE))(term)
    sizes = tuple(x.size for x in windows)
    starts = [
        x.start
        if guard and x.size == 1 and not positions_in(x.start)
        else ix.clamp(x.start, 0, extent - x.size)
        for x, extent in zip(windows, shape, strict=True)
    ]
    place = tuple(map(Expr.__add__, starts, ix.position(sizes)))
    # The start of a slanted window depends on the places along the other axes.
    place = tuple(map(Expr.__add__, ix.compose(starts, place), ix.position(sizes)))
    fits = ix.all_of((*ix.compose([guard or ix.TRUE], place), ix.in_bounds(place, shape)))
    return Updates(terms.at(term, place), sizes, place, fits)


def define_masked_reduction(graph: Graph, op: Op) -> None:
    """A reduction whose elements are neutral outside a small window reduces only that window."""
    tile, axes, narrow = op.operands[0], op["axes"], op
    if (kind := commutative_kind(op.regions[0])) and tile.tile.nbytes > LARGEST_LOCAL:
        term, shape = graph.term(tile), tile.shape
        if not op.result.shape:  # A flattened array gets its axes back, which its mask may bound.
            shape = sum(digits_of(indices_in(term), shape), ())
            term = terms.at(term, ix.reshaped(ix.position(shape), shape, tile.shape))
            axes = tuple(range(len(shape)))
        area = graph.changes.from_constant(term, box := ix.whole(shape), identity(kind, tile.dtype))
        kept = [name for axis, name in enumerate(box) if axis not in axes]
        for windows, _ in patches((tuple(hull(area)),), box, kept):
            part = Value(TileType(tuple(x.size for x in windows), tile.dtype))
            if is_small_part(part.tile.size, tile.tile.size):
                graph.values[part] = _within(term, shape, windows, None).new
                narrow = Op(ops.reduce, (part, op.operands[1]), {"axes": axes}, op.regions)
    define_reduction(graph, narrow)
    graph.values.update(zip(op.results, map(graph.term, narrow.results), strict=True))
