"""A tile kernel's IR, compiled and run over a grid."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from stridewise.index import Shape
from stridewise.ir import Block, interpret, ops


def interpret_grid(function: Block, grid: Shape, words: Sequence[int]) -> None:
    """Run the blocks one after another on NumPy, by each op's own meaning."""
    raw = np.array([word % (1 << 64) for word in words], np.uint64).reshape(-1, 1)
    arguments = [word.view(a.dtype)[0] for word, a in zip(raw, function.arguments, strict=True)]
    for place in itertools.product(*map(range, reversed(grid))):
        ops.BLOCK.set((*reversed(place), *grid))
        interpret(function, *arguments)


class CompiledKernel:
    def __init__(self, function: Block) -> None:
        self.function = function

    def run(self, grid: Shape, words: Sequence[int]) -> None:
        """Returns when all blocks are done. A word holds an argument's bits in its low bytes."""
        interpret_grid(self.function, grid, words)
