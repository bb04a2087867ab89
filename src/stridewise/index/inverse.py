"""Inverting a write: for each element of the target, which update lands on it, if any."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from stridewise.index.algebra import (
    all_of,
    any_of,
    equal,
    floordiv,
    inside,
    less,
    mod,
    select,
    substitute,
)
from stridewise.index.expr import FALSE, ZERO, Atom, Expr, Lookup, Mod, Var, atoms_in, variable
from stridewise.index.interning import remembered
from stridewise.index.pieces import (
    Box,
    Piece,
    components,
    periods,
    restrict,
    settle,
    split,
    whole,
)
from stridewise.index.space import Index, Shape, axis_name, flatten, position, rejoined

MOST_PIECES = 40

A = TypeVar("A", bound=Atom)


@dataclass(frozen=True)
class Layer:
    """Updates of which no two collide. Both fields are functions of the target's position."""

    written: Expr
    source: Index


@dataclass(frozen=True)
class _Solution:
    written: Expr
    values: dict[str, Expr]


def nested(x: Expr) -> list[tuple[Var, int]] | None:
    """The variables of x, widest step first, if each step clears the span of all smaller ones.

    That proves that x takes no value twice.
    """
    terms = [(atom, scale) for atom, scale in x.terms if isinstance(atom, Var)]
    if any(atom.names for atom, _ in x.terms if not isinstance(atom, Var)):
        return None
    return _nesting(terms)


def _nesting(terms: Iterable[tuple[A, int]]) -> list[tuple[A, int]] | None:
    span, ordered = 0, sorted(terms, key=lambda term: abs(term[1]))
    for atom, scale in ordered:
        if abs(scale) <= span:
            return None
        span += abs(scale) * (atom.hi - atom.lo)
    return ordered[::-1]


def _read_off(
    digits: Iterable[tuple[A, int]], rest: Expr
) -> tuple[list[Expr], list[tuple[A, Expr]]]:
    """Solve `sum of terms = its least value + rest` by division, widest step first.

    Returns the conditions under which there is a solution, and the value of each atom.
    """
    conditions, values = [], []
    for atom, scale in digits:
        steps, rest = floordiv(rest, abs(scale)), mod(rest, abs(scale))
        conditions.append(inside(steps, 0, atom.hi - atom.lo + 1))
        values.append((atom, steps + atom.lo if scale > 0 else atom.hi - steps))
    return [*conditions, equal(rest, 0)], values


@remembered
def invert(index: Index, domain: Shape, target: Shape, most_layers: int) -> list[Layer] | None:
    """Layers that together apply each update once. One layer proves that none collide.

    `index` gives the target of the update at `position(domain)`. Updates that land outside
    are in no layer. None means that no inverse was found.
    """
    box, here = whole(domain), position(target)
    if not all(x.names <= box.keys() for x in index):
        return None
    groups = components(index)
    unused = [name for name in box if not any(name in names for _, names in groups)]
    factors = []
    for axes, names in [*groups, *(([], {name}) for name in unused)]:
        part = Piece({n: box[n] for n in box if n in names}, tuple(index[axis] for axis in axes))
        wanted, extents = [here[axis] for axis in axes], tuple(target[axis] for axis in axes)
        if joined := rejoined(part.exprs, extents):
            part, wanted = Piece(part.box, (joined,)), [flatten(wanted, extents)]
        solutions = _solve(part, wanted, most_layers)
        if solutions is None:
            return None
        factors.append(_stack(solutions, {axis_name(a): range(target[a]) for a in axes}))
    if math.prod(map(len, factors)) > most_layers:
        return None
    layers = []
    for parts in itertools.product(*factors):
        values = {name: value for part in parts for name, value in part.values.items()}
        layers.append(Layer(all_of(p.written for p in parts), tuple(values[n] for n in box)))
    return layers


