"""What is computed where it is read, and what is kept."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.ndimage import map_coordinates
from planning import SERVER, loop_of, plan_for, planned, run, shaped, with_layout
from support import agrees, assert_close, noise

from stridewise.ir import ops
from stridewise.stages import terms
from stridewise.stages.layout import Layout


def test_a_loop_computes_an_outer_product_and_does_not_load_it():
    def fn(u, a, b):
        sponge = jnp.exp(a)[:, None] * jnp.exp(b)
        return lax.fori_loop(0, 5, lambda _, u: sponge * jnp.roll(u, 1, (0, 1)), u)

    args = noise(90, 100), noise(90), noise(100)
    sizes = [x.size for x in loop_of(planned(fn, *args)).reads]
    assert sorted(sizes) == [90, 100, 9000]


def test_a_branch_scales_an_outer_array_and_does_not_load_the_result():
    def fn(u, table):
        def trip(_, u):
            scaled = -2 * table
            u = (scaled + u).max(0)
            return lax.cond(u[0] > 9, lambda: (scaled * u).min(0), lambda: u)

        return lax.fori_loop(0, 20, trip, u)

    plan = planned(fn, noise(100), noise(90, 100))
    assert max(x.size for group in plan.groups() for x in group.writes) < 9000


def test_a_branch_computes_a_table_of_distances_that_its_block_also_uses():
    def fn(u, x, y):
        table = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T
        u = (table + u).max(0)
        return lax.cond(u[0] > 9, lambda: (table * u).min(0), lambda: u)

    plan = planned(fn, noise(100), noise(90, 3), noise(100, 3))
    assert max(x.size for group in plan.groups() for x in group.writes) < 9000


def test_the_padding_of_a_value_that_is_kept_is_not_kept_too():
    def fn(u):
        u = jnp.sin(u)
        wide = jnp.pad(u, 1)
        return u, wide[2:, 1:-1] * wide[:-2, 1:-1] * wide[1:-1, 2:] * wide[1:-1, :-2]

    shapes = {
        stage.shape for group in planned(fn, noise(20, 30)).groups() for stage in group.stages
    }
    assert shapes == {(20, 30)}


@pytest.mark.parametrize("rows", [40, 70, 100, 150, 200])
def test_what_a_sum_of_any_length_reads_is_never_stored(rows):
    plan = plan_for(lambda x: jnp.cos(jnp.exp(x)).sum(0), shaped(rows, 5000))
    assert all(x.size < 10 * 5000 for group in plan.groups() for x in group.writes)


def test_a_loop_with_two_counters_makes_the_trips_that_both_allow():
    def fn(x):
        def goes_on(state):
            return (state[0] < 7) & jnp.not_equal(state[1] < 10, False)

        return lax.while_loop(goes_on, lambda s: (s[0] + 1, s[1] + 2, 2 * s[2]), (0, 1, x))

    assert loop_of(planned(fn, noise(100))).count == 5


def test_a_loop_does_not_repeat_what_is_costly_and_the_same_at_every_trip():
    def fn(u, k):
        def step(_, u):
            return jnp.exp(-k) * jnp.roll(u, 1) / k.max() + 2 * k

        return lax.fori_loop(0, 3, lambda _, u: lax.fori_loop(0, 5, step, u), u)

    outer = loop_of(planned(fn, noise(100), noise(100)))
    bodies = [stage.body for plan in outer.plans for x in plan.groups() for stage in x.stages]
    assert bodies and not any(
        term.detail is ops.exponential or isinstance(term, terms.Reduction)
        for term in terms.walk(*bodies)
    )


def test_the_parts_of_one_colour_share_a_stage():
    def fn(u):
        for i, j in (1, 1), (2, 2), (1, 2), (2, 1):
            near = u[i - 1 : -2 : 2, j:-1:2] + u[i:-1:2, j + 1 :: 2]
            u = u.at[i:-1:2, j:-1:2].set(near / 2)
        return u

    assert sum(len(group.stages) for group in planned(fn, noise(20, 40)).groups()) == 2


def test_the_places_and_weights_of_an_interpolation_stay_out_of_memory():
    def advect(u, v, ink):
        y, x = jnp.indices(u.shape)
        return [map_coordinates(field, [y - v, x - u], 1, mode="wrap") for field in (u, v, ink)]

    plan = plan_for(advect, *3 * [shaped(2000, 2000)])
    stored = {array for group in plan.groups() for array in group.writes}
    assert [array.shape for array in stored - {*plan.results}] == [(2000, 2000, 4)]


def test_random_bits_and_a_few_of_newtons_steps_join_the_stencil_around_them():
    def fn(u, key):
        rhs = jnp.roll(u, 1, 0) + jax.random.uniform(key, u.shape)
        return lax.fori_loop(0, 3, lambda _, x: x - (x**3 + x - rhs) / (3 * x * x + 1), u)

    planned(fn, noise(90, 100), key := jax.random.PRNGKey(1), target=SERVER)
    plan = plan_for(fn, shaped(2000, 2000), key)
    assert [x.shape for group in plan.groups() for x in group.writes if x.size > 9] == [
        (2000, 2000)
    ]


@pytest.mark.parametrize(
    "access",
    [
        lambda x, i, t: x[i[:, None] + i][t],
        lambda x, i, t: x[i[:, None] ^ i][t] * (i[:, None] ^ i)[t],
        lambda x, i, t: (x[:, None] * x)[i[:, None] + i, i[:, None] - i][t],
    ],
)
def test_an_outer_sum_that_a_loop_looks_up_is_kept(access):
    x, i = noise(200), noise(200, seed=1, dtype="int32")
    agrees(lambda x, i: lax.fori_loop(0, 30, lambda t, w: w + access(x, i, t), x), x, i)


def test_inlining_may_move_a_lookup_of_a_value_that_is_already_kept():
    """The guard of the update holds only in row 9, so there the indices are read at row 9."""

    def fn(x, i):
        rows = jnp.zeros_like(x).at[9, 3:].set(x[0, :37]) * x
        return jax.vmap(lambda row, at: row[at])(rows, (i * i).astype("uint32"))

    planned(fn, noise(10, 40), noise(10, 40, dtype="int32") // 16)


CHAINS = {
    "gathers": (120, lambda x, p, k: x[p]),
    "gathers and sums": (120, lambda x, p, k: x[p] + 1),
    "shuffles": (30, lambda x, p, k: x.reshape(10 if k % 2 else 6, -1).T.reshape(-1) * 2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_of_views_is_cut_before_its_index_explodes(name):
    length, step = CHAINS[name]

    def fn(x, p):
        for k in range(length):
            x = step(x, p, k)
        return x

    args = noise(210), np.random.default_rng(0).permutation(210).astype(np.int32)
    assert_close(run(fn, args, SERVER), [fn(*args)])


def test_nested_branches_are_each_examined_once():
    def fn(arrays, k, depth=12):
        updated = lambda: [x.at[depth].set(1) for x in arrays]  # noqa: E731
        return lax.cond(k == depth, updated, lambda: fn(arrays, k, depth - 1)) if depth else arrays

    agrees(fn, [noise(100, seed=seed) for seed in range(6)], 3)


def test_an_array_that_is_filled_row_by_row_is_stored_before_it_is_read_many_times():
    def fn(x):
        rows, row = jnp.zeros((40, 8)), x
        for k in range(40):
            rows = rows.at[k].set(row := row * x[k % 8] + 1)
        return rows[:, None, 2] - rows[:, 3]

    stages = [stage for group in plan_for(fn, shaped(8)).groups() for stage in group.stages]
    assert max(stages, key=lambda stage: stage.volume).cost < 10


def test_short_reduced_axes_that_lie_end_to_end_are_one_row():
    def fn(x):
        return (x * x).max((1, 2, 3)), (x > 0).sum((2, 3))

    plan = planned(fn, noise(40, 6, 7, 9), target=SERVER, schedule=with_layout(Layout(4, merge=9)))
    stages = [stage for group in plan.groups() for stage in group.stages]
    assert {stage.body.length for stage in stages if stage.reduces_row} == {378, 63}
    assert max(stage.volume for stage in stages) == 40 * 6
