"""Take the noise out of a picture and keep its edges, with a bilateral filter as a tile kernel.

    python examples/denoise.py [--size 512] [-o denoised.png]

Each pixel becomes a mean of its neighbours, weighted by how near they are in place and in shade.
"""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure

import stridewise.tile as ct

REACH = 5  # pixels
NOISE, SPREAD, TOLERANCE = 0.06, 3.0, 0.15  # standard deviations: of shade, place and shade
TILE = (8, 64)


@ct.kernel
def bilateral(source, target, ROWS: ct.Constant[int], COLUMNS: ct.Constant[int]):
    block = (ct.bid(0), ct.bid(1))
    y = block[0] * ROWS + ct.arange(ROWS, dtype=ct.int32)[:, None]
    x = block[1] * COLUMNS + ct.arange(COLUMNS, dtype=ct.int32)[None, :]
    own = ct.load(source, block, (ROWS, COLUMNS), padding_mode=ct.PaddingMode.ZERO)
    total = weights = ct.zeros((ROWS, COLUMNS), ct.float32)
    for dy in range(-REACH, REACH + 1):
        for dx in range(-REACH, REACH + 1):
            # Beyond the border lies a shade so unlike any other that it gets no weight.
            other = ct.gather(source, (y + dy, x + dx), padding_value=100.0)
            unlike = (other - own) * (1 / TOLERANCE)
            weight = ct.exp(-0.5 * (unlike * unlike + (dy * dy + dx * dx) / SPREAD**2))
            total, weights = total + weight * other, weights + weight
    ct.store(target, block, total / weights)


def denoise(picture):
    result, grid = np.empty_like(picture), tuple(map(ct.cdiv, picture.shape, TILE))
    ct.launch(None, grid, bilateral, (picture, result, *TILE))
    return result


def sample_picture(size):
    """A ramp, a disc, a square and some stripes, with and without noise."""
    y, x = np.indices((size, size)) / size
    clean = 0.15 + 0.2 * x
    clean[np.hypot(y - 0.33, x - 0.33) < 0.22] = 0.9
    clean[(abs(y - 0.35) < 0.15) & (abs(x - 0.77) < 0.15)] = 0.65
    clean[(y > 0.68) & (y < 0.9) & (np.sin(70 * x * x) > 0)] = 0.8
    noisy = clean + NOISE * np.random.default_rng(0).standard_normal(clean.shape)
    return clean.astype(np.float32), noisy.astype(np.float32)


def draw(noisy, result, path):
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    panels = zip(figure.subplots(1, 2), (noisy, result), ("Noisy", "Filtered"), strict=True)
    for axes, picture, title in panels:
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=512, help="pixels along a side")
    parser.add_argument("-o", "--output", default="denoised.png")
    options = parser.parse_args(words)
    if options.size < 1:
        parser.error("a side needs at least one pixel")
    clean, noisy = sample_picture(options.size)
    denoise(noisy)  # the first launch compiles
    start = time.perf_counter()
    result = denoise(noisy)
    print(f"filtered in {1e3 * (time.perf_counter() - start):.0f} ms")
    for name, picture in ("before", noisy), ("after", result):
        print(f"error {name}: {np.sqrt(np.mean((picture - clean) ** 2)):.4f}")
    draw(noisy, result, options.output)


if __name__ == "__main__":
    main()
