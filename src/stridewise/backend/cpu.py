"""Loop-level IR as one LLVM module. It exports `@descriptor`, which `runtime/handler.ll` reads.

It also exports tasks, their pieces and subroutines, which `runtime/parts.py` compiles apart.
"""

from __future__ import annotations

import importlib.resources
from collections.abc import Callable, Sequence

from stridewise.backend.llvm import control, extremes, x86
from stridewise.backend.llvm.control import emit_block
from stridewise.backend.llvm.memory import address_of, global_data
from stridewise.backend.llvm.writer import LIGHT, Emission, Function, Module, type_of
from stridewise.backend.outlining import (
    define_piece,
    defined,
    definition,
    emit_defined,
    emit_outlined,
    has_streams,
)
from stridewise.ir import Block, Op, OpKind, Value, ops
from stridewise.lower.cpu.outlining import Task, outlined
from stridewise.lower.cpu.plans import Nests
from stridewise.lower.cpu.polling import poll
from stridewise.lower.cpu.timers import mark
from stridewise.target import Target

_STREAM = importlib.resources.files(__package__).joinpath("stream.ll").read_text()
_SUBNORMALS = importlib.resources.files(__package__).joinpath("subnormals.ll").read_text()
_LAP = importlib.resources.files(__package__).joinpath("lap.ll").read_text()
_POLL = importlib.resources.files(__package__).joinpath("poll.ll").read_text()
_PARAMETERS = "ptr %buffers, ptr %arena, ptr %team"
_TEAM_FUNCTIONS = "parallel", "defer", "join"  # the first fields of `runtime/team.ll`'s %Team
LARGE_RESULT = 1 << 20  # bytes from which a result is worth the runtime's `@prepare_results`


def new_module(target: Target, added: Callable[[str], None] | None = None) -> Module:
    module = Module(EMISSIONS if target.has_extremes else EMISSIONS | extremes.EMISSIONS, added)
    widths = (
        f'"{key}-vector-width"="{8 * target.vector_bytes}"' for key in ("prefer", "min-legal")
    )
    module.add(f"attributes #0 = {{ nounwind {' '.join(widths)} }}")
    return module


def to_llvm(nests: Nests, target: Target, module: Module | None = None) -> str:
    f = Function(module := module or new_module(target))
    *buffers, arena = nests.function.arguments
    f.names[arena] = "%arena"
    for k, buffer in enumerate(buffers):
        f.names[buffer] = _buffer(f, k)
    emit_block(f, nests.function)
    f.finish(f"void @kernel({_PARAMETERS}) noinline {LIGHT * nests.is_light}")
    results = _result_sizes(module, nests.output_bytes)
    sizes = (nests.arena + -nests.arena % ops.CACHE_LINE, module.scratch, target.threads)
    tables = f"ptr {results}", f"ptr {_timers(module, nests.function)}"
    fields = ", ".join(("ptr @kernel", *(f"i64 {size}" for size in sizes), *tables))
    module.add(f"@descriptor = constant {{ptr, i64, i64, i64, ptr, ptr}} {{{fields}}}")
    return module.text()


def _result_sizes(module: Module, sizes: Sequence[int]) -> str:
    """A table that ends in -1, from which the runtime gives large results their pages."""
    if max(sizes, default=0) < LARGE_RESULT:
        return "null"
    entries = ", ".join(f"i64 {size}" for size in (*sizes, -1))
    module.add(f"@result_sizes = private constant [{len(sizes) + 1} x i64] [{entries}]")
    return "@result_sizes"


def _timers(module: Module, function: Block) -> str:
    """A table with the total nanoseconds and the number of intervals of each profiling timer."""
    if not (timers := [op["timer"] for op in function.walk() if op.kind is ops.lap]):
        return "null"
    module.add(_LAP)
    module.add(f"@timers = internal global [{max(timers) + 1} x [2 x i64]] zeroinitializer")
    return "@timers"


def _buffer(f: Function, number: int) -> str:
    return f.let(f"load ptr, ptr {f.let(f'getelementptr ptr, ptr %buffers, i64 {number}')}")


