"""A lid-driven cavity by the lattice Boltzmann method, in plain JAX, as a C programmer lays it out.

The 19 populations of D3Q19 and a plane of flags share one flat buffer. Each step gathers a cell's
populations by computed indices, relaxes them, and scatters them to the cell's neighbours.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stridewise.ir import NDArray

DIRECTIONS = [c for c in itertools.product((-1, 0, 1), repeat=3) if np.dot(c, c) <= 2]
WEIGHTS = [(1 / 3, 1 / 18, 1 / 36)[np.dot(c, c)] for c in DIRECTIONS]
FLAGS = len(DIRECTIONS)  # the number of the plane that holds them
WALL, LID = 1, 2  # bits of the first byte of each element in that plane
LID_VELOCITY = (0.1, 0.0, 0.0)
OMEGA = 1.6


@dataclass(frozen=True)
class Cavity:
    """Each plane of the buffer is nz x ny padded rows, with two more layers at each end."""

    nx: int
    ny: int
    nz: int

    @property
    def row(self) -> int:
        return (self.nx // 8 + 1) * 8

    @property
    def layout(self) -> tuple[int, int, int, int]:
        return FLAGS + 1, self.nz + 4, self.ny, self.row

    def offset(self, plane: int, dx: int = 0, dy: int = 0, dz: int = 0) -> int:
        return ((plane * (self.nz + 4) + 2 + dz) * self.ny + dy) * self.row + dx

    def cells(self, grid: NDArray) -> NDArray:
        return grid.reshape(self.layout)[:, 2:-2, :, : self.nx]

    def at_rest(self) -> NDArray:
        planes = np.zeros(self.layout, np.float32)
        planes[:FLAGS] = np.reshape(WEIGHTS, (-1, 1, 1, 1))
        flags = self.cells(planes)[FLAGS].view(np.uint32)
        flags[...] = WALL
        flags[1:-1, 1:-1, 1:-1] = 0
        flags[-2, 2:-2, 2:-2] = LID
        return planes.reshape(-1)

    def advance(self, grid: Array, steps: int | Array) -> Any:
        def step(_: Array, grid: Array) -> Array:
            cell = jnp.arange(self.nx)[:, None] + self.row * jnp.arange(self.ny * self.nz)
            raw = lax.bitcast_convert_type(grid, jnp.uint8).reshape(-1)
            flags = raw[grid.dtype.itemsize * (cell + self.offset(FLAGS))]
            populations = [grid[cell + self.offset(q)] for q in range(FLAGS)]
            for q, population in enumerate(_collide(populations, flags)):
                grid = grid.at[cell + self.offset(q, *DIRECTIONS[q])].set(population)
            return grid

        return lax.fori_loop(0, steps, step, grid)

    def velocity(self, grid: NDArray) -> NDArray:
        """On the middle plane between the front and the back, as (component, z, x)."""
        plane = self.cells(grid)[:, :, self.ny // 2]
        moving = np.einsum("qc,qzx->czx", DIRECTIONS, plane[:FLAGS]) / plane[:FLAGS].sum(axis=0)
        return np.where(plane[FLAGS].view(np.uint32) == WALL, 0, moving)


def _along(direction: Any, values: Any) -> Any:
    return sum(c * value for c, value in zip(direction, values, strict=True) if c)


def _collide(f: list[Array], flags: Array) -> list[Array]:
    """Fluid relaxes towards equilibrium, the lid towards its own velocity, and walls reflect."""
    density, on_lid, in_wall = sum(f), flags & LID != 0, flags & WALL != 0
    velocity = [
        jnp.where(on_lid, lid, _along(components, f) / density)
        for lid, components in zip(LID_VELOCITY, zip(*DIRECTIONS, strict=True), strict=True)
    ]
    at_rest = 1 - 1.5 * sum(u * u for u in velocity)
    results = []
    for q, (direction, weight) in enumerate(zip(DIRECTIONS, WEIGHTS, strict=True)):
        u = _along(direction, velocity)
        relaxed = (1 - OMEGA) * f[q] + OMEGA * weight * density * (at_rest + u * (3 + 4.5 * u))
        results.append(jnp.where(in_wall, f[-1 - q], relaxed))
    return results
