"""Splitting: cut a domain into boxes on which expressions lose their conditions and divisions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stridewise.index.algebra import substitute
from stridewise.index.expr import (
    FALSE,
    TRUE,
    Atom,
    Division,
    Expr,
    Max,
    Min,
    Mod,
    NonNegative,
    Select,
    Var,
    atoms_in,
    variable,
)
from stridewise.index.interning import remembered
from stridewise.index.space import Shape, axis_name

Box: TypeAlias = Mapping[str, range]

MOST_WRAPS = 3  # a division that wraps more often than this is periodic, and is not cut


@dataclass(frozen=True)
class Piece:
    """Expressions as they simplify on one box."""

    box: Box
    exprs: tuple[Expr, ...]

    @property
    def volume(self) -> int:
        return math.prod(span.stop - span.start for span in self.box.values())


def whole(shape: Shape) -> dict[str, range]:
    return {axis_name(axis): range(extent) for axis, extent in enumerate(shape)}


def narrowing(box: Box) -> dict[str, Expr]:
    """The substitution that tells expressions that their variables stay in this box."""
    return {name: variable(name, span.start, span.stop - 1) for name, span in box.items()}


def thresholds(atom: Atom) -> Iterator[Expr]:
    """Expressions at whose changes of sign the atom changes its form."""
    match atom:
        case NonNegative((x,)):
            yield x
        case Min((a, b)) | Max((a, b)):
            # Both forms agree where a = b. Give that point to a, which is never a constant.
            yield a - b if isinstance(atom, Max) else b - a
        case Division(x, divisor) if x.hi // divisor - x.lo // divisor <= MOST_WRAPS:
            for multiple in range(x.lo // divisor + 1, x.hi // divisor + 1):
                yield x - multiple * divisor


def cut_points(exprs: Iterable[Expr], name: str, span: range) -> list[int]:
    """The values of a variable at which some atom changes its form, as `min(i, 5)` does near 5."""
    points = set()
    for atom in atoms_in(x for x in exprs if name in x.names):
        for x in thresholds(atom) if name in atom.names else ():
            rest = Expr.intern(x.constant, tuple(t for t in x.terms if name not in t[0].names))
            scale = x.scale_of(name)
            if scale and len(rest.terms) == len(x.terms) - 1:
                for bound in rest.lo, rest.hi:
                    points.add(-(bound // scale) if scale > 0 else bound // -scale + 1)
    return sorted(point for point in points if span.start < point < span.stop)


def split(exprs: Sequence[Expr], box: Box, budget: int) -> list[Piece]:
    """Cut along the box's variables until nothing more is settled, in at most `budget` pieces.

    The pieces always cover the box, and are in order. They need not be affine: a periodic or
    diagonal boundary, or one that the budget does not reach, stays in the expressions.
    """
    return [*_split(tuple(exprs), tuple(box.items()), budget)]


@remembered
def _split(exprs: Sequence[Expr], spans: Sequence[tuple[str, range]], budget: int) -> list[Piece]:
    values = narrowing(box := dict(spans))
    pending = [Piece(box, tuple(substitute(x, values) for x in exprs))]
    done: list[Piece] = []
    while pending:
        piece = pending.pop()
        for name, span in piece.box.items():
            points = cut_points(piece.exprs, name, span)
            if points and len(done) + len(pending) + len(points) < budget:
                for start, stop in reversed(
                    [*itertools.pairwise([span.start, *points, span.stop])]
                ):
                    pending.append(restrict(piece, name, range(start, stop)))
                break
        else:
            done.append(piece)
    return _merged(done)


def restrict(piece: Piece, name: str, span: range) -> Piece:
    values = narrowing({name: span})
    return Piece({**piece.box, name: span}, tuple(substitute(x, values) for x in piece.exprs))


def _merged(pieces: list[Piece]) -> list[Piece]:
    """Join neighbouring pieces that one expression describes, as a cut may simplify nothing."""
    result: list[Piece] = []
    for piece in pieces:
        while result and (joined := _join(result[-1], piece)):
            result.pop()
            piece = joined
        result.append(piece)
    return result


def _join(first: Piece, second: Piece) -> Piece | None:
    differing = [name for name, span in first.box.items() if second.box[name] != span]
    if len(differing) != 1 or first.box[differing[0]].stop != second.box[differing[0]].start:
        return None
    (name,) = differing
    span = range(first.box[name].start, second.box[name].stop)
    for keeper, other in (first, second), (second, first):
        if all(slope(x, name) is not None for x in keeper.exprs):
            widened = restrict(keeper, name, span)
            if restrict(widened, name, other.box[name]).exprs == other.exprs:
                return widened
    return None


@remembered
def slope(x: Expr, name: str) -> int | None:
    """What x gains when the variable grows by one, if that is the same everywhere."""
    gain = 0
    for atom, scale in x.terms:
        if name not in atom.names:
            continue
        match atom:
            case Var():
                slopes: set[int | None] = {1}
            case Min(arms) | Max(arms):
                slopes = {slope(arm, name) for arm in arms}
            case Select((condition, *both)) if name not in condition.names:
                slopes = {slope(arm, name) for arm in both}
            case _:
                return None
        if len(slopes) > 1 or (common := slopes.pop()) is None:
            return None
        gain += common * scale
    return gain


def periods(exprs: Iterable[Expr], name: str) -> list[tuple[int, int]]:
    """For each division of an affine function of the variable: its period, and where one starts."""
    found = set()
    for atom in atoms_in(x for x in exprs if name in x.names):
        if isinstance(atom, Division) and (gain := slope(atom.dividend, name)):
            period = atom.detail // math.gcd(gain, atom.detail)
            shift = atom.dividend.constant
            found.add((period, (-shift if gain == 1 else shift + 1 if gain == -1 else 0) % period))
    return sorted(found, reverse=True)


def settle(condition: Expr, box: Box, budget: int = 32) -> Expr:
    """The condition as a constant, if splitting shows it to be one; else unchanged."""
    if condition.is_constant:
        return condition
    outcomes = {piece.exprs[0] for piece in split([condition], box, budget)}
    return outcomes.pop() if outcomes in ({TRUE}, {FALSE}) else condition


def components(exprs: Sequence[Expr]) -> list[tuple[list[int], set[str]]]:
    """Group expressions that share variables. Each group is its members' numbers and variables."""
    groups: list[tuple[list[int], set[str]]] = []
    for number, x in enumerate(exprs):
        joined = [group for group in groups if group[1] & x.names]
        groups = [group for group in groups if group not in joined]
        numbers = sorted([number, *(n for group in joined for n in group[0])])
        groups.append((numbers, set(x.names).union(*(group[1] for group in joined))))
    return sorted(groups, key=lambda group: group[0])


def wrap_of(x: Expr, name: str) -> Mod | None:
    """The atom `(variable + shift) % length`, if that is the only term of x with the variable."""
    match [(atom, scale) for atom, scale in x.terms if name in atom.names]:
        case [(Mod() as atom, 1)] if slope(atom.operands[0], name) == 1:
            return atom
    return None
