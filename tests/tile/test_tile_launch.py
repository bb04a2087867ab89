"""Launching tile kernels: whole programs, arguments of every kind, and what is refused."""

import dataclasses
import enum
import runpy
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from tile_support import BF16

import stridewise.tile as ct
from stridewise.tile import kernels

CASES = sorted((Path(__file__).parents[2] / "benchmarks" / "programs" / "kernels").glob("[!_]*.py"))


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


class Exported:
    """An array of some other library's, of which only DLPack is known."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_a_strided_view_behind_dlpack_is_written_in_place():
    whole = np.zeros(30, np.float32)
    args = np.arange(10).astype(BF16), Exported(np.ones(10, np.float32)), Exported(whole[1::3])
    ct.launch(None, (2,), add, args)
    assert whole.reshape(10, 3).tolist() == [[0, k + 1, 0] for k in range(10)]


class Copied(Exported):
    """It exports a copy, and does not say so."""

    def __dlpack__(self):
        return self.array.copy().__dlpack__()


class Converted(Exported):
    """It keeps one copy to export, and refuses if told not to copy."""

    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("its memory cannot be shared")
        return self.array.__dlpack__(**options)


@pytest.mark.parametrize("producer", [Copied, Converted])
def test_a_copy_from_dlpack_serves_only_as_an_input(producer):
    x, out = np.ones(8, np.float32), np.zeros(8, np.float32)
    ct.launch(None, (1,), add, (producer(x), x, out))
    assert out.tolist() == [2] * 8
    with pytest.raises(ValueError, match="`out`, of which DLPack gives only a copy"):
        ct.launch(None, (1,), add, (x, x, producer(out)))


def test_a_repeated_launch_sees_all_that_changed():
    @ct.kernel
    def kernel(x, out, n, scale, shift: ct.Constant):
        ct.store(out, 0, ct.load(x, 0, 4) * scale + n)
        ct.store(out, 0, ct.load(x, 0, 4) + ct.load(out, 0, 4) + 1 / ct.full(4, shift, x.dtype))

    def launched(*args):
        ct.launch(None, (1,), kernel, args)
        return args[1].tolist()

    def ones():
        return np.ones(4, np.float32)

    inf, whole = float("inf"), np.ones(8, np.float32)
    assert launched(ones(), ones(), 1, 2.0, 1.0) == [5] * 4
    assert launched(2 * ones(), ones(), -7, 0.5, 1.0) == [-3] * 4
    assert launched(ones(), ones(), 1, 1e99, 1.0) == [inf] * 4
    assert [launched(ones(), ones(), 1, 2.0, x)[0] for x in (0.0, -0.0)] == [inf, -inf]
    assert launched(x := ones(), x, 1, 2.0, 1.0) == [7] * 4
    assert launched(ones(), ones(), 1, 2.0, 1.0) == [5] * 4
    skewed = np.ndarray(4, np.float32, whole, 1)
    for x, out, n, words in [
        (whole[:4], whole[3:7], 1, "overlaps"),
        (whole[3:7], whole[:4], 1, "overlaps"),
        (ones(), FROZEN[:4], 1, "read-only"),
        (skewed, ones(), 1, "multiple of 4 bytes"),
        (ones(), ones(), 1 << 31, "too large"),
    ]:
        with pytest.raises(ValueError, match=words):
            launched(x, out, n, 2.0, 1.0)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.arange(10, dtype=torch.bfloat16)
    y, whole = torch.ones(1, requires_grad=True).expand(10), torch.zeros(10, 2)
    ct.launch(None, (2,), add, (x, y, whole[:, 1]))
    assert whole.tolist() == [[0, k + 1] for k in range(10)]


class Mode(enum.Enum):
    PLAIN = 1
    DOUBLE = 2


def test_scalars_constants_and_annotations():
    fixed = ct.ArrayAnnotation(index_dtype=ct.int64, static_shape_dims=(-1,))

    @ct.kernel(occupancy=ct.ByTarget(sm_100=2, default=1), num_ctas=2)
    def kernel(
        out: Annotated[ct.Array, fixed],
        scalars: tuple[bool, int, float, ct.ScalarInt64, np.float16],
        *,
        options: "ct.Constant[tuple]",
    ):
        dtypes = ct.static_eval(tuple(x.dtype.name for x in scalars))
        ct.static_assert(dtypes == ("bool_", "int32", "float32", "int64", "float16"))
        mode, dtype, name, nothing = options
        extent = out.shape[0]
        ct.static_assert((dtype, name, nothing, extent.dtype) == (ct.int8, "name", None, ct.int64))
        tile = ct.astile((*scalars, 0, 0, 0), dtype=out.dtype) + ct.zeros(out.shape, out.dtype)
        ct.store(out, 0, tile * 2 if mode == Mode.DOUBLE else tile)

    out, scalars = np.zeros(8), (True, -7, np.float64(0.1), -(1 << 40), np.float16(1.5))
    with ct.compiler_timeout(1):
        args = out, scalars, (Mode.DOUBLE, np.int8, "name", None)
        ct.launch(
            0, (), kernel.replace_hints(occupancy=4), args, programmatic_dependent_launch=True
        )
    assert out.tolist() == [2, -14, 2 * float(np.float32(0.1)), -(1 << 41), 3, 0, 0, 0]


def test_what_a_kernel_is_specialized_to():
    @ct.kernel
    def kernel(arrays, x, n, constant: ct.Constant):
        pass

    def is_new(*args):
        with mock.patch.object(kernels, "translate", wraps=kernels.translate) as translate:
            ct.code_structured(kernel, args)
        return translate.called

    a, b, c = np.zeros((3, 8))
    assert is_new([a], c, 1, 1)
    assert not is_new([a[:3], b], c[2:], 2, 1)
    assert all(is_new([a], c, 1, other) for other in (2, 1.0, True, 0.0, -0.0, float("nan")))
    assert not is_new([a], c, 1, float("nan"))
    assert is_new([a], c[::2], 1, 1)
    assert not is_new([a], c[::3], 1, 1)
    assert is_new([a], a, 1, 1)


def test_a_file_that_is_written_again_gives_new_kernels(tmp_path):
    def generated(name):
        source = f"def kernel(x):\n    ct.store(x, 0, ct.{name}(ct.load(x, 0, 4)))\n"
        (path := tmp_path / "generated.py").write_text(source)
        return ct.kernel(runpy.run_path(str(path), {"ct": ct})["kernel"])

    assert "sqrt" in ct.code_structured(first := generated("sqrt"), (np.zeros(4),))
    assert "negate" in ct.code_structured(generated("negative"), (np.zeros(4),))
    assert "sqrt" in ct.code_structured(first, (np.zeros(4, np.float32),))


def test_extents_beyond_32_bits():
    @ct.kernel
    def kernel(x: ct.IndexedWithInt64, out):
        ct.store(out, 0, ct.gather(x, x.shape[0] - 2 + ct.arange(4, dtype=ct.int64)))

    ct.launch(
        None, (1,), kernel, (np.broadcast_to(np.int8(7), 1 << 33), out := np.ones(4, np.int8))
    )
    assert out.tolist() == [7, 7, 0, 0]


def test_empty_arrays_and_grids():
    empty, ones = np.zeros(0, np.float32), np.ones(4, np.float32)
    ct.launch(None, (2,), add, (ones, ones, empty))
    ct.launch(None, (3, 0), add, (ones, ones, ones))
    assert ones.tolist() == [1] * 4


def test_launches_from_several_threads():
    def run(k):
        x, out = np.full(40, k, np.float32), np.zeros(40, np.float32)
        for _ in range(20):
            ct.launch(None, (5,), add, (x, out, out))
        return {*out.tolist()}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [{20 * k} for k in range(8)]


X = np.zeros(9, np.float32)
FROZEN = np.frombuffer(bytes(36), np.float32)


@pytest.mark.parametrize(
    ("grid", "args", "error", "words"),
    [
        ((1,), (X[1:], X[1:], X[:-1]), ValueError, "`out`, which overlaps `x`"),
        ((1,), (X, X, FROZEN), ValueError, "`out`, which is read-only"),
        ((1,), (X, X, Exported(FROZEN)), ValueError, "`out`, which is read-only"),
        ((1,), (X, X, jnp.zeros(9)), ValueError, "`out`, which is read-only"),
        ((1,), (X, X, np.ndarray(9, X.dtype, X.copy(), 0, (0,))), ValueError, "each other"),
        ((1,), (X[::-1], X, X), ValueError, "`x`: .* negative"),
        ((1,), (np.ndarray(2, X.dtype, X, 1), X, X), ValueError, "multiple of 4 bytes"),
        ((1,), (np.ndarray(2, X.dtype, X, 0, (6,)), X, X), ValueError, "whole numbers"),
        ((1,), (np.broadcast_to(X[0], 1 << 31), X, X), ValueError, "IndexedWithInt64"),
        ((1,), (X.astype(complex), X, X), TypeError, "complex128"),
        ((1,), (X.astype(">f4"), X, X), TypeError, ">f4"),
        ((1,), (X, {}, X), TypeError, "`y`: .* dict"),
        ((1,), (X, dataclasses.make_dataclass("Open", [])(), X), ct.TileTypeError, "frozen"),
        ((1,), (X, None, X), TypeError, "ct.Constant"),
        ((1,), (X, 1 << 31, X), OverflowError, "ScalarInt64"),
        ((1,), (X, [], X), TypeError, "empty list"),
        ((1,), (X, [X, 1], X), TypeError, "not int"),
        ((1,), (X, [X, X[None]], X), TypeError, "rank"),
        ((1,), (X, X), TypeError, "expects 3 arguments"),
        ((1,), X, TypeError, "must be a tuple"),
        ((-1,), (X, X, X), ValueError, "Grid"),
        ((1 << 31,), (X, X, X), ValueError, "Grid"),
        (3 * (1 << 30,), (X, X, X), ValueError, r"fewer than 2\^63"),
        ((1, 1, 1, 1), (X, X, X), ValueError, "Grid"),
        ((1.0,), (X, X, X), TypeError, "Grid"),
        (1, (X, X, X), TypeError, "Grid"),
    ],
)
def test_bad_launches(grid, args, error, words):
    with pytest.raises(error, match=words):
        ct.launch(None, grid, add, args)


def listed(**static):
    return Annotated[list, ct.ListAnnotation(element=ct.ArrayAnnotation(**static))]


@pytest.mark.parametrize(
    ("annotation", "argument", "error", "words"),
    [
        (ct.Constant, X, TypeError, "cannot be a constant"),
        (tuple[int, int], (1,), TypeError, "length 2, not 1"),
        (tuple[int, ...], 1, TypeError, "wants a tuple"),
        (ct.Constant[tuple[ct.ScalarInt64]], (1,), TypeError, "cannot be combined"),
        (Annotated[int, ct.ArrayAnnotation(static_shape_dims=(1,))], X, ValueError, "rank is 1"),
        (listed(static_shape_dims=(0,)), [X, X[1:]], ValueError, "static extents"),
        (listed(static_shape_dims=(0,)), [X, X[1:]], TypeError, "static extents"),
        (listed(static_stride_dims=(-1,)), [X[::2], X[::3]], ValueError, "static strides"),
    ],
)
def test_an_argument_must_fit_its_annotation(annotation, argument, error, words):
    def kernel(x: annotation):
        pass

    with pytest.raises(error, match=words):
        ct.launch(None, (1,), ct.kernel(kernel), (argument,))


def test_tuning_picks_the_fastest_and_reports_failures(capsys, monkeypatch):
    x = np.zeros(4, np.int32)
    clock = types.SimpleNamespace(perf_counter=lambda: x[0] / 100)  # a tick for each trip
    monkeypatch.setattr(ct.tune, "time", clock)

    @ct.kernel
    def kernel(x, size: ct.Constant, trips):
        for _ in range(trips):
            ct.atomic_add(x, ct.arange(size, dtype=ct.int32), 1)

    def search(*space):
        return ct.tune.exhaustive_search(space, None, lambda _: (1,), kernel, lambda c: (x, *c))

    result = search((4, 5), (3, 1), (4, 1))
    assert result.best == result.successes[1]
    assert (result.best.config, result.best.mean_us) == ((4, 1), pytest.approx(10_000))
    assert [failure[:2] for failure in result.failures] == [((3, 1), ct.TileTypeError)]
    assert capsys.readouterr().out.startswith("2 succeeded, 1 failed\n  (4, 1): ")
    with pytest.raises(ValueError, match="3 is not a power of two"):
        search((3, 1))
    with pytest.raises(ValueError, match="empty"):
        search()


SCRIPT = """
import sys
import numpy as np
import cuda.tile as ct, cuda.tile.tune
from cuda.tile import arange
from cuda.tile.jax import cutile_call

