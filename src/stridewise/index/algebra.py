"""The constructors of atoms. Each simplifies as it builds, from its operands' bounds alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

from stridewise.index.expr import (
    FALSE,
    TRUE,
    ZERO,
    All,
    Atom,
    Condition,
    Division,
    Expr,
    FloorDiv,
    Lookup,
    Max,
    Min,
    Mod,
    NonNegative,
    Product,
    Select,
    Var,
    as_expr,
    const,
    lookup,
    total,
)
from stridewise.index.interning import remembered

ADDRESSES = 1 << 48
MOST_CASES = 4  # conditions in a sum that are tried both ways, which takes exponential time


# Division ---------------------------------------------------------------------------------------


def _split_multiples(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` with x = divisor * whole + rest, and no scale in `rest` that large."""
    whole, rest = [], []
    for atom, scale in x.terms:
        times = abs(scale) // divisor * (1 if scale > 0 else -1)
        if times:
            whole.append((atom, times))
        if scale != times * divisor:
            rest.append((atom, scale - times * divisor))
    times, left = divmod(x.constant, divisor)
    return Expr.intern(times, tuple(whole)), Expr.intern(left, tuple(rest))


def _split_digits(x: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """A factor `base` of the divisor, with x = base * high + low and 0 <= low < base."""
    for base in sorted({math.gcd(scale, divisor) for _, scale in x.terms} - {1}, reverse=True):
        high, low = _split_multiples(x, base)
        carry = low.lo // base
        if carry == low.hi // base:
            return base, high + carry, low - carry * base
    return None


@remembered
def floordiv(x: Expr, divisor: int) -> Expr:
    """x // divisor, for a positive divisor."""
    if x.lo // divisor == x.hi // divisor:
        return const(x.lo // divisor)
    whole, rest = _split_multiples(x, divisor)
    if whole is not ZERO:
        return whole + floordiv(rest, divisor)
    if digits := _split_digits(x, divisor):
        return floordiv(digits[1], divisor // digits[0])
    match (x - x.constant).atom:
        case FloorDiv(inner, first):
            return floordiv(inner + x.constant * first, first * divisor)
        case Mod(inner, period) if period % divisor == 0 and not x.constant:
            return mod(floordiv(inner, divisor), period // divisor)
    return FloorDiv.make((x,), divisor, x.lo // divisor, x.hi // divisor)


@remembered
def mod(x: Expr, divisor: int) -> Expr:
    """x % divisor, for a positive divisor: never negative."""
    if x.lo // divisor == x.hi // divisor:
        return x - x.lo // divisor * divisor
    whole, rest = _split_multiples(x, divisor)
    if whole is not ZERO:
        return mod(rest, divisor)
    if digits := _split_digits(x, divisor):
        base, high, low = digits
        return base * mod(high, divisor // base) + low
    for atom, scale in x.terms:
        if isinstance(atom, Mod) and atom.detail * scale % divisor == 0:
            return mod(x + (atom.dividend - atom.expr) * scale, divisor)
    return Mod.make((x,), divisor, 0, divisor - 1)


def recombine(x: Expr) -> Expr:
    """d * (y // d) + y % d = y, wherever a sum holds both."""
    if x.is_affine or sum([isinstance(atom, Division) for atom, _ in x.terms]) < 2:
        return x
    scales = dict(x.terms)
    for atom, scale in x.terms:
        if isinstance(atom, Mod):
            quotient = floordiv(atom.dividend, atom.detail)
            parts = [(a, s) for a, s in quotient.terms if isinstance(a, Division)]
            if parts and all(scales.get(a) == s * scale * atom.detail for a, s in parts):
                merged = x + (atom.dividend - atom.expr - quotient * atom.detail) * scale
                if merged.size < x.size:
                    return recombine(merged)
    return x


def offset(x: Expr, stride: Expr) -> Expr:
    """x * stride, as part of an address. Its bounds assume that the address is a valid one."""
    if stride.is_constant:
        return x * stride.constant
    products = (
        (Product.make((atom.expr, stride), None, -ADDRESSES, ADDRESSES), scale)
        for atom, scale in x.terms
    )
    return total([*products, (stride, x.constant)])


# Extremes ---------------------------------------------------------------------------------------


def _ordered(operands: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(sorted(operands, key=lambda x: x.rank))


def _never_above(a: Expr, b: Expr) -> bool:
    return a.hi <= b.lo or (a - b).hi <= 0


@remembered
def minimum(a: Expr, b: Expr | int) -> Expr:
    b = as_expr(b)
    if _never_above(a, b) or _never_above(b, a):
        return a if _never_above(a, b) else b
    return Min.make(_ordered((a, b)), None, min(a.lo, b.lo), min(a.hi, b.hi))


@remembered
def maximum(a: Expr, b: Expr | int) -> Expr:
    b = as_expr(b)
    if _never_above(a, b) or _never_above(b, a):
        return b if _never_above(a, b) else a
    return Max.make(_ordered((a, b)), None, max(a.lo, b.lo), max(a.hi, b.hi))


def clamp(x: Expr, lo: Expr | int, hi: Expr | int) -> Expr:
    return minimum(maximum(x, lo), hi)


# Conditions -------------------------------------------------------------------------------------


def is_condition(x: Expr) -> bool:
    return x.within(0, 1) and all(isinstance(atom, Condition) for atom, _ in x.terms)


@remembered
def nonnegative(x: Expr) -> Expr:
    """The condition x >= 0."""
    if x.lo >= 0 or x.hi < 0:
        return TRUE if x.lo >= 0 else FALSE
    if x.terms[0][1] < 0:
        return 1 - nonnegative(-x - 1)
    if (common := math.gcd(*(scale for _, scale in x.terms))) > 1:
        return nonnegative(floordiv(x, common))
    shift = x.constant
    match (x - shift).atom:
        case Condition():
            return x - shift
        case FloorDiv(inner, divisor):
            return nonnegative(inner + shift * divisor)
        case Min(operands):
            return all_of(nonnegative(operand + shift) for operand in operands)
        case Max(operands):
            return any_of(nonnegative(operand + shift) for operand in operands)
    tests = [(atom, scale) for atom, scale in x.terms if isinstance(atom, Condition)]
    for atom, scale in tests if len(tests) <= MOST_CASES else ():
        without = x - atom.expr * scale
        cases = nonnegative(without + scale), nonnegative(without)
        if any(case.is_constant for case in cases):
            return select(atom.expr, *cases)
    return NonNegative.make((x,), None, 0, 1)


def less(a: Expr, b: Expr | int) -> Expr:
    return nonnegative(b - a - 1)


def equal(a: Expr, b: Expr | int) -> Expr:
    difference = recombine(a - b)
    return all_of((nonnegative(difference), nonnegative(-difference)))


@remembered
def inside(x: Expr, start: Expr | int, stop: Expr | int) -> Expr:
    """The condition start <= x < stop."""
    return all_of((nonnegative(x - start), less(x, stop)))


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if condition is TRUE:
        return ()
    return condition.atom.operands if isinstance(condition.atom, All) else (condition,)


def _implies(fact: Expr, claim: Expr) -> bool:
    """Whether `fact` implies `claim`: they are equal, or `claim` is a weaker bound on one sum."""
    (known, sign), (asked, asked_sign) = fact.terms[0], claim.terms[0]
    if sign != asked_sign or not (type(known) is type(asked) is NonNegative):
        return fact is claim
    a, b = known.operands[0], asked.operands[0]
    return a.terms == b.terms and sign * (b.constant - a.constant) >= 0


def bound_in(fact: Expr) -> Expr | None:
    """The y for which a conjunct means y >= 0, or None if it has another form."""
    atom, sign = fact.terms[0] if fact.terms else (None, 0)
    if not isinstance(atom, NonNegative):
        return None
    return atom.operands[0] if sign > 0 else -atom.operands[0] - 1


def _pinned_by(fact: Expr) -> dict[Atom, Expr]:
    """The atoms whose values a fact fixes. With i, j < 4, i + j >= 6 fixes both at 3."""
    y = bound_in(fact)
    if y is None or y.hi:
        return {}
    return {atom: const(atom.hi if scale > 0 else atom.lo) for atom, scale in y.terms}


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _all_of(tuple(dict.fromkeys(part for c in conditions for part in conjuncts(c))))


@remembered
def _all_of(parts: tuple[Expr, ...]) -> Expr:
    if FALSE in parts:
        return FALSE
    if len(parts) <= 1:
        return parts[0] if parts else TRUE
    for k, part in enumerate(parts):
        others = parts[:k] + parts[k + 1 :]
        if (simpler := _assume(part, others)) is not part:
            return all_of((*others, simpler))
        pinned = _pinned_by(part)
        if pinned and (rest := tuple(rewrite(other, pinned.get) for other in others)) != others:
            return all_of((part, *rest))
    return All.make(_ordered(parts), None, 0, 1)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return 1 - all_of(1 - condition for condition in conditions)


def assume(x: Expr, condition: Expr) -> Expr:
    """An expression that equals x wherever the condition holds."""
    return x if condition.is_constant or x.is_affine else _assume(x, conjuncts(condition))


@remembered
def _assume(x: Expr, facts: tuple[Expr, ...]) -> Expr:
    def decide(atom: Atom) -> Expr | None:
        if isinstance(atom, Condition):
            for claim, answer in (atom.expr, TRUE), (1 - atom.expr, FALSE):
                if any(_implies(fact, claim) for fact in facts):
                    return answer
        return None

    return rewrite(x, decide)


def without_quotients(x: Expr, facts: Iterable[Expr]) -> Expr:
    """d * (y // d) = y - r, wherever the facts fix the remainder r."""
    if x.is_affine:
        return x
    pinned = {atom: value for fact in facts for atom, value in _pinned_by(fact).items()}
    for atom, scale in x.terms:
        if isinstance(atom, FloorDiv) and scale % atom.detail == 0:
            rest = rewrite(mod(atom.dividend, atom.detail), pinned.get)
            if rest.is_constant:
                x += (atom.dividend - rest) * (scale // atom.detail) - atom.expr * scale
    return x


def _lowest_given(x: Expr, condition: Expr) -> int:
    """A lower bound of x where the condition holds: x >= x - k*y wherever y >= 0."""
    lowest, scales = x.lo, dict(x.terms)
    for fact in conjuncts(condition):
        if y := bound_in(fact):
            times = scales.get(y.terms[0][0], 0) // y.terms[0][1]
            if times > 0:
                lowest = max(lowest, (x - y * times).lo)
    return lowest


@remembered
def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """a where the condition holds, b elsewhere."""
    if condition.is_constant:
        return a if condition.constant else b
    if condition.constant:
        return select(1 - condition, b, a)
    a, b = assume(a, condition), assume(b, 1 - condition)
    gap = a - b
    if gap is ZERO:
        return a
    if is_condition(a) and is_condition(b):
        if a is TRUE or b is TRUE:
            return any_of((condition, b) if a is TRUE else (1 - condition, a))
        return any_of((all_of((condition, a)), all_of((1 - condition, b))))
    if a.is_constant and b.is_constant:
        return b + condition * gap.constant
    if isinstance(condition.atom, NonNegative):
        if condition in (nonnegative(gap), nonnegative(gap - 1)):
            return maximum(a, b)
        if condition in (nonnegative(-gap), nonnegative(-gap - 1)):
            return minimum(a, b)
        period = -gap.constant
        if gap.is_constant and a.within(-period, period - 1) and condition is nonnegative(a):
            return mod(a, period)
    lo = min(_lowest_given(a, condition), _lowest_given(b, 1 - condition))
    hi = -min(_lowest_given(-a, condition), _lowest_given(-b, 1 - condition))
    return Select.make((condition, a, b), None, lo, max(lo, hi))


# Rebuilding -------------------------------------------------------------------------------------


def _rebuild(atom: Atom, operands: tuple[Expr, ...]) -> Expr:
    match atom:
        case FloorDiv(_, divisor):
            return floordiv(operands[0], divisor)
        case Mod(_, divisor):
            return mod(operands[0], divisor)
        case Product():
            return offset(*operands)
        case Min():
            return minimum(*operands)
        case Max():
            return maximum(*operands)
        case Select():
            return select(*operands)
        case NonNegative():
            return nonnegative(*operands)
        case All():
            return all_of(operands)
    assert isinstance(atom, Lookup)
    return lookup(atom.detail, operands, atom.lo, atom.hi)


def rewrite(x: Expr, replace: Callable[[Atom], Expr | None]) -> Expr:
    """Replace atoms, outermost first, and simplify. `None` means: look inside this one."""
    return _rewritten(x, replace, {})


def _rewritten(x: Expr, replace: Callable[[Atom], Expr | None], done: dict[Atom, Expr]) -> Expr:
    parts, is_changed = [], False
    for atom, scale in x.terms:
        if (new := done.get(atom)) is None:
            if (new := replace(atom)) is None:
                operands = tuple([_rewritten(y, replace, done) for y in atom.operands])
                new = atom.expr if operands == atom.operands else _rebuild(atom, operands)
            done[atom] = new
        parts.append((new, scale))
        is_changed = is_changed or new.atom is not atom
    return recombine(total(parts, x.constant)) if is_changed else x


def substitute(x: Expr, values: Mapping[str, Expr]) -> Expr:
    """Replace variables by name, all at once."""
    pairs = tuple([(name, values[name]) for name in x.names if name in values])
    return _substitute(x, pairs) if pairs else x


@remembered
def _substitute(x: Expr, pairs: tuple[tuple[str, Expr], ...]) -> Expr:
    values = dict(pairs)
    if x.is_affine:
        parts = [(values.get(atom.detail) or atom.expr, scale) for atom, scale in x.terms]
        return recombine(total(parts, x.constant))

    def replace(atom: Atom) -> Expr | None:
        if isinstance(atom, Var):
            return values.get(atom.detail)
        return atom.expr if atom.names.isdisjoint(values) else None

    return rewrite(x, replace)
