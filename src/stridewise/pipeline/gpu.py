"""From a region to a GPU's host program and its kernels: the passes, in order."""

from __future__ import annotations

from dataclasses import dataclass, field

from stridewise.ir import Block, Op, ops
from stridewise.ir.ops import Kernel
from stridewise.lower.gpu.host import host_program
from stridewise.passes.legalize.complex_numbers import is_complex, with_complex_boundary
from stridewise.pipeline import cpu
from stridewise.pipeline.broadcast_choice import place_broadcasts
from stridewise.pipeline.options import Options
from stridewise.pipeline.tracing import Trace, trace_kernel, untraced
from stridewise.schedule.plan import Plan
from stridewise.stages.blocks import Aliases
from stridewise.target import GPU_RATES, GPU_XLA_RATES, Target

# About as many threads as a large GPU runs at once.
TARGET = Target(gpu=True, threads=1 << 18, rates=GPU_RATES, xla_rates=GPU_XLA_RATES)


@dataclass
class Program:
    plan: Plan
    host: Block = field(default_factory=Block)
    decisions: dict[Kernel, list[str]] = field(default_factory=dict)  # on broadcasts, by kernel

    def launches(self) -> list[Op]:
        """One for each kernel."""
        return [*{op["kernel"]: op for op in self.host.walk() if op.kind is ops.launch}.values()]


def compile_region(
    function: Block, options: Options, aliases: Aliases = cpu.NO_ALIASES, trace: Trace = untraced
) -> Program:
    return compile_plan(function, cpu.plan(function, TARGET, trace), options, aliases, trace)


def compile_plan(
    function: Block, plan: Plan, options: Options, aliases: Aliases, trace: Trace = untraced
) -> Program:
    """A launch writes where it is told to, so on a GPU only the host program knows of aliases."""
    program = Program(plan)

    def finish(kernel: Kernel) -> Kernel:
        kernel = trace_kernel(trace, "threads", kernel)
        kernel, decisions = place_broadcasts(kernel, options, TARGET)
        program.decisions[kernel := trace_kernel(trace, "broadcast", kernel)] = decisions
        return kernel

    program.host = trace("host", host_program(program.plan, TARGET, aliases, finish))
    if any(map(is_complex, (*function.arguments, *function.results))):
        program.host = with_complex_boundary(program.host, function)
    return program
