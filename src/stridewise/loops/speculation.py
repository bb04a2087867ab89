"""Versions of a row for bounds that are known only at run time, as a tile kernel's are.

One test for each row finds that no index wraps or is clamped along it. Where all are also inside
their arrays, the row runs with plain vector loads and stores.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from stridewise import index as ix
from stridewise.index import Expr
from stridewise.loops import terms
from stridewise.loops.row import ROW, Row
from stridewise.loops.terms import Load


def straightened(row: Row) -> list[tuple[Expr, Row]]:
    """Versions, fastest first, each with the condition for it. The last needs none."""
    straight, tests = row, []
    while len(row.span) > 1 and (
        found := next(filter(None, (_straightened(a, row) for a in _atoms(straight))), None)
    ):
        atom, linear, test = found
        straight = _with(straight, {atom: linear})
        tests.append(test)
    if not tests:
        return [(ix.TRUE, row)]
    return [(ix.all_of(tests), straight), (ix.TRUE, dataclasses.replace(row, in_vectors=False))]


def interior(row: Row) -> tuple[list[Expr], Row]:
    """The bounds on its accesses, and what the row is wherever all of them hold."""
    facts, known = [], {}
    for fact in (fact for _, guard in _places(row) for fact in ix.conjuncts(guard)):
        if (bound := ix.bound_in(fact)) and ix.slope(bound, ROW) is not None:
            atom, sign = fact.terms[0]
            known[atom] = ix.const(sign > 0)
            facts.append(fact)
    return facts, _with(row, known) if known else row


def _places(row: Row) -> list[ix.Index]:
    """The addresses and guards of its accesses to outside memory."""
    found = [term.exprs for term in terms.walk(*row.roots) if isinstance(term, Load)]
    return [*found, *((at[0], row.guard) for view, at, _ in row.stores if not view.capacity)]


def _atoms(row: Row) -> list[ix.Atom]:
    return [
        atom
        for atom in ix.atoms_in(x for place in _places(row) for x in place)
        if ROW in atom.names
    ]


def at_both_ends(condition: Expr, row: Row) -> Expr:
    ends = row.span.start, row.span.stop - 1
    return ix.all_of(ix.substitute(condition, {ROW: ix.const(end)}) for end in ends)


def _straightened(atom: ix.Atom, row: Row) -> tuple[ix.Atom, Expr, Expr] | None:
    """The atom, what it is in most rows, and the condition for that."""
    if any(ix.slope(x, ROW) is None for x in atom.operands):
        return None
    match atom:
        case ix.Mod(y, period) if period >= 4 * len(row.span):
            first = ix.substitute(y, {ROW: ix.const(row.span.start)})
            linear = y - first + ix.mod(first, period)
            return atom, linear, at_both_ends(ix.inside(linear, 0, period), row)
        case ix.Min((a, b)) | ix.Max((a, b)) if (ROW in a.names) != (ROW in b.names):
            moving, fixed = (a, b) if ROW in a.names else (b, a)
            lead = moving - fixed if isinstance(atom, ix.Max) else fixed - moving
            return atom, moving, at_both_ends(ix.nonnegative(lead), row)
    return None


def _with(row: Row, known: Mapping[ix.Atom, Expr]) -> Row:
    def on_expr(x: Expr) -> Expr:
        return ix.rewrite(x, known.get)

    return row.changed(on_expr, terms.Transform(on_expr))
