"""Complex numbers, convolutions, small matrices, sorts and the gamma functions.

Breadth is checked on the interpreter, both before and after legalization. A program of each kind
also runs as machine code and on the GPU emulator.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
import scipy.special
from jax import lax
from programs.science import SCIENCE
from support import agrees, assert_close, noise, read, stablehlo, verified

import stridewise as sw
from stridewise.analysis.combiners import commutative_kind
from stridewise.ir import F32, F64, Builder, TileType, interpret, ops
from stridewise.pipeline import cpu, gpu
from stridewise.transform.legalize.complex_numbers import with_complex_boundary
from stridewise.transform.legalize.networks import exchanges
from stridewise.transform.partition import obstacle


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


def legalized(function, *args):
    assert not any(map(obstacle, function.ops))
    return interpret(with_complex_boundary(cpu.simplify(function, verified), function), *args)


def means_the_same(fn, *args, tolerance=2e-5):
    function, want = read(stablehlo(fn, *args)), jax.tree.leaves(jax.jit(fn)(*args))
    assert_close(interpret(function, *args), want, tolerance)
    assert_close(legalized(function, *args), want, tolerance)


def joined(real, imag, dtype=np.complex64):
    z = np.empty(np.shape(real), dtype)
    z.real, z.imag = real, imag
    return z


def waves(*shape, seed=0, dtype=np.complex64):
    return joined(*noise(2, *shape, seed=seed, dtype=np.float64), dtype)


def special_numbers():
    parts = [0.0, -0.0, 0.5, -2, 1, -1, 100, np.inf, -np.inf, np.nan]
    return joined(*(grid.ravel() for grid in np.meshgrid(parts, parts)))


def assert_parts_close(got, want, name):
    got, want = np.asarray(got), np.asarray(want)
    slack = 1e-4 * np.nan_to_num(np.abs(want), posinf=0)
    for part in np.real, np.imag:
        close = np.isclose(part(got), part(want), 1e-4, slack, equal_nan=True)
        assert close.all(), (name, got[~close], want[~close])


FUNCTIONS = {
    lax.exp: np.exp,
    lax.expm1: np.expm1,
    lax.log: np.log,
    lax.log1p: lambda z: np.log(1 + z),
    lax.sqrt: np.sqrt,
    lax.rsqrt: lambda z: 1 / np.sqrt(z),
    lax.sin: np.sin,
    lax.cos: np.cos,
    lax.tan: np.tan,
    lax.tanh: np.tanh,
    lax.abs: np.abs,
    lax.sign: np.sign,
}


def test_complex_functions_treat_infinities_nan_and_cuts_as_xla_does():
    z = special_numbers()
    # Versions of XLA differ on the exponential of an infinity whose angle is unknown.
    known = np.where(np.isinf(z.real) & ~np.isfinite(z.imag), 0, z)

    def fn(z, known):
        return {f.__name__: f(known if f is lax.exp else z) for f in FUNCTIONS}

    got, want = sw.jit(fn, fallback=False)(z, known), jax.jit(fn)(z, known)
    for name in want:
        assert_parts_close(got[name], want[name], name)


def test_complex_products_and_quotients_treat_infinities_and_nan_as_xla_does():
    def fn(z, w):
        return {"*": z * w, "/": z / w, "**": lax.pow(z, w.real.clip(-2, 2) + 0 * w), "==": z == w}

    args = [grid.ravel() for grid in np.meshgrid(special_numbers(), special_numbers())]
    got, want = sw.jit(fn, fallback=False)(*args), jax.jit(fn)(*args)
    for name in want:
        assert_parts_close(got[name] * 1.0 if name == "==" else got[name], want[name], name)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions_are_accurate(dtype):
    sizes = 10 ** np.random.default_rng(0).uniform(-2, 1.5, (2, 300))
    circle = np.exp(3j * noise(100)) * (1 + 0.01 * noise(100, seed=1))
    z = np.concatenate([joined(*(sizes * noise(2, 300)), dtype), circle]).astype(dtype)
    got = legalized(read(stablehlo(lambda z: [f(z) for f in FUNCTIONS], z)), z)
    for ours, (f, exact) in zip(got, FUNCTIONS.items(), strict=True):
        want = exact(z.astype(np.clongdouble))
        assert np.max(abs(ours - want) / abs(want)) < 6 * np.finfo(dtype).eps, f


def test_a_phase_factor_takes_no_real_exponential():
    def fn(t):
        return jnp.exp(-2j * np.float32(np.pi) * t)

    t = np.array([0, 0.3, -1.7, np.inf, np.nan], np.float32)
    means_the_same(fn, t)
    assert ops.exponential not in {op.kind for op in cpu.simplify(read(stablehlo(fn, t))).ops}


def test_identities_of_real_numbers_are_not_applied_across_branch_cuts():
    def fn(z):
        powers = jnp.log(z ** (z + 1)), jnp.exp(z) ** (z + 1), jnp.exp(z) ** jnp.exp(z / 9)
        return jnp.log(jnp.exp(z)), jnp.sqrt(z * z), jnp.sqrt(z**2.0), powers

    agrees(fn, np.array([-1 + 5j], np.complex64))


def test_complex_numbers_through_every_kind_of_op():
    def fn(z, m, i):
        moved = jnp.pad(z[::-1, 1:], 1, constant_values=2j).T, z[i], jnp.where(z.real > 0, z, 1j)
        reduced = z.sum(0), z.prod(1), z.max(0), jnp.cumsum(z, 0), jnp.cumprod(z, 1), z @ m
        written = z.at[i].add(z[:4]), z.at[i].mul(z[:4]), z.at[i[:2]].set(z[:2])
        chosen = lax.cond(i[0] > 0, jnp.conj, lambda z: z**3, z)
        converted = z.astype(np.complex128), i.astype(z.dtype), z.astype(bool)
        others = jnp.sort(z, 0), jnp.arcsin(z), lax.atan2(z, z + 1), lax.logistic(z)
        return moved, reduced, written, chosen, converted, others, z * np.array([1j, 2, 3 - 1j])

    means_the_same(fn, waves(5, 3), waves(3, 2, seed=1), np.array([1, 4, 1, 9], np.int32))


TWO_ARRAYS = """
func.func @main(%a: tensor<4x2xf32>, %b: tensor<4x2xi32>, %i: tensor<2x3x1xi32>,
    %x: tensor<2x3x2xf32>, %y: tensor<2x3x2xi32>) -> (tensor<4x2xf32>, tensor<4x2xi32>) {
  %r:2 = "stablehlo.scatter"(%a, %b, %i, %x, %y) ({
  ^bb0(%p: tensor<f32>, %q: tensor<i32>, %u: tensor<f32>, %v: tensor<i32>):
    %less = stablehlo.compare LT, %u, %p : (tensor<f32>, tensor<f32>) -> tensor<i1>
    %least = stablehlo.minimum %u, %p : tensor<f32>
    %whose = stablehlo.select %less, %v, %q : tensor<i1>, tensor<i32>
    %sum = stablehlo.add %v, %q : tensor<i32>
    stablehlo.return %least, SECOND : tensor<f32>, tensor<i32>
  }) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [2],
      inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 2>}
  : (tensor<4x2xf32>, tensor<4x2xi32>, tensor<2x3x1xi32>, tensor<2x3x2xf32>, tensor<2x3x2xi32>)
  -> (tensor<4x2xf32>, tensor<4x2xi32>)
  return %r#0, %r#1 : tensor<4x2xf32>, tensor<4x2xi32>
}"""


@pytest.mark.parametrize("second", ["%whose", "%sum"])
def test_a_scatter_into_two_arrays(second):
    text, indices = TWO_ARRAYS.replace("SECOND", second), np.array([0, 3, 0, 7, -1, 0], np.int32)
    args = [noise(4, 2), noise(4, 2, dtype=np.int32), indices.reshape(2, 3, 1)]
    args += [noise(2, 3, 2, seed=1), noise(2, 3, 2, seed=1, dtype=np.int32)]
    assert_close(list(sw.compile(text, fallback=False)(*args)), interpret(read(text), *args))


def test_on_a_gpu_one_update_sets_both_parts_of_a_number():
    def fn(z, i, new):
        return z.at[i].set(new)

    args = waves(7, 2), np.arange(40) % 9, waves(40, 2, seed=1)
    racing = cpu.searching(read(stablehlo(fn, *args)), gpu.TARGET).stager.function
    assert [commutative_kind(op.regions[0]) for op in racing.ops if op.kind is ops.scatter] == [
        ops.maximum
    ]
    assert_close(sw.jit(fn, fallback=False, target="emulator")(*args), jax.jit(fn)(*args))


def convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups, inputs, outputs = rng.integers(1, 3), *rng.integers(1, 4, 3).tolist()
    by_batch = bool(rng.integers(2))
    window = rng.integers(1, 4, rank) if seed % 3 else np.full(rank, 90 if rank == 1 else 10)
    shapes = [
        (2 * groups if by_batch else 2, inputs if by_batch else inputs * groups, *(2 * window + 3)),
        (outputs * groups, inputs, *window),
    ]
    orders = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    fn = functools.partial(
        lax.conv_general_dilated,
        window_strides=rng.integers(1, 4, rank).tolist(),
        padding=rng.integers(-1, 3, (rank, 2)).tolist(),
        lhs_dilation=rng.integers(1, 3, rank).tolist(),
        rhs_dilation=rng.integers(1, 3, rank).tolist(),
        dimension_numbers=lax.ConvDimensionNumbers(*orders),
        **{"batch_group_count" if by_batch else "feature_group_count": groups},
    )
    make = waves if seed == 1 else noise
    return fn, *(make(*s).transpose(np.argsort(o)) for s, o in zip(shapes, orders, strict=False))


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_and_their_gradients(seed):
    convolve, x, taps = convolution(seed)

    def fn(x, taps):
        y, pull = jax.vjp(convolve, x, taps)
        return y, pull(y)

    means_the_same(fn, x, taps)


def pooled_gradient(x, window, steps, padding):
    def pooled(x):
        return (lax.reduce_window(x, -np.inf, lax.max, window, steps, padding) ** 2).sum()

    return jax.grad(pooled)(x)


@pytest.mark.parametrize(
    "window", [((2, 2), (2, 2), "VALID"), ((3, 2), (2, 1), "SAME"), ((1, 2), (3, 3), "SAME")]
)
def test_the_gradient_of_pooling_picks_the_first_of_equals(window):
    means_the_same(lambda x: pooled_gradient(x, *window), np.round(2 * noise(7, 8)) + 3)


def awkward_matrices(n, dtype):
    """Random ones; one that needs every swap; a singular one; zeros; one that is indefinite."""
    a = (waves if np.dtype(dtype).kind == "c" else noise)(6, n, n, dtype=dtype)
    a[1], a[2, :, n // 2], a[3], a[4] = np.roll(np.eye(n), 1, 0), 0, 0, -np.eye(n)
    return a


@pytest.mark.parametrize(
    ("n", "dtype"), [(1, np.float32), (3, np.float32), (2, np.complex64), (9, np.float64)]
)
def test_factorizations_pivot_and_fail_as_lapack_does(n, dtype):
    def fn(a):
        gram = a @ a.conj().mT + jnp.where(jnp.arange(6) < 3, 1, -1)[:, None, None] * np.eye(n)
        factors = [jax.scipy.linalg.cholesky(gram.astype(dtype), lower=x) for x in (True, False)]
        oblong = [lax.linalg.lu(x) for x in (a[:, : n // 2 + 1], a[..., : n // 2 + 1])]
        return lax.linalg.lu(a), oblong, factors, jnp.linalg.slogdet(a), jnp.linalg.inv(a[:2])

    means_the_same(fn, awkward_matrices(n, dtype), tolerance=1e-4)


def test_a_large_batch_of_larger_matrices_needs_no_loop():
    a, b = noise(1024, 9, 9) + 9 * np.eye(9, dtype=np.float32)[::-1], noise(1024, 9, 2)
    function = cpu.simplify(read(stablehlo(jnp.linalg.solve, a, b)))
    assert not any(op.kind in (ops.for_, ops.while_) for op in function.ops)
    assert_close(*interpret(function, a, b), np.linalg.solve(a, b))


@pytest.mark.parametrize("n", [3, 9])
def test_a_nan_fails_cholesky_as_in_the_reference_lapack(n):
    a = np.diag([*(n - 1) * [1], np.nan])
    (factor,) = legalized(read(stablehlo(jnp.linalg.cholesky, a)), a)
    assert np.isnan(factor[np.tril_indices(n)]).all()


def test_triangular_solves_of_every_form():
    def fn(a, b):
        names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
        forms = (
            dict(zip(names, x, strict=True)) for x in itertools.product([False, True], repeat=5)
        )
        return [lax.linalg.triangular_solve(a, b if f["left_side"] else b.mT, **f) for f in forms]

    means_the_same(fn, waves(2, 3, 3) + 2 * np.eye(3, dtype=np.float32), waves(2, 3, 2, seed=1))


@pytest.mark.parametrize(("n", "make"), [(1, noise), (2, noise), (3, waves), (20, noise)])
def test_tridiagonal_solves_pivot_and_fail_as_lapack_does(n, make):
    below, diagonal, above = (make(4, n, seed=seed) for seed in range(3))
    diagonal[1, 0] = diagonal[2, 0] = below[2, 1 % n] = 0
    below[:, 0] = above[:, -1] = np.nan  # they lie outside the matrix
    args = below, diagonal, above, make(4, n, 2, seed=3)
    means_the_same(lax.linalg.tridiagonal_solve, *args, tolerance=1e-3)


@pytest.mark.parametrize("count", range(2, 14))
def test_the_network_sorts_all_zeros_and_ones(count):
    rows = np.indices((2,) * count).reshape(count, -1)
    for i, j in exchanges(count):
        rows[[i, j]] = np.sort(rows[[i, j]], 0)
    assert (np.diff(rows, axis=0) >= 0).all()


@pytest.mark.parametrize(("length", "batch"), [(1, 2), (7, 5), (40, 3), (29, 33)])
def test_sorts_are_stable_and_order_nan_and_zeros_as_jax_does(length, batch):
    def fn(x, n):
        by_two = lax.sort((n % 3 == 0, x, n), 0, num_keys=2)
        down = jnp.argsort(x, 0, descending=True)
        tops = [lax.top_k(y.T, k) for y in (x, n) for k in {1, min(3, length), length}]
        return jnp.sort(x, 0), jnp.sort(n, 0), jnp.argsort(x.T), down, by_two, tops

    values = np.array([0.0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan, -np.nan], np.float32)
    args = (
        np.random.default_rng(0).choice(values, (length, batch)),
        noise(length, batch, dtype=np.int8),
    )
    function, want = read(stablehlo(fn, *args)), jax.tree.leaves(jax.jit(fn)(*args))
    for run in [legalized] if batch > 5 else [interpret, legalized]:  # the meaning is slow
        got = run(function, *args)
        assert [x.tobytes() for x in got] == [np.asarray(x).tobytes() for x in want]


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.uint64])
def test_sort_keys_may_have_any_bits(dtype):
    info = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(info.min, info.max, (2, 40), dtype, endpoint=True)
    x[:, :4] = info.max, info.min, info.max, info.min
    means_the_same(lambda x: (jnp.argsort(x), jnp.sort(x), lax.top_k(x, 3), lax.top_k(x, 40)), x)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("kind", [ops.lgamma, ops.digamma])
def test_gamma_functions_are_accurate_at_their_roots_too(kind, dtype):
    near = np.add.outer([1, 2, 1.4616321449683622], 10.0 ** np.arange(-7, 0)).ravel()
    positive = [near, np.arange(1, 40) / 4, 10 ** np.linspace(-30, 30, 99), 5 + 5 * noise(300)]
    negative = np.array([*(10 * noise(200) - 10), -1e-20, 0, -1, -2, np.inf, np.nan])
    for x, slack in (np.concatenate(positive).astype(dtype), 0), (negative.astype(dtype), 40):
        b, eps = Builder([TileType(x.shape, dtype)]), np.finfo(dtype).eps
        (got,) = legalized(b.finish([b(kind, *b.block.arguments)]), x)
        exact = scipy.special.gammaln if kind is ops.lgamma else scipy.special.digamma
        # SciPy's own doubles are only so accurate, near 1 and near the poles.
        relative, absolute = max(eps, 2e-15 * (1 + slack)), max(slack * eps, 2e-16)
        np.testing.assert_allclose(got, exact(x.astype(np.float64)), relative, absolute)


def test_lgamma_of_either_infinity_folds_to_infinity():
    assert (ops.lgamma.meaning(np.float32([np.inf, -np.inf])) == np.inf).all()


def schrodinger(z):
    def step(_, z):
        return z + 0.1j * (jnp.roll(z, 1, 0) + jnp.roll(z, 1, 1) - 2 * z + abs(z) ** 2 * z)

    return lax.fori_loop(0, 3, step, z)


def median_filter(x):
    return jnp.median(jnp.stack([jnp.roll(x, k, 0) for k in range(5)], -1), -1)


PROGRAMS = {
    "complex": lambda: (schrodinger, waves(9, 21)),
    "convolution": lambda: (
        lambda x, k: (
            jax.scipy.signal.convolve2d(x, k, "same"),
            jnp.convolve(x.ravel(), x[:5].ravel()),
        ),
        noise(9, 21),
        noise(3, 3),
    ),
    "pooling": lambda: (lambda x: pooled_gradient(x, (3, 3), (2, 2), "SAME"), noise(9, 21)),
    "solve": lambda: (jnp.linalg.solve, noise(21, 3, 3) + np.eye(3)[::-1], noise(21, 3, 1)),
    "looped LU": lambda: (lambda a: lax.linalg.lu(a)[:2], noise(17, 13, 3)),
    "tridiagonal": lambda: (
        lambda x: lax.linalg.tridiagonal_solve(x, x + 3, -x, x[..., None]),
        noise(21, 9),
    ),
    "sort": lambda: (lambda x: (jnp.argsort(x, 0), median_filter(x)), noise(40, 21)),
    "gamma": lambda: (lambda x: (lax.lgamma(x), lax.digamma(x)), 5 + 4 * noise(21)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_runs_as_our_code_on_both_targets(name):
    fn, *args = PROGRAMS[name]()
    want = agrees(fn, *args, tolerance=1e-4)
    assert_close(sw.jit(fn, fallback=False, target="emulator")(*args), want, 1e-4)


@pytest.mark.parametrize("name", SCIENCE)
def test_no_op_of_the_benchmarks_programs_lacks_code(name):
    work = SCIENCE[name](10_000)
    assert not any(map(obstacle, read(stablehlo(work.fn, *work.args)).ops))


def test_what_is_too_large_stays_with_xla_and_says_why():
    with pytest.raises(sw.Error, match=r"test_legalize.py:\d+: .* larger than \d+ x \d+"):
        sw.jit(lambda a: jnp.linalg.cholesky(a), fallback=False)(np.eye(100))
