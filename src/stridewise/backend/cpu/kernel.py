"""Loop-level IR as one LLVM module. It exports `@descriptor`, which `runtime/handler.ll` reads."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence

from stridewise.backend.cpu import arithmetic, memory
from stridewise.backend.cpu.arithmetic import Emission
from stridewise.backend.cpu.writer import Function, Module, type_of
from stridewise.ir import BOOL, Block, Op, OpKind, Value, ops
from stridewise.loops import Nests, Target

HUGE_PAGES_FROM = 4 << 20  # bytes of an output; a fault on each small page costs more than a kernel


def to_llvm(nests: Nests, target: Target) -> str:
    module = Module()
    f = Function(module)
    *buffers, arena = nests.function.arguments
    f.names[arena] = "%arena"
    for k, buffer in enumerate(buffers):
        f.names[buffer] = f.let(
            f"load ptr, ptr {f.let(f'getelementptr ptr, ptr %buffers, i64 {k}')}"
        )
    for buffer, size in zip(buffers[::-1], nests.output_bytes[::-1], strict=False):
        if size >= HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
            module.add("declare i32 @madvise(ptr, i64, i32)")
            page = f.call("ptr", "llvm.ptrmask", f.typed(buffer), f"i64 {-mmap.PAGESIZE}")
            f.call("i32", "madvise", f"ptr {page}", f"i64 {size}", f"i32 {mmap.MADV_HUGEPAGE}")
    _emit_block(f, nests.function)
    f.finish("internal void @kernel(ptr %buffers, ptr %arena, ptr %team)")
    sizes = (nests.arena + -nests.arena % ops.CACHE_LINE, module.scratch, target.threads)
    fields = ", ".join(f"i64 {size}" for size in sizes)
    module.add(f"@descriptor = constant {{ptr, i64, i64, i64}} {{ptr @kernel, {fields}}}")
    widths = (
        f'"{key}-vector-width"="{8 * target.vector_bytes}"' for key in ("prefer", "min-legal")
    )
    module.add(f"attributes #0 = {{ nounwind {' '.join(widths)} }}")
    return module.text()


def _emit_block(f: Function, block: Block, arguments: Sequence[str] = ()) -> list[str]:
    f.names.update(zip(block.arguments, arguments, strict=False))
    for op in block.ops:
        if op.regions:
            f.names.update(zip(op.results, CONTROL[op.kind](f, op), strict=True))
        elif name := EMISSIONS[op.kind](f, op):
            f.names[op.result] = name
    return [f.names[result] for result in block.results]


def _loop(
    f: Function,
    initials: Sequence[Value],
    test: Callable[[list[str]], str],
    body: Callable[[list[str]], list[str]],
) -> list[str]:
    before, head, inside, after = f.label, f.fresh("loop"), f.fresh("body"), f.fresh("after")
    f.do(f"br label %{head}")
    f.start(head)
    carries = [f.fresh() for _ in initials]
    lines = [
        f.do(f"{c} = phi {type_of(x.type)} [{f.names[x]}, %{before}]")
        for c, x in zip(carries, initials, strict=True)
    ]
    f.do(f"br i1 {test(carries)}, label %{inside}, label %{after}")
    f.start(inside)
    for line, value in zip(lines, body(carries), strict=True):
        f.extend_line(line, f", [{value}, %{f.label}]")
    f.do(f"br label %{head}")
    f.start(after)
    return carries


def _for(f: Function, op: Op) -> list[str]:
    start, stop, *initials = op.operands

    def body(carries: list[str]) -> list[str]:
        counter = carries[0]
        if any(inner.kind is ops.for_ for inner in op.regions[0].walk()):
            # Strength reduction would keep a pointer for each row of each nest, all of them
            # spilled, and take most of the compile time. So outer counters are hidden from it.
            counter = f.let(f'call i64 asm "", "=r,0"(i64 {counter}) nounwind memory(none)')
        results = _emit_block(f, op.regions[0], [counter, *carries[1:]])
        return [f.let(f"add nsw i64 {carries[0]}, {op['step']}"), *results]

    return _loop(
        f, [start, *initials], lambda c: f.let(f"icmp slt i64 {c[0]}, {f.names[stop]}"), body
    )[1:]


def _while(f: Function, op: Op) -> list[str]:
    test, body = op.regions
    return _loop(
        f, op.operands, lambda c: _emit_block(f, test, c)[0], lambda c: _emit_block(f, body, c)
    )


def _case(f: Function, op: Op) -> list[str]:
    (choice,), labels, after = op.operands, [f.fresh("arm") for _ in op.regions], f.fresh("joined")
    numbered = (
        f"{type_of(choice.type)} {k}, label %{label}" for k, label in enumerate(labels[:-1])
    )
    if choice.dtype == BOOL:
        f.do(f"br {f.typed(choice)}, label %{labels[1]}, label %{labels[0]}")
    else:
        f.do(f"switch {f.typed(choice)}, label %{labels[-1]} [{' '.join(numbered)}]")
    arrivals = []
    for label, arm in zip(labels, op.regions, strict=True):
        f.start(label)
        arrivals.append([f"[{name}, %{f.label}]" for name in _emit_block(f, arm)])
        f.do(f"br label %{after}")
    f.start(after)
    return [
        f.let(f"phi {type_of(x.type)} {', '.join(arms)}")
        for x, *arms in zip(op.results, *arrivals, strict=True)
    ]


def _parallel(f: Function, op: Op) -> list[str]:
    """The region becomes a function of its own, and what it captures goes through a record."""
    (region,), task, name = op.regions, Function(f.module), f.fresh("@task")
    captured = region.captures()
    task.literals = {value for value in captured if value in f.literals}
    task.names = {value: f.names[value] for value in task.literals}
    passed = [value for value in captured if value not in f.literals]
    layout = f"{{{', '.join(type_of(value.type) for value in passed)}}}"
    record = f.allocate(layout)
    for k, value in enumerate(passed):
        slot = f.let(f"getelementptr {layout}, ptr {record}, i32 0, i32 {k}")
        f.do(f"store {f.typed(value)}, ptr {slot}")
        field = task.let(f"getelementptr {layout}, ptr %record, i32 0, i32 {k}")
        task.names[value] = task.let(f"load {type_of(value.type)}, ptr {field}")
    _emit_block(task, region, ["%number", "%scratch"])
    if any(inner.kind is ops.stream for inner in region.walk()):
        task.do("fence seq_cst")
    task.finish(f"internal void {name}(ptr %record, i64 %number, ptr noalias %scratch)")
    f.module.scratch = max(f.module.scratch, op["scratch"])
    run = f.let("load ptr, ptr %team")
    tasks = f"i64 {op['count']}, i64 {op['grain']}"
    f.do(f"call void {run}(ptr %team, ptr {name}, ptr {record}, {tasks})")
    return []


EMISSIONS: dict[OpKind, Emission] = arithmetic.EMISSIONS | memory.EMISSIONS
CONTROL: dict[OpKind, Callable[[Function, Op], list[str]]] = {
    ops.for_: _for,
    ops.while_: _while,
    ops.case: _case,
    ops.parallel: _parallel,
}
