"""However a small change or a masked sum is spelled, only its part of the array is visited."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, plan_for, planned, shaped, with_layout
from support import noise, prepared

import stridewise as sw
from stridewise import index as ix
from stridewise.analysis import regions
from stridewise.ir import ops
from stridewise.limits import MOST_CASES
from stridewise.pipeline import cpu
from stridewise.report.summary import bytes_moved
from stridewise.schedule.plan import Loop
from stridewise.stages.layout import Layout

IN_PLACE = with_layout(Layout(4, in_place=True))


def rows(x):
    return lax.broadcasted_iota(jnp.int32, x.shape, 0)


def square(x, i, j):
    column = lax.broadcasted_iota(jnp.int32, x.shape, 1)
    return (rows(x) >= i) & (rows(x) < i + 5) & (column > j - 4) & (column <= j)


def place(x, i):
    """A row that is data."""
    return (9 * x[i, 0]).astype(jnp.int32)


def zeros_with(x, at, new):
    return jnp.zeros_like(x).at[at].add(new)


BODIES = {
    "a blend": lambda i, x: (1 - (m := (rows(x) == i).astype(x.dtype))) * x + m * x[i - 1],
    "a guarded mask": lambda i, x: jnp.where(x[i, 0] > 0, jnp.where(rows(x) == i, -x, x), x),
    "two masks": lambda i, x: jnp.where(rows(x) == i, x[3], jnp.where(rows(x) == 3, x[i], x)),
    "a square that is data": lambda i, x: jnp.where(square(x, place(x, i), 9 * i), 0.5 * x, x),
    "a scattered mask": lambda i, x: jnp.where(jnp.zeros(x.shape, bool).at[i].set(True), -x, x),
    "scaled zeros": lambda i, x: x - 0.5 * zeros_with(x, i, x[i + 1]),
    "guarded zeros": lambda i, x: x + jnp.where(x[i, 0] > 0, zeros_with(x, i, x[i + 1]), 0),
    "a scaled list": lambda i, x: x - 0.5 * zeros_with(x, (place(x, i + np.arange(9)), 2), 1.0),
    "chosen by data": lambda i, x: jnp.where(x > 0, x.at[i].set(x[i + 1]), x),
    "joined": lambda i, x: jnp.concatenate([x[:5], 0.5 * x[i][None], x[6:-1], -x[:1]]),
    "an edge": lambda i, x: jnp.concatenate([x[1:2], x[1:]]).at[i, 3].add(1),
    "flat": lambda i, x: lax.dynamic_update_slice(x.ravel(), x[0], [i * x.shape[1]]).reshape(
        x.shape
    ),
    "a place in each column": lambda i, x: jnp.where(rows(x) == abs(x[i].astype(int)), -x, x),
    "a diagonal": lambda i, x: jnp.where(
        jnp.eye(*x.shape, dtype=bool) & (rows(x) < 24), jnp.trace(x[:24]) / 24, x
    ),
    "a sum of a square": lambda i, x: x.at[i, 0].set(jnp.sum(x * x, where=square(x, i, 9 * i))),
    "a sum by rows": lambda i, x: x.at[i, 0].set(jnp.where(square(x, i, i), x, 0).sum(1).sum()),
    "a dot": lambda i, x: x.at[i, 0].set(jnp.vdot(y := jnp.where(square(x, i, i), x, 0), y)),
    "a sum with a rest": lambda i, x: x.at[i, 0].set(
        (jnp.where(square(x, i, i), x, 1) / 1024).sum()
    ),
}


def looped(body):
    """A loop that is too long to be written out."""
    return lambda x: lax.fori_loop(0, MOST_CASES + 1, body, x)


def bytes_of_trips(plan):
    loops = (step for step in plan.steps if isinstance(step, Loop))
    return sum(bytes_moved(x.body) / x.depth for loop in loops for x in loop.time_blocks)


def follows_the_part(fn):
    """Whether a trip moves no more bytes than a hundredth of the array has."""
    return 0 < bytes_of_trips(plan_for(fn, shaped(10_000, 256))) < 100 * 256 * 4


@pytest.mark.parametrize("name", BODIES)
def test_a_trip_costs_what_it_changes_and_reads(name):
    planned(looped(BODIES[name]), noise(33, 130), schedule=IN_PLACE)
    assert follows_the_part(looped(BODIES[name]))


@pytest.mark.parametrize("name", ["two masks", "a square that is data"])
def test_a_gradient_saves_no_masks(name):
    gradient = jax.grad(lambda x: (looped(BODIES[name])(x) ** 2).sum())
    planned(gradient, noise(20, 130), schedule=IN_PLACE)
    assert follows_the_part(gradient)


def test_a_mask_whose_ends_wrap_round_covers_what_the_program_says():
    def fn(x, corners):
        def step(x, corner):
            return jnp.where(m := square(x, *corner), x + 1, x), x.sum(where=m)

        return lax.scan(step, x, corners)

    ends = -(2**31), 3 - 2**31, -2, 7, 18, 131, 2**31 - 3
    corners = np.array([*itertools.product(ends, ends)], np.int32)
    planned(fn, noise(20, 130), corners, schedule=IN_PLACE)


def test_zero_times_infinity_outside_the_changed_row_is_still_nan():
    def fn(x, new):
        return looped(lambda i, x: x + jax.nn.one_hot(i, len(x))[:, None] * (new - x))(x)

    x, new = noise(40, 130), noise(130)
    x[30, 5] = new[9] = np.inf
    np.testing.assert_allclose(sw.jit(fn, fallback=False)(x, new), jax.jit(fn)(x, new), atol=1e-6)


def test_patches_hold_every_place_at_which_a_condition_holds():
    draw, shape, t = random.Random(0), (9, 40), ix.variable("t", -3, 12)
    i, j = ix.position(shape)
    grid = dict(zip(("i0", "i1"), np.indices(shape), strict=True))

    def condition(depth):
        if depth:
            return draw.choice((ix.all_of, ix.any_of))([condition(depth - 1) for _ in range(2)])
        x = draw.choice((i, j, 3 * i, 40 * i + j, i - j, 4 * j + ix.mod(i, 3)))
        return ix.inside(
            x - draw.choice((0, 1, 5)) * t,
            start := draw.randint(-4, 9),
            start + draw.choice((1, 3)),
        )

    narrowed = 0
    for _ in range(60):
        holds = condition(draw.randint(0, 2))
        patches = regions.patches(regions.area_of(holds), ix.whole(shape))
        for value in range(t.lo, t.hi + 1):
            known, covered = {**grid, "t": np.asarray(value)}, np.zeros(shape, bool)
            for windows, bounds in patches:
                inside = [
                    ix.inside(x - w.start, 0, w.size) for x, w in zip((i, j), windows, strict=True)
                ]
                covered |= (
                    ix.evaluate(ix.all_of([*inside, *map(ix.nonnegative, bounds)]), known) > 0
                )
            assert np.all(covered | (ix.evaluate(holds, known) == 0))
            narrowed += covered.mean() < 0.5
    assert narrowed > 300


def test_a_place_for_each_row_is_looked_up_only_within_its_list():
    def fn(x, y, places):
        chosen = 3 * jnp.where(jnp.arange(130, dtype=jnp.int32) == places[:, None], y, 0)
        return x + jnp.pad(chosen, ((5, 0), (0, 0)))

    places = np.arange(-7, 133, 4, dtype=np.int32)
    planned(fn, noise(40, 130), noise(35, 130), places, schedule=IN_PLACE)


def summed_with_a_rest(mask):
    return lambda x, t: (2 * jnp.where(mask(x, t), x, 1)).sum(1)


def step_on_a_list(count):
    return lambda x, t: x - 0.1 * zeros_with(x, (place(x, t + np.arange(count)), 2), 1.0)


def guarded_rows(step):
    return lambda x, t: jnp.where(t > 0, x.at[::step].add(1), x)


@pytest.mark.parametrize(
    ("kind", "little", "much"),
    [
        (
            ops.reduce,
            summed_with_a_rest(lambda x, t: square(x, t, t)),
            summed_with_a_rest(lambda x, t: rows(x) < t),
        ),
        (ops.scatter, step_on_a_list(8), step_on_a_list(256)),
        (ops.case, guarded_rows(8), guarded_rows(2)),
    ],
)
def test_a_rewrite_that_adds_passes_needs_a_part_small_enough_to_pay(kind, little, much):
    def added(fn):
        function = prepared(fn, shaped(256, 32), shaped(dtype="int32"))
        before = sum(op.kind is kind for op in function.walk())
        after = cpu.searching(function, SERVER).stager.function
        return sum(op.kind is kind for op in after.walk()) - before

    assert added(little) > 0
    assert added(much) == 0


def test_a_stencil_of_a_moving_window_starts_with_the_rows_that_it_trails():
    """Both nests have bounds, and the second lags the first."""

    def fn(x, k):
        y = jnp.exp(jnp.sin(x))
        z = jnp.tanh(y[2:] + y[1:-1] + y[:-2])
        part = z[:, k % 40]
        return part * part[::-1]

    plan = planned(fn, noise(30, 40, 50), np.int32(3), target=SERVER)
    bounded = [x for x in plan.groups() if all(stage.bounds for stage in x.stages)]
    assert any(len({nest.lag for nest in group.nests}) > 1 for group in bounded)
