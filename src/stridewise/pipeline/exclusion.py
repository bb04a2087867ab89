"""The lock around compiling: neither our interned expressions nor LLVM are thread-safe."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

from stridewise.index import forget_unused

_lock = threading.RLock()
_depth = 0  # how often the thread that holds the lock has taken it
# A fork waits for the lock. Otherwise the child could inherit it held, with no thread to free it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Held while anything compiles.

    The garbage collector is off meanwhile: it would walk all of JAX's objects again and again, and
    what a compilation makes is alive until it ends.
    """
    global _depth
    with _lock:
        collecting = gc.isenabled()
        try:
            _depth += 1
            gc.disable()
            yield
        finally:
            _depth -= 1
            try:
                if not _depth:
                    forget_unused(collect=collecting)
            finally:
                if collecting:
                    gc.enable()
