"""Threads, lazy JIT compilation, progress reporting and the memory limit."""
