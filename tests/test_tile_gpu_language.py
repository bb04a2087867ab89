"""The language's own tests again, on the emulator.

It faults on any race between a block's threads, so a pass holds for every order of the warps.
"""

import importlib
from unittest import mock

import pytest

from stridewise import grids

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy's references


@pytest.fixture(autouse=True)
def on_the_emulator(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_TARGET", "emulator")
    with mock.patch.object(grids, "CompiledKernel", side_effect=AssertionError("ran on the CPU")):
        yield


for part in "language", "arithmetic", "memory", "launch", "random", "jax":
    for name, test in vars(importlib.import_module(f"test_tile_{part}")).items():
        if name.startswith("test_"):
            globals()[f"test_{part}{name.removeprefix('test')}"] = test
