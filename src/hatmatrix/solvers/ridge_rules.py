"""The rules that choose k for ridge regression."""

import operator
from collections.abc import Callable

import numpy as np

from hatmatrix.core.design_block import BlockReducer, DesignBlock
from hatmatrix.core.types import EPSILON, Floats, Ints, Mask
from hatmatrix.solvers.spectral import Spectrum, compute_excess_loss

_POINTS_PER_DECADE = 5
_TRACE_STEP, _TRACE_CHANGE = 0.01, 0.02
_MIN_RESIDUAL_DF = 5
_PRIOR_DEVIANCE = 2.71  # a one-sided 95% limit
_BLOCK_VALUES = 60_000
_CHEBYSHEV_NODES = np.cos(np.pi * (np.arange(11) + 0.5) / 11)
_INVERSE_VANDERMONDE = np.linalg.inv(np.vander(_CHEBYSHEV_NODES))
_BRACKET_FRACTIONS = np.arange(1, 32) / 32


def build_k_grid(spectrum: Spectrum) -> Floats:
    """Increasing values of k, from the least-squares limit to the intercept-only limit."""
    squares = spectrum.singular_values**2 if spectrum.rank else np.ones(1)
    low, high = 1e-4 * squares[-1], 1e4 * squares[0]
    if (smallest := compute_closed_form_ks(spectrum).get("hk1970", np.inf)) < 100 * low:
        low = max(smallest / 100, 1e-12 * squares[-1])
    first, last = np.log10([low, high]) * _POINTS_PER_DECADE
    return 10 ** (np.arange(np.floor(first), np.ceil(last) + 1) / _POINTS_PER_DECADE)


def minimize_error(error: Callable[[Floats], Floats], grid: Floats) -> float:
    """The k with the least error, from just two calls of `error`, as each may read every row.

    The error is analytic in log k, so a polynomial follows it closely between grid points.
    """
    best = int(np.argmin(error(grid)))
    if best in (0, len(grid) - 1):
        return float(grid[best])
    step = np.sqrt(grid[best + 1] / grid[best - 1])
    coefficients = _INVERSE_VANDERMONDE @ error(grid[best] * step**_CHEBYSHEV_NODES)
    candidates = np.append(np.roots(np.polyder(coefficients)).real.clip(-1, 1), 0)
    return float(
        grid[best]
        * step ** candidates[np.argmin(np.vander(candidates, len(coefficients)) @ coefficients)]
    )


def compute_gcv(spectrum: Spectrum, ks: Floats) -> Floats:
    """log(RSS / (n - df)^2) less a constant. df leaves out the intercept, as in R's lm.ridge.

    When least squares has almost no residual df, that form favours interpolation however noisy
    the data, so there the intercept is counted.
    """
    filter_factors, row_count = spectrum.compute_ridge_factors(ks), spectrum.count
    if spectrum.total_df - spectrum.rank < _MIN_RESIDUAL_DF:
        row_count = spectrum.total_df
    shrinkage, residual_df = 1 - filter_factors, row_count - spectrum.rank
    rss_increase = shrinkage**2 @ spectrum.projected_response**2
    if residual_df and spectrum.ols_rss:
        return np.log1p(rss_increase / spectrum.ols_rss) - 2 * np.log1p(
            shrinkage.sum(axis=1) / residual_df
        )
    return np.log(np.maximum(rss_increase, 1e-300)) - 2 * np.log(
        residual_df + shrinkage.sum(axis=1)
    )


def estimate_prior_variance(spectrum: Spectrum) -> float:
    """An upper confidence limit for the variance of the standardised coefficients.

    The marginal likelihood is that of a normal prior with variance sigma^2 / k, with sigma
    profiled out. Its maximum is often at variance 0, where intervals would have no width.
    """
    grid = build_k_grid(spectrum)
    ks = np.geomspace(grid[0], grid[-1], 4 * len(grid))
    shrinkage = ks[:, None] / np.add.outer(ks, spectrum.singular_values**2)
    variances = (spectrum.ols_rss + shrinkage @ spectrum.projected_response**2) / spectrum.total_df
    deviance = spectrum.total_df * np.log(variances) - np.log(shrinkage).sum(axis=1)
    return float((variances / ks)[deviance <= deviance.min() + _PRIOR_DEVIANCE].max())


