"""Constants, lanes and memory as LLVM instructions. In memory, a bool is a byte."""

from __future__ import annotations

from stridewise.backend.llvm.writer import (
    Emission,
    Function,
    constant,
    element_type,
    lane_mask,
    lanes_type,
    memory_type,
    name_by_content,
    type_of,
    uniform,
)
from stridewise.ir import BOOL, Op, OpKind, TileType, Value, ops

_ORDERS = {"relaxed": "monotonic"}


def _constant(f: Function, op: Op) -> str:
    f.literals.add(op.result)
    return constant(op["value"].array)


def _broadcast(f: Function, op: Op) -> str:
    (x,), type = op.operands, type_of(op.result.type)
    if x in f.literals:
        f.literals.add(op.result)
        return f"splat ({f.typed(x)})"
    first = f.let(f"insertelement {type} poison, {f.typed(x)}, i32 0")
    return f.let(
        f"shufflevector {type} {first}, {type} poison, {lane_mask([0] * op.result.tile.size)}"
    )


def _shuffle(f: Function, op: Op) -> str:
    """Each operand's lanes are put in place and blended in. LLVM merges the steps."""
    type, lanes, result, start = type_of(op.result.type), op["lanes"], "poison", 0
    for part in op.operands:
        own = [lane - start if 0 <= lane - start < part.tile.size else None for lane in lanes]
        start += part.tile.size
        vector, name = f"<{part.tile.size} x {element_type(part.dtype)}>", f.names[part]
        if not part.shape:
            name = f.let(f"insertelement {vector} poison, {f.typed(part)}, i32 0")
        placed = f.let(f"shufflevector {vector} {name}, {vector} poison, {lane_mask(own)}")
        blend = (k if lane is None else len(lanes) + k for k, lane in enumerate(own))
        result = f.let(f"shufflevector {type} {result}, {type} {placed}, {lane_mask(blend)}")
    return result


def address_of(f: Function, buffer: Value, offset: Value) -> str:
    return f.let(f"getelementptr {memory_type(buffer.dtype)}, {f.typed(buffer)}, {f.typed(offset)}")


def _stored_type(tile: TileType) -> str:
    return lanes_type(memory_type(tile.dtype), tile)


def _loaded(f: Function, tile: TileType, name: str) -> str:
    return (
        f.let(f"icmp ne {_stored_type(tile)} {name}, zeroinitializer")
        if tile.dtype == BOOL
        else name
    )


def _load(f: Function, op: Op) -> str:
    buffer, offset, *mask = op.operands
    tile, address = op.result.tile, address_of(f, buffer, offset)
    type, size = _stored_type(tile), tile.dtype.itemsize
    if mask:
        operands = f"ptr align {size} {address}", f.typed(mask[0]), f"{type} zeroinitializer"
        return _loaded(f, tile, f.call(type, "llvm.masked.load", *operands))
    return _loaded(f, tile, f.let(f"load {type}, ptr {address}, align {size}"))


def _load_each(f: Function, op: Op) -> str:
    tile, type = op.result.tile, _stored_type(op.result.tile)
    buffer, offsets, *mask = op.operands
    addresses = (
        f"{lanes_type('ptr', tile)} align {tile.dtype.itemsize} {address_of(f, buffer, offsets)}"
    )
    every = f"{lanes_type('i1', tile)} {uniform(1, TileType(tile.shape, BOOL))}"
    return _loaded(
        f,
        tile,
        f.call(
            type,
            "llvm.masked.gather",
            addresses,
            f.typed(mask[0]) if mask else every,
            f"{type} zeroinitializer",
        ),
    )


def exchange(f: Function, op: Op, scope: str = "") -> str:
    buffer, offset, *operands = op.operands
    address, order = f"ptr {address_of(f, buffer, offset)}", _ORDERS.get(op["order"], op["order"])
    values = ", ".join(map(f.typed, operands))
    if op["op"] == "compare_exchange":
        failing = "acquire" if "acq" in order else "monotonic"
        both = f.let(f"cmpxchg {address}, {values} {scope} {order} {failing}")
        return f.let(f"extractvalue {{{type_of(op.result.type)}, i1}} {both}, 0")
    unsigned = op["op"] in ("max", "min") and op.result.dtype.kind == "u"
    name = (
        "xchg"
        if op["op"] == "exchange"
        else "u" * unsigned + "f" * (op.result.dtype.kind == "f") + op["op"]
    )
    return f.let(f"atomicrmw {name} {address}, {values} {scope} {order}")


def _store(f: Function, op: Op) -> None:
    buffer, offset, value = op.operands
    type = _stored_type(value.tile)
    name = f.let(f"zext {f.typed(value)} to {type}") if value.dtype == BOOL else f.names[value]
    f.do(f"store {type} {name}, ptr {address_of(f, buffer, offset)}, align {value.dtype.itemsize}")


def global_data(f: Function, data: bytes) -> str:
    name, escaped = name_by_content("table", data), "\\" + data.hex("\\")
    f.module.add(
        f'{name} = private constant [{len(data)} x i8] c"{escaped}", align {ops.CACHE_LINE}'
    )
    return name


def _table(f: Function, op: Op) -> str:
    f.literals.add(op.result)
    return global_data(f, op["value"].array.tobytes())


EMISSIONS: dict[OpKind, Emission] = {
    ops.constant: _constant,
    ops.broadcast: _broadcast,
    ops.shuffle: _shuffle,
    ops.extract: lambda f, op: f.let(f"extractelement {f.typed(op.operands[0])}, i32 {op['lane']}"),
    ops.any_lane: lambda f, op: f.call("i1", "llvm.vector.reduce.or", f.typed(op.operands[0])),
    ops.load: _load,
    ops.load_each: _load_each,
    ops.store: _store,
    ops.exchange: exchange,
    ops.retype: lambda f, op: f.names[op.operands[0]],
    ops.advance: lambda f, op: address_of(f, *op.operands),
    ops.table: _table,
    ops.local: lambda f, op: f.allocate(f"[{op['size']} x {memory_type(op['dtype'])}]"),
    ops.carve: lambda f, op: f.let(
        f"getelementptr i8, {f.typed(op.operands[0])}, i64 {op['offset']}"
    ),
}
