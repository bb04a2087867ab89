"""Work that lies on no recurrence leaves its loop, and runs as a batch of trips."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, TINY, loop_of, plan_for, planned, run, shaped
from support import agrees, assert_close, noise, prepared, verified

from stridewise.ir import constant_of, interpret, ops
from stridewise.pipeline import cpu
from stridewise.schedule.distribution import TripPrices
from stridewise.schedule.stacks import rounds_of_prefetches
from stridewise.transform.loops import distribution

N = 96


@pytest.fixture
def any_gain_repays(monkeypatch):
    """These loops are short, so that the interpreter is quick."""
    monkeypatch.setattr(TripPrices, "repays", lambda self, saving, *_: saving > 0)


def simplified(fn, *args):
    return cpu.searching(prepared(fn, *args), SERVER, verified).stager.function


def in_loops(function, trips=N):
    """The kinds of op that still run once for each trip."""
    loops = (op for op in function.walk() if op.kind is ops.for_)
    long = (op for op in loops if constant_of(op.operands[1]) == trips)
    return {op.kind for loop in long for op in loop.regions[0].walk()}


def before(x):
    return lax.scan(lambda h, x: (h * jnp.sin(x) + 1, h), x[0], x)


def after(x):
    return lax.scan(lambda h, x: (h / 2 + x, jnp.exp(h) * x), x[0], x, reverse=True)


def between(x):
    def step(carries, x):
        a, b, y, z = carries
        return (b - x, a / 2, z * jnp.sin(a), y / 2 + b), y

    return lax.scan(step, (*x[:4],), x)


def likelihood(x):
    def step(t, carries):
        h, total = carries
        return h / 2 + x[t] ** 2, total + jnp.log(h)

    return lax.fori_loop(0, N, step, (1.0, x[0]))


def carried_key(x):
    def step(carries, _):
        h, key = carries
        key, own = jax.random.split(key)
        return (h / 2 + jax.random.normal(own, (2,)), key), h

    return lax.scan(step, (x[:2], jax.random.key(3)), length=N)[1]


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (before, ops.sine),
        (after, ops.exponential),
        (between, ops.sine),
        (likelihood, ops.log),
        (jax.grad(lambda x: likelihood(x)[1]), ops.log),
        (carried_key, ops.log_plus_one),
    ],
)
def test_work_off_the_recurrence_leaves_the_loop(any_gain_repays, fn, kind):
    function = simplified(fn, x := noise(N))
    assert kind not in in_loops(function) != set()
    assert_close(interpret(function, x), [*jax.tree.leaves(jax.jit(fn)(x))])


@pytest.mark.parametrize(
    "score",
    [
        lambda h, x, k: (0.9 * h + x[0], 0.9 * h + h),
        lambda h, x, k: (0.7 * x[0] + 0.3, 0.7 * x[0]),
        lambda h, x, k: (x.sum(), h),
        lambda h, x, k: (x[0] + k[0] * k[1], h),
    ],
    ids=["recurrence", "shared product", "sum", "invariant product"],
)
def test_all_loops_see_the_same_bits_of_a_value(any_gain_repays, score):
    def fn(x, k):
        def step(carries, x):
            new, other = score(carries[0], x, k)
            top = jnp.maximum(carries[1] / 2, new)
            return (new, top), jnp.sqrt(top - new) * jnp.exp(top * other / 99)

        return lax.scan(step, (x[0, 0], x[0, 0]), x)[1]

    args = np.random.default_rng(0).normal(size=(N, 7)).astype("f4"), np.float32([0.7, 1.3])
    assert ops.exponential not in in_loops(simplified(fn, *args))
    (got,) = run(fn, args, dataclasses.replace(cpu.host_target(), threads=1))
    want = jax.jit(fn)(*args)
    np.testing.assert_array_equal(got == 0, want == 0)
    np.testing.assert_allclose(got, want, atol=1e-3)


def test_work_on_the_recurrence_stays(any_gain_repays):
    def fn(x):
        return lax.scan(lambda h, x: ((jnp.sin(h[1]) + x, h[0]), None), (x[0], x[1]), x)[0]

    function = simplified(fn, noise(N))
    assert sum(op.kind is ops.for_ for op in function.walk()) == 1
    assert ops.sine in in_loops(function)


def test_a_loop_with_uneven_trips_stays_in_its_trip(any_gain_repays):
    def fn(x):
        def step(h, x):
            return h / 2 + lax.while_loop(lambda v: v < 3, lambda v: v + jnp.exp(v), x), h

        return lax.scan(step, x[0], x)[1]

    assert ops.while_ in in_loops(simplified(fn, noise(N)))


def test_long_stacks_are_made_in_strips(any_gain_repays, monkeypatch):
    monkeypatch.setattr(distribution, "LARGEST_STRIP", 300)
    function = simplified(between, x := noise(N))
    counts = [int(constant_of(op.operands[1])) for op in function.walk() if op.kind is ops.for_]
    assert counts == [4, 24, 24]
    assert_close(interpret(function, x), [*jax.tree.leaves(jax.jit(between)(x))])


@pytest.mark.parametrize(
    ("trips", "size"), [(1000, 1000), (10**9, 8 * 10**6), (10_000_019, None), (2**31 - 1, None)]
)
def test_a_strip_is_a_large_divisor_of_the_count(trips, size):
    assert distribution._strip_size(trips, 4) == size


def test_a_recurrent_network_keeps_one_product_in_each_loop():
    def loss(inputs, recurrent, xs):
        states = lax.scan(lambda h, x: 2 * (jnp.tanh(inputs @ x + recurrent @ h),), xs[0], xs)[1]
        return (states**2).sum()

    fn, args = jax.grad(loss, (0, 1)), (noise(64, 64) / 8, noise(64, 64) / 9, noise(1000, 64))
    loops = [op for op in simplified(fn, *args).ops if op.kind is ops.for_]
    products = [sum(x.kind is ops.reduce for x in loop.regions[0].ops) for loop in loops]
    assert products == [1, 1]
    agrees(fn, *args, tolerance=1e-4)


def test_a_few_scalars_beside_a_large_array_stay():
    def fn(u):
        return lax.fori_loop(0, 5000, lambda t, u: jnp.roll(u, 1) + jnp.sin(0.1 * t), u)

    assert ops.sine in in_loops(simplified(fn, shaped(100_000)), 5000)


def many_stacks(count):
    def fn(x):
        def step(values, x):
            for k in range(count):
                values[k] = x = values[k] / 2 + x / 3
            return values, [value * value for value in values]

        return lax.scan(step, [x[0]] * count, x)[1]

    return fn


def test_a_loop_prefetches_more_stacks_than_hardware_follows():
    (each,) = loop_of(planned(many_stacks(14), noise(60))).time_blocks
    rounds = rounds_of_prefetches(each, TINY)
    assert (len(rounds) * each.depth, sum(map(len, rounds))) == (16, 15)
    (each,) = loop_of(plan_for(many_stacks(5), shaped(100_000))).time_blocks
    assert not rounds_of_prefetches(each, SERVER)


def test_a_trip_of_many_scalars_is_emitted_in_line():
    function = prepared(many_stacks(70), np.zeros(50, np.float32))
    loops = (op for op in cpu.nests(function, SERVER).function.ops if op.kind is ops.for_)
    assert ops.parallel not in {x.kind for loop in loops for x in loop.regions[0].walk()} != set()
