"""The layout of a block's values: which axis runs along memory, and which are unrolled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise import index as ix
from stridewise.index import Expr, Shape
from stridewise.stages.terms import SLOW, Array, Choice, Func, Read, Term, at, read, walk

SHORT_ROW = 4  # a last axis this short holds the fields of a record, not a row
SHORTEST_ROW = 12  # a shorter period is better served by a pattern of lanes
LONGEST_UNROLLED = 32  # places along an axis, each of which gets code of its own
TINY = 16  # elements of an array that is all unrolled, if its arithmetic is plain
LARGE = 1024


@dataclass(frozen=True)
class Storage:
    """How values of one shape lie in memory: reshaped to `axes`, then transposed by `order`."""

    shape: Shape
    axes: Shape
    order: Shape

    def __post_init__(self) -> None:
        if math.prod(self.axes) != math.prod(self.shape) or min(self.axes, default=1) < 1:
            raise ValueError(f"the axes {self.axes} do not hold the shape {self.shape}")
        if sorted(self.order) != list(range(len(self.axes))):
            raise ValueError(f"{self.order} is not an order of {len(self.axes)} axes")

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.axes[axis] for axis in self.order)

    def stored(self, value: Term) -> Term:
        """A value as a function of the position in memory."""
        here = ix.position(self.stored_shape)
        index = tuple(here[self.order.index(axis)] for axis in range(len(here)))
        return at(value, ix.reshaped(index, self.axes, self.shape))

    def loaded(self, array: Array) -> Term:
        """The value that an array holds, as a function of the position in the program's shape."""
        index = ix.reshaped(ix.position(self.shape), self.shape, self.axes)
        return read(array, (index[axis] for axis in self.order))


@dataclass(frozen=True)
class Sharing:
    """How threads share the scatters of so many `updates` (along the first axis) into `target`.

    One of the other fields gives the number of parts.
    """

    updates: int
    target: Shape
    # Each part of the list goes into a private copy of the target. The updates must commute.
    copies: int = 0
    # Each part goes straight to the target. The indices must be declared sorted or unique.
    runs: int = 0
    # Each part is a range of the target's rows, and looks through the whole list for its updates.
    ranges: int = 0

    def __post_init__(self) -> None:
        if sorted(parts := (self.copies, self.runs, self.ranges))[:2] != [0, 0] or max(parts) < 2:
            raise ValueError("a scatter is shared by 2 or more copies, runs or ranges")


@dataclass(frozen=True)
class Layout:
    """The choices that decide which stages a block has, and along which axis each is vectorized."""

    # The longest axis that may be unrolled, with a stage for each place along it. Vectors then run
    # along the next axis, so an array of structures is computed as a structure of arrays.
    unroll: int = 1
    # The longest last axis that is merged with the one before it, so that vectors run along both.
    merge: int = 1
    # The rows that a reduction across rows reads at once, to make one row of partial results.
    reduced_rows: int = 32
    # Whether a small update of an array in memory is made in place. If not, and its index can be
    # inverted, it becomes part of the formula for each element.
    in_place: bool = False
    # Whether a value with many parts goes through memory. A concatenation is then stored part by
    # part, and a computed value is stored first and gets its small updates in place.
    by_parts: bool = False
    # How scatters by data are shared among threads. Each takes the first of these that suits it,
    # and with none it has one thread.
    scatters: tuple[Sharing, ...] = ()
    # How the block's loops, and all within them, store their carries of these shapes.
    carries: tuple[Storage, ...] = ()
    # A loop over a batch of independent elements runs about this many of them to the end before
    # the next, and such tiles go to different threads. With 0, each trip covers the whole batch.
    batch: int = 0
    # Whether the loops of such a tile have the batch axis last, wherever the program has it.
    batch_last: bool = False


def _gain(x: Expr, name: str) -> float:
    """Roughly how far x moves when the variable does by one."""
    total = 0.0
    for atom, scale in x.terms:
        if name in atom.names and not isinstance(atom, ix.Condition):
            inner = max((_gain(operand, name) for operand in atom.operands), default=1.0)
            total += scale * inner / (atom.detail if isinstance(atom, ix.FloorDiv) else 1)
    return abs(total)


