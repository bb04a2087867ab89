"""Loops in one kernel, blocking in time, transposes and sorted scatters: choices and results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import TARGET, agrees, compiled, on_the_cpu, program_of, searched_by
from jax import lax
from planning import loop_of, plan_for, shaped
from support import assert_close, noise

import stridewise as sw
from stridewise.ir import ops
from stridewise.pipeline import gpu
from stridewise.report.summary import bytes_moved
from stridewise.schedule.data import from_text, to_text
from stridewise.schedule.gpu.kernels import march_of, tiling_of, variants
from stridewise.schedule.gpu.resident import Residence
from stridewise.schedule.gpu.search import GpuSearch
from stridewise.schedule.planner import schedule_of


def planned(fn, *args, schedule=GpuSearch):
    return plan_for(fn, *args, target=gpu.TARGET, schedule=schedule)


def is_right(fn, *args, search=GpuSearch):
    """Its plan, once its kernels have given what XLA does."""
    with searched_by(search):
        agrees(fn, *args, warp_broadcast="never")
    return planned(fn, *args, schedule=search)


# Loops in one kernel ----------------------------------------------------------------------------


def filtered(series):
    def step(state, seen):
        state = jnp.stack([0.9 * state[0] + 0.1 * seen, state[1] - 0.1 * state[0]])
        return state, state

    return lax.scan(step, jnp.ones(2), series)


def square_root(a):
    a = abs(a)
    return lax.while_loop(lambda y: abs(y * y - a) > 1e-3, lambda y: (y + a / y) / 2, a + 1)


def diffused(u):
    return lax.fori_loop(0, 20, lambda _, u: (jnp.roll(u, 1) + jnp.roll(u, -1)) / 2 - u.mean(), u)


def substituted(a):
    def row(i, x):
        return x.at[i].add(jnp.where(jnp.arange(len(a)) < i, a[i] * x, 0).sum() / 50)

    return lax.fori_loop(0, len(a), row, a[0])


def sampled(x):
    """A branch, an inner loop, and a stack that is the same for the whole batch."""

    def step(x, t):
        x = lax.cond(
            t % 3 == 0, lambda: lax.fori_loop(0, t, lambda _, x: jnp.sin(x), x), lambda: -x
        )
        return x, (x, 2 * t)

    return lax.scan(step, x, jnp.arange(80))


def counted(at):
    return lax.fori_loop(0, 20, lambda k, bins: bins.at[(at + k) % 9].add(bins[0] % 3), at[:9] + 1)


@pytest.mark.parametrize(
    ("fn", "x", "is_a_block", "batch"),
    [
        (filtered, noise(40), False, ()),
        (jax.vmap(filtered), noise(150, 70), False, (150,)),
        (jax.vmap(jax.vmap(square_root)), noise(9, 21), False, (9, 21)),
        (sampled, noise(140), False, (140,)),
        (diffused, noise(700), True, ()),
        (jax.vmap(diffused), noise(6, 70), True, (6,)),
        (substituted, noise(90, 90), True, ()),
        (counted, noise(300, dtype=np.int32), True, ()),
    ],
)
def test_a_small_or_batched_loop_is_one_kernel(fn, x, is_a_block, batch):
    loop = loop_of(is_right(fn, x))
    assert loop.team and (loop.team > 1) == is_a_block
    assert Residence(loop, loop.team, loop.batch_axes).extents == batch
    assert not any(op.regions for op in program_of(fn, x).host.ops)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x - x.mean(0),
        lambda x: x + jnp.roll(x, 1, 0),
        lambda x: x + x.T,
        lambda x: x.at[jnp.int32(x[:, 0])].add(x),
    ],
)
def test_elements_that_meet_are_no_batch(step):
    loop = loop_of(planned(lambda x: lax.fori_loop(0, 9, lambda _, x: step(x), x), shaped(50, 50)))
    carry = Residence(loop, 1, 2).axes_of(loop.writes[0])
    assert 0 not in carry


def test_a_scan_from_constants_is_one_launch():
    program = program_of(filtered, series := shaped(100_000))
    assert len(program.launches()) == 1
    schedule = schedule_of(program.plan)
    assert schedule_of(planned(filtered, series, schedule=schedule)) == schedule


def test_part_of_an_axis_is_no_batch():
    def fn(x):
        return lax.fori_loop(0, 9, lambda t, x: lax.dynamic_update_slice(x, x[1:41, :1], (0, t)), x)

    assert not Residence(loop_of(planned(fn, shaped(50, 50))), 1, 0).independent


def test_a_large_loop_whose_elements_meet_is_launched_from_the_host():
    assert not loop_of(planned(diffused, shaped(1 << 22))).team


# Blocking in time -------------------------------------------------------------------------------


def heat(u):
    around = sum(jnp.roll(u, k, axis) for k in (-1, 1) for axis in range(u.ndim))
    inner = (slice(1, -1),) * u.ndim
    return u.at[inner].set((0.4 * u + 0.1 * around)[inner])


def on_a_torus(u):
    return 0.5 * u + 0.2 * jnp.roll(u, (1, -2), (0, -1)) + 0.3 * jnp.roll(u, -1, 0)


def mirrored(u):
    p = jnp.pad(u, 1, "reflect")
    return 0.25 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:])


def stepped(step, count):
    return lambda u: lax.fori_loop(0, count, lambda t, u: step(u) + t / 64, u)


def wave(u, count=48):
    def step(state, t):
        now, before = state
        new = (heat(now) * (2 + u) - before).at[5, 7].add(jnp.sin(t))
        return (new, now), new[3, 4]

    return lax.scan(step, (u, u / 2), jnp.arange(count))


def marching(depth, tile, rows):
    class Marching(GpuSearch):
        def loops(self, plain):
            blocks = self.with_depth(plain, plain.time_blocks[0], depth)
            yield dataclasses.replace(plain, time_blocks=blocks)

        def pick(self, drafts):
            return drafts[0]

        def pick_kernel(self, group, *, must_march):
            if len(group.extents) != len(tile) or not march_of(group.stages):
                return group.schedule
            return dataclasses.replace(group.schedule, tile=tile, points=rows)

    return Marching


@pytest.mark.parametrize(
    ("fn", "shape", "tile", "rows"),
    [
        (stepped(heat, 7), (13, 17, 21), (7, 12, 16), 4),
        (stepped(on_a_torus, 7), (11, 5, 19), (6, 4, 16), 2),
        (stepped(mirrored, 7), (19, 45), (8, 24), 2),
        (lambda u: wave(u, 7), (19, 45), (30, 32), 1),
    ],
)
def test_three_steps_march_together_in_several_tiles(fn, shape, tile, rows):
    deep, rest = loop_of(is_right(fn, noise(*shape), search=marching(3, tile, rows))).time_blocks
    (tiling,) = filter(None, map(tiling_of, deep.body.groups()))
    assert (deep.depth, rest.depth) == (3, 1) and np.prod(tiling.counts) > 1


def test_a_count_at_run_time_is_split_between_the_depths():
    def fn(u, n):
        return lax.fori_loop(0, n, lambda t, u: on_a_torus(u) + t, u)

    u = noise(9, 20)
    with searched_by(marching(3, (9, 32), 1)):
        run = compiled(sw.jit(fn, fallback=False, target=TARGET, warp_broadcast="never"), u, 0)
    for n in -4, 0, 2, 3, 7, 11:
        assert_close(run(u, n), on_the_cpu(fn, u, n))


@pytest.mark.parametrize(
    ("fn", "shape", "arrays"),
    [
        (stepped(heat, 48), (300, 200, 500), 2),
        (stepped(mirrored, 48), (4001, 5003), 2),
        (wave, (4001, 5003), 4),
    ],
)
def test_a_large_stencil_moves_under_half_a_pass_for_each_step(fn, shape, arrays):
    plan = planned(fn, u := shaped(*shape))
    assert bytes_moved(plan) < 0.5 * 48 * arrays * 4 * u.size
    schedule = from_text(to_text(schedule_of(plan)))
    assert schedule_of(planned(fn, u, schedule=schedule)) == schedule


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tile": (8, 2)}, "wider than its halo"),
        ({"tile": (8, 4096)}, "too many threads"),
        ({"turned": (0,)}, "nothing that lies along axis 0"),
        ({"by_runs": True}, "no scatter"),
    ],
)
def test_an_illegal_kernel_is_refused(change, message):
    schedule = schedule_of(planned(heat, shaped(90, 9000)))
    steps = (dataclasses.replace(schedule.steps[0], **change),)
    with pytest.raises(sw.Error, match=message):
        planned(heat, shaped(90, 9000), schedule=dataclasses.replace(schedule, steps=steps))


# Transposes and scatters ------------------------------------------------------------------------


class Varied(GpuSearch):
    """Transposes and combines runs wherever it can."""

    def pick_kernel(self, group, *, must_march):
        return next(variants(group), group.schedule)


@pytest.mark.parametrize(
    ("fn", "small", "large"),
    [
        (lambda x: x.T * 2 + jnp.arange(len(x)), (70, 45), (5000, 3001)),
        (lambda x: jnp.moveaxis(x, -1, 1)[:, :, 1:], (2, 9, 23, 12), (8, 300, 300, 12)),
        (lambda x: (x.T > 0, x.T.astype(jnp.bfloat16)), (9, 130), (9, 1 << 20)),
    ],
)
def test_a_transpose_goes_through_shared_memory(fn, small, large):
    for plan in is_right(fn, noise(*small), search=Varied), planned(fn, shaped(*large)):
        assert [bool(group.schedule.turned) for group in plan.groups()] == [True]


@pytest.mark.parametrize("row", [(), (3,)])
@pytest.mark.parametrize("reduce", [jax.ops.segment_sum, jax.ops.segment_max])
def test_a_sorted_scatter_combines_runs_and_survives_a_lie(reduce, row):
    def fn(x, at, is_sorted=True):
        return reduce(x, at, 9, indices_are_sorted=is_sorted)

    x, at = noise(301, *row, dtype=np.int32), noise(301, dtype=np.uint8).astype(np.int32) % 11 - 1
    with searched_by(Varied):
        run = compiled(sw.jit(fn, fallback=False, target=TARGET, warp_broadcast="never"), x, at)
    for each in np.sort(at), at:
        assert_close(run(x, each), on_the_cpu(lambda *args: fn(*args, False), x, each))
    large = shaped(1 << 20, *row), shaped(1 << 20, dtype="int32")
    for is_sorted in True, False:
        plan = planned(lambda x, at, flag=is_sorted: fn(x, at, flag), *large)
        assert any(group.schedule.by_runs for group in plan.groups()) == is_sorted


# Work that follows the size of an update --------------------------------------------------------


def guarded_history(h):
    def step(t, h):
        return jnp.where(h[0, t] > 0, h.at[t].set(h[t - 1] + 1), h)

    return lax.fori_loop(0, 50, step, h)


def fixed_patch(h):
    return lax.fori_loop(0, 50, lambda t, h: h.at[3:9, 2:5].add(h[t, 0]), h)


@pytest.mark.parametrize("fn", [guarded_history, fixed_patch])
def test_a_trip_moves_what_it_changes(fn):
    is_right(fn, noise(60, 70))
    h = shaped(40_000, 3000)
    assert bytes_moved(planned(fn, h)) < 2.1 * 4 * h.size  # the copy of the argument, and little


def test_threads_outside_a_moving_mask_load_nothing():
    def fn(x, i):
        return jnp.where(jnp.arange(len(x))[:, None] > i, x - x[i] * x[:, i, None], x)

    def looped(x):
        return lax.fori_loop(0, len(x), lambda i, x: fn(x, i), x)

    is_right(looped, noise(12, 200) / 9)
    kernels = [*program_of(looped, shaped(4000, 2000)).decisions]
    masked = [kernel for kernel in kernels if kernel.grid[0] > 1000]
    assert masked and not any(_loads_floats_unmasked(kernel.function) for kernel in masked)


def _loads_floats_unmasked(block, counter=None):
    """Whether a float is loaded outside any branch on a loop's counter, the first argument."""
    counter = counter or {block.arguments[0]}
    for op in block.ops:
        if op.kind is ops.load and op.result.dtype == np.float32:
            return True
        if not counter.isdisjoint(op.operands):
            counter.update(op.results)
        elif any(_loads_floats_unmasked(region, counter) for region in op.regions):
            return True
    return False
