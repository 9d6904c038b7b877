"""Smoothing splines, local fits, and the choice of their smoothness."""
