"""Any proved scatter, as slice updates where it is made of rectangles and as a select elsewhere."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stridewise import index as ix
from stridewise.index import Expr, Index, Piece, Shape
from stridewise.ir import I32, I64, Block, Value, limits, ops, replaced
from stridewise.passes.combiners import commutative_kind, identity, ignores_old
from stridewise.passes.materialize import Materializer
from stridewise.passes.slicing.reads import (
    FEW_PIECES,
    NoLoweringError,
    Reader,
    has_symbols,
    symbolic_part,
)

MOST_LAYERS = 12


class CollisionError(NoLoweringError):
    """Updates may land on one element, and cannot be applied together."""


@dataclass(frozen=True)
class Updates:
    """The element at each position of `values` goes to `index`, if inside and `mask` allows."""

    values: Sequence[Value]
    index: Index
    mask: Value | None = None

    @property
    def shape(self) -> Shape:
        return self.values[0].shape

    def changed(self, change: Callable[[Value], Value], index: Sequence[Expr]) -> Updates:
        return Updates([*map(change, self.values)], tuple(index), self.mask and change(self.mask))


class Writer:
    """Lowers one scatter.

    XLA's CPU back end may fuse a slice of a tile into an in-place update of that tile, and then
    reads what it has overwritten. So slice updates are made only when `in_place` says it is safe.
    """

    def __init__(self, reader: Reader, combiner: Block, *, unique: bool, in_place: bool) -> None:
        self.reader, self.builder, self.combiner = reader, reader.builder, combiner
        self.unique, self.in_place = unique, in_place

    def write(self, targets: Sequence[Value], updates: Updates) -> Sequence[Value]:
        shape = targets[0].shape
        for axis in range(len(shape) - 1):
            if offset := ix.rejoined(updates.index[axis : axis + 2], shape[axis : axis + 2]):
                flat = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
                index = (*updates.index[:axis], offset, *updates.index[axis + 2 :])
                written = self.write(
                    [self.builder.reshape(target, flat) for target in targets],
                    dataclasses.replace(updates, index=index),
                )
                return [self.builder.reshape(target, shape) for target in written]
        updates = self._without_repeats(updates)
        for axis, x in enumerate(updates.index):
            if has_symbols(x):
                return self._at_run_time(targets, updates, axis)
        if (
            self.in_place
            and updates.mask is None
            and (parts := self._rectangles(targets, updates)) is not None
        ):
            try:
                return functools.reduce(self._update_slices, parts, targets)
            except NoLoweringError:
                pass
        return self._select(targets, updates)

    def _without_repeats(self, updates: Updates) -> Updates:
        """Combine beforehand the updates along any axis that the index ignores."""
        b, kind = self.builder, commutative_kind(self.combiner)
        if updates.mask or not (kind or ignores_old(self.combiner)):
            return updates
        shape = updates.shape
        for axis, extent in enumerate(shape):
            name = ix.axis_name(axis)
            if extent > 1 and not any(name in x.names for x in updates.index):
                if kind is None:
                    last = functools.partial(b.slice, axis=axis, start=extent - 1, stop=extent)
                    return self._without_repeats(updates.changed(last, updates.index))
                (value,) = updates.values
                with b.region(argument.type for argument in self.combiner.arguments) as region:
                    region.results = [b(kind, *region.arguments)]
                initial = b.constant(identity(kind, value.dtype), value.dtype)
                value = b.reshape(
                    b(ops.reduce, value, initial, axes=(axis,), regions=[region]),
                    replaced(shape, axis, 1),
                )
                return self._without_repeats(Updates([value], updates.index))
            for period, phase in ix.periods(updates.index, name):
                if 1 < period < extent and extent % period == phase == 0:
                    digits = replaced(shape, axis, extent // period, period)
                    index = ix.compose(
                        updates.index, ix.reshaped(ix.position(digits), digits, shape)
                    )
                    return self._without_repeats(
                        updates.changed(functools.partial(b.reshape, shape=digits), index)
                    )
        return updates

    def _rectangles(self, targets: Sequence[Value], updates: Updates) -> list[Updates] | None:
        """The affine parts that land inside, if they are few and no two updates collide."""
        shape = targets[0].shape
        if ix.invert(updates.index, updates.shape, shape, 1) is None:
            return None
        inside = ix.in_bounds(updates.index, shape)
        pieces = ix.split((inside, *updates.index), ix.whole(updates.shape), 4 * FEW_PIECES)
        pieces = [piece for piece in pieces if piece.exprs[0] is not ix.FALSE]
        if len(pieces) > FEW_PIECES or not all(x.is_affine for p in pieces for x in p.exprs):
            return None
        return [self._part(updates, piece.box, piece.exprs[1:]) for piece in pieces]

    def _part(self, updates: Updates, box: ix.Box, index: Sequence[Expr]) -> Updates:
        def cut(value: Value) -> Value:
            for axis, span in enumerate(box.values()):
                value = self.builder.slice(value, axis, span.start, span.stop)
            return value

        here = ix.position(tuple(map(len, box.values())))
        moved = (i + span.start for i, span in zip(here, box.values(), strict=True))
        return updates.changed(cut, ix.compose(index, moved))

    def _update_slices(self, targets: Sequence[Value], updates: Updates) -> Sequence[Value]:
        """View the targets in rows as long as the widest stride, until the update is a rectangle."""
        b, shape, index = self.builder, targets[0].shape, updates.index
        for axis, x in enumerate(index):
            terms = ix.nested(x)
            if terms is None or any(x.names & other.names for other in index[:axis]):
                raise NoLoweringError
            if not terms or abs(terms[0][1]) == 1:
                continue
            pitch = abs(terms[0][1])
            if shape[axis] % pitch:
                raise NoLoweringError
            row, column = ix.floordiv(x, pitch), ix.mod(x, pitch)
            pieces = ix.split((row, column), ix.whole(updates.shape), 3)
            if not all(y.is_affine for piece in pieces for y in piece.exprs):
                raise NoLoweringError
            views: Sequence[Value] = [
                b.reshape(t, replaced(shape, axis, shape[axis] // pitch, pitch)) for t in targets
            ]
            for piece in pieces:
                views = self._update_slices(
                    views, self._part(updates, piece.box, replaced(index, axis, *piece.exprs))
                )
            return [b.reshape(view, shape) for view in views]
        sizes = tuple(x.hi - x.lo + 1 for x in index)
        layers = ix.invert(tuple(x - x.lo for x in index), updates.shape, sizes, 1)
        assert layers is not None
        new = [self.reader.read(value, layers[0].source, sizes) for value in updates.values]
        window = tuple(i + x.lo for i, x in zip(ix.position(sizes), index, strict=True))
        combined = b.apply(
            self.combiner, [*(self.reader.read(t, window, sizes) for t in targets), *new]
        )
        if sizes == shape:
            return combined
        starts = [b.constant(x.lo) for x in index]
        return [
            b(ops.dynamic_update_slice, *pair, *starts)
            for pair in zip(targets, combined, strict=True)
        ]

    def _select(self, targets: Sequence[Value], updates: Updates) -> Sequence[Value]:
        """Each element of the target reads the update that lands on it, and keeps its bits if none does."""
        b, shape = self.builder, targets[0].shape
        layers = ix.invert(updates.index, updates.shape, shape, MOST_LAYERS)
        if layers is None:
            raise CollisionError
        # Layers keep the updates' order, as XLA does, when no axis is indexed by two variables.
        in_order = all(len(names) <= 1 for _, names in ix.components(updates.index))
        if len(layers) > 1 and not (in_order or self.unique or commutative_kind(self.combiner)):
            raise CollisionError
        for layer in layers:
            new = [self.reader.read(value, layer.source, shape) for value in updates.values]
            combined = b.apply(self.combiner, [*targets, *new])
            masks = [self._mask(layer.written, shape)] if layer.written is not ix.TRUE else []
            masks += [self.reader.read(updates.mask, layer.source, shape)] if updates.mask else []
            if masks:
                mask = functools.reduce(functools.partial(b, ops.and_), masks)
                combined = [
                    b(ops.select, mask, *pair) for pair in zip(combined, targets, strict=True)
                ]
            targets = combined
        return targets

    def _mask(self, condition: Expr, shape: Shape) -> Value:
        b, names = self.builder, list(ix.whole(shape))
        dtype = I32 if max(shape, default=0) <= limits(I32)[1] else I64
        iotas = Materializer(
            b, lambda var: b(ops.iota, shape=shape, dtype=dtype, axis=names.index(var.detail))
        )
        return b.splat(iotas.condition(condition), shape)

    def _at_run_time(
        self, targets: Sequence[Value], updates: Updates, axis: int
    ) -> Sequence[Value]:
        b, reader, x = self.builder, self.reader, updates.index[axis]
        rest, extent = x - symbolic_part(x), targets[0].shape[axis]
        if self.in_place and x.within(0, extent - 1) and not has_symbols(rest):
            start = symbolic_part(x) + rest.lo
            windows = [reader.window(t, axis, start, rest.hi - rest.lo + 1) for t in targets]
            within = dataclasses.replace(
                updates, index=replaced(updates.index, axis, rest - rest.lo)
            )
            pairs = zip(targets, self.write(windows, within), strict=True)
            return [
                b(ops.dynamic_update_slice, t, new, *reader.starts(t, axis, start))
                for t, new in pairs
            ]
        return self.write(targets, self._spread(updates, axis, extent))

    def _spread(self, updates: Updates, axis: int, extent: int) -> Updates:
        """Move the run-time offset out of the index, by placing the updates in a longer table."""
        b, x = self.builder, updates.index[axis]
        others = replaced(updates.index, axis)
        if not x.names:  # one element: the mask is a comparison with each position
            shape = (*updates.shape, extent)
            here = b(ops.iota, shape=shape, dtype=I64, axis=len(updates.shape))
            mask = b(ops.equal, here, b.splat(self.reader.symbols.integer(x), shape))
            along = functools.partial(b.broadcast, shape=shape, axes=range(len(updates.shape)))
            spread = updates.changed(along, replaced(updates.index, axis, ix.position(shape)[-1]))
            return dataclasses.replace(
                spread, mask=b(ops.and_, mask, spread.mask) if spread.mask else mask
            )
        form = ix.as_form(x)
        if form is None or any(x.names & other.names for other in others):
            raise NoLoweringError
        form = dataclasses.replace(
            form, outer=ix.select(ix.inside(form.outer, 0, extent), form.outer, ix.const(-1))
        )
        found, offset = ix.window(form), form.varying - form.varying.lo
        kept = [k for k in range(len(updates.shape)) if ix.axis_name(k) not in x.names]
        here = ix.position(updates.shape)
        dense = (*(updates.shape[k] for k in kept), offset.hi + 1)
        shape = (*dense[:-1], sum(piece.volume for piece in found.pieces))
        layers = ix.invert((*(here[k] for k in kept), offset), updates.shape, dense, 1)
        if layers is None:
            raise CollisionError
        (layer,) = layers

        def placed(value: Value) -> Value:
            starts = self.reader.starts(value, len(kept), found.start)
            return b(ops.dynamic_update_slice, b.constant(0, value.dtype, shape), value, *starts)

        mask = self._mask(layer.written, dense)
        if updates.mask:
            mask = b(ops.and_, mask, self.reader.read(updates.mask, layer.source, dense))
        values = [placed(self.reader.read(value, layer.source, dense)) for value in updates.values]
        *moved, entry = ix.position(shape)
        renamed = {ix.axis_name(k): i for k, i in zip(kept, moved, strict=True)}
        index = [ix.substitute(y, renamed) for y in updates.index]
        index[axis] = _end_to_end(found.pieces, entry)
        return Updates(values, tuple(index), placed(mask))


def _end_to_end(pieces: Sequence[Piece], entry: Expr) -> Expr:
    """One expression for the pieces of a table."""
    first, *rest = pieces
    own = ix.substitute(first.exprs[0], {ix.ARGUMENT: entry + first.box[ix.ARGUMENT].start})
    if not rest:
        return own
    return ix.select(ix.less(entry, first.volume), own, _end_to_end(rest, entry - first.volume))
