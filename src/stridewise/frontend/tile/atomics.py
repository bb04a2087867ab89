"""Atomic updates, by indices, by offsets and by tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise.frontend.tile import dtypes, memory, views
from stridewise.frontend.tile.conversions import dtype_of
from stridewise.frontend.tile.declarations import MemoryOrder, MemoryScope
from stridewise.frontend.tile.emitter import current
from stridewise.frontend.tile.errors import TileTypeError
from stridewise.frontend.tile.values import Array, RawArrayMemory, Tile, TiledView, expect
from stridewise.ir import ops

_INTEGERS = (dtypes.int32, dtypes.int64, dtypes.uint32, dtypes.uint64)
_WORDS = (*_INTEGERS, dtypes.float32, dtypes.float64)
_DTYPES = {
    "add": (*_WORDS, dtypes.float16, dtypes.bfloat16),
    "exchange": _WORDS,
    "compare_exchange": _WORDS,
}
_ORDERS = [order for order in MemoryOrder if order is not MemoryOrder.WEAK]


def _atomic(
    op: str,
    array: Any,
    indices: Any,
    values: dict[str, Any],
    order: Any,
    scope: Any,
    *,
    mask: Any = None,
    check_bounds: Any = True,
) -> Tile:
    dtype = expect(array, Array, "the array").dtype
    if dtype not in (allowed := _DTYPES.get(op, _INTEGERS)):
        listed = ", ".join(map(str, allowed))
        raise TileTypeError(f"Unsupported array dtype {dtype}: an atomic {op} takes {listed}")
    for value in values.values() if op in ("and", "or", "xor") else ():
        if (given := dtype_of(value)) is not dtype:
            raise TileTypeError(f"A bitwise atomic on {dtype} takes that dtype, not {given}")
    b, (order, scope) = current(), memory.check_order(order, scope, *_ORDERS)
    (old,) = b.write(
        ops.atomic,
        array.aliases,
        [memory.tensor_view(array)],
        memory.lanes(array, indices, mask, values),
        op=op,
        order=order.value,
        scope=scope.value,
        checked=expect(check_bounds, bool, "check_bounds"),
    )
    if order is not MemoryOrder.RELAXED:
        b.forget_order()
    return Tile.of(old, dtype)


def _family(name: str, op: str) -> tuple[Callable[..., Any], ...]:
    """One update as a function of indices, a method of raw memory, and a method of tiled views."""

    def by_indices(
        array: Any,
        indices: Any,
        update: Any,
        /,
        *,
        check_bounds: Any = True,
        memory_order: Any = MemoryOrder.ACQ_REL,
        memory_scope: Any = MemoryScope.DEVICE,
    ) -> Tile:
        """Update each element atomically, indexing as `gather` does. Gives the old elements."""
        values = {"The update": update}
        return _atomic(
            op, array, indices, values, memory_order, memory_scope, check_bounds=check_bounds
        )

    def by_offset(
        raw: RawArrayMemory,
        offset: Any,
        update: Any,
        /,
        *,
        mask: Any = None,
        memory_order: Any = MemoryOrder.ACQ_REL,
        memory_scope: Any = MemoryScope.DEVICE,
    ) -> Tile:
        """Update the element at each offset atomically. Gives the old elements."""
        values = {"The update": update}
        return _atomic(op, raw.row, (offset,), values, memory_order, memory_scope, mask=mask)

    def by_tile(view: TiledView, index: Any, update: Any, /) -> None:
        """Update each element of the tile at `index` atomically, in relaxed order."""
        indices = views.element_indices(view, index)
        by_indices(view.array, indices, update, memory_order=MemoryOrder.RELAXED)

    functions = by_indices, by_offset, by_tile
    names = f"atomic_{name}", f"atomic_{name}_offset", f"atomic_store_{name}"
    for function, title in zip(functions, names, strict=True):
        function.__name__ = function.__qualname__ = title
    return functions


atomic_add, atomic_add_offset, atomic_store_add = _family("add", "add")
atomic_max, atomic_max_offset, atomic_store_max = _family("max", "max")
atomic_min, atomic_min_offset, atomic_store_min = _family("min", "min")
atomic_and, atomic_and_offset, atomic_store_and = _family("and", "and")
atomic_or, atomic_or_offset, atomic_store_or = _family("or", "or")
atomic_xor, atomic_xor_offset, atomic_store_xor = _family("xor", "xor")
atomic_xchg, atomic_xchg_offset, _ = _family("xchg", "exchange")


def atomic_cas(
    array: Any,
    indices: Any,
    expected: Any,
    desired: Any,
    /,
    *,
    check_bounds: Any = True,
    memory_order: Any = MemoryOrder.ACQ_REL,
    memory_scope: Any = MemoryScope.DEVICE,
) -> Tile:
    """Write `desired` wherever the element is `expected`. Gives the old elements."""
    values = {"The expected value": expected, "The desired value": desired}
    order = memory_order, memory_scope
    return _atomic("compare_exchange", array, indices, values, *order, check_bounds=check_bounds)


def atomic_cas_offset(
    raw: RawArrayMemory,
    offset: Any,
    expected: Any,
    desired: Any,
    /,
    *,
    mask: Any = None,
    memory_order: Any = MemoryOrder.ACQ_REL,
    memory_scope: Any = MemoryScope.DEVICE,
) -> Tile:
    """`atomic_cas` at offsets into raw memory."""
    values = {"The expected value": expected, "The desired value": desired}
    order = memory_order, memory_scope
    return _atomic("compare_exchange", raw.row, (offset,), values, *order, mask=mask)
