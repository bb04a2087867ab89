"""A GPU kernel on NumPy. All threads run in step, and a value has an entry for each of them.

It is stricter than a GPU. It faults on an access out of bounds, on a shuffle or a barrier that
some thread does not reach, on a broadcast that changes a value, and on shared memory that passes
between two warps with no barrier, in whichever order those warps might run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.errors import VerificationError
from stridewise.ir import ops
from stridewise.ir.core import Block, Op, OpKind, Value, require
from stridewise.ir.interpreter import evaluate
from stridewise.ir.ops import WARP, Kernel
from stridewise.ir.ops.kernels import ATOMICS
from stridewise.ir.ops.memory import fresh
from stridewise.ir.types import NDArray

THREADS_AT_ONCE = 1 << 16

_NOBODY, _SEVERAL = -1, -2


def emulate(kernel: Kernel, buffers: Sequence[NDArray]) -> None:
    blocks, batch = math.prod(kernel.grid), max(1, THREADS_AT_ONCE // math.prod(kernel.block))
    for first in reversed(range(0, blocks, batch)):
        threads = _Threads(kernel, range(first, min(first + batch, blocks)))
        threads.run(kernel.function, buffers, threads.present)


class _Shared:
    """A copy for each block, and the warps that touched each element since the last barrier."""

    def __init__(self, blocks: int, size: int, dtype: Any) -> None:
        self.size, self.data = size, fresh(blocks * size, dtype)
        self.writer, self.reader = np.full((2, blocks * size), _NOBODY)

    def touch(self, places: NDArray, warps: NDArray, *, writes: bool) -> None:
        for earlier in (self.writer, self.reader) if writes else (self.writer,):
            alone = (earlier[places] == _NOBODY) | (earlier[places] == warps)
            require(alone.all(), "two warps share memory with no barrier between them")
        own = self.writer if writes else self.reader
        others = (own[places] != _NOBODY) & (own[places] != warps)
        own[places] = warps
        own[places[others | (own[places] != warps)]] = _SEVERAL


class _Threads:
    """A 0-d tile is an array of shape (threads, 1), or (1, 1) if it is known to be the same."""

    def __init__(self, kernel: Kernel, blocks: range) -> None:
        size = math.prod(kernel.block)
        self.kernel, self.blocks, self.width = kernel, blocks, size + -size % WARP
        self.block, self.thread = np.divmod(np.arange(len(blocks) * self.width), self.width)
        self.present = self.thread < size
        self.values: dict[Value, Any] = {}
        self.shared: list[_Shared] = []

    def run(self, block: Block, arguments: Sequence[Any], active: NDArray) -> list[Any]:
        values = self.values
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            operands = [values[operand] for operand in op.operands]
            if op.kind in _SPECIAL:
                results = _SPECIAL[op.kind](self, op, active, *operands)
            elif op.kind.elementwise or op.kind is ops.library:
                results = evaluate(op, np.broadcast_arrays(*operands), {})
            elif op.kind is ops.broadcast:
                results = [np.repeat(operands[0], op.result.tile.size, 1)]
            else:
                (made,) = evaluate(op, operands, {})
                results = [made.reshape(1, -1) if op.kind is ops.constant else made]
            values.update(zip(op.results, results, strict=True))
        return [values[result] for result in block.results]

    def each(self, value: NDArray) -> NDArray:
        return np.broadcast_to(value, (len(self.thread), value.shape[1]))

    def _place(self, op: Op, _: NDArray) -> list[Any]:
        if op.kind is ops.thread_id:
            numbers, shape = np.where(self.present, self.thread, 0), self.kernel.block
        else:
            numbers, shape = self.block + self.blocks.start, self.kernel.grid
        return [np.unravel_index(numbers, shape, "F")[op["axis"]].astype(np.int32)[:, None]]

    def _locate(self, op: Op, active: NDArray, buffer: Any, offset: NDArray, count: int) -> Any:
        """The memory, and where the active threads' elements lie in it."""
        places = self.each(offset)[active] + np.arange(count)
        if places.size and not 0 <= places.min() <= places.max() < buffer.size:
            outside = places[(places < 0) | (places >= buffer.size)][0]
            raise VerificationError(f"{op.kind.name} at {outside} in {buffer.size} elements")
        if not isinstance(buffer, _Shared):
            return buffer, places
        places += self.block[active, None] * buffer.size
        warps = np.broadcast_to(self.thread[active, None] // WARP, places.shape)
        buffer.touch(places, warps, writes=op.kind is ops.store)
        return buffer.data, places

    def _load(self, op: Op, active: NDArray, buffer: Any, offset: NDArray) -> list[Any]:
        memory, places = self._locate(op, active, buffer, offset, op.result.tile.size)
        result = np.zeros((len(active), op.result.tile.size), memory.dtype)
        result[active] = memory[places]
        return [result]

    def _store(self, op: Op, active: NDArray, buffer: Any, offset: Any, value: Any) -> list[Any]:
        memory, places = self._locate(op, active, buffer, offset, value.shape[1])
        memory[places] = self.each(value)[active]
        return []

    def _exchange(self, op: Op, active: NDArray, buffer: Any, offset: Any, *rest: Any) -> list[Any]:
        memory, places = self._locate(op, active, buffer, offset, 1)
        bits = memory.view(op.result.dtype)
        old, operands = np.zeros(len(active), bits.dtype), [self.each(x)[:, 0] for x in rest]
        with np.errstate(all="ignore"):
            for thread, place in zip(np.flatnonzero(active), places[:, 0], strict=True):
                old[thread] = bits[place]
                bits[place] = ATOMICS[op["op"]](old[thread], *(x[thread] for x in operands))
        return [old[:, None]]

    def _shuffle(self, op: Op, active: NDArray, value: NDArray) -> list[Any]:
        here, lanes = active.reshape(-1, WARP), self.each(value).reshape(-1, WARP)
        whole = here.all(1)
        require((whole == here.any(1)).all(), "a shuffle's mask names a lane that is not at it")
        if op.kind is ops.butterfly:
            return [lanes[:, np.arange(WARP) ^ op["distance"]].reshape(-1, 1)]
        require((lanes == lanes[:, :1])[whole].all(), "a broadcast changes a value")
        return [value]

    def _barrier(self, _: Op, active: NDArray) -> list[Any]:
        here, present = (mask.reshape(-1, self.width) for mask in (active, self.present))
        waiting = here.any(1)
        require((here == present)[waiting].all(), "some of a block's threads miss its barrier")
        for memory in self.shared:
            for warps in memory.writer, memory.reader:
                warps.reshape(len(self.blocks), -1)[waiting] = _NOBODY
        return []

    def _allocate(self, op: Op, _: NDArray) -> list[Any]:
        self.shared.append(_Shared(len(self.blocks), op["size"], op["dtype"]))
        return self.shared[-1:]

    def _case(self, op: Op, active: NDArray, choice: NDArray) -> list[Any]:
        number, last = self.each(choice)[:, 0].astype(np.int64), len(op.regions) - 1
        number = np.where((number < 0) | (number > last), last, number)
        results: list[Any] = [np.zeros((1, x.tile.size), x.dtype) for x in op.results]
        for k, arm in enumerate(op.regions):
            if (taking := active & (number == k)).any():
                results = _merged(taking, self.run(arm, [], taking), results)
        return results

    def _for(self, op: Op, active: NDArray, counter: Any, stop: Any, *initials: Any) -> list[Any]:
        carries = list(initials)
        while (active := active & self.each(counter < stop)[:, 0]).any():
            carries = _merged(active, self.run(op.regions[0], [counter, *carries], active), carries)
            counter = counter + op["step"]
        return carries

    def _while(self, op: Op, active: NDArray, *initials: Any) -> list[Any]:
        (test, body), carries = op.regions, list(initials)
        while (active := active & self.each(self.run(test, carries, active)[0])[:, 0]).any():
            carries = _merged(active, self.run(body, carries, active), carries)
        return carries


def _merged(active: NDArray, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    return [np.where(active[:, None], *pair) for pair in zip(new, old, strict=True)]


_SPECIAL: dict[OpKind, Callable[..., list[Any]]] = {
    ops.thread_id: _Threads._place,
    ops.block_id: _Threads._place,
    ops.load: _Threads._load,
    ops.store: _Threads._store,
    ops.exchange: _Threads._exchange,
    ops.butterfly: _Threads._shuffle,
    ops.warp_broadcast: _Threads._shuffle,
    ops.barrier: _Threads._barrier,
    ops.shared: _Threads._allocate,
    ops.case: _Threads._case,
    ops.for_: _Threads._for,
    ops.while_: _Threads._while,
}
