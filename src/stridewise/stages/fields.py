"""Giving stages the shape that loops want: flat buffers are cut into fields and viewed in rows."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

from stridewise import index as ix
from stridewise.index import Expr, Index
from stridewise.ir import replaced
from stridewise.stages import terms
from stridewise.stages.bounds import reduced_bounds
from stridewise.stages.fragments import fragmented_axes
from stridewise.stages.layout import SHORTEST_ROW
from stridewise.stages.stage import Stage, box_of, spans_of
from stridewise.stages.terms import REDUCTION_VARIABLE, Choice, Read, Reduction, Source, Term
from stridewise.target import Target

MOST_FIELDS = 200
LONGEST_RECORD = 32
LEAST_RECORDS = 16  # in a row


def shape_stages(stages: list[Stage], target: Target, *, by_parts: bool) -> list[Stage]:
    wanted = {source for stage in stages for source in stage.reads}
    shaped: list[Stage] = []
    for stage in stages:
        divisible = (
            stage.store and stage not in wanted and not stage.is_update and stage.sequence is None
        )
        parts = _parts(stage) if divisible and by_parts else [stage]
        for field in (x for part in parts for x in _divided(part)) if divisible else parts:
            field.redefine(_tidied(field), field.store)
            shaped += [field] if target.gpu else [*_outlined(field), field]
    return shaped


def _exprs(stage: Stage, *kinds: type[Term]) -> list[Expr]:
    return [x for term in terms.walk(stage.body) if isinstance(term, kinds) for x in term.exprs]


def _moved(stage: Stage, axis: int, extents: tuple[int, ...], start: int) -> Stage:
    """The part of a stage from `start` on, with one axis viewed as several of these extents."""
    assert stage.store
    shape = replaced(stage.shape, axis, *extents)
    kept = tuple(extent for extent in shape if extent > 1)
    variables = iter(ix.position(kept))
    here = [next(variables) if extent > 1 else ix.ZERO for extent in shape]
    stop = axis + len(extents)
    index = (*here[:axis], start + ix.flatten(here[axis:stop], extents), *here[stop:])
    store = dataclasses.replace(stage.store, index=ix.compose(stage.store.index, index))
    return Stage(spans_of(kept), terms.at(stage.body, index), store)


def _parts(stage: Stage) -> list[Stage]:
    """A stage for each formula along the axis that has the most."""
    found = {} if isinstance(stage.body, Reduction) else fragmented_axes(stage.body, stage.shape)
    axis = max(found, key=lambda axis: len(found[axis]), default=None)
    if axis is None or len(found[axis]) > MOST_FIELDS:
        return [stage]
    return [_moved(stage, axis, (len(span),), span.start) for span in found[axis]]


def _fields(stage: Stage, *, is_flat: bool) -> Iterator[Stage]:
    """Cut where the formula changes, if that shows a flat buffer and not just an array's edges."""
    if stage.shape and not isinstance(stage.body, Reduction):
        name, extent = ix.axis_name(0), stage.shape[0]
        guards = _exprs(stage, Choice)
        spans = [piece.box[name] for piece in ix.split(guards, {name: range(extent)}, MOST_FIELDS)]
        has_rows = any(period >= SHORTEST_ROW for period, _ in _periods(guards, name, extent))
        has_parts = 4 * max(map(len, spans)) < 3 * extent and extent > 64 * len(spans)
        if len(spans) > 1 and (is_flat or has_rows or (len(stage.shape) == 1 and has_parts)):
            for span in spans:
                yield from _in_rows(_moved(stage, 0, (len(span),), span.start))
            return
    yield from _in_rows(stage)


def _periods(exprs: list[Expr], name: str, extent: int) -> list[tuple[int, int]]:
    """Those that repeat often enough to be an axis. A mere wrap-around is an edge."""
    return [(period, phase) for period, phase in ix.periods(exprs, name) if extent >= 2 * period]


