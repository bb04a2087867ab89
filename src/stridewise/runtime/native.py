"""Machine code in this process: `handler.ll`, and the kernels that have been loaded."""

from __future__ import annotations

import ctypes
import functools
import importlib.resources
from collections.abc import Callable
from typing import Any

from stridewise.runtime import cache, machine

_SYMBOLS = ("execute", "forget", "handshake", "join", "scheduler", "state_type")

descriptors: dict[str, int] = {}  # by the kernel's key


def words(address: int) -> Any:
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))


@functools.cache
def handler() -> dict[str, int]:
    """The addresses of what `handler.ll` exports."""
    source = importlib.resources.files(__package__).joinpath("handler.ll")
    image = cache.cached_object(cache.key_of("handler"), source.read_text)
    found = dict(zip(_SYMBOLS, machine.link(image, *_SYMBOLS), strict=True))
    if hasattr(libc := ctypes.CDLL(None), "sched_getcpu"):
        calls = libc.sched_getcpu, libc.sched_getaffinity, libc.sched_setaffinity
        for slot, call in enumerate(calls):
            words(found["scheduler"])[slot] = ctypes.cast(call, ctypes.c_void_p).value
    return found


def load_kernel(key: str, make_llvm: Callable[[], str]) -> int:
    """The address of a kernel's descriptor. It is compiled only if no process has before."""
    if key not in descriptors:
        (descriptors[key],) = machine.link(cache.cached_object(key, make_llvm), "descriptor")
    return descriptors[key]
