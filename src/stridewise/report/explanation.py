"""What was proved, fused and left, and why, by source line."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from stridewise import frontend
from stridewise import index as ix
from stridewise.ir import Block, Op, Value, is_integral, ops
from stridewise.pipeline import cpu, gpu
from stridewise.pipeline.exclusion import exclusive
from stridewise.pipeline.options import Options
from stridewise.pipeline.regions import Candidate
from stridewise.report import advice, estimates, places, summary
from stridewise.report.findings import Access, Cost, Kernel, Leftover
from stridewise.report.overview import Explanation
from stridewise.runtime import nvidia
from stridewise.schedule.plan import Branch, Loop, Plan
from stridewise.transform.partition import Left, Region
from stridewise.transform.slicing import Decision, decide
from stridewise.xla import splice
from stridewise.xla.division import divide, frequencies, may_enter

_AXES = "ijklmnpqr"
_NOT_NEWS = (ops.constant, ops.iota)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say what Stridewise makes of `fn` on such arguments, without running it.

    Print the result for an overview, or its `details()` for everything. A function made by
    `sw.jit` keeps its static arguments and its options.
    """
    # These bring in JAX, which explaining a file does not need.
    from stridewise.xla import constants, internals
    from stridewise.xla.jit import dynamic_arguments, recipe_of, unmarked_jit
    from stridewise.xla.lowering import suspended
    from stridewise.xla.platforms import gpu_architecture, on_platforms

    function, options, static = recipe_of(fn)
    if options.target == "auto":
        if arch := gpu_architecture():
            on_platforms(options, ["cuda"])  # It warns or raises as a call would.
        target = "cuda" if arch and nvidia.is_supported(arch) else "cpu"
        options = dataclasses.replace(options, target=target)
    if options.target == "cuda":
        options = dataclasses.replace(options, arch=gpu_architecture() or options.arch)
    with suspended():
        lowered = unmarked_jit(function, keep_unused=True, **static).lower(*args, **kwargs)
    module, hidden = lowered.compiler_ir(), internals.constants_of(lowered)
    with module.context:
        constants.write_in(frontend.functions(module)["main"], hidden)
    text = lowered.as_text(debug_info=True)
    given = [*hidden, *dynamic_arguments(function, static, args, kwargs)]
    return explain_module(text, _definition(function), "main", options, given)


