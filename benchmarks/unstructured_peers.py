"""Three programs whose indices are data, beside SciPy and plain Numba loops.

    python benchmarks/unstructured_peers.py

The peers have one thread. It fails if one of them is the faster.
"""

import functools
import sys

import numba
import numpy as np
from run import race, row, table
from scipy.sparse import csr_array
from unstructured import BOX, UNSTRUCTURED


@numba.njit
def allele_counts(calls):
    counts = np.zeros(calls.shape, np.uint8)
    for site in range(calls.shape[0]):
        for person in range(calls.shape[1]):
            for k in range(calls.shape[2]):
                allele = calls[site, person, k]
                if allele >= 0:
                    counts[site, person, allele] += 1
    return counts


@numba.njit
def pair_forces(r, first, second):
    gradient, d, box = np.zeros_like(r), np.empty(3, r.dtype), np.float32(BOX)
    for pair in range(len(first)):
        i, j = first[pair], second[pair]
        squares = np.float32(1)
        for k in range(3):
            d[k] = r[i, k] - r[j, k]
            d[k] -= box * np.floor(d[k] / box + np.float32(0.5))
            squares += d[k] * d[k]
        s = np.float32(1) / squares
        slope = s**4 * (np.float32(6) - np.float32(12) * s**3)
        for k in range(3):
            gradient[i, k] += slope * d[k]
            gradient[j, k] -= slope * d[k]
    return gradient


def csr_product(values, columns, starts, x):
    return functools.partial(csr_array((values, columns, starts), 2 * x.shape).dot, x)


PEERS = {
    "csr_product": ("SciPy", csr_product),
    "allele_counts": ("Numba", lambda *args: functools.partial(allele_counts, *args)),
    "pair_forces": ("Numba", lambda *args: functools.partial(pair_forces, *args)),
}

if __name__ == "__main__":
    table("program", "jax.jit", "stridewise", "peer", "its time", "speed, beside the peer")
    behind = []
    for name, (peer, prepare) in PEERS.items():
        work = UNSTRUCTURED[name]()
        found = race(work, {peer: prepare(*work.args)})
        xla, ours, theirs = (f"{1e3 * found[side]:.1f}" for side in ("jax.jit", "stridewise", peer))
        row(name, xla, ours, peer, theirs, f"{found[peer] / found['stridewise']:.2f}")
        behind += [name] if found[peer] < found["stridewise"] else []
    if behind:
        sys.exit(f"slower than the peer: {', '.join(behind)}")
