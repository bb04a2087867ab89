"""Closed-over arrays are known to the compiler, though JAX may pass them as arguments."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import agrees, assert_close, by_xla, noise

import stridewise as sw
from stridewise.xla import constants

N = 3000
LEFT = np.roll(np.arange(N), 1)


def operands_of_kernels(jitted, *args):
    """The types of the arrays that our kernels read."""
    calls = re.findall(r"custom_call @stridewise\(.* : \((.*)\) ->", jitted.lower(*args).as_text())
    assert calls
    return [x for call in calls for x in call.split(", ")]


@pytest.mark.parametrize("held", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("around", ["nothing", "jit", "loop", "grad"])
def test_a_table_of_indices_is_proved(held, around):
    left, u = held(LEFT), noise(N)

    def step(u):
        return u[left] * u

    fn = {
        "nothing": step,
        "jit": jax.jit(step),
        "loop": lambda u: lax.fori_loop(0, 3, lambda _, u: step(u), u),
        "grad": jax.grad(lambda u: step(u).sum()),
    }[around]
    agrees(fn, u)
    assert f"tensor<{N}xi32>" not in operands_of_kernels(sw.jit(fn), u)
    assert re.search(r"Indices: +(\d+) of \1 ", str(sw.explain(fn, u)))
    with sw.install():
        assert f"tensor<{N}xi32>" not in operands_of_kernels(jax.jit(fn), u)
        got = jax.jit(fn)(u)
    assert_close(got, jax.jit(fn)(u))


def test_functions_that_differ_only_in_a_table_share_no_code():
    for table in LEFT, LEFT[::-1].copy(), np.random.default_rng(0).permutation(N):
        agrees(lambda u, table=table: u[table] + u, noise(N))


def test_a_uniform_array_is_not_read():
    ones, rows = jnp.ones((60, 50)), np.broadcast_to(noise(50), (60, 50))
    fn, u = (lambda u: jnp.roll(u, 1, 0) * ones + rows), noise(60, 50)
    agrees(fn, u)
    assert operands_of_kernels(sw.jit(fn), u).count("tensor<60x50xf32>") == 1


def test_no_data_enters_the_program_that_jax_would_pass_to_it():
    order, weights = np.random.default_rng(0).permutation(N), noise(N, seed=1)
    fn, u = (lambda u: by_xla(u[order] * weights + u)[order]), noise(N)
    agrees(fn, u, fallback=True)
    large = rf"stablehlo.constant.* tensor<{N}x"
    ours, theirs = (re.findall(large, jit(fn).lower(u).as_text()) for jit in (sw.jit, jax.jit))
    assert bool(ours) == bool(theirs)


@pytest.mark.parametrize("pattern", ["regular", "random"])
def test_all_readers_see_one_version_of_a_table_that_changes(pattern):
    table = (LEFT if pattern == "regular" else np.random.default_rng(0).permutation(N)).astype("i")

    def fn(x):
        return jnp.sin(x)[table] * 0 + x.at[table].set(x), lax.sort((table, x), num_keys=1)[1]

    ours, x = sw.jit(fn), np.arange(N, dtype="f")
    assert operands_of_kernels(ours, x)
    jax.block_until_ready(ours(jnp.asarray(x)))
    table[:] = np.roll(np.arange(N), 5)
    np.testing.assert_array_equal(*ours(x))


def test_random_keys_and_weights_are_not_looked_into():
    keys = jax.random.split(jax.random.key(0), N)
    assert constants.digests([keys, noise(N)]) == []
    assert constants.digests([np.ones(N), noise(N)]) != constants.digests([noise(N), np.ones(N)])
    assert len({*constants.digests([LEFT, LEFT + 1, LEFT > 5])}) == 3
    agrees(lambda u: u + jax.vmap(jax.random.uniform)(keys), noise(N), fallback=True)
