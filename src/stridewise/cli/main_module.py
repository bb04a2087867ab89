"""Running a user's program as the module `__main__`, which it stays until Python exits.

The public functions of `runpy` put the old `__main__` back when they return. The program's threads
and its `atexit` handlers could then no longer pickle its classes.
"""

import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import CodeType, ModuleType


def compiled(script: str) -> CodeType:
    return compile(Path(script).read_bytes(), os.path.abspath(script), "exec", dont_inherit=True)


def _new_main() -> dict[str, object]:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None, __annotations__={})
    return vars(main)


def run_code(code: CodeType) -> None:
    (names := _new_main())["__file__"] = code.co_filename
    exec(code, names)


def run_script(name: str) -> None:
    """Run Python's source, or else what only `runpy` reads: a folder, an archive or bytecode."""
    if pkgutil.get_importer(name) or name.endswith(".pyc"):
        runpy.run_path(name, run_name="__main__")
    else:
        run_code(compiled(name))


def run_module(name: str) -> None:
    _new_main()
    if not importlib.util.find_spec(name):
        raise ImportError(f"No module named {name}")
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # This is what `python -m` calls.
