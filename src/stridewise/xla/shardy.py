"""Asking Shardy, XLA's pass that propagates shardings, how each value of a function will lie.

It runs on a copy of the module. So our layouts are those that `jax.jit` would give the same values.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy

from stridewise import frontend
from stridewise.ir import Block, Op, TileType, Value, ops
from stridewise.transform.sharding import Layout, Mesh

# This attribute marks a function that is called where some axes of the mesh are manual already.
IN_SHARD_MAP = "stridewise.in_shard_map"
_NUMBER = "stridewise.number"  # tells the ops of the function in the copy
_CONSTRAINT = "sdy.sharding_constraint"


class NamedMesh(NamedTuple):
    """One of a module's meshes."""

    symbol: str
    names: tuple[str, ...]
    mesh: Mesh

    def attribute(self, layouts: Sequence[Layout]) -> Any:
        """The shardings of values with these layouts."""

        def quoted(axes: Sequence[int]) -> str:
            return "{" + ", ".join(str(ir.StringAttr.get(self.names[k])) for k in axes) + "}"

        each = (f"<@{self.symbol}, [{', '.join(map(quoted, x))}]>" for x in layouts)
        return ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(each)}]>")

    @property
    def all_axes(self) -> Any:
        return sdy.ManualAxesAttr.get([ir.StringAttr.get(name) for name in self.names])


def _module_of(op: Any) -> Any:
    return op if op.parent is None else _module_of(op.parent)


def _meshes(module: Any) -> Iterator[NamedMesh]:
    """Those of several devices, whose order is the usual one."""
    for op in (op.operation for op in module.regions[0].blocks[0]):
        if op.name == "sdy.mesh" and not (mesh := sdy.MeshAttr(op.attributes["mesh"])).device_ids:
            axes = [*map(sdy.MeshAxisAttr, mesh.axes)]
            shape = Mesh(tuple(axis.size for axis in axes))
            if len(shape.shards) > 1:
                yield NamedMesh(op.attributes["sym_name"].value, tuple(x.name for x in axes), shape)


def mesh_of(function: Any) -> NamedMesh | None:
    if IN_SHARD_MAP in function.attributes:
        return None
    return next(_meshes(_module_of(function.operation)), None)


def layouts_of(function: Any, program: frontend.Program, mesh: NamedMesh) -> dict[Value, Layout]:
    """The layout of each value of the program read from a function, if it is a plain one.

    There are none if the function is called with several shardings, as it has only one body.
    """
    # None is for a sharding that we cannot express. To guess a layout would move that array.
    module, found = _module_of(function.operation), dict[Value, Layout | None]()
    symbols = {x.symbol for x in _meshes(module) if x[1:] == mesh[1:]}
    sources = {op: k for k, op in enumerate((function.operation, *frontend.nested_ops(function)))}
    if (shardings := _propagated(module, sources)) is None:
        return {}

    def note(value: Value, sharding: Any) -> None:
        if isinstance(value.type, TileType):
            layout = _layout(sharding, value, symbols, mesh.names)
            found[value] = layout and mesh.mesh.without_idle_axes(value.shape, layout)

    for k, value in enumerate(program.function.arguments):
        for sharding in shardings.get(-1 - k, []):
            note(value, sharding)
    for _, group in itertools.groupby(_in_order(program.function), lambda op: op.origin.outermost):
        *inner, last = group  # One op of the source may have become several.
        source = last.origin.outermost
        own = [source.attributes["sharding"]] if _is_closed_constraint(source) else None
        made = {program.handles.get(x): x for op in (*inner, last) for x in op.results}
        known = own or shardings.get(sources[source], [])
        for result, sharding in zip(source.results, known, strict=False):
            if result in made:
                note(made[result], sharding)
        for op in (*inner, last):
            _infer(op, last, found)
    return {value: layout for value, layout in found.items() if layout is not None}


def _is_closed_constraint(op: Any) -> bool:
    """Whether an op is a `with_sharding_constraint` that leaves no axis unconstrained."""
    if op.name != _CONSTRAINT:
        return False
    dimensions = sdy.TensorShardingAttr(op.attributes["sharding"]).dimension_shardings
    return all(sdy.DimensionShardingAttr(x).is_closed for x in dimensions)


