"""Deciding, for each whole loop and for the function, what runs as our code and what XLA runs.

1. An op is *contested* if XLA runs it by another algorithm, as it does a sort. Price each such op
   alone (`pipeline/bids.py`), and leave those that lose to XLA. This gives the *split*: regions of
   ours between XLA's ops, within loops that XLA runs.
2. For each loop that holds such ops, inner loops first, and then for the function, divide again
   with all those ops as our code. Failing that, try only those that lost narrowly.
3. Compare the regions that differ. The split costs its regions, their calls and XLA's ops, each as
   often as it runs. Its regions are planned apart, so their prices show the lost fusion and
   blocking in time.
4. If the ops alone cost more as our code than all of the split does, plan no wider region.
5. A region may be too large to compile well. Then try the reverse: leave to XLA the factorizations,
   sorts and convolutions in it, which take much code.
6. If only some arms of branches keep a loop from being our code, run the trips that avoid them as
   an inner loop (`interrupted_loops.py`), and divide again. Undo that wherever it does not pay.

Take `exp(x[:, None] - x) @ v`. Even if the product alone is a little faster in XLA, it may be ours,
since the table of pairs then never goes to memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from stridewise import frontend
from stridewise.analysis.induction import constant_trips
from stridewise.ir import Block, Op, Value, ops
from stridewise.limits import UNKNOWN_TRIPS
from stridewise.pipeline import cpu, gpu
from stridewise.pipeline.bids import OURS, Bids
from stridewise.pipeline.options import Options
from stridewise.pipeline.regions import Candidate, in_time
from stridewise.schedule.xla_cost import xla_seconds_of
from stridewise.stages.blocks import Aliases
from stridewise.transform.legalize.limits import is_contested
from stridewise.transform.legalize.products import is_tiled
from stridewise.transform.partition import Partition, Region
from stridewise.xla import cpu_calls, sharding
from stridewise.xla.interrupted_loops import SELDOM, interrupt_loops
from stridewise.xla.logging_loops import split_logging_loops
from stridewise.xla.loops import Swaps
from stridewise.xla.preparation import erase_unused, prepare
from stridewise.xla.repeats import share_repeats

# The share of the runs of a branch that take an arm which calls Python. It is not zero, so that the
# ways to divide that arm can still be compared.
RARELY = 1e-9


def divide(
    function: Any,
    callees: Mapping[str, Any],
    file: str,
    options: Options,
    *,
    local: bool = True,
    donated: Sequence[int] = (),
) -> Division:
    """Prepare a function, in place, and find its regions. Unless `local`, XLA may shard it."""
    program = prepare(function, callees, file, on_gpu=options.target == "cuda", local=local)
    # On a GPU two dots that look equal to us may differ in their precision.
    if local and not options.is_gpu and share_repeats(program):
        erase_unused(function, callees)
        program = frontend.read(function, callees, file)
    if local and split_logging_loops(program.function):
        program = frontend.read(function, callees, file)
    if not local:
        sharding.localize(function, program, callees, on_gpu=options.is_gpu)
        program = frontend.read(function, callees, file)
    division = _Chooser(program, options, local, donated).cheapest()
    if not local:
        division.partition.left = sharding.with_reasons(division.partition.left, program.function)
    if not local or options.is_gpu or not options.fallback:
        return division

    def again() -> Division:
        return _Chooser(frontend.read(function, callees, file), options, local, donated).cheapest()

    if edits := interrupt_loops(program.function, lambda op: bool(division.reason(op))):
        paying = []
        try:
            division = again()
            paying = [edit for edit in edits if division.compiles(edit.ours)]
        finally:  # The old loops are outside the module, and must not outlive it.
            for edit in edits:
                edit.keep() if edit in paying else edit.undo()
        division = division if paying == edits else again()
    return division


def may_enter(op: Op) -> bool:
    """Whether regions may lie inside an op: a loop, a branch, or a fully manual `shard_map`."""
    if op.kind is not ops.opaque:
        return op.kind in (ops.while_, ops.case) and not op.origin.calls
    if op["name"] == "sdy.manual_computation":
        return frontend.is_fully_manual(op.origin.op)
    return op["name"] in ("stablehlo.while", "stablehlo.case")


def frequencies(block: Block, times: float = 1) -> Iterator[tuple[Block | Op, float]]:
    """How often a block runs, and each op and block within it, if XLA runs all its loops."""
    yield block, times
    for op in block.ops:
        yield op, times
        for region, each in zip(op.regions, _runs_of_regions(op), strict=True):
            yield from frequencies(region, times * each)


def has_unknown_trips(op: Op) -> bool:
    """Whether an op is a loop for which `frequencies` can only assume a count."""
    return _is_loop(op) and SELDOM not in op.origin.op.attributes and constant_trips(op) is None


def _runs_of_regions(op: Op) -> list[float]:
    """How often each of an op's regions runs, when the op runs once."""
    if has_unknown_trips(op):
        return [UNKNOWN_TRIPS] * 2
    if _is_loop(op) and SELDOM in op.origin.op.attributes:
        # XLA's part of an interrupted loop begins only when one of its foreign arms is taken.
        branches = filter(_is_branch, op.regions[1].ops)
        return [RARELY if any(RARELY in _shares_of_arms(x) for x in branches) else 1] * 2
    if _is_loop(op):
        return [constant_trips(op) or 0] * 2
    return _shares_of_arms(op) if _is_branch(op) else [1] * len(op.regions)


