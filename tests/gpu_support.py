"""Ways to run a function on the emulator or a GPU, and to look at its kernels.

For a long campaign: python tests/gpu_support.py FIRST_SEED COUNT
"""

import contextlib
import dataclasses
import os
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from random_programs import random_program
from support import assert_close, read, stablehlo

import stridewise as sw
from stridewise import gpu
from stridewise.ir import interpret, verify
from stridewise.options import Options
from stridewise.runtime import callbacks, nvidia

# benchmarks/gpu.py sets this to cuda, and then the same tests run on the device.
TARGET = os.environ.get("STRIDEWISE_TEST_TARGET", "emulator")

needs_libdevice = pytest.mark.skipif(not nvidia.find(nvidia.LIBDEVICE), reason=nvidia.INSTALL)
needs_assembler = pytest.mark.skipif(not nvidia.assembler_version(), reason=nvidia.INSTALL)


@contextlib.contextmanager
def small_gpu(threads=1, fold_block=gpu.TARGET.fold_block):
    """One that tiny arrays fill, so that they get the schedules of large ones."""
    target = dataclasses.replace(gpu.TARGET, threads=threads, fold_block=fold_block, cache=0)
    with mock.patch.object(gpu, "TARGET", target):
        yield


def compiled(jitted, *args):
    """The executable, which must launch some kernel of ours."""
    lowered = jitted.lower(*args)
    assert (gpu.PTX_CALL if TARGET == "cuda" else callbacks.TARGET) in lowered.as_text()
    return lowered.compile()


def on_the_cpu(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(fn)(*args))


def agrees(fn, *args, tolerance=2e-5, **options):
    """Assert that our kernels give what XLA does on the CPU, and that some took part."""
    ours = sw.jit(fn, **{"fallback": False, "target": TARGET, **options})
    assert_close(got := compiled(ours, *args)(*args), on_the_cpu(fn, *args), tolerance)
    return got


def program_of(fn, *args, warp_broadcast="never"):
    options = Options(False, "cuda", warp_broadcast)
    program = gpu.compile_region(read(stablehlo(fn, *args)), options)
    for kernel in program.decisions:
        verify(kernel.function)
    return program


def ptx_of(program):
    return [gpu.ptx(op["kernel"], op["written"]) for op in program.launches()]


def assembled(program, arch="sm_90"):
    return [nvidia.assemble(text, arch) for text in ptx_of(program)]


def for_cuda(jitted, *args):
    """The StableHLO that XLA would be given."""
    return jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def check_random_program(seed):
    program, args = random_program(seed)
    options = {
        "donate_argnums": [(), (), (0,), (0, 1)][seed // 2 % 4][: 1 + seed % 2],
        "warp_broadcast": ["always", "never"][seed // 3 % 2],
    }
    with small_gpu([1, 1, 64, 1 << 18][seed // 5 % 4], [4096, 4096, 40][seed % 3]):
        got = sw.jit(program, fallback=False, target=TARGET, **options)(*map(jnp.array, args))
    assert_close(got, interpret(read(stablehlo(program, *args)), *args), 1e-3)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for seed in range(first, first + count):
        print(seed, end="\r", flush=True)
        check_random_program(seed)
