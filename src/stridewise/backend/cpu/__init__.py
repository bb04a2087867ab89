"""Loop nests as LLVM IR, by one table from op to emission. The vectors are already ours."""

from stridewise.backend.cpu.kernel import to_llvm

__all__ = ["to_llvm"]
