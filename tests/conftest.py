import os
import shutil
import tempfile
import warnings

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["STRIDEWISE_CACHE_DIR"] = _CACHE = tempfile.mkdtemp(prefix="stridewise-tests-")


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def faults_are_errors():
    """A fault in our compiler falls back to XLA with a warning, which would hide it from a test."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*a fault in Stridewise's compiler")
        yield
