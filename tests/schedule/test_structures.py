"""Arrays of long structures are transposed in registers, and not moved lane by lane."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from planning import TINY, planned, with_layout

from stridewise.ir import ops
from stridewise.lower.cpu.plans import lower
from stridewise.stages.layout import Layout


def mixed(x):
    length = x.shape[1]
    return jnp.stack([x[:, k] + x[:, (5 * k + 3) % length] * k for k in range(length)], -1)


@pytest.mark.parametrize(
    ("length", "dtype", "vector_bytes"),
    [(10, "float32", 64), (15, "float32", 32), (19, "int16", 32), (32, "float32", 64)],
)
def test_records_move_in_whole_vectors(length, dtype, vector_bytes):
    x = np.random.default_rng(0).integers(-9, 9, (37, length)).astype(dtype)
    target = dataclasses.replace(TINY, vector_bytes=vector_bytes, cache=1 << 20, threads=1)
    plan = planned(mixed, x, target=target, schedule=with_layout(Layout(unroll=32)))
    code = [*lower(plan, target).function.walk()]
    assert all(op.result.shape for op in code if op.kind is ops.load)
    blended = max(len(op.operands) for op in code if op.kind is ops.shuffle)
    assert blended == length if length < 12 else blended <= 4