def _solve(part: Piece, here: Sequence[Expr], most_layers: int) -> list[_Solution] | None:
    pieces = split(part.exprs, part.box, MOST_PIECES)
    is_ragged = len(pieces) > 2 or not all(x.is_affine for p in pieces for x in p.exprs)
    if is_ragged and (staggered := _solve_staggered(part, here)):
        return [staggered]
    if is_ragged and (rotated := _solve_rotated(part, here)):
        return [rotated]
    if len(pieces) > 2 and (digits := _solve_by_digits(part, here, most_layers)):
        return digits
    solutions: list[_Solution] = []
    for piece in pieces:
        if any(x.hi < p.lo or p.hi < x.lo for x, p in zip(piece.exprs, here, strict=True)):
            continue
        if not all(x.is_affine for x in piece.exprs):
            found = _solve_by_digits(piece, here, most_layers)
        elif solution := _solve_affine(piece, here):
            found = [solution]
        else:
            found = _solve_unrolled(piece, here, most_layers)
        if found is None or len(solutions) + len(found) > MOST_PIECES:
            return None
        solutions += found
    return solutions


def _solve_affine(piece: Piece, here: Sequence[Expr]) -> _Solution | None:
    """Find an axis whose variables are `nested`, solve for them by division, and repeat."""
    values = {name: ZERO + span.start for name, span in piece.box.items() if len(span) == 1}
    conditions = []
    pending = list(zip(piece.exprs, here, strict=True))
    while pending:
        for x, wanted in pending:
            known = Expr.intern(0, tuple(t for t in x.terms if t[0].names <= values.keys()))
            if (terms := nested(x - known)) is not None:
                pending.remove((x, wanted))
                break
        else:
            return None
        holding, found = _read_off(terms, wanted - substitute(known, values) - (x - known).lo)
        conditions += holding
        values.update((atom.detail, value) for atom, value in found)
    return _Solution(all_of(conditions), values) if len(values) == len(piece.box) else None


def _solve_staggered(piece: Piece, here: Sequence[Expr]) -> _Solution | None:
    """Solve an index whose rows start at different offsets, like a checkerboard's.

    In `(i, 2 * j + i % 2)`, the row i is found first, and then its offset is known. A flat index is
    first cut into rows.
    """
    if any(isinstance(atom, Lookup) for atom in atoms_in(piece.exprs)):
        return None
    pending, exprs, wanted = list(zip(piece.exprs, here, strict=True)), [], []
    while pending:
        x, place = pending.pop()
        pitch = max((abs(scale) for atom, scale in x.terms if isinstance(atom, Var)), default=1)
        if pitch > 1 and not x.is_affine and (row := floordiv(x, pitch)).is_affine and row.names:
            pending += (row, floordiv(place, pitch)), (x - row * pitch, mod(place, pitch))
        else:
            exprs.append(x)
            wanted.append(place)
    return _solve_affine(Piece(piece.box, tuple(exprs)), wanted)


def _solve_rotated(piece: Piece, here: Sequence[Expr]) -> _Solution | None:
    """Axes that wrap by amounts that other axes decide, as in `(q, (i + shift(q)) % n)`.

    Each variable and each remainder is a digit of the target. A remainder is undone once all but
    one of its variables are known.
    """
    atoms = [*atoms_in(piece.exprs)]
    is_mixed = any(isinstance(atom, Mod) and len(atom.names) > 1 for atom in atoms)
    if not is_mixed or any(isinstance(atom, Lookup) for atom in atoms):
        return None
    values: dict[str, Expr] = {}
    conditions: list[Expr] = []
    pending = list(zip(piece.exprs, here, strict=True))
    while pending:
        for x, wanted in pending:
            known, unknown = _parts(x, values)
            if (steps := _undone(unknown, wanted - substitute(known, values), values)) is not None:
                pending.remove((x, wanted))
                break
        else:
            return None
        condition, equations = steps
        conditions.append(condition)
        for x, wanted in equations:
            if isinstance(atom := x.atom, Var):
                values[atom.detail] = wanted
            else:
                pending.append((x, wanted))
    return _Solution(all_of(conditions), values) if len(values) == len(piece.box) else None


