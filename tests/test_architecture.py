"""Imports point one way, and each back end knows each op."""

import ast
import graphlib
import re
from pathlib import Path

import stridewise
from stridewise.backend import cpu, cuda
from stridewise.ir import KINDS, ops
from stridewise.ir.ops import collectives
from stridewise.lower.gpu.tiles import pipelining
from stridewise.stages.effects import DEFINITIONS
from stridewise.transform.floats.elementary import ELEMENTARY
from stridewise.transform.legalize import EXPAND
from stridewise.transform.sharding.dataflow import sliced
from stridewise.transform.tiles.accesses import BY_ELEMENT, status_address

PACKAGE = Path(stridewise.__file__).parent
MAY_IMPORT = {
    "errors": set(),
    "index": set(),
    "ir": {"index"},
    "frontend": {"index", "ir"},
    "analysis": {"index", "ir", "target"},
    "transform": {"index", "ir", "analysis", "target"},
    "target": set(),
    "limits": set(),
    "emulator": {"index", "ir", "runtime"},
    "stages": {"index", "ir", "analysis", "transform", "target"},
    "schedule": {"index", "ir", "analysis", "transform", "target", "stages"},
    "lower": {"index", "ir", "analysis", "transform", "target", "stages", "schedule"},
    "backend": {"index", "ir", "target", "lower"},
    "runtime": set(),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        home = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        ours = {name.split(".")[1] for name in imports(path) if name.startswith("stridewise.")}
        assert home not in MAY_IMPORT or ours <= MAY_IMPORT[home] | {home, "errors", "limits"}, path


def test_no_modules_import_each_other():
    """Imports inside functions count too. `prepare` raises an error that lists the cycle."""
    names = {
        path: path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py")
    }
    paths = {".".join(name.parts).removesuffix(".__init__"): path for path, name in names.items()}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    assert "stridewise.frontend.tile.values" in graph["stridewise.frontend.tile.methods"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_private_names_of_jax_are_kept_together():
    touching = [
        p.name
        for p in PACKAGE.rglob("*.py")
        if re.search(r"\b(jax|jaxlib|mlir|xla_client)\._[a-z]|xla_client", p.read_text())
    ]
    # The front end reads files without importing JAX, so it asks jaxlib for the dialects itself.
    assert sorted(touching) == ["internals.py", "source.py"]


def test_some_back_end_has_code_for_each_op_that_reaches_one():
    becomes_loops = {ops.iota, ops.scatter, ops.reduce, ops.reduce_window, ops.dot, ops.opaque}
    becomes_loops |= {*EXPAND.by_kind, ops.complex_, ops.reduce_runs, ops.first_rows}
    becomes_loops |= {ops.radix_sort, ops.matrix_routine}
    becomes_loops |= {
        collectives.shard_number,
        collectives.exchange,
        collectives.all_gather,
        collectives.all_reduce,
        sliced,
    }
    becomes_loops |= {kind for kind in KINDS.values() if kind.sources}
    becomes_loops |= {*DEFINITIONS, *BY_ELEMENT.by_kind, ops.partition_view, ops.index_tuple}
    becomes_loops |= {
        ops.block_id,
        ops.block_count,
        ops.check,
        status_address,
        pipelining.fill_slot,
        pipelining.read_slot,
    }
    known = {*cpu.EMISSIONS, *cuda.EMISSIONS, ops.launch, ops.uninitialized, *ELEMENTARY.by_kind}
    assert set(KINDS.values()) - becomes_loops - known == set()
