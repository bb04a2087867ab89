"""Programs that keep their time levels in one array, and trips that take turns."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import loop_of, plan_for, planned, shaped
from support import agrees, noise

from stridewise.schedule.plan import Branch


def smooth(u):
    return 0.4 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1))


def by_the_counter(u, trips):
    def step(t, u):
        new = smooth(u[t % 3]) - 0.1 * u[(t + 2) % 3]
        return u.at[(t + 1) % 3, 1:-1, 1:-1].set(new[1:-1, 1:-1])

    return lax.fori_loop(0, trips, step, u)


def by_rotating_carries(u, trips):
    def step(_, state):
        u, old, now, new = state
        return u.at[..., new].set(smooth(u[..., now]) - 0.1 * u[..., old]), now, new, old

    return lax.fori_loop(0, trips, step, (jnp.moveaxis(u, 0, -1), 0, 1, 2))


def by_a_branch(u, trips):
    return lax.fori_loop(0, trips, lambda t, u: lax.cond(t & 1, smooth, jnp.tanh, u), u[0])


STYLES = by_the_counter, by_rotating_carries, by_a_branch


@pytest.mark.parametrize("style", STYLES)
def test_a_round_of_turns_is_one_pass(style):
    loop = loop_of(plan_for(lambda u: style(u, 60), shaped(3, 3000, 3000)))
    body = loop.time_blocks[0].body
    (group,) = (x for x in body.groups() if x.extents[-1] > 1)
    assert loop.count < 60 and not any(isinstance(step, Branch) for step in body.steps)
    assert not any(stage.is_update for stage in group.stages)


@pytest.mark.parametrize("style", STYLES)
def test_the_last_round_may_be_short(style):
    u = noise(3, 90, 100)
    for trips in -1, 0, 1, 5, 6, 7:
        agrees(style, u, np.int32(trips))
    agrees(lambda u: style(u, 11), u)


def test_a_carry_that_does_not_come_back_is_not_taken_as_known():
    def fn(u):
        def step(t, state):
            u, k = state
            return u.at[t % 2].set(smooth(u[k % 3])), jnp.minimum(k + 1, 4)

        return lax.fori_loop(0, 9, step, (u, 0))

    agrees(fn, noise(3, 90, 100))


def tendencies(temp, change, now, then):
    change = change.at[2:-2, 2:-2, now].set(smooth(temp[..., now])[2:-2, 2:-2])
    change = change.at[:, 0, now].add(1).at[:, 1:, now].add(temp[:, 1:, then])
    return temp.at[..., then].add(1.6 * change[..., now] - 0.6 * change[..., then])


def test_updates_of_a_level_that_run_time_picks_are_one_pass():
    level, field = shaped(dtype="int32"), shaped(2000, 2000, 3)
    plan = plan_for(tendencies, field, field, level, level)
    (group,) = (x for x in plan.groups() if x.extents[-1] > 1)
    assert not any(stage.is_update for stage in group.stages)


@pytest.mark.parametrize("levels", [(0, 1), (2, 2), (-1, 0), (3, 1), (1, -4)])
def test_such_levels_may_be_equal_or_outside(levels):
    planned(tendencies, noise(9, 21, 3), noise(9, 21, 3, seed=1), *np.int32(levels))
