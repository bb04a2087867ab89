"""A function as XLA's simplifier sees it, so that its rewrites fire just where XLA's do.

XLA matches small patterns, and other passes of its own decide which ops end up side by side:

1. The body of a loop or a branch is a function of its own. Of the values that it captures, it sees
   only how the constants are made. But XLA moves an op that is the same at every trip out of its
   loop, and inlines a loop of one trip and a branch on a constant. An op that stays in the loop
   sees such an op once, before the move, when its operands are still captured values.
2. A reshape, transpose or broadcast that all the operands of an elementwise op share moves to after
   that op. So in `(x.T + 1) * y.T` the product meets `y` itself. A broadcast counts as
   transposed like the other operands.
3. XLA works in rounds. In each it moves broadcasts, looks for patterns, hoists ops, and then moves
   reshapes and transposes. So a mask that is hoisted is seen through a broadcast, but no reshape.

We walk the function once and offer each op to the rules, with what XLA would not see replaced by an
unknown value. The function is not changed: the walk only reports what should replace which op.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from stridewise.index import Shape
from stridewise.ir import (
    Block,
    Builder,
    DType,
    Literal,
    Op,
    OpKind,
    Rewriter,
    Rules,
    Value,
    constant_of,
    ops,
)
from stridewise.transform.canonicalize import CANONICALIZE

REARRANGING = (ops.reshape, ops.transpose, ops.broadcast)
IDENTITIES = Rules(CANONICALIZE)


@IDENTITIES.on(ops.reshape, ops.transpose, ops.slice_)
def keep_uniform(b: Builder, op: Op) -> Value | None:
    """A view of a tile that holds one constant is such a tile."""
    if (constant := constant_of(op.operands[0])) is None:
        return None
    return b.splat(b(ops.constant, value=Literal(constant)), op.result.shape)


@IDENTITIES.on(ops.reshape)
def merge_new_axes(b: Builder, op: Op) -> Value | None:
    """To XLA a broadcast that repeats nothing is a reshape, which merges with the next."""
    match op.operands[0].op:
        case Op(ops.broadcast, (x,)) as inner if x.tile.size == op.result.tile.size:
            order = map(inner["axes"].index, sorted(inner["axes"]))
            return b.reshape(b.transpose(x, order), op.result.shape)
    return None


class Step(NamedTuple):
    """One reshape, transpose or broadcast. `axes` are as in the op, and empty for a reshape."""

    kind: OpKind
    source: Shape
    axes: Shape = ()


# The steps that XLA ends up applying last in computing a value, innermost first. It is None for one
# number that fills a tile, which can take any arrangement.
Arrangement: TypeAlias = tuple[Step, ...] | None


def without_units(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _rearranged(steps: tuple[Step, ...], op: Op) -> tuple[Step, ...]:
    """The steps followed by one more, in a form in which opposite steps cancel."""
    source, last = op.operands[0].shape, steps[-1].kind if steps else None
    if op.kind is ops.broadcast and op.result.tile.size != op.operands[0].tile.size:
        axes = tuple(axis for axis, extent in zip(op["axes"], source, strict=True) if extent != 1)
        if last is ops.reshape and without_units(steps[-1].source) == without_units(source):
            steps = steps[:-1]
        return (*steps, Step(ops.broadcast, without_units(source), axes))
    if op.kind is ops.transpose and (order := op["order"]):
        moved = [axis for axis in order if source[axis] != 1]
        if moved != sorted(moved):
            if last is ops.transpose:
                steps, (_, source, first) = steps[:-1], steps[-1]
                order = tuple(first[axis] for axis in order)
            is_idle = list(order) == sorted(order)
            return steps if is_idle else (*steps, Step(ops.transpose, source, order))
    if last is ops.broadcast and without_units(source) == without_units(op.result.shape):
        old, new = ([k for k, n in enumerate(x) if n != 1] for x in (source, op.result.shape))
        axes = tuple(new[old.index(axis)] for axis in steps[-1].axes)
        return (*steps[:-1], steps[-1]._replace(axes=axes))
    if last is ops.reshape:
        steps, source = steps[:-1], steps[-1].source
    return steps if source == op.result.shape else (*steps, Step(ops.reshape, source))


def _shared(arrangements: Sequence[Arrangement]) -> Arrangement:
    """The last steps, as far back as all have them in common."""
    if not (known := [steps for steps in arrangements if steps is not None]):
        return None
    if turn := next((x[-1] for x in known if x and x[-1].kind is ops.transpose), None):
        known = [_spread_before(steps, turn) for steps in known]
    shared = known[0]
    while shared and any(steps[-len(shared) :] != shared for steps in known):
        shared = shared[1:]
    return shared


def _spread_before(steps: tuple[Step, ...], turn: Step) -> tuple[Step, ...]:
    """A last broadcast as another one and then this transpose, if its axes keep their order."""
    if steps and (last := steps[-1]).kind is ops.broadcast:
        axes = tuple(turn.axes[axis] for axis in last.axes)
        if list(axes) == sorted(axes):
            return (*steps[:-1], last._replace(axes=axes), turn)
    return steps


def source_of(value: Value) -> Value:
    """What a value is a reshape, transpose or broadcast of."""
    while value.op and value.op.kind in REARRANGING:
        (value,) = value.op.operands
    return value


class XlaView(Rewriter):
    """The builder that the simplifier's rules get. It knows how each value is arranged.

    The ops that make the `leaving` values are about to be moved out of their loop.
    """

    def __init__(
        self, rules: Rules, arrangements: dict[Value, Arrangement], leaving: Container[Value] = ()
    ) -> None:
        super().__init__(rules)
        self._arrangements, self._leaving = arrangements, leaving

    def arrangement(self, value: Value) -> Arrangement:
        return None if constant_of(value) is not None else self._arrangements.get(value, ())

    def sees_source(self, value: Value, other: Value) -> bool:
        """Whether an op on both values ever has the source of the first for its operand."""
        source, kinds = source_of(value), self._kinds(value)
        # Of the views before the source, only one that feeds it directly passes it in one round.
        is_fed = source.op and any(source_of(x) is not x for x in source.op.operands)
        is_undone = self.arrangement(value) == self.arrangement(source)
        if is_undone and value.shape == source.shape and not (is_fed and ops.broadcast in kinds):
            return True
        if source in self._leaving and kinds != {ops.broadcast}:
            return False
        match value.op, other.op:
            case Op(ops.reshape, (x,)), Op(ops.reshape, (y,)) if x.shape == y.shape:
                # These two move in the first round, before any earlier reshape reaches them.
                if ops.broadcast not in kinds | self._kinds(other):
                    if not is_fed:
                        return self.sees_source(x, y)
                    value, other = x, y
        steps = self.arrangement(value)
        return _shared([steps, self.arrangement(other)]) == steps

    def _kinds(self, value: Value) -> set[OpKind]:
        steps = self.arrangement(value)
        return {ops.broadcast} if steps is None else {step.kind for step in steps}

    def _append(self, op: Op) -> Sequence[Value]:
        results = super()._append(op)
        if results is op.results and op.kind.elementwise:
            self._arrangements[op.result] = _shared([*map(self.arrangement, op.operands)])
        elif results is op.results and op.kind in REARRANGING:
            steps = self.arrangement(op.operands[0])
            is_one_number = op.operands[0].tile.size == 1 < op.result.tile.size
            self._arrangements[op.result] = (
                None if steps is None or is_one_number else _rearranged(steps, op)
            )
        return results


class Walk:
    """Finds the rewrites that XLA would make in a function.

    `rules` gives those for ops on a dtype. A replacement uses only values that are `available`.
    `is_inlined` says whether XLA puts the body of a loop or branch in its place, and `is_hidden`
    whether XLA gets an op's result without seeing the op. `is_dropped` says whether XLA takes an
    op's operand for its result.
    """

    def __init__(
        self,
        rules: Callable[[DType], Rules],
        available: Container[Value],
        is_inlined: Callable[[Op], bool],
        is_hidden: Callable[[Op], bool],
        is_dropped: Callable[[Op], bool],
    ) -> None:
        self._rules, self._available = rules, available
        self._is_inlined, self._is_hidden, self._is_dropped = is_inlined, is_hidden, is_dropped
        # The walk builds a simplified copy of each op. These map values to their copies, and back.
        self._copies: dict[Value, Value] = {}
        self._originals: dict[Value, Value] = {}
        # For a value that XLA hoists, its copy as seen at each depth that it leaves.
        self._unhoisted: dict[tuple[Value, int], Value] = {}
        # For each value, how many bodies lie around it: as written, and once XLA has hoisted it.
        self._depths: dict[Value, tuple[int, int]] = {}
        # Values inside the translation of one source op, which no replacement could compute again.
        # XLA does not see the transposes that we put around a convolution, for instance.
        self._sealed: set[Value] = set()

    def replacements(
        self, block: Block, depth: int = 0, floor: int = 0
    ) -> Iterator[tuple[Op, Block]]:
        """Each op that is rewritten, with a block that computes its result from captured values.

        `depth` is that of the block, and no op in it can be hoisted to less than `floor`.
        """
        arrangements: dict[Value, Arrangement] = {}
        self._depths.update(dict.fromkeys(block.arguments, (depth, depth)))
        for op in block.ops:
            home = max([floor, *(self._depths[x][1] for x in op.operands)])
            is_fixed = op.regions or not op.kind.pure
            self._depths.update(dict.fromkeys(op.results, (depth, depth if is_fixed else home)))
            for region in op.regions:
                if self._is_inlined(op):
                    yield from self.replacements(region, depth, floor)
                else:
                    inner_floor = floor if op.kind is ops.while_ else depth + 1
                    yield from self.replacements(region, depth + 1, inner_floor)
            if self._is_hidden(op) or not self._sealed.isdisjoint(op.operands):
                self._copies.update((x, self._unknown(x)) for x in op.results)
                self._sealed.update(x for x in op.results if x not in self._available)
            elif self._is_dropped(op) or _only_reshapes(op):
                # XLA finds this out too late to see that the result is a constant.
                view = XlaView(CANONICALIZE, arrangements)
                operand = self._as_seen(op.operands[0], home)
                self._copies[op.result] = view.reshape(operand, op.result.shape)
            elif _may_match(op):
                if replacement := self._copy(op, home, arrangements):
                    yield op, replacement
                else:
                    for level in range(home + 1, depth + 1):
                        self._copy_unhoisted(op, level, arrangements)
            elif op.kind is not ops.constant:
                self._sealed.update(x for x in op.results if x not in self._available)

    def _copy(self, op: Op, home: int, arrangements: dict[Value, Arrangement]) -> Block | None:
        operands = tuple(self._as_seen(x, home) for x in op.operands)
        rules = self._rules(operands[0].dtype)
        view, replacement = XlaView(IDENTITIES, arrangements), None
        copy = view(op.kind, *operands, **op.attributes)
        is_available = op.result in self._available
        if is_available and op.kind in rules.by_kind and _is_unchanged(copy, op, operands):
            view = XlaView(rules, arrangements, self._unhoisted.values())
            copy = view(op.kind, *operands, **op.attributes)
            if not _is_unchanged(copy, op, operands):
                b = Builder()
                replacement = b.finish([self._rebuilt(b, copy)])
        self._copies[op.result] = copy
        if is_available and copy.op in view.block.ops:
            self._originals[copy] = op.result
        return replacement

    def _copy_unhoisted(self, op: Op, depth: int, arrangements: dict[Value, Arrangement]) -> None:
        view = XlaView(IDENTITIES, arrangements)
        copy = view(op.kind, *(self._as_seen(x, depth) for x in op.operands), **op.attributes)
        self._unhoisted[op.result, depth] = copy
        if op.result in self._available and copy.op in view.block.ops:
            self._originals[copy] = op.result

    def _as_seen(self, value: Value, depth: int) -> Value:
        copy = self._copies.get(value, value)
        if self._depths[value][1] >= depth or constant_of(copy) is not None:
            return copy
        return self._unhoisted.get((value, depth)) or self._unknown(value)

    def _unknown(self, value: Value) -> Value:
        self._originals[copy := Value(value.type)] = value
        return copy

    def _rebuilt(self, b: Builder, copy: Value) -> Value:
        """A value of the copy, computed from the function's own values."""
        if (original := self._originals.get(copy, copy)) in self._available:
            return original
        op = copy.op
        assert op
        operands = [self._rebuilt(b, x) for x in op.operands]
        return b.emit(op.kind, *operands, regions=op.regions, **op.attributes)[0]


def _is_unchanged(copy: Value, op: Op, operands: tuple[Value, ...]) -> bool:
    return bool(copy.op and (copy.op.kind, copy.op.operands) == (op.kind, operands))


def _only_reshapes(op: Op) -> bool:
    """Whether an op is in effect a reshape, such as a pad by nothing or a sum of one element."""
    if op.kind is ops.pad:
        return not any((*op["lows"], *op["highs"], *op["gaps"]))
    is_single = op.kind in (ops.reduce, ops.dynamic_slice) and len(op.results) == 1
    return is_single and op.result.tile.size == op.operands[0].tile.size


def _may_match(op: Op) -> bool:
    return op.kind.elementwise or op.kind in (*REARRANGING, ops.slice_, ops.dot)
