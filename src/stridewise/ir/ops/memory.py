"""The ops that exist once loops are made. A vector is a 1-D tile, and offsets count elements.

The meanings refuse any access outside a buffer, so interpreting a nest checks its addresses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.errors import Error, VerificationError
from stridewise.index import Shape
from stridewise.ir.core import KINDS, Block, OpKind, require
from stridewise.ir.ops.kernels import ATOMICS, all_memory
from stridewise.ir.types import I64, INDEX, PREDICATE, U8, Buffer, DType, NDArray, TileType, Type

CACHE_LINE = 64
STREAM_ALIGNMENT = 16  # bytes
UNWRITTEN = 0xFF  # what the interpreter fills fresh memory with: NaN, or -1


def _checked(buffer: NDArray, offsets: Any) -> Any:
    offsets = np.asarray(offsets)
    if offsets.size and not 0 <= offsets.min() <= offsets.max() < buffer.size:
        raise VerificationError(f"access at {offsets} in a buffer of {buffer.size} elements")
    return offsets


def _run(offset: Any, shape: Shape) -> Any:
    return offset + np.arange(shape[0]) if shape else offset


def _infer_load(buffer: Buffer, offset: Type, *mask: TileType, shape: Shape) -> TileType:
    require(isinstance(buffer, Buffer) and offset == INDEX, "a load takes a buffer and an i64")
    return TileType(shape, buffer.dtype)


def _load(buffer: NDArray, offset: Any, *mask: Any, shape: Shape) -> Any:
    return _load_each(buffer, _run(offset, shape), *mask)


def _load_each(buffer: NDArray, offsets: Any, mask: Any = None) -> Any:
    if mask is None:
        return buffer[_checked(buffer, offsets)]
    result = np.zeros(mask.shape, buffer.dtype)
    result[mask] = buffer[_checked(buffer, offsets[mask])]
    return result


def _exchange(buffer: NDArray, offset: Any, *operands: Any, op: str, order: str) -> Any:
    buffer = buffer.view(operands[0].dtype)
    old = buffer[_checked(buffer, offset)]
    buffer[offset] = ATOMICS[op](old, *operands)
    return old


def _infer_store(buffer: Buffer, offset: Type, value: TileType) -> list[Type]:
    require(buffer == Buffer(value.dtype) and offset == INDEX, "a store's types differ")
    return []


def _store(buffer: NDArray, offset: Any, value: NDArray) -> list[Any]:
    buffer[_checked(buffer, _run(offset, value.shape))] = value
    return []


def _copy(to: NDArray, at: Any, source: NDArray, start: Any, count: Any, *_: Any) -> list[Any]:
    return _store(to, at, _load(source, start, shape=(int(count),)))


def _carve(memory: NDArray, offset: int, dtype: DType, size: int) -> NDArray:
    _checked(memory, np.array([offset, offset + size * dtype.itemsize - 1]))
    return memory[offset : offset + size * dtype.itemsize].view(dtype)


def fresh(size: int, dtype: DType = U8) -> NDArray:
    return np.full(size * dtype.itemsize, UNWRITTEN, U8).view(dtype)


def _infer_parallel(
    *shared: TileType,
    count: int,
    grain: int,
    scratch: int,
    regions: Sequence[Block],
    subnormals: bool = False,
    is_light: bool = False,
    reach: int = 0,
) -> list[Type]:
    require(regions[0].signature == ([INDEX, Buffer(U8)], []), "a task takes a number and memory")
    return []


def _parallel(
    *shared: Any, count: int, grain: int, scratch: int, regions: Sequence[Any], **_: int
) -> list[Any]:
    """Groups of `grain` tasks may run in any order. Running them backwards exposes more bugs."""
    grain = grain if all(shared) else count
    for first in reversed(range(0, count, grain)):
        for task in range(first, min(first + grain, count)):
            regions[0](np.int64(task), fresh(scratch))
    return []


def _leave_task() -> list[Any]:
    raise Error("the launch was stopped")


def _shuffle(*parts: NDArray, lanes: Shape) -> NDArray:
    return np.concatenate([part.reshape(-1) for part in parts])[list(lanes)]


def _scale(x: NDArray, n: NDArray) -> NDArray:
    return np.where(np.isnan(n), n, np.ldexp(x, np.nan_to_num(n).astype(int)))


def _effect(name: str, meaning: Any) -> OpKind:
    return OpKind(name, lambda *_, **__: [], meaning, pure=False)


# Consecutive elements. Lanes that the optional mask turns off are not read, and give zero.
load = OpKind("load", _infer_load, _load, pure=False)
# One element for each of a vector of offsets, with the same optional mask.
load_each = OpKind(
    "load_each", lambda buffer, at, *mask: TileType(at.shape, buffer.dtype), _load_each, pure=False
)
# exchange(buffer, offset, *operands) is an atomic on one element's bits, and gives the old ones.
exchange = OpKind("exchange", lambda buffer, at, new, *_, op, order: new, _exchange, pure=False)
store = OpKind("store", _infer_store, _store, pure=False)
# A store that bypasses the cache, of a vector whose address is a multiple of `STREAM_ALIGNMENT`.
stream_vector = OpKind("stream_vector", _infer_store, _store, pure=False)
prefetch = _effect("prefetch", lambda buffer, offset, is_written=False: [])
# A prefetch that is not dropped when many come at once. It is a load, so it must be in bounds.
touch = _effect("touch", lambda buffer, offset: [])
# copy(to, at, source, start, count). The two runs are the same or do not overlap.
copy = _effect("copy", _copy)
# stream(to, at, source, start, count, first, last) is a copy that bypasses the cache, for one of a
# series of rows that follow each other in `to`. Unless the row is the last, its final partial cache
# line is saved in the line before `start`, and is written with the next row.
stream = _effect("stream", _copy)

carve = OpKind("carve", lambda memory, offset, dtype, size: Buffer(dtype), _carve)
# advance(buffer, offset) is the part of a buffer that starts at an offset.
advance = OpKind(
    "advance", lambda buffer, at: buffer, lambda buffer, at: buffer[_checked(buffer, at) :]
)
# All of a buffer of bytes, as elements of another type.
retype = OpKind(
    "retype", lambda memory, dtype: Buffer(dtype), lambda memory, dtype: memory.view(dtype)
)
# All memory as one buffer, which starts before any allocation and is aligned for every dtype.
process_memory = OpKind("process_memory", lambda: Buffer(U8), lambda: all_memory(I64).view(U8))
# How many bytes after the second buffer the first one starts.
distance = OpKind("distance", lambda a, b: INDEX, lambda a, b: a.ctypes.data - b.ctypes.data)
local = OpKind("local", lambda size, dtype: Buffer(dtype), fresh, pure=False)
table = OpKind(
    "table", lambda value: Buffer(value.type.dtype), lambda value: value.array.reshape(-1)
)
# Tasks 0..count-1, each with `scratch` bytes that no other running task has. With `subnormals`,
# their arithmetic keeps subnormal numbers, even on a thread that flushes them, as XLA's do. If
# it has an operand and that is false, one thread takes the tasks in order. With a `reach`, the
# tasks may run as late as the next `join_tasks`. Until then only this op may run again, and each
# grain of it waits for the earlier runs of the grains within that reach, counted round the ends.
parallel = OpKind("parallel", _infer_parallel, _parallel)
join_tasks = OpKind("join_tasks", list, list, pure=False)
# The address of a region's code. The region captures nothing and yields nothing.
subroutine = OpKind("subroutine", lambda regions, **_: Buffer(U8), lambda regions, **_: regions[0])
call = _effect("call", lambda subroutine, *arguments: subroutine(*arguments))
# Ends the running task at once, because its launch has been stopped.
leave_task = _effect("leave_task", _leave_task)
# Adds the time since the last `lap` to one of the kernel's timers. Only `sw.profile` emits these.
lap = OpKind("lap", lambda timer: [], lambda timer: [], pure=False)

# Lanes picked from the operands laid end to end.
shuffle = OpKind("shuffle", lambda *parts, lanes: TileType((len(lanes),), parts[0].dtype), _shuffle)
extract = OpKind("extract", lambda a, lane: TileType((), a.dtype), lambda a, lane: a[lane])
# permute(table, at) picks lanes from a vector twice as long as `at`, modulo that length.
permute = OpKind("permute", lambda a, at: TileType(at.shape, a.dtype), lambda a, at: a[at % len(a)])
# scale(x, n) is x * 2^n for a vector of 64 bytes, rounded once. Each n is a whole float, or NaN.
scale = OpKind("scale", lambda x, n: x, _scale)
any_lane = OpKind("any_lane", lambda mask: PREDICATE, np.any)
# An elementwise op, by the C library's function for it, one lane at a time.
library = OpKind("library", lambda a, *_, op: a, lambda *arrays, op: KINDS[op].meaning(*arrays))
