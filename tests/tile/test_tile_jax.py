"""Tile kernels inside JAX programs."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import stridewise as sw
import stridewise.tile as ct
from stridewise.index import Expr
from stridewise.pipeline import exclusion
from stridewise.tile.jax import InputOutput, OutputPlaceholder, cutile_call

X = np.arange(1003, dtype=np.float32)


@ct.kernel
def scale(x, y, factor, *, size: ct.Constant[int]):
    ct.store(y, ct.bid(0), ct.load(x, ct.bid(0), size) * factor)


def scaled(x, factor=3.0):
    out = OutputPlaceholder(x.shape, x.dtype)
    return cutile_call((ct.cdiv(x.size, 64),), scale, (x, out, factor, 64))


def test_a_call_makes_index_expressions_only_under_the_lock(monkeypatch):
    """Another thread's compilation may end at any time, and it then rebuilds their table."""

    @ct.kernel
    def repeat(x, y, count):
        for k in range(count):
            ct.store(y, k, ct.load(x, k, 64))

    depths, intern = [], Expr.intern
    watched = staticmethod(lambda *x: depths.append(exclusion._depth) or intern(*x))
    monkeypatch.setattr(Expr, "intern", watched)
    cutile_call((1,), repeat, (X, OutputPlaceholder(X.shape, X.dtype), 3))
    assert min(depths) > 0


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, sw.jit], ids=["eager", "jax", "ours"])
def test_a_kernel_runs_among_other_ops(wrap):
    result = wrap(lambda x: scaled(jnp.roll(x, 1) + 1) - x)(X)
    np.testing.assert_array_equal(result, (np.roll(X, 1) + 1) * 3 - X)


def test_a_call_is_one_custom_call_and_no_callback():
    text = jax.jit(scaled).lower(X).as_text()
    assert text.count("custom_call") == 1
    assert "callback" not in text


def test_outputs_come_in_order_and_an_update_leaves_its_source_alone():
    @ct.kernel
    def step(pair, total, shift):
        halves, doubled = pair
        tile = ct.load(halves, (ct.bid(0), ct.bid(1)), (4, 8), padding_mode=ct.PaddingMode.ZERO)
        ct.store(doubled, (ct.bid(0), ct.bid(1)), tile * 2)
        ct.atomic_add(total, (), ct.sum(tile.astype(ct.int32)) + shift)

    halves, total = jnp.arange(60, dtype=jnp.bfloat16).reshape(6, 10), jnp.int32(5)
    out = OutputPlaceholder((6, 10), jnp.bfloat16)
    run = jax.jit(lambda x, t: cutile_call((2, 2), step, ((x, out), InputOutput(t), -1)))
    doubled, new_total = run(halves, total)
    np.testing.assert_array_equal(doubled, halves * 2)
    assert (new_total, total) == (5 + sum(range(60)) - 4, 5)


def test_a_call_nests_in_loops_and_maps():
    looped = sw.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: scaled(x + 1), x))
    np.testing.assert_array_equal(looped(X), 27 * X + 39)
    np.testing.assert_array_equal(jax.vmap(scaled)(np.stack([X, -X])), [3 * X, -3 * X])
    mesh, spread = jax.sharding.Mesh(jax.devices(), ("d",)), PartitionSpec("d")
    sharded = jax.shard_map(scaled, mesh=mesh, in_specs=spread, out_specs=spread)
    np.testing.assert_array_equal(jax.jit(sharded)(X[:256]), 3 * X[:256])


def test_an_empty_grid_runs_nothing():
    assert scaled(X[:0]).shape == (0,)


def test_a_failed_assertion_is_raised():
    @ct.kernel
    def positive(x):
        ct.assert_(ct.load(x, 0, 4) > 0, "not positive")

    run = jax.jit(lambda x: cutile_call((1,), positive, (InputOutput(x),)))
    np.testing.assert_array_equal(run(X[1:]), X[1:])
    with pytest.raises(Exception, match="not positive"):
        run(X[:-1]).block_until_ready()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, X, 1.0, 64), ValueError, "writes to `y`, an input: wrap it in InputOutput"),
        ((X, InputOutput(X), 1.0, jnp.int32(64)), TypeError, "`size`.*cannot be a constant"),
        (([X], InputOutput(X), 1.0, 64), TypeError, "use a tuple"),
        ((X, OutputPlaceholder((-1,), X.dtype), 1.0, 64), ValueError, r"the shape \(-1,\)"),
        ((X,), TypeError, "expects 4 arguments"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        cutile_call((1,), scale, arguments)


def test_the_language_alone_does_not_import_jax():
    program = "import sys, stridewise.tile; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
