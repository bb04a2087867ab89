"""A rewrite may copy a value for one of its users, but all of them must see the same bits.

Each program takes `sqrt(largest - p)`, which is NaN if the two sides round `p` differently.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import agrees, kernel_calls, noise, prepared, verified

import stridewise as sw
from stridewise.analysis.independence import is_masked
from stridewise.ir import Rules, ops
from stridewise.pipeline import cpu

FORMULAS = {
    "product": lambda x: 1.37 * x,
    "power": lambda x: abs(x) ** 2.5,
    "sum": lambda x: x * 0.1 + 0.7,
    "function": lambda x: jnp.log1p(jnp.exp(jnp.sin(x))),
    "complex": lambda x: (lax.complex(x, x) * 1.37).real,
}


def below_largest(p, i):
    return jnp.sqrt(jax.ops.segment_max(p, i, 500)[i] - p)


def drawdown(formula):
    def step(m, x):
        m = jnp.maximum(m, p := formula(x))
        return m, jnp.log1p(jnp.sqrt(m - p))

    return lambda a: lax.scan(step, 0.0, a)[1], np.cumsum(abs(noise(30_000))) + noise(30_000)


def flattened(formula):
    def fn(v, w, i):
        return below_largest(formula(jnp.sin(v).ravel() + w), i)

    return fn, noise(2000, 3), noise(6000), places(6000)


def joined(formula):
    def fn(v, w, i):
        return below_largest(formula(jnp.concatenate([jnp.sin(v)] * 2) + w), i)

    return fn, noise(3000), noise(6000), places(6000)


def with_a_constant_part(formula):
    def fn(v, i):
        p = formula(jnp.concatenate([jnp.sin(v), jnp.full(3000, -9.0), jnp.full(3000, -5.0)]))
        return below_largest(p, i)

    return fn, noise(3000), places(9000) % 100 + np.arange(9000, dtype=np.int32) // 3000 * 100


def masked(formula):
    def step(a, n):
        p = formula(jnp.where(jnp.arange(len(a)) < n, a, 0))
        return a + 0.1, jnp.sqrt(p.max() - p).sum()

    return lambda a: lax.scan(step, a, jnp.arange(3, 43))[1], noise(5000)


def sparse(formula):
    def fn(x, i, u):
        p = formula(jnp.zeros_like(x).at[i].add(u))
        return jnp.sqrt(jnp.maximum(x, p) - p)

    return fn, 0.01 * abs(noise(100_000)), places(100), abs(noise(100))


def places(count):
    return np.random.default_rng(count).integers(0, 500, count, np.int32)


def assert_no_nan(fn, *args):
    assert not np.isnan(sw.jit(fn, fallback=False)(*args)).any()


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize(
    "program", [drawdown, flattened, joined, with_a_constant_part, masked, sparse]
)
def test_all_users_see_the_same_bits(program, formula):
    assert_no_nan(*program(FORMULAS[formula]))


def test_a_scatter_makes_no_copy_of_a_sum():
    def fn(v, u, i):
        return below_largest(jnp.concatenate([jnp.sin(v), jnp.cos(u.T)]).sum(1), i)

    assert_no_nan(fn, noise(3000, 40), noise(40, 3000), places(6000))


@pytest.mark.parametrize(("formula", "fill"), [(FORMULAS["sum"], -9.0), (jnp.tanh, -0.7)])
def test_a_masked_count_finds_its_own_minimum(formula, fill):
    def fn(a, n):
        p = formula(jnp.where(jnp.arange(len(a)) < n, a, fill))
        return (p == p.min()).sum()

    assert sw.jit(fn, fallback=False)(abs(noise(5000)), 10) == 4990


def test_an_inner_loop_runs_if_the_outer_one_makes_a_trip():
    def fn(w, limit):
        def body(state):
            return state[0] - 1, lax.while_loop(lambda v: v.sum() < 1000, lambda v: 2 * v + 1, w)

        return lax.while_loop(lambda state: state[0] * 0.1 + 0.7 > limit, body, (-9.0, w))

    rounded_twice = np.float32(-9) * np.float32(0.1) + np.float32(0.7)
    clock, result = sw.jit(fn, fallback=False)(np.ones(4, np.float32), rounded_twice)
    assert (clock, result[0]) in [(-9, 1), (-10, 255)]


@pytest.mark.parametrize("width", [6, 12])
def test_a_tile_of_a_batch_makes_no_copy_of_a_sum(width):
    def fn(x):
        total = x.sum(1)
        is_largest = (total == total.max()).astype(x.dtype)
        forcing = is_largest + 0 * total
        return lax.fori_loop(0, 200, lambda _, y: jnp.tanh(y) / 2 + forcing, is_largest)

    jitted = sw.jit(fn, fallback=False)
    for x in noise(20, 8192, width):
        assert np.count_nonzero(jitted(x)) == 1


def through_python(x):
    return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize("between", [jnp.asarray, through_python])
def test_a_sum_that_is_spelled_twice_is_taken_once(between):
    def fn(x):
        largest = between(x.sum(1).max())
        is_largest = (x.sum(1) == largest).astype(x.dtype)
        return lax.fori_loop(0, 200, lambda _, y: jnp.tanh(y) / 2 + is_largest, is_largest)

    jitted, inputs = sw.jit(fn), noise(20, 8192, 6)
    assert kernel_calls(jitted, inputs[0])
    assert [np.count_nonzero(jitted(x)) for x in inputs] == [1] * len(inputs)


def test_only_equal_combiners_are_shared():
    def fn(x, i):
        steps = [lambda a, b, k=k: jnp.maximum(a, k * b) for k in (2, 3)] + [lambda a, b: 2 * a - b]
        steps.append(lambda a, b: 2 * b - a)
        scatters = x[0].at[i].add(x[1]), x[0].at[i].max(x[1]), x[0].at[i].set(x[1])
        return [lax.reduce(x, 0, step, (1,)) for step in steps], scatters

    agrees(fn, noise(2, 5, dtype=np.int32), np.int32([4, 0, 1, 3, 2]))


def test_a_vmapped_while_takes_the_norm_in_its_test_once():
    """JAX repeats the test in the body. If the two disagreed, the loop would never end."""
    fn = jax.vmap(lambda x: lax.while_loop(lambda v: (v * v).sum() > 1e-3, lambda v: v / 2, x))
    function = cpu.simplify(prepared(fn, x := noise(1000, 6)), verified, Rules(), batches=True)
    assert [is_masked(op) for op in function.ops if op.kind is ops.while_] == [True]
    agrees(fn, x)
