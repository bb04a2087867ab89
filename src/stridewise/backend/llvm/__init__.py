"""Loop-level IR as LLVM text, as far as that is the same for every processor."""
