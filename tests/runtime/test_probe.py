"""The trial of a kernel in another process, on a system that the tests have not run on."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest
from support import kernel_calls

import stridewise as sw
import stridewise.tile as ct
from stridewise.runtime import native, probe, system

X = np.arange(5000, dtype=np.float32)


@pytest.fixture(autouse=True)
def untested(monkeypatch, tmp_path):
    monkeypatch.delenv("STRIDEWISE_PROBE")
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "caché de 试验"))
    monkeypatch.setattr(system.HOST, "is_tested", lambda: False)
    probe.obstacle.cache_clear()
    yield
    probe.obstacle.cache_clear()


def test_a_trial_passes_whatever_the_settings_and_is_made_once(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "cuda")
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    assert probe.obstacle() == ""
    monkeypatch.setattr(probe, "_CHILD", "1 / 0")
    assert probe.obstacle.__wrapped__() == ""
    monkeypatch.setenv("STRIDEWISE_RECYCLE", "0")
    assert "ZeroDivisionError" in probe.obstacle.__wrapped__()


@ct.kernel
def copy(x):
    ct.store(x, (0,), ct.load(x, (0,), (8,)))


def test_after_a_crash_xla_runs_the_program_and_there_is_one_warning(monkeypatch):
    def reverse(x):
        return jnp.roll(x[::-1], 1) * x

    monkeypatch.setattr(probe, "_CHILD", "import faulthandler; faulthandler._sigsegv()")
    with pytest.warns(RuntimeWarning, match="ended its process.*XLA runs the program") as caught:
        for ours in sw.jit(reverse), sw.jit(reverse, tune=True):
            np.testing.assert_array_equal(ours(X), reverse(X))
    assert len(caught) == 1 and kernel_calls(sw.jit(reverse), X) == 0
    with pytest.raises(sw.Error, match=r"ended its process.*fallback=True"):
        sw.jit(reverse, fallback=False)(X)
    with pytest.raises(sw.Error, match="ended its process"):
        ct.launch(None, (1,), copy, (X.copy(),))
    with pytest.raises(sw.Error, match="ended its process"):
        native.handler()


@pytest.mark.parametrize(
    ("child", "patience", "reason"),
    [
        ("assert False, 'the result is wrong'", 60, "failed with AssertionError: the result is"),
        ("pass", 60, "ended its process: exit status 0"),
        ("import time; time.sleep(60)", 0.1, "did not end"),
    ],
)
def test_a_failure_has_its_reason_and_is_not_remembered(child, patience, reason, monkeypatch):
    monkeypatch.setattr(probe, "_CHILD", child)
    monkeypatch.setattr(probe, "PATIENCE", patience)
    assert reason in probe.obstacle() and reason in probe.obstacle.__wrapped__()


def test_when_there_is_no_trial(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert "no Python to start" in probe.obstacle.__wrapped__()
    for is_tested, choice, is_tried in (False, "0", False), (True, "", False), (True, "1", True):
        monkeypatch.setattr(system.HOST, "is_tested", lambda x=is_tested: x)
        monkeypatch.setenv("STRIDEWISE_PROBE", choice)
        assert bool(probe.obstacle.__wrapped__()) == is_tried
