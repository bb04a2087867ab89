"""The ways in that leave a program as it is: `sw.install`, `jax.jit = sw.jit`, and the command."""

import functools
import os
import subprocess
import sys
import textwrap
import zipfile
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, by_xla, kernel_calls, noise

import stridewise as sw
from stridewise.runtime import bridge

X = noise(12, 20)


def smooth(u):
    return jnp.tanh(jnp.roll(u, 1, 0) + jnp.roll(u, -1, -1)) * u


@pytest.fixture
def loaded(monkeypatch):
    """The key of each kernel that is loaded for XLA."""
    keys, load = [], bridge.load_kernel
    monkeypatch.setattr(
        bridge, "load_kernel", lambda key, make: keys.append(key) or load(key, make)
    )
    yield keys
    sw.uninstall()


def test_a_jit_that_has_already_run_switches_both_ways(loaded):
    step = jax.jit(smooth)
    want = step(X)
    sw.install()
    assert_close(step(X), want)
    assert (len(loaded), kernel_calls(step, X)) == (1, 1)
    sw.uninstall()
    assert_close(step(X), want)
    assert (len(loaded), kernel_calls(step, X)) == (1, 0)


def test_blocks_nest_and_end_on_an_exception(loaded):
    with pytest.raises(KeyError), sw.install():
        with sw.install(fallback=False), pytest.raises(sw.Error, match=r"stablehlo\.rng"):
            jax.jit(lambda x: by_xla(x))(X)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(kernel_calls, jax.jit(smooth), X).result() == 1
        raise KeyError
    assert kernel_calls(jax.jit(smooth), X) == 0


class Model:
    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, u):
        return jax.jit(smooth)(u) + sw.jit(smooth)(u)


USES = {
    "inner jits": lambda: Model()(X),
    "grad": lambda: jax.grad(jax.jit(lambda u: smooth(u).sum()))(X),
    "vmap": lambda: jax.vmap(jax.jit(smooth))(X),
    "jit of a callable": lambda: jax.jit(jax.tree_util.Partial(smooth))(X),
    "pullback": lambda: jax.jit(jax.vjp(lambda u: u * u, X)[1])(X),
    "linearized": lambda: jax.jit(jax.linearize(lambda u: u * u, X)[1])(X),
    "transposed": lambda: jax.jit(jax.linear_transpose(lambda u: 2 * u[::-1], X))(X),
    "eager loop": lambda: lax.fori_loop(0, 3, lambda _, u: jax.jit(smooth)(u), X),
    "ahead of time": lambda: jax.jit(smooth).lower(X).compile()(X),
}


def test_every_use_of_a_jit_is_compiled(loaded):
    wanted = {name: use() for name, use in USES.items()}
    sw.install()
    for name, use in USES.items():
        loaded.clear()
        assert_close(use(), wanted[name])
        assert len(loaded) == (2 if name == "grad" else 1), name


def test_donation_and_shard_map(loaded):
    mesh = Mesh(np.array(jax.devices()), ("x",))
    spread = jax.jit(jax.shard_map(smooth, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    sharded = jax.device_put(X, NamedSharding(mesh, P("x")))
    want = spread(sharded)
    sw.install()
    assert_close(spread(sharded), want)
    assert (kernel_calls(spread, sharded), kernel_calls(jax.jit(smooth), sharded)) == (1, 0)
    text = jax.jit(smooth, donate_argnums=0).lower(X).compile().as_text()
    assert "stridewise" in text and " copy(" not in text


def test_eager_calls_exports_and_the_other_side_of_a_comparison_stay_with_xla(loaded):
    sw.install()
    x = jnp.asarray(X)
    jnp.searchsorted(jnp.cumsum(x * x), smooth(x)[0]), jax.random.normal(jax.random.key(0), (3,))
    jax.grad(lambda u: jax.nn.gelu(u).sum())(x)
    assert "stridewise" not in jax.export.export(jax.jit(smooth))(x).mlir_module()
    assert sw.explain(smooth, x).regions and not loaded
    sw.compare(lambda u: smooth(u), x)
    assert len(loaded) == 1


def test_a_sw_jit_keeps_its_own_options(loaded):
    sw.install()
    with pytest.raises(sw.Error, match=r"stablehlo\.rng"):
        sw.jit(by_xla, fallback=False)(X)


def test_bad_options_are_refused():
    with pytest.raises(sw.Error, match="no option 'static_argnums'; it has fallback, target"):
        sw.install(static_argnums=0)
    with pytest.raises(sw.Error, match="target should be one of"):
        sw.install(target="tpu")


def test_jax_jit_can_be_replaced(monkeypatch):
    want = smooth(X)
    monkeypatch.setattr(jax, "jit", sw.jit)
    for step in jax.jit(lambda u: smooth(u)), jax.jit(static_argnums=None, inline=True)(smooth):
        assert_close(step(X), want)
        assert kernel_calls(step, X) == 1
    assert sw.explain(smooth, X).regions


def python(*words, folder):
    return subprocess.run([sys.executable, *words], cwd=folder, text=True, capture_output=True)


@pytest.mark.parametrize(
    ("words", "first"), [(["app.py"], ""), (["-m", "app"], "from stridewise import jit")]
)
def test_the_command_runs_a_program_on_our_kernels(words, first, tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 7")
    script = f"""
        import os, sys, neighbour
        os.environ["JAX_ENABLE_X64"] = "1"
        {first}
        import jax
        text = jax.jit(lambda x: x * x + 1).lower(1.0).as_text()
        print(__name__, sys.argv[1:], "@stridewise(" in text, "f64" in text)
        sys.exit(neighbour.STATUS)"""
    (tmp_path / "app.py").write_text(textwrap.dedent(script))
    arguments = ["--help", "-m", "--", "a b", "--version"]
    done = python("-m", "stridewise", "python", *words, *arguments, folder=tmp_path)
    assert (done.returncode, done.stdout) == (7, f"__main__ {arguments} True True\n")


def test_the_command_runs_an_archive_of_any_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "tool", "w") as archive:
        archive.writestr("__main__.py", "print(__name__)")
    assert python("-m", "stridewise", "python", "tool", folder=tmp_path).stdout == "__main__\n"


def test_the_command_tells_its_own_errors_from_the_programs(tmp_path):
    (script := tmp_path.resolve() / "bad.py").write_text("import missing_module")
    for words, start, end in [
        (["bad.py"], f'Traceback (most recent call last):\n  File "{script}"', "'missing_module'"),
        (["-m", "absent.inner"], "stridewise: error: cannot run absent.inner", "'absent'"),
        (["absent.py"], "stridewise: error: cannot read absent.py", "no such file"),
        (["-m", "absent"], "stridewise: error: cannot run absent", "No module named absent"),
        (["-m"], "stridewise: error: expected", "MODULE [ARGS]`"),
    ]:
        done = python("-m", "stridewise", "python", *words, folder=tmp_path)
        assert done.returncode == 1
        assert done.stderr.startswith(start) and done.stderr.endswith(f"{end}\n")


def test_if_a_private_name_has_moved_xla_runs_the_program():
    script = """if True:
        import warnings, jax, jax.interpreters.mlir, pytest
        del jax.interpreters.mlir._lowerings
        with warnings.catch_warnings(record=True, action="always") as caught:
            import stridewise as sw
            print([float(sw.jit(lambda x: x * k)(2.0)) for k in (1, 2)])
        print(len(caught), "does not work with JAX" in str(caught[0].message))
        pytest.raises(sw.Error, sw.jit, abs, fallback=False)"""
    assert python("-c", script, folder=os.curdir).stdout == "[2.0, 4.0]\n1 True\n"
