"""`sw.profile`: measured time by source line.

Our kernels are compiled again with a timer for each step. XLA's ops are timed by its own profiler.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from stridewise.errors import UnsupportedError
from stridewise.pipeline.options import Options
from stridewise.report import hlo, rates, xla_trace
from stridewise.report.calls import call_of, on_device
from stridewise.report.comparison import timing_rounds
from stridewise.report.table import Profile, Row, by_line
from stridewise.report.timers import TimedKernels, sampling
from stridewise.report.xla_trace import Trace
from stridewise.runtime import bridge
from stridewise.xla.executables import Runnable, random_arguments
from stridewise.xla.jit import traced_afresh
from stridewise.xla.lowering import unwatched
from stridewise.xla.platforms import is_on_gpu

SECONDS = 0.5  # of calls
MOST_TRACED = 10  # calls under XLA's profiler, which keeps every event in memory
ONLY_CPUS = "profile measures programs on the CPU; on a GPU, use jax.profiler"


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Run `fn` several times as `sw.jit` would, and say where the time goes. Print the result.

    A jitted function keeps its static arguments, and one from `sw.jit` its options too.
    """
    call = call_of(fn, args, kwargs)
    options, leaves = call.options, on_device(call.leaves)
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        raise UnsupportedError("profile runs the function, so it needs arrays with values")
    if options.is_gpu or (jax.default_backend() != "cpu" and all(map(is_on_gpu, leaves))):
        raise UnsupportedError(ONLY_CPUS)
    traced = traced_afresh(call.function, options, call.static, call.args, call.kwargs)
    with (kernels := TimedKernels()).in_force(), unwatched():
        compiled = traced.lower().compile()
    args, kwargs = compiled.in_tree.unflatten(leaves)
    memory = compiled.memory_analysis()
    return _measure(lambda: compiled(*args, **kwargs), kernels, compiled.as_text(), memory)


def profile_module(
    source: bytes,
    file: str,
    name: str | None,
    options: Options,
    arrays: Sequence[Any],
    names: Sequence[str],
) -> Profile:
    """Profile a function in a file, on `arrays` (read from the files `names`) or on random ones."""
    if options.is_gpu:
        raise UnsupportedError(ONLY_CPUS)
    with (kernels := TimedKernels()).in_force():
        runnable = Runnable(source, file, name, options)
    placed = runnable.place(arrays or random_arguments(runnable.parameters, 0), names)
    found = _measure(lambda: runnable.executable(placed), kernels, *runnable.executable.compiled())
    rows = [dataclasses.replace(x, place=_in_file(x.place, file)) for x in found.rows]
    return dataclasses.replace(found, rows=rows)


def _in_file(place: str, file: str) -> str:
    """MLIR calls the text that it parses "-"."""
    return file + place[1:] if place.startswith("-:") else place or file


def _measure(call: Callable[[], Any], kernels: TimedKernels, text: str, memory: Any) -> Profile:
    jax.block_until_ready(call())  # the first call also pays for its pages
    with xla_trace.tracing() as trace:
        rounds = timing_rounds(SECONDS / 2, 1)
        trace.calls = _repeat(call, itertools.islice(rounds, MOST_TRACED))
    kernels.reset()
    with sampling(kernels.sample):
        start = time.perf_counter()
        calls = _repeat(call, timing_rounds(SECONDS, 1))
        seconds = (time.perf_counter() - start) / calls
    return assemble(kernels, calls, seconds, trace, text, memory)


def _repeat(call: Callable[[], Any], rounds: Iterable[int]) -> int:
    calls = 0
    for _ in rounds:
        jax.block_until_ready(call())
        calls += 1
    return calls


def assemble(
    kernels: TimedKernels, calls: int, seconds: float, trace: Trace | None, text: str, memory: Any
) -> Profile:
    """The profile of calls that took `seconds` each, with rows that add up to no more than that.

    `text` and `memory` are what XLA says of the compiled program.
    """
    instructions = hlo.instructions(text)
    totals = [*xla_trace.totals(trace.marks(instructions), instructions)] if trace else []
    our_calls = [total for total in totals if total.op.target == bridge.TARGET]
    ours = kernels.rows(calls, seconds)
    # Our timers count all the time of a kernel, even if other ops run beside it and share that.
    duration = sum(total.duration for total in our_calls)
    unshared = sum(total.seconds for total in our_calls) / duration if duration else 1
    ours = _within(min(seconds, unshared * _seconds_of(ours)), ours)
    # The profiler slows XLA's small ops several times over, so they get only the time that is left.
    left = max(0, seconds - _seconds_of(ours))
    others = (total for total in totals if total.op.target != bridge.TARGET)
    rows = _within(left, [_row(total, trace.calls) for total in others] if trace else [])
    if not trace or trace.is_cut:
        what = "ops that JAX's profiler did not see, and dispatch"
        rows.append(Row("", False, what, max(0, left - _seconds_of(rows)), 0, 0))
    scratch = memory.temp_size_in_bytes + kernels.scratch_bytes
    return Profile(by_line([*ours, *rows]), seconds, calls, scratch, rates.copy_rate())


def _row(total: xla_trace.Total, calls: int) -> Row:
    op = total.op
    work = (0, 0) if op.kind in ("while", "callback") else (op.traffic, op.flops)
    row = Row(op.place, False, op.kind, total.seconds, *(total.runs * count for count in work))
    return row.scaled(1 / calls)


def _seconds_of(rows: Iterable[Row]) -> float:
    return sum(row.seconds for row in rows)


def _within(seconds: float, rows: list[Row]) -> list[Row]:
    """The rows, with their times shrunk alike if they add up to more than `seconds`."""
    if (total := _seconds_of(rows)) <= seconds:
        return rows
    return [dataclasses.replace(row, seconds=row.seconds * seconds / total) for row in rows]
