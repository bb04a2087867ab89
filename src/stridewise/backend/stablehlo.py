"""Writing ops of ours into an MLIR module, in place of the ops that they were read from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from stridewise.ir import (
    BOOL,
    DTYPE_NAMES,
    KINDS,
    Block,
    Builder,
    Literal,
    Op,
    OpKind,
    TileType,
    Value,
    ops,
)

Spelling = tuple[str, dict[str, str]]  # an op's name and attributes, in MLIR's syntax
# Writers of ops that StableHLO lacks. Each gets an op, its operands and its results' types.
Special = Mapping[OpKind, Callable[[Op, list[Any], list[Any]], Sequence[Any]]]


def _tensor(tile: TileType) -> str:
    return f"tensor<{''.join(f'{extent}x' for extent in tile.shape)}{DTYPE_NAMES[tile.dtype]}>"


def _array(numbers: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, numbers))}>" if numbers else "array<i64>"


def _dense(value: Literal) -> str:
    array = value.array
    data = str(array.tolist()).lower() if array.dtype == BOOL else f'"0x{array.tobytes().hex()}"'
    return f"dense<{data}> : {_tensor(value.type)}"


def _with_arrays(name: str, **attributes: str) -> Callable[[Op], Spelling]:
    return lambda op: (name, {theirs: _array(op[ours]) for theirs, ours in attributes.items()})


def _comparison(direction: str) -> Callable[[Op], Spelling]:
    return lambda _: (
        "compare",
        {"comparison_direction": f"#stablehlo<comparison_direction {direction}>"},
    )


def _record(name: str, **fields: Any) -> str:
    listed = (f"{key} = {[*x] if isinstance(x, tuple) else x}" for key, x in fields.items())
    return f"#stablehlo.{name}<{', '.join(listed)}>"


def _reduce_window(op: Op) -> Spelling:
    names = {"window_dimensions": "sizes", "window_strides": "steps"}
    name, attributes = _with_arrays("reduce_window", window_dilations="dilations", **names)(op)
    padding = Literal(np.array([op["lows"], op["highs"]], np.int64).T.copy())
    gaps = _array([gap + 1 for gap in op["gaps"]])
    return name, {**attributes, "padding": _dense(padding), "base_dilations": gaps}


def _dot(op: Op) -> Spelling:
    numbers = _record(
        "dot",
        lhs_batching_dimensions=op["batch"][0],
        rhs_batching_dimensions=op["batch"][1],
        lhs_contracting_dimensions=op["contracted"][0],
        rhs_contracting_dimensions=op["contracted"][1],
    )
    return "dot_general", {"dot_dimension_numbers": numbers}


def _gather(op: Op) -> Spelling:
    numbers = _record(
        "gather",
        offset_dims=op["window_axes"],
        collapsed_slice_dims=op["dropped_axes"],
        operand_batching_dims=op["batch_axes"],
        start_indices_batching_dims=op["index_batch_axes"],
        start_index_map=op["start_axes"],
        index_vector_dim=op["vector_axis"],
    )
    return "gather", {"dimension_numbers": numbers, "slice_sizes": _array(op["sizes"])}


def _scatter(op: Op) -> Spelling:
    numbers = _record(
        "scatter",
        update_window_dims=op["window_axes"],
        inserted_window_dims=op["dropped_axes"],
        input_batching_dims=op["batch_axes"],
        scatter_indices_batching_dims=op["index_batch_axes"],
        scatter_dims_to_operand_dims=op["start_axes"],
        index_vector_dim=op["vector_axis"],
    )
    promises = {"unique_indices": op["unique"], "indices_are_sorted": "sorted" in op.attributes}
    flags = {name: str(bool(holds)).lower() for name, holds in promises.items()}
    return "scatter", {"scatter_dimension_numbers": numbers, **flags}


SPELLINGS: dict[OpKind, Callable[[Op], Spelling]] = {
    **{
        kind: _with_arrays(kind.name)
        for kind in KINDS.values()
        if kind.elementwise and kind not in (*ops.CONTRACTIONS, ops.lgamma, ops.digamma)
    },
    ops.equal: _comparison("EQ"),
    ops.not_equal: _comparison("NE"),
    ops.less: _comparison("LT"),
    ops.less_equal: _comparison("LE"),
    ops.bitcast: _with_arrays("bitcast_convert"),
    ops.constant: lambda op: ("constant", {"value": _dense(op["value"])}),
    ops.iota: lambda op: ("iota", {"iota_dimension": f"{op['axis']} : i64"}),
    ops.broadcast: _with_arrays("broadcast_in_dim", broadcast_dimensions="axes"),
    ops.reshape: _with_arrays("reshape"),
    ops.transpose: _with_arrays("transpose", permutation="order"),
    ops.optimization_barrier: _with_arrays("optimization_barrier"),
    ops.reverse: _with_arrays("reverse", dimensions="axes"),
    ops.slice_: _with_arrays(
        "slice", start_indices="starts", limit_indices="stops", strides="steps"
    ),
    ops.pad: _with_arrays(
        "pad", edge_padding_low="lows", edge_padding_high="highs", interior_padding="gaps"
    ),
    ops.concatenate: lambda op: ("concatenate", {"dimension": f"{op['axis']} : i64"}),
    ops.dynamic_slice: _with_arrays("dynamic_slice", slice_sizes="sizes"),
    ops.dynamic_update_slice: _with_arrays("dynamic_update_slice"),
    ops.while_: _with_arrays("while"),
    ops.case: _with_arrays("case"),
    ops.reduce: _with_arrays("reduce", dimensions="axes"),
    ops.reduce_window: _reduce_window,
    ops.dot: _dot,
    ops.gather: _gather,
    ops.scatter: _scatter,
    ops.sort: lambda op: ("sort", {"dimension": f"{op['axis']} : i64", "is_stable": "true"}),
}


def can_write(kind: OpKind) -> bool:
    return kind in SPELLINGS or kind in (ops.convolution, ops.fft)


def write(
    block: Block,
    handles: dict[Value, Any],
    special: Special | None = None,
    *,
    in_their_places: bool = False,
) -> list[Any]:
    """Emit a block's ops at the current insertion point. `handles` gains their results.

    With `in_their_places` each op gets the location of its origin, which must still exist.
    """
    for op in block.ops:
        if special and op.kind in special:
            made = special[op.kind](op, [handles[x] for x in op.operands], types_of(op.results))
            handles.update(zip(op.results, made, strict=True))
            continue
        if op.kind is ops.constant and op.result.dtype.kind == "c":
            handles[op.result] = _complex_constant(op)
            continue
        if op.kind is ops.convolution:
            handles[op.result] = _convolution(op, [handles[x] for x in op.operands])
            continue
        if op.kind is ops.fft:
            handles.update(zip(op.results, _fft(op, handles), strict=True))
            continue
        name, attributes = SPELLINGS[op.kind](op)
        new = ir.Operation.create(
            f"stablehlo.{name}",
            results=types_of(op.results),
            operands=[handles[operand] for operand in op.operands],
            attributes={key: ir.Attribute.parse(text) for key, text in attributes.items()},
            regions=len(op.regions),
            loc=op.origin.outermost.location if in_their_places and op.origin else None,
        )
        write_regions(op, new, handles, special, in_their_places=in_their_places)
        handles.update(zip(op.results, new.results, strict=True))
    return [handles[result] for result in block.results]


def write_regions(
    op: Op,
    new: Any,
    handles: dict[Value, Any],
    special: Special | None = None,
    *,
    in_their_places: bool = False,
) -> None:
    """Fill the empty regions of an MLIR op with those of ours, as `write` would."""
    for ours, theirs in zip(op.regions, new.regions, strict=True):
        entry = theirs.blocks.append(*types_of(ours.arguments))
        handles.update(zip(ours.arguments, entry.arguments, strict=True))
        with ir.InsertionPoint(entry):
            results = write(ours, handles, special, in_their_places=in_their_places)
            ir.Operation.create("stablehlo.return", operands=results)


def _fft(op: Op, handles: Mapping[Value, Any]) -> list[Any]:
    """StableHLO transforms the last axes, and takes complex numbers where we take their parts."""
    rank, kind = len(op.operands[0].shape), "I" * op["inverse"] + "R" * bool(op["real"]) + "FFT"
    assert op["axes"] == tuple(range(rank - len(op["axes"]), rank))

    def joined_type(parts: Sequence[Value]) -> list[Any]:
        dtype = np.result_type(parts[0].dtype, np.complex64) if parts[1:] else parts[0].dtype
        return types_of([Value(TileType(parts[0].shape, dtype))])

    operands = [handles[x] for x in op.operands]
    if operands[1:]:
        operands = ir.Operation.create(
            "stablehlo.complex", joined_type(op.operands), operands
        ).results
    attributes = {
        "fft_type": ir.Attribute.parse(f"#stablehlo<fft_type {kind}>"),
        "fft_length": ir.Attribute.parse(_array(ops.signal_shape(op)[op["axes"][0] :])),
    }
    new = ir.Operation.create(
        "stablehlo.fft", joined_type(op.results), [*operands], attributes
    ).result
    if len(op.results) == 1:
        return [new]
    types = types_of(op.results[:1])
    return [ir.Operation.create(f"stablehlo.{x}", types, [new]).result for x in ("real", "imag")]


def _convolution(op: Op, operands: Sequence[Any]) -> Any:
    """StableHLO has no axis for groups, so they merge with the channels."""
    b, (batch, groups, outputs, *space) = Builder(x.type for x in op.operands), op.result.shape
    data, taps = b.block.arguments
    handles, inputs = dict(zip((data, taps), operands, strict=True)), taps.shape[1]
    data = b.reshape(data, (batch, groups * inputs, *data.shape[3:]))
    taps = b.transpose(taps, (1, 0, *range(2, len(taps.shape))))
    taps = b.reshape(taps, (inputs, groups * outputs, *taps.shape[3:]))
    axes = "".join(f", {axis}" for axis in range(len(space)))
    attributes = {
        "dimension_numbers": f"#stablehlo.conv<[b, f{axes}]x[i, o{axes}]->[b, f{axes}]>",
        "window_strides": _array(op["steps"]),
        "rhs_dilation": _array(op["dilations"]),
        "feature_group_count": f"{groups} : i64",
        "batch_group_count": "1 : i64",
    }
    merged = ir.Operation.create(
        "stablehlo.convolution",
        types_of([Value(TileType((batch, groups * outputs, *space), op.result.dtype))]),
        write(b.finish([data, taps]), handles),
        {key: ir.Attribute.parse(text) for key, text in attributes.items()},
    )
    return ir.Operation.create("stablehlo.reshape", types_of(op.results), [merged.result]).result


def _complex_constant(op: Op) -> Any:
    """MLIR's bindings cannot hold a complex attribute, so the number is made from its parts."""
    b, array = Builder(), op["value"].array
    parts = [b(ops.constant, value=Literal(np.array(part))) for part in (array.real, array.imag)]
    operands = write(b.finish(parts), {})
    return ir.Operation.create("stablehlo.complex", types_of(op.results), operands).result


