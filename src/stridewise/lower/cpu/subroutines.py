"""Loops that are emitted once, however many steps of a kernel run them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from stridewise.ir import Builder, Op, Rewriter, Value, ops
from stridewise.lower.frame import Frame
from stridewise.transform.canonicalize import CANONICALIZE
from stridewise.transform.floats.contract import contract


class Subroutines:
    """The subroutines of a kernel. They stand at its start, where every step can see them."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._kernel = builder, builder.block
        self._known: dict[Hashable, Value] = {}

    def call(self, emit: Callable[..., None], *arguments: Any, **marks: bool) -> None:
        """Call the code that `emit(frame, *arguments)` writes.

        The values among the arguments, and in their tuples and dataclasses, are passed at run time.
        All else is compiled in, so calls that agree on it share their code. Its products are
        fused into the sums that use them.
        """
        passed: list[Value] = []

        def passing(value: Value) -> Hashable:
            passed.append(value)
            return value.type

        if (key := (emit, _mapped(arguments, passing))) not in self._known:
            b = Rewriter(CANONICALIZE)
            b.block.arguments = [Value(value.type) for value in passed]
            parameters = iter(b.block.arguments)
            emit(Frame(b), *_mapped(arguments, lambda _: next(parameters)))
            self._kernel.ops.insert(0, op := Op(ops.subroutine, [], marks, [contract(b.block)]))
            self._known[key] = op.result
        self._builder.emit(ops.call, self._known[key], *passed)


def _mapped(x: Any, change: Callable[[Value], object]) -> Any:
    if isinstance(x, Value):
        return change(x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return dataclasses.replace(x, **{k: _mapped(y, change) for k, y in vars(x).items()})
    return tuple(_mapped(y, change) for y in x) if isinstance(x, tuple) else x
