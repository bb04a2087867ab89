"""The storage that a value wants: how its axes are split, and in which order they lie.

1. Split each axis where the indices show that several were flattened into it.
2. A computed value takes the order of the widest value that it reads. So orders spread from the
   arrays in memory to all that is computed from them, and a transpose costs nothing on the way.
3. Where that gives short rows, it could have its vectors along a longer axis.
4. An array in memory already has an order, but its readers may want another. They want the axis
   along which their vectors run to come last.

For `x` of 6000 x 3, a sum over `k` of `x[k, 0] * w[i, k]` reads every third element of `x`, and
does so once for each `i`. It wants `Storage((6000, 3), (6000, 3), order=(1, 0))`.

This file only says what is wanted. The search prices that, and `conversions.py` carries it out.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from stridewise import index as ix
from stridewise.index import Expr, Index, Shape
from stridewise.ir import replaced
from stridewise.limits import LARGEST_LOCAL, LONGEST_UNROLLED, SHORT_ROW, SHORTEST_ROW
from stridewise.stages.layout import Storage
from stridewise.stages.stage import Stage
from stridewise.stages.terms import (
    REDUCTION_VARIABLE,
    Access,
    Contraction,
    Func,
    Read,
    Source,
    Term,
    accesses,
    is_data,
    walk,
)
from stridewise.target import FIRST_LEVEL, PAGE


def indices_in(*terms: Term) -> list[Expr]:
    return [x for term in walk(*terms) if isinstance(term, Read) for x in term.exprs]


def gathered_along(term: Term, size: int) -> set[str]:
    """The variables along which a value of this size would be read lane by lane.

    That is where data gives the index, or where a short vector is stretched, as by `x[i // 5]`.
    """
    names: set[str] = set()
    for read in (x for x in walk(term) if isinstance(x, Read)):
        is_stretched = len(read.exprs) == 1 and size <= FIRST_LEVEL
        for x in read.exprs:
            if is_data(x) or (is_stretched and any(isinstance(a, ix.FloorDiv) for a, _ in x.terms)):
                names |= x.names
    return names


def digits_of(exprs: Sequence[Expr], shape: Shape) -> list[Shape]:
    """Each axis as several, where the expressions divide its variable, as `i // 400` does."""
    parts, exprs = [], [x for x in exprs if not x.is_affine]
    for axis, extent in enumerate(shape):
        digits = [extent]
        for period, phase in ix.periods(exprs, ix.axis_name(axis)) if exprs else ():
            if period >= SHORTEST_ROW and period < digits[-1] and digits[-1] % period == phase == 0:
                digits[-1:] = digits[-1] // period, period
        parts.append(tuple(digits))
    return parts


def memory_order(terms: Sequence[Term], shape: Shape) -> list[int]:
    """The axes that the terms depend on, slowest first, as their widest read lies in memory."""
    names = {name for term in terms for name in term.names}
    axes = tuple([k for k in range(len(shape)) if ix.axis_name(k) in names])
    best, best_rank = axes, (0, 0, False)
    for term in walk(*terms) if len(axes) > 1 else ():
        if isinstance(term, Read):
            order, rank = _order_of_read(term.exprs, term.detail.shape, axes, shape)
            if rank > best_rank:
                best, best_rank = order, rank
    return [*best]


@ix.remembered
def _order_of_read(
    index: Index, source: Shape, axes: Shape, shape: Shape
) -> tuple[Shape, tuple[int, int, bool]]:
    """The axes as one read lies in memory, and a key that is greatest for the widest read."""
    offset = ix.total(zip(index, ix.row_major(source), strict=True))
    gains = {k: gain for k in axes if (gain := _gain(offset, ix.axis_name(k)))}
    known = iter(sorted(gains, key=lambda k: -gains[k]))
    order = tuple(next(known) if k in gains else k for k in axes)
    return order, (math.prod(shape[k] for k in gains), len(gains), order == axes)


def _gain(x: Expr, name: str) -> float:
    """Roughly how far x moves when the variable grows by one."""
    total = 0.0
    for atom, scale in x.terms:
        if name in atom.names and not isinstance(atom, ix.Condition):
            inner = max((_gain(operand, name) for operand in atom.operands), default=1.0)
            total += scale * inner / (atom.detail if isinstance(atom, ix.FloorDiv) else 1)
    return abs(total)


def with_long_rows(term: Term, shape: Shape) -> Storage | None:
    """Another order for a computed value, if the one that it has from its reads gives short rows.

    The row becomes its last axis that is too long to unroll. A table may take its longest axis.
    """
    func, here = term.detail, ix.position(shape)
    order = [here.index(x) for x in dict.fromkeys(term.exprs) if x.names and x in here]
    if not isinstance(func, Func) or len(order) < len(term.exprs):  # as in a slice or a diagonal
        return None
    long = [axis for axis in order if shape[axis] > LONGEST_UNROLLED]
    long = sorted(long, key=shape.__getitem__) if is_table(func) else long
    if not long or (row := long[-1]) == order[-1]:
        return None
    stop, unused = order.index(row) + 1, (k for k in range(len(shape)) if k not in order)
    return Storage(shape, shape, (*unused, *order[stop:], *order[:stop]))


def is_table(func: Func) -> bool:
    """Whether a func combines far smaller values, as `x[i] - y[j]` does, and so has no order."""
    sizes = [access.source.size for access in accesses(func.body)]
    return len(sizes) > 1 and LONGEST_UNROLLED * max(sizes) < func.size


def in_planes(array: Source, readers: Iterable[Term]) -> Storage | None:
    """Storage on an array's true axes with a plane for each field, or None if it has that already.

    The true axes are those that reads such as `u[400 * i + j]` show. The fields are the short axes
    at the end.
    """
    reads = {term.exprs for term in walk(*readers) if term.detail is array}
    axes: Shape = ()
    for axis, extent in enumerate(array.shape):
        cuts = {1, extent}
        for pitch in _pitches(index[axis] for index in reads):
            if pitch < extent and all(cut % pitch == 0 or pitch % cut == 0 for cut in cuts):
                cuts.add(pitch)
        pairs = itertools.pairwise(sorted(cuts, reverse=True))
        axes += tuple(outer // inner for outer, inner in pairs) or (extent,)
    row = len(axes) - 1
    while row > 0 and math.prod(axes[row:]) <= LONGEST_UNROLLED:
        row -= 1
    if 1 < math.prod(axes[row + 1 :]) < axes[row]:
        return Storage.along(array.shape, axes, row)
    return None if axes == array.shape else Storage.along(array.shape, axes, len(axes) - 1)


def _pitches(indices: Iterable[Expr]) -> list[int]:
    """The lengths of the rows that the indices show, the most common first.

    A coefficient is such a length if, in every index, the terms with other coefficients stay
    within one row. So 400 is one in `400 * i + j` for `j` below 400.
    """
    uses, crossed = Counter[int](), set()
    for x in indices:
        for pitch in {abs(scale) for atom, scale in x.terms if atom.names} - {1}:
            rest = Expr.intern(x.constant, tuple(term for term in x.terms if term[1] % pitch))
            uses[pitch] += 1
            crossed.update([pitch] if rest.lo // pitch != rest.hi // pitch else [])
    return sorted(uses.keys() - crossed, key=lambda pitch: (-uses[pitch], -pitch))


def strided_reads(stage: Stage) -> dict[tuple[Source, Index], Storage]:
    """The reads whose lanes lie apart in memory, each with the storage that makes them adjacent."""
    row = REDUCTION_VARIABLE if stage.reduces_row else ix.axis_name(max(len(stage.shape) - 1, 0))
    return _strided_along(row, stage.accesses)


def strided_scalars(stage: Stage) -> dict[tuple[Source, Index], Storage]:
    """The same for a contraction's scalars, if they lie too far apart for a prefetcher to follow.

    Those of `a.T @ b` go down the columns of `a`.
    """
    if not isinstance(stage.body, Contraction):
        return {}

    def is_far(read: Access) -> bool:
        step = ix.slope(ix.flatten(read.index, read.source.shape), REDUCTION_VARIABLE) or 0
        return 2 * abs(step) * read.source.dtype.itemsize >= PAGE

    return _strided_along(REDUCTION_VARIABLE, filter(is_far, accesses(stage.body.factors[0])))


def _strided_along(row: str, reads: Iterable[Access]) -> dict[tuple[Source, Index], Storage]:
    found: dict[tuple[Source, Index], Storage] = {}
    for access in reads:
        source, index = access.source, access.index
        moving = [axis for axis, x in enumerate(index) if row in x.names]
        if len(moving) != 1 or source.nbytes <= LARGEST_LOCAL or any(map(is_data, index)):
            continue
        axis, axes = moving[0], source.shape
        step = abs(ix.slope(index[axis], row) or 1)
        if step > 1 and axes[axis] % step == 0:
            axes = replaced(axes, axis, axes[axis] // step, step)
        if math.prod(axes[axis + 1 :]) > 1:
            found[source, index] = Storage.along(source.shape, axes, axis)
    return found


def repeated_reads(stage: Stage) -> dict[tuple[Source, Index], Storage]:
    """The strided reads that the stage makes many times over, so that a conversion might pay."""
    if stage.is_update or not any(SHORT_ROW * a.source.size < stage.visits for a in stage.accesses):
        return {}
    reads = (strided_reads(stage) | strided_scalars(stage)).items()
    return {read: way for read, way in reads if SHORT_ROW * read[0].size < stage.visits}
