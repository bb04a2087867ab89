import os
import sys
from importlib.metadata import version
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1]

sys.path[:1] = str(TOOLS), str(TOOLS.parent / "tests")  # programs run by the same means as tests
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"  # for `shards.py`
os.environ["STRIDEWISE_CACHE_DIR"] = os.devnull  # or a planted bug would outlive its run
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
# XLA is only the reference, and compiles four times as fast like this.
QUICK = ["--xla_backend_optimization_level=0"]
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it has dropped
    QUICK.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))

from fuzz.campaign import main  # noqa: E402

sys.exit(main())
