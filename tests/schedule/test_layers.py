"""Boundary layers, sources and probes cost only where they are."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import loop_of, plan_for, planned, shaped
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


def wave(source):
    def fn(u, pulse, place):
        def step(state, amplitude):
            old, u = state
            around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (-2, -1))
            new = source(0.25 * around - old, amplitude, place)
            return (u, new), new[..., 3, 4]

        return lax.scan(step, (u, u), pulse)

    return fn


def sponge(u, amplitude, at):
    u = u.at[0, at[0], at[1]].add(amplitude)
    return u.at[:, :8].multiply(0.5).at[:, -8:].multiply(0.5)


SOURCES = {
    "scatter": lambda u, x, at: u.at[1, at[0], at[1]].add(x),
    "slice": lambda u, x, at: lax.dynamic_update_slice(u, x[None, None, None], (1, at[0], at[1])),
    "batch": lambda u, x, at: u.at[jnp.arange(len(u)), 5, at].add(x),
    "sponge": sponge,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_source_at_a_run_time_place_leaves_the_steps_in_one_pass(source):
    planned(wave(source), noise(5, 33, 18), noise(5), np.int32([31, -2, 0, 40, 7]))
    args = shaped(8, 1000, 1000), shaped(24), shaped(8, dtype="int32")
    deep = loop_of(plan_for(wave(source), *args)).time_blocks[0]
    passes = [x for x in deep.body.groups() if x.extents == (8, 1000, 1000)]
    assert deep.depth > 2 and len(passes) == 1


def test_layers_on_all_sides_leave_the_steps_in_one_pass():
    def fn(u, v):
        def step(_, state):
            u, v, top, bottom = state
            slope = u[1:] - jnp.roll(u, 1, 1)[:-1]
            top, bottom = 0.9 * top + slope[:8], 0.9 * bottom + slope[-8:]
            v = (v + slope).at[:8].add(top).at[-8:].add(bottom)
            return u.at[1:-1].add(v[1:] - v[:-1]), v, top, bottom

        return lax.fori_loop(0, 24, step, (u, v, u[:8], u[-8:]))

    deep = loop_of(plan_for(fn, shaped(4000, 2000), shaped(3999, 2000))).time_blocks[0]
    assert deep.depth > 2 and sum(x.extents == (4000, 2000) for x in deep.body.groups()) == 1
