"""Saving and loading fits."""
