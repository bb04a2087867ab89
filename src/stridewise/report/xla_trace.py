"""The time of each of XLA's ops, from the events that JAX's profiler records."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from stridewise.errors import Error
from stridewise.report.hlo import Instruction


class Mark(NamedTuple):
    nanoseconds: float
    is_start: bool
    name: str


@dataclass
class Trace:
    """What the profiler recorded. It is filled in when the recording ends."""

    calls: int = 1
    data: Any = None
    is_cut: bool = False  # whether the recording ended before the calls did

    def marks(self, names: Collection[str]) -> list[Mark]:
        """When the ops with these names start and end, in order.

        An op that works on other threads returns at once, and a second event marks its real end.
        """
        starts, returns, ends = list[Mark](), list[Mark](), list[Mark]()
        for event in (x for plane in self.data.planes for line in plane.lines for x in line.events):
            if event.name in names:
                starts.append(Mark(event.start_ns, True, event.name))
                returns.append(Mark(event.end_ns, False, event.name))
            elif (name := event.name.removeprefix("end: ")) in names:
                ends.append(Mark(event.start_ns, False, name))
        ended = {mark.name for mark in ends}
        return sorted([*starts, *ends, *(mark for mark in returns if mark.name not in ended)])


class Total(NamedTuple):
    op: Instruction
    runs: int
    seconds: float  # Ops that run side by side share the time.
    duration: float  # the seconds for which it ran, alone or not


@contextlib.contextmanager
def tracing(longest: float = threading.TIMEOUT_MAX) -> Iterator[Trace]:
    """Record until the end of the block, but for no more than `longest` seconds."""
    trace, has_ended, options = Trace(), threading.Event(), jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False

    def stop() -> None:
        trace.is_cut = not has_ended.wait(longest)
        jax.profiler.stop_trace()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as other_thread:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise Error(f"profile needs JAX's profiler, which cannot start: {error}") from None
        try:
            stopping = other_thread.submit(stop)
        except RuntimeError as error:  # Python starts no thread once the main one has ended.
            jax.profiler.stop_trace()
            raise Error(f"profile needs another thread, which cannot start: {error}") from None
        try:
            yield trace
        finally:
            has_ended.set()
            stopping.result()
            (path,) = Path(folder).rglob("*.xplane.pb")
            trace.data = jax.profiler.ProfileData.from_file(str(path))


def totals(marks: list[Mark], instructions: Mapping[str, Instruction]) -> Iterator[Total]:
    """A total for each op that ran.

    A loop or a branch is left out if the ops within it have marks. The mark of an end may come
    late, after the next ops have run. So an op also ends when one starts that has to wait for it.
    """
    runs = Counter(mark.name for mark in marks if mark.is_start)
    ran = [instructions[name] for name in runs]
    leaves = {op.name: op for op in ran if not any(inner.name in runs for inner in op.inner())}
    awaited = {name: _producers(op, runs) for name, op in leaves.items()}
    spent: dict[str, float] = defaultdict(float)
    lasted: dict[str, float] = defaultdict(float)
    active, unended, before = set[str](), Counter[str](), 0.0
    for now, is_start, name in (mark for mark in marks if mark.name in leaves):
        for each in active:
            spent[each] += (now - before) / len(active)
            lasted[each] += now - before
        before = now
        unended[name] += 1 if is_start else -1
        if is_start:
            beside = (x for x in active if leaves[x].computation == leaves[name].computation)
            active = {name, *beside} - awaited[name]
        elif not unended[name]:
            active.discard(name)
    return (Total(op, runs[x], 1e-9 * spent[x], 1e-9 * lasted[x]) for x, op in leaves.items())


def _producers(op: Instruction, ran: Collection[str]) -> set[str]:
    """The ops whose results it reads, directly or through tuples and other ops that do not run."""
    found = [*op.operands]
    seen = set(found)
    for each in found:
        if each.name not in ran:
            found += (fresh := [operand for operand in each.operands if operand not in seen])
            seen.update(fresh)
    return {each.name for each in found}
