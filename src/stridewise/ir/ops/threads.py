"""The ops of a GPU's threads, and of the host program that launches them.

Threads mean nothing one at a time, so their meanings are in `ir.emulator`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from stridewise.errors import UnsupportedError
from stridewise.index import Shape
from stridewise.ir.core import Block, OpKind, require
from stridewise.ir.types import I32, Buffer, Tile, Type

WARP = 32


@dataclass(frozen=True, eq=False)
class Kernel:
    """What each thread runs: a function of buffers, in 0-d tiles or short vectors."""

    function: Block
    grid: Shape
    block: Shape


def _together(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("only the emulator can run the threads of a GPU")


def _infer_exchange(value: Tile, **_: Any) -> Tile:
    require(value == Tile((), I32), "lanes exchange 32 bits at a time")
    return value


def _infer_launch(*arrays: Type, kernel: Kernel, written: int) -> list[Type]:
    require(len(kernel.function.arguments) == len(arrays), "a kernel takes a buffer an array")
    return list(arrays[len(arrays) - written :])


thread_id = OpKind("thread_id", lambda axis: Tile((), I32), _together)
barrier = OpKind("barrier", list, _together, pure=False)
shared = OpKind("shared", lambda size, dtype: Buffer(dtype), _together, pure=False)
# Both name all 32 lanes. The one gives the value in lane `own ^ distance`, the other that in
# lane 0, which must be the value in every lane: it only tells the assembler so.
butterfly = OpKind("butterfly", _infer_exchange, _together, pure=False)
warp_broadcast = OpKind("warp_broadcast", _infer_exchange, _together, pure=False)

# The results are the last `written` arrays, as the kernel leaves them.
launch = OpKind("launch", _infer_launch, _together, pure=False)
uninitialized = OpKind(
    "uninitialized", lambda shape, dtype: Tile(shape, dtype), _together, pure=False
)
