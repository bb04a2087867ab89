"""The compiler's time goes where the program's does."""

from collections import Counter

import jax.numpy as jnp
import pytest
from jax import lax
from planning import SERVER, loop_of, plan_for, planned, shaped
from support import noise, prepared

from stridewise.pipeline import cpu
from stridewise.runtime import parts
from stridewise.schedule.plan import Group
from stridewise.schedule.search import Search


def smooth(u):
    padded = jnp.pad(u, 1)
    return jnp.tanh(padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2])


def after_set_up(trips):
    def fn(records):
        start = smooth(jnp.cumsum(records, 2)[..., ::-1].sum(2))
        return lax.fori_loop(0, trips, lambda _, u: smooth(u), start), 2 * records[::-1]

    return fn


def drafts_of_blocks(fn, *args, **keywords):
    made = Counter()

    class Watched(Search):
        def drafts(self, source):
            made[source.site.block] += 1
            return super().drafts(source)

    return plan_for(fn, *args, schedule=Watched, **keywords), made


def test_what_precedes_a_long_loop_gets_one_draft_and_the_plainest_code():
    plan, made = drafts_of_blocks(after_set_up(100_000), shaped(200, 300, 6))
    outside = [step.schedule for step in plan.steps if isinstance(step, Group)]
    inside = [group.schedule for body in loop_of(plan).plans for group in body.groups()]
    assert made[plan.block.source.site.block] == 1
    assert all(x.is_light for x in outside) and not all(x.specialize for x in outside)
    assert inside[0].specialize and not inside[0].is_light


def test_what_precedes_a_short_loop_gets_its_layouts_and_its_fast_code():
    plan, made = drafts_of_blocks(after_set_up(5), shaped(200, 300, 6))
    assert made[plan.block.source.site.block] > 1
    assert all(group.schedule.specialize for group in plan.groups() if not group.is_tiny)


@pytest.mark.parametrize("control", ["while", "cond"])
def test_a_loop_that_may_not_run_long_dwarfs_nothing(control):
    def fn(u, n):
        def long(u):
            return lax.fori_loop(0, 100_000, lambda _, u: smooth(u), u)

        def nested(_, u):
            return lax.fori_loop(0, n, lambda _, u: smooth(u), u[::-1])

        u = smooth(smooth(u)[::-1])
        return (
            lax.cond(n > 0, long, abs, u) if control == "cond" else lax.fori_loop(0, n, nested, u)
        )

    plan = plan_for(fn, shaped(200, 300), shaped(dtype="int32"))
    assert all(x.schedule.specialize for x in plan.steps if isinstance(x, Group) and not x.is_tiny)


def test_a_rival_does_not_search_again_for_a_block_that_it_leaves_alone():
    def fn(records, table):
        def inner(_, table):
            return jnp.tanh(table[::-1] + table.sum(1, keepdims=True))

        def outer(_, carries):
            records, table = carries
            return jnp.roll(records, 1, 0)[:, ::-1] * 2, lax.fori_loop(0, 50, inner, table)

        return lax.fori_loop(0, 50, outer, (records, table))

    layouts = {}

    class Watched(Search):
        def drafts(self, source):
            if any(op.kind.name == "tanh" for op in source.site.block.ops):
                layouts.setdefault(source.site.counter, []).append(source.graph.layout)
            return super().drafts(source)

        def depths(self, loop, single):
            return []

    plan_for(fn, shaped(100_000, 3), shaped(1000, 7), schedule=Watched)
    first, *later = map(len, layouts.values())
    assert first > 2 and later and max(later) <= 2


def test_light_code_is_a_part_of_its_own_and_is_right():
    fn, records = after_set_up(60), noise(20, 40, 3)
    planned(fn, records, target=SERVER)
    found = parts.split(cpu.llvm(prepared(fn, records), SERVER))
    assert {part.is_light for part in found} == {False, True}


def test_ffts_in_tiles_spare_the_drafts_of_the_block_without_them():
    def fn(waves, probe):
        far = jnp.fft.fft2(waves * probe)
        return (abs(jnp.fft.ifft2(far / abs(far))) ** 2).sum(0)

    layouts = []

    class Watched(Search):
        def drafts(self, source):
            layouts.extend([] if source.site.in_task else [source.graph.layout])
            return super().drafts(source)

    plan = plan_for(fn, shaped(400, 64, 64, dtype="F"), shaped(64, 64, dtype="F"), schedule=Watched)
    assert plan.block.source.graph.layout.lines
    assert sum(not x.lines for x in layouts) == 1 and not any(x.invariants for x in layouts)


def test_trips_that_cannot_fuse_are_planned_at_one_depth_at_most():
    def fn(matrix, v):
        return lax.fori_loop(0, 600, lambda _, v: jnp.tanh(matrix @ v), v)

    _, made = drafts_of_blocks(fn, shaped(200, 200), shaped(200), target=SERVER.nominal)
    assert len(made) <= 3  # These are the function, one trip, and several.
