"""Boundary layers, sources and probes cost only where they are."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import plan_for, planned, shaped
from support import noise

from stridewise.ir import ops
from stridewise.stages import terms


def absorbing(axis):
    def fn(u, low, high):
        slope = jnp.tanh(u - jnp.roll(u, 1, axis - 1))
        near, far = ((slice(None),) * axis + (x,) for x in (slice(5), slice(-5, None)))
        low, high = 0.9 * low + slope[near], 0.9 * high + slope[far]
        return (u + slope).at[near].add(low).at[far].add(high), low, high

    return fn


def arguments(make, shape, axis):
    slab = (*shape[:axis], 5, *shape[axis + 1 :])
    return make(*shape), make(*slab), make(*slab)


@pytest.mark.parametrize("axis", range(3))
def test_a_layer_joins_its_grid_with_no_halo(axis):
    planned(absorbing(axis), *arguments(noise, (12, 13, 21), axis))
    (group,) = plan_for(absorbing(axis), *arguments(shaped, (200, 200, 200), axis)).groups()
    assert not any(group.halos) and not any(group.wraps)
    assert range(195, 200) in {stage.spans[axis] for stage in group.stages}


@pytest.mark.parametrize("is_on", [False, True])
def test_a_branch_gets_only_the_part_that_it_reads(is_on):
    def fn(u, is_on):
        energy = jnp.exp(u) * u
        return lax.cond(is_on, lambda: (2 * energy)[1:, 7].sum(), lambda: energy[3, 8:10].sum())

    planned(fn, noise(9, 40, 20), np.bool_(is_on))
    plan = plan_for(fn, shaped(100, 100, 100), shaped(dtype="bool"))
    assert max(stage.volume for group in plan.groups() for stage in group.stages) == 99 * 3 * 100


def test_a_costly_source_on_one_plane_is_computed_in_vectors():
    def fn(u, phase):
        return (2 * u).at[4:-4, 4:-4, 9].add(jnp.cos(phase))

    planned(fn, noise(12, 30, 20), noise(4, 22))
    plan = plan_for(fn, shaped(100, 100, 100), shaped(92, 92))
    stages = (stage for group in plan.groups() for stage in group.stages)
    (source,) = (x for x in stages if any(t.detail is ops.cosine for t in terms.walk(x.body)))
    assert source.volume == 92 * 92


def test_a_probe_reads_the_stored_result():
    def fn(u, v):
        new = u * v + 1
        return new, new[:, :, 5] - new[:, :, 6]

    planned(fn, noise(5, 6, 130), noise(5, 6, 130))
    plan = plan_for(fn, shaped(100, 100, 200), shaped(100, 100, 200))
    (probe,) = (x for group in plan.groups() for x in group.stages if len(x.spans) == 2)
    assert not {*probe.reads} & {*plan.arguments}
