"""Minima and maxima of neighbours: their special values, and their spelling as a stack."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, plan_for, planned, run, shaped, with_layout
from support import noise

from stridewise.stages.layout import Layout


@pytest.mark.parametrize("has_extremes", [False, True])
def test_nans_and_signed_zeros_pass_through_vectors(has_extremes):
    def fn(a, b):
        return jnp.minimum(a, b), jnp.maximum(a, b)

    special = 0.0, -0.0, 1.5, -1.5, 3.0, np.inf, -np.inf, np.nan
    a, b = np.float32([*itertools.product(special, repeat=2)]).T.copy()
    results = run(fn, (a, b), dataclasses.replace(SERVER, threads=1, has_extremes=has_extremes))
    for got, pick, sign in zip(
        results, (np.minimum, np.maximum), (np.logical_or, np.logical_and), strict=True
    ):
        np.testing.assert_array_equal(got, pick(a, b))
        assert not np.signbit(got[np.isnan(got)]).any()
        zeros = (a == 0) & (b == 0)
        np.testing.assert_array_equal(
            np.signbit(got)[zeros], sign(np.signbit(a), np.signbit(b))[zeros]
        )


def test_a_reduction_of_stacked_neighbours_is_a_stencil():
    def fn(u):
        speed = jnp.sqrt(1 + u * u)
        return abs(jnp.stack([jnp.roll(speed, k, 0) for k in range(-3, 4)])).max(0)

    planned(fn, noise(30, 20))
    plan = plan_for(fn, shaped(2000, 2000), schedule=with_layout(Layout(4)))
    (group,) = plan.groups()
    assert not any(stage.is_reduction for stage in group.stages)


def test_nans_and_signed_zeros_pass_through_a_recurrence():
    def fn(x):
        def step(both, x):
            return (new := (jnp.minimum(both[0], x), jnp.maximum(both[1], -x))), new

        return lax.scan(step, (x[0], -x[0]), x)[1]

    x = np.array([1, 0.0, -0.0, 0.0, -1, np.nan, -np.inf], np.float32)
    lows, highs = run(fn, [x], dataclasses.replace(SERVER, threads=1))
    want = np.array([1, 0.0, -0.0, -0.0, -1, np.nan, np.nan], np.float32)
    for got in lows, -highs:
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got[:5]), np.signbit(want[:5]))
