"""A reduction of a row shares its loop with the nests that make or update the same row."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from planning import SERVER, TINY, plan_for, planned, run, shaped, with_layout

from stridewise.schedule.joining import riders_by_host
from stridewise.schedule.planner import schedule_of
from stridewise.schedule.search import Search
from stridewise.stages.layout import Layout


class Unjammed(with_layout(Layout(4, shares_passes=True, running_totals=True))):
    def jam_fronts(self, function):
        pass


def riders(plan):
    return sum(len(x) for group in plan.groups() for x in riders_by_host(group).values())


def numbers(*shape):
    return np.random.default_rng(0).uniform(0.5, 1, shape).astype(np.float32)


def forces(x):
    return jax.grad(lambda x: jax.lax.rsqrt(((x[None] - x[:, None]) ** 2).sum(-1) + 1).sum())(x)


def both_ways(a):
    return (a * a[0]).sum(1), (a * a[:, :1]).sum(0)


def with_a_result(a):
    y = jnp.exp(a)
    return y, y.sum(1)


@pytest.mark.parametrize("target", [TINY, SERVER])
@pytest.mark.parametrize(
    ("fn", "shape"),
    [(jax.nn.softmax, (40, 333)), (with_a_result, (40, 301)), (both_ways, (260, 277))],
)
def test_joining_changes_no_bit(fn, shape, target):
    """No row is a whole number of vectors, and a total must not take its last ones twice."""
    target = dataclasses.replace(target, reduction_block=4096)
    plan = planned(fn, a := numbers(*shape), target=target, schedule=Unjammed)
    assert riders(plan)
    apart = schedule_of(plan, lambda group: dataclasses.replace(group.schedule, join=False))
    np.testing.assert_equal(*(run(fn, [a], target, x) for x in (Unjammed, apart)))


def test_the_gradient_of_a_pair_energy_is_one_loop():
    plan = plan_for(forces, shaped(6000, 3), schedule=Search)
    group = max(plan.groups(), key=lambda group: group.work)
    assert group.extents == (6000, 6000)
    assert riders(plan) == len(group.nests) - 1


def test_a_row_that_is_read_at_other_places_does_not_ride():
    def fn(a):
        y = jnp.exp(jnp.sin(a))
        return (y * y[:, ::-1]).sum(1)

    assert not riders(planned(fn, numbers(9, 70), target=SERVER, schedule=Unjammed))
