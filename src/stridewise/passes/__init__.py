"""IR to IR, and the analyses that those passes need."""
