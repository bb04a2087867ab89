"""`sw.jit(fn, tune=True)`. Where the winner matters, the tests say how long each entrant takes."""

import contextlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from planning import SERVER
from support import assert_close, kernel_calls, noise, scheduled_for

import stridewise as sw
from stridewise.pipeline import bids
from stridewise.xla import tuning

X = noise(64, 64)


def diffuse(u, steps=8):
    return lax.fori_loop(0, steps, lambda _, u: (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1)) / 2, u)


def kernels(jitted, *args):
    return re.findall(r'kernel = "(\w+)"', jitted.lower(*args).as_text())


@pytest.fixture(autouse=True)
def afresh(monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    for name, value in {"_verdicts": {}, "MOST_RIVALS": 1, "TRIAL": 0, "FINAL": 0}.items():
        monkeypatch.setattr(tuning, name, value)


@pytest.fixture
def rigged(monkeypatch):
    """Seconds for "the default", "plain XLA" and any "rival". Each still runs."""
    seconds, timed = {"the default": 2e-3, "plain XLA": 2e-3}, tuning._Contest._timed

    def rigged_time(contest, entrant):
        timed(contest, entrant)
        return seconds.get(entrant.name, seconds.get("rival", 2e-3))

    monkeypatch.setattr(tuning._Contest, "_timed", rigged_time)
    return seconds


@pytest.mark.parametrize("fastest", ["the default", "plain XLA", "rival"])
def test_the_fastest_runs_and_is_remembered(fastest, rigged, capsys):
    rigged[fastest] = 1e-3
    tuned, default = sw.jit(diffuse, tune=True), kernels(sw.jit(diffuse), X)
    assert_close(tuned(X), jax.jit(diffuse)(X))
    assert len(re.findall(r"tuning diffuse: .* takes", capsys.readouterr().err)) == 3
    chosen = kernels(tuned, X)
    assert (len(chosen), chosen == default) == (fastest != "plain XLA", fastest == "the default")
    tuning._verdicts.clear()  # as in another process
    (again := sw.jit(diffuse, tune=True))(X)
    assert kernels(again, X) == chosen and not capsys.readouterr().err
    with sw.install():
        again(X)
        assert kernels(again, X) == chosen


def test_a_schedule_that_does_not_fit_gives_way_to_a_search(rigged, monkeypatch):
    rigged["rival"] = 1e-3
    monkeypatch.setattr(
        tuning.data, "to_text", lambda _: "BlockSchedule(layout=Layout(), steps=(99,))"
    )
    assert_close((tuned := sw.jit(diffuse, tune=True, fallback=False))(X), jax.jit(diffuse)(X))
    assert kernels(tuned, X) != kernels(sw.jit(diffuse), X)


def test_a_rival_must_beat_the_default_by_more_than_noise(rigged):
    rigged["rival"] = 0.99 * rigged["the default"]
    (tuned := sw.jit(diffuse, tune=True))(X)
    assert kernels(tuned, X) == kernels(sw.jit(diffuse), X)


def test_a_declined_region_gets_its_chance(rigged):
    def fn(x):
        return lax.rng_bit_generator((x[:4] > 0).astype("I"), x.shape)[1]

    rigged["rival"] = 1e-3
    assert_close((tuned := sw.jit(fn, tune=True))(X[0]), fn(X[0]))
    assert (kernel_calls(sw.jit(fn), X[0]), kernel_calls(tuned, X[0])) == (0, 1)


@pytest.mark.parametrize("rival", ["all as our code", "a split with XLA"])
def test_the_other_division_gets_its_chance(rival, rigged, monkeypatch):
    """The product loses alone, by decree. It is ours only if that spares XLA a large table."""
    monkeypatch.setattr(bids, "CALL", -1.0)
    x = noise(1100, 2100) if rival == "all as our code" else noise(4000, 3)

    def fn(x):
        return (x @ x.T).max(1)

    rigged[rival] = 1e-3
    with scheduled_for(SERVER):
        assert_close((tuned := sw.jit(fn, tune=True))(x), fn(x), 1e-4)
        texts = [f.lower(x).compile().as_text() for f in (sw.jit(fn), tuned)]
    has_dot = [" dot(" in text for text in texts]
    assert has_dot == [rival == "all as our code", rival != "all as our code"]


def test_with_no_time_only_the_defaults_run_and_without_fallback_never_xla(monkeypatch, capsys):
    monkeypatch.setattr(tuning, "SECONDS", 0)
    monkeypatch.setattr(tuning, "HOPELESS", np.inf)
    for fallback, entrants in (True, ["the default", "plain XLA"]), (False, ["the default"]):
        sw.jit(diffuse, tune=True, fallback=fallback)(X)
        assert re.findall(r"diffuse: (.*) takes", capsys.readouterr().err) == entrants


def test_xla_is_not_begun_if_it_would_lose_slowly(rigged, capsys):
    rigged["the default"] = 10
    sw.jit(diffuse, tune=True)(noise(1000, 1000))
    assert "plain XLA" not in capsys.readouterr().err


def test_no_side_effect_happens_twice(capsys):
    seen = []

    def fn(u, scale, *, label):
        seen.append("traced")
        jax.debug.callback(lambda x: seen.append(label), u[0, 0], ordered=True)
        io_callback(lambda x: seen.append("logged"), None, u[0, 1])
        return u * scale

    u = jnp.array(X)
    tuned = sw.jit(fn, tune=True, donate_argnums=0, static_argnames="label")
    assert_close(tuned(u, 2.0, label="printed"), 2 * X)
    jax.effects_barrier()
    assert sorted(seen) == ["logged", "printed", "traced"] and u.is_deleted()
    assert "plain XLA takes" in capsys.readouterr().err


def test_what_cannot_run_unseen_is_not_tuned():
    seen, total = [], jax.new_ref(jnp.zeros(()))

    def asks(x):
        return jax.pure_callback(lambda x: seen.append(x) or x, x, x) + 1

    def counts(x):
        total[...] += x
        return x

    with pytest.warns(RuntimeWarning, match=r"asks is not tuned.* callback at .*test_tuning.py"):
        assert sw.jit(asks, tune=True)(jnp.ones(())) == 2
    with pytest.warns(RuntimeWarning, match="mutable array"):
        sw.jit(counts, tune=True)(1.0)
    assert (len(seen), total[...]) == (1, 1)


def test_it_is_tuned_once_for_each_shape_and_only_on_values(capsys):
    tuned = sw.jit(lambda x: (x * x).sum(), tune=True)
    assert_close(jax.grad(tuned)(X), 2 * X)
    assert jax.jit(lambda: tuned(X))() > 0 and tuned.eval_shape(X).shape == ()
    assert kernel_calls(tuned, X) == 1 and not capsys.readouterr().err
    for x in X, X[0], X, X[0]:
        tuned(x)
    assert capsys.readouterr().err.count("keeping") == 2
    with pytest.raises(sw.Error, match="no option 'tune'"):
        sw.install(tune=True)


def test_later_calls_take_jaxs_fast_path():
    tuned, x, entered = sw.jit(jnp.sin, tune=True), jnp.array(X), []
    tuned(x)
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setprofile, None)
        sys.setprofile(lambda frame, *_: entered.append(frame.f_code.co_filename))
        tuned(x)
    assert entered and not any("pjit" in file for file in entered)
