"""Constants, lanes and memory as LLVM instructions. In memory, a bool is a byte."""

from __future__ import annotations

import importlib.resources

from stridewise.backend.cpu.arithmetic import Emission
from stridewise.backend.cpu.writer import (
    Function,
    constant,
    element_type,
    lane_mask,
    lanes_type,
    memory_type,
    type_of,
    uniform,
)
from stridewise.ir import BOOL, Op, OpKind, Tile, Value, ops

_STREAM = importlib.resources.files(__package__).joinpath("stream.ll").read_text()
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


def _address(f: Function, buffer: Value, offset: Value) -> str:
    return f.let(f"getelementptr {memory_type(buffer.dtype)}, {f.typed(buffer)}, {f.typed(offset)}")


def _stored_type(tile: Tile) -> str:
    return lanes_type(memory_type(tile.dtype), tile)


def _loaded(f: Function, tile: Tile, name: str) -> str:
    return (
        f.let(f"icmp ne {_stored_type(tile)} {name}, zeroinitializer")
        if tile.dtype == BOOL
        else name
    )


def _load(f: Function, op: Op) -> str:
    buffer, offset, *mask = op.operands
    tile, address = op.result.tile, _address(f, buffer, offset)
    type, size = _stored_type(tile), tile.dtype.itemsize
    if mask:
        operands = f"ptr align {size} {address}", f.typed(mask[0]), f"{type} zeroinitializer"
        return _loaded(f, tile, f.call(type, "llvm.masked.load", *operands))
    return _loaded(f, tile, f.let(f"load {type}, ptr {address}, align {size}"))


def _load_each(f: Function, op: Op) -> str:
    tile, type = op.result.tile, _stored_type(op.result.tile)
    buffer, offsets, *mask = op.operands
    addresses = (
        f"{lanes_type('ptr', tile)} align {tile.dtype.itemsize} {_address(f, buffer, offsets)}"
    )
    every = f"{lanes_type('i1', tile)} {uniform(1, Tile(tile.shape, BOOL))}"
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


def _exchange(f: Function, op: Op) -> str:
    buffer, offset, *operands = op.operands
    address, order = f"ptr {_address(f, buffer, offset)}", _ORDERS.get(op["order"], op["order"])
    values = ", ".join(map(f.typed, operands))
    if op["op"] == "compare_exchange":
        failing = "acquire" if "acq" in order else "monotonic"
        both = f.let(f"cmpxchg {address}, {values} {order} {failing}")
        return f.let(f"extractvalue {{{type_of(op.result.type)}, i1}} {both}, 0")
    unsigned = op["op"] in ("max", "min") and op.result.dtype.kind == "u"
    name = "xchg" if op["op"] == "exchange" else "u" * unsigned + op["op"]
    return f.let(f"atomicrmw {name} {address}, {values} {order}")


def _fence(f: Function, op: Op) -> None:
    """Even a relaxed access must not be hoisted out of a loop that waits on it."""
    f.do(f"fence {'acq_rel' if op['order'] == 'relaxed' else op['order']}")


def _distance(f: Function, op: Op) -> str:
    a, b = (f.let(f"ptrtoint {f.typed(buffer)} to i64") for buffer in op.operands)
    return f.let(f"sub i64 {a}, {b}")


def _print(f: Function, op: Op) -> None:
    f.module.add("declare i32 @printf(ptr, ...)\ndeclare i32 @fflush(ptr)")
    format = _global(f, op["format"].encode(errors="replace") + b"\0")
    f.call("i32 (ptr, ...)", "printf", f"ptr {format}", *map(f.typed, op.operands))
    f.call("i32", "fflush", "ptr null")


def _store(f: Function, op: Op) -> None:
    buffer, offset, value = op.operands
    type = _stored_type(value.tile)
    name = f.let(f"zext {f.typed(value)} to {type}") if value.dtype == BOOL else f.names[value]
    f.do(f"store {type} {name}, ptr {_address(f, buffer, offset)}, align {value.dtype.itemsize}")


def _run(f: Function, op: Op) -> tuple[str, str, str]:
    to, at, source, start, count, *_ = op.operands
    return (
        _address(f, to, at),
        _address(f, source, start),
        f.let(f"mul {f.typed(count)}, {to.dtype.itemsize}"),
    )


def _copy(f: Function, op: Op) -> None:
    to, source, size = _run(f, op)
    moving, done = f.fresh("copy"), f.fresh("copied")
    f.do(f"br i1 {f.let(f'icmp eq ptr {to}, {source}')}, label %{done}, label %{moving}")
    f.start(moving)
    f.do(f"call void @llvm.memcpy(ptr {to}, ptr {source}, i64 {size}, i1 false)")
    f.do(f"br label %{done}")
    f.start(done)


def _stream(f: Function, op: Op) -> None:
    f.module.add(_STREAM)
    to, source, size = _run(f, op)
    ends = ", ".join(map(f.typed, op.operands[-2:]))
    f.do(f"call void @stream(ptr {to}, ptr {source}, i64 {size}, {ends})")


def _prefetch(f: Function, op: Op) -> None:
    f.do(f"call void @llvm.prefetch(ptr {_address(f, *op.operands)}, i32 0, i32 3, i32 1)")


def _global(f: Function, data: bytes) -> str:
    name, escaped = f.fresh("@table"), "\\" + data.hex("\\")
    f.module.add(
        f'{name} = private constant [{len(data)} x i8] c"{escaped}", align {ops.CACHE_LINE}'
    )
    return name


def _table(f: Function, op: Op) -> str:
    f.literals.add(op.result)
    return _global(f, op["value"].array.tobytes())


EMISSIONS: dict[OpKind, Emission] = {
    ops.constant: _constant,
    ops.broadcast: _broadcast,
    ops.shuffle: _shuffle,
    ops.extract: lambda f, op: f.let(f"extractelement {f.typed(op.operands[0])}, i32 {op['lane']}"),
    ops.any_lane: lambda f, op: f.call("i1", "llvm.vector.reduce.or", f.typed(op.operands[0])),
    ops.load: _load,
    ops.load_each: _load_each,
    ops.store: _store,
    ops.exchange: _exchange,
    ops.fence: _fence,
    ops.print_: _print,
    ops.retype: lambda f, op: f.names[op.operands[0]],
    ops.distance: _distance,
    ops.copy: _copy,
    ops.stream: _stream,
    ops.prefetch: _prefetch,
    ops.table: _table,
    ops.local: lambda f, op: f.allocate(f"[{op['size']} x {memory_type(op['dtype'])}]"),
    ops.carve: lambda f, op: f.let(
        f"getelementptr i8, {f.typed(op.operands[0])}, i64 {op['offset']}"
    ),
}