def types_of(values: Iterable[Value]) -> list[Any]:
    return [ir.Type.parse(_tensor(value.tile)) for value in values]


def custom_call(
    target: str,
    operands: Sequence[Any],
    types: Sequence[Any],
    attributes: Mapping[str, str | int],
    aliases: Mapping[int, int],
    *,
    typed: bool = True,
) -> list[Any]:
    """A call on arrays in row-major order: through XLA's typed FFI, or with attributes as text.

    It has no side effect, so XLA may merge equal calls, drop unused ones, and hoist them out of
    loops. All that is right for a kernel, whose results depend on its operands alone.
    """
    i32 = ir.IntegerType.get_signless(32)
    config = ir.DictAttr.get(
        {
            name: ir.StringAttr.get(x) if isinstance(x, str) else ir.IntegerAttr.get(i32, x)
            for name, x in attributes.items()
        }
    )

    def layouts(of: Iterable[Any]) -> Any:
        orders = (np.arange(type.rank, dtype=np.int64)[::-1].copy() for type in of)
        return ir.ArrayAttr.get(
            [ir.DenseIntElementsAttr.get(order, type=ir.IndexType.get()) for order in orders]
        )

    shared = (
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{j if len(types) > 1 else ''}], "
        f"operand_index = {k}, operand_tuple_indices = []>"
        for k, j in aliases.items()
    )
    call = ir.Operation.create(
        "stablehlo.custom_call",
        results=list(types),
        operands=list(operands),
        attributes={
            "call_target_name": ir.StringAttr.get(target),
            "api_version": ir.IntegerAttr.get(i32, 4 if typed else 1),
            "backend_config": config
            if typed
            else ir.StringAttr.get(str(config) if attributes else ""),
            "output_operand_aliases": ir.Attribute.parse(f"[{', '.join(shared)}]"),
            "operand_layouts": layouts(operand.type for operand in operands),
            "result_layouts": layouts(types),
        },
    )
    return _kept_apart(call.results)


def _kept_apart(results: Sequence[Any]) -> list[Any]:
    """The results of a call, such that XLA cannot make the call's own tuple a loop body's root.

    Its loop passes take a root for a `tuple` op without checking. If the root is a call, they see
    operand k as carry k coming round unchanged, and hoist the call: the loop then never ends. A
    barrier on one result prevents that, and XLA removes barriers once those passes are done.
    """
    *others, last = results
    if others:
        last = ir.Operation.create("stablehlo.optimization_barrier", [last.type], [last]).result
    return [*others, last]


def replace_uses_from(old: Any, new: Any, first: Any) -> None:
    """Replace the uses of `old` from the op `first` on. Earlier users are about to become dead."""
    for use in list(old.uses):
        user = outer = use.owner.operation
        while outer is not None and outer.attached and outer.block != first.block:
            outer = outer.parent if outer.name != "func.func" else None
        if outer is not None and not outer.is_before_in_block(first):
            user.operands[use.operand_number] = new


def is_unused(op: Any) -> bool:
    return not any(next(iter(result.uses), None) for result in op.results)
