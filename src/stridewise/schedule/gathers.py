"""Which reads go by small tables. The cost model and lowering both ask here.

1. A gather from a few vectors' worth of an array is made by permutes (`lower/gathers.py`). The
   table may be a row of a larger array, if all lanes read the same row.
2. An index that is a long chain of selects on one variable is loaded from a table of its values.
   Such a chain comes from a constant list of indices, such as the parents in a tree.

`w[i, kind[j]]` for `w` of 500 x 20 has the table of 20 elements that starts at `20 * i`.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise import index as ix
from stridewise.index import Expr
from stridewise.ir import I32, DType, limits
from stridewise.limits import CHEAP, LARGE
from stridewise.target import LEAST_PERMUTED, Target


class Table(NamedTuple):
    """An address as `start + offset`, where all lanes share `start` and `0 <= offset < size`."""

    start: Expr
    offset: Expr
    size: int
    permutes: int  # One permute chooses from two vectors.


def permuted_lanes(width: int, dtype: DType, target: Target) -> int:
    """How many of `width` lanes one permute takes, or 0 if the processor has none that suits."""
    nbytes = min(width * dtype.itemsize, target.permuted_bytes, target.vector_bytes)
    # Narrow permutes take only elements of 4 bytes, and wide ones also those of 8.
    suits = 4 <= dtype.itemsize <= 4 * (nbytes // LEAST_PERMUTED)
    lanes = nbytes // dtype.itemsize
    return lanes if suits and lanes.bit_count() == 1 and width % lanes == 0 else 0


def table_of(address: Expr, row: str, lanes: int, fields: int) -> Table | None:
    """The table that an address stays in along a row, if permutes beat loading each lane.

    Such a load would serve this many `fields`. A permute of 16 lanes, with its loads and its blend,
    takes as long as loading 2 lanes. One of 8 lanes may be three instructions, and counts double.
    """
    offset = Expr.intern(0, tuple(term for term in address.terms if row in term[0].names))
    size = offset.hi - offset.lo + 1
    if not lanes or (permutes := -(-size // (2 * lanes))) * fields > lanes * lanes // 32:
        return None
    return Table(address - offset + offset.lo, offset - offset.lo, size, permutes)


@ix.remembered
def tabulated_variable(atom: ix.Atom) -> Expr | None:
    """The variable that a select depends on, if a table of its values should replace it."""
    if not isinstance(atom, ix.Select) or len(atom.names) != 1:
        return None
    atoms = [*ix.atoms_in([atom.expr])]
    leaves = [x for x in atoms if isinstance(x, ix.Var | ix.Lookup)]
    is_long = sum(isinstance(x, ix.Select) for x in atoms) >= CHEAP
    is_closed = len(leaves) == 1 and leaves[0].hi - leaves[0].lo < LARGE
    fits = all(x.expr.within(*limits(I32)) for x in atoms)
    return leaves[0].expr if is_long and is_closed and fits else None