def _for(f: Function, op: Op) -> list[str]:
    """A counted loop. If it holds other loops, its counter is hidden from strength reduction.

    That pass would keep a pointer for each row of each nest, spill them all, and take most of
    LLVM's time.
    """
    if not any(inner.kind in (ops.for_, defined) for inner in op.regions[0].walk()):
        return control.for_(f, op)
    hide = 'call i64 asm "", "=r,0"(i64 {}) nounwind memory(none)'
    return control.for_(f, op, lambda counter: f.let(hide.format(counter)))


def definition_in(op: Op) -> Op | None:
    """What stands for an op's region, if all of that has been printed as the op's own function."""
    match op.regions[0].ops:
        case [Op(kind) as only] if kind is defined and only["of"] == op.kind.name:
            return only
    return None


def define(module: Module, op: Op, task: Task | None) -> Op:
    """Print the region of a task, a piece or a subroutine, before the code around it is known."""
    outer = Function(module)
    for value in op.regions[0].captures():
        _name_if_literal(outer, value)
    if op.kind is not outlined:
        return (_define_task if op.kind is ops.parallel else _define_subroutine)(outer, op)
    assert task
    outer.scratch, outer.outside = task.region.arguments[1], task.outside()
    outer.names[outer.scratch] = "%scratch"
    return define_piece(outer, op)


def _name_if_literal(f: Function, value: Value) -> bool:
    op, kinds = value.op, (ops.constant, ops.broadcast, ops.table, ops.subroutine)
    if op and op.kind in kinds and all(_name_if_literal(f, x) for x in op.operands):
        emit_block(f, Block(ops=[op]))
    return value in f.literals


def _record(passed: Sequence[Value]) -> str:
    return f"{{{', '.join(type_of(value.type) for value in passed)}}}"


def _define_task(f: Function, op: Op) -> Op:
    (region,), task = op.regions, Function(f.module)
    passed = task.take_literals(f, region.captures())
    task.scratch, task.outside, layout = region.arguments[1], set(passed), _record(passed)
    for k, value in enumerate(passed):
        field = task.let(f"getelementptr {layout}, ptr %record, i32 0, i32 {k}")
        task.names[value] = task.let(f"load {type_of(value.type)}, ptr {field}")
    emit_block(task, region, ["%number", "%scratch"])
    if has_streams(region):
        task.do("fence seq_cst")
    marks = LIGHT * op.attributes.get("is_light", False)
    name = task.finish_once("task", "ptr %record, i64 %number, ptr noalias %scratch", marks)
    return definition(op, name, passed)


def _parallel(f: Function, op: Op) -> list[str]:
    """The region becomes a function of its own, and what it captures goes through a record."""
    task = definition_in(op) or _define_task(f, op)
    name, layout = task["name"], _record(task.operands)
    record = f.allocate(layout)
    for k, value in enumerate(task.operands):
        slot = f.let(f"getelementptr {layout}, ptr {record}, i32 0, i32 {k}")
        f.do(f"store {f.typed(value)}, ptr {slot}")
    if op.attributes.get("subnormals"):
        f.module.add(_SUBNORMALS.replace("@TASK", name))
        name += ".exact"
    f.module.scratch = max(f.module.scratch, op["scratch"])
    grain = op["grain"]
    for is_shared in op.operands:
        grain = f.let(f"select {f.typed(is_shared)}, i64 {grain}, i64 {op['count']}")
    tasks = f"i64 {op['count']}, i64 {grain}"
    arguments = f"ptr {name}", f"ptr {record}", tasks
    if "reach" in op.attributes:
        size = f"i64 ptrtoint (ptr getelementptr ({layout}, ptr null, i32 1) to i64)"
        _ask_team(f, "defer", *arguments, f"i64 {op['reach']}", size)
    else:
        _ask_team(f, "parallel", *arguments)
    return []


def _ask_team(f: Function, name: str, *arguments: str) -> None:
    slot = f.let(f"getelementptr ptr, ptr %team, i64 {_TEAM_FUNCTIONS.index(name)}")
    f.do(f"call void {f.let(f'load ptr, ptr {slot}')}({', '.join(('ptr %team', *arguments))})")


