"""A loop runs as our code between the trips that take an arm which only XLA can run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support import assert_close, by_xla, noise

import stridewise as sw
from stridewise.pipeline.regions import Candidate
from stridewise.xla import interrupted_loops
from stridewise.xla.division import Division

U = noise(64, 80)
MARKS = {
    "never": [0] * 9,
    "always": [1] * 9,
    "at both ends": [1, 0, 0, 0, 0, 0, 0, 0, 1],
    "in runs": [0, 1, 1, 0, 1, 0, 0, 0, 1],
}


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    """With it, the two loops take turns several times within nine trips."""
    monkeypatch.setattr(interrupted_loops, "PATIENCE", 1)


def smooth(u):
    return 0.25 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1)) + 0.5 * u


def has_our_loop(fn, *args):
    return any("loop" in "".join(region.plan) for region in sw.explain(fn, *args).regions)


@pytest.mark.parametrize("ordered", [False, True])
def test_each_effect_happens_once_and_in_order(ordered):
    seen = []

    def fn(u, marks):
        def log(tag, t, u):
            io_callback(lambda *x: seen.append(x), None, t, tag, u[3, 4], ordered=ordered)

        def body(t, u):
            lax.cond(marks[t] > 0, lambda: log(0, t, u), lambda: None)
            u = smooth(u)
            lax.cond(marks[8 - t] * (1 + u.max() ** 2) > 0, lambda: log(1, t, u), lambda: None)
            return u + t

        return lax.fori_loop(0, 9, body, u)

    ours, xla = sw.jit(fn), jax.jit(fn)
    for marks in map(np.array, MARKS.values()):
        results = []
        for jitted in ours, xla:
            results.append([jax.block_until_ready(jitted(U, marks))])
            jax.effects_barrier()
            results[-1].append(np.array(seen if ordered else sorted(seen), float))
            seen.clear()
        assert len(results[0][1]) == 2 * marks.sum()
        assert_close(*results)
    assert has_our_loop(fn, U, marks)


def switched(u, marks):
    def body(t, state):
        arms = [
            smooth,
            by_xla,
            lambda u: smooth(smooth(u)),
            lambda u: -by_xla(u),
            lambda u: u[::-1],
        ]
        u = lax.switch(marks[t] + t % 4, arms, state[0])
        return u, state[1].at[t].set(u[0]), state[0]

    return lax.fori_loop(0, 9, body, (u, -u, u))


def guarding_a_loop(u, marks):
    """The inner loop would never end on the value that the foreign arm is there to mend."""

    def body(t, u):
        size = 1.0 - marks[t]
        size = lax.cond(size == 0, lambda: 1 + 0 * by_xla(u)[0, 0], lambda: size)
        size = lax.while_loop(lambda size: size < 5, lambda size: 2 * size, size)
        return lax.cond(size > 9, by_xla, smooth, u)

    return lax.fori_loop(0, 9, body, u)


def updating_first(u, marks):
    """A trip that is abandoned has already added to the array that decides its branch."""

    def body(t, u):
        u = smooth(u).at[t].add(marks[t] * 9.0)
        return lax.cond(u[t].min() > 6, lambda u: by_xla(u) / 9, lambda u: u, u)

    return lax.fori_loop(0, 9, body, u)


@pytest.mark.parametrize("fn", [switched, guarding_a_loop, updating_first])
def test_a_foreign_arm_may_change_the_carries(fn):
    ours, xla = sw.jit(fn), jax.jit(fn)
    for marks in map(np.array, MARKS.values()):
        assert_close(ours(U, marks), xla(U, marks))
    assert has_our_loop(fn, U, marks)


def recorded(u, history, limit):
    def body(t, state):
        u = smooth(state[0])
        u = lax.cond(u.max() > limit, by_xla, lambda u: u, u)
        return u, state[1].at[t].set(u[0])

    return lax.fori_loop(0, 9, body, (u, history))


def test_a_history_is_not_copied_when_the_loops_take_turns():
    text = sw.jit(recorded).lower(U, noise(5000, 80), 0.5).compile().as_text()
    inner = [part for part in text.split("\n\n") if not part.startswith("ENTRY")]
    assert not re.search(r"f32\[5000,80\]\S* copy\(", "".join(inner))
    (call,) = re.findall(r'= \(.*f32\[5000,80\].* custom-call\(.*"stridewise".*', text)
    assert "output_to_operand_aliasing" in call


def test_equinox_raises_its_error_from_the_trip_that_fails():
    equinox = pytest.importorskip("equinox")

    def fn(u, limit):
        def body(_, u):
            return equinox.error_if(u := smooth(u) + 1, u.min() > limit, "it has grown too large")

        return lax.fori_loop(0, 9, body, u)

    assert_close((ours := sw.jit(fn))(U, 99.0), jax.jit(fn)(U, 99.0))
    assert has_our_loop(fn, U, 99.0)
    with pytest.raises(Exception, match="it has grown too large"):
        jax.block_until_ready(ours(U, 4.0))


def test_the_edit_is_undone_if_our_loop_would_not_pay(monkeypatch):
    def loops():
        compiled = sw.jit(lambda *args: recorded(*args)).lower(U, U, 0.5).compile()
        assert_close(compiled(U, U, 0.5), jax.jit(recorded)(U, U, 0.5))
        return compiled.as_text().count(" while(")

    assert loops() == 2
    monkeypatch.setattr(Candidate, "reason_to_decline", lambda *_: "it is declined")
    assert loops() == 1


def test_a_loop_of_few_trips_is_not_interrupted(monkeypatch):
    monkeypatch.setattr(interrupted_loops, "PATIENCE", 10)
    assert not has_our_loop(lambda *args: recorded(*args), U, U, 0.5)


def test_a_fault_in_the_second_division_restores_the_loop(monkeypatch):
    monkeypatch.setattr(Division, "compiles", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        compiled = sw.jit(lambda *args: recorded(*args)).lower(U, U, 0.5).compile()
    assert compiled.as_text().count(" while(") == 1
    assert_close(compiled(U, U, 0.5), jax.jit(recorded)(U, U, 0.5))
