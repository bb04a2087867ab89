"""Memory for large results, which comes back when nothing refers to it any more.

Faulting in fresh pages, and unmapping them afterwards, costs more than most kernels do. So the
memory of dropped results waits a few seconds for the next call. The pool never keeps more than one
call has taken, and gives all back before it asks the system for more.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import threading
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

KEPT_FOR = 10.0  # seconds
HUGE_PAGE = 2 << 20
STAGGER = 17 * 64  # bytes between the starts of blocks, so that their rows fall in different sets


class _Block(NamedTuple):
    memory: mmap.mmap
    start: int
    size: int


class Pool:
    """Memory comes back in a finalizer, at any point of any thread, so nothing here has a lock."""

    def __init__(self) -> None:
        self._free: dict[_Block, float] = {}  # and since when, oldest first
        self._most = 0  # bytes
        self._numbers = itertools.count(1)
        self._sweepers: dict[int, threading.Thread] = {}  # by process, as a fork has no threads

    @property
    def kept(self) -> int:
        return sum(block.size for block in list(self._free))

    def take(self, sizes: list[int]) -> list[Any]:
        """An array of bytes for each size. Raises `OSError` if the system has no more."""
        self._most = max(sum(sizes), self._most if self._free else 0)
        found = [self._reuse(size) for size in sizes]
        if None in found:
            self._free.clear()
        arrays = []
        for size, block in zip(sizes, found, strict=True):
            memory, start, _ = block = block or self._map(size)
            arrays.append(np.frombuffer(memory, np.uint8, size, start))
            weakref.finalize(arrays[-1], self._give_back, block).atexit = False
        return arrays

    def _reuse(self, size: int) -> _Block | None:
        fitting = (block for block in reversed(list(self._free)) if block.size == size)
        return next((block for block in fitting if self._free.pop(block, None)), None)

    def _map(self, size: int) -> _Block:
        memory = mmap.mmap(-1, size + 3 * HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
        if os.getpid() not in self._sweepers:
            sweeper = threading.Thread(target=self._sweep, name="stridewise pool", daemon=True)
            if self._sweepers.setdefault(os.getpid(), sweeper) is sweeper:
                sweeper.start()
        return _Block(memory, start + next(self._numbers) % 64 * STAGGER, size)

    def _give_back(self, block: _Block) -> None:
        self._free[block] = time.monotonic()
        for oldest in list(self._free):
            if self.kept > self._most:
                self._free.pop(oldest, None)

    def release_older_than(self, seconds: float) -> None:
        for block, since in list(self._free.items()):
            if time.monotonic() - since >= seconds:
                self._free.pop(block, None)

    def _sweep(self) -> None:
        while True:
            time.sleep(KEPT_FOR / 4)
            self.release_older_than(KEPT_FOR)
