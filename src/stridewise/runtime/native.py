"""Machine code in this process: `handler.ll`, and the kernels that have been loaded."""

from __future__ import annotations

import ctypes
import functools
import importlib.resources
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stridewise.runtime import cache, machine

_SYMBOLS = ("execute", "forget", "handshake", "join", "scheduler", "state_type")


@dataclass(frozen=True, eq=False)
class Code:
    """A kernel. It is unloaded when the last reference to this goes."""

    descriptor: int  # an address
    owner: object  # of the memory that it points to


kernels: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()  # by key


def words(address: int) -> Any:
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))


@functools.cache
def _handler() -> machine.Library:
    source = importlib.resources.files(__package__).joinpath("handler.ll")
    image = cache.cached_object(cache.key_of("handler"), source.read_text)
    library = machine.Library(image, *_SYMBOLS)
    if hasattr(libc := ctypes.CDLL(None), "sched_getcpu"):
        calls = libc.sched_getcpu, libc.sched_getaffinity, libc.sched_setaffinity
        for slot, call in enumerate(calls):
            words(library.addresses["scheduler"])[slot] = ctypes.cast(call, ctypes.c_void_p).value
    return library


def handler() -> dict[str, int]:
    """The addresses of what `handler.ll` exports."""
    return _handler().addresses


def load_kernel(key: str, make_llvm: Callable[[], str]) -> Code:
    """It is compiled only if no process has done so before."""
    if not (code := kernels.get(key)):
        library = machine.Library(cache.cached_object(key, make_llvm), "descriptor")
        code = kernels[key] = Code(library.addresses["descriptor"], library)
    return code
