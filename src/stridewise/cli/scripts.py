"""Running a Python script with `stridewise.tile` in the place of `cuda.tile`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from stridewise import tile
from stridewise.cli import main_module
from stridewise.errors import InputError
from stridewise.tile import hardware


class _Submodules:
    """Imports `cuda.tile.x` as the very module that `stridewise.tile.x` is, not as a copy."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.rpartition(".")[0] != "cuda.tile" or name.split(".")[2] not in _SUBMODULES:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = getattr(tile, module.__name__.rpartition(".")[2])


_SUBMODULES = ("jax", "tune", *hardware.MODULES)


def stand_in_for_cutile() -> None:
    """Other `cuda.*` packages stay as they are."""
    if importlib.util.find_spec("cuda"):
        parent = importlib.import_module("cuda")
    else:
        parent = importlib.util.module_from_spec(ModuleSpec("cuda", None, is_package=True))
    vars(parent)["tile"] = tile
    sys.modules.update({"cuda": parent, "cuda.tile": tile})
    sys.meta_path.insert(0, _Submodules())


def _is_users(call: traceback.FrameSummary) -> bool:
    return not Path(call.filename).is_relative_to(Path(__file__).parents[1])


def run(script: str, arguments: Sequence[str]) -> None:
    if not Path(script).is_file():
        raise InputError(f"cannot read {script}: there is no such file")
    stand_in_for_cutile()
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        code = main_module.compiled(script)
    except SyntaxError as error:
        place = f"{script}:{error.lineno}" if error.lineno else script
        raise InputError(f"{place}: this is not valid Python: {error.msg}") from None
    try:
        main_module.run_code(code)
    except tile.TileError as error:
        *_, call = filter(_is_users, traceback.extract_tb(error.__traceback__))
        place = f'launched from "{call.filename}", line {call.lineno}'
        raise InputError(f"{type(error).__name__}: {error}\n  {place}") from None
