"""Machine code in this process: the runtime's own, and the kernels that have been loaded."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import marshal
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.errors import UnsupportedError
from stridewise.runtime import cache, crew, machine, parts, probe, sources, system
from stridewise.runtime.sources import words
from stridewise.runtime.system.interface import System

IDLE_SECONDS = 5.0  # memory that was not used for a whole period this long goes back to the system

_FILES = "ffi.ll", "arenas.ll", "team.ll", "wavefront.ll", "handler.ll", "launch.ll"
_FOR_KERNELS = "nanoseconds", *system.HOST.supplied
_EXPORTS = (
    *("execute", "forget", "instantiate", "registry", "retire", "state_type"),
    *("launch", "launch_within", "main_thread", "release_idle"),
    *_FOR_KERNELS,
    *system.HOST.exports,
)


def source_for(chosen: System, *, is_arm: bool = False) -> str:
    """The text of the whole runtime on some system and kind of processor."""
    processor = "arm.ll" if is_arm else "x86.ll"
    return sources.read(*_FILES, processor, *(f"system/{name}" for name in chosen.sources))


_SOURCE = source_for(system.HOST, is_arm=machine.host().is_arm)
CONSTANTS, STRUCTURES = sources.constants(_SOURCE), sources.structures(_SOURCE)


@dataclass(frozen=True, eq=False)
class Code:
    """A kernel. It is unloaded when the last reference to this goes."""

    descriptor: int  # an address
    owner: object  # of the memory that it points to

    @property
    def scratch_bytes(self) -> int:
        sizes = STRUCTURES["Descriptor"].from_address(self.descriptor)
        return int(sizes.arena_bytes + sizes.scratch_bytes * sizes.threads)

    @property
    def timers(self) -> Any:
        """A profiled kernel's timers, as pairs of words: nanoseconds, and intervals counted."""
        return words(STRUCTURES["Descriptor"].from_address(self.descriptor).timers)


kernels: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()  # by key


def obstacle() -> str:
    """Why our machine code cannot run on this system, if so."""
    return probe.obstacle()


@functools.cache
def _runtime() -> crew.Part:
    return crew.Part(sources.expand(_SOURCE))


def prepare() -> None:
    """Have LLVM compile the runtime, if that is still needed, while the first kernel is planned."""
    if not _handler.cache_info().currsize:
        parts.start([_runtime()])


@functools.cache
def _handler() -> machine.Library:
    with crew.at_work() as threads:
        (image,) = threads.images([_runtime()])
    library = machine.Library(image, *_EXPORTS)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # it is called while Python shuts down

    def set_up_threads() -> None:
        words(library.addresses["main_thread"])[0] = threading.main_thread().ident
        _start_releasing(library.addresses["release_idle"])

    set_up_threads()
    system.HOST.after_fork(set_up_threads)  # a child has only the thread that forked
    return library


def _start_releasing(release_idle: int) -> None:
    def run() -> None:
        while True:
            time.sleep(IDLE_SECONDS)
            ctypes.CFUNCTYPE(None)(release_idle)()

    with contextlib.suppress(RuntimeError):  # Python starts no thread once the main one has ended
        threading.Thread(target=run, name="stridewise memory", daemon=True).start()


def require_support() -> None:
    if reason := obstacle():
        raise UnsupportedError(reason)


def handler() -> dict[str, int]:
    """The addresses of what the `.ll` files here export. No code of ours runs without them."""
    require_support()
    return _handler().addresses


def link(images: bytes | Sequence[bytes], *exports: str) -> machine.Library:
    """Link code that may call the runtime's clock, and all of the C library on any system."""
    imports = {name: handler()[name] for name in _FOR_KERNELS}
    return machine.Library(images, *exports, imports=imports)


def load_kernel(key: str, make_llvm: Callable[[], str]) -> Code:
    """Load a kernel into this process. It is compiled only if the cache lacks it."""
    require_support()
    if not (code := kernels.get(key)):
        images = cache.cached(key, lambda: marshal.dumps(parts.objects(make_llvm())))
        library = link(marshal.loads(images), "descriptor")
        code = kernels[key] = Code(library.addresses["descriptor"], library)
    return code
