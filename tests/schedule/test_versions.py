"""Which rows get code without tests for edges."""

import math

import jax.numpy as jnp
import pytest
from planning import plan_for, planned, shaped
from support import noise

from stridewise import index as ix
from stridewise.lower.cpu.versions import row_versions
from stridewise.stages import terms


def faces(q):
    """Each face takes its halo from others, in its own way."""
    wide, count = jnp.pad(q, ((0, 0), (1, 1), (1, 1))), len(q)
    for k in range(count):
        wide = wide.at[k, 0, 1:-1].set(q[(k + 1) % count, ::-1, -1] if k % 2 else q[k - 1, -1])
        wide = wide.at[k, 1:-1, -1].set(q[k - 2, 0] if k % 3 else q[k - 1, :, 0])
    return wide[:, :-2, 1:-1] + wide[:, 1:-1, 2:] - 2 * q


@pytest.mark.parametrize("count", [3, 6, 9])
def test_an_axis_with_many_formulas_leaves_the_other_axes_their_interior(count):
    planned(faces, noise(count, 30, 30))
    (group,) = plan_for(faces, shaped(count, 400, 400)).groups()
    rows = {ix.axis_name(0): range(count), ix.axis_name(1): range(400)}
    for stage in (stage for stage in group.stages if len(stage.spans) == 3):
        boxes, _ = row_versions([stage.body], rows)
        assert sum(math.prod(map(len, box.values())) for box in boxes) > 0.99 * count * 400
        inner = ix.narrowing({**boxes[-1], ix.axis_name(2): range(8, 392)})
        reads = terms.accesses(terms.substitution(inner)(stage.body))
        assert all(access.index[-1].scale_of(ix.axis_name(2)) == 1 for access in reads)
