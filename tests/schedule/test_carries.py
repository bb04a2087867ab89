"""Loops that store their carries otherwise than the program does."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, loop_of, plan_for, planned, shaped, with_layout

from stridewise.errors import InputError
from stridewise.schedule.data import from_text, to_text
from stridewise.schedule.planner import schedule_of
from stridewise.stages.layout import Layout, Storage


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def checkerboard(u):
    (ny, nx), row = u.shape, jnp.arange(1, u.shape[0] - 1)[:, None]

    def sweep(_, u):
        for colour in 0, 1:
            k = (row * nx + 1 + 2 * jnp.arange(nx // 2 - 1) + (row + colour) % 2).ravel()
            u = u.at[k].set(0.25 * (u[k - 1] + u[k + 1] + u[k - nx] + u[k + nx]))
        return u

    return lax.fori_loop(0, 6, sweep, u.ravel()).reshape(ny, nx)


def stream(f):
    moved = [jnp.roll(f[..., q], (q // 3 - 1, q % 3 - 1), (0, 1)) for q in range(f.shape[-1])]
    return 0.9 * jnp.stack(moved, -1) + 0.01 * f.sum(-1, keepdims=True)


def streaming(f):
    return lax.fori_loop(0, 12, lambda _, f: stream(f), f)


def test_a_flat_checkerboard_is_one_dense_group_blocked_in_time():
    plan = plan_for(checkerboard, shaped(3001, 4002))
    (group,), loop = plan.groups(), loop_of(plan)
    assert group.extents == (3001, 4002) and loop.time_blocks[0].depth > 1
    assert not any(stage.is_update for stage in group.stages)


@pytest.mark.parametrize("shape", [(7, 30), (50, 6), (45, 28)])
def test_a_checkerboard_is_right_flat_or_on_its_axes(shape):
    on_axes = Storage((shape[0] * shape[1],), shape, (0, 1))
    for carries in (), (on_axes,):
        planned(checkerboard, noise(*shape), schedule=with_layout(Layout(carries=carries)))


def test_records_get_a_plane_for_each_field_and_the_schedule_says_so():
    plan = plan_for(streaming, shaped(2000, 2000, 9))
    assert [carry.shape for carry in loop_of(plan).writes] == [(9, 2000, 2000)]
    again = plan_for(
        streaming, shaped(2000, 2000, 9), schedule=from_text(to_text(schedule_of(plan)))
    )
    assert schedule_of(again) == schedule_of(plan)


def test_two_conversions_are_not_spent_on_two_trips():
    def twice(f):
        return lax.fori_loop(0, 2, lambda _, f: f * f, f)

    plan = plan_for(twice, shaped(2000, 2000, 3), target=SERVER)
    assert not plan.block.source.graph.layout.carries


def test_a_while_and_the_loop_within_it_store_a_carry_alike():
    def fn(f):
        return lax.while_loop(lambda f: jnp.abs(f).max() > 0.5, streaming, f)

    layout = Layout(4, carries=(Storage((5, 18, 3), (5, 18, 3), (2, 0, 1)),))
    outer = loop_of(planned(fn, noise(5, 18, 3), schedule=with_layout(layout)))
    assert loop_of(outer.time_blocks[0].body).writes[0].shape == (3, 5, 18)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [("axes=(2, 4), order=(0, 1)", "do not hold"), ("axes=(2, 3), order=(1, 1)", "not an order")],
)
def test_a_storage_that_loses_elements_is_refused(fields, cause):
    with pytest.raises(InputError, match=f"line 1 .*{cause}"):
        from_text(
            f"BlockSchedule(layout=Layout(carries=(Storage(shape=(6,), {fields}),)), steps=())"
        )


def is_dense(plan):
    """Whether every update has become a formula for each element."""
    return not any(stage.is_update for group in plan.groups() for stage in group.stages)


@pytest.mark.parametrize("shape", [(27, 29), (26, 30)])
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("how", ["set", "add"])
def test_colours_that_are_lists_of_places_are_dense_loops(shape, is_flat, how):
    i, j = np.indices(shape)
    inner = (i > 0) & (j > 0) & (i < shape[0] - 1) & (j < shape[1] - 1)

    def fn(u):
        for colour in 0, 1:
            i_, j_ = np.nonzero(inner & ((i + j) % 2 == colour))
            places = [(i_ + di, j_ + dj) for di, dj in ((0, 0), (-1, 0), (1, 0), (0, 1))]
            here, *near = [np.ravel_multi_index(x, shape) for x in places] if is_flat else places
            u = getattr(u.at[here], how)(sum(u[x] for x in near) / 4)
        return u

    u = noise(*shape)
    assert is_dense(planned(fn, u.ravel() if is_flat else u, schedule=with_layout(Layout(4))))


@pytest.mark.parametrize("records", [False, True])
def test_a_push_round_a_periodic_box_is_a_dense_loop(records):
    ny, nx, shifts = 13, 14, np.array([(0, 0), (1, 0), (-1, 1), (0, -1), (2, 1)])

    def fn(f):
        cell, q = jnp.arange(ny * nx)[:, None], jnp.arange(5)
        to = (cell // nx + shifts[:, 0]) % ny * nx + (cell + shifts[:, 1]) % nx
        old, new = ((6 * x + q if records else ny * nx * q + x) for x in (cell, to))
        return f.at[new].set(2 * f[old])

    assert is_dense(planned(fn, noise(6 * ny * nx), schedule=with_layout(Layout(4))))
