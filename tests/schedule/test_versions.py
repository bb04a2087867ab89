"""Formulas with many parts: which get code of their own, and which are stored apart."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import TINY, plan_for, planned, shaped, with_layout
from support import agrees, kernel_calls, noise

import stridewise as sw
from stridewise import index as ix
from stridewise.ir import ops
from stridewise.lower.cpu.plans import lower
from stridewise.lower.cpu.versions import row_versions
from stridewise.stages import terms
from stridewise.stages.fragments import fragmented_axes
from stridewise.stages.layout import Layout


def faces(q):
    """Each face takes its halo from others, in its own way."""
    wide, count = jnp.pad(q, ((0, 0), (1, 1), (1, 1))), len(q)
    for k in range(count):
        wide = wide.at[k, 0, 1:-1].set(q[(k + 1) % count, ::-1, -1] if k % 2 else q[k - 1, -1])
        wide = wide.at[k, 1:-1, -1].set(q[k - 2, 0] if k % 3 else q[k - 1, :, 0])
    return wide[:, :-2, 1:-1] + wide[:, 1:-1, 2:] - 2 * q


@pytest.mark.parametrize("count", [3, 6, 9])
def test_an_axis_with_many_formulas_leaves_the_other_axes_their_interior(count):
    planned(faces, noise(count, 30, 30))
    (group,) = plan_for(faces, shaped(count, 400, 400)).groups()
    rows = {ix.axis_name(0): range(count), ix.axis_name(1): range(400)}
    for stage in (stage for stage in group.stages if len(stage.spans) == 3):
        boxes, _ = row_versions([stage.body], rows)
        assert sum(math.prod(map(len, box.values())) for box in boxes) > 0.99 * count * 400
        inner = ix.narrowing({**boxes[-1], ix.axis_name(2): range(8, 392)})
        reads = terms.accesses(terms.substitution(inner)(stage.body))
        assert all(access.index[-1].scale_of(ix.axis_name(2)) == 1 for access in reads)


def bands(u, axis):
    size = u.shape[axis] // 20
    parts = (lax.slice_in_dim(u, k * size, (k + 1) * size, axis=axis) for k in range(20))
    return jnp.concatenate([k * jnp.roll(x, k, 1 - axis) for k, x in enumerate(parts)], axis)


def with_obstacles(u):
    u = u + jnp.roll(u, 1, 0)
    for k in range(1, 14):
        i, j = k * len(u) // 15, 7 * k % 13 * len(u) // 15
        u = u.at[i, j : j + 3].set(u[i - 1, j : j + 3]).at[i + 1 : i + 3, j].add(k)
    return u


def with_a_map_of_materials(u):
    speed = with_obstacles(jnp.ones_like(u))
    return lax.fori_loop(0, 20, lambda _, u: 0.1 * speed * jnp.roll(u, 1, 1), u)


MANY_PARTS = {
    "bands of rows": lambda u: bands(u, 0),
    "bands of columns, read again": lambda u: jnp.diff(bands(u, 1)),
    "long records": lambda u: jnp.stack([u[:, k % 7].ravel() * k for k in range(40)], -1),
    "small updates": with_obstacles,
    "small updates before a loop": with_a_map_of_materials,
}


@pytest.mark.parametrize("name", MANY_PARTS)
def test_no_element_computes_all_of_many_parts(name):
    fn, by_parts = MANY_PARTS[name], Layout(4, in_place=True, by_parts=True)
    planned(fn, noise(60, 60), schedule=with_layout(by_parts))
    stages = [s for group in plan_for(fn, shaped(1000, 1000)).groups() for s in group.stages]
    assert not any(fragmented_axes(stage.body, stage.shape) for stage in stages)


def test_a_few_point_sources_leave_only_their_own_rows_to_the_general_version():
    def fn(u):
        u = u + jnp.roll(u, 1, 0)
        return u.at[130, 5].add(1).at[560, 700].add(2).at[850, 20].add(3)

    (group,) = plan_for(fn, shaped(1000, 1000)).groups()
    boxes, _ = row_versions([group.stages[-1].body], {ix.axis_name(0): range(1000)})
    assert len({row for box in boxes for row in box[ix.axis_name(0)]}) >= 997


def test_small_updates_that_fill_an_array_are_not_left_to_xla():
    def fn(x):
        table = jnp.zeros((len(x), 20))
        for k in range(20):
            table = table.at[:, k].set(x * k)
        return table

    agrees(fn, noise(5000), fallback=True)
    assert kernel_calls(sw.jit(fn), noise(5000)) == 1


@pytest.mark.parametrize("shift", [0, 1, -3, 8, 93, 100, 1234])
def test_a_row_that_is_rolled_by_any_amount_is_gathered_only_at_its_seam(shift):
    def fn(u, shift):
        return jnp.roll(u, (shift, shift), (0, 1)) - u

    plan = planned(fn, noise(5, 100), np.int32(shift))
    every = [*lower(plan, TINY).function.walk()]
    seams = [op.regions[0] for op in every if op.kind is ops.case]
    gathers = [op for op in every if op.kind is ops.load_each]
    assert gathers and all(any(op in seam.ops for seam in seams) for op in gathers)


def test_a_short_row_of_periodic_blocks_has_no_gathers():
    def fn(u):
        return sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (1, 2))

    plan = planned(fn, noise(40, 6, 6), schedule=with_layout(Layout(1, merge=6)))
    assert ops.load_each not in {op.kind for op in lower(plan, TINY).function.walk()}
