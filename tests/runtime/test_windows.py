"""Windows, as far as taking away what only Unix has can stand for it."""

import subprocess
import sys

SCRIPT = """
import ctypes, mmap, os, signal, sys, warnings

import jax, jax.numpy as jnp, llvmlite.binding, numpy as np, typer

def reverse(x):
    return x[7 - jnp.arange(8)]

x = np.arange(8, dtype="f")
text = jax.jit(reverse).lower(x).as_text()

def library(name, *args, load=ctypes.CDLL, **kwargs):
    assert name is not None, "Windows has no handle for the whole process"
    return load(name, *args, **kwargs)

sys.platform, ctypes.CDLL = "win32", library
sys.modules.update(dict.fromkeys(["fcntl", "pwd", "resource", "termios"]))
for module, names in {
    os: "fork register_at_fork sched_getaffinity getuid uname sysconf fchmod",
    mmap: "MADV_HUGEPAGE PROT_READ PROT_WRITE MAP_PRIVATE",
    signal: "SIGALRM SIGKILL SIGPIPE",
}.items():
    for name in names.split():
        vars(module).pop(name, None)

import stridewise as sw, stridewise.tile as ct
from stridewise.cli.commands import app

with open("p.mlir", "w") as file:
    file.write(text)
app(["opt", "p.mlir", "-o", "q.mlir"], standalone_mode=False)
assert "gather" in text and "gather" not in open("q.mlir").read()

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for fn in sw.jit(reverse), sw.jit(reverse, tune=True), sw.compile(text):
        assert (np.ravel(fn(x)) == x[::-1]).all()
    assert "@stridewise(" not in sw.jit(reverse).lower(x).as_text()
print(*(warning.message for warning in caught if warning.category is RuntimeWarning), sep="\\n")

@ct.kernel
def nothing(x):
    ct.store(x, (0,), ct.load(x, (0,), (8,)))

for run in lambda: sw.jit(reverse, fallback=False)(x), lambda: ct.launch(None, (1,), nothing, (x,)):
    try:
        run()
    except sw.Error as error:
        print(error)
"""


def test_opt_works_and_jit_warns_once_and_runs_on_xla(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    warning, refusal, launch = printed.splitlines()
    assert "Windows" in warning and warning.endswith("XLA runs the program instead.")
    assert "Windows" in refusal and "fallback=True" in refusal and "Windows" in launch
