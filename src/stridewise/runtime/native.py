"""Machine code in this process: the runtime's own, and the kernels that have been loaded."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.resources
import marshal
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stridewise.errors import UnsupportedError
from stridewise.runtime import cache, machine, parts

IDLE_SECONDS = 5.0  # memory that was not used for a whole period this long goes back to the system

_SOURCE = "".join(
    importlib.resources.files(__package__).joinpath(name).read_text()
    for name in ("memory.ll", "team.ll", "handler.ll", "launch.ll")
)
_SYMBOLS = (
    *("mremap_number", "recycling_free", "release_idle", "spares"),
    *("execute", "forget", "instantiate", "registry", "retire", "state_type"),
    *("launch", "launch_within", "main_thread", "monotonic_clock", "scheduler", "set_cores"),
)


@dataclass(frozen=True, eq=False)
class Code:
    """A kernel. It is unloaded when the last reference to this goes."""

    descriptor: int  # an address
    owner: object  # of the memory that it points to

    @property
    def scratch_bytes(self) -> int:
        arena, each_thread, threads = words(self.descriptor)[1:4]
        return int(arena + each_thread * threads)

    @property
    def timers(self) -> Any:
        """A profiled kernel's timers, as pairs of words: nanoseconds, and intervals counted."""
        return words(words(self.descriptor)[5])


kernels: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()  # by key


def words(address: int) -> Any:
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))


def obstacle() -> str:
    """Why our machine code cannot run on this system, if so."""
    is_unix = sys.platform != "win32" and hasattr(os, "register_at_fork")
    return "" if is_unix else "Stridewise's machine code does not run on Windows, except under WSL"


@functools.cache
def _handler() -> machine.Library:
    image = cache.cached_object(cache.key_of("handler"), lambda: _SOURCE)
    library = machine.Library(image, *_SYMBOLS)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # it is called while Python shuts down
    if hasattr(libc := ctypes.CDLL(None), "sched_getcpu"):
        calls = libc.sched_getcpu, libc.sched_getaffinity, libc.sched_setaffinity
        for slot, call in enumerate(calls):
            words(library.addresses["scheduler"])[slot] = ctypes.cast(call, ctypes.c_void_p).value
        if setter := getattr(libc, "pthread_attr_setaffinity_np", None):
            words(library.addresses["set_cores"])[0] = ctypes.cast(setter, ctypes.c_void_p).value
    words(library.addresses["monotonic_clock"])[0] = time.CLOCK_MONOTONIC

    def set_up_threads() -> None:
        words(library.addresses["main_thread"])[0] = threading.main_thread().ident
        _start_releasing(library.addresses["release_idle"])

    set_up_threads()
    os.register_at_fork(after_in_child=set_up_threads)  # a child has only the thread that forked
    return library


def _start_releasing(release_idle: int) -> None:
    def run() -> None:
        while True:
            time.sleep(IDLE_SECONDS)
            ctypes.CFUNCTYPE(None)(release_idle)()

    with contextlib.suppress(RuntimeError):  # Python starts no thread once the main one has ended
        threading.Thread(target=run, name="stridewise memory", daemon=True).start()


def handler() -> dict[str, int]:
    """The addresses of what the `.ll` files here export."""
    return _handler().addresses


def load_kernel(key: str, make_llvm: Callable[[], str]) -> Code:
    """Load a kernel into this process. It is compiled only if the cache lacks it."""
    if reason := obstacle():
        raise UnsupportedError(reason)
    if not (code := kernels.get(key)):
        images = cache.cached(key, lambda: marshal.dumps(parts.objects(make_llvm())))
        library = machine.Library(marshal.loads(images), "descriptor")
        code = kernels[key] = Code(library.addresses["descriptor"], library)
    return code