@ct.kernel
def fill(out, size: ct.Constant):
    ct.store(out, 0, arange(size, dtype=cuda.tile.int8))

out = np.zeros(2, np.int8)
ct.launch(None, (1,), fill, (out, 2))
print(__name__, sys.argv[1:], out, cutile_call.__module__)
ct.launch(None, (1,), fill, (out, 3))
"""


def test_an_unchanged_script_runs_with_its_own_options(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "stridewise", "run", str(script), "-o", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stdout == "__main__ ['-o', '--help'] [0 1] stridewise.tile.jax\n"
    assert done.stderr.splitlines()[:2] == [
        "stridewise: error: TileTypeError: "
        "A tile cannot have the shape (3,): 3 is not a power of two",
        f'  "{script}", line 10, in fill:',
    ]
    assert f'launched from "{script}", line 15' in done.stderr


@pytest.mark.parametrize(
    ("text", "start"),
    [("\nif", "stridewise: error: {}:2: this is not valid"), ("raise SyntaxError", "Traceback")],
)
def test_only_a_scripts_own_syntax_is_called_invalid(tmp_path, text, start):
    (script := tmp_path / "script.py").write_text(text)
    command = [sys.executable, "-m", "stridewise", "run", str(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stderr.startswith(start.format(script))


def test_written_members_of_a_list_may_not_overlap():
    @ct.kernel
    def fill(outputs, inputs):
        for i in range(len(outputs)):
            ct.store(outputs[i], 0, ct.load(inputs[i], 0, 4) + 1)

    x, y = np.zeros((2, 8), np.float32)
    with pytest.raises(ValueError, match="`outputs`, which overlaps another of its members"):
        ct.launch(None, (1,), fill, ([y[:4], y[2:6]], [x, x]))
    with pytest.raises(ValueError, match="`outputs`, which overlaps another of its members"):
        ct.launch(None, (1,), fill, ([y[:4], y], [x, x]))
    assert not y.any()
    ct.launch(None, (1,), fill, ([y[::2], y[1::2], y[::2]], [x[:4], x[2:6], x]))
    assert (y == 1).all()
