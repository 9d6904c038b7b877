"""Penalised likelihood, and the choice of its smoothing parameters."""
