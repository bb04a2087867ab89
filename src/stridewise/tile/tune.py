"""Choosing a kernel's configuration by timing each."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from stridewise.runtime.driver import Queue
from stridewise.tile import devices, kernels

__all__ = ["Measurement", "TuningResult", "exhaustive_search"]

T = TypeVar("T")

_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 100
_ENOUGH_MICROSECONDS = 20_000


@dataclass(frozen=True, kw_only=True)
class Measurement(Generic[T]):
    """The time of one configuration's launches. The margin is that of 95% confidence."""

    config: T
    mean_us: float
    num_samples: int
    error_margin_us: float


@dataclass(frozen=True, kw_only=True)
class TuningResult(Generic[T]):
    """Each of the `failures` is a configuration, the class of its error and the message."""

    best: Measurement[T]
    successes: Sequence[Measurement[T]]
    failures: Sequence[tuple[T, type[BaseException], str]]

    def summary(self, *, top_k: int = 10, bottom_k: int = 2) -> str:
        """The fastest and the slowest configurations, and the first of those that failed."""
        ranked = sorted(self.successes, key=lambda x: x.mean_us)
        shown = ranked[:top_k] + ranked[max(top_k, len(ranked) - bottom_k) :]
        lines = [f"{len(ranked)} succeeded, {len(self.failures)} failed"]
        lines += (f"  {x.config}: {x.mean_us:.1f} +- {x.error_margin_us:.1f} us" for x in shown)
        for config, kind, message in self.failures[:top_k]:
            lines.append(f"  {config}: {kind.__name__}: {message}".splitlines()[0])
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.summary()


def _microseconds(stream: Any, grid: Any, kernel: kernels.kernel, args: Sequence[Any]) -> float:
    device, byte = devices.device_of(kernel.specialize(args)[1]), np.zeros(1, np.uint8)

    def when_idle() -> float:
        if device is not None:
            with Queue.open(device, devices.stream_handle(stream)) as queue:
                queue.download(queue.upload(byte), byte)  # which waits for the stream
        return time.perf_counter()

    start = when_idle()
    kernels.launch(stream, grid, kernel, args)
    return 1e6 * (when_idle() - start)


def _measure(
    config: T, stream: Any, grid: Any, kernel: kernels.kernel, args_fn: Callable[[T], Sequence[Any]]
) -> Measurement[T]:
    _microseconds(stream, grid, kernel, args_fn(config))  # the first launch compiles
    times: list[float] = []
    while len(times) < (_MOST_SAMPLES if sum(times) < _ENOUGH_MICROSECONDS else _FEWEST_SAMPLES):
        times.append(_microseconds(stream, grid, kernel, args_fn(config)))
    return Measurement(
        config=config,
        mean_us=statistics.fmean(times),
        num_samples=len(times),
        error_margin_us=1.96 * statistics.stdev(times) / math.sqrt(len(times)),
    )


def exhaustive_search(
    search_space: Sequence[T],
    stream: Any,
    grid_fn: Callable[[T], tuple[int, ...]],
    kernel: kernels.kernel | Callable[[T], kernels.kernel],
    args_fn: Callable[[T], Sequence[Any]],
    hints_fn: Callable[[T], dict[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
) -> TuningResult[T]:
    """Launch every configuration several times, each time with fresh arguments from `args_fn`.

    `single_run_timeout_sec` and `flush_l2` have no effect.
    """
    if len(search_space) == 0:
        raise ValueError("There is nothing to tune: the search space is empty")
    successes: list[Measurement[T]] = []
    failures: list[tuple[T, type[BaseException], str]] = []
    for config in search_space:
        chosen = kernel if isinstance(kernel, kernels.kernel) else kernel(config)
        chosen = kernels.require_kernel(chosen).replace_hints(
            **hints_fn(config) if hints_fn else {}
        )
        grid = grid_fn(config)
        try:
            successes.append(_measure(config, stream, grid, chosen, args_fn))
        except Exception as error:
            failures.append((config, type(error), str(error)))
    if not successes:
        config, kind, message = failures[0]
        raise ValueError(f"No valid config. The first, {config}, raised {kind.__name__}: {message}")
    best = min(successes, key=lambda x: x.mean_us)
    result = TuningResult(best=best, successes=tuple(successes), failures=tuple(failures))
    if not quiet:
        print(result)
    return result
