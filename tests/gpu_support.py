"""Ways to run a function on the emulator or a GPU, and to look at its kernels."""

import contextlib
import dataclasses
import os
import re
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

needs_assembler = pytest.mark.skipif(not nvidia.assembler_version(), reason=nvidia.INSTALL)


@contextlib.contextmanager
def small_gpu(threads=1, fold_block=gpu.TARGET.fold_block):
    """One that tiny arrays fill, so that they get the schedules of large ones."""
    target = dataclasses.replace(gpu.TARGET, threads=threads, fold_block=fold_block, cache=0)
    with mock.patch.object(gpu, "TARGET", target):
        yield


def launches(jitted, *args):
    name = re.escape(gpu.PTX_CALL if TARGET == "cuda" else callbacks.TARGET)
    return len(re.findall(f'custom_call @"?{name}', jitted.lower(*args).as_text()))


def on_the_cpu(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(fn)(*args))


def agrees(fn, *args, tolerance=2e-5, **options):
    """Assert that our kernels give what XLA does on the CPU, and that some took part."""
    ours = sw.jit(fn, **{"fallback": False, "target": TARGET, **options})
    assert launches(ours, *args)
    assert_close(got := ours(*args), on_the_cpu(fn, *args), tolerance)
    return got


def program_of(fn, *args, warp_broadcast="never"):
    options = Options(False, "cuda", warp_broadcast)
    program = gpu.compile_region(read(stablehlo(fn, *args)), options)
    for kernel in program.decisions:
        verify(kernel.function)
    return program


def assembled(program, arch="sm_90"):
    texts = (gpu.ptx(op["kernel"], op["written"]) for op in program.launches())
    return [nvidia.assemble(text, arch) for text in texts]


def check_random_program(seed, assemble=False):
    program, args = random_program(seed)
    options = {
        "donate_argnums": [(), (), (0,), (0, 1)][seed // 2 % 4][: 1 + seed % 2],
        "warp_broadcast": ["always", "never"][seed // 3 % 2],
    }
    with small_gpu([1, 1, 64, 1 << 18][seed // 5 % 4], [4096, 4096, 40][seed % 3]):
        got = sw.jit(program, fallback=False, target=TARGET, **options)(*map(jnp.array, args))
        if assemble:
            assembled(program_of(program, *args))
    assert_close(got, interpret(read(stablehlo(program, *args)), *args), 1e-3)