def _definition(function: Callable[..., Any]) -> str:
    """The place of a function's definition, which stands in for that of an op that has none."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__name__", "function")
    return f"{code.co_filename}:{code.co_firstlineno}" if code else name


def explain_module(
    source: str | bytes,
    file: str,
    name: str | None = None,
    options: Options = Options(),
    arguments: Sequence[Any] = (),
) -> Explanation:
    """Explain the named function, or all public ones. `arguments` are used only for advice."""
    module = frontend.parse_module(source, file)
    callees = frontend.functions(module)
    public = [function for function in callees.values() if frontend.is_public(function)]
    chosen = [frontend.function_named(module, name, file)] if name or not public else public
    result, marks = Explanation([], [], [], [], []), module.operation.attributes
    is_local = "mhlo.num_partitions" not in marks or marks["mhlo.num_partitions"].value == 1
    with exclusive(), module.context, ir.Location.unknown():
        for function in chosen:
            division = divide(function, callees, file, options, local=is_local)
            survey = _Survey(division.program.function, options, result)
            for left in division.partition.left:
                survey.add_op(left)
            for region in division.partition.regions:
                survey.add_region(region, division.candidate(region))
            survey.finish(arguments, frontend.Origin(function, (), file).place)
    return result


class _Survey:
    """Adds to an explanation what becomes of one function."""

    def __init__(self, function: Block, options: Options, result: Explanation) -> None:
        self.function, self.options, self.result = function, options, result
        self.target = gpu.target_for(options) if options.is_gpu else cpu.host_target()
        self.times = dict(frequencies(function))
        # For the origin of each op that our code runs, the seconds of the groups that hold it.
        self.ours: dict[Any, float] = {}
        self.seconds = 0.0  # of all our code

    def add_op(self, left: Left) -> None:
        op, times = left.op, self.times[left.op]
        if op.regions and may_enter(op):  # the ops inside a loop or a branch are listed separately
            self._leave(op, left.reason, "", 0)
        else:
            name = op.origin.name.removeprefix("stablehlo.").removeprefix("custom_call @")
            what = "callback" if op.origin.is_callback else name
            self._leave(op, left.reason, what, times * estimates.in_xla(op, self.target))

    def add_region(self, region: Region, candidate: Candidate) -> None:
        times = self.times[region.block]
        if self.options.fallback and (reason := candidate.reason_to_decline(region)):
            ((line, _),) = places.work_by_line(region.ops).most_common(1)
            first = next(op for op in region.ops if op.origin.place == line)
            seconds = times * candidate.estimates.xla
            self._leave(first, reason, "declined region", seconds)
            return
        steps = estimates.of_steps(candidate.plan, self.target)
        seconds = times * sum(estimate.seconds for estimate in steps.values())
        self.seconds += seconds
        self.result.regions.append(_kernel(region, candidate.plan, self.options, seconds))
        self.result.advice.extend(advice.on_steps(steps, times))
        self.ours |= {op.origin: 0 for op in region.function.walk() if op.origin not in self.ours}
        for step, estimate in steps.items():
            for origin in {op.origin for op in estimate.ops} & self.ours.keys():
                self.ours[origin] += times * estimate.seconds
            if estimate.seconds:
                line, *others = estimates.lines_of([estimate]) or [splice.place_of(region)]
                what = estimates.described(step)
                what = f"copies for a {what}" if isinstance(step, Loop | Branch) else what
                what = f"{what} {places.fused_with(line, others)}".rstrip()
                self.result.costs.append(Cost(line, True, what, times * estimate.seconds))

    def _leave(self, op: Op, reason: str, what: str, seconds: float) -> None:
        left = Leftover(op.origin.place, op.origin.name, reason, seconds)
        self.result.left.append(left)
        self.result.costs.extend([Cost(left.place, False, what, seconds)] if what else [])
        self.result.advice.extend(advice.on_leftover(left, op, self.times[op]))

    def finish(self, arguments: Sequence[Any], place: str) -> None:
        # Tokens for effects come before a function's own arguments.
        given = dict(zip(reversed(self.function.arguments), reversed(arguments), strict=False))
        for decision in decide(self.function):
            op = decision.op
            seconds = self.times[op] * estimates.in_xla(op, self.target)
            access = _access(decision, op.origin in self.ours, seconds)
            if decision.data in given and _has_formula(given[decision.data], decision.data):
                access = dataclasses.replace(access, advice=advice.PATTERN)
            self.result.accesses.append(access)
            self.result.advice.extend(advice.on_access(access, self.ours.get(op.origin, seconds)))
        self.result.advice.extend(
            advice.on_function(self.function, place, self.seconds, self.target)
        )


def _has_formula(argument: Any, parameter: Value | None) -> bool:
    if not (parameter and is_integral(parameter.dtype)):
        return False
    try:
        table = np.asarray(argument)
    except (RuntimeError, TypeError):  # a tracer, or an array of other processes too
        return False
    return table.shape == parameter.shape and ix.fit(table) is not None


def _access(decision: Decision, is_ours: bool, seconds: float) -> Access:
    op, new = decision.op, decision.replacement
    index = _renamed(decision.index)
    named = (atom for atom in ix.atoms_in(index) if isinstance(atom, ix.Var | ix.Lookup))
    return Access(
        op.origin.place,
        "scatter" if "scatter" in op.origin.name else "gather",
        str(op.operands[0].type),
        [str(x) for x in index],
        dict(sorted((atom.detail, (atom.lo, atom.hi)) for atom in named)),
        dict(Counter(x.kind.name for x in new.ops if x.kind not in _NOT_NEWS)) if new else None,
        decision.reason,
        decision.advice,
        is_ours,
        seconds,
    )


def _renamed(index: ix.Index) -> list[ix.Expr]:
    """Positions are i, j, k...; numbers that come at run time are s0, s1...; arrays, data0..."""
    used = sorted({name for x in index for name in x.names}, key=lambda name: int(name[1:]))
    letters = dict(zip(used, _AXES, strict=False))
    serials = itertools.count()
    numbers: dict[Any, int] = defaultdict(lambda: next(serials))

    def rename(atom: ix.Atom) -> ix.Expr | None:
        if isinstance(atom, ix.Var):
            return ix.variable(letters.get(atom.detail, atom.detail), atom.lo, atom.hi)
        if not isinstance(atom, ix.Lookup):
            return None
        if not atom.names:
            return ix.lookup(f"s{numbers[atom]}", (), atom.lo, atom.hi)
        at = (ix.rewrite(x, rename) for x in atom.operands if not x.is_constant)
        return ix.lookup(f"data{numbers[atom.detail]}", at, atom.lo, atom.hi)

    return [ix.rewrite(x, rename) for x in index]


def _kernel(region: Region, plan: Plan, options: Options, seconds: float) -> Kernel:
    members, decisions = list(region.function.walk()), []
    if options.is_gpu:
        kernels = enumerate(
            gpu.compile_plan(region.function, plan, options, cpu.NO_ALIASES).decisions.values()
        )
        decisions = [f"kernel {number}: {line}" for number, lines in kernels for line in lines]
    # JAX shares constants, and gives them the line of any user, or of the function's caller.
    computing = [op for op in members if op.kind is not ops.constant] or members
    return Kernel(
        places.spans(line for line, _ in places.work_by_line(computing).most_common()),
        len(members),
        sum(len(group.nests) for group in plan.groups()),
        summary.bytes_moved(plan),
        list(summary.outline(plan)),
        decisions,
        seconds,
    )