def _shares_of_arms(branch: Op) -> list[float]:
    """Arms are equally likely, except that one which calls Python reports an error or progress."""
    rare = [any(op.origin.is_callback for op in arm.walk()) for arm in branch.regions]
    usual = rare.count(False)
    return [(RARELY if is_rare else 1 / usual) if usual else 1 / len(rare) for is_rare in rare]


def _is_branch(op: Op) -> bool:
    return bool(op.regions) and op.origin.name in ("stablehlo.case", "stablehlo.if")


def _is_loop(op: Op) -> bool:
    return bool(op.regions) and op.origin.name == "stablehlo.while"


class Division:
    """One way to divide a function.

    Contested ops go where their own prices say, except for those in `moved`. For each of those,
    `moved` has the reason to leave it to XLA, or an empty string if the op is ours.
    """

    def __init__(self, chooser: _Chooser, moved: Mapping[Op, str]) -> None:
        self._chooser, self.moved = chooser, moved
        self.program, self.bids = chooser.program, chooser.bids.losers
        # Why XLA should run an op that we could run, or nothing if our code should.
        self.reason: Callable[[Op], str] = lambda op: (
            moved[op] if op in moved else chooser.bids.reason(op)
        )
        function = self.program.function
        self.partition = Partition(
            function,
            lambda op: op.origin.outermost,
            may_enter,
            self.reason if chooser.options.fallback else None,
            local=chooser.local,
            on_gpu=chooser.target.gpu,
        )
        self.swaps = Swaps(function, self.partition.regions)
        self._aliased = _aliased_outputs(function, chooser.donated) | self.swaps.aliased

    def compiles(self, source: Any) -> bool:
        """Whether an op of the source lies in a region that will be our code."""
        return any(
            not self.candidate(region).reason_to_decline(region)
            for region in self.partition.regions
            if any(op.origin.op == source for op in region.ops)
        )

    def aliases(self, region: Region) -> Aliases:
        """For inputs of a region, the outputs that should take over their memory."""

        def heir(value: Value) -> Value | None:
            found = self._aliased.get(value)
            if found and found.op and _is_loop(found.op) and found not in region.outputs:
                # A carry may pass through a loop of ours, and then in place through one of XLA's.
                initial = found.op.operands[found.op.results.index(found)]
                return initial if initial.op and _is_loop(initial.op) else None
            return found

        pairs = ((k, heir(x)) for k, x in enumerate(region.inputs) if x.tile.size)
        owners = {region.outputs.index(x): k for k, x in pairs if x in region.outputs}
        return {k: j for j, k in owners.items()}

    def candidate(self, region: Region) -> Candidate:
        """A region's candidate. Divisions share those of equal regions, so each is planned once."""
        chooser, function = self._chooser, region.function
        aliases = cpu.NO_ALIASES if chooser.target.gpu else self.aliases(region)
        identity = (*region.ops, *region.outputs, *aliases.items())
        if identity not in chooser.candidates:
            ballast = [] if chooser.target.gpu else cpu_calls.ballast_for(function)
            unread = [Value(block.results[0].type) for block in ballast]
            function = Block([*function.arguments, *unread], function.ops, function.results)
            chooser.candidates[identity] = Candidate(function, chooser.target, aliases)
        return chooser.candidates[identity]

    def moving(self, group: Set[Op], reason: str) -> Division:
        return Division(self._chooser, {**self.moved, **dict.fromkeys(group, reason)})

    def regions_not_in(self, other: Division) -> list[Region]:
        theirs = {tuple(region.ops) for region in other.partition.regions}
        return [region for region in self.partition.regions if tuple(region.ops) not in theirs]


