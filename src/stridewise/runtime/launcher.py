"""Running a tile kernel from Python, on as many threads as its last launch showed to be worth it.

The helpers are threads of our own: XLA's pool can be reached only through a compiled program,
which would cost a launch more than its whole budget, and flushes subnormal numbers to zero.
"""

from __future__ import annotations

import ctypes
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stridewise.errors import Error
from stridewise.runtime import machine, native

SECONDS_A_HELPER = 100e-6  # of work, without which waking one does not pay

_ALONE, _LEADER, _HELPER = range(3)
_Launch = ctypes.c_int64 * 17


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, machine.cores() - 1), "stridewise")


os.register_at_fork(after_in_child=_pool.cache_clear)


class Launcher:
    def __init__(self, descriptor: int, threads: int) -> None:
        pointer = ctypes.c_void_p
        signature = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, pointer, ctypes.c_int)
        self._join = functools.partial(signature(native.handler()["join"]), descriptor)
        self._threads, self._seconds_a_block = threads, SECONDS_A_HELPER

    def __call__(self, words: Any, blocks: int) -> None:
        launch, start = _Launch(), time.perf_counter()
        team = min(self._threads, blocks, int(blocks * self._seconds_a_block / SECONDS_A_HELPER))
        if team > 1:
            helpers = [_pool().submit(self._join, words, launch, _HELPER) for _ in range(team - 1)]
            try:
                failed = self._join(words, launch, _LEADER)
            finally:
                for helper in helpers:
                    if not helper.cancel():
                        helper.result()
        else:
            team, failed = 1, self._join(words, launch, _ALONE)
        if failed:
            raise Error("a kernel's scratch cannot be allocated")
        self._seconds_a_block = team * (time.perf_counter() - start) / blocks
