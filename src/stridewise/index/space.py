"""Positions in arrays: the variables `i0, i1, ...`, and row-major order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from stridewise.index.algebra import all_of, floordiv, inside, mod, recombine, substitute
from stridewise.index.expr import Expr, Var, atoms_in, total, variable
from stridewise.index.interning import remembered

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[Expr, ...]


@remembered
def axis_name(axis: int) -> str:
    return f"i{axis}"


@remembered
def position(shape: Shape) -> Index:
    """Any position in an array of this shape. Along an axis of one element it is 0."""
    return tuple(variable(axis_name(axis), 0, extent - 1) for axis, extent in enumerate(shape))


def binding(index: Iterable[Expr]) -> dict[str, Expr]:
    """The substitution that moves a function of `position` to this index."""
    return {axis_name(axis): component for axis, component in enumerate(index)}


def compose(exprs: Iterable[Expr], index: Iterable[Expr]) -> Index:
    values = binding(index)
    return tuple(substitute(expr, values) for expr in exprs)


@remembered
def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Expr], shape: Shape) -> Expr:
    return _flattened(tuple(index), tuple(shape))


@remembered
def _flattened(index: Index, shape: Shape) -> Expr:
    return recombine(total(zip(index, row_major(shape), strict=True)))


def rejoined(index: Sequence[Expr], shape: Shape) -> Expr | None:
    """The row-major offset, if it is simpler than the index, as k is than `(k // n, k % n)`."""
    offset = flatten(index, shape)
    fits = all(x.within(0, n - 1) for x, n in zip(index[1:], shape[1:], strict=True))
    return offset if fits and nonaffinity([offset]) < nonaffinity(index) else None


def nonaffinity(exprs: Iterable[Expr]) -> int:
    return sum(not isinstance(atom, Var) for atom in atoms_in(exprs))


def unflatten(offset: Expr, shape: Shape) -> Index:
    """The index at a row-major offset, which must lie in the array."""
    quotients = [floordiv(offset, max(stride, 1)) for stride in row_major(shape)]
    inner = (mod(q, max(extent, 1)) for q, extent in zip(quotients[1:], shape[1:], strict=True))
    return (*quotients[:1], *inner)


@remembered
def reshaped(index: Index, shape: Shape, target: Shape) -> Index:
    """The index in `target` of the element at `index` in `shape`.

    Runs of axes with equal products are converted apart, so that an index that leaves its
    axis under a guard does not disturb the others.
    """
    result: list[Expr] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        size = math.prod(shape[:stop])
        ends = [k for k in range(len(result), len(target) + 1) if math.prod(target[:k]) == size]
        if ends:
            offset = flatten(index[start:stop], shape[start:stop])
            result += unflatten(offset, target[len(result) : ends[-1]])
            start = stop
    return (*result, *position(target)[len(result) :])


def in_bounds(index: Sequence[Expr], shape: Shape) -> Expr:
    return all_of(inside(i, 0, extent) for i, extent in zip(index, shape, strict=True))
