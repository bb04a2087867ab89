"""Time two code generators beside `sw.jit` in one run: Devito on heat3d, and lbmpy on the cavity.

    pip install devito lbmpy && python benchmarks/generators.py [NAME ...] [--size tenth]

Both need gcc. They run on all cores, in buffers that they reuse, and each counts with the fastest
of its settings. Sides take turns, times are medians, and every result is checked.
"""

import argparse
import dataclasses
import importlib.metadata
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.ndimage
from run import row, table, timed
from workloads import CAVITY, D3Q19, FLAG_PLANE, HEAT_ALPHA, OMEGA, WORKLOADS

import stridewise as sw
from stridewise.runtime.machine import cores

ROUNDS = 7


class Peer(NamedTuple):
    reset: Callable[[], None]  # puts the first state into its buffers, and is not timed
    run: Callable[[], Any]
    compared: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # its result, and a given one


def in_devito(work, _):
    """With its default blocks, and with those that its autotuner finds."""
    import devito

    devito.configuration["language"], devito.configuration["log-level"] = "openmp", "ERROR"
    (start,) = work.args
    grid = devito.Grid(start.shape, extent=[n - 1 for n in start.shape], dtype=np.float32)
    u = devito.TimeFunction(name="u", grid=grid, space_order=2)
    step = devito.Eq(u.forward, u + HEAT_ALPHA * u.laplace, subdomain=grid.interior)
    operator, times = devito.Operator(step), {"time_M": work.steps - 1, "nthreads": cores()}

    def reset():
        u.data[:] = start

    def compared(want):
        return np.asarray(u.data[work.steps % 2]), want

    reset()
    tuned = operator.arguments(autotune=("aggressive", "destructive"), **times | {"time_M": 400})
    for blocks in {}, {name: size for name, size in tuned.items() if name.endswith("blk0_size")}:
        yield Peer(reset, lambda blocks=blocks: operator.apply(**times, **blocks), compared)


def in_lbmpy(work, size):
    """Its kernel for the fluid alone, with plain stores and with streaming ones.

    It is spared the walls, the lid and the ball, so only cells beyond their reach are compared.
    It streams before it collides, so its state lags by one streaming step.
    """
    import lbmpy
    import pystencils

    box, stencil = CAVITY[size], lbmpy.LBStencil(lbmpy.Stencil.D3Q19)
    cells, axes = box.cells(work.args[0]), (0, 1, 2)
    near = scipy.ndimage.maximum_filter(cells[FLAG_PLANE].view(np.uint32), 2 * work.steps + 3)
    planes = [D3Q19.index(direction) for direction in stencil]
    buffers = [_padded(len(stencil), box) for _ in range(2)]

    def reset():
        for q, direction in enumerate(stencil):
            for buffer in buffers:
                buffer[..., q] = np.roll(cells[planes[q]].T, np.negative(direction), axes)

    def compared(want):
        last, kept = buffers[work.steps % 2], near == 0
        got = [np.roll(last[..., q], c, axes).T[kept] for q, c in enumerate(stencil)]
        return np.stack(got), box.cells(want)[planes][:, kept]

    method = lbmpy.LBMConfig(
        stencil,
        lbmpy.Method.SRT,
        relaxation_rate=OMEGA,
        compressible=True,
        zero_centered=False,
        continuous_equilibrium=False,
    )
    field = pystencils.Field.create_from_numpy_array("src", buffers[0], index_dimensions=1)
    options = lbmpy.LBMOptimisation(symbolic_field=field, cse_global=True)
    for streaming in False, True:
        config = pystencils.CreateKernelConfig(
            target=pystencils.Target.CurrentCPU, default_dtype="float32"
        )
        config.cpu.openmp.enable, config.cpu.openmp.num_threads = True, cores()
        vectors = config.cpu.vectorize
        vectors.enable = vectors.assume_aligned = vectors.assume_inner_stride_one = True
        vectors.use_nontemporal_stores = streaming
        kernel = lbmpy.create_lb_function(
            lbm_config=dataclasses.replace(method), lbm_optimisation=options, config=config
        )

        def run(kernel=kernel):
            for step in range(work.steps):
                kernel(src=buffers[step % 2], dst=buffers[1 - step % 2])

        yield Peer(reset, run, compared)


def _padded(directions, box):
    """Indexed by x, y, z and direction. Each row's second cell starts a cache line."""
    shape = directions, box.nz, box.ny, -(-box.nx // 16) * 16
    memory = np.zeros(np.prod(shape) + 16, np.float32)
    first = (-memory.ctypes.data // 4 - 1) % 16
    return memory[first : first + np.prod(shape)].reshape(shape)[..., : box.nx].T


PEERS = {"heat3d": ("devito", in_devito), "lbm_flat": ("lbmpy", in_lbmpy)}


def race(name, size):
    """Median seconds: ours, and those of the peer's best setting."""
    work = WORKLOADS[name](size)
    args, ours = jax.device_put(work.args), sw.jit(work.fn, fallback=False)
    want, peers = np.asarray(jax.jit(work.fn)(*args)), [*PEERS[name][1](work, size)]
    np.testing.assert_allclose(ours(*args), want, work.rtol, work.atol)
    for peer in peers:
        peer.reset()
        peer.run()
        got, wanted = peer.compared(want)
        assert 5 * got.size > want.size, "too few cells are compared"
        np.testing.assert_allclose(got, wanted, work.rtol, work.atol)
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([timed(lambda: ours(*args))[0]])
        for peer in peers:
            peer.reset()
            rounds[-1].append(timed(peer.run)[0])
    our_time, *their_times = map(statistics.median, zip(*rounds, strict=True))
    return our_time, min(their_times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {' and '.join(PEERS)}; by default both")
    parser.add_argument("--size", choices=("tenth", "full"), default="full")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PEERS):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(PEERS)}")
    try:
        versions = {x: importlib.metadata.version(PEERS[x][0]) for x in options.names or PEERS}
    except importlib.metadata.PackageNotFoundError as missing:
        parser.error(f"this needs `pip install {missing.name}`")
    table("workload", "peer", "its ms", "stridewise, ms", "speed, beside the peer")
    for name, version in versions.items():
        ours, theirs = race(name, options.size)
        times = (f"{1e3 * seconds:.1f}" for seconds in (theirs, ours))
        row(name, f"{PEERS[name][0]} {version}", *times, f"{theirs / ours:.2f}")
