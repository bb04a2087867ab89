"""Places in a task where a call would cost next to nothing, so that its code may be cut there.

LLVM compiles one function on one thread, in a time that grows faster than its size. So the back end
makes a function of each such place that has much code; see `backend/outlining.py`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from stridewise.ir import Builder, OpKind
from stridewise.target import Target

# Runs its region, which takes no arguments and yields nothing. With `least` ops or more, once
# its functions have been expanded, the region becomes a function.
outlined = OpKind("outlined", lambda regions, **_: [], lambda regions, **_: regions[0]())


@contextlib.contextmanager
def outlining(b: Builder, target: Target, is_wanted: bool, **marks: bool) -> Iterator[None]:
    if not is_wanted:
        yield
        return
    with b.region() as body:
        yield
    b.emit(outlined, regions=[body], least=target.least_outlined, **marks)
