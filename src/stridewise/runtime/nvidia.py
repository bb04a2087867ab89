"""NVIDIA's side of compiling: libdevice, PTX, and what its assembler makes of that."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from stridewise.errors import Error, InputError, UnsupportedError
from stridewise.runtime.machine import parsed, run_passes

INSTALL = "install Stridewise with its `cuda` extra"
OLDEST = "sm_80"  # PTX for it assembles for every later architecture

_VECTOR_INTEGER = re.compile(
    r"I(MAD|ADD3?|SETP|MNMX|ABS|MUL)|VI(ADD|MNMX|ADDMNMX)|LEA|P?LOP3|SHF|SEL|PRMT|SGXT|MOV"
)
_INSTRUCTION = re.compile(r"\s+/\*\w+\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)(?:.*(\.L_x_\d+))?")


@functools.cache
def find(relative: str) -> Path | None:
    """A file of NVIDIA's wheels, or else of a CUDA toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    homes = [
        home
        for folder in (wheels and wheels.submodule_search_locations) or ()
        for home in sorted(Path(folder).glob("cu*"), reverse=True)
    ]
    homes += [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    found = next((home / relative for home in homes if (home / relative).is_file()), None)
    on_path = shutil.which(Path(relative).name)
    return found or (Path(on_path) if on_path else None)


def _required(relative: str) -> Path:
    if not (path := find(relative)):
        raise UnsupportedError(f"NVIDIA's {Path(relative).name} was not found; {INSTALL}")
    return path


LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"


@functools.cache
def driver_version() -> str:
    """The driver's version, read from its own libraries, or "" if neither of them answers.

    NVML knows the release, but a container may be given only the library for CUDA.
    """
    parts = []
    with contextlib.suppress(OSError):
        nvml, release = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
        if nvml.nvmlInit_v2() == 0:
            if nvml.nvmlSystemGetDriverVersion(release, len(release)) == 0:
                parts.append(release.value.decode())
            nvml.nvmlShutdown()
    with contextlib.suppress(OSError):
        number = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.pointer(number)) == 0:
            parts.append(f"for CUDA {number.value // 1000}.{number.value % 1000 // 10}")
    return " ".join(parts)


@functools.cache
def _machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(cpu=OLDEST, features="+ptx80", opt=3)


@functools.cache
def libdevice_digest() -> str:
    """A hash of libdevice, whose path stays the same after an upgrade, or "" if it is missing."""
    path = find(LIBDEVICE)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path else ""


def compile_ptx(text: str, *, link: bool = True) -> str:
    """Compile LLVM text to PTX. Without `link`, calls of libdevice's functions stay unresolved."""
    machine, context = _machine(), llvm.create_context()
    with parsed(text, machine, context) as module:
        if link and "@__nv_" in text:
            with parsed(_required(LIBDEVICE).read_bytes(), machine, context) as library:
                for function in library.functions:
                    if not function.is_declaration:
                        function.linkage = "linkonce_odr"  # so that what is unused goes
                module.link_in(library)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=3)
        tuning.loop_unrolling = False  # the assembler does that
        run_passes(module, machine, tuning)
        return str(machine.emit_assembly(module))


def _run(tool: str, *arguments: str | Path) -> str:
    done = subprocess.run([_required(f"bin/{tool}"), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise Error(f"{tool}: {' '.join(done.stderr.split())[:300]}")
    return done.stdout + done.stderr


@functools.cache
def assembler_version() -> str:
    """The version of `ptxas`, or "" unless both it and `nvdisasm` are installed."""
    return _run("ptxas", "--version") if find("bin/ptxas") and find("bin/nvdisasm") else ""


@dataclass(frozen=True)
class Assembly:
    """An assembled kernel. It is disassembled only on demand, which is several times slower."""

    binary: bytes
    arch: str
    registers: int
    spilled: int  # bytes

    @functools.cached_property
    def text(self) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.binary)
            return _run("nvdisasm", "-c", "-ndf", file.name)

    @functools.cached_property
    def _listing(self) -> tuple[list[str], list[range]]:
        """The names of the instructions, and the stretches of them that are loops."""
        names: list[str] = []
        labels, loops = {}, []
        for line in self.text.splitlines():
            if line.startswith(".L_x_"):
                labels[line.rstrip(":")] = len(names)
            elif (found := _INSTRUCTION.match(line)) and found[1] != "NOP":
                start = labels.get(found[2]) if found[1].startswith("BRA") else None
                if start != len(names):  # a kernel ends in a branch to itself
                    names.append(found[1])
                    loops += [] if start is None else [range(start, len(names))]
        return names, loops

    @property
    def instructions(self) -> list[str]:
        return self._listing[0]

    @property
    def hot(self) -> int:
        """Instructions in the longest loop that does not exit, or in all if there is none."""
        names, loops = self._listing
        lengths = (len(loop) for loop in loops if "EXIT" not in names[loop.start : loop.stop])
        return max(lengths, default=len(names))

    @property
    def counts(self) -> dict[str, int]:
        names = Counter(name.partition(".")[0] for name in self.instructions)
        parted = sum(name.startswith("BRA.DIV") for name in self.instructions)
        return {
            "registers": self.registers,
            "bytes spilled": self.spilled,
            "instructions": len(self.instructions),
            "hot": self.hot,
            "uniform": sum(n for name, n in names.items() if name[0] == "U" and name != "ULDC"),
            "vector integer": sum(
                n for name, n in names.items() if _VECTOR_INTEGER.fullmatch(name)
            ),
            "for divergence": names["BSSY"] + names["WARPSYNC"] + parted,
        }

    @property
    def resident_warps(self) -> int:
        most = 48 if self.arch.startswith("sm_12") else 64
        return min(most, 4 * (512 // (self.registers + -self.registers % 8)))


def is_supported(arch: str) -> bool:
    found = re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch)
    return bool(found and int(found[1]) >= int(OLDEST[3:]))


def check_architecture(arch: str) -> None:
    if not is_supported(arch):
        raise InputError(f"the architecture should be {OLDEST} or later, not {arch!r}")


def assemble(ptx: str, arch: str) -> Assembly:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = _run("ptxas", f"-arch={arch}", "-v", source, "-o", binary)
        registers, spilled = (
            int(re.findall(x, log)[0]) for x in (r"Used (\d+) reg", r"(\d+) bytes spill st")
        )
        return Assembly(binary.read_bytes(), arch, registers, spilled)
