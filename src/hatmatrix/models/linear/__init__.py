"""Least-squares models, with their inference and diagnostics."""
