"""Dots and dense convolutions are contractions: stages that are made in register tiles."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, TINY, loop_of, plan_for, run, shaped, with_layout
from support import agrees, assert_close, noise, prepared

from stridewise.ir import ops
from stridewise.pipeline import cpu
from stridewise.runtime.machine import Processor, compile_assembly
from stridewise.schedule.data import GroupSchedule
from stridewise.schedule.fusion import Judge
from stridewise.schedule.plan import Group
from stridewise.schedule.products import register_tile
from stridewise.schedule.search import Search
from stridewise.stages.layout import Layout
from stridewise.stages.terms import Array
from stridewise.target import Target

MACHINES = [dataclasses.replace(TINY, vector_bytes=n) for n in (16, 32, 64)]


def contractions(plan):
    return [stage for group in plan.groups() for stage in group.contractions]


def tiled(fn, *args, target=TINY, tolerance=2e-5):
    """The contractions of a function, once its code has agreed with XLA between guard pages."""
    assert_close(run(fn, args, target), jax.tree.leaves(jax.jit(fn)(*args)), tolerance)
    return contractions(cpu.plan(prepared(fn, *args), target))


def largest_stored(plan):
    return max(array.size for group in plan.groups() for array in group.writes)


@pytest.mark.parametrize(
    ("formula", "sizes", "machine"),
    [
        ("ik,kj->ij", {"i": 37, "k": 19, "j": 70}, 2),
        ("ik,kj->ij", {"i": 50, "k": 300, "j": 11}, 2),
        ("ki,jk->ji", {"i": 21, "k": 9, "j": 13}, 1),
        ("ik,jk->ij", {"i": 5, "k": 33, "j": 40}, 0),
        ("ki,kj->ij", {"i": 7, "k": 1301, "j": 18}, 1),
        ("bik,bkj->bij", {"b": 3, "i": 9, "k": 10, "j": 17}, 1),
        ("aibk,kjb->jabi", {"a": 2, "b": 3, "i": 7, "k": 12, "j": 6}, 0),
        ("ikl,lkj->ij", {"i": 12, "k": 5, "l": 7, "j": 9}, 2),
        ("kli,klj->ij", {"i": 6, "k": 2, "l": 2100, "j": 5}, 1),
    ],
)
def test_an_einsum_in_any_order_of_axes(formula, sizes, machine):
    operands = formula.split("->")[0].split(",")
    args = [noise(*map(sizes.get, axes), seed=k) for k, axes in enumerate(operands)]
    assert len(tiled(functools.partial(jnp.einsum, formula), *args, target=MACHINES[machine])) == 1


@pytest.mark.parametrize(
    ("dtype", "result", "count", "tolerance"),
    [
        ("float64", None, 1, 1e-13),
        ("complex64", None, 4, 2e-5),
        ("float16", "float32", 1, 2e-5),
        ("bfloat16", "float32", 1, 2e-5),
        ("bfloat16", None, 1, 2**-8),
        ("int32", None, 0, 0),
    ],
)
def test_each_type_is_summed_as_widely_as_it_asks(dtype, result, count, tolerance):
    def fn(a, b):
        return jnp.matmul(a, b, precision="highest", preferred_element_type=result)

    with jax.enable_x64(dtype == "float64"):
        a, b = (noise(*shape, dtype=jnp.dtype(dtype)) for shape in ((13, 200), (200, 21)))
        a = a + 1j * a[::-1] if dtype == "complex64" else a
        agrees(fn, a, b, tolerance=tolerance)
        assert len(contractions(plan_for(fn, a, b))) == count


def test_all_spellings_of_a_product_are_one_stage():
    def convolved(x, w):
        return lax.conv_general_dilated(x[None], w[None], (1,), "VALID", None, None, layout)[0]

    layout = "NWC", "WIO", "NWC"
    spellings = (
        jnp.matmul,
        lambda x, w: (x[:, :, None] * w).sum(1),
        jax.vmap(lambda v, w: w.T @ v, (0, None)),
        lambda x, w: lax.map(lambda v: v @ w, x),
        convolved,
    )
    for fn in spellings:
        (group,) = plan_for(fn, shaped(6000, 24), shaped(24, 48)).groups()
        assert [(x.shape, x.body.length) for x in group.contractions] == [((6000, 48), 24)]


def test_a_panel_is_as_long_as_its_block_even_if_no_block_changes_its_vectors():
    def fn(x, w):
        return (x[..., None] * w).sum((1, 2))

    class AllBlocksAtOnce(Search):
        def refine(self, group):
            group.schedule = GroupSchedule(group.schedule.stages, jam=3)

    x, w = noise(30, 100, 9), noise(9, 12, seed=1)
    assert_close(run(fn, (x, w), SERVER, AllBlocksAtOnce), [fn(x, w)])
    (stage,) = contractions(plan_for(fn, x, w))
    assert not stage.body.count.is_constant


def test_a_table_of_all_pairs_that_feeds_a_reduction_is_never_stored():
    def nearest(x, centres):
        return jnp.min((centres**2).sum(1) - 2 * jnp.tanh(x) @ centres.T, axis=1)

    assert largest_stored(plan_for(nearest, shaped(50_000, 32), shaped(64, 32))) == 50_000
    assert tiled(nearest, noise(101, 35), noise(19, 35, seed=1))


@pytest.mark.parametrize(("unroll", "count"), [(4, 1), (19, 0)])
def test_a_layout_that_unrolls_fields_writes_out_a_matrix_that_mixes_them(unroll, count):
    def moments(matrix, cells):
        return jnp.tensordot(matrix, cells, 1)

    plan = plan_for(
        moments, shaped(6, 19), shaped(19, 50, 64), schedule=with_layout(Layout(unroll))
    )
    assert len(contractions(plan)) == count


def test_a_sum_over_several_short_axes_of_fields_is_written_out():
    curl = functools.partial(jnp.einsum, "jki,jkxy->ixy")
    assert not contractions(plan_for(curl, shaped(3, 3, 3), shaped(3, 3, 500, 640)))


def test_a_few_tiles_prefetch_the_next_panel_of_a_large_operand():
    def prefetches(*shapes):
        nests = cpu.nests(prepared(jnp.matmul, *(shaped(*x) for x in shapes)), SERVER)
        return sum(op.kind is ops.prefetch for op in nests.function.walk())

    assert prefetches((64, 16, 192), (64, 192, 512)) == 1
    assert prefetches((16, 192), (192, 512)) == 0
    assert tiled(jnp.matmul, noise(3, 9, 20), noise(3, 20, 150, seed=1), target=MACHINES[1])


@pytest.mark.parametrize("machine", MACHINES)
def test_register_tiles_may_reach_into_the_next_tile_and_its_halo(machine):
    def fn(a, b):
        wide = jnp.pad(c := a @ b, 1)
        return c, wide[2:, 1:-1] - wide[:-2, 1:-1] + wide[1:-1, 2:] * wide[1:-1, :-2]

    class Ragged(Search):
        def judge(self, needs, around):
            return Judge()

        def refine(self, group):
            group.schedule = GroupSchedule(group.schedule.stages, tile=(13, 33), grain=1, band=5)

    args = noise(40, 12), noise(12, 67, seed=1)
    assert_close(run(fn, args, machine, Ragged), [*fn(*args)])
    (group,) = plan_for(fn, *args, target=machine, schedule=Ragged).groups()
    assert group.contractions and all(group.halos)


def test_layers_along_a_batch_meet_in_the_cache():
    def network(x, *layers):
        return functools.reduce(lambda h, w: jnp.tanh(h @ w), layers, x)

    plan = plan_for(network, shaped(50_000, 64), shaped(64, 96), shaped(96, 96), shaped(96, 16))
    (group,) = plan.groups()
    assert len(group.contractions) == 3 and largest_stored(plan) == 50_000 * 16
    assert group.ring_bytes < SERVER.cache // 2
    assert len(tiled(network, noise(131, 9), noise(9, 20), noise(20, 7))) == 2


def test_weights_are_turned_once_before_their_loop():
    def fn(x, w):
        return lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x @ w.T) - x.mean(0), x)

    plan = plan_for(fn, shaped(24, 96), shaped(96, 96))
    (stage,) = contractions(loop_of(plan).time_blocks[-1].body)
    packed = stage.body.factors[1]
    assert isinstance(packed.detail, Array) and packed.exprs[-1] is stage.position[-1]
    assert any(packed.detail in step.writes for step in plan.steps if isinstance(step, Group))
    assert tiled(fn, noise(7, 36), noise(36, 36) / 12)


@pytest.mark.parametrize(
    ("layout", "shapes", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), [(2, 9, 8, 6), (3, 3, 6, 10)], {}),
        (("NCHW", "OIHW", "NCHW"), [(2, 7, 11, 19), (9, 7, 3, 2)], {"window_strides": (2, 1)}),
        (("NCH", "OIH", "NHC"), [(3, 12, 20), (14, 6, 3)], {"feature_group_count": 2}),
        (("HNC", "IOH", "CNH"), [(9, 2, 8), (8, 6, 3)], {"lhs_dilation": [2], "rhs_dilation": [3]}),
    ],
)
def test_a_convolution_and_both_its_gradients(layout, shapes, options):
    space = len(layout[0]) - 2
    options = {"window_strides": (1,) * space, "padding": [(1, 2)] * space} | options
    conv = functools.partial(lax.conv_general_dilated, dimension_numbers=layout, **options)

    def fn(x, taps):
        y, pull_back = jax.vjp(conv, x, taps)
        return y, *pull_back(y)

    assert len(tiled(fn, noise(*shapes[0]), noise(*shapes[1], seed=1))) >= 3


@pytest.mark.parametrize(
    ("taps", "gap", "padding"), [(3, 2, (1, 2)), (2, 3, (4, 0)), (5, 3, (-2, 3)), (4, 2, (2, -1))]
)
def test_a_transposed_convolution_multiplies_no_zeros(taps, gap, padding):
    def fn(x, w):
        return lax.conv_general_dilated(x, w, (1,), [padding], (gap,))

    found = tiled(fn, noise(2, 10, 9), noise(6, 10, taps, seed=1))
    assert len(found) == min(gap, taps) and sum(x.body.length for x in found) == 10 * taps


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW")])
def test_the_windows_of_a_convolution_are_never_stored(layout):
    def fn(x, taps):
        return lax.conv_general_dilated(x, taps, (1, 1), "SAME", None, None, layout)

    plan = plan_for(fn, shaped(4, 32, 32, 32), shaped(3, 3, 32, 32))
    assert max(x.volume for group in plan.groups() for x in group.stages) == 4 * 34 * 34 * 32


@pytest.mark.parametrize(
    "sizes", [(100, 128, 9), (100, 64, 40), (64, 128, 64), (33, 700, 65), (16, 20_000, 16)]
)
def test_the_error_is_within_twice_xlas(sizes):
    """Positive terms are the worst case, as the total then grows all the way."""
    a, b = abs(noise(*sizes[:2])), abs(noise(*sizes[1:], seed=1))
    (ours,), exact = run(jnp.matmul, (a, b), SERVER), a.astype(float) @ b
    # XLA's own error depends on the machine. No kernel of its does better than four partial sums.
    quarters = (np.cumsum(a[:, k::4, None] * b[k::4], 1)[:, -1] for k in range(4))
    least = sum(quarters) if sizes[2] % 32 else np.cumsum(a[:, :, None] * b, 1)[:, -1]
    assert np.linalg.norm(ours - exact) < 2 * np.linalg.norm(least - exact)


def test_the_bits_do_not_depend_on_the_threads():
    def fn(x, w):
        y = jnp.tanh(x @ w)
        return y, x.T @ y

    args = noise(2000, 40), noise(40, 24, seed=1)
    one, many = (run(fn, args, dataclasses.replace(SERVER, threads=n)) for n in (1, 7))
    assert all(a.tobytes() == b.tobytes() for a, b in zip(one, many, strict=True))


def test_an_infinity_spoils_only_its_own_row_and_column():
    a, b = noise(13, 9), noise(9, 11, seed=1)
    a[12, 3], b[8, 10] = np.inf, np.nan
    assert tiled(jnp.matmul, a, b, target=MACHINES[2])


@pytest.mark.parametrize(
    ("gap", "padding", "want"),
    [(1, 2, [np.nan, np.nan, np.inf, np.inf, np.inf]), (2, 0, [np.inf, 10, np.inf])],
)
def test_an_infinite_tap_meets_the_padding_but_no_inserted_zero(gap, padding, want):
    def fn(x, w):
        return lax.conv_general_dilated(x, w, (1,), [(padding, padding)], (gap,))

    x, w = np.ones((3, 10, 3), np.float32), np.ones((6, 10, 3), np.float32)
    w[0, 0, 0] = np.inf
    np.testing.assert_array_equal(run(fn, (x, w), TINY)[0][0, 0], want)
    assert contractions(plan_for(fn, x, w))


@pytest.mark.parametrize(("vector_bytes", "itemsize"), [(64, 4), (32, 4), (32, 8)])
def test_a_register_tile_fills_the_registers_and_no_more(vector_bytes, itemsize):
    registers = (target := Target(vector_bytes)).registers
    height, vectors, _ = register_tile(960, 960, itemsize, target)
    assert 3 * registers // 4 <= height * vectors <= registers - vectors


def test_the_register_tile_of_neon_stays_in_its_registers():
    m1 = Processor("arm64-apple-macosx", "apple-m1")
    target = cpu.target_for(m1)
    height, vectors, _ = register_tile(96, 96, 4, target)
    text = cpu.llvm(prepared(jnp.dot, noise(96, 64), noise(64, 96)), target)
    blocks = compile_assembly(text, m1).split("\nLBB")
    (step,) = (block.partition("\tb.")[0] for block in blocks if "fmla" in block)
    assert step.count("fmla") == 2 * height * vectors == 24 and "[sp" not in step


def test_scalars_that_go_down_long_columns_stay_in_the_cache_or_are_copied():
    operand = shaped(1800, 1400, dtype="float64")
    with jax.enable_x64():
        plan = plan_for(lambda a, b: a.T @ b, operand, operand, target=SERVER.nominal)
    (group,) = (x for x in plan.groups() if x.contractions)
    band_bytes = min(group.tile[0], group.stride) * 1800 * 8
    is_reused = band_bytes < SERVER.cache and group.tile[1] > 64
    assert is_reused or plan.block.source.graph.layout.copies
