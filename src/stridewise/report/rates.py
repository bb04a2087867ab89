"""What this machine can do, measured once in a process."""

from __future__ import annotations

import functools
import timeit
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from stridewise.runtime import machine

COPIED = 128 << 20  # bytes, which with their copy exceed most caches
SIDE = 1024  # of the matrices
TRIES = 4


@functools.cache
def copy_rate() -> float:
    """Bytes read and written in a second, by all cores."""
    cores = machine.cores()
    sources, copies = (np.array_split(np.ones(COPIED, np.uint8), cores) for _ in range(2))
    with ThreadPoolExecutor(cores) as pool:
        times = timeit.repeat(
            lambda: [*pool.map(np.copyto, copies, sources)], number=1, repeat=TRIES
        )
    return 2 * COPIED / min(times)


@functools.cache
def product_rate() -> float:
    """Flops in a second of XLA's matrix product in float32, which is close to the cores' limit."""
    x = jax.device_put(np.ones((SIDE, SIDE), np.float32), jax.local_devices(backend="cpu")[0])
    times = timeit.repeat(lambda: (x @ x).block_until_ready(), number=1, repeat=1 + TRIES)
    return 2 * SIDE**3 / min(times)