def _in_order(block: Block) -> Iterator[Op]:
    """All ops, such that those made from one op of the source stay together."""
    yield from block.ops
    for region in (region for op in block.ops for region in op.regions):
        yield from _in_order(region)


def _infer(op: Op, last: Op, found: dict[Value, Layout | None]) -> None:
    """Give a layout to what Shardy has not seen: arguments of regions, and steps of a translation.

    The layout of a value that is neither an input nor a result only guides choices: any is right.
    """
    for region in op.regions:
        carried = op.results if op.kind is ops.while_ else ()
        found.update(
            (x, found[y]) for x, y in zip(region.arguments, carried, strict=False) if y in found
        )
        found.update(
            (x, ()) for x in region.arguments if isinstance(x.type, TileType) and not x.shape
        )
    is_hidden = op is not last or not op.origin.outermost.operands or op.kind is ops.broadcast
    for value in (x for x in op.results if x not in found and isinstance(x.type, TileType)):
        alike = (x for x in (*op.operands, *last.results) if x in found and x.shape == value.shape)
        if is_hidden or op.kind.elementwise or not value.shape:
            found[value] = next((found[x] for x in alike), ((),) * len(value.shape))


def _layout(sharding: Any, value: Value, symbols: set[str], names: Sequence[str]) -> Layout | None:
    if sharding is None:
        return ((),) * len(value.shape)
    sharding = sdy.TensorShardingAttr(sharding)
    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    axes = [[*map(sdy.AxisRefAttr, dimension.axes)] for dimension in dimensions]
    if sharding.unreduced_axes or any(x.sub_axis_info for each in axes for x in each):
        return None
    if not any(axes):  # A callback's result is on one device, and its sharding lists no dimensions.
        return ((),) * len(value.shape)
    if str(sharding.mesh_or_ref).removeprefix("@") not in symbols:
        return None
    return tuple(tuple(names.index(axis.name) for axis in each) for each in axes)


def _propagated(module: Any, sources: dict[Any, int]) -> dict[int, list[Any]] | None:
    """The shardings of the results of these ops, by their numbers.

    Op 0 is the function, and its arguments count down from -1. Shardy copies a function for each
    of its callers. If the arguments of those copies differ, the result is None.
    """
    for op, number in sources.items():
        op.attributes[_NUMBER] = _number(number)
    copy = module.clone(ip=False).operation
    for op in sources:
        del op.attributes[_NUMBER]
    try:
        _expose(next(x for x in frontend.nested_ops(copy) if _NUMBER in x.attributes))
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(copy)
        tagged = (op for op in frontend.nested_ops(copy) if _NUMBER in op.attributes)
        pairs = [(op.attributes[_NUMBER].value, _shardings(op)) for op in tagged]
        found = dict(pairs)
        return found if all(str(found[k]) == str(own) for k, own in pairs if k < 0) else None
    finally:
        copy.erase()


def _number(number: int) -> Any:
    return ir.IntegerAttr.get(ir.IndexType.get(), number)


def _expose(function: Any) -> None:
    """Shardy rebuilds functions and drops constraints, so number their values on ops it keeps."""

    def pass_through(value: Any, number: Any, place: Any) -> None:
        if isinstance(frontend.type_of(value.type), TileType):
            marks = {_NUMBER: number}
            op = ir.Operation.create(
                "stablehlo.maximum", [value.type], 2 * [value], marks, ip=place
            )
            value.replace_all_uses_except(op.result, op)

    block = function.regions[0].blocks[0]
    for k, argument in enumerate(block.arguments):
        pass_through(argument, _number(-1 - k), ir.InsertionPoint.at_block_begin(block))
    for op in [*frontend.nested_ops(function)]:
        if op.name == _CONSTRAINT and not _is_closed_constraint(op):
            pass_through(op.result, op.attributes[_NUMBER], ir.InsertionPoint.after(op))
            del op.attributes[_NUMBER]


def _shardings(op: Any) -> list[Any]:
    """None stands for a value that is not sharded."""
    for name in "out_shardings", "sdy.sharding":
        if name in op.attributes:
            return [*sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings]
    return [None] * len(op.results)
