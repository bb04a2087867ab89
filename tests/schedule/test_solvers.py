"""Iterative solvers cannot be blocked in time, so each trip should touch little memory."""

import jax.numpy as jnp
import numpy as np
import pytest
from fuzz.guards import GuardedKernel
from jax import lax
from planning import TINY, loop_of, plan_for, planned, shaped
from support import noise, prepared, verified

from stridewise.ir import interpret
from stridewise.pipeline import cpu
from stridewise.schedule.buffers.reuse import overwrite_carries
from stridewise.schedule.planner import schedule_of
from stridewise.schedule.search import Search


class Overwriting(Search):
    def overwrite(self, body):
        overwrite_carries(body, is_wanted=True)


def descent(b, k, trips):
    east, south = (0.5 * (k + jnp.roll(k, 1, axis)) for axis in range(2))

    def step(_, state):
        x, r, smooth = state
        ar = 4 * r - east * jnp.roll(r, 1, 0) - south * jnp.roll(r, 1, 1)
        rate = jnp.vdot(r, r) / jnp.vdot(r, ar)
        return x + rate * r, r - rate * ar, 0.5 * (smooth + jnp.roll(smooth, 1, 0))

    return lax.fori_loop(0, trips, step, (b, b, k))


@pytest.mark.parametrize("trips", [0, 1, 2, 3])
def test_carries_that_are_read_only_by_their_own_update_are_overwritten(trips):
    args = noise(13, 43), 0.5 * noise(13, 43), np.int32(trips)
    plan = planned(descent, *args, schedule=Overwriting)
    assert len(loop_of(plan).time_blocks[-1].body.overwritten) == 2  # but not the third


def test_the_search_overwrites_carries_that_then_fit_the_cache():
    args = shaped(1000, 1000), shaped(1000, 1000), shaped(dtype="int32")
    plan = plan_for(descent, *args)
    again = plan_for(descent, *args, schedule=schedule_of(plan))
    assert all(len(loop_of(x).time_blocks[-1].body.overwritten) == 2 for x in (plan, again))


def test_coefficients_that_share_an_array_are_computed_in_the_loop():
    planned(descent, noise(30, 43), 0.5 * noise(30, 43), np.int32(2))
    plan = plan_for(descent, shaped(1000, 1000), shaped(1000, 1000), shaped(dtype="int32"))
    assert {x for x in loop_of(plan).reads if x.size == 10**6} == {*plan.arguments[:2]}


def test_a_donated_start_of_two_carries_outlasts_the_first_trip():
    def fn(b, trips):
        def step(_, state):
            x = 3 * state[0] + 1
            return x, jnp.roll(state[1], 1, 0) + x.sum()

        return lax.fori_loop(0, trips, step, (b, b))

    args, aliases = (np.arange(860, dtype=np.int32).reshape(20, 43), np.array(3, np.int32)), {0: 0}
    function = prepared(fn, *args)
    loop = loop_of(cpu.plan(function, TINY, aliases=aliases, schedule=Overwriting))
    assert loop.overwrites and all(each.body.overwritten for each in loop.time_blocks)
    llvm = cpu.llvm(function, TINY, verified, aliases, Overwriting)
    kernel = GuardedKernel(llvm, [result.tile for result in function.results], aliases)
    np.testing.assert_array_equal(kernel(*args, at_end=True), interpret(function, *args))
