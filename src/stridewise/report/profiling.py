"""`sw.profile`: measured time by source line.

Our kernels are compiled again with a timer for each step. XLA's ops are timed by its own profiler.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from stridewise.errors import UnsupportedError
from stridewise.pipeline.options import Options
from stridewise.report import hlo, rates, xla_trace
from stridewise.report.comparison import timing_rounds
from stridewise.report.table import Profile, Row, by_line
from stridewise.report.timers import TimedKernels
from stridewise.runtime import bridge
from stridewise.xla.executables import Runnable, random_arguments
from stridewise.xla.jit import dynamic_arguments, recipe_of, traced_afresh
from stridewise.xla.platforms import is_on_gpu

SECONDS = 0.5  # of calls
MOST_TRACED = 10  # calls under XLA's profiler, which keeps every event in memory
_ONLY_CPUS = "profile measures programs on the CPU; on a GPU, use jax.profiler"


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Run `fn` several times as `sw.jit` would, and say where the time goes. Print the result.

    A function made by `sw.jit` keeps its static arguments and its options.
    """
    function, options, static = recipe_of(fn)
    leaves = dynamic_arguments(function, static, args, kwargs)
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        raise UnsupportedError("profile runs the function, so it needs arrays with values")
    leaves = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in leaves]
    if options.is_gpu or (jax.default_backend() != "cpu" and all(map(is_on_gpu, leaves))):
        raise UnsupportedError(_ONLY_CPUS)
    traced = traced_afresh(function, options, static, args, kwargs)
    with (kernels := TimedKernels()).in_force():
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
        raise UnsupportedError(_ONLY_CPUS)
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
    kernels.reset()
    start, calls = time.perf_counter(), 0
    for _ in timing_rounds(SECONDS, 1):
        jax.block_until_ready(call())
        calls += 1
    seconds = (time.perf_counter() - start) / calls
    rows = [*kernels.rows(calls)]
    rows += _xla_rows(call, min(calls, MOST_TRACED), text)
    scratch = memory.temp_size_in_bytes + kernels.scratch_bytes
    return Profile(by_line(rows), seconds, calls, scratch, rates.copy_rate())


def _xla_rows(call: Callable[[], Any], calls: int, text: str) -> Iterator[Row]:
    def run() -> None:
        for _ in range(calls):
            jax.block_until_ready(call())

    instructions = hlo.instructions(text)
    for op, runs, seconds in xla_trace.totals(xla_trace.record(run, instructions), instructions):
        if op.target != bridge.TARGET:
            work = (0, 0) if op.kind in ("while", "callback") else (op.traffic, op.flops)
            yield Row(op.place, False, op.kind, seconds / calls, *(runs / calls * x for x in work))
