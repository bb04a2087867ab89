"""Index expressions: a constant plus a sum of scaled atoms, over unbounded integers.

Expressions and atoms are interned, so equal forms are one object and `==` is identity. Each
knows an interval that holds all its values. Atoms are built by the functions of `algebra`,
which keep them in normal form.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Self

from stridewise.index.interning import Interned, intern, interned, remembered

_ages = itertools.count()
_NO_NAMES = frozenset[str]()


class Atom(Interned):
    """A term that is not a sum. Its values lie in `lo..hi`, both included."""

    __slots__ = ("detail", "hi", "lo", "names", "operands", "rank", "size")
    __match_args__: tuple[str, ...] = ("operands",)
    operands: tuple[Expr, ...]
    detail: Any
    lo: int
    hi: int
    names: frozenset[str]
    size: int
    rank: tuple[Any, ...]  # its place among the terms of a sum

    @classmethod
    def make(cls, operands: tuple[Expr, ...], detail: Hashable, lo: int, hi: int) -> Expr:
        if lo == hi:
            return const(lo)
        key = (cls, operands, detail, lo, hi)
        atom = interned.get(key) or intern(key, cls._create(operands, detail, lo, hi))
        return Expr.intern(0, ((atom, 1),))

    @classmethod
    def _create(cls, operands: tuple[Expr, ...], detail: Any, lo: int, hi: int) -> Self:
        atom = cls()
        atom.operands, atom.detail, atom.lo, atom.hi = operands, detail, lo, hi
        own = [detail] if cls is Var else []
        atom.names = frozenset(own).union(*(operand.names for operand in operands))
        atom.size = 1 + sum(operand.size for operand in operands)
        # The order follows from the forms, so it is the same whatever else has been compiled. Only
        # lookups of different arrays can tie, and then the older comes first.
        label, age = (None, next(_ages)) if cls is Lookup else (detail, 0)
        inner = [operand.rank for operand in operands]
        atom.rank = (atom.size, cls is not Var, cls.__name__, label, inner, lo, hi, age)
        return atom

    @property
    def expr(self) -> Expr:
        return Expr.intern(0, ((self, 1),))

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({', '.join(map(str, self.operands))})"


class Var(Atom):
    """A named integer: a position along an axis, or a loop counter."""

    __slots__ = ()
    __match_args__ = ("detail",)

    def __repr__(self) -> str:
        return str(self.detail)


class Lookup(Atom):
    """An element of an array that is known only at run time. With a constant index, a symbol."""

    __slots__ = ()
    __match_args__ = ("detail", "operands")

    def __repr__(self) -> str:
        index = f"[{', '.join(map(str, self.operands))}]" if self.operands else ""
        return f"{self.detail}{index}"


class Division(Atom):
    """Either result of dividing by a positive constant, rounding down."""

    __slots__ = ()
    __match_args__ = ("dividend", "detail")

    @property
    def dividend(self) -> Expr:
        return self.operands[0]


class FloorDiv(Division):
    __slots__ = ()

    def __repr__(self) -> str:
        return f"({_grouped(self.dividend)} // {self.detail})"


class Mod(Division):
    __slots__ = ()

    def __repr__(self) -> str:
        return f"({_grouped(self.dividend)} % {self.detail})"


class Product(Atom):
    """An atom times a stride that is known only at run time."""

    __slots__ = ()


class Min(Atom):
    __slots__ = ()


class Max(Atom):
    __slots__ = ()


class Select(Atom):
    """Operands: a condition, the value where it holds, and the value elsewhere."""

    __slots__ = ()


class Condition(Atom):
    """1 where it holds and 0 elsewhere. Its negation is the expression `1 - condition`."""

    __slots__ = ()


class NonNegative(Condition):
    __slots__ = ()

    def __repr__(self) -> str:
        (operand,) = self.operands
        return f"({operand - operand.constant} >= {-operand.constant})"


class All(Condition):
    __slots__ = ()


class Expr(Interned):
    """`constant + sum(scale * atom for atom, scale in terms)`."""

    __slots__ = ("constant", "hi", "is_affine", "lo", "names", "size", "terms")
    constant: int
    terms: tuple[tuple[Atom, int], ...]
    lo: int
    hi: int
    names: frozenset[str]  # of all variables in it, at any depth
    size: int  # how many atoms it has, counting a shared one at each use
    is_affine: bool  # whether all its atoms are variables

    @staticmethod
    def intern(constant: int, terms: tuple[tuple[Atom, int], ...]) -> Expr:
        """The one expression with these terms, which must be nonzero and in order of rank."""
        found: Expr | None = interned.get(key := (constant, terms))
        if found is not None:
            return found
        expr = Expr()
        lo = hi = constant
        size, names, is_affine = 0, _NO_NAMES, True
        for atom, scale in terms:
            lo += scale * (atom.lo if scale > 0 else atom.hi)
            hi += scale * (atom.hi if scale > 0 else atom.lo)
            size += atom.size
            is_affine = is_affine and type(atom) is Var
            names = names | atom.names if names else atom.names
        expr.constant, expr.terms, expr.lo, expr.hi = constant, terms, lo, hi
        expr.size, expr.names, expr.is_affine = size, names, is_affine
        return intern(key, expr)

    def __add__(self, other: Expr | int) -> Expr:
        if not isinstance(other, Expr):
            return Expr.intern(self.constant + other, self.terms) if other else self
        if not other.terms:
            return self + other.constant
        return _plus(self, other, 1)

    def __sub__(self, other: Expr | int) -> Expr:
        return _plus(self, other, -1) if isinstance(other, Expr) else self + -other

    def __rsub__(self, other: int) -> Expr:
        return Expr.intern(other - self.constant, tuple([(x, -scale) for x, scale in self.terms]))

    def __mul__(self, factor: int) -> Expr:
        if factor == 1:
            return self
        terms = tuple((atom, scale * factor) for atom, scale in self.terms) if factor else ()
        return Expr.intern(self.constant * factor, terms)

    def __neg__(self) -> Expr:
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__

    @property
    def is_constant(self) -> bool:
        return not self.terms

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is nothing more."""
        if len(self.terms) == 1 and not self.constant and self.terms[0][1] == 1:
            return self.terms[0][0]
        return None

    @property
    def rank(self) -> tuple[Any, ...]:
        """A key that sorts expressions by their forms, with constants last."""
        return not self.terms, [(atom.rank, -scale) for atom, scale in self.terms], -self.constant

    @property
    def divisor(self) -> int:
        """A number that divides every value; 0 for the expression 0."""
        return math.gcd(self.constant, *(scale for _, scale in self.terms))

    def within(self, lo: int, hi: int) -> bool:
        return lo <= self.lo and self.hi <= hi

    def exceeds(self, size: int, depth: int) -> bool:
        """Whether it has more than `size` atoms, or atoms nested more than `depth` deep."""
        if not depth < self.size <= size:
            return self.size > size
        level = {self}
        for _ in range(depth):
            level = {operand for y in level for atom, _ in y.terms for operand in atom.operands}
        return bool(level)

    def scale_of(self, name: str) -> int:
        """The coefficient of a variable's own term. Its uses inside other atoms do not count."""
        return sum(s for atom, s in self.terms if isinstance(atom, Var) and atom.detail == name)

    def __repr__(self) -> str:
        text = str(self.constant) if self.constant or not self.terms else ""
        for size, name, scale in sorted((abs(s), repr(atom), s) for atom, s in self.terms):
            sign = (" + " if scale > 0 else " - ") if text else ("" if scale > 0 else "-")
            text += sign + (name if size == 1 else f"{size}*{name}")
        return text


