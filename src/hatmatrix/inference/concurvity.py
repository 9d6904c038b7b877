"""Concurvity: the proportion of a smooth that lies in the span of the other terms."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.inference.smooth_tests import factorize_gram
from hatmatrix.runtime.threads import limit_blas_threads

# Eigenvalues are clipped here, so that the inverse exists under exact collinearity.
_MIN_EIGENVALUE = 1e-10


class Concurvity(NamedTuple):
    """The function with coefficients b has the sum of squares |z|^2, where z = root @ b. Its
    projection on the other columns has the sum of squares z' shared z.
    """

    root: Floats
    shared: Floats

    def compute_worst(self) -> float:
        return float(np.linalg.eigvalsh(self.shared).max(initial=0.0))

    def compute_proportion(self, functions: Floats) -> float:
        """Return the concurvity of one function, or the pooled value of a matrix's columns."""
        z = self.root @ functions
        total = float((z * z).sum())
        return float((z * (self.shared @ z)).sum()) / total if total > 0 else np.nan


def compute_concurvity(gram: Floats, terms: Sequence[slice], others: slice) -> list[Concurvity]:
    """Return the concurvity of each of `terms` with the other terms and the columns `others`."""
    spans = [*terms, others]
    with limit_blas_threads(len(gram)):
        roots = [factorize_gram(gram[span, span]) for span in spans]
        pairs = list(zip(spans, map(np.linalg.pinv, roots), strict=True))
        half = np.hstack([gram[:, span] @ whitening for span, whitening in pairs])
        whitened_gram = np.vstack([whitening.T @ half[span] for span, whitening in pairs])
        values, vectors = np.linalg.eigh(whitened_gram)
        vectors /= np.sqrt(np.maximum(values, _MIN_EIGENVALUE))
        parts = np.split(vectors, np.cumsum([len(root) for root in roots[:-1]], dtype=np.intp))
        # The inverse of a block of the inverse is the Schur complement of the other columns.
        return [
            Concurvity(root, np.eye(len(root)) - np.linalg.inv(block @ block.T))
            for root, block in zip(roots[:-1], parts, strict=False)
        ]