def _record_length(stage: Stage) -> int:
    """The short period of a row in which most places have a formula of their own, or else 0."""
    if not stage.shape or isinstance(stage.body, Reduction):
        return 0
    name, extent = ix.axis_name(len(stage.shape) - 1), stage.shape[-1]
    guards = Counter(
        period
        for guard in set(_exprs(stage, Choice))
        for period in {period for period, _ in _periods([guard], name, extent)}
        if 2 < period <= min(LONGEST_RECORD, extent // LEAST_RECORDS)
        and _picks_a_field(guard, name, extent, period)
    )
    return min((period for period, count in guards.items() if 2 * count >= period), default=0)


def _picks_a_field(guard: Expr, name: str, extent: int, period: int) -> bool:
    """Then the place alone settles it for most places. That of a plane of short rows is open."""
    first = period * ix.variable(name, 0, extent // period - 1)
    places = (ix.substitute(guard, {name: first + place}) for place in range(period))
    return 2 * sum(x.is_constant for x in places) > period


def _divided(stage: Stage) -> Iterator[Stage]:
    """A row of records gets a stage for each place in one. Their stores go out interleaved."""
    if not (length := _record_length(stage)):
        yield from _fields(stage, is_flat=False)
        return
    assert stage.store
    *outer, extent = stage.shape
    for place in range(length):
        shape = (*outer, len(range(place, extent, length)))
        *rows, record = ix.position(shape)
        index = (*rows, record * length + place)
        store = dataclasses.replace(stage.store, index=ix.compose(stage.store.index, index))
        field = Stage(spans_of(shape), terms.at(stage.body, index), store)
        yield from _fields(field, is_flat=not outer)


def _in_rows(stage: Stage) -> Iterator[Stage]:
    """Split each axis that is divided by a constant. A ragged head or tail is a field apart."""
    exprs = (
        [] if isinstance(stage.body, Reduction) else _exprs(stage, Choice) or _exprs(stage, Read)
    )
    for axis, extent in enumerate(stage.shape):
        found = _periods(exprs, ix.axis_name(axis), extent)
        is_row = axis == len(stage.shape) - 1
        if found and found[0][0] >= SHORTEST_ROW and (is_row or len(stage.shape) == 2):
            period = found[0][0]
            head = min(phase for other, phase in found if other == period)
            rows, tail = divmod(extent - head, period)
            for start, length in (0, head), (extent - tail, tail):
                if length:
                    yield _moved(stage, axis, (length,), start)
            yield from _in_rows(_moved(stage, axis, (rows, period), head))
            return
    if stage.shape and stage.shape[-1] > 1 and not isinstance(stage.body, Reduction):
        found = _periods(_exprs(stage, Read), ix.axis_name(len(stage.shape) - 1), stage.shape[-1])
        if (
            found
            and found[0][0] >= SHORTEST_ROW
            and stage.shape[-1] % found[0][0] == found[0][1] == 0
        ):
            period = found[0][0]
            yield from _in_rows(
                _moved(stage, len(stage.shape) - 1, (stage.shape[-1] // period, period), 0)
            )
            return
    yield stage


def _tidied(stage: Stage) -> Term:
    """An index that has only one form where it stays inside its source may have it everywhere."""
    box = box_of(stage.spans)
    guards = {(a.source, a.index): a.guards for a in stage.accesses if not a.is_lookup}

    def tidy(source: Source, index: Index) -> Term:
        holding = guards.get((source, index), ())
        index = tuple(ix.without_quotients(x, holding) for x in index)
        if (
            not all(x.is_affine for x in index)
            and (inside := ix.in_bounds(index, source.shape)) is not ix.TRUE
        ):
            names = frozenset().union(*(x.names for x in index if not x.is_affine))
            part = {name: span for name, span in box.items() if name in names}
            pieces = [p for p in ix.split((inside, *index), part, 12) if p.exprs[0] is not ix.FALSE]
            if pieces:
                widest = max(pieces, key=lambda piece: piece.volume)
                form = tuple(ix.substitute(x, ix.narrowing(part)) for x in widest.exprs[1:])
                if all(
                    tuple(ix.substitute(x, ix.narrowing(p.box)) for x in form) == p.exprs[1:]
                    for p in pieces
                ):
                    index = form
        return terms.read(source, index)

    return terms.Transform(on_read=tidy)(stage.body)


def _outlined(stage: Stage) -> list[Stage]:
    """A reduction along a row has no versions, so elements with edges get a stage apart."""
    reduction = stage.body
    if (
        not isinstance(reduction, Reduction)
        or not reduction.along_row
        or not reduction.count.is_constant
    ):
        return []
    position = ix.position((*stage.shape, reduction.count.hi))
    along = (*stage.position, ix.variable(REDUCTION_VARIABLE, 0, reduction.count.hi - 1))
    rows, children = [], list(reduction.children)
    for k, masked in enumerate(reduction.elements):
        element = masked.children[0] if reduced_bounds(reduction) else masked
        exprs = (x for term in terms.walk(element) for x in term.exprs)
        if element is not masked:  # a gather has no edges, and apart it could lose its bounds
            exprs = (x for x in exprs if not terms.is_data(x))
        if any(ix.slope(x, REDUCTION_VARIABLE) is None for x in exprs):
            body = terms.substitution({REDUCTION_VARIABLE: position[-1]})(element)
            rows.append(Stage((*stage.spans, range(reduction.count.hi)), body))
            children[k] = terms.read(rows[-1], along)
            if element is not masked:
                arms = children[k], masked.children[1]
                children[k] = Choice.make(masked.dtype, None, arms, masked.exprs)
    stage.redefine(
        Reduction.make(reduction.dtype, reduction.detail, tuple(children), reduction.exprs),
        stage.store,
    )
    return rows
