"""Loading, caching and launching machine code."""
