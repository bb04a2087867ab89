"""A square cavity whose lid slides, at a Reynolds number of 100, by the lattice Boltzmann method.

    python examples/cavity.py [--size 128] [-o cavity.png]

It runs until the flow is steady, and compares the velocities on both centre lines with those of
Ghia, Ghia and Shin, Journal of Computational Physics 48 (1982), tables I and II.
"""

import argparse
import itertools
import time

import jax.numpy as jnp
import numpy as np
from jax import lax
from matplotlib.figure import Figure

import stridewise as sw

REYNOLDS, LID = 100, 0.1  # the lid's speed is in cells a step
STEADY = 1e-4  # of the lid's speed: the most that changes while the lid crosses the cavity once

C = np.array(list(itertools.product((-1, 0, 1), repeat=2)))  # (y, x); 8 - q is opposite to q
W = np.array([(4 / 9, 1 / 9, 1 / 36)[c @ c] for c in C], np.float32)[:, None, None]

# Their grid has 128 intervals. u is along the vertical line, and v along the horizontal one.
GHIA_U = {
    7: -0.03717, 8: -0.04192, 9: -0.04775, 13: -0.06434, 22: -0.10150,
    36: -0.15662, 58: -0.21090, 64: -0.20581, 79: -0.13641, 94: 0.00332,
    109: 0.23151, 122: 0.68717, 123: 0.73722, 124: 0.78871, 125: 0.84123,
}  # fmt: skip
GHIA_V = {
    8: 0.09233, 9: 0.10091, 10: 0.10890, 12: 0.12317, 20: 0.16077,
    29: 0.17507, 30: 0.17527, 64: 0.05454, 103: -0.24533, 110: -0.22445,
    116: -0.16914, 121: -0.10313, 122: -0.08864, 123: -0.07391, 124: -0.05906,
}  # fmt: skip


def moments(f):
    density = f.sum(0)
    return density, jnp.tensordot(C.T.astype(np.float32), f, 1) / density


def step(_, f):
    """The walls lie half a cell outside the grid, and send back what would cross them."""
    size = f.shape[1]
    omega = 1 / (0.5 + 3 * LID * size / REYNOLDS)
    density, u = moments(f)
    cu = jnp.tensordot(C.astype(np.float32), u, 1)
    f += omega * (W * density * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (u * u).sum(0)) - f)
    y, x = jnp.indices(f.shape[1:], sparse=True)
    arrived = []
    for q, (cy, cx) in enumerate(C):
        from_lid = y - cy >= size
        from_wall = from_lid | (y - cy < 0) | (x - cx < 0) | (x - cx >= size)
        reflected = f[8 - q] + jnp.where(from_lid, float(6 * W[q, 0, 0] * cx * LID), 0)
        arrived.append(jnp.where(from_wall, reflected, jnp.roll(f[q], (cy, cx), (0, 1))))
    return jnp.stack(arrived)


@sw.jit(fallback=False)
def one_crossing(f):
    f = lax.fori_loop(0, round(f.shape[1] / LID), step, f)
    return f, moments(f)[1] / LID


def steady_flow(size):
    """The velocity (v, u) of each cell as a share of the lid's, and the steps that it took."""
    f, before = jnp.broadcast_to(W, (9, size, size)), 0
    for crossings in range(1, 100):
        f, velocity = one_crossing(f)
        if abs(velocity - before).max() < STEADY:
            return np.asarray(velocity), crossings * round(size / LID)
        before = velocity
    raise SystemExit(f"the flow does not settle on a grid of {size}")


def centre_lines(velocity):
    """Places from wall to wall, u on the vertical line, and v on the horizontal one."""
    (v, u), size = velocity, velocity.shape[1]
    middle = [(size - 1) // 2, size // 2]
    places = np.r_[0, (np.arange(size) + 0.5) / size, 1]
    return places, np.r_[0, u[:, middle].mean(1), 1], np.r_[0, v[middle].mean(0), 0]


def largest_difference(velocity):
    places, *lines = centre_lines(velocity)
    return max(
        abs(np.interp(place / 128, places, line) - value)
        for line, table in zip(lines, (GHIA_U, GHIA_V), strict=True)
        for place, value in table.items()
    )


def draw(velocity, path):
    (v, u), (places, *lines) = velocity, centre_lines(velocity)
    figure = Figure(figsize=(8.4, 3.7), layout="constrained")
    flow, profiles = figure.subplots(1, 2)
    filled = flow.contourf(places[1:-1], places[1:-1], np.hypot(u, v), np.linspace(0, 1, 11))
    flow.streamplot(places[1:-1], places[1:-1], u, v, color="white", linewidth=0.6, arrowsize=0.7)
    flow.set(aspect=1, xlabel="x", ylabel="y", title="Speed, as a share of the lid's")
    figure.colorbar(filled)
    labels = "u at x = 1/2, against y", "v at y = 1/2, against x"
    for line, label in zip(lines, labels, strict=True):
        profiles.plot(places, line, label=label)
    theirs = np.array([*GHIA_U.items(), *GHIA_V.items()]).T
    profiles.plot(theirs[0] / 128, theirs[1], "ko", markersize=3, label="Ghia, Ghia and Shin")
    profiles.set(title="The centre lines", xlabel="y or x")
    profiles.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128, help="cells along a side")
    parser.add_argument("-o", "--output", default="cavity.png")
    options = parser.parse_args(words)
    if options.size < 16:
        parser.error("a side needs at least 16 cells")
    start = time.perf_counter()
    velocity, steps = steady_flow(options.size)
    print(f"steady after {steps} steps, in {time.perf_counter() - start:.1f} s")
    print(f"largest difference from Ghia et al.: {largest_difference(velocity):.2%} of the lid's")
    draw(velocity, options.output)


if __name__ == "__main__":
    main()
