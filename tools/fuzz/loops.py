"""Programs that are one loop: over a batch of small states, or of stencils on a larger grid."""

from fuzz.arrays import (
    STEPS,
    arithmetic,
    ghost_copy,
    interior_stencil,
    loop,
    mask,
    periodic_stencil,
    random_program,
)

_BATCHED = """
single = program
def program(a, b, offset):
    return jax.vmap(single, ({axis}, {axis}, None))(a, b, offset)
arrays = [np.stack([np.roll(x, k) for k in range({count})], {axis}) for x in arrays]
"""
_LOOPS = STEPS | {loop: sum(STEPS.values()) // 4}
_GRIDS = {arithmetic: 3, periodic_stencil: 3, interior_stencil: 6, ghost_copy: 2, mask: 1}


def random_batch(seed):
    batch = _BATCHED.format(axis=-(seed // 3 % 2), count=(3, 20, 150)[seed % 3])
    return random_program(seed, _LOOPS, elements=40, looping=True) + batch


def random_time_loop(seed):
    return random_program(seed, _GRIDS, elements=6000, looping=True)
