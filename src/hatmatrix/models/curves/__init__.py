"""Curves in one predictor, or a few."""