def _parts(x: Expr, values: Mapping[str, Expr]) -> tuple[Expr, Expr]:
    """Split x into the terms whose variables all have known values, and the others."""
    known = Expr.intern(x.constant, tuple(t for t in x.terms if t[0].names <= values.keys()))
    return known, x - known


def _undone(
    x: Expr, wanted: Expr, values: Mapping[str, Expr]
) -> tuple[Expr, list[tuple[Expr, Expr]]] | None:
    """One step in solving `x == wanted`: a condition, and simpler equations for x's atoms."""
    if isinstance(remainder := x.atom, Mod):
        known, unknown = _parts(remainder.dividend, values)
        if not isinstance(var := unknown.atom, Var) or var.hi - var.lo >= remainder.detail:
            return None
        value = var.lo + mod(wanted - substitute(known, values) - var.lo, remainder.detail)
        fits = inside(wanted, 0, remainder.detail), inside(value, var.lo, var.hi + 1)
        return all_of(fits), [(unknown, value)]
    digits = _nesting(x.terms)
    if digits is None or not all(isinstance(atom, Var | Mod) for atom, _ in digits):
        return None
    conditions, found = _read_off(digits, wanted - x.lo)
    return all_of(conditions), [(atom.expr, value) for atom, value in found]


def _solve_unrolled(piece: Piece, here: Sequence[Expr], most_layers: int) -> list[_Solution] | None:
    """Where updates may collide, solve for each value of the shortest variable separately."""
    name = min((n for n in piece.box if len(piece.box[n]) > 1), key=lambda n: len(piece.box[n]))
    if len(piece.box[name]) > most_layers:
        return None
    solutions = []
    for value in piece.box[name]:
        part = restrict(piece, name, range(value, value + 1))
        found = _solve(part, here, most_layers // len(piece.box[name]))
        if found is None:
            return None
        solutions += found
    return solutions


def _solve_by_digits(
    piece: Piece, here: Sequence[Expr], most_layers: int
) -> list[_Solution] | None:
    """Remove a division by writing its variable as `period * high + low`."""
    for name, span in piece.box.items():
        for period, phase in periods(piece.exprs, name):
            if not 1 < period < len(span) or span.start % period != phase:
                continue
            high, low, count = name + "h", name + "l", -(-len(span) // period)
            value = span.start + period * variable(high, 0, count - 1)
            value += variable(low, 0, period - 1)
            box = {n: s for n, s in piece.box.items() if n != name}
            box |= {high: range(count), low: range(period)}
            exprs = tuple(substitute(x, {name: value}) for x in piece.exprs)
            found = _solve(Piece(box, exprs), here, most_layers)
            for solution in found or ():
                digits = {n: solution.values.pop(n) for n in (high, low)}
                solution.values[name] = substitute(value, digits)
            if found and len(span) % period:  # the last period is incomplete
                ends = (all_of((x.written, less(x.values[name], span.stop))) for x in found)
                return [_Solution(end, x.values) for end, x in zip(ends, found, strict=True)]
            return found
    return None


def _stack(solutions: list[_Solution], target: Box) -> list[_Solution]:
    """Merge solutions that write disjoint elements. Those that may collide keep their order."""
    layers: list[list[_Solution]] = []
    for new in solutions:
        if settle(new.written, target) is FALSE:
            continue
        depth = len(layers)
        while depth and all(
            settle(all_of((old.written, new.written)), target) is FALSE for old in layers[depth - 1]
        ):
            depth -= 1
        if depth == len(layers):
            layers.append([])
        layers[depth].append(new)
    merged = []
    for *others, last in layers:
        values = last.values
        for other in reversed(others):
            values = {n: select(other.written, other.values[n], values[n]) for n in values}
        merged.append(_Solution(settle(any_of(s.written for s in (*others, last)), target), values))
    return merged