def _define_subroutine(f: Function, op: Op) -> Op:
    (region,), inner = op.regions, Function(f.module)
    emit_block(inner, region, [inner.fresh() for _ in region.arguments])
    parameters = ", ".join(map(inner.typed, region.arguments))
    marks = f"noinline {LIGHT * op.attributes.get('is_light', False)}"
    return definition(op, inner.finish_once("subroutine", parameters, marks), ())


def _subroutine(f: Function, op: Op) -> str:
    f.literals.add(op.result)
    return str((definition_in(op) or _define_subroutine(f, op))["name"])


def _call(f: Function, op: Op) -> None:
    subroutine, *arguments = op.operands
    f.do(f"call void {f.names[subroutine]}({', '.join(map(f.typed, arguments))})")


def _poll(f: Function, op: Op) -> str:
    f.module.add(_POLL)
    return f.call("i1", "poll", f.typed(op.operands[0]), f"i64 {op['weight']}")


def _leave_task(f: Function, op: Op) -> None:
    f.do("ret void")
    f.start(f.fresh("unreachable"))


def _run(f: Function, op: Op) -> tuple[str, str, str]:
    to, at, source, start, count, *_ = op.operands
    return (
        address_of(f, to, at),
        address_of(f, source, start),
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


def _stream_vector(f: Function, op: Op) -> None:
    buffer, offset, vector = op.operands
    place = f"ptr {address_of(f, buffer, offset)}, align {ops.STREAM_ALIGNMENT}"
    f.do(f"store {f.typed(vector)}, {place}, !nontemporal !{{i32 1}}")


def _prefetch(f: Function, op: Op) -> None:
    place, is_written = address_of(f, *op.operands), op.attributes.get("is_written", False)
    f.do(f"call void @llvm.prefetch(ptr {place}, i32 {is_written:d}, i32 3, i32 1)")


def _touch(f: Function, op: Op) -> None:
    f.let(f"load volatile i8, ptr {address_of(f, *op.operands)}")


def _distance(f: Function, op: Op) -> str:
    a, b = (f.let(f"ptrtoint {f.typed(buffer)} to i64") for buffer in op.operands)
    return f.let(f"sub i64 {a}, {b}")


def _print(f: Function, op: Op) -> None:
    f.module.add("declare i32 @printf(ptr, ...)\ndeclare i32 @fflush(ptr)")
    format = global_data(f, op["format"].encode(errors="replace") + b"\0")
    f.call("i32 (ptr, ...)", "printf", f"ptr {format}", *map(f.typed, op.operands))
    f.call("i32", "fflush", "ptr null")


def _lap(f: Function, op: Op) -> None:
    f.do(f"call void @lap(i64 {op['timer']})")


def _mark(f: Function, op: Op) -> None:
    slot = f.let(f"getelementptr [2 x i64], ptr @timers, {f.typed(op.operands[0])}")
    f.do(f"store atomic volatile i64 {op['number']}, ptr {slot} monotonic, align 8")


def _fence(f: Function, op: Op) -> None:
    """Even a relaxed access must not be hoisted out of a loop that waits on it."""
    f.do(f"fence {'acq_rel' if op['order'] == 'relaxed' else op['order']}")


EMISSIONS: dict[OpKind, Emission] = control.SHARED | {
    **x86.EMISSIONS,
    ops.for_: _for,
    ops.parallel: _parallel,
    ops.join_tasks: lambda f, op: _ask_team(f, "join"),
    ops.subroutine: _subroutine,
    ops.call: _call,
    outlined: emit_outlined,
    defined: emit_defined,
    poll: _poll,
    ops.leave_task: _leave_task,
    ops.copy: _copy,
    ops.stream: _stream,
    ops.stream_vector: _stream_vector,
    ops.prefetch: _prefetch,
    ops.touch: _touch,
    ops.fence: _fence,
    ops.distance: _distance,
    ops.process_memory: lambda f, op: "null",
    ops.print_: _print,
    ops.lap: _lap,
    mark: _mark,
}
