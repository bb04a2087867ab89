"""Coefficients that a solver's loop computes again at each trip, in place of loading them.

A loop that tests or sums its whole grid at each trip cannot be blocked in time, so it fetches every
array once a trip. If several of those are a few operations on one array, that one is enough:

    east, south = (k + k[:, 1:]) / 2, (k + k[1:]) / 2       the loop reads only k

1. Expand the formula of each large value that the loop uses, for as long as it stays cheap. Note
   each form of it that reads just one large source.
2. If two values have forms that read the same source, the loop gets those forms and loads only that
   source. One value is enough if the loop loads the source anyway. Sources that would replace the
   most values are tried first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from stridewise.analysis.regions import is_small_part
from stridewise.index import Index
from stridewise.ir import Op, Value, ops
from stridewise.limits import CHEAP, FAR, LARGE
from stridewise.stages import terms
from stridewise.stages.terms import Func, Reduction, Source, Term
from stridewise.target import Target


def waits_for_its_grid(loop: Op) -> bool:
    """Whether a loop has a test, or a sum over a large array that its large arrays depend on."""
    if loop.kind is not ops.for_:
        return loop.kind is ops.while_
    waiting: set[Value] = set()
    for op in loop.regions[0].ops:
        if not waiting.isdisjoint(op.operands):
            if op.kind.elementwise and op.result.tile.size >= LARGE:
                return True
            waiting.update(op.results)
        elif op.kind is ops.reduce and op.operands[0].tile.size >= LARGE:
            waiting.update(x for x in op.results if x.tile.size == 1)
    return False


def shared_formulas(used: Iterable[Term], target: Target) -> dict[Source, Term]:
    """The formulas of those funcs that a loop should not load, of all that these terms read."""
    read = dict.fromkeys(x.source for term in used for x in terms.accesses(term))
    served: dict[Source, dict[Source, Term]] = defaultdict(dict)
    for func in (x for x in read if isinstance(x, Func) and x.nbytes > target.cache):
        for source, formula in _forms(func):
            served[source][func] = formula
    found: dict[Source, Term] = {}
    for source in sorted(served, key=lambda source: -len(served[source])):
        formulas = {func: x for func, x in served[source].items() if func not in found}
        if len(formulas) + (source in read) > 1 and source not in found:
            found |= formulas
    return found


def _forms(func: Func) -> Iterator[tuple[Source, Term]]:
    """Cheap formulas for a func that each read one large source, which is about its size."""
    term = func.body
    for _ in range(CHEAP):
        parts = terms.walk(term)
        if terms.operations(term) > CHEAP or any(isinstance(x, Reduction) for x in parts):
            return
        large = {x.source for x in terms.accesses(term) if FAR * x.source.size > func.size}
        if len(large) == 1 and not is_small_part(func.nbytes, (only := next(iter(large))).nbytes):
            yield only, term
        youngest = max(large, key=lambda source: source.serial, default=None)
        if not isinstance(youngest, Func):
            return
        term = _inlined(term, youngest)


def _inlined(term: Term, func: Func) -> Term:
    def fetch(source: Source, index: Index) -> Term:
        return terms.at(func.body, index) if source is func else terms.read(source, index)

    return terms.Transform(on_read=fetch)(term)
