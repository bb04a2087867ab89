"""Random tile kernels: a launch must give what the IR's interpreter does."""

import pytest
from random_kernels import random_kernel
from tile_support import assert_same, interpret

import stridewise.tile as ct


@pytest.mark.parametrize("seed", range(20))
def test_a_launch_agrees_with_the_interpreter(seed):
    (source, grid, kernel, got), wanted = random_kernel(seed), random_kernel(seed).args
    interpret(grid, kernel, wanted)
    ct.launch(None, grid, kernel, got)
    for k, arrays in enumerate(zip(got, wanted, strict=True)):
        assert_same(*arrays, name=f"a{k} of\n{source}")
