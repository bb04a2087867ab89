"""On NaN, infinities and signed zeros, we give what XLA's simplifier leads it to give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import exp, log, sqrt
from support import agrees, by_xla, noise, read, stablehlo

import stridewise as sw
from stridewise.pipeline import cpu

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.0, 0.5, 200.0, -200.0], "f")
X, Y = np.meshgrid(SPECIAL, SPECIAL)


def on(y):
    return (y.real > 0).astype(y.dtype)


def looped(trips, step, x, mask):
    return lax.fori_loop(0, trips, lambda _, x: step(x, mask), x)


def branched(flag, x, mask):
    return lax.cond(flag, lambda: x * mask, lambda: x)


def gradient(terms):
    return jax.grad(lambda x, y: terms(x, y).sum())


THIRDS = np.arange(100).reshape(10, 10) % 3 == 0
WAVES = np.fft.fftfreq(10).astype("f")
# These are large enough that newer releases of JAX pass them as arguments.
NOWHERE = np.zeros((100, 100), bool)
STRIPES = np.broadcast_to(np.arange(100) % 3 == 0, (100, 100))

# These are tried on every kind of dtype.
MASKS = {
    "plain": lambda x, y: x * on(y),
    "transposed and back": lambda x, y: x * on(y).T.T,
    "flattened and back": lambda x, y: x * on(y).ravel().reshape(x.shape),
    "flattened before a sum": lambda x, y: (x.ravel() + 1) * on(y).ravel(),
    "reshaped twice": lambda x, y: x.reshape(2, 50) * on(y.reshape(5, 20)).reshape(2, 50),
    "in a batch of one": lambda x, y: x[None] * on(y),
    "broadcast": lambda x, y: x * on(y[:, :1]),
    "both broadcast": lambda x, y: x[:, :1] * jnp.ones_like(x) * on(y[:, :1]),
    "only the values broadcast": lambda x, y: x[0] * on(y),
    "a scalar": lambda x, y: x * on(y[0, 0]),
    "times one": lambda x, y: x * (on(y.real) * 1),
    "negated": lambda x, y: x * -on(y),
    "vdot": lambda x, y: jnp.vdot(jnp.where(y.real > 0, 1, x), on(y)),
    "dot down the columns": lambda x, y: jnp.einsum("ij,ij->j", x, on(y)),
    "dot with a transpose": lambda x, y: jnp.einsum("ij,ji->i", x, on(y.T)),
    "dot with no sum": lambda x, y: jnp.einsum("ij,ij->ji", x, on(y)),
    "row times column": lambda x, y: on(y[2:5, 0])[None] @ x[0, :3, None],
    "one by one": lambda x, y: on(y[0, 0])[None, None] @ x[0, :1],
    "row times vector": lambda x, y: x[:1, :3] @ on(y[2:5, 0]),
    "rows scaled by a dot": lambda x, y: jnp.einsum("j,ij->ij", x[0], on(y)),
    "rows masked by a dot": lambda x, y: jnp.einsum("ij,i->ji", x, on(y[:, 0])),
    "a column as a row": lambda x, y: x[:1] * on(y[:, 0]),
    "made in a loop": lambda x, y: looped(5, lambda x, y: x * on(y), x, y),
    "made before a loop": lambda x, y: looped(5, lax.mul, x, on(y)),
    "turned in a loop": lambda x, y: looped(5, lambda x, m: (x.T * m.T).T, x, on(y)),
    "made and turned in a loop": lambda x, y: looped(5, lambda x, y: (x.T * on(y).T).T, x, y),
    "turned back in a loop": lambda x, y: looped(5, lambda x, m: x * m.T.T, x, on(y)),
    "made and turned back": lambda x, y: looped(5, lambda x, y: x * on(y).T.T, x, y),
    "lifted in a loop": lambda x, y: looped(5, lambda x, m: (x * m[None])[0], x, on(y)),
    "made before one trip": lambda x, y: looped(1, lax.mul, x, on(y)),
    "hoisted from a loop": lambda x, y: looped(5, lambda u, m: u + x * m, jnp.ones_like(x), on(y)),
    "carried": lambda x, y: x * lax.fori_loop(0, 5, lambda _, c: (c[0], c[1] * 2), (on(y), x))[0],
    "made before a branch": lambda x, y: branched(y[5, 5].real > 0, x, on(y)),
    "made before a known branch": lambda x, y: branched(True, x, on(y)),
    "over a scalar": lambda x, y: on(y) / x[0, 3],
    "zeros in a loop": lambda x, y: 1 / looped(5, lax.add, x.real, jnp.zeros_like(x.real)),
}

EXPRESSIONS = {
    "constant mask": lambda x, y: x * ~jnp.asarray(THIRDS),
    "constant mask in a loop": lambda x, y: looped(5, jnp.multiply, x, jnp.asarray(THIRDS)),
    "constant mask in a call": lambda x, y: jax.jit(lambda x, mask: x * mask)(x, THIRDS),
    "large constant mask": lambda x, y: jnp.tile(x, (700, 1)) * np.tile(THIRDS, (700, 1)),
    "middling constant mask": lambda x, y: jnp.tile(x, (70, 1)) * np.tile(THIRDS, (70, 1)),
    "mask of wave numbers": lambda x, y: x * (jnp.asarray(WAVES)[:, None] + WAVES > 0),
    "constant mask, gathered": lambda x, y: x * jnp.asarray(THIRDS)[np.arange(10)[::-1]],
    "constant mask, updated": lambda x, y: x * lax.dynamic_update_slice(THIRDS, THIRDS[:2], (1, 0)),
    "uniform mask": lambda x, y: jnp.tile(x, (10, 10)) * NOWHERE,
    "mask of one repeated row": lambda x, y: jnp.tile(x, (10, 10)) * STRIPES,
    "mask over a uniform array": lambda x, y: on(jnp.tile(y, (10, 10))) / NOWHERE.astype("f"),
    "mask, summed over one element": lambda x, y: x * on(y)[..., None].sum(-1),
    "mask, padded by nothing": lambda x, y: x * jnp.pad(on(y), 0),
    "mask, scanned once": lambda x, y: lax.map(lambda z: z[0] * z[1], (x[:1], on(y[:1]))),
    "gradient of a masked sum": gradient(lambda x, y: exp(x) * on(y)),
    "gradient of a sum that keeps its axis": gradient(
        lambda x, y: (exp(x) * on(y)).sum(1, keepdims=True)
    ),
    "gradient of vdot": gradient(lambda x, y: jnp.vdot(exp(x), on(y))),
    "gradient of a dot": gradient(lambda x, y: jnp.einsum("ij,ij->i", exp(x), on(y))),
    "gradient of log of exp": gradient(lambda x, y: log(exp(x))),
    "log of exp, flattened": lambda x, y: log(exp(x).ravel()),
    "exp times exp, transposed": lambda x, y: exp(x).T * exp(y).T,
    "exp over a broadcast exp": lambda x, y: exp(x) / exp(y[:, :1]),
    "mask": lambda x, y: log(x) * (y > 0),
    "mask first": lambda x, y: (y > 0) * x,
    "mask, transposed": lambda x, y: x * on(y).T,
    "a column times a transposed mask": lambda x, y: x[:, :1] * on(y).T,
    "a transposed mask over a row": lambda x, y: on(y).T / (0 * x[0]),
    "both transposed": lambda x, y: x.T * on(y).T,
    "mask, flattened": lambda x, y: x.ravel() * on(y).ravel(),
    "mask, broadcast": lambda x, y: x * (y[:, :1] > 0),
    "mask, broadcast first": lambda x, y: x * jnp.broadcast_to(y[:, 0] > 0, x.shape),
    "mask, sliced": lambda x, y: x[1:] * on(y)[1:],
    "mask, by way of integers": lambda x, y: x * (y > 0).astype(int),
    "mask, behind a barrier": lambda x, y: x * lax.optimization_barrier(on(y)),
    "mask in a dot": lambda x, y: jnp.einsum("ij,ij->i", x, on(y)),
    "a column's mask in a dot": lambda x, y: jnp.einsum("i,i->i", x.sum(1), on(y[:, 0])),
    "a mask's column in a dot": lambda x, y: jnp.einsum("i,i->i", x.sum(1), (y > 0)[:, 0]),
    "a column in a dot": lambda x, y: jnp.einsum("i,i->i", x[:, 0], y.sum(1) > 0),
    "a column's mask in a row's dot": lambda x, y: jnp.einsum("i,i->i", x[0] + 1, y[:, 0] > 0),
    "mask in a dot of two orders": lambda x, y: jnp.einsum("ij,ji->i", x, on(y)),
    "mask of a broadcast": lambda x, y: x * (jnp.broadcast_to(y[:, :1], x.shape) > 0),
    "mask in a matrix product": lambda x, y: x[0] @ on(y),
    "identity matrix": lambda x, y: x * jnp.eye(len(x)),
    "mask over a scalar": lambda x, y: on(y) / x[0, 3],
    "mask over a column": lambda x, y: on(y) / y[:, :1],
    "times zero": lambda x, y: x * 0,
    "minus itself": lambda x, y: x - x,
    "plus zero": lambda x, y: 1 / (x + 0),
    "from zero": lambda x, y: 1 / (0 - x),
    "sign of an absolute value": lambda x, y: abs(x) >= 0,
    "sign of a square": lambda x, y: jnp.minimum(x * x, exp(y)) >= 0,
    "log of exp": lambda x, y: log(exp(x)),
    "log of rsqrt": lambda x, y: log(lax.rsqrt(x)),
    "log of a power": lambda x, y: log(x**y),
    "exp over exp": lambda x, y: exp(x) / exp(y),
    "exp times exp": lambda x, y: exp(x) * exp(y),
    "power of exp": lambda x, y: exp(x) ** y,
    "root of a square": lambda x, y: sqrt(jnp.square(x + 1e30)),
}


def results_like_xlas(expressions, dtype, tolerance):
    def everything(pairs):
        return {name: expressions[name](*pair) for name, pair in pairs.items()}

    pairs = dict.fromkeys(expressions, (X.astype(dtype), Y.astype(dtype)))
    got, want = sw.jit(everything, fallback=False)(pairs), jax.jit(everything)(pairs)
    for name in expressions:
        ours, theirs = (np.asarray(x[name]).astype(complex) for x in (got, want))
        np.testing.assert_allclose(ours, theirs, tolerance, 1e-30, err_msg=name)
    return got


def test_each_expression_gives_what_xla_gives():
    got = results_like_xlas(EXPRESSIONS, np.float32, 1e-4)
    assert not np.asarray(got["mask"])[Y <= 0].any()


def test_the_sign_of_a_bfloat16_nan_is_what_xla_takes_it_for():
    signs = {
        "absolute value": lambda x, y: abs(x) >= 0,
        "maximum": lambda x, y: jnp.maximum(x, 0) >= 0,
        "choice": lambda x, y: jnp.where(y > 0, abs(x), jnp.minimum(abs(x), 2)) >= 0,
        "square": lambda x, y: x * x >= 0,
        "exponential": lambda x, y: exp(x) >= 0,
    }
    assert not results_like_xlas(signs, "bfloat16", 0)["square"].all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex64"])
def test_a_mask_hides_a_nan_just_where_xla_lets_it(dtype):
    got = results_like_xlas(MASKS, dtype, 3e-2)
    assert np.isnan(got["plain"][0, 0]) == (dtype == "bfloat16")
    assert np.isnan(got["made before a loop"][0, 0])


@pytest.mark.parametrize(
    ("subscripts", "extents", "drops"),
    [
        ("ij,ij->i", (2, 3), "always"),
        ("ij,ij->ij", (2, 1), "always"),
        ("i,ij->ij", (2, 3), "always"),
        ("i,j->ij", (1, 3), "always"),
        ("ij,ij->i", (1, 3), "unless hoisted"),
        ("ij,ij->j", (2, 3), "unless hoisted"),
        ("ij,ij->", (2, 3), "unless hoisted"),
        ("ij,ij->ij", (2, 3), "unless hoisted"),
        ("i,ij->ij", (1, 3), "unless hoisted"),
        ("ij,ji->i", (2, 3), "never"),
        ("j,ij->i", (2, 3), "never"),
        ("ijk,ij->ijk", (2, 3, 1), "never"),
    ],
)
def test_the_reshapes_that_xla_puts_before_a_dot_can_hide_a_mask(subscripts, extents, drops):
    def dot(x, mask):
        return jnp.einsum(subscripts, x, mask).sum()

    def fn(x, mask, same_mask):
        def step(_, total):
            return dot(jnp.where(total > 9, -x, x), same_mask)

        return dot(x, mask), lax.fori_loop(0, 3, step, 1.0)

    names = subscripts.split("->")[0].split(",")
    left, right = ([extents["ijk".index(name)] for name in axes] for axes in names)
    arguments = np.full(left, np.nan, np.float32), np.zeros(right, bool), np.zeros(right, bool)
    for jitted in jax.jit(fn), sw.jit(fn, fallback=False):
        assert np.isnan(jitted(*arguments)).tolist() == [drops == "never", drops != "always"]


def test_a_rewrite_keeps_the_order_of_a_broadcast_that_transposes():
    def fn(x):
        return log(lax.broadcast_in_dim(lax.rsqrt(x), (3, 1, 3), (2, 0)).reshape(9))

    agrees(fn, 1 + abs(noise(3, 3)))


def test_a_dot_with_a_mask_keeps_the_order_of_its_axes():
    dots = [
        ((2, 3, 4), (4, 2, 3), ((1,), (2,)), ((2, 0), (0, 1))),
        ((3, 2), (2, 4, 3, 5), ((), ()), ((1, 0), (0, 2))),
        ((2, 4, 3), (3, 1), ((), ()), ((2,), (0,))),
        ((1, 3, 4, 1), (4, 1, 3), ((2,), (0,)), ((1,), (2,))),
        ((), (3, 4), ((), ()), ((), ())),
        ((0, 3), (0, 3), ((0,), (0,)), ((1,), (1,))),
    ]

    def fn(pairs):
        return [
            lax.dot_general(*operands, dot[2:])
            for dot, (x, y) in zip(dots, pairs, strict=True)
            for operands in ((x, on(y)), (on(x), y))
        ]

    agrees(fn, [(noise(*dot[0]), noise(*dot[1], seed=1)) for dot in dots])


def test_a_transpose_may_cancel_one_that_is_part_of_reading_an_op():
    def fn(a, image, taps):
        solved = lax.linalg.triangular_solve(a, a.T, left_side=False)
        filtered = lax.conv_general_dilated(
            image, taps, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        )
        return solved.T / 3, filtered.swapaxes(1, 2) / 3

    agrees(fn, noise(4, 4) + 5 * np.eye(4, dtype="f"), noise(2, 9, 3), noise(3, 3, 2))


def test_a_mask_is_seen_through_a_sharding_constraint_on_one_device():
    here = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("x",)), jax.P())

    def fn(x):
        return smooth(log(x) * lax.with_sharding_constraint(on(x), here))

    assert np.isfinite(agrees(fn, 2 * np.eye(300, dtype="f") - 1, fallback=True)).all()


def test_exponentials_of_bfloat16_are_not_merged():
    x, y = jnp.full(5000, 64, jnp.bfloat16), jnp.full(5000, 0.25, jnp.bfloat16)
    got = sw.jit(lambda x, y: exp(x) * exp(y), fallback=False)(x, y)
    assert float(got[0]) == pytest.approx(np.exp(64.25), 0.02)


def smooth(x):
    return 0.5 * x + 0.25 * (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 1))


@pytest.mark.parametrize("product_is", ["ours", "XLA's"])
def test_a_mask_is_seen_across_an_op_of_xlas(product_is):
    def fn(x):
        mask = (x > 0).astype(x.dtype)
        waves = by_xla(jnp.tanh(smooth(x * mask)))
        if product_is == "ours":
            return smooth(log(x) * smooth(waves) * mask)
        return (log(x[0, 1]) + waves[0, 0]) * mask  # too little for a call of its own

    got = agrees(fn, 2 * np.eye(300, dtype="f") - 1, fallback=True)
    assert np.isfinite(got[5, 100])


@pytest.mark.parametrize("hidden", ["integer", "float", "complex", "counter"])
def test_only_a_constant_that_xla_sees_is_replaced_by_its_reciprocal(hidden):
    def fn(x):
        if hidden == "counter":
            return lax.fori_loop(41, 43, lambda i, y: jnp.where(i == 41, x / i, y), x)
        divisor = {"integer": 41, "float": 41.0, "complex": 41 + 0j}[hidden]
        return x / lax.optimization_barrier(divisor).real.astype(x.dtype)

    x = np.full(5000, 41, "f")
    assert sw.jit(fn, fallback=False)(x)[0] == 1 > sw.jit(lambda x: x / 41, fallback=False)(x)[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, hide: x / hide(jnp.full_like(x, 3)),
        lambda x, hide: hide(x * x) - hide(x[::-1] * x),
    ],
    ids=["reciprocal", "fused multiply-add"],
)
def test_no_rewrite_crosses_a_barrier(fn):
    x = np.random.default_rng(0).random(1000, np.float32)
    exact = fn(x, np.asarray)
    np.testing.assert_array_equal(sw.jit(lambda x: fn(x, lax.optimization_barrier))(x), exact)
    assert (sw.jit(lambda x: fn(x, lambda y: y))(x) != exact).any()


def test_no_pass_recurses_on_a_long_chain_of_lookups():
    def chase(table):
        k = table[0]
        for _ in range(400):
            k = lax.dynamic_index_in_dim(table, k, keepdims=False, allow_negative_indices=False)
        return table[k + jnp.arange(3)]

    text = stablehlo(chase, np.arange(16, dtype=np.int32))
    assert "stablehlo.gather" not in sw.optimize(text)
    assert len(cpu.simplify(read(text)).ops) > 400
