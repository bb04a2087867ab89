"""Queries and edits of MLIR calls and loops, which expose the ops that we want to replace."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxlib.mlir import ir

from stridewise.frontend.origin import has_place
from stridewise.frontend.translations import TRANSLATIONS, translation_of

_SYMBOL = re.compile(r'@(?:"([^"]*)"|([\w$.]+))')


def _children(parent: Any) -> list[Any]:
    return [op.operation for region in parent.regions for block in region for op in block]


def nested_ops(parent: Any) -> Iterator[Any]:
    """All ops within an op, each before those in its regions."""
    for op in _children(parent):
        yield op
        if len(op.regions):
            yield from nested_ops(op)


def callee_of(op: Any, callees: Mapping[str, Any]) -> Any:
    """The function that an op calls, or None. A call with extra attributes is not a plain call."""
    if op.name != "func.call" or len(op.attributes) > 1:
        return None
    callee = callees.get(op.attributes["callee"].value)
    return callee if callee is not None and len(callee.regions[0].blocks) == 1 else None


def is_pure(op: Any, callees: Mapping[str, Any]) -> bool:
    """Whether an op is known to have no effect but its results."""
    callee = callee_of(op, callees)
    known = callee is not None or translation_of(op) is not None or op.name.endswith(".return")
    return known and all(is_pure(inner, callees) for inner in _children(callee or op))


def mentioned_symbols(module: Any) -> set[str]:
    """The names that any attribute of any op refers to."""
    names: set[str] = set()
    for op in nested_ops(module.operation):
        if op.name not in TRANSLATIONS:
            for attribute in (op.attributes[k].attr for k in range(len(op.attributes))):
                names.update(a or b for a, b in _SYMBOL.findall(str(attribute)))
    return names


def inline_call(call: Any, callee: Any) -> None:
    copy = callee.clone(ip=ir.InsertionPoint(call)).operation
    (block,) = copy.regions[0].blocks
    for argument, operand in zip(block.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *body, last = (op.operation for op in block)
    for op in body:
        op.move_before(call)
        for each in op, *nested_ops(op):
            if not has_place(each):
                each.location = call.location
    for result, value in zip(call.results, last.operands, strict=True):
        result.replace_all_uses_with(value)
    copy.erase()
    call.erase()


def forward_invariants(function: Any) -> None:
    """Let loops use directly the values that they carry unchanged."""
    for loop in (op for op in nested_ops(function) if op.name == "stablehlo.while"):
        test, body = (region.blocks[0] for region in loop.regions)
        yielded = list(body.operations[len(body.operations) - 1].operands)
        for k, initial in enumerate(loop.operands):
            if yielded[k] == body.arguments[k]:
                for value in test.arguments[k], body.arguments[k], loop.results[k]:
                    value.replace_all_uses_with(initial)


def is_fully_manual(computation: Any) -> bool:
    """Whether a `shard_map` leaves XLA no axis of its mesh to shard along."""
    manual = set(re.findall(r'"([^"]*)"', str(computation.attributes["manual_axes"])))
    module = computation
    while module.parent is not None:
        module = module.parent
    shardings = str(computation.attributes["in_shardings"]) + str(
        computation.attributes["out_shardings"]
    )
    named = {a or b for a, b in _SYMBOL.findall(shardings)}
    meshes = [
        str(op.attributes["mesh"])
        for op in _children(module)
        if op.name == "sdy.mesh" and (op.attributes["sym_name"].value in named or not named)
    ]
    axes = re.findall(r'"([^"]*)"=(\d+)', shardings if "mesh<" in shardings else " ".join(meshes))
    return all(name in manual or size == "1" for name, size in axes)
