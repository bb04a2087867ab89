"""Formulas with more parts than a loop has versions, such as a long concatenation.

Each element of one computes all the parts and selects among them. It is better stored part by part.
"""

from __future__ import annotations

import itertools

from stridewise import index as ix
from stridewise.index import Box
from stridewise.stages import terms
from stridewise.stages.terms import Choice, Term

MOST_ROW_VERSIONS = 3  # of a nest's row, beside the one that is right everywhere
MOST_STRETCHES = 4  # of a row, that get a loop of their own
SHORTEST_STRETCHED = 33  # elements; each vector of a shorter row has its own code


def fragments(term: Term, box: Box, row: str) -> dict[str, list[range]]:
    """The parts of each axis along which the versions would leave many elements out."""
    guards = [part.exprs[0] for part in terms.walk(term) if isinstance(part, Choice)]
    found = {}
    for name, span in box.items() if guards else ():
        cuts = [span.start, *ix.cut_points(guards, name, span), span.stop]
        parts = [*itertools.starmap(range, itertools.pairwise(cuts))]
        longest = sorted(map(len, parts))[-(MOST_STRETCHES if name == row else MOST_ROW_VERSIONS) :]
        if 4 * sum(longest) < 3 * len(span) and (name != row or len(span) >= SHORTEST_STRETCHED):
            found[name] = parts
    return found


def fragmented_axes(term: Term, shape: ix.Shape) -> dict[int, list[range]]:
    names = [*map(ix.axis_name, range(len(shape)))]
    found = fragments(term, ix.whole(shape), names[-1]) if names else {}
    return {names.index(name): parts for name, parts in found.items()}
