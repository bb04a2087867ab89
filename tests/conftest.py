import gc
import os
import shutil
import tempfile
import warnings

import pytest

_ON_A_GPU = os.environ.get("STRIDEWISE_TEST_TARGET") == "cuda"  # see `python benchmarks gpu`
os.environ["JAX_PLATFORMS"] = "cuda,cpu" if _ON_A_GPU else "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["STRIDEWISE_PROBE"] = "0"  # or else each new cache folder would bring a trial
os.environ["STRIDEWISE_CACHE_DIR"] = _CACHE = tempfile.mkdtemp(prefix="stridewise-tests-")


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """JAX's caches keep what earlier files made, and each collection would go through it all."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def faults_are_errors():
    """A fault in our compiler falls back to XLA with a warning, which would hide it from a test."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*a fault in Stridewise's compiler")
        yield
