"""Values get the storage and the loop order that their readers want, where that pays."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, plan_for, planned, shaped, with_layout

from stridewise.ir import ops
from stridewise.schedule.data import from_text, to_text
from stridewise.schedule.planner import schedule_of
from stridewise.schedule.search import Search
from stridewise.stages.layout import Layout, Storage
from stridewise.stages.storage import repeated_reads, strided_reads
from stridewise.stages.terms import walk


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def stages_of(plan):
    return [stage for group in plan.groups() for stage in group.stages]


def layout_of(plan):
    return plan.block.source.graph.layout


def nearest(x, y):
    return ((x[:, None] - y) ** 2).sum(2).min(1)


def test_records_that_are_read_many_times_become_fields_once():
    args = shaped(3000, 3), shaped(4000, 3)
    plan = plan_for(nearest, *args)
    assert layout_of(plan).copies == (Storage((4000, 3), (4000, 3), (1, 0)),)
    assert not any(map(repeated_reads, stages_of(plan)))
    again = plan_for(nearest, *args, schedule=from_text(to_text(schedule_of(plan))))
    assert schedule_of(again) == schedule_of(plan)


def test_records_that_are_read_once_stay_as_they_are():
    plan = plan_for(lambda x: (x * x).sum(1), shaped(1_000_000, 3))
    assert not layout_of(plan).copies and len(stages_of(plan)) == 1


@pytest.mark.parametrize("shape", [(40, 3), (120,)])
def test_a_copy_holds_the_same_elements(shape):
    def fn(x, y):
        return nearest(x, y.reshape(40, 3))

    layout = Layout(4, copies=(Storage(shape, (40, 3), (1, 0)),))
    plan = planned(fn, noise(30, 3), noise(*shape), schedule=with_layout(layout))
    assert (3, 40) in [stage.shape for stage in stages_of(plan)]


def test_a_table_with_short_rows_has_its_vectors_along_its_long_axis():
    plan = plan_for(nearest, shaped(400_000, 2), shaped(40, 2))
    assert layout_of(plan).values and not any(stage.reduces_row for stage in stages_of(plan))


def test_products_of_small_matrices_have_their_vectors_along_the_batch():
    def cube(a):
        return jnp.einsum("ijn,jkn->ikn", jnp.einsum("ijn,jkn->ikn", a, a), a)

    assert {x.shape[-1] for x in stages_of(plan_for(cube, shaped(4, 4, 300_000)))} == {300_000}


def test_no_other_order_is_planned_if_the_code_needs_all_of_the_budget():
    class Spent(Search):
        def drafts(self, source):
            self.budget.has_room = lambda code: False
            return super().drafts(source)

    plan = plan_for(nearest, shaped(400_000, 2), shaped(40, 2), schedule=Spent)
    assert not layout_of(plan).values


@pytest.mark.parametrize(
    "way", [Storage((6, 20), (6, 20), (1, 0)), Storage((6, 20), (6, 4, 5), (2, 0, 1))]
)
def test_a_value_is_computed_in_the_order_that_the_schedule_gives(way):
    def fn(x):
        return jnp.diff(jnp.exp(x), axis=0)

    plan = planned(fn, noise(6, 20), schedule=with_layout(Layout(values=(way,))))
    assert way.stored_shape in [stage.shape for stage in stages_of(plan)]


def scaled(u, rate):
    return lax.fori_loop(0, 40, lambda _, u: jnp.roll(u, 1, 0) + rate.T * u, u)


def test_an_array_that_a_loop_reads_across_is_turned_before_it():
    plan = plan_for(scaled, shaped(2000, 2000), shaped(2000, 2000))
    assert layout_of(plan).invariants and not layout_of(plan).carries
    assert sum(map(bool, map(strided_reads, stages_of(plan)))) == 1
    layout = Layout(invariants=(Storage((20, 9), (20, 9), (1, 0)),))
    planned(scaled, noise(9, 20) / 9, noise(20, 9) / 9, schedule=with_layout(layout))


def test_several_short_axes_are_merged_into_one_row():
    (stage,) = stages_of(plan_for(lambda x: x[1:] * x[:-1], shaped(400_001, 7, 3)))
    assert stage.shape == (400_000 * 21,)


@pytest.mark.parametrize("rows", [64, 131, 300])
def test_totals_over_short_rows_take_several_rows_side_by_side(rows):
    def fn(x):
        return x.sum(0), x.argmax(0)

    plan = planned(fn, noise(rows, 5), schedule=with_layout(Layout(merge=5, reduced_rows=2)))
    assert any(stage.is_reduction and stage.shape[-1] == 32 * 5 for stage in stages_of(plan))


def test_rows_side_by_side_still_give_the_first_nan():
    x = noise(300, 5)
    x[[7, 33, 64]] = np.nan
    planned(lambda x: x.argmax(0), x, schedule=with_layout(Layout(merge=5, reduced_rows=2)))


def test_a_diagonal_has_no_order_of_its_own():
    def fn(x):
        y = jnp.exp(x)
        return jnp.diagonal(y, axis1=1, axis2=2) * 2, y.sum(1)

    planned(fn, noise(3000, 6, 6), target=SERVER)


def test_records_lose_their_means_without_a_stride():
    plan = plan_for(lambda x: x - x.mean(0), shaped(4_000_000, 6))
    (first,) = (stage for stage in stages_of(plan) if stage.is_reduction and stage.visits > 10**7)
    assert first.shape[-1] == 32 * 6


@pytest.mark.parametrize(("between", "fused"), [(lambda x: x, 5), (lax.optimization_barrier, 0)])
def test_a_short_product_of_matrices_has_multiply_adds(between, fused):
    def fn(x, w):
        return between(x[:, :, None] * w).sum(1)

    plan = planned(fn, noise(9, 6), noise(6, 20), schedule=with_layout(Layout(6)))
    parts = walk(*(stage.body for stage in stages_of(plan)))
    assert sum(term.detail is ops.multiply_add for term in parts) == fused


def test_points_times_a_batch_of_small_matrices_keep_the_batch_first():
    def fn(matrices, points):
        turned = lax.dot_general(points, matrices, (((2,), (2,)), ((), ()))).transpose(2, 3, 0, 1)
        return jnp.sin(turned)

    plan = planned(fn, noise(5, 2, 2), noise(40, 70, 2), target=SERVER)
    sines = (x for x in stages_of(plan) if any(t.detail is ops.sine for t in walk(x.body)))
    assert {stage.shape[-1] for stage in sines} == {70}


def test_what_the_fields_of_a_merged_row_share_is_computed_once():
    def fn(x):
        shared = jnp.exp(x)
        return jnp.stack([shared + 1, 2 * shared, 3 - shared], -1)

    plan = planned(fn, noise(9, 40), schedule=with_layout(Layout(unroll=2, merge=3)))
    slow = (x for x in stages_of(plan) if any(t.detail is ops.exponential for t in walk(x.body)))
    assert [stage.volume for stage in slow] == [9 * 40]


def test_the_parts_of_a_stack_are_stored_by_the_loop_that_makes_them():
    def fn(x):
        stack = jnp.zeros((3, 7, 8, 20))
        for k in range(7):
            stack = stack.at[:, k].set(x := jnp.sin(x))
        return stack

    plan = planned(fn, noise(3, 8, 20), target=SERVER, schedule=with_layout(Layout(unroll=4)))
    assert [group.extents for group in plan.groups()] == [(3, 8, 20)]
