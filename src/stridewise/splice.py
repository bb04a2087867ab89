"""Replacing the regions of an MLIR function with calls to our kernels."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir

from stridewise import frontend, pipeline
from stridewise.backend import stablehlo
from stridewise.errors import Error, UnsupportedError
from stridewise.exclusion import exclusive
from stridewise.ir import Block, Op, Value, ops
from stridewise.loops import Aliases
from stridewise.passes.partition import Partition, Region


def partition(
    function: Any, callees: Mapping[str, Any], file: str, *, everything: bool, local: bool = True
) -> tuple[frontend.Program, Partition]:
    """Lay a function open, in place, and divide it. Not `local` means that XLA may shard it."""
    frontend.inline_all(function, callees, file)
    frontend.forward_invariants(function)
    program = frontend.read(function, callees, file)
    return program, Partition(
        program.function,
        lambda op: op.origin.outermost,
        _may_enter,
        everything=everything,
        local=local,
    )


def _may_enter(op: Op) -> bool:
    """Loops and branches, and a `shard_map` in which each device has its arrays to itself."""
    if op.kind is not ops.opaque:
        return op.kind in (ops.while_, ops.case) and not op.origin.calls
    if op["name"] == "sdy.manual_computation":
        return frontend.is_fully_manual(op.origin.op)
    return op["name"] in ("stablehlo.while", "stablehlo.case")


def _refuse_leftovers(program: frontend.Program, found: Partition, local: bool) -> None:
    def is_ours(op: Op) -> bool:
        return bool(op.origin.name.endswith("@stridewise") or (op.regions and _may_enter(op)))

    left = [(left.op, left.reason) for left in found.left if not is_ours(left.op)]
    if not local:
        sharded = "XLA shards this program automatically; use `shard_map`"
        idle = (ops.opaque, ops.constant)
        left += [(op, sharded) for op in program.function.ops if op.kind not in idle]
    for op, reason in left:
        raise UnsupportedError(
            f"{op.origin.place}: {op.origin.name} cannot run as our code: {reason}. "
            "With fallback=True, XLA runs it."
        )


def compile_function(
    function: Any,
    callees: Mapping[str, Any],
    file: str,
    *,
    fallback: bool,
    local: bool = True,
    donated: Sequence[int] = (),
) -> None:
    with exclusive():
        program, found = partition(function, callees, file, everything=not fallback, local=local)
        if not fallback:
            _refuse_leftovers(program, found, local)
        handles, heirs = dict(program.handles), _heirs(program.function, donated)
        for region in found.regions:
            aliases = _aliases(region, heirs)
            if key := _load(region, aliases, fallback):
                _replace(region, key, aliases, program, handles)
        for op in reversed(list(frontend.nested_ops(function))):
            if len(op.results) and stablehlo.is_unused(op) and frontend.is_pure(op, callees):
                op.erase()


def _heirs(function: Block, donated: Sequence[int]) -> dict[Value, Value]:
    """What XLA wants in the memory of each donated argument, and of each carry of its loops.

    A call that takes the one and makes the other is followed by a copy, unless it shares them too.
    """
    heirs, free = {}, list(function.results)
    for argument in (function.arguments[k] for k in donated):
        if result := next((value for value in free if value.type == argument.type), None):
            free.remove(result)
            heirs[argument] = result
    for op in function.walk():
        if op.regions and op.origin.name == "stablehlo.while":
            heirs.update(zip(op.regions[1].arguments, op.regions[1].results, strict=True))
    return heirs


def _aliases(region: Region, heirs: Mapping[Value, Value]) -> Aliases:
    pairs = ((k, heirs.get(value)) for k, value in enumerate(region.inputs) if value.tile.size)
    owners = {region.outputs.index(heir): k for k, heir in pairs if heir in region.outputs}
    return {k: j for j, k in owners.items()}


def _load(region: Region, aliases: Aliases, fallback: bool) -> str | None:
    from stridewise.runtime import bridge  # brings in JAX, which dividing a program does not need

    function, target = region.function, pipeline.host_target()
    try:
        key = pipeline.kernel_key(function, target, aliases)
        bridge.load_kernel(key, lambda: pipeline.llvm(function, target, aliases=aliases))
    except Exception as fault:
        message = (
            f"{function.ops[-1].origin.place}: a fault in Stridewise's compiler ({fault!r}); "
            "please report it, with this program"
        )
        if not fallback:
            raise Error(message) from fault
        warnings.warn(f"{message}. XLA runs this part instead.", RuntimeWarning, stacklevel=2)
        return None
    return key


def _replace(
    region: Region, key: str, aliases: Aliases, program: frontend.Program, handles: dict[Any, Any]
) -> None:
    from stridewise.runtime import bridge

    before = region.before.origin.outermost if region.before else program.terminators[region.block]
    with ir.InsertionPoint(before), region.function.ops[-1].origin.outermost.location:
        old = [handles[value] for value in region.outputs]
        call = stablehlo.custom_call(
            bridge.TARGET,
            [handles[v] for v in region.inputs],
            [v.type for v in old],
            {bridge.KEY_ATTRIBUTE: key},
            aliases,
        )
    for value, replaced, result in zip(region.outputs, old, call.results, strict=True):
        stablehlo.replace_later_uses(replaced, result, call)
        handles[value] = result