def compute_loocv(spectrum: Spectrum, blocks: BlockReducer, dense_at: Ints, ks: Floats) -> Floats:
    """The mean squared error of each row's prediction from the others, less a constant."""
    first, offset, filter_factors = (
        int(spectrum.intercept),
        spectrum.offset,
        spectrum.compute_ridge_factors(ks),
    )
    loadings, variances = (
        spectrum.compute_component_coef(filter_factors).T,
        (filter_factors / spectrum.singular_values**2).T,
    )
    mean_y, intercept_leverage = offset[-1], first / spectrum.weight

    def sum_squared_errors(coordinates: Floats, y: Floats, weights: Floats) -> Floats:
        residuals = y[:, None] - coordinates @ loadings
        leverages = np.square(coordinates) @ variances + intercept_leverage
        residuals /= np.maximum(1 - weights[:, None] * leverages, EPSILON)
        return compute_excess_loss(np.square(residuals, out=residuals), weights)

    if spectrum.row_projections:
        return sum_squared_errors(*spectrum.row_projections) / spectrum.weight
    directions = spectrum.axes
    # Factor columns cannot be shifted, so the intercept's column subtracts their means.
    centre = np.concatenate([np.zeros(first), spectrum.shift])
    shift = np.zeros(len(centre))
    shift[dense_at] = centre[dense_at]
    remaining_shift = ((centre - shift)[first:] + offset)[:-1]
    axes = np.vstack([-remaining_shift @ directions] * first + [directions])

    def compute_press(batch: DesignBlock) -> Floats:
        total, step = np.zeros(len(ks)), max(_BLOCK_VALUES // max(batch.width, len(ks)), 256)
        for begin in range(0, len(batch), step):
            part = DesignBlock.take(batch, slice(begin, begin + step)).subtract_shift(shift)
            weights = np.ones(len(part)) if part.weights is None else part.weights
            total += sum_squared_errors(part.dot(axes), part.response - mean_y, weights)
        return total

    return blocks.reduce_blocks(compute_press, operator.add) / spectrum.weight


def compute_closed_form_ks(spectrum: Spectrum) -> dict[str, float]:
    """The Hoerl-Kennard rules, which need least squares to have residual df and a nonzero slope."""
    least_squares = spectrum.projected_response / spectrum.singular_values
    if spectrum.total_df <= spectrum.rank or not least_squares.any():
        return {}
    variance = spectrum.ols_rss / (spectrum.total_df - spectrum.rank)
    ratio = variance / float(least_squares @ least_squares)
    return {
        "hoerl-kennard": (spectrum.rank - 1) * ratio,
        "hkb": spectrum.rank * ratio,
        "hk1970": variance / float((least_squares**2).max()),
    }


def _find_first_k(predicate: Callable[[Floats], Mask], grid: Floats) -> float:
    """The least k at which `predicate` is true, or the last grid value if there is none."""
    low, high, ks = 0.0, grid[-1], np.append(0, grid[:-1])
    while high - low > 1e-12 * high and high > 1e-9 * grid[0]:
        first = np.append(predicate(ks), True).argmax()
        low, high = np.concatenate([[low], ks, [high]])[first : first + 2]
        ks = low + (high - low) * _BRACKET_FRACTIONS
    return float(high)


def find_rss_limit_k(spectrum: Spectrum, ratio: float, grid: Floats) -> float:
    max_rss = ratio * spectrum.ols_rss
    return _find_first_k(
        lambda ks: spectrum.compute_rss(spectrum.compute_ridge_factors(ks)) >= max_rss, grid
    )


def find_vif_limit_k(spectrum: Spectrum, max_vif: float, grid: Floats) -> float:
    squares = spectrum.materialize_vectors().vectors.T ** 2
    k = _find_first_k(
        lambda ks: (
            ((spectrum.compute_ridge_factors(ks) / spectrum.singular_values) ** 2 @ squares).max(
                axis=1
            )
            <= max_vif
        ),
        grid,
    )
    # With an exact dependency the factors are infinite at 0, though the null space adds nothing
    # above 0. The smallest grid value, which leaves the fit unchanged, is then used.
    return k if k or spectrum.rank == np.isfinite(spectrum.column_norms).sum() else float(grid[0])


def find_stable_trace_k(spectrum: Spectrum, grid: Floats) -> float:
    """The first k at which 0.01 more moves no coefficient by over 2% of the largest."""

    def is_stable(ks: Floats) -> Mask:
        current, shifted = (
            spectrum.compute_standardized_coef(spectrum.compute_ridge_factors(at))
            for at in (ks, ks + _TRACE_STEP)
        )
        return np.abs(shifted - current).max(axis=1) <= _TRACE_CHANGE * np.abs(current).max(axis=1)

    return _find_first_k(is_stable, grid)
