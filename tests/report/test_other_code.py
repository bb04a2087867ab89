"""The reports on code that the user does not own: a whole run, and Equinox's functions."""

import re
import subprocess
import sys

import jax.numpy as jnp
import pytest
from support import noise

import stridewise as sw
from stridewise.report import comparison, profiling, rates

PROGRAM = """\
import functools, sys
import jax, jax.numpy as jnp

@functools.partial(jax.jit, donate_argnums=0)
def advance(u):
    jax.debug.print("step")
    u = jnp.sin(u + jnp.roll(u, 1, 0))
    return u / abs(jnp.linalg.eigvals(u[:150, :150])).max()

@jax.jit
def energy(u):
    return (u[0] * u[0]).sum()

u = jax.random.normal(jax.random.key(0), (1024, 1024))
for _ in range(12):
    u = advance(u)
print(energy.lower(u).compile()(u) > 0, sys.argv[1:])
sys.exit(3)
"""


def run(folder, text, *words):
    (folder / "app.py").write_text(text)
    command = [sys.executable, "-m", "stridewise", "python", *words]
    return subprocess.run(command, cwd=folder, text=True, capture_output=True)


def test_a_run_ends_with_a_report_and_nothing_runs_twice(tmp_path):
    done = run(tmp_path, PROGRAM, "--profile", "--explain", "app.py", "--profile")
    assert (done.returncode, done.stdout) == (3, 12 * "step\n" + "True ['--profile']\n")
    assert re.search(r"% +12 +advance\n.*% +1 +energy\n", done.stderr)
    report = done.stderr.partition("=== advance")[2]
    assert re.search(r"XLA: +lapack_sgeev", report) and "a call, the mean of 12" in report
    assert re.search(r"XLA +app.py:8 +lapack_sgeev", report) and "ours     app.py:7" in report


def test_a_run_with_nothing_to_report_says_so(tmp_path):
    done = run(tmp_path, "1 / 0", "--explain", "-m", "app")
    assert done.returncode == 1
    assert re.search(r"ZeroDivisionError.*never imported JAX.\n$", done.stderr, re.DOTALL)


UNTIDY = """\
import atexit, os, pickle, tempfile, threading
import jax, jax.numpy as jnp, numpy as np, stridewise as sw
from stridewise.report import comparison
from stridewise.xla import tuning

class State:
    pass

def named(name):
    function = lambda u, unused=None: jnp.roll(u, 1) * 2
    function.__name__ = name
    return function

u, deleted = np.ones(64, "f4"), jnp.ones(3)
deleted.delete()
jax.jit(named("ignoring"))(u, deleted)

twice = jax.jit(named("twice"))
twice.lower(u).compile({"xla_cpu_enable_fast_math": False})(u), twice(u), twice(u)

comparison.SECONDS, tuning.TRIAL, tuning.FINAL = 0.01, 0.01, 0.01
sw.compare(named("compared"), u), sw.jit(named("tuned"), tune=True)(u)

def late():
    threading.main_thread().join()
    jax.jit(named("late"))(u)

threading.Thread(target=late).start()
atexit.register(lambda: print(pickle.loads(pickle.dumps(State)) is State, os.path.exists(__file__)))
if os.name != "nt":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)

def interrupt(_):
    raise KeyboardInterrupt

try:
    jax.jit(lambda u: jax.pure_callback(interrupt, u, u * 2))(u)
except BaseException:
    pass
"""


@pytest.mark.parametrize("words", [["app.py"], ["-m", "app"]])
def test_a_report_has_just_the_programs_own_calls_however_it_runs(tmp_path, words):
    done = run(tmp_path, UNTIDY, "--profile", *words)
    assert (done.returncode, done.stdout) == (0, "True True\n")
    calls = {name: int(count) for count, name in re.findall(r"% +(\d+)  (\S+)\n", done.stderr)}
    assert calls.pop("tuned", 1) == 1  # It is not listed if plain XLA has won.
    assert calls == {"ignoring": 1, "twice": 3, "late": 1, "<lambda>": 1}


def test_a_function_from_filter_jit(monkeypatch):
    eqx = pytest.importorskip("equinox")
    monkeypatch.setattr(comparison, "SECONDS", 0.01)
    monkeypatch.setattr(profiling, "SECONDS", 0.01)
    monkeypatch.setattr(rates, "COPIED", 1 << 20)

    class Model(eqx.Module):
        weights: jnp.ndarray
        activation: object

        @eqx.filter_jit(donate="all")
        def __call__(self, x, rows, *, label):
            return self.activation(self.weights * x)[:rows], label

    model = Model(jnp.asarray(noise(512, 512)), jnp.tanh)
    line = Model.__call__.__wrapped__.__code__.co_firstlineno + 2
    method, place = (
        model.__call__,
        f"test_other_code.py:{line}",
    )
    for fn, args in (method, ()), (eqx.filter_jit(model), ()), (Model.__call__, (model,)):
        args = *args, jnp.asarray(noise(512, 512, seed=1)), 300
        assert place in str(sw.explain(fn, *args, label="text")).splitlines()[3]
    assert sw.compare(fn, *args, label="text").largest_difference < 1e-6
    assert any(x.is_ours and place in x.place for x in sw.profile(fn, *args, label="text").rows)
