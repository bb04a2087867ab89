"""A large piece of a task as a function of its own, which LLVM can compile beside the rest.

1. The values that the piece captures become parameters.
2. A buffer that was carved from a larger one is carved again, so that all of a task's rings still
   share one register for their addresses.
3. The task's scratch and its local arrays are promised to overlap nothing else, unless some other
   parameter might point into them. No promise is made for a buffer from outside the task: other
   threads use it too, and another such buffer may be a part of it.
"""

from __future__ import annotations

from stridewise.backend.llvm.control import emit_block
from stridewise.backend.llvm.writer import LIGHT, Function
from stridewise.ir import Block, Buffer, Op, ops


def emit_outlined(f: Function, op: Op) -> None:
    (region,), inner = op.regions, Function(f.module)
    if sum(1 for _ in region.walk()) < op["least"]:
        emit_block(f, region)
        return
    makers = (value.op for value in region.captures() if value.op)
    carves = [x for x in makers if x.kind is ops.carve and x.operands[0] in f.names]
    body = Block(ops=[*carves, *region.ops])
    passed = inner.take_literals(f, body.captures())
    inner.names |= {value: inner.fresh() for value in passed}
    own = {x for x in passed if isinstance(x.type, Buffer) and x not in f.outside}
    if not all(x is f.scratch or (x.op and x.op.kind is ops.local) for x in own):
        own.clear()
    inner.scratch, inner.outside = f.scratch if f.scratch in own else None, f.outside
    parameters = [f"ptr noalias {inner.names[x]}" if x in own else inner.typed(x) for x in passed]
    emit_block(inner, body)
    marks = LIGHT * op.attributes.get("is_light", False)
    name = inner.finish_once("piece", ", ".join(parameters), f"noinline {marks}")
    f.do(f"call void {name}({', '.join(map(f.typed, passed))})")
