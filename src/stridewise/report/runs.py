"""`stridewise python --explain` and `--profile`: a report on the functions that took a run's time.

1. Each function that is compiled during the run gets a record. It is explained then, from the very
   plans that become its code, and its kernels get timers if it is to be profiled.
2. Each call waits for its result, so that it can be timed. Nothing is ever run again.
3. JAX's profiler times XLA's ops in the first call of a function, the tenth, the hundredth...
4. At the end, the report lists the functions by their time, and describes the costliest.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from stridewise import frontend
from stridewise.errors import Error
from stridewise.pipeline.options import Options
from stridewise.pipeline.regions import in_time
from stridewise.report import places, profiling, rates, xla_trace
from stridewise.report.explanation import Survey
from stridewise.report.overview import Explanation
from stridewise.report.timers import TimedKernels, sampling
from stridewise.xla import internals, lowering
from stridewise.xla.division import Division
from stridewise.xla.splice import Observer

MOST_LISTED, MOST_DESCRIBED = 10, 3  # functions
LEAST_SHARE = 0.1  # of all the functions' time, for any but the costliest to be described
LONGEST_TRACE = 2.0  # seconds of a call. JAX's profiler keeps every event in memory.


class _Function:
    """One compiled program, and its calls."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.explanation, self.fault = Explanation(), ""
        self.kernels: TimedKernels | None = None
        self.calls, self.seconds, self.has_returned = 0, 0.0, False
        self.trace: xla_trace.Trace | None = None
        self.compiled: tuple[str, Any] | None = None  # XLA's text, and its analysis of memory

    def explain(self, place: str, division: Division) -> None:
        try:
            Survey(division, self.options, self.explanation).run(place)
        except Exception as fault:  # A report must not end the user's run.
            self.fault = f"It cannot be explained, because of a fault in Stridewise ({fault!r})."

    def call(self, run: Callable[[], Any]) -> Any:
        def timed() -> Any:
            start = time.perf_counter()
            try:
                result, self.has_returned = jax.block_until_ready(run()), True
                return result
            finally:  # A Ctrl-C may end the only call of a long simulation.
                self.calls += 1
                self.seconds += time.perf_counter() - start

        if not (self.kernels and math.log10(self.calls + 1).is_integer()):
            return timed()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(Error):  # The program may be using the profiler itself.
                self.trace = stack.enter_context(xla_trace.tracing(LONGEST_TRACE))
            return timed()

    def profile(self) -> str:
        if not (self.kernels and self.compiled):
            return f"It has no profile: {profiling.ONLY_CPUS}."
        if not self.has_returned:
            return "It has no profile, as no call of it has returned."
        seconds = self.seconds / self.calls
        measured = self.kernels, self.calls, seconds, self.trace
        return str(profiling.assemble(*measured, *self.compiled))


class Watch:
    """Watches all that this process compiles and runs, from `start` until `report`."""

    def __init__(self, *, explain: bool, profile: bool, since: float) -> None:
        self._explain, self._profile, self._since = explain, profile, since
        self._lowered: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()
        self._functions: dict[_Function, None] = {}
        self._running: list[_Function] = []
        self._ending = contextlib.ExitStack()

    def start(self) -> None:
        internals.wrap_calls(self._wrapper_for)
        lowering.watcher = self._compiling
        if self._profile:
            rates.copy_rate()  # This takes threads, and Python starts none once the program ends.
            self._ending.enter_context(sampling(self._sample))

    @contextlib.contextmanager
    def _compiling(
        self, module: Any, function: Any, name: str, options: Options
    ) -> Iterator[Observer | None]:
        record = self._lowered.setdefault(module, _Function(name, options))
        if self._profile and not options.is_gpu:
            record.kernels = record.kernels or TimedKernels()
        place = frontend.Origin(function, (), name).place
        with record.kernels.in_force() if record.kernels else contextlib.nullcontext():
            yield functools.partial(record.explain, place) if self._explain else None

    def _wrapper_for(self, module: Any, executable: Any) -> Callable[..., Any] | None:
        """JAX may make several executables of one module, as for two devices."""
        if not (function := self._lowered.get(module)):
            return None
        if function.kernels and not function.compiled:
            function.compiled = executable.as_text(), executable.memory_analysis()
        self._functions[function] = None

        def call(plain: Callable[..., Any], *args: Any) -> Any:
            # Earlier work must not count as this function's. An unused argument may be deleted.
            jax.block_until_ready(
                [x for x in args if isinstance(x, jax.Array) and not x.is_deleted()]
            )
            self._running.append(function)
            try:
                return function.call(lambda: plain(*args))
            finally:
                self._running.remove(function)

        return call

    def _sample(self) -> None:
        for function in {*self._running}:
            if function.kernels:
                function.kernels.sample()

    def report(self) -> str:
        self._ending.close()
        elapsed = time.perf_counter() - self._since
        called = sorted((x for x in self._functions if x.calls), key=lambda x: -x.seconds)
        if not called:
            return "stridewise: the program ran no jitted function that Stridewise compiles."
        total = sum(function.seconds for function in called)
        lines = [
            f"stridewise: the run took {in_time(elapsed)}, and "
            f"{places.counted(len(called), 'jitted function')} ran for {in_time(total)} of that.",
            "The rest is Python, imports, compiling, and array operations outside any jit.",
            "",
            f"{'time':>9}  share  {'calls':>9}  function",
        ]
        for x in called[:MOST_LISTED]:
            lines.append(
                f"{in_time(x.seconds):>9}  {x.seconds / total:5.0%}  {x.calls:9,}  {x.name}"
            )
        if others := called[MOST_LISTED:]:
            lines.append(f"and {places.counted(len(others), 'other')}")
        for x in called[:MOST_DESCRIBED]:
            if x is called[0] or x.seconds >= LEAST_SHARE * total:
                lines += ["", f"=== {x.name}, {x.seconds / total:.0%} of the functions' time ==="]
                lines += ["", x.fault or x.explanation._overview()] if self._explain else []
                lines += ["", x.profile()] if self._profile else []
        return "\n".join(lines)
