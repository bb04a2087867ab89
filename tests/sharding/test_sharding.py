"""Functions of sharded arrays: their results and shardings, their messages, and whose code runs."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stridewise as sw
from stridewise.transform.sharding.layouts import Window, hull

ROWS = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")), "x"), jax.P("x"))


def reports(mesh, mode, *names):
    command = [sys.executable, Path(__file__).with_name("programs.py"), mesh, mode, *names]
    run = subprocess.run(command, capture_output=True, text=True)
    assert not run.returncode, run.stderr
    return dict(map(json.loads, run.stdout.splitlines()))


def test_each_program_sends_only_what_it_must():
    """Each array with halos on both sides takes two messages. A deep halo serves a whole loop."""
    found = reports("3", "auto")
    sent = {name: (x["exchanges"], x["gathers"]) for name, x in found.items()}
    assert sent == {
        "pointwise": (0, 0),
        "periodic": (4, 0),
        "mirrored": (4, 0),
        "walls_in_time": (4, 0),
        "observed": (2, 2),
        "float_clock": (2, 0),
        "converging": (2, 2),
        "gradient": (8, 0),
        "gradient_by_indices": (8, 0),
        "collected": (0, 5),
        "branching": (4, 1),
        "two_levels": (1, 0),
        "convolved": (2, 0),
        "auto_within_explicit": (4, 0),
        "around_a_sort": (4, 0),
    }
    assert {name for name, x in found.items() if x["left"]} == {"around_a_sort"}
    assert all(x["kernels"] for name, x in found.items() if name != "pointwise")
    assert [found[name]["loops_in_xla"] for name in ("walls_in_time", "converging")] == [0, 1]


@pytest.mark.parametrize(
    ("mesh", "mode", "names"),
    [
        ("2x2", "auto", ["mirrored", "observed", "collected"]),
        ("8", "auto", ["walls_in_time", "gradient"]),
        ("4", "explicit", ["convolved", "auto_within_explicit"]),
    ],
)
def test_other_meshes(mesh, mode, names):
    found = reports(mesh, mode, *names)
    assert [name for name, x in found.items() if x["kernels"] and not x["left"]] == names


def smooth(u):
    return lax.fori_loop(0, 6, lambda _, u: 0.5 * (u + jnp.roll(u, 1, 0)), u)


def sharded(*shape):
    return jax.device_put(np.random.default_rng(0).random(shape, np.float32), ROWS)


def test_shardings_come_through_an_outer_jit():
    def outer(inner):
        return jax.jit(lambda u: jax.grad(lambda u: (inner(jnp.sin(u)) ** 2).sum())(u))

    u = sharded(64, 40)
    ours = outer(sw.jit(smooth, fallback=False))
    assert "call @stridewise(" in ours.lower(u).as_text()
    np.testing.assert_allclose(ours(u), outer(smooth)(u), rtol=1e-5)


def test_install_takes_sharded_programs():
    u = sharded(256, 256)
    want = jax.jit(smooth)(u)
    with sw.install(fallback=False):
        assert "call @stridewise(" in jax.jit(smooth).lower(u).as_text()
        np.testing.assert_allclose(jax.jit(smooth)(u), want, rtol=1e-6)


def test_what_is_not_local_stays_with_xla_and_explain_says_why():
    def fn(u):
        return u + u.T

    u = sharded(64, 64)
    assert "manual_computation" not in sw.jit(fn).lower(u).as_text()
    np.testing.assert_array_equal(sw.jit(fn)(u), fn(np.asarray(u)))
    assert [x.reason for x in sw.explain(fn, u).left] == ["a shard reads all of a sharded axis"]
    with pytest.raises(sw.Error, match="a shard reads all of a sharded axis"):
        sw.jit(fn, fallback=False)(u)


def test_a_hull_leaves_out_the_longest_gap():
    def cover(*windows):
        return hull({(Window(start, size, 32),) for start, size in windows})[0][:2]

    assert cover((0, 8), (31, 1)) == (31, 9)
    assert cover((2, 3), (8, 2)) == (2, 8)
    assert cover((30, 4), (1, 30)) == (0, 32)
