"""A thread block: shared memory, barriers, shuffles and reductions, for `sw.jit` and for tiles."""
