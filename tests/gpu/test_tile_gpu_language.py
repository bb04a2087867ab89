"""The language's own tests again, on the emulator, or on a GPU if that is the tests' target.

The emulator faults on any race within a block, so a pass holds for every order of the warps.
"""

import importlib
from unittest import mock

import pytest
from gpu_support import TARGET
from tile_gpu_support import launch_on_copies

from stridewise.tile import cpu_kernels, devices

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy's references


@pytest.fixture(autouse=True)
def on_the_target(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", TARGET)
    if TARGET == "cuda":
        monkeypatch.setattr(devices, "launch", launch_on_copies)
    else:  # it takes a millisecond a block, and has no threads of its own to call for
        monkeypatch.setattr("test_tile_memory.BLOCKS", 200)
    with mock.patch.object(
        cpu_kernels, "CompiledKernel", side_effect=AssertionError("ran on the CPU")
    ):
        yield


# The tests of launching and of JAX are about arrays that lie on the host.
for part in "language", "arithmetic", "memory", *["launch", "jax"] * (TARGET != "cuda"):
    for name, test in vars(importlib.import_module(f"test_tile_{part}")).items():
        if name.startswith("test_"):
            globals()[f"test_{part}{name.removeprefix('test')}"] = test
