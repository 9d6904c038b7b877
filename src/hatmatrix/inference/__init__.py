"""Tests, covariances and diagnostics of a solved model."""
