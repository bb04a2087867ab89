"""Any program on arrays that are sharded at random, against the same program on one device."""

import contextlib
import math
import random
from unittest import mock

import jax
import numpy as np

import stridewise as sw
from fuzz.paths import InvalidProgramError, Program, WrongResultError, require_same
from stridewise.pipeline.regions import Candidate
from stridewise.transform.sharding import deep_halos, localizer

MESHES = (2,), (2,), (3,), (4,), (8,), (2, 2), (2, 3)


def _random_cuts(rng, shape, mesh):
    """For each axis of an array, the axes of the mesh that cut it. Long axes get most."""
    cuts = [() for _ in shape]
    for name in mesh.axis_names if shape and 0 not in shape else ():
        (axis,) = rng.choices(range(len(shape)), shape)
        cuts[axis] += (name,)
    return cuts


def _sharded(array, cuts, mesh):
    """JAX takes only arguments whose axes divide, so they are padded, and cut back inside."""
    counts = [math.prod(mesh.shape[name] for name in names) for names in cuts]
    padding = [(0, -n % count) for n, count in zip(array.shape, counts, strict=True)]
    padded = np.pad(array, padding) if padding else array
    return jax.device_put(padded, jax.NamedSharding(mesh, jax.P(*cuts)))


def on_shards(source, seed):
    """Mostly XLA runs each shard's program, as that is quicker, and other routes check our code."""
    program, rng = Program(source), random.Random(seed)
    shape = rng.choice(MESHES)
    devices = np.reshape(jax.devices()[: math.prod(shape)], shape)
    mesh, shapes = (
        jax.sharding.Mesh(devices, (*"xy"[: len(shape)],)),
        [x.shape for x in program.calls[0]],
    )
    cuts = {x: _random_cuts(rng, x, mesh) for x in shapes}

    def whole(*arguments):
        pairs = zip(arguments, shapes, strict=True)
        return program.python(*(x[tuple(map(slice, shape))] for x, shape in pairs))

    def run(jitted, *arguments):
        with program.types():
            return jitted(*(_sharded(x, cuts[x.shape], mesh) for x in arguments))

    reason = "XLA is quicker to compile" if seed % 8 else ""
    declined = mock.patch.object(Candidate, "reason_to_decline", lambda *_: reason)
    rounds = mock.patch.object(deep_halos, "LONGEST_ROUND", rng.choice((2, 3, 128)))
    sums = mock.patch.object(localizer, "LARGEST_GATHER", rng.choice((0, math.inf)))
    with declined, rounds, sums:
        ours, plain = sw.jit(whole), jax.jit(whole)
        try:
            program.agrees_with_xla(lambda *arguments: run(ours, *arguments))
        except WrongResultError as error:
            with contextlib.suppress(WrongResultError):
                for arguments in program.calls:
                    require_same(run(ours, *arguments), run(plain, *arguments))
                raise InvalidProgramError("XLA's partitioner gives this result too") from error
            raise
        except jax.errors.JaxRuntimeError:
            try:
                jax.block_until_ready(run(plain, *program.calls[0]))
            except jax.errors.JaxRuntimeError as error:
                raise InvalidProgramError("XLA cannot run it sharded either") from error
            raise


def on_xlas_shards(source, seed):
    """The same with XLA alone. Its partitioner crashes on some programs."""
    with mock.patch.object(sw, "jit", jax.jit):
        on_shards(source, seed)
