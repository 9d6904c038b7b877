"""The formula term poly(): plain powers, or R's orthogonal polynomials."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from hatmatrix.core import double_double as extended
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.values import Values
from hatmatrix.errors import HatmatrixError, check_count
from hatmatrix.formula.evaluation import Basis

MAX_DEGREE = 50
_MAX_UNCOMPRESSED_POINTS, _MAX_BLOCK_POINTS = 256, 32_768


@dataclass(frozen=True)
class RawPowers:
    degree: int

    @property
    def width(self) -> int:
        return self.degree

    def __call__(self, x: Floats, derivative: int = 0) -> Floats:
        if derivative:
            orders = np.arange(1, self.degree + 1)
            factors = [math.perm(order, derivative) for order in orders]
            return x[:, None] ** np.maximum(orders - derivative, 0) * factors
        powers = np.empty((self.degree, len(x)))
        powers[0] = x
        for row in range(1, self.degree):
            np.multiply(powers[row - 1], x, out=powers[row])
        return powers.T

    def evaluate_precisely(self, x: extended.Pair) -> extended.Pair:
        powers = [x]
        for _ in range(1, self.degree):
            powers.append(extended.multiply(powers[-1], x))
        high, low = np.array(powers).transpose(1, 2, 0)
        return high, low


@dataclass(frozen=True, eq=False)
class OrthogonalPowers:
    """Polynomials in `x - centre`, orthonormal over the data, by their three-term recurrence."""

    centre: float
    diagonal: Floats
    lengths: Floats

    @property
    def width(self) -> int:
        return len(self.diagonal)

    def __call__(self, x: Floats, derivative: int = 0) -> Floats:
        centred, rows = x - self.centre, None
        with np.errstate(over="ignore", invalid="ignore"):
            for order in range(derivative + 1):
                rows = self._evaluate_recurrence(centred, order, rows)
        assert rows is not None
        # Values at the training rows are at most 1, but the recurrence is unstable at outliers.
        if not derivative and len(outlier_rows := np.flatnonzero(~(np.abs(rows[-1]) < 2))):
            self._correct_outliers(rows, outlier_rows, centred[outlier_rows])
        return rows[1:].T

    def _evaluate_recurrence(self, centred: Floats, order: int, lower: Floats | None) -> Floats:
        """Return derivative `order` of each polynomial, given derivative `order - 1` in `lower`."""
        rows, lengths = np.empty((len(self.lengths), len(centred))), self.lengths.tolist()
        rows[0] = 0.0 if order else 1 / lengths[0]
        for j, diagonal_entry in enumerate(self.diagonal.tolist()):
            vector = (centred - diagonal_entry) * rows[j]
            if j:
                vector -= lengths[j] * rows[j - 1]
            if lower is not None:
                vector += order * lower[j]
            np.divide(vector, lengths[j + 1], out=rows[j + 1])
        return rows

    def _correct_outliers(self, rows: Floats, outlier_rows: Ints, centred: Floats) -> None:
        """Such an outlier is a root of the last polynomial. The roots are the eigenvalues of the
        recurrence, and its eigenvectors hold the other polynomials' values there."""
        roots, vectors = _decompose_jacobi_matrix(self.diagonal, self.lengths[:-1])
        is_root = np.abs(centred - roots[:, None]) <= 1e-13 * np.abs(roots).max()
        root, index = np.nonzero(is_root)
        rows[:-1, outlier_rows[index]] = vectors[:, root] / (vectors[0, root] * self.lengths[0])
        rows[-1, outlier_rows[index]] = 0.0


def poly(values: Values, degree: int = 1, raw: bool = False) -> Basis:
    degree = check_count("poly()'s degree", degree, most=MAX_DEGREE)
    return RawPowers(degree) if raw else build_orthogonal_powers(values, degree)


def build_orthogonal_powers(values: Values, degree: int) -> OrthogonalPowers:
    centre, points, weights = values.reduce(
        partial(_build_gauss_rule, degree + 1), partial(_merge_gauss_rules, degree + 1)
    )
    diagonal, lengths = _compute_recurrence(points, weights, degree + 1)
    if len(lengths) == 1:
        raise HatmatrixError(f"{values.label!r} is constant, so it has no polynomial.")
    if len(lengths) <= degree:
        raise HatmatrixError(
            f"A polynomial of degree {degree} needs more than {degree} distinct values "
            f"of {values.label!r}, which has {len(lengths)}."
        )
    return OrthogonalPowers(centre, diagonal[:-1], lengths)


# A Gauss rule of k weighted points has the data's moments below degree 2k, so it is a mergeable
# summary of a chunk that needs no ill-conditioned powers.
type _GaussRule = tuple[float, Floats, Floats]


def _build_gauss_rule(size: int, x: Floats) -> _GaussRule:
    if len(x) > _MAX_BLOCK_POINTS:
        halves = (_build_gauss_rule(size, half) for half in np.array_split(x, 2))
        return _merge_gauss_rules(size, *halves)
    centre = float(x.sum()) / max(len(x), 1)
    return centre, *_compress_rule(x - centre, np.ones(len(x)), size)


def _merge_gauss_rules(size: int, a: _GaussRule, b: _GaussRule) -> _GaussRule:
    if not len(a[1]):
        return b
    points = np.concatenate([a[1], b[1] + (b[0] - a[0])])
    return a[0], *_compress_rule(points, np.concatenate([a[2], b[2]]), size)


def _compress_rule(points: Floats, weights: Floats, size: int) -> tuple[Floats, Floats]:
    if len(points) <= _MAX_UNCOMPRESSED_POINTS:
        return points, weights
    diagonal, lengths = _compute_recurrence(points, weights, size)
    nodes, vectors = _decompose_jacobi_matrix(diagonal, lengths)
    return nodes, (lengths[0] * vectors[0]) ** 2


def _decompose_jacobi_matrix(diagonal: Floats, lengths: Floats) -> tuple[Floats, Floats]:
    return np.linalg.eigh(np.diag(diagonal) + np.diag(lengths[1:], -1))


def _compute_recurrence(points: Floats, weights: Floats, size: int) -> tuple[Floats, Floats]:
    """The Lanczos process, which ends early if there are fewer than `size` distinct points."""
    vectors = np.empty((size, len(points)))
    diagonal, lengths = [], []
    vector, tolerance = np.sqrt(weights), 1e-13 * np.abs(points).max()
    for j in range(size):
        length = math.sqrt(vector @ vector)
        if j and length <= tolerance:
            break
        vector = points * np.divide(vector, length, out=vectors[j])
        projections = vectors[: j + 1] @ vector
        diagonal.append(projections[j])
        lengths.append(length)
        if j + 1 < size:
            vector -= projections @ vectors[: j + 1]
            vector -= (vectors[: j + 1] @ vector) @ vectors[: j + 1]
    return np.array(diagonal), np.array(lengths)
