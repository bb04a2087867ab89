"""Split, don't test: the versions of one nest's row, and the stretches that each row is made in.

The general version is right everywhere, with masks for guards and clamped addresses. The others
are the same terms, simplified for a part of the domain.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stridewise import index as ix
from stridewise.index import Box, Expr
from stridewise.lower.frame import View
from stridewise.schedule.work import WIDEST
from stridewise.stages import terms
from stridewise.stages.fields import LONGEST_RECORD
from stridewise.stages.fragments import MOST_ROW_VERSIONS, MOST_STRETCHES
from stridewise.stages.terms import Choice, Const, Read, Reduction, Term

ADDRESS_REGISTERS = 8  # that a row's loop has free for what it reads
WIDEST_EDGE = 8  # rows
LONGEST_TWICE = 400  # terms
MOST_FIXED_VECTORS = 2  # in one edge


def row_versions(roots: Sequence[Term], rows: Box) -> tuple[list[Box], bool]:
    """The large boxes of rows on which guards are settled, and whether they cover all rows."""
    guards = [term.exprs[0] for term in terms.walk(*roots) if isinstance(term, Choice)]
    tests = [atom.expr for atom in ix.atoms_in(guards) if isinstance(atom, ix.NonNegative)]
    return _versions(tests, rows)


def _versions(tests: Sequence[Expr], rows: Box) -> tuple[list[Box], bool]:
    pieces = sorted(ix.split(tests, rows, 100), key=lambda piece: -piece.volume)
    volume = sum(piece.volume for piece in pieces)
    large = [piece for piece in pieces[:MOST_ROW_VERSIONS] if 6 * piece.volume > volume]
    boxes = [piece.box for piece in large]
    wide = (piece for piece in pieces[len(large) :] if not _is_edge(piece.box, rows))
    covered = sum(piece.volume for piece in large)
    if 3 * covered >= 2 * volume and 16 * sum(piece.volume for piece in wide) <= volume:
        return boxes, len(large) == len(pieces)
    # Many rows would get the general version. For those, only the most divided axis is tested.
    name = max(rows, key=lambda name: len(ix.cut_points(tests, name, rows[name])))
    others = {other: span for other, span in rows.items() if other != name}
    coarser, is_all = _versions([x for x in tests if name not in x.names], others)
    return [*boxes, *({**rows, **box} for box in coarser)], is_all


def _is_edge(box: Box, rows: Box) -> bool:
    return any(len(span) <= WIDEST_EDGE and span != rows[name] for name, span in box.items())


def with_few_addresses(roots: Sequence[Term], rows: Box) -> Box | None:
    """The rows whose neighbours are neither clamped nor wrapped, if that spares many registers.

    Neighbours at constant distances share one register for their addresses.
    """
    reads = [term for term in terms.walk(*roots) if isinstance(term, Read)]
    exprs, inner = [x for term in reads for x in term.exprs if not x.is_affine], {}
    for name, span in rows.items():
        cuts = [span.start, *ix.cut_points(exprs, name, span), span.stop]
        inner[name] = max(itertools.starmap(range, itertools.pairwise(cuts)), key=len)
    if inner == rows or 2 * math.prod(map(len, inner.values())) < math.prod(
        map(len, rows.values())
    ):
        return None

    def registers(box: Box) -> int:
        addresses = ((x.detail, x.detail.address(x.exprs)) for x in reads)
        return len({(view, ix.substitute(x, ix.narrowing(box)).terms) for view, x in addresses})

    return inner if registers(rows) > max(ADDRESS_REGISTERS, 3 * registers(inner) // 2) else None


def residues(roots: Sequence[Term], name: str) -> int:
    """The short period, if any, with which guards repeat from row to row."""
    guards = [term.exprs[0] for term in terms.walk(*roots) if isinstance(term, Choice)]
    period = math.lcm(*(period for period, _ in ix.periods(guards, name)))
    return period if period <= MOST_ROW_VERSIONS else 1


class Stretch(NamedTuple):
    """Part of a row, made in vectors of `width`. The last may overlap the one before it."""

    span: range
    width: int
    periodic: bool = False  # then the width is a whole number of periods, and divides the span


def stretches(
    roots: Sequence[Term], name: str, span: range, width: int, *, general: bool
) -> list[Stretch]:
    """Loops where guards are settled, and between them single vectors with constant masks."""
    width = min(width, 1 << len(span).bit_length() - 1)
    if general or width == 1:
        return [Stretch(span, width)]
    exprs = _tested(roots, name)
    pieces = ix.split(exprs, {name: span}, 32)
    longest = sorted(pieces, key=lambda piece: -piece.volume)[:MOST_STRETCHES]
    together = 2 if _fits_twice(roots, name) else 1
    if together > 1 and any(isinstance(root, Reduction) for root in roots):
        together = 4  # each of the rows that it reads then gives several cache lines at a visit
    found: list[Stretch] = []
    done = span.start
    for piece in (piece for piece in pieces if piece in longest):
        own = piece.box[name]
        start = own.start + (done - own.start) % width if own.start > done else done
        period = math.lcm(*(period for period, _ in ix.periods(piece.exprs, name)))
        if periodic := period > 1 and math.lcm(period, width) <= WIDEST:
            lanes = math.lcm(period, width)
            stop = own.stop - (own.stop - start) % lanes
        else:
            stop = own.stop - (own.stop - span.stop) % width
            lanes = min(WIDEST, together * width) if stop - start >= 4 * together * width else width
        if stop - start >= lanes:
            found += [
                *_edge(range(done, start), span, width),
                Stretch(range(start, stop), lanes, periodic),
            ]
            done = stop
    if not found and len(span) <= WIDEST:  # too short for any loop to settle its tests
        return _fixed(span, span, width)
    return found + _edge(range(done, span.stop), span, width)


def _is_across(term: Term, name: str) -> bool:
    is_read = isinstance(term, Read) and isinstance(term.detail, View)
    return is_read and abs(ix.slope(term.detail.address(term.exprs), name) or 0) > LONGEST_RECORD


def _fits_twice(roots: Sequence[Term], name: str) -> bool:
    """Whether two vectors at a time, which hide each other's latency, would fit the registers."""
    parts = [term for term in terms.walk(*roots) if not isinstance(term, Const)]
    if sum(_is_across(term, name) for term in parts) > 1:  # a transpose takes a register a row
        return False
    reads = (term for term in parts if isinstance(term, Read) and name in term.names)
    if sum(any(map(terms.is_data, read.exprs)) for read in reads) > 2:
        return False  # gathers' misses overlap with arithmetic only if they come in short bursts
    uses = Counter(child for term in parts for child in term.children)
    if len(parts) < 32 or (len(parts) < 128 and sum(uses[term] > 1 for term in parts) <= 4):
        return True
    # In one long chain, as in a hash, each operation waits for the one before it.
    is_chain = 2 * max(root.depth for root in roots) > len(parts)
    return is_chain and len(parts) < LONGEST_TWICE


def _tested(roots: Sequence[Term], name: str) -> list[Expr]:
    exprs: dict[Expr, None] = {}
    for term in terms.walk(*roots):
        exprs.update(dict.fromkeys(x for x in term.exprs if name in x.names and not x.is_affine))
        if isinstance(term, Read) and isinstance(view := term.detail, View):
            exprs[
                view.inside(
                    term.exprs, tuple(k for k, x in enumerate(term.exprs) if name in x.names)
                )
            ] = None
    return list(exprs)


def _edge(gap: range, row: range, width: int) -> list[Stretch]:
    is_long = len(gap) > MOST_FIXED_VECTORS * width
    return [Stretch(gap, width)] if is_long else _fixed(gap, row, width)


def _fixed(gap: range, row: range, width: int) -> list[Stretch]:
    starts = (min(start, row.stop - width) for start in gap[::width])
    return [Stretch(range(start, start + width), width) for start in starts]
