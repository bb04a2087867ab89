"""A rewrite may copy a value for one of its users, but all of them must see the same bits.

Each program takes `sqrt(largest - p)`, which is NaN if the two sides round `p` differently.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import noise, prepared

import stridewise as sw
from stridewise.ir import ops
from stridewise.pipeline import cpu

PRODUCTS = {
    "product": lambda x: 1.37 * x,
    "power": lambda x: abs(x) ** 2.5,
    "complex": lambda x: (lax.complex(x, x) * 1.37).real,
}


def below_largest(p, i):
    return jnp.sqrt(jax.ops.segment_max(p, i, 500)[i] - p)


def drawdown(product):
    def step(m, x):
        m = jnp.maximum(m, p := product(x))
        return m, jnp.log1p(jnp.sqrt(m - p))

    return lambda a: lax.scan(step, 0.0, a)[1], np.cumsum(abs(noise(30_000))) + noise(30_000)


def flattened(product):
    def fn(v, w, i):
        return below_largest(product(jnp.sin(v).ravel() + w), i)

    return fn, noise(2000, 3), noise(6000), places(6000)


def joined(product):
    def fn(v, w, i):
        return below_largest(product(jnp.concatenate([jnp.sin(v), jnp.cos(v)]) + w), i)

    return fn, noise(3000), noise(6000), places(6000)


def masked(product):
    def step(a, n):
        p = product(jnp.where(jnp.arange(len(a)) < n, a, 0))
        return a + 0.1, jnp.sqrt(p.max() - p).sum()

    return lambda a: lax.scan(step, a, jnp.arange(3, 43))[1], noise(5000)


def sparse(product):
    def fn(x, i, u):
        p = product(jnp.zeros_like(x).at[i].add(u))
        return jnp.sqrt(jnp.maximum(x, p) - p)

    return fn, 0.01 * abs(noise(100_000)), places(100), abs(noise(100))


def places(count):
    return np.random.default_rng(count).integers(0, 500, count, np.int32)


def assert_no_nan(fn, *args):
    assert not np.isnan(sw.jit(fn, fallback=False)(*args)).any()


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("program", [drawdown, flattened, joined, masked, sparse])
def test_no_copy_of_a_shared_product_is_fused(program, product):
    assert_no_nan(*program(PRODUCTS[product]))


def test_a_scatter_makes_no_copy_of_a_sum():
    def fn(v, u, i):
        return below_largest(jnp.concatenate([jnp.sin(v), jnp.cos(u.T)]).sum(1), i)

    assert_no_nan(fn, noise(3000, 40), noise(40, 3000), places(6000))


def test_a_product_with_one_user_is_still_fused():
    def fn(a, b):
        p = a * b
        return p[::-1] * 3 + a, p - b

    kinds = [op.kind for op in cpu.simplify(prepared(fn, noise(50), noise(50))).walk()]
    assert (kinds.count(ops.multiply_add), kinds.count(ops.subtract)) == (1, 1)
