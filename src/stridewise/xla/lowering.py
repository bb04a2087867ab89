"""Compiling while JAX lowers: each marked `jit`, and under `sw.install` each whole program.

JAX first lowers the function as usual, and we then edit the StableHLO that it made. Only the
outermost function is compiled, as it takes in all the functions that it calls.
"""

from __future__ import annotations

import contextlib
import contextvars
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir

from stridewise import frontend
from stridewise.pipeline.options import PLAIN_XLA, Options
from stridewise.xla import constants, cpu_calls, internals, shardy, splice
from stridewise.xla.platforms import on_platforms
from stridewise.xla.scopes import setting

# A mark holds the options, then the function's own name.
_MARK = re.compile(
    r"stridewise\.(only\.)?(deterministic\.)?(?:tuned_(\w+)\.)?(\w+)\.(\w+)\.(.*)", re.DOTALL
)
_suspended = contextvars.ContextVar("suspended", default=False)

# The kernels of each module, which stay loaded while it lives. An executable holds its own.
_kernels: weakref.WeakKeyDictionary[Any, list[object]] = weakref.WeakKeyDictionary()
# A function that XLA may shard waits for the rest of its module, which decides its shardings.
_waiting: weakref.WeakKeyDictionary[Any, list[Callable[[Any], None]]] = weakref.WeakKeyDictionary()


def _no_watcher(
    module: Any, function: Any, name: str, options: Options
) -> contextlib.AbstractContextManager[splice.Observer | None]:
    return contextlib.nullcontext()


watcher = _no_watcher  # Each function is compiled within this context; see `report/runs.py`.
_is_watched = contextvars.ContextVar("is_watched", default=True)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """What this thread lowers meanwhile is timed by us, so no watcher may slow it down."""
    return setting(_is_watched, False)


def marked_name(name: str, options: Options) -> str:
    """The name that makes a `jit` ours. JAX keeps a name through every transformation."""
    strict = "" if options.fallback else "only."
    ordered = "deterministic." if options.deterministic else ""
    tuned = options.schedules and f"tuned_{options.schedules}."
    return f"stridewise.{strict}{ordered}{tuned}{options.target}.{options.warp_broadcast}.{name}"


def _read_mark(name: str) -> tuple[str, Options] | None:
    mark = _MARK.fullmatch(name)
    if not mark:
        return None
    strict, ordered, schedules, target, warp_broadcast, name = mark.groups("")
    return name, Options(
        not strict, target, warp_broadcast, schedules=schedules, deterministic=bool(ordered)
    )


def suspended() -> contextlib.AbstractContextManager[None]:
    """What this thread lowers meanwhile stays as JAX wrote it."""
    return setting(_suspended, True)


def lower_jit(name: str, site: internals.LoweredCall, lower: Callable[..., Any]) -> Any:
    """Lower a call of a `jit`. If that is marked, point the call at a compiled copy."""
    mark = None if _suspended.get() else _read_mark(name)
    if mark and site.is_exported:  # it may run in a process that has none of our kernels
        return lower(name=mark[0])
    options = mark and on_platforms(mark[1], site.platforms)
    if not mark or not options:
        return lower()
    with suspended():
        results = lower()
    if options.schedules == PLAIN_XLA:
        return results
    if (call := _last_call()) is None:
        moved = internals.MovedError("this release of JAX does not lower a jit to a call")
        moved.report(fallback=options.fallback)
        return results
    # JAX shares a lowered function among all its callers, marked or not, so edit a copy.
    callee = frontend.functions(site.module)[call.attributes["callee"].value]
    copy = callee.clone(ip=ir.InsertionPoint(site.module.body)).operation
    symbol = site.symbols.insert(copy)
    call.attributes["callee"] = ir.FlatSymbolRefAttr.get(symbol.value)
    if not (call.parent.name == "func.func" and frontend.is_public(call.parent)):
        copy.attributes[cpu_calls.NESTED] = ir.UnitAttr.get()
    if site.in_shard_map:
        copy.attributes[shardy.IN_SHARD_MAP] = ir.UnitAttr.get()
    hidden, is_local = site.constants, site.is_local

    def compile_in(module: Any) -> None:
        with constants.known(copy, hidden):
            _compile(copy, module, mark[0], options, is_local, call.operands)

    if is_local:
        compile_in(site.module)
    else:
        _waiting.setdefault(site.module, []).append(compile_in)
    return results


def finish_module(module: Any) -> None:
    for compile_in in _waiting.pop(module, ()):
        with module.context, ir.Location.unknown():
            compile_in(module)


def _last_call() -> Any:
    emitted = ir.InsertionPoint.current.block.operations
    return next(
        (op.operation for op in reversed(emitted) if op.operation.name == "func.call"), None
    )


def lower_program(program: internals.Program, lower: Callable[[], Any], given: Options) -> None:
    """Lower a whole program, and compile it as `sw.jit` with these options would."""
    has_own_options = program.sole_jit and _read_mark(program.sole_jit)
    if _suspended.get() or has_own_options or program.is_exported or not program.is_users:
        return
    if options := on_platforms(given, program.platforms):
        with suspended():
            module = lower()
        main = frontend.functions(module)["main"]
        with module.context, ir.Location.unknown(), constants.known(main, program.constants):
            arguments = main.regions[0].blocks[0].arguments
            name = re.sub(r"^jit(?:_(.*)|\((.*)\))$", r"\1\2", program.name)
            _compile(main, module, name, options, program.is_local, arguments)


def _compile(
    function: Any, module: Any, name: str, options: Options, local: bool, arguments: Sequence[Any]
) -> None:
    donated = [k for k, argument in enumerate(arguments) if _is_donated(argument)]
    callees = frontend.functions(module)
    watch = watcher if _is_watched.get() else _no_watcher
    with watch(module, function, name, options) as observer:
        kernels = splice.compile_function(
            function, callees, name, options, local=local, donated=donated, observer=observer
        )
    _kernels.setdefault(module, []).append(kernels)


def _is_donated(value: Any) -> bool:
    function = value.owner.owner if isinstance(value.owner, ir.Block) else None
    if function is None or "arg_attrs" not in function.attributes:
        return False
    marks = function.attributes["arg_attrs"][ir.BlockArgument(value).arg_number]
    return "tf.aliasing_output" in marks or "jax.buffer_donor" in marks
