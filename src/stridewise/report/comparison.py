"""Our code beside XLA's: both times, and how far the results differ."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from stridewise import frontend
from stridewise.errors import VerificationError
from stridewise.report.calls import call_of, on_device
from stridewise.xla.executables import Runnable, random_arguments
from stridewise.xla.jit import marked_jit, unmarked_jit
from stridewise.xla.lowering import suspended, unwatched

FEWEST_ROUNDS, MOST_ROUNDS = 3, 1000
SECONDS = 1.0  # of timing, once the fewest rounds are done
SHARED_ROUNDS = 10  # of timing, if there are several processes
TRIALS = 8  # sets of random inputs that a rewritten function is checked on


@dataclass(frozen=True)
class Comparison:
    """Times are the medians of calls made in turn, in seconds, compiling excluded."""

    seconds: float
    xla_seconds: float
    largest_difference: float

    @property
    def speedup(self) -> float:
        return self.xla_seconds / self.seconds

    def __str__(self) -> str:
        return (
            f"stridewise          {1e3 * self.seconds:10.3f} ms\n"
            f"jax.jit             {1e3 * self.xla_seconds:10.3f} ms\n"
            f"speed-up            {self.speedup:10.2f}\n"
            f"largest difference  {self.largest_difference:10.3g}"
        )


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Run `fn` under `sw.jit` and `jax.jit`. Print the result, or read its fields.

    A jitted function keeps its static arguments, and one from `sw.jit` its options too.
    """
    call = call_of(fn, args, kwargs)
    function, static, (args, kwargs) = (
        call.function,
        call.static,
        on_device((call.args, call.kwargs)),
    )
    sides = marked_jit(function, call.options, **static), unmarked_jit(function, **static)
    with suspended():  # so that `sw.install` leaves XLA's side alone
        sides[1](*args, **kwargs)
    with unwatched():
        return race(*(functools.partial(side, *args, **kwargs) for side in sides))


def race(ours: Callable[[], Any], xla: Callable[[], Any]) -> Comparison:
    difference = largest_difference(ours(), xla())
    numbers = itertools.islice(timing_rounds(SECONDS, FEWEST_ROUNDS), MOST_ROUNDS)
    rounds = [(_timed(ours), _timed(xla)) for _ in numbers]
    our_times, xla_times = zip(*rounds, strict=True)
    return Comparison(statistics.median(our_times), statistics.median(xla_times), difference)


def timing_rounds(seconds: float, fewest: int) -> Iterator[int]:
    """Count from 1 for so long. Several processes must make equally many calls, or one would wait
    for ever in a collective, so they go by no clock.
    """
    if jax.process_count() > 1:
        seconds, fewest = 0, SHARED_ROUNDS
    deadline = time.perf_counter() + seconds
    return itertools.takewhile(
        lambda number: number <= fewest or time.perf_counter() < deadline, itertools.count(1)
    )


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def largest_difference(got: Any, want: Any) -> float:
    """The largest difference between two pytrees. A NaN against a number is infinite."""
    largest = 0.0
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = map(_numbers, pair)
        with np.errstate(all="ignore"):
            differing = (a != b) & ((a == a) | (b == b))
            wide = object if a.dtype.kind in "iu" else np.complex128
            gaps = np.abs(a[differing].astype(wide) - b[differing].astype(wide)).astype(float)
        largest = max(largest, np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))
    return float(largest)


def _numbers(array: Any) -> Any:
    """An array's elements, or this process's share of them if it cannot see all."""
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    return np.array([shard.data for shard in array.addressable_shards])


def verify_rewrite(before: str | bytes, after: str, file: str) -> None:
    """Run each public function of both files on XLA, and raise if they disagree."""
    for pair in zip(_modules(before, file), _modules(after, file), strict=True):
        _verify_module(*pair, file)


def _modules(source: str | bytes, file: str) -> list[str]:
    parts = frontend.parse_modules(source, file)
    return [str(x) for part in parts for x in frontend.modules_in(part) if frontend.functions(x)]


def _verify_module(before: str, after: str, file: str) -> None:
    for name, function in frontend.functions(frontend.parse_module(before, file)).items():
        if frontend.is_public(function):
            old, new = (Runnable(source, file, name, ours=False) for source in (before, after))
            for seed in range(TRIALS):
                arguments = random_arguments(old.parameters, seed)
                _check(old(*arguments), new(*arguments), old.title)


def _check(wanted: Sequence[Any], results: Sequence[Any], title: str) -> None:
    """Compare results. Floats get some slack, as XLA may order and fuse the two differently."""
    for k, (want, got) in enumerate(zip(wanted, results, strict=True)):
        slack = 0.0
        if jax.numpy.issubdtype(want.dtype, np.inexact):
            sizes = np.abs(want.astype(np.complex128))
            epsilon = float(jax.numpy.finfo(want.dtype).eps)
            slack = 16 * epsilon * sizes[np.isfinite(sizes)].max(initial=0)
        if (difference := largest_difference(got, want)) > slack:
            raise VerificationError(f"{title}: the rewrite changes result {k} by {difference:.3g}")
