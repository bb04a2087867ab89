"""Loops over a batch, run a tile at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, loop_of, plan_for, planned, shaped
from support import read, stablehlo

from stridewise.analysis.independence import is_masked
from stridewise.ir import ops
from stridewise.pipeline import cpu
from stridewise.schedule.data import from_text, to_text
from stridewise.schedule.plan import Loop
from stridewise.schedule.planner import schedule_of
from stridewise.schedule.search import Search


class Tiled(Search):
    def batch(self):
        return 5

    def pick(self, drafts):
        tiled = [draft for draft in drafts if draft.block.source.graph.layout.batch]
        return super().pick(tiled or drafts)


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def tile_loops(plan):
    loops = (step for inner in plan.nested() for step in inner.steps if isinstance(step, Loop))
    return [loop for loop in loops if loop.control.is_parallel]


@jax.vmap
def there_and_back(x):
    def smooth(y, v):
        return 2 * (0.5 * y + v,)

    return lax.scan(smooth, 0.0, lax.scan(smooth, 0.0, x)[1], reverse=True)[1]


@jax.vmap
def halvings(x):
    return lax.while_loop(lambda s: s[0] > 0.01, lambda s: (s[0] / 2, s[1] + 1), (jnp.abs(x), 0))


@jax.vmap
def nested_whiles(x):
    def outer(s):
        inner = lax.while_loop(lambda y: y < 4, lambda y: 2 * y + 1, jnp.abs(s[0]))
        return s + jnp.stack([1 / inner, jnp.float32(1)])

    return lax.while_loop(lambda s: s[0] < 1, outer, jnp.stack([x, 0 * x]))


def search(x):
    return jnp.searchsorted(jnp.linspace(-1, 1, 50) ** 3, x, method="scan")


def down_the_columns(x):
    return lax.fori_loop(1, len(x), lambda k, x: x.at[k].add(0.5 * x[k - 1]), x)


def repeated(step):
    return lambda x: lax.fori_loop(0, 3, lambda _, x: step(x), x)


def with_a_total_between(x):
    y = repeated(jnp.sin)(x)
    return y, repeated(lambda z: z * y.sum())(y)


@jax.vmap
def table_of_costs(x):
    def row(above, v):
        return lax.scan(lambda left, up: 2 * (jnp.minimum(left, up) + v,), v, above)[1], None

    return lax.scan(row, x, x[:4])[0]


@jax.vmap
def with_shared_pivots(x):
    """The pivots are the same for all of the batch, and as many as it has elements."""

    def forward(carry, v):
        return 2 * ((1 / (3 - carry[0]), v + carry[0] * carry[1]),)

    rows = lax.scan(forward, (0.0, 0.0), x)[1]
    return lax.scan(lambda y, row: 2 * (row[1] - row[0] * y,), 0.0, rows, reverse=True)[1]


def along_the_rows(x):
    return lax.fori_loop(1, x.shape[1], lambda k, x: x.at[:, k, 1:].add(x[:, k - 1, :-1] / 2), x)


def solves_at_each_step(x):
    ones = 1 + x * x
    return repeated(lambda y: lax.linalg.tridiagonal_solve(ones, 4 * ones, ones, y))(x[..., None])


def total_of_a_stencil(x):
    """The total alone has a batch axis, and each tile would have to run all of the stencil."""

    def step(_, pair):
        return pair[0] + pair[1], jnp.roll(pair[1], 1, (0, 1))

    return lax.fori_loop(0, 3, step, (x, x))[0]


def rare_work(x):
    """As a batch, every row would pay for the rare arm. So each trip is a tile."""

    def trip(_, row):
        return None, (lax.cond(row[0] > 0.5, there_and_back, jnp.abs, row[None]), row.max())

    return lax.scan(trip, None, x, reverse=True)[1]


def both_ways(x):
    return there_and_back(there_and_back(x).T).T


class Turned(Tiled):
    def pick(self, drafts):
        turned = [draft for draft in drafts if draft.block.source.graph.layout.batch_last]
        return super().pick(turned or drafts)


@pytest.mark.parametrize(
    ("fn", "shape"),
    [(table_of_costs, (23, 7)), (along_the_rows, (23, 6, 3)), (solves_at_each_step, (23, 7))],
)
def test_loops_in_a_tile_may_have_the_batch_last(fn, shape):
    (loop,) = tile_loops(planned(fn, noise(*shape), schedule=Turned))
    inner = [step for plan in loop.plans[0].nested() for step in plan.steps]
    carries = [x for step in inner if isinstance(step, Loop) for x in step.writes]
    assert carries and all(x.shape[-1] == 5 for x in carries)


@pytest.mark.parametrize(
    ("fn", "shape", "runs"),
    [
        (there_and_back, (43, 21), 1),
        (jax.vmap(there_and_back), (3, 19, 17), 1),
        (halvings, (53,), 1),
        (jax.vmap(halvings), (7, 9), 1),
        (nested_whiles, (47,), 1),
        (search, (61,), 1),
        (down_the_columns, (6, 43), 1),
        (repeated(lambda x: x + jnp.roll(x, 1, 0) * x.max(0)), (12, 12), 1),
        (with_a_total_between, (41,), 2),
        (with_shared_pivots, (21, 21), 1),
        (both_ways, (23, 21), 2),
        (rare_work, (23, 21), 1),
    ],
)
def test_tiles_give_the_same_results(fn, shape, runs):
    assert len(tile_loops(planned(fn, noise(*shape), schedule=Tiled))) == runs


@pytest.mark.parametrize(
    "fn",
    [
        repeated(lambda x: x + jnp.roll(x, 1, (0, 1))),
        repeated(lambda x: x + x.T),
        repeated(lambda x: x - x.mean()),
        repeated(lambda x: x * x[0] * x[:, :1]),
        lambda x: lax.while_loop(lambda x: (x < 1).any(), lambda x: x + 1, x),
        total_of_a_stencil,
    ],
)
def test_elements_that_depend_on_each_other_are_not_tiled(fn):
    assert not tile_loops(plan_for(fn, shaped(24, 24), schedule=Tiled))


def test_a_map_does_not_give_each_thread_a_large_trip_of_its_own():
    assert tile_loops(plan_for(rare_work, shaped(40, 1000), schedule=Tiled))
    assert not tile_loops(plan_for(rare_work, shaped(40, 10_000_000), schedule=Tiled))


def test_a_mask_is_carried_only_if_a_stopped_element_stays_stopped():
    def masked(predicate):
        def fn(x):
            return lax.while_loop(
                lambda x: predicate(x).any(), lambda x: jnp.where(predicate(x), x - 1, x), x
            )

        function = cpu.searching(read(stablehlo(fn, shaped(40))), SERVER).stager.function
        (loop,) = (op for op in function.ops if op.kind is ops.while_)
        return is_masked(loop)

    assert masked(lambda x: x > 0)
    assert not masked(lambda x: x > jnp.roll(x, 1) + 1)


def test_a_tile_fills_vectors_where_a_trip_takes_one_row_of_its_carry():
    class Sized(Tiled):
        batch = Search.batch

    (loop,) = tile_loops(plan_for(down_the_columns, shaped(1000, 1024), schedule=Sized))
    assert loop.count <= 1024 // 32


def test_both_sweeps_share_a_tile_at_any_number_of_threads():
    x = shaped(20_000, 300)
    plan = plan_for(there_and_back, x)
    (body,) = loop_of(plan).plans
    assert tile_loops(plan) and sum(isinstance(step, Loop) for step in body.steps) == 2
    assert not any(group.schedule.grain for group in body.groups())
    alone = plan_for(there_and_back, x, target=dataclasses.replace(SERVER, threads=1))
    assert loop_of(alone).count == loop_of(plan).count
    again = plan_for(there_and_back, x, schedule=from_text(to_text(schedule_of(plan))))
    assert schedule_of(again) == schedule_of(plan)


def test_a_short_batch_of_irregular_solvers_runs_in_tiles_with_the_batch_last():
    parents = np.random.default_rng(0).integers(0, np.arange(1, 61))

    def cell(v):
        def step(v, _):
            v = lax.fori_loop(0, 60, lambda k, v: v.at[jnp.asarray(parents)[k]].add(v[k] / 9), v)
            return jnp.tanh(v[parents[::-1]]), v[:1]

        return lax.scan(step, v, length=500)[1]

    loop = loop_of(plan_for(jax.vmap(cell), shaped(64, 60)))
    assert (loop.control.is_parallel, loop.count) == (True, 2)
    assert (1, 32) in {group.extents for group in loop_of(loop.plans[0]).plans[0].groups()}
