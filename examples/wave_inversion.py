"""Recover the speed of sound inside a body from waves recorded around it, by `jax.grad`.

    python examples/wave_inversion.py [--size 96] [--iterations 60] [-o inversion.png]

Transducers on a ring fire in turn, and all of them listen. The gradient of the misfit passes
backwards through the whole simulation, and `sw.jit` compiles both directions.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from matplotlib.figure import Figure

import stridewise as sw

SHOTS, LISTENERS = 8, 32
COURANT = 0.5  # cells that a wave crosses in a step, at a speed of 1
RATE = 0.004


def radius(size, y=0.0, x=0.0):
    """Distances from a point, where the grid reaches from -1 to 1."""
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    return np.hypot(axis[:, None] - y, axis - x)


def hidden_speed(size):
    def spot(y, x, extent):
        return 1 / (1 + np.exp((radius(size, y, x) - extent) / 0.025))

    return 1 + 0.08 * spot(0.15, -0.15, 0.2) - 0.06 * spot(-0.2, 0.22, 0.13)


def record(speed):
    """What each listener hears of each shot, step by step. The rim soaks up the waves."""
    size = len(speed)
    angles = np.arange(LISTENERS) * 2 * np.pi / LISTENERS
    y, x = np.rint((size - 1) * (0.5 + 0.33 * np.stack([np.sin(angles), np.cos(angles)]))).astype(
        int
    )
    sources = np.zeros((SHOTS, size, size), np.float32)
    sources[np.arange(SHOTS), y[:: LISTENERS // SHOTS], x[:: LISTENERS // SHOTS]] = 1
    damping = 1 - 12 / size * np.clip((radius(size) - 0.72) / 0.28, 0, 1) ** 2
    phase = np.pi * (np.arange(2 * size) * 4 / size - 1.2)
    pulse = ((1 - 2 * phase**2) * np.exp(-(phase**2))).astype(np.float32)

    def step(state, push):
        before, now = state
        around = sum(jnp.roll(now, shift, axis) for shift in (-1, 1) for axis in (1, 2))
        after = now + damping * (now - before) + (COURANT * speed) ** 2 * (around - 4 * now)
        return (now, after + push * sources), now[:, y, x]

    still = jnp.zeros(sources.shape)
    return lax.scan(step, (still, still), pulse)[1]


def misfit(speed, heard):
    return jnp.sum((record(speed) - heard) ** 2)


@sw.jit(fallback=False)
def improve(speed, mean, square, number, heard):
    """One step of Adam, on the cells inside the ring."""
    value, gradient = jax.value_and_grad(misfit)(speed, heard)
    gradient *= radius(len(speed)) < 0.56
    mean, square = 0.8 * mean + 0.2 * gradient, 0.99 * square + 0.01 * jnp.mean(gradient**2)
    change = mean / (1 - 0.8**number) / jnp.sqrt(square / (1 - 0.99**number))
    return speed - RATE * change, mean, square, value


def invert(truth, iterations):
    """The recovered speed, and the misfit before each step."""
    heard = sw.jit(record, fallback=False)(truth)
    speed, mean, square, misfits = np.ones_like(truth), np.zeros_like(truth), np.float32(0), []
    for number in range(1, iterations + 1):
        speed, mean, square, value = improve(speed, mean, square, np.float32(number), heard)
        misfits.append(float(value))
    return np.asarray(speed), np.array(misfits)


def draw(truth, found, misfits, path):
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    *maps, history = figure.subplots(1, 3)
    for axes, speed, title in zip(maps, (truth, found), ("Hidden", "Recovered"), strict=True):
        image = axes.imshow(speed, cmap="RdBu_r", vmin=0.9, vmax=1.1, origin="lower")
        axes.set(title=f"{title} speed", xticks=[], yticks=[])
    figure.colorbar(image)
    history.semilogy(misfits / misfits[0])
    history.set(title="Misfit", xlabel="iteration")
    figure.savefig(path, dpi=90)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=96, help="cells along a side")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("-o", "--output", default="inversion.png")
    options = parser.parse_args(words)
    if options.size < 32 or options.iterations < 1:
        parser.error("it needs at least 32 cells along a side, and one iteration")
    start, truth = time.perf_counter(), hidden_speed(options.size)
    found, misfits = invert(truth, options.iterations)
    left = np.linalg.norm(found - truth) / np.linalg.norm(1 - truth)
    print(f"{options.iterations} iterations in {time.perf_counter() - start:.1f} s")
    print(f"misfit left: {misfits[-1] / misfits[0]:.1e}\nerror left in the speed: {left:.1%}")
    draw(truth, found, misfits, options.output)


if __name__ == "__main__":
    main()
