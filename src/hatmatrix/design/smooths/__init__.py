"""Smooth terms: their bases, their penalties and the columns that they add to a model."""

from hatmatrix.design.smooths import splines, thin_plate
from hatmatrix.design.smooths.basis import Basis
from hatmatrix.design.smooths.unique_points import Points

__all__ = ["Basis", "Points", "splines", "thin_plate"]
