"""Degrees of freedom of a penalised fit, and tests that one of its terms is zero."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.solvers.additive.penalized import invert_penalized_gram

# The precision that keeps a log smoothing parameter's variance finite where the criterion is flat.
_VAGUE_PRIOR = 0.1
_SADDLE_POINT_GRID = 0.5 / (1 + np.exp(np.linspace(-16, 12, 561)))


class Posterior(NamedTuple):
    """A penalised fit. `inverse` is inv(gram + diag(ridge)); `df` is infinite for a known scale."""

    coef: Floats
    gram: Floats
    ridge: Floats
    inverse: Floats
    scale: float
    df: float

    @property
    def edf(self) -> Floats:
        """The diagonal of F = inverse @ gram."""
        return 1 - self.inverse.diagonal() * self.ridge

    @property
    def reference_df(self) -> Floats:
        """The diagonal of 2F - FF, which allows for smoothing bias."""
        return 1 - (self.inverse**2 @ self.ridge) * self.ridge


def compute_posterior(
    coef: Floats, gram: Floats, ridge: Floats, inverse: Floats, row_count: int, scale: float | None
) -> Posterior:
    """`scale` is None if it is known to be 1."""
    if scale is None:
        return Posterior(coef, gram, ridge, inverse, 1.0, math.inf)
    df = row_count - len(ridge) + float(inverse.diagonal() @ ridge)
    return Posterior(coef, gram, ridge, inverse, scale, df)


class TermTest(NamedTuple):
    """`statistic` is an F ratio if the scale was estimated, and otherwise a chi-square."""

    df: float
    statistic: float
    p_value: float


def _build_term_test(fit: Posterior, df: float, total: float, p_value: float) -> TermTest:
    return TermTest(df, total / df if math.isfinite(fit.df) else total, p_value)


def factorize_gram(matrix: Floats) -> Floats:
    """Return a full-row-rank R with R'R = `matrix`, after equilibrating the diagonal."""
    lengths = np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(matrix / lengths / lengths[:, None])
    kept = values > 1e-12 * values.max(initial=0.0)
    return (vectors[:, kept] * np.sqrt(values[kept])).T * lengths


def compute_wald_test(fit: Posterior, span: slice, rank: float, first_function: Floats) -> TermTest:
    """Wood (2013, Biometrika 100, 221-228): the fitted curve against a pseudoinverse of its
    covariance whose rank, which may be fractional, is the term's degrees of freedom.

    A fractional rank makes the statistic depend on the signs of two eigenvectors. It is given for
    those that agree with the basis's `first_function`, and the p-value is the mean over both cases.
    """
    root = factorize_gram(fit.gram[span, span])
    variances, axes = np.linalg.eigh(root @ fit.inverse[span, span] @ root.T)
    usable = np.flatnonzero(variances > 1e-14 * variances[-1])[::-1]
    axes = axes[:, usable] * np.copysign(1.0, root @ first_function @ axes[:, usable])
    z = root @ fit.coef[span] @ axes / np.sqrt(fit.scale * variances[usable])
    rank = min(max(rank, 1.0), len(z))
    integer_rank, fractional_rank = int(rank), rank % 1
    total, cross_term, weights = (
        float(z[:integer_rank] @ z[:integer_rank]),
        0.0,
        np.ones(integer_rank),
    )
    if fractional_rank:
        total += fractional_rank * z[integer_rank] ** 2
        cross_term = (
            math.sqrt(2 * fractional_rank * (1 - fractional_rank))
            * z[integer_rank - 1]
            * z[integer_rank]
        )
        larger = (fractional_rank + 1 + math.sqrt(1 - fractional_rank**2)) / 2
        weights = np.append(weights[1:], [larger, fractional_rank + 1 - larger])
    tails = [compute_mixture_tail(total + sign * cross_term, weights, fit.df) for sign in (1, -1)]
    return _build_term_test(fit, rank, total + cross_term, sum(tails) / 2)


