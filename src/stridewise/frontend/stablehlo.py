"""Reading a StableHLO function into the IR. Calls are inlined, and unknown ops become opaque."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from stridewise.errors import InputError, VerificationError
from stridewise.frontend import matrices  # noqa: F401  (it adds its translations)
from stridewise.frontend.calls import callee_of, inline_call, nested_ops
from stridewise.frontend.origin import Origin
from stridewise.frontend.source import functions, new_context
from stridewise.frontend.translations import SourceOp, translation_of, type_of
from stridewise.ir import Block, Builder, TileType, Value, ops

MOST_OPS = 1_000_000  # once calls are inlined
DEEPEST = 150  # the limit on the nesting of regions and calls together


@dataclass(frozen=True)
class Program:
    """A function in our IR. Its blocks mirror the source's, so that edits can be made there."""

    function: Block
    handles: dict[Value, Any]  # the source's value, for each of ours that is not inside a call
    terminators: dict[Block, Any]


def read(function: Any, callees: Mapping[str, Any], file: str) -> Program:
    reader = _Reader(callees, file)
    reader.check_size(function, ())
    return Program(
        reader.region(function.regions[0].blocks[0], {}, ()), reader.handles, reader.terminators
    )


def inline_all(function: Any, callees: Mapping[str, Any], file: str) -> None:
    """Replace, in the source, every call with the callee's ops."""
    _Reader(callees, file).check_size(function, ())
    while calls := [op for op in nested_ops(function) if callee_of(op, callees) is not None]:
        for call in calls:
            inline_call(call, callee_of(call, callees))


class _Reader:
    def __init__(self, callees: Mapping[str, Any], file: str) -> None:
        self.callees, self.file = callees, file
        self.builder = Builder(share=False)
        self.handles: dict[Value, Any] = {}
        self.terminators: dict[Block, Any] = {}
        self.sizes: dict[Any, int] = {}

    def check_size(self, parent: Any, outer: tuple[Any, ...]) -> int:
        """Count the ops after inlining, and refuse what is recursive, too deep or too large."""
        if parent in outer or len(outer) > DEEPEST:
            cause = "is recursive" if parent in outer else f"nests more than {DEEPEST} deep"
            raise InputError(f"{Origin(parent, (), self.file).place}: the program {cause}")
        if parent not in self.sizes:
            size = 0
            for op in (op.operation for region in parent.regions for b in region for op in b):
                inner = callee_of(op, self.callees) or (op if len(op.regions) else None)
                size += 1 if inner is None else 1 + self.check_size(inner, (*outer, parent))
            if size > MOST_OPS:
                raise InputError(f"{self.file}: more than {MOST_OPS} ops once calls are inlined")
            self.sizes[parent] = size
        return self.sizes[parent]

    def region(self, source: Any, values: dict[Any, Value], calls: tuple[Any, ...]) -> Block:
        with self.builder.region(type_of(a.type) for a in source.arguments) as block:
            self.define(source.arguments, block.arguments, values, calls)
            block.results = self.body(source, values, calls)
        if len(source.operations):
            self.terminators[block] = source.operations[len(source.operations) - 1].operation
        return block

    def define(
        self,
        sources: Sequence[Any],
        ours: Sequence[Value],
        values: dict[Any, Value],
        calls: tuple[Any, ...],
    ) -> None:
        for source, value in zip(sources, ours, strict=True):
            values[source] = value
            if not calls:
                self.handles.setdefault(value, source)

    def body(self, source: Any, values: dict[Any, Value], calls: tuple[Any, ...]) -> list[Value]:
        for op in (op.operation for op in source):
            try:
                operands = [values[operand] for operand in op.operands]
            except KeyError:
                place = Origin(op, calls, self.file).place
                raise InputError(f"{place}: {op.name} uses a value before its definition") from None
            if op.name.endswith(".return"):
                return operands
            if (callee := callee_of(op, self.callees) or _decomposition(op)) is not None:
                (entry,) = callee.regions[0].blocks
                inner = dict(zip(entry.arguments, operands, strict=True))
                results: Sequence[Value] = self.body(entry, inner, (*calls, op))
            else:
                blocks = [block for region in op.regions for block in region]
                regions = [self.region(block, values, calls) for block in blocks]
                self.builder.origin = Origin(op, calls, self.file)
                results = self.translate(op, operands, regions)
            self.define(op.results, results, values, calls)
        return []

    def translate(self, op: Any, operands: list[Value], regions: list[Block]) -> Sequence[Value]:
        types = [type_of(result.type) for result in op.results]
        tiles = [type for type in types if isinstance(type, TileType)]
        modelled = tiles == types and all(isinstance(x.type, TileType) for x in operands)
        if modelled and (translation := translation_of(op)):
            try:
                found = translation(self.builder, SourceOp(op, operands, regions, tiles))
            except VerificationError:
                pass  # a form of the op that we do not model, such as arithmetic on 8-bit floats
            else:
                results = [found] if isinstance(found, Value) else found
                if [result.type for result in results] == types:
                    return results
        return self.builder.emit(
            ops.opaque, *operands, regions=regions, name=op.name, types=tuple(types)
        )


def _decomposition(op: Any) -> Any:
    """For an elementwise op of CHLO, a function that says the same in StableHLO."""
    if not op.name.startswith("chlo.") or len(op.attributes) or len(op.results) != 1:
        return None
    module = _legalized(op.name, tuple(str(x.type) for x in op.operands), str(op.result.type))
    return module and functions(module)["main"]


@functools.lru_cache(maxsize=64)
def _legalized(name: str, operands: tuple[str, ...], result: str) -> Any:
    names = [f"%x{k}" for k in range(len(operands))]
    parameters = ", ".join(f"{x}: {type}" for x, type in zip(names, operands, strict=True))
    text = f"""func.func @main({parameters}) -> {result} {{
        %y = "{name}"({", ".join(names)}) : ({", ".join(operands)}) -> {result} loc(unknown)
        return %y : {result} }}"""
    with _shared_context():
        try:
            module = ir.Module.parse(text)
            pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
            passmanager.PassManager.parse(pipeline).run(module.operation)
        except ir.MLIRError:
            return None
    return None if "chlo." in str(module) else module


@functools.cache
def _shared_context() -> Any:
    stablehlo.register_stablehlo_passes()
    return new_context()
