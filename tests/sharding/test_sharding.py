"""Functions of sharded arrays: their results and shardings, their messages, and whose code runs."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stridewise as sw
from stridewise.backend import stablehlo
from stridewise.ir import ops
from stridewise.report import comparison
from stridewise.schedule.plan import Group, Loop
from stridewise.transform.sharding.layouts import Window, hull
from stridewise.xla.cpu_calls import KernelMaker

ROWS = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")), "x"), jax.P("x"))


def reports(mesh, mode, *names):
    command = [sys.executable, Path(__file__).with_name("sharded_programs.py"), mesh, mode, *names]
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
        "many_rounds": (7, 0),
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
        ("2x2", "auto", ["mirrored", "many_rounds", "observed", "collected"]),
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
    assert "stablehlo.all_gather" not in sw.jit(fn).lower(u).as_text()
    np.testing.assert_array_equal(sw.jit(fn)(u), fn(np.asarray(u)))
    assert "a shard reads all of a sharded axis" in [x.reason for x in sw.explain(fn, u).left]
    with pytest.raises(sw.Error, match="a shard reads all of a sharded axis"):
        sw.jit(fn, fallback=False)(u)


def test_a_round_writes_only_the_halos_of_its_carry():
    """XLA's loop carries more than a shard's own rows, and our kernel takes that memory over."""
    plans = []

    class Watcher(KernelMaker):
        def make(self, key, candidate, region, options):
            plans.append(candidate.plan)
            return super().make(key, candidate, region, options)

    def fn(u):
        return lax.fori_loop(0, 512, lambda _, u: 0.5 * (step(u) + jnp.roll(u, -1, 0)), u)

    with Watcher().in_force():
        same_as_xla(lambda jit: jit(fn), sharded(512, 2048))
    (plan,) = (x for x in plans if any(isinstance(each, Loop) for each in x.steps))
    (carry,) = (x for x in plan.results if x.shape)
    groups = [each for each in plan.steps if isinstance(each, Group)]
    assert carry.shape[0] > 256 and plan.in_place and not any(map(plan.copies, plan.steps))
    assert sum(stage.volume for group in groups for stage in group.stages) < carry.size / 2


def test_a_hull_leaves_out_the_longest_gap():
    def cover(*windows):
        return hull({(Window(start, size, 32),) for start, size in windows})[0][:2]

    assert cover((0, 8), (31, 1)) == (31, 9)
    assert cover((2, 3), (8, 2)) == (2, 8)
    assert cover((30, 4), (1, 30)) == (0, 32)


def step(u):
    return 0.5 * (u + jnp.roll(u, 1, 0))


def same_as_xla(make, *arguments):
    """Check results, their shardings, and that no array is gathered. Returns our StableHLO."""
    ours = make(sw.jit).lower(*arguments)
    compiled = ours.compile()
    results = compiled(*arguments), make(jax.jit)(*arguments)
    for got, want in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim)
    for shape in re.findall(r"\[([\d,]+)\]\S* all-gather", compiled.as_text()):
        assert math.prod(map(int, shape.split(","))) < arguments[0].size / 4
    return ours.as_text()


def test_a_frame_that_closes_the_circle_keeps_the_rows_of_a_periodic_carry():
    def coupled(_, state):
        periodic, walled = state
        shifted = jnp.concatenate([walled[:1], walled[:-1]])
        return periodic + jnp.roll(periodic, 1), walled + shifted + periodic

    def fn(*state):
        return lax.fori_loop(0, 24, coupled, state)

    u = jax.device_put(np.arange(32, dtype=np.int32), ROWS)
    np.testing.assert_array_equal(sw.jit(fn)(u, u), jax.jit(fn)(u, u))


def on(name, *axes):
    return jax.NamedSharding(jax.sharding.Mesh(ROWS.mesh.devices, name), jax.P(*axes))


def unconstrained(u):
    return step(lax.with_sharding_constraint(step(u), on("x", jax.P.UNCONSTRAINED, None)))


def sorted_rows(u):
    return step(jnp.argsort(step(u), 1) + jnp.sort(u, 1))


def filtered_rows(u):
    spectrum = jnp.fft.ifft(jnp.fft.fft(jnp.fft.rfft(step(u))))
    return step(jnp.fft.irfft(spectrum * 0.5j))


@pytest.mark.parametrize("fn", [unconstrained, sorted_rows, filtered_rows])
def test_local_work_is_one_region(fn):
    assert same_as_xla(lambda jit: jit(fn), sharded(32, 8)).count("sdy.manual_computation") == 1


def test_an_array_on_a_second_mesh_is_not_gathered():
    def fn(u, v):
        return smooth(u), jnp.exp(jnp.sin(jnp.cos(v)))

    u = sharded(256, 256)
    text = same_as_xla(lambda jit: jit(fn), u, jax.device_put(u, on("y", None, "y")))
    assert "call @stridewise(" in text


def test_an_axis_may_have_any_name():
    u = jax.device_put(sharded(32, 8), on("unreduced", "unreduced"))
    assert "collective_permute" in same_as_xla(lambda jit: jit(step), u)


def test_one_body_called_with_two_shardings():
    def make(jit):
        shared = jax.jit(lambda u: jit(step)(u) + 1)
        return jax.jit(lambda u, v: (shared(u), shared(v)))

    same_as_xla(make, jax.device_put(u := sharded(32, 8), on("x")), u)


def test_the_result_of_a_callback_is_on_no_mesh():
    def fn(u):
        return step(u) + jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct((8,), "f"), u.sum(0))

    assert "collective_permute" in same_as_xla(lambda jit: jit(fn), sharded(32, 8))


def test_an_initial_value_counts_once():
    u = sharded(8, 4)
    total = sw.jit(lambda u: lax.reduce(u, np.float32(100), lax.add, (0,)))(u)
    np.testing.assert_allclose(total, 100 + np.asarray(u).sum(0), rtol=1e-6)


def test_parts_of_a_product_do_not_overflow_f16():
    u = jax.device_put(np.repeat(np.float16([6e4, -6e4]), 8)[:, None], ROWS)
    assert sw.jit(lambda u, v: v @ u)(u, np.ones(16, np.float16)) == 0


def test_a_large_sum_is_neither_gathered_nor_piled_up():
    def loss(weights, x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ weights / 200), None), x, length=6)[0].sum()

    weights = jax.device_put(sharded(256, 256), on("x"))
    text = same_as_xla(lambda jit: jit(jax.grad(loss)), weights, sharded(4, 256))
    sent = re.findall(r"stridewise.collective\} : \(tensor<(\w+)>\)", text)
    assert sent == ["1x256x256xf32"]
    assert "stablehlo.all_reduce" in text


def test_shards_of_a_table_share_a_program():
    def fn(u):
        return u * np.sin(np.arange(32, dtype="f"))[:, None]

    text = same_as_xla(lambda jit: jit(fn), sharded(32, 8))
    assert "manual_computation" in text
    assert "stablehlo.case" not in text


def test_only_the_op_that_is_not_local_stays():
    def fn(u):
        return smooth(u + u.T)

    u = sharded(256, 256)
    lowered = sw.jit(fn).lower(u)
    assert "call @stridewise(" in lowered.as_text()
    np.testing.assert_allclose(lowered.compile()(u), jax.jit(fn)(np.asarray(u)), rtol=1e-6)


def test_a_fault_in_writing_leaves_the_region_to_xla(monkeypatch):
    monkeypatch.delitem(stablehlo.SPELLINGS, ops.concatenate)
    monkeypatch.setattr(stablehlo, "can_write", lambda _: True)
    u = sharded(32, 8)
    with pytest.warns(RuntimeWarning, match="a fault in Stridewise"):
        np.testing.assert_allclose(sw.jit(lambda u: step(u))(u), step(np.asarray(u)))


def test_processes_that_time_a_program_make_equally_many_calls(monkeypatch):
    """If each went by its own clock, one would wait for ever in an exchange."""
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    calls = []
    comparison.race(lambda: calls.append(0), lambda: None)
    assert len(calls) == 1 + comparison.SHARED_ROUNDS
    assert sw.profile(step, sharded(32, 8)).calls == comparison.SHARED_ROUNDS


def test_an_op_that_is_read_as_several_gives_its_shardings_to_the_right_ones():
    def fn(u):
        ones = jnp.ones((*u.shape[:1], 1))
        return lax.linalg.tridiagonal_solve(0 * ones, 2 * ones, 0 * ones, u[:, None]) + 1

    u = sharded(16, 3)
    np.testing.assert_allclose(sw.jit(fn)(u), jax.jit(fn)(u), rtol=1e-6)