def compute_variance_test(fit: Posterior, span: slice, random: Sequence[slice]) -> TermTest:
    """Test a fully penalised term as a variance component (Wood 2013, Biometrika 100, 1005-1010).

    The statistic is a quadratic form in the coefficients `span`. Its null distribution treats the
    other `random` terms as random effects.
    """
    is_random = np.zeros(len(fit.coef), dtype=bool)
    for other in random:
        is_random[other] = True
    # The covariance of the score, in which the other random effects count as noise.
    scores = fit.gram + fit.gram[:, is_random] / fit.ridge[is_random] @ fit.gram[is_random]
    is_random[span] = True
    fixed = np.flatnonzero(~is_random)
    information = scores[span, span].copy()
    if len(fixed):
        inner = invert_penalized_gram(scores[np.ix_(fixed, fixed)], fit.ridge[fixed])[0]
        information -= scores[span, fixed] @ inner @ scores[fixed, span]
    lengths = np.sqrt(np.maximum(scores.diagonal()[span], 1e-300))
    rank = int((np.linalg.eigvalsh(information / lengths / lengths[:, None]) > 1e-11).sum())
    if not rank:
        return TermTest(0.0, math.nan, math.nan)
    information += np.diag(fit.ridge[span])
    total = float(fit.coef[span] @ information @ fit.coef[span]) / fit.scale
    covariance = fit.inverse[span] @ scores @ fit.inverse[:, span]
    root = np.linalg.cholesky(information)
    weights = np.linalg.eigvalsh(root.T @ covariance @ root)[-rank:]
    return _build_term_test(
        fit, rank, total, compute_mixture_tail(total, np.maximum(weights, 1e-300), fit.df)
    )


def compute_mixture_tail(value: float, weights: Floats, df: float = math.inf) -> float:
    """Return P(sum of weights * chi2(1) > value * chi2(df) / df), with a small relative error.

    The moment generating function is inverted along a ray from its saddle point, on which the
    integrand decays quickly with little oscillation.

    >>> round(compute_mixture_tail(5.991464547, np.ones(2)), 8)
    0.05
    """
    if not value > 1e-12 * weights.max():
        return 1.0 if value == value else math.nan
    value, count = value / weights.max(), len(weights)
    weights, multiplicities = np.unique(weights / weights.max(), return_counts=True)

    def compute_exponent(s: Floats) -> Floats:
        threshold_term = s * value if df == math.inf else df / 2 * np.log1p(2 * s * value / df)
        return (
            np.log(1 - 2 * s[:, None] * weights) @ (-0.5 * multiplicities)
            - threshold_term
            - np.log(s)
        )

    saddle = _SADDLE_POINT_GRID[compute_exponent(_SADDLE_POINT_GRID).argmin()]
    # With a small denominator `df` the poles are undamped, so the ray is closer to vertical.
    angle = 0.37 if df > count else min(0.37, 2 / math.sqrt(count))
    spacing, unit = angle / 4.5, min(saddle, 0.5 - saddle)
    # The ray is truncated beyond the point where the threshold term is exp(-log_decay).
    log_decay = 40 + count
    ray_length = log_decay / value
    if df < math.inf:
        ray_length = (df / (2 * value) + saddle) * math.expm1(min(2 * log_decay / df, 100))
    steps = np.arange(-6, min(math.log(ray_length / (unit * math.sin(angle))), 50) + 1, spacing)
    # The integrand is flat near the saddle point, so a double-exponential map is used there.
    stretch = np.exp(-3 - steps)
    ray = unit * np.exp(steps - stretch + (np.pi / 2 - angle) * 1j)
    return min(
        float((np.exp(compute_exponent(saddle + ray)) * ray).imag @ (1 + stretch))
        * spacing
        / np.pi,
        1.0,
    )


def compute_corrected_edf(fit: Posterior, parts: Floats, information: Floats) -> float:
    """Return the edf for AIC, corrected for smoothing parameter uncertainty (Wood, Pya and Säfken
    2016). `parts` are the penalties times the smoothing parameters, and `information` is the
    information matrix of the log smoothing parameters.
    """
    eigenvalues, axes = np.linalg.eigh(information)
    eigenvalues, axes = eigenvalues[eigenvalues > 0], axes[:, eigenvalues > 0]
    coef_jacobian = (axes.T @ parts * fit.coef) @ fit.inverse
    correction = (
        float((coef_jacobian @ fit.gram * coef_jacobian).sum(axis=1) @ (1 / eigenvalues))
        / fit.scale
    )
    # With inverse = L L' for an upper triangle L, dL = -L upper(L' dS L), its diagonal halved.
    factor = np.linalg.cholesky(fit.inverse[::-1, ::-1])[::-1, ::-1].copy()
    gram = factor.T @ fit.gram @ factor
    # In a triangular root of the parameters' covariance, each row is zero for the earlier terms.
    for change in np.linalg.qr((axes / np.sqrt(eigenvalues + _VAGUE_PRIOR)).T, mode="r") @ parts:
        trailing = slice((change != 0).argmax(), None)
        upper = np.triu(
            (factor[trailing, trailing].T * change[trailing]) @ factor[trailing, trailing]
        )
        upper[np.diag_indices_from(upper)] /= 2
        correction += float(np.vdot(upper, gram[trailing, trailing] @ upper))
    return min(float(fit.edf.sum()) + correction, float(fit.reference_df.sum()))
