"""Several rows in one loop: stencils that share neighbours, and transposes in registers."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, plan_for, planned, run, shaped
from support import noise, read, stablehlo

from stridewise.errors import InputError
from stridewise.ir import ops
from stridewise.pipeline import cpu
from stridewise.schedule.jamming import jammed_nests
from stridewise.schedule.planner import schedule_of
from stridewise.schedule.search import Search


def jamming(count, axis, **more):
    class Jamming(Search):
        def tile(self, group, around):
            seconds = super().tile(group, around)
            if axis < len(group.extents) - 1:
                group.schedule = dataclasses.replace(
                    group.schedule, jam=count, jam_axis=axis, **more
                )
            return seconds

    return Jamming


def periodic(x):
    def step(_, x):
        return sum(jnp.roll(x, shift, axis) for shift in (-1, 2) for axis in range(x.ndim)) / 6

    return lax.fori_loop(0, 4, step, x)


def padded(x):
    for _ in range(2):
        wide = jnp.pad(x, 1)
        x = x * x - wide[2:, 1:-1, 1:-1] + wide[1:-1, :-2, 2:]
    return x


def turned(x):
    return jnp.swapaxes(x, 0, 2) + 1, jnp.swapaxes(x, 1, 2)


@pytest.mark.parametrize("fn", [periodic, padded, turned])
@pytest.mark.parametrize(
    ("count", "axis", "nontemporal"), [(2, 0, True), (3, 1, True), (4, 0, False)]
)
def test_jammed_rows_give_the_same_results(fn, count, axis, nontemporal):
    plan = planned(fn, noise(13, 11, 35), schedule=jamming(count, axis, nontemporal=nontemporal))
    assert any(map(jammed_nests, plan.groups()))


def test_a_transpose_loads_vectors_and_no_single_lanes():
    function = read(stablehlo(lambda x: x.T * 2, shaped(1024, 2048)))
    (group,) = cpu.plan(function, SERVER).groups()
    assert group.schedule.jam == 16
    loads = [op.result for op in cpu.nests(function, SERVER).function.walk() if op.kind is ops.load]
    assert sum(x.shape == (16,) for x in loads) == 16


def test_a_wide_stencil_in_the_cache_shares_rows_and_a_pointwise_op_does_not():
    def tall(x):
        return sum((k + 1) * x[k : k - 9] for k in range(9))

    (stencil,), (plain,) = (plan_for(fn, shaped(300, 600)).groups() for fn in (tall, jnp.tanh))
    assert (stencil.schedule.jam, plain.schedule.jam) == (2, 1)


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_jam_as_long_as_a_periodic_axis_is_not_made_across_its_seam(shift):
    def fn(x):
        return jnp.roll(y := jnp.tanh(x), shift, 1) - y

    plan = planned(fn, noise(6, 4, 40), schedule=jamming(4, 1, tile=(6, 3, 40)))
    assert any(jammed_nests(group) and group.wraps[1] for group in plan.groups())


def test_a_jam_along_the_row_is_refused():
    plan = plan_for(jnp.tanh, shaped(30, 60))
    schedule = schedule_of(plan, lambda x: dataclasses.replace(x.schedule, jam=2, jam_axis=1))
    with pytest.raises(InputError, match="along one of its axes but the last"):
        plan_for(jnp.tanh, shaped(30, 60), schedule=schedule)


@pytest.mark.parametrize("reduce", [jnp.sum, jnp.argmax])
def test_rows_that_share_a_loop_are_reduced_to_the_same_bits(reduce):
    def fn(x):
        return reduce(x * x[0], 1)

    x, target = noise(45, 203), dataclasses.replace(SERVER, threads=1)
    assert any(map(jammed_nests, planned(fn, x, target=target, schedule=jamming(4, 0)).groups()))
    together, alone = (run(fn, [x], target, jamming(count, 0)) for count in (4, 1))
    np.testing.assert_array_equal(together, alone)


def test_a_large_matrix_is_read_in_several_streams_and_no_more_than_are_followed():
    matrix, vector = shaped(8000, 8000), shaped(8000)
    assert next(plan_for(jnp.matmul, matrix, vector).groups()).schedule.jam == SERVER.busy_streams
    layout = plan_for(jnp.matmul, vector, matrix).block.source.graph.layout
    assert layout.reduced_rows <= SERVER.prefetched_streams
