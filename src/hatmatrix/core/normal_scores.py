"""Expected order statistics of the standard normal distribution."""

from typing import Any

import numpy as np
from scipy import special


def compute_normal_scores(count: int, ranks: Any = None) -> Any:
    """Blom's approximation, for the zero-based `ranks` or else for all."""
    return special.ndtri(((np.arange(count) if ranks is None else ranks) + 0.625) / (count + 0.25))
