"""The contrast matrices that code a factor other than by treatment."""

import functools

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.errors import HatmatrixError

#: These codings give dense columns, so their level count is limited.
MAX_CONTRAST_LEVELS = 2000


@functools.lru_cache(maxsize=8)
def build_contrast_matrix(contrast: str, level_count: int) -> Floats:
    """Return R's `contr.sum`, `contr.helmert` or `contr.poly`, with one row for each level."""
    if level_count > MAX_CONTRAST_LEVELS:
        raise HatmatrixError(
            f"{contrast} contrasts are limited to {MAX_CONTRAST_LEVELS:,} levels, but the factor "
            f"has {level_count:,}. Use factor(), which gives the same fitted values."
        )
    degrees = np.arange(1.0, level_count)
    if contrast == "sum":
        matrix = np.vstack([np.eye(len(degrees)), -np.ones(len(degrees))])
    elif contrast == "helmert":
        shape = (level_count, len(degrees))
        matrix = np.eye(*shape, k=-1) * degrees - np.triu(np.ones(shape))
    else:
        # The eigenvectors of the Jacobi matrix of the discrete Chebyshev polynomials hold the
        # orthonormal polynomials' values at the equally spaced points.
        coupling = degrees * np.sqrt((level_count**2 - degrees**2) / (4 * degrees**2 - 1))
        vectors = np.linalg.eigh(np.diag(coupling, -1))[1]
        matrix = (vectors[1:] * np.sign(vectors[0])).T
    matrix.flags.writeable = False
    return matrix


def list_contrast_labels(contrast: str | None, levels: tuple[str, ...]) -> list[str]:
    """Return the text between the brackets of each column name, as in `C(g, sum)[S.a]`."""
    if contrast == "sum":
        return [f"S.{level}" for level in levels[:-1]]
    if contrast == "helmert":
        return [f"H.{level}" for level in levels[1:]]
    if contrast == "poly":
        return [".L", ".Q", ".C", *(f"^{d}" for d in range(4, len(levels)))][: len(levels) - 1]
    return list(levels[1:])
