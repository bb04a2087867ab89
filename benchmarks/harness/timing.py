"""The one way in which calls are timed and results are checked.

Sides take turns, so that a machine's drift hits them alike. A turn is one long call or a burst of
short ones. A rest follows, so that no side pays for the threads or the clean-up of the one before.
"""

import statistics
import time

import jax
import numpy as np

ROUNDS = 5
PATIENCE = 10.0  # seconds, after which no further round begins
BURST = 0.04  # seconds of short calls in one turn
# Seconds of rest: as a rule, and after a library whose threads spin. XLA unmaps its temporaries
# once it has returned, so a long call also earns a rest of its own length, up to the latter.
REST, LIBRARY_REST = 0.02, 0.3


def timed(call):
    """The seconds of one call, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def turn(call, reset=lambda: None, rest=REST):
    """The median seconds of the calls in one turn."""
    times, end = [], time.perf_counter() + BURST
    while not times or time.perf_counter() < end:
        reset()
        times.append(timed(call)[0])
    time.sleep(max(rest, min(times[-1], LIBRARY_REST)))
    return statistics.median(times)


def take_turns(turns, rounds=ROUNDS):
    """For each of the functions, which makes one turn, the median of its seconds."""
    made, end = [], time.perf_counter() + PATIENCE
    while not made or (len(made) < rounds and time.perf_counter() < end):
        made.append([each() for each in turns])
    return [*map(statistics.median, zip(*made, strict=True))]


def check(work, got, want):
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = map(np.asarray, pair)
        norm_error = getattr(work, "norm_error", 0)  # Any file of programs may be given.
        if not (norm_error and np.linalg.norm(1.0 * a - b) < norm_error * np.linalg.norm(b)):
            scale = 1 if work.min_bytes else max(1, np.abs(b).max())
            np.testing.assert_allclose(a, b, work.rtol, work.atol * scale)
