"""A program as it looks at each stage of the compiler."""

from __future__ import annotations

from collections.abc import Callable

from jaxlib.mlir import ir

from stridewise import frontend, pipeline, splice
from stridewise.errors import UnsupportedError
from stridewise.exclusion import exclusive
from stridewise.ir import Block, to_text
from stridewise.runtime import machine


def _llvm(region: Block) -> str:
    return pipeline.llvm(region, pipeline.host_target())


_OF_A_REGION: dict[str, Callable[[Block], str]] = {
    "loops": lambda region: to_text(pipeline.nests(region, pipeline.host_target()).function),
    "llvm": _llvm,
    "asm": lambda region: machine.compile_assembly(_llvm(region), machine.host()),
}


def emit(source: bytes, file: str, name: str | None, stage: str) -> str:
    """The IR is of the whole function. Later stages are of each region that we can compile."""
    module = frontend.parse_module(source, file)
    function, callees = frontend.function_named(module, name, file), frontend.functions(module)
    with exclusive(), module.context, ir.Location.unknown():
        if stage == "ir":
            return to_text(frontend.read(function, callees, file).function)
        _, found = splice.partition(function, callees, file, everything=True)
        if not found.regions:
            why = "".join(f"; {left.op.origin.name}: {left.reason}" for left in found.left[:1])
            raise UnsupportedError(f"{file}: no part of it becomes our code{why}")
        return "\n".join(_OF_A_REGION[stage](region.function) for region in found.regions)
