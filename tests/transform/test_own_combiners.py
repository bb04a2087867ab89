"""Reductions and windows under a user's own function, and products with a narrow result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import agrees, noise

import stridewise as sw

STEPS = {
    "largest size": lambda a, b: jnp.maximum(a, abs(b)),
    "squares": lambda a, b: a + b * b,
    "mean": lambda a, b: (a + b) / 2,
}


@pytest.mark.parametrize("step", STEPS)
def test_a_few_elements_are_folded_from_the_initial_value(step):
    padding = "VALID" if step == "mean" else "SAME"  # XLA may reorder a padded window.

    def fn(x):
        pooled = lax.reduce_window(x, 0.0, STEPS[step], (1, 5, 2), (1, 2, 1), padding)
        flat = lax.reduce_window(x[:2, :, 0], 0.0, STEPS[step], (2, 7), (1, 1), "SAME")
        return pooled, flat, lax.reduce(x, 0.5, STEPS[step], (2, 1))

    agrees(fn, noise(20, 7, 4))


@pytest.mark.parametrize(("size", "gaps"), [(3, 1), (3, 2), (10, 1), (18, 2)])
@pytest.mark.parametrize(
    ("combiner", "dtype"), [(jnp.logaddexp, np.float32), (lax.mul, np.complex64)]
)
def test_a_window_counts_its_initial_value_once(size, gaps, combiner, dtype):
    def fn(x):
        window = (size, size), (2, 1), [(2, 3), (size, 1)], (gaps, 1)
        return lax.reduce_window(x, dtype(2), combiner, *window)

    agrees(fn, (1 + noise(20, 12) / 100).astype(dtype))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_running_total_of_halves_is_rounded_once(dtype):
    totals = sw.jit(jnp.cumsum, fallback=False)(jnp.ones(3000, dtype))
    np.testing.assert_array_equal(totals, np.arange(1, 3001, dtype=np.float32).astype(dtype))


@pytest.mark.parametrize(
    ("row", "column", "result"),
    [
        (np.float32([0.5] * 8), np.float32([1] * 8), np.int32),
        (np.complex64([1j] * 8), np.complex64([1j] * 8), np.float32),
        (np.float64([1e9 + 1, -1e9]), np.float64([1, 1]), np.float32),
        (np.float64([1e40, 1]), np.float64([1e-40, 1]), np.float32),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex", "ignore:Input type is incompatible")
def test_a_product_is_converted_only_once_it_is_summed(row, column, result):
    with jax.enable_x64():
        operands = np.stack([row] * 2), np.stack([column] * 2, 1)
        agrees(lambda a, b: jnp.matmul(a, b, preferred_element_type=result), *operands)


def test_a_gather_from_a_short_axis_may_drop_another():
    numbers = lax.GatherDimensionNumbers((), (0, 1), (1,))
    fn = jax.vmap(lambda x, i: lax.gather(x, i, numbers, (1, 1), mode="clip"))
    agrees(fn, noise(5, 1, 3), np.arange(20, dtype=np.int32).reshape(5, 4, 1) % 3)
