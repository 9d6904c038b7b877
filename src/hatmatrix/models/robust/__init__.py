"""Robust regression."""
