"""Launching tile kernels: whole programs, arguments of every kind, and what is refused."""

import dataclasses
import runpy
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import stridewise.tile as ct

CASES = sorted((Path(__file__).parents[1] / "benchmarks" / "kernels").glob("[!_]*.py"))


@ct.kernel
def add(x, y, out):
    i = ct.bid(0)
    ct.store(out, i, ct.load(x, i, 8).astype(out.dtype) + ct.load(y, i, 8))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_programs(path):
    case = runpy.run_path(str(path))["case"]("small")
    expected = case["reference"](*case["args"])
    ct.launch(None, case["grid"], case["kernel"], case["args"])
    for position, want in zip(case["outputs"], expected, strict=True):
        np.testing.assert_allclose(case["args"][position], want, case["rtol"], case["atol"])


def test_dlpack_interleaved_views_and_updates_in_place():
    both = np.ones(40, np.float32)
    ct.launch(None, (3,), add, (jnp.arange(20, dtype=jnp.bfloat16), both[::2], both[1::2]))
    ct.launch(None, (5,), add, (both, both, both))
    assert both[::2].tolist() == [2] * 20
    assert both[1::2].tolist() == list(range(2, 42, 2))


def test_lists_tuples_and_dataclasses():
    @dataclasses.dataclass(frozen=True)
    class Scale:
        factor: float
        size: ct.Constant[int]

        def of(self, array):
            return self.factor * ct.load(array, 0, self.size, padding_mode=ct.PaddingMode.ZERO)

    @ct.kernel
    def total(arrays, pair):
        scale, out = pair
        result = ct.zeros(4, ct.float32)
        for i in range(len(arrays)):
            result += scale.of(arrays[i])
        ct.store(out, 0, result)

    out, arrays = np.zeros(4, np.float32), [np.ones(n, np.float32) for n in (1, 2, 4)]
    ct.launch(None, (1,), total, (arrays, (Scale(2.0, 4), out)))
    assert out.tolist() == [6, 4, 2, 2]


X = np.zeros(9, np.float32)


@pytest.mark.parametrize(
    ("grid", "args", "error", "words"),
    [
        ((1,), (X[1:], X[1:], X[:-1]), ValueError, "`out`, which overlaps `x`"),
        ((1,), (X, X, jnp.zeros(9)), ValueError, "read-only"),
        ((1,), (X, X, np.ndarray(9, X.dtype, X.copy(), 0, (0,))), ValueError, "each other"),
        ((1,), (X[::-1], X, X), ValueError, "negative"),
        ((1,), (X, {}, X), TypeError, "`y`"),
        ((1,), (X, X), TypeError, "expects 3 arguments"),
        ((-1,), (X, X, X), ValueError, "Grid"),
        (1, (X, X, X), TypeError, "Grid"),
    ],
)
def test_bad_launches(grid, args, error, words):
    with pytest.raises(error, match=words):
        ct.launch(None, grid, add, args)


def test_an_unchanged_script_runs_with_its_own_options(tmp_path):
    (tmp_path / "s.py").write_text(
        "import sys, cuda.tile as ct, cuda.tile.tune\n"
        "@ct.kernel\n"
        "def hello(n):\n"
        "    print(f'{n:3d}', ct.arange(2, dtype=ct.int32) + n)\n"
        "print(sys.argv[1:])\n"
        "ct.launch(None, (1,), hello, (7,))\n"
    )
    command = [sys.executable, "-m", "stridewise", "run", str(tmp_path / "s.py"), "-o", "--help"]
    assert subprocess.check_output(command, text=True) == "['-o', '--help']\n  7 [7, 8]\n"