class _Chooser:
    """What all the divisions of one function share, and the search among them."""

    def __init__(
        self, program: frontend.Program, options: Options, local: bool, donated: Sequence[int]
    ) -> None:
        self.program, self.options, self.local, self.donated = program, options, local, donated
        self.target = gpu.target_for(options) if options.is_gpu else cpu.host_target()
        self.bids = Bids(program.function, self.target)
        self.candidates: dict[tuple[object, ...], Candidate] = {}

    def cheapest(self) -> Division:
        best, losers = Division(self, {}), self.bids.losers
        tuned, function = cpu_calls.tuned_choices(self.options), self.program.function
        if taken := {op for op, bid in losers.items() if tuned.get(bid.key) == OURS}:
            best = best.moving(taken, "")
        undecided = {op for op, bid in losers.items() if bid.key not in tuned}
        loops = [Block(ops=[op]) for op in function.walk() if undecided and _is_loop(op)]
        tried = [set[Op]()]
        for scope in *reversed(loops), function:
            inside = undecided.intersection(scope.walk())
            for chosen in inside, {op for op in inside if losers[op].is_close}:
                if (group := {op for op in chosen if best.moved.get(op) != ""}) not in tried:
                    tried.append(group)
                    best = self._widened(best, group)
        if self.options.fallback:
            best = self._relieved(best)
        for op, bid in losers.items():
            bid.is_ours = best.moved.get(op) == ""
        return best

    def _widened(self, split: Division, group: Set[Op]) -> Division:
        """The better of `split`, and the division in which the ops of `group` are our code too."""
        wider = split.moving(group, "")
        apart = self._seconds(split, wider, group)
        if math.fsum(self._times[op] * self.bids.losers[op].ours for op in group) >= apart:
            return split
        if (together := self._seconds(wider, split, group)) < apart:
            return wider
        return split.moving(group, _compared(apart, together))

    def _relieved(self, whole: Division) -> Division:
        """The better of `whole`, and the division in which XLA takes bulky ops off its regions."""
        group = set[Op]()
        for region in whole.partition.regions:
            members = Block(ops=region.ops).walk()
            bulky = {op for op in members if is_contested(op) and not self._is_compact(op)}
            if bulky and whole.candidate(region).estimates.is_too_large:
                group |= bulky - whole.moved.keys()
        if not group:
            return whole
        split = whole.moving(group, "its code is bulky")
        apart, together = self._seconds(split, whole, group), self._seconds(whole, split, group)
        return whole.moving(group, _compared(apart, together)) if apart < together else whole

    def _is_compact(self, op: Op) -> bool:
        return op.kind is ops.dot or (is_tiled(op) and not self.target.gpu)

    def _seconds(self, division: Division, other: Division, group: Set[Op]) -> float:
        """The time of the ops of `group`, and of the regions that `other` does not have.

        It is infinite if XLA would run an op of `group` that the division means for our code.
        """
        parts, left = [], set(group)
        for region in division.regions_not_in(other):
            candidate, held = (
                division.candidate(region),
                left.intersection(Block(ops=region.ops).walk()),
            )
            seconds = candidate.seconds_as(region)
            if candidate.reason_to_decline(region):
                seconds = math.inf if held else candidate.estimates.xla
            parts.append(self._times[region.block] * seconds)
            left -= held
        parts += (self._times[op] * xla_seconds_of(op, self.target) for op in left)
        return math.fsum(parts)  # This sum is exact, so a set's order cannot change the choice.

    @functools.cached_property
    def _times(self) -> dict[Block | Op, float]:
        return dict(frequencies(self.program.function))


def _compared(apart: float, together: float) -> str:
    """Why an op stays with XLA, once both divisions of the work around it have been planned."""
    ours = in_time(together) if together < math.inf else "longer"
    return (
        f"a split is faster: with the work around it, it should take about {in_time(apart)}, "
        f"and {ours} if all were our code"
    )


def _aliased_outputs(function: Block, donated: Sequence[int]) -> dict[Value, Value | None]:
    """For each donated argument and each carry of XLA's loops, the value that takes its buffer.

    A call that reads such an input and writes that value must alias them too, or XLA adds a copy.
    """
    aliased, free = dict[Value, Value | None](), list(function.results)
    for argument in (function.arguments[k] for k in donated):
        if result := next((value for value in free if value.type == argument.type), None):
            free.remove(result)
            aliased[argument] = result
    for loop in filter(_is_loop, function.walk()):
        aliased.update(zip(loop.regions[1].arguments, loop.regions[1].results, strict=True))
    return aliased
