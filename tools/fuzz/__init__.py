"""A differential fuzzer. See docs/fuzzing.md."""