def _grouped(expr: Expr) -> str:
    return str(expr) if expr.atom else f"({expr})"


def const(value: int) -> Expr:
    return Expr.intern(int(value), ())


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else const(value)


@remembered
def variable(name: str, lo: int, hi: int) -> Expr:
    return Var.make((), name, lo, max(lo, hi))


def lookup(source: Hashable, index: Iterable[Expr], lo: int, hi: int) -> Expr:
    return Lookup.make(tuple(index), source, lo, hi)


def total(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """The sum of `expression * factor` over the parts."""
    scales: dict[Atom, int] = {}
    for expr, factor in parts:
        constant += expr.constant * factor
        for atom, scale in expr.terms:
            scales[atom] = scales.get(atom, 0) + scale * factor
    terms = [term for term in scales.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=_rank)
    return Expr.intern(constant, tuple(terms))


def _rank(term: tuple[Atom, int]) -> tuple[Any, ...]:
    return term[0].rank


@remembered
def _plus(a: Expr, b: Expr, factor: int) -> Expr:
    return total(((a, 1), (b, factor)))


def atoms_in(exprs: Iterable[Expr]) -> Iterator[Atom]:
    """Each atom once, inner ones first."""
    match [*map(_atoms_of, exprs)]:
        case []:
            return iter(())
        case [atoms]:
            return iter(atoms)
        case several:
            return iter(dict.fromkeys(itertools.chain(*several)))


@remembered
def _atoms_of(x: Expr) -> tuple[Atom, ...]:
    found: dict[Atom, None] = {}
    for atom, _ in x.terms:
        for operand in atom.operands:
            found.update(dict.fromkeys(_atoms_of(operand)))
        found[atom] = None
    return tuple(found)


def lookups_in(exprs: Iterable[Expr]) -> Iterator[Lookup]:
    nonaffine = [x for x in exprs if not x.is_affine]
    return (atom for atom in atoms_in(nonaffine) if isinstance(atom, Lookup))


ZERO = FALSE = const(0)
ONE = TRUE = const(1)
