"""An array in shared memory that is addressed element by element."""

from __future__ import annotations

from stridewise.ir import I32, DType, Value, ops
from stridewise.lower.gpu.block.barriers import Scratch, TileAccess
from stridewise.lower.gpu.block.thread import Thread


class SharedArray:
    """It lasts as long as the kernel. Threads may access it under any guard, so its user, and not
    `place_barriers`, must put barriers between a store and other threads' loads.
    """

    def __init__(self, b: Thread, size: int, dtype: DType) -> None:
        self.b, self.dtype = b, dtype
        scratch = Scratch(size * dtype.itemsize, lasting=True)
        self._reading, self._writing = (TileAccess(scratch, x, self) for x in (False, True))

    def load(self, base: Value, offset: int) -> Value:
        """The element at `base + offset`. Accesses with one base share an address register."""
        operands = self._address(base), self.b.true, self.b.constant(0, self.dtype)
        offset *= self.dtype.itemsize
        return self.b.emit_access(
            self._reading, ops.load_run, *operands, offset=offset, space="shared"
        )[0]

    def store(self, base: Value, offset: int, value: Value) -> None:
        operands = self._address(base), self.b.true, value
        offset *= self.dtype.itemsize
        self.b.emit_access(self._writing, ops.store_run, *operands, offset=offset, space="shared")

    def _address(self, base: Value) -> Value:
        return self.b.with_constant(ops.multiply, self.b.convert(base, I32), self.dtype.itemsize)