def memory_order(terms: list[Term], shape: Shape) -> list[int]:
    """The axes that the terms depend on, slowest first, as their widest reads lie in memory."""
    axes = [k for k in range(len(shape)) if any(ix.axis_name(k) in term.names for term in terms)]
    best, best_rank = axes, (0, 0, False)
    for term in walk(*terms) if len(axes) > 1 else ():
        if isinstance(term, Read):
            offset = ix.total(zip(term.exprs, ix.row_major(term.detail.shape), strict=True))
            gains = {k: gain for k in axes if (gain := _gain(offset, ix.axis_name(k)))}
            known = iter(sorted(gains, key=lambda k: -gains[k]))
            order = [next(known) if k in gains else k for k in axes]
            rank = (math.prod(shape[k] for k in gains), len(gains), order == axes)
            if rank > best_rank:
                best, best_rank = order, rank
    return best


def natural_shape(terms: Sequence[Term], shape: Shape) -> list[Shape]:
    """Each axis as several, where the terms read what was flattened into it."""
    exprs = [x for term in walk(*terms) if isinstance(term, Read) for x in term.exprs]
    return digits_of(exprs, shape)


def digits_of(exprs: Sequence[Expr], shape: Shape) -> list[Shape]:
    """Each axis as several, where the expressions divide its variable into rows."""
    parts = []
    for axis, extent in enumerate(shape):
        digits = [extent]
        for period, phase in ix.periods(exprs, ix.axis_name(axis)):
            if period >= SHORTEST_ROW and period < digits[-1] and digits[-1] % period == phase == 0:
                digits[-1:] = digits[-1] // period, period
        parts.append(tuple(digits))
    return parts


class ShortAxes:
    """Finds the axes along which a value is stacked, looked up, or spread from a computed one."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._known: dict[Func, set[int]] = {}
        self._slow: set[Func] = set()

    def of_stored(self, body: Term, shape: Shape) -> list[int]:
        pending = [body]
        funcs: set[Func] = set()
        while pending:
            for term in walk(pending.pop()):
                func = term.detail
                is_new = isinstance(func, Func) and func not in funcs and func not in self._known
                if (
                    is_new
                    and func.shape
                    and (min(func.shape) <= self._longest or func.size <= TINY)
                ):
                    funcs.add(func)
                    pending.append(func.body)
        for func in sorted(funcs, key=lambda func: func.serial):
            self._known[func] = self._wanted(func.body, func.shape)
            self._slow.update([func] if self._is_slow(func.body) else [])
        wanted = self._wanted(body, shape)
        fills_a_vector = bool(shape) and shape[-1] > SHORT_ROW and self._is_slow(body)
        if math.prod(shape) <= TINY and self._longest > 1 and not fills_a_vector:
            return list(range(len(shape)))
        if len(shape) > 1 and shape[-1] <= min(SHORT_ROW, self._longest):
            wanted.add(len(shape) - 1)
        chosen: list[int] = []
        most = max(2 * self._longest, min(self._longest, SHORT_ROW) ** 2)  # a small matrix is whole
        for axis in sorted(wanted, key=lambda k: (shape[k], -k)):
            if math.prod(shape[k] for k in (*chosen, axis)) <= most:
                chosen.append(axis)
        return chosen

    def _is_slow(self, body: Term) -> bool:
        """Whether each element takes `exp` or its kin, which cost no more for a whole vector."""
        return any(t.names and (t.detail in SLOW or t.detail in self._slow) for t in walk(body))

    def _wanted(self, body: Term, shape: Shape) -> set[int]:
        wanted = set()
        for axis in (k for k, extent in enumerate(shape) if 1 < extent <= self._longest):
            name, terms = ix.axis_name(axis), walk(body)
            exprs = [x for term in terms if isinstance(term, Choice | Read) for x in term.exprs]
            pieces = ix.split([x for x in exprs if name in x.names], {name: range(shape[axis])}, 64)
            if 3 * len(pieces) > shape[axis] + 2 and len(pieces) > 1:
                wanted.add(axis)
            for term in terms:
                if isinstance(func := term.detail, Func):
                    spread = name not in term.names and func.size >= LARGE and len(func.shape) > 1
                    if spread or any(
                        name in term.exprs[k].names for k in self._known.get(func, ())
                    ):
                        wanted.add(axis)
        return wanted
