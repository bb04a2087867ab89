"""A D2Q9 lid-driven cavity on many processes. Only its input says that it is sharded.

    python examples/distributed_lbm.py --processes 4   # on this machine, over the loopback address
    python examples/distributed_lbm.py                 # as one process of a cluster

In a cluster, JAX finds its peers from Slurm, Open MPI or Kubernetes, or else from the variables
JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID.
"""

import argparse
import itertools
import os
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import stridewise as sw

C = np.array(list(itertools.product((-1, 0, 1), repeat=2)))  # direction 8 - q is opposite to q
W = np.array([(4 / 9, 1 / 9, 1 / 36)[c @ c] for c in C], np.float32)[:, None, None]
LID, OMEGA = 0.1, 1.2


def step(_, f):
    f = jnp.stack([jnp.roll(f[q], C[q], (0, 1)) for q in range(9)])
    (y, x), size = jnp.indices(f.shape[1:], sparse=True), f.shape[1]
    density = f.sum(0)
    u = jnp.tensordot(C.T.astype(np.float32), f, 1) / density
    cu = jnp.tensordot(C.astype(np.float32), u, 1)
    equilibrium = W * density * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (u * u).sum(0))
    pushed = 6 * W * LID * C[:, 1, None, None] * (y == size - 1)
    wall = (x == 0) | (x == size - 1) | (y == 0) | (y == size - 1)
    return jnp.where(wall, f[::-1] + pushed, f + OMEGA * (equilibrium - f))


def advance(f, steps):
    return lax.fori_loop(0, steps, step, f)


def simulate(size, steps, check):
    settings = (os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    count, own = (value and int(value) for value in settings)
    try:
        jax.distributed.initialize(num_processes=count, process_id=own)
    except ValueError as error:
        sys.exit(f"found no cluster to join ({error}); pass --processes N to start one here")
    if size % jax.device_count():
        sys.exit(f"--size {size} is not a multiple of the {jax.device_count()} devices")
    mesh, strips = Mesh(np.array(jax.devices()), ("y",)), P(None, "y")
    at_rest = np.broadcast_to(W, (9, size, size))
    f = jax.make_array_from_callback(
        at_rest.shape, NamedSharding(mesh, strips), at_rest.__getitem__
    )
    compiled = sw.jit(advance, static_argnums=1).lower(f, steps).compile()
    multihost_utils.sync_global_devices("compiled")
    start = time.perf_counter()
    f = compiled(f).block_until_ready()
    rate = size * size * steps / (time.perf_counter() - start) / 1e6
    whole = multihost_utils.process_allgather(f, tiled=True) if check else None
    if jax.process_index() == 0:
        print("processes:", jax.process_count())
        print("kernels of ours:", compiled.as_text().count('custom_call_target="stridewise"'))
        print(f"million lattice updates per second: {rate:.1f}")
        if check:
            alone = jax.jit(advance, static_argnums=1)(at_rest, steps)
            print(f"largest difference from one process: {np.abs(whole - alone).max():.2g}")


def start_processes(count):
    """Run this script in several processes, and end them all if one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": str(count),
    }
    command = [sys.executable, *sys.argv, "--processes", "0"]
    workers = [
        subprocess.Popen(command, env={**os.environ, **cluster, "JAX_PROCESS_ID": str(k)})
        for k in range(count)
    ]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.05)
    finally:
        for worker in workers:
            worker.kill()
    return any(codes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=0, help="start this many here")
    parser.add_argument("--size", type=int, default=1024, help="cells along a side")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--check", action="store_true", help="compare with jax.jit in one process")
    options = parser.parse_args()
    if options.processes > 0:
        sys.exit(start_processes(options.processes))
    simulate(options.size, options.steps, options.check)
