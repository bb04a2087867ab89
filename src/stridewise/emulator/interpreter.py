"""A GPU kernel on NumPy. All threads run in step, and a value has an entry for each of them.

It is stricter than a GPU. It faults on an access that is out of bounds or misaligned, on a shuffle
or a barrier that some thread does not reach, on a broadcast that changes a value, and on a race
between the threads of a block, in whichever order those might run.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stridewise.emulator.races import Log, LoggedAccess
from stridewise.errors import VerificationError
from stridewise.ir import fragments, ops
from stridewise.ir.core import Block, Op, OpKind, Value, require
from stridewise.ir.ops import WARP, WIDEST_ACCESS, Kernel
from stridewise.ir.ops.kernels import ATOMICS, all_memory
from stridewise.ir.ops.memory import UNWRITTEN, fresh
from stridewise.ir.types import U8, DType, NDArray

THREADS_AT_ONCE = 1 << 16
WORDS_AT_ONCE = 1 << 25  # of values and of shared memory
BANKS, SECTOR = 32, 32

Steps: TypeAlias = Generator[None, None, list[Any]]  # yields in a loop that may wait for a block


class Span(NamedTuple):
    """Some memory that a kernel may access by address."""

    start: int
    size: int
    writeable: bool


def emulate(
    kernel: Kernel,
    arguments: Sequence[NDArray],
    memory: Sequence[Span] = (),
    traffic: Counter[str] | None = None,
) -> None:
    """`traffic` counts the bank conflicts and the bytes of the accesses by address."""
    every, blocks = list(kernel.function.walk()), math.prod(kernel.grid)
    width = math.prod(kernel.block)
    words = width * len(every) + kernel.shared_bytes // 4 + 1
    batch = max(1, min(THREADS_AT_ONCE // width, WORDS_AT_ONCE // words))
    firsts: Sequence[int] = range(0, blocks, batch)[::-1]
    if any(op.kind is ops.print_ or _may_wait(op) for op in every):
        # Blocks in lockstep would deadlock: the holder of a lock could not leave the spin loop.
        batch, firsts = 1, range(blocks)
    spans, paused = _Spans(memory), deque[Steps]()
    starting = (
        _Threads(kernel, range(first, min(first + batch, blocks)), spans, traffic).start(arguments)
        for first in firsts
    )
    with np.errstate(all="ignore"):
        while steps := next(starting, None) or (paused.popleft() if paused else None):
            for _ in itertools.islice(steps, 1):
                paused.append(steps)


def _may_wait(op: Op) -> bool:
    inner = (x for region in op.regions for x in region.walk())
    return op.kind is ops.while_ and any(x.kind in (ops.update, ops.fence) for x in inner)


class _Spans:
    """The stretches of global memory that may be read, and those that may be written."""

    def __init__(self, memory: Sequence[Span]) -> None:
        self._bounds = {}
        for writes in False, True:
            allowed = ((x.start, x.start + x.size) for x in memory if x.writeable or not writes)
            starts, stops = np.array(sorted([(0, 0), *allowed])).T
            self._bounds[writes] = starts, np.maximum.accumulate(stops)

    def hold(self, addresses: NDArray, size: int, writes: bool) -> NDArray:
        starts, stops = self._bounds[writes]
        ends = stops[np.searchsorted(starts, addresses, "right") - 1]
        return (addresses > 0) & (addresses <= ends - size)


class _Shared:
    """A copy of some shared memory for each block."""

    def __init__(self, size: int, dtype: DType, blocks: int, width: int) -> None:
        self.size, self.data = size, fresh(blocks * size, dtype)
        self.log = Log("shared", blocks, width)


class _Local(NamedTuple):
    """A copy of some memory for each thread."""

    size: int
    data: NDArray


class _Threads:
    """A 0-d tile is an array of shape (threads, 1), or (1, 1) if it is known to be the same."""

    def __init__(
        self, kernel: Kernel, blocks: range, spans: _Spans, traffic: Counter[str] | None
    ) -> None:
        size = math.prod(kernel.block)
        self.kernel, self.blocks, self.width = kernel, blocks, size + -size % WARP
        self.block, self.thread = np.divmod(np.arange(len(blocks) * self.width), self.width)
        self.present, self.spans, self.traffic = self.thread < size, spans, traffic
        self.values: dict[Value, Any] = {}
        self.reserved = _Shared(kernel.shared_bytes, U8, len(blocks), self.width)
        self.logs = [Log("global", len(blocks), self.width), self.reserved.log]
        self.trips = 0  # of all loops so far
        self.exemptions: dict[Hashable, int] = {}
        # For each copy under way: its threads, their groups' numbers, its places and its bytes.
        self.copies: list[tuple[NDArray, NDArray, NDArray, NDArray]] = []
        self.groups = np.zeros(len(self.thread), np.int64)

    def start(self, arguments: Sequence[NDArray]) -> Steps:
        function = self.kernel.function
        yield from self.run(
            function, [x if x.ndim else x[None, None] for x in arguments], self.present
        )
        require(not self.copies, "a block ends while it is copying")
        return self._barrier(None, self.present)

    def run(self, block: Block, arguments: Sequence[Any], active: NDArray) -> Steps:
        values = self.values
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            kind, operands = op.kind, [values[operand] for operand in op.operands]
            if kind.elementwise or kind is ops.library:
                made = kind.meaning(*operands, **op.attributes)
                results = [made.astype(op.results[0].dtype, copy=False)]
            elif kind in _SPECIAL:
                results = _SPECIAL[kind](self, op, active, *operands)
            elif kind in _CONTROL:
                results = yield from _CONTROL[kind](self, op, active, *operands)
            elif kind is ops.broadcast:
                results = [np.repeat(operands[0], op.result.tile.size, 1)]
            else:
                made = kind.meaning(*operands, **op.attributes)
                results = [made.reshape(1, -1) if kind is ops.constant else made]
            values.update(zip(op.results, results, strict=True))
        return [values[result] for result in block.results]

    def each(self, value: NDArray) -> NDArray:
        return value if len(value) > 1 else np.repeat(value, len(self.thread), 0)

    def side_by_side(self, values: Sequence[NDArray]) -> NDArray:
        return np.concatenate([self.each(value) for value in values], 1)

    def _place(self, op: Op, _: NDArray) -> list[Any]:
        if op.kind is ops.block_count:
            return [np.full((1, 1), self.kernel.grid[op["axis"]], np.int32)]
        if op.kind is ops.thread_id:
            numbers, shape = np.where(self.present, self.thread, 0), self.kernel.block
        else:
            numbers, shape = self.block + self.blocks.start, self.kernel.grid
        return [np.unravel_index(numbers, shape, "F")[op["axis"]].astype(np.int32)[:, None]]

    # Buffers ------------------------------------------------------------------------------------

    def _locate(self, op: Op, active: NDArray, buffer: Any, offset: NDArray, count: int) -> Any:
        """The memory, and where the active threads' elements lie in it."""
        places = self.each(offset)[active] + np.arange(count)
        if places.size and not 0 <= places.min() <= places.max() < buffer.size:
            outside = places[(places < 0) | (places >= buffer.size)][0]
            raise VerificationError(f"{op.kind.name} at {outside} in {buffer.size} elements")
        if isinstance(buffer, _Local):
            return buffer.data, places + np.flatnonzero(active)[:, None] * buffer.size
        if not isinstance(buffer, _Shared):
            return buffer, places
        threads = np.repeat(np.flatnonzero(active), count)
        exemption = int(op.kind is ops.exchange)
        buffer.log.accesses.append(
            LoggedAccess(threads, places.ravel(), 1, op.kind is not ops.load, exemption)
        )
        return buffer.data, places + self.block[active, None] * buffer.size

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
        return self._apply(op, active, memory.view(op.result.dtype), places, rest)

    def _apply(self, op: Op, active: NDArray, memory: Any, places: Any, rest: Any) -> list[Any]:
        operands, change = self.side_by_side(rest), ATOMICS[op["op"]]
        old = operands[:, :1].copy()
        for thread, place in zip(np.flatnonzero(active), places[:, 0], strict=True):
            seen = old[thread] = memory[place]
            memory[place] = change(seen, *operands[thread])
        return [old]

    def _allocate(self, op: Op, _: NDArray) -> list[Any]:
        memory = _Shared(op["size"], op["dtype"], len(self.blocks), self.width)
        self.logs.append(memory.log)
        return [memory]

    # Addresses ----------------------------------------------------------------------------------

    def _locate_bytes(
        self, op: Op, on: NDArray, address: NDArray, space: str, dtype: DType, count: int
    ) -> tuple[NDArray, NDArray]:
        """Like `_locate`, for an address in bytes."""
        threads, size = np.flatnonzero(on), count * dtype.itemsize
        addresses = self.each(address)[threads, 0].astype(np.int64)
        is_shared = space == "shared"
        writes = op.kind in (ops.store_run, ops.update) or (op.kind is ops.copy_async and is_shared)
        start: Any
        if is_shared:
            inside = (addresses >= 0) & (addresses + size <= self.reserved.size)
            memory, start = self.reserved.data.view(dtype), self.block[threads] * self.reserved.size
        else:
            inside = self.spans.hold(addresses, size, writes)
            memory, start = all_memory(dtype), -dtype.itemsize
        require(inside.all(), f"{op.kind.name} leaves the {space} memory that it may touch")
        require(not (addresses % size).any(), f"{op.kind.name} of {size} bytes is misaligned")
        if threads.size and space != "constant":
            exemption = self._exemption(op) if writes and not is_shared else 0
            self.logs[is_shared].accesses.append(
                LoggedAccess(threads, addresses, size, writes, exemption)
            )
        if self.traffic is not None:
            self.traffic.update(_cost(threads, addresses, size, is_shared))
        return memory, (addresses + start)[:, None] // dtype.itemsize + np.arange(count)

    def _exemption(self, op: Op) -> int:
        """Atomics that commute do not race, nor do the duplicate indices of one scatter."""
        commutes = op.kind is ops.update and "exchange" not in op["op"]
        key = op["op"] if commutes else (id(op.origin or op), self.trips)
        return self.exemptions.setdefault(key, len(self.exemptions) + 1)

    def _run_of(self, op: Op, active: NDArray, address: Any, guard: Any, *rest: Any) -> list[Any]:
        on, count = active & guard[:, 0], 1 if op.kind is ops.update else len(rest)
        memory, places = self._locate_bytes(
            op, on, address + op["offset"], op["space"], rest[0].dtype, count
        )
        if op.kind is ops.update:
            return self._apply(op, on, memory, places, rest)
        elements = self.side_by_side(rest)
        if op.kind is ops.store_run:
            memory[places] = elements[on]
            return []
        elements[on] = memory[places]
        return _columns(elements)

    def _copy(self, op: Op, active: NDArray, to: Any, source: Any, guard: Any) -> list[Any]:
        on, size = active & guard[:, 0], op["size"]
        memory, places = self._locate_bytes(
            op, on, source + op["source_offset"], "global", U8, size
        )
        data = np.zeros((len(active), size), U8)
        data[on] = memory[places]
        memory, places = self._locate_bytes(op, active, to + op["offset"], "shared", U8, size)
        memory[places] = UNWRITTEN
        self.copies.append((np.flatnonzero(active), self.groups[active], places, data[active]))
        return []

    def _close(self, _: Op, active: NDArray) -> list[Any]:
        self.groups += active
        return []

    def _await(self, op: Op, active: NDArray) -> list[Any]:
        """A copy lands as late as it may, and counts as a write both then and when it starts."""
        copies, self.copies = self.copies, []
        for copy in copies:
            threads, groups, places, data = copy
            due = active[threads] & (groups < self.groups[threads] - op["pending"])
            if due.any():
                self.reserved.data[places[due]] = data[due]
                addresses = places[due, 0] % self.reserved.size
                self.reserved.log.accesses.append(
                    LoggedAccess(threads[due], addresses, data.shape[1], True)
                )
            if not due.all():
                self.copies.append((threads[~due], groups[~due], places[~due], data[~due]))
        return []

    # Warps and blocks ---------------------------------------------------------------------------

    def _whole_warps(self, active: NDArray) -> NDArray:
        here = active.reshape(-1, WARP)
        whole = np.asarray(here.all(1))
        require((whole == here.any(1)).all(), "a shuffle's mask names a lane that is not at it")
        return whole

    def _shuffle(self, op: Op, active: NDArray, value: NDArray, *lane: NDArray) -> list[Any]:
        whole, lanes = self._whole_warps(active), self.each(value).reshape(-1, WARP)
        if op.kind is ops.butterfly:
            return [lanes[:, np.arange(WARP) ^ op["distance"]].reshape(-1, 1)]
        if op.kind is ops.lane_read:
            sources = self.each(lane[0]).reshape(-1, WARP) % WARP
            return [np.take_along_axis(lanes, sources, 1).reshape(-1, 1)]
        require((lanes == lanes[:, :1])[whole].all(), "a broadcast changes a value")
        return [value]

    def _load_matrices(self, op: Op, active: NDArray, address: NDArray) -> list[Any]:
        self._whole_warps(active)
        dtype, on = op["dtype"], active & (self.thread % WARP < 8 * op["count"])
        rows = np.zeros((len(active), WIDEST_ACCESS // dtype.itemsize), dtype)
        memory, places = self._locate_bytes(
            op, on, address + op["offset"], "shared", dtype, rows.shape[1]
        )
        rows[on] = memory[places]
        by_warp = rows.reshape(-1, WARP, rows.shape[1])
        return _columns(fragments.distribute(by_warp, op["count"], op["transposed"]))

    def _multiply(self, _: Op, active: NDArray, *elements: NDArray) -> list[Any]:
        warps = len(self._whole_warps(active))
        operands, accumulators = (
            self.side_by_side(part).reshape(warps, WARP, -1)
            for part in (elements[:-4], elements[-4:])
        )
        return _columns(fragments.multiply(operands, accumulators))

    def _barrier(self, _: Op | None, active: NDArray) -> list[Any]:
        here, present = (mask.reshape(-1, self.width) for mask in (active, self.present))
        waiting = np.asarray(here.any(1))
        require((here == present)[waiting].all(), "some of a block's threads miss its barrier")
        for log in self.logs:
            log.settle(waiting)
        return []

    def _print(self, op: Op, active: NDArray, *values: NDArray) -> list[Any]:
        for thread in np.flatnonzero(active):
            op.kind.meaning(*(self.each(value)[thread, 0] for value in values), **op.attributes)
        return []

    # Control ------------------------------------------------------------------------------------

    def _case(self, op: Op, active: NDArray, choice: NDArray) -> Steps:
        number, last = choice[:, 0].astype(np.int64), len(op.regions) - 1
        number = np.where((number < 0) | (number > last), last, number)
        results: list[Any] = [np.zeros((1, x.tile.size), x.dtype) for x in op.results]
        for k, arm in enumerate(op.regions):
            if (taking := active & (number == k)).any():
                results = _merged(taking, (yield from self.run(arm, [], taking)), results)
        return results

    def _for(self, op: Op, active: NDArray, counter: Any, stop: Any, *initials: Any) -> Steps:
        carries = list(initials)
        while (active := active & (counter < stop)[:, 0]).any():
            self.trips += 1
            results = yield from self.run(op.regions[0], [counter, *carries], active)
            carries, counter = _merged(active, results, carries), counter + op["step"]
        return carries

    def _while(self, op: Op, active: NDArray, *initials: Any) -> Steps:
        (test, body), carries, may_wait = op.regions, list(initials), _may_wait(op)
        while (active := active & (yield from self.run(test, carries, active))[0][:, 0]).any():
            self.trips += 1
            carries = _merged(active, (yield from self.run(body, carries, active)), carries)
            if may_wait:
                yield
        return carries


def _columns(elements: NDArray) -> list[Any]:
    return list(elements.reshape(-1, elements.shape[-1]).T[:, :, None])


def _merged(active: NDArray, new: list[Any], old: Sequence[Any]) -> list[Any]:
    if active.all():
        return new
    return [np.where(active[:, None], *pair) for pair in zip(new, old, strict=True)]


def _cost(threads: NDArray, addresses: NDArray, size: int, is_shared: bool) -> dict[str, int]:
    """Shared memory serves 128 bytes' worth of lanes at once, global memory a warp's sectors."""
    if not is_shared:
        sectors = {*zip(threads // WARP, addresses // SECTOR, strict=True)}
        used = {*zip(threads // WARP, addresses, strict=True)}
        return {"bytes used": size * len(used), "bytes moved": SECTOR * len(sectors)}
    words = {*zip(threads // min(WARP, 4 * BANKS // size), addresses // 4, strict=True)}
    return {"bank conflicts": len(words) - len({(phase, word % BANKS) for phase, word in words})}


_SPECIAL: dict[OpKind, Callable[..., list[Any]]] = {
    **dict.fromkeys((ops.thread_id, ops.block_id, ops.block_count), _Threads._place),
    **dict.fromkeys((ops.butterfly, ops.lane_read, ops.warp_broadcast), _Threads._shuffle),
    **dict.fromkeys((ops.load_run, ops.store_run, ops.update), _Threads._run_of),
    **dict.fromkeys((ops.reserve, ops.fence), lambda *_: []),
    ops.load: _Threads._load,
    ops.store: _Threads._store,
    ops.exchange: _Threads._exchange,
    ops.shared: _Threads._allocate,
    ops.local: lambda self, op, on: [_Local(op["size"], fresh(len(on) * op["size"], op["dtype"]))],
    ops.copy_async: _Threads._copy,
    ops.close_copies: _Threads._close,
    ops.await_copies: _Threads._await,
    ops.load_matrices: _Threads._load_matrices,
    ops.warp_mma: _Threads._multiply,
    ops.barrier: _Threads._barrier,
    ops.print_: _Threads._print,
}
_CONTROL: dict[OpKind, Callable[..., Steps]] = {
    ops.case: _Threads._case,
    ops.for_: _Threads._for,
    ops.while_: _Threads._while,
}
