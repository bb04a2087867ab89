"""A tile kernel as loop-level IR: tasks that each run a stretch of the grid's blocks, in order."""

from __future__ import annotations

from stridewise.ir import I32, I64, INDEX, U8, Block, Buffer, Rewriter, Value, ops, remove_dead
from stridewise.loops.buffers import Nests, PlanEmitter
from stridewise.loops.forecasts import MOST_FORECASTS
from stridewise.loops.terms import Array
from stridewise.loops.frame import Frame
from stridewise.loops.planner import plan_block
from stridewise.loops.target import Target
from stridewise.passes.accesses import Effects, as_one_block, fastest_axis
from stridewise.passes.canonicalize import CANONICALIZE

TASKS_A_THREAD = 16
WORD = 8  # bytes
LAUNCH_WORDS = 4  # after the kernel's own: the address of its status, and the grid's extents


def lower_grid(function: Block, target: Target) -> Nests:
    """A function of the launch's words, the process's memory, and an arena."""
    effects = Effects.of(function)
    plan = plan_block(as_one_block(function, effects.checks), target)
    b = Rewriter(CANONICALIZE)
    words, memory, _ = b.block.arguments = [Value(Buffer(U8)) for _ in range(3)]
    # Blocks that wait for each other count on a GPU's order, in which the first axis is fastest.
    first = 0 if effects.synchronizes or effects.prints else fastest_axis(function)
    count = 1 if effects.prints else TASKS_A_THREAD * target.threads
    deferred = [(op["op"], op.results[0].dtype) for op in function.walk() if op.kind is ops.atomic]
    zero = b.constant(0)
    with b.region([INDEX, Buffer(U8)]) as task:
        number, scratch = task.arguments
        emitter = PlanEmitter(Frame(b, memory), scratch, target)
        emitter.frame.history = emitter.allocate(Array((MOST_FORECASTS,), I64), "history")
        # Copies, which no store can alias, so that they stay in registers.
        inputs = [emitter.allocate(array, None) for array in plan.arguments]
        for k, buffer in enumerate(inputs[:-3]):
            word = b(ops.carve, words, offset=WORD * k, dtype=buffer.dtype, size=1)
            b.emit(ops.store, buffer, zero, b(ops.load, word, zero, shape=()))
        extents = [b.convert(b(ops.load, x, zero, shape=()), I64) for x in inputs[-6:-3]]
        blocks = b(ops.multiply, b(ops.multiply, *extents[:2]), extents[2])
        share = b(ops.divide, b(ops.add, blocks, b.constant(count - 1)), b.constant(count))
        start = b(ops.multiply, number, share)
        stop = b(ops.minimum, b(ops.add, start, share), blocks)
        with b.when(b(ops.less, start, stop)):
            atomics, kinds = emitter.routines.atomics, [] if effects.synchronizes else deferred
            atomics.open_tables(
                [*dict.fromkeys(kinds)], lambda array: emitter.allocate(array, array)
            )
            with b.loop(start, stop) as rest:
                for axis in sorted(range(3), key=lambda axis: axis != first):
                    place = b.convert(b(ops.remainder, rest, extents[axis]), I32)
                    b.emit(ops.store, inputs[axis - 3], zero, place)
                    rest = b(ops.divide, rest, extents[axis])
                emitter.plan(plan, {}, inputs, [])
            atomics.close_tables()
    scratch_bytes = emitter.arena.peak
    b.emit(ops.parallel, count=count, grain=1, scratch=scratch_bytes, regions=[task])
    remove_dead(b.block)
    return Nests(b.block, 0, ())
