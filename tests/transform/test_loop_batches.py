"""Loops whose trips are independent, or only add up, become batches."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, plan_for, shaped
from support import agrees, assert_close, noise, prepared, verified

from stridewise.ir import Rules, constant_of, interpret, ops
from stridewise.pipeline import cpu
from stridewise.transform.batches import loop_batches

N = 37


def simplified(fn, *args):
    return cpu.simplify(prepared(fn, *args), verified, Rules(), batches=True)


def counts(function):
    """The trips of each loop that is left, or None for a `while`."""
    loops = (op for op in function.walk() if op.kind in (ops.for_, ops.while_))
    return [constant_of(op.operands[1]) if op.kind is ops.for_ else None for op in loops]


def over_rows(step, start=lambda x: x, trips=N):
    return lambda x: lax.fori_loop(0, trips, lambda i, y: step(i, y, x), start(x))


def mapped(fn):
    return lambda x: lax.map(fn, x)


def place(v):
    """An index from data, which may lie outside a row on either side."""
    return (v * 30).astype(jnp.int32)


def views(row):
    square = jnp.pad(row, (1, 3), constant_values=2).reshape(4, 6).T[::-1, 1::2]
    return jnp.concatenate([square, square @ square[:2]], 1).max(0), jnp.cumsum(row)


def in_chunks(k, y, x):
    part = lax.dynamic_slice_in_dim(x, 1 + 2 * k, 2)
    return lax.dynamic_update_slice_in_dim(y, part * part.sum(), 34 - 2 * k, 0)


def two_loops(i, y, x):
    return lax.fori_loop(0, 20, lambda j, y: y.at[i, j].multiply(x[i, 19 - j]), y)


def along_each_row(i, y, x):
    return lax.fori_loop(1, 20, lambda j, y: y.at[i, j].add(y[i, j - 1] / 2), y)


def only_some(i, total, x):
    return lax.cond(x[i, 0] > 0, lambda: total - x[i, 1], lambda: total)


def halvings(row):
    return lax.while_loop(lambda s: s[0] > 0.01, lambda s: (s[0] / 2, s[1] + 1), (abs(row[0]), 0))


def ends_only_if_entered(row):
    def outer(x):
        return lax.while_loop(lambda y: y < 8, lambda y: 2 * y, x) - 20

    return lax.while_loop(lambda x: x > 0, outer, row[0])


def switched(row):
    return lax.switch(place(row[0]) // 9, [jnp.sin, jnp.abs, lambda v: v.sum() + v], row[:3])


def zero(x):
    return 0 * x[0, 0]


# Each function, and the loops that remain of it.
BATCHES = {
    "views": (mapped(views), []),
    "backwards": (lambda x: lax.scan(lambda s, r: (s + r, r * 2), x[0], x, reverse=True), []),
    "columns": (over_rows(lambda j, y, x: y.at[:, j].set(y[:, j] * x[j, 0]), trips=20), []),
    "chunks": (over_rows(in_chunks, trips=18), []),
    "two loops": (over_rows(two_loops), []),
    "inner recurrence": (over_rows(along_each_row), [19]),
    "inner scan": (mapped(lambda r: lax.scan(lambda y, v: (y / 2 + v,) * 2, 0.0, r)[1]), [20]),
    "maximum": (over_rows(lambda i, y, x: jnp.maximum(x[i] * i, y), lambda x: x[0]), []),
    "conditional sum": (over_rows(only_some, zero), []),
    "clamped reads": (over_rows(lambda i, s, x: s + x[2 * i - 5, i], zero), []),
    "histogram": (over_rows(lambda i, y, x: y.at[place(x[i]), 3].add(x[i]).at[i // 2].add(1)), []),
    "one place": (over_rows(lambda i, y, x: y.at[2].min(x[i])), []),
    "window": (mapped(lambda r: lax.dynamic_slice(r, (place(r[0]),), (4,))), []),
    "update": (mapped(lambda r: lax.dynamic_update_slice(r, -r[:4], (place(r[0]),))), []),
    "gathers": (lambda x: lax.map(lambda r: r[place(r)] + r[place(x[0])] + x[0, place(r)], x), []),
    "scatters": (mapped(lambda r: r.at[place(r)].add(1).at[np.array([1, 7, 3])].max(r[:3])), []),
    "while": (mapped(halvings), [None]),
    "while in while": (mapped(ends_only_if_entered), [None, None]),
    "switch": (mapped(switched), []),
}


@pytest.mark.parametrize("name", BATCHES)
def test_independent_trips_become_one_batch(name):
    (fn, left), x = BATCHES[name], noise(N, 20)
    function = simplified(fn, x)
    assert counts(function) == left
    assert_close(interpret(function, x), jax.tree.leaves(jax.jit(fn)(x)))


@pytest.mark.parametrize("name", ["inner recurrence", "histogram", "update", "while in while"])
def test_batches_as_machine_code(name):
    agrees(BATCHES[name][0], noise(N, 20))


@pytest.mark.parametrize("name", ["backwards", "chunks", "maximum", "histogram", "clamped reads"])
def test_strips_and_a_remainder_give_the_same(name, monkeypatch):
    fn, x = BATCHES[name][0], noise(N, 20)
    monkeypatch.setattr(loop_batches, "FEWEST_BATCHED", 2)
    monkeypatch.setattr(loop_batches, "LARGEST_STRIP", 64 if name == "clamped reads" else 800)
    function = simplified(fn, x)
    (strips,) = counts(function)
    assert 1 < strips < 10
    assert_close(interpret(function, x), jax.tree.leaves(jax.jit(fn)(x)))


def test_the_table_of_pairs_is_never_a_value():
    def fn(x):
        return lax.map(lambda p: jnp.cumsum(jnp.abs(x - p)).max(), x)

    function = simplified(fn, shaped(200_000))
    largest = max(x.tile.nbytes for op in function.walk() for x in op.results)
    assert 8 * 200_000 * 4 < largest <= 2 * loop_batches.LARGEST_STRIP


def test_a_map_of_scans_runs_in_parallel_tiles():
    plan = plan_for(BATCHES["inner scan"][0], shaped(4000, 500), target=SERVER)
    assert any(step.control.is_parallel for step in plan.steps if hasattr(step, "control"))


def halves(fn, dtype):
    return lambda x: fn(x.astype(dtype))


def band(i, total, x):
    places = jnp.arange(x.size)
    return total + jnp.where((places >= i) & (places < i + 3), x.ravel(), 0).sum()


def rarely(row):
    return lax.cond(row[0] > 0.9, jnp.sin, lambda r: r, row)


def rare_sum(row):
    return lax.cond(row[0] > 0.9, jnp.sum, lambda r: r[1], row)


def rescaled(y):
    return lax.cond(y.sum() > 2, lambda: y / y.max(), lambda: y + 1)


def branching_while(row):
    return lax.while_loop(lambda y: y[0] < 1, rescaled, row[:3])


def branching_steps(row):
    def step(k, y):
        return lax.cond(k * k % 7 == 1, lambda: y / y.max(), lambda: jnp.roll(y, 1))

    return lax.fori_loop(0, 30, step, jnp.tile(row, 10))


def product(row):
    square = jnp.abs(row[:, None] - row)
    return square @ jnp.sin(square)


total = over_rows(lambda i, s, x: s + x[i], lambda x: x[0])

LOOPS = {
    "running sums": (lambda x: lax.scan(lambda s, r: (s + r,) * 2, x[0], x)[1], "before"),
    "the row before": (over_rows(lambda i, y, x: y.at[i + 1].set(y[i] / 2), trips=N - 1), "meet"),
    "clamped": (
        over_rows(lambda i, y, x: lax.dynamic_update_slice_in_dim(y, 2 * x[:1] * i, i + 3, 0)),
        "meet",
    ),
    "overlapping": (
        over_rows(lambda i, y, x: lax.dynamic_update_slice_in_dim(y, x[:2] * i, i, 0), trips=30),
        "meet",
    ),
    "last write wins": (over_rows(lambda i, y, x: y.at[place(x[i, 0])].set(x[i])), "meet"),
    "subtracted from": (over_rows(lambda i, s, x: x[i] - s, lambda x: x[0]), "before"),
    "two kinds": (over_rows(lambda i, s, x: jnp.maximum(s + x[i], 0), lambda x: x[0]), "before"),
    "product": (over_rows(lambda i, s, x: s * x[i], lambda x: x[0]), "before"),
    "float16": (halves(total, jnp.float16), "before"),
    "bfloat16": (halves(total, jnp.bfloat16), "before"),
    "clock": (over_rows(lambda i, t, x: t + 0.1, zero), "the same"),
    "diagonal": (over_rows(lambda i, y, x: y.at[i, i].set(i), trips=20), "small part"),
    "band": (over_rows(band, zero), "narrow"),
    "rare work": (mapped(rarely), "longest"),
    "rare sum": (mapped(rare_sum), "longest"),
    "branch in a while": (mapped(branching_while), "tiled"),
    "branch in wide steps": (mapped(branching_steps), "tiled"),
    "matrices": (mapped(product), "matrices"),
    "unknown count": (
        lambda x: lax.fori_loop(0, place(x[0, 0]), lambda i, s: s + x[i], x[0]),
        "not known",
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_other_loops_stay_and_say_why(name, caplog):
    (fn, reason), x = LOOPS[name], noise(N, 20)
    with caplog.at_level(logging.DEBUG, loop_batches.__name__):
        assert counts(simplified(fn, x))[0] == counts(cpu.simplify(prepared(fn, x)))[0]
    assert reason in caplog.text


def test_a_strip_of_pairs_stores_no_table_and_has_no_vectors_along_its_short_axis():
    def fn(x):
        return lax.map(lambda p: ((x - p) / jnp.abs(x - p).sum(1, keepdims=True)).sum(0), x)

    stages = [x for group in plan_for(fn, shaped(6000, 3)).groups() for x in group.stages]
    pairs = [stage for stage in stages if stage.visits > 100 * 6000]
    assert pairs and all(3 not in stage.shape for stage in pairs)
    assert all(stage.store.array.size <= 3 * 6000 for stage in stages if stage.store)
